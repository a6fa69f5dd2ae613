"""Classify columns as measurements or labels, from their names and sample cells."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from gpu_ppls.io.cells import ERROR_VALUE, NumberFormat, NumberParseError, is_number
from gpu_ppls.names import deduplicate_names

# The reasons for excluding a column, as the summary prints them.
TEXT, DATES, EMPTY, INDEX, ID = "text", "dates", "empty", "row index", "id"

_ID_NAME = re.compile(
    r"(?i:(sample|specimen|subject|patient|spectrum|scan|record|observation|file)s?"
    r"[\W_]*(id|no|nr|num|number|name|code|label)?|(row|obs|run)[\W_]*(id|no|nr|number|names?)"
    r"|(.*[\W_])?id|id[\W_].*|identifier|uuid|name|#)\W*|.*[a-z]I[Dd]"
)
# These also name measurements, NO among them, so they need integer cells to match.
_COUNTER_NAME = re.compile(r"(no|nr|num|number|index|idx|row|obs|run|case|key|level_0)\W*", re.I)
_COMPOUND_ID = re.compile(r"id[\W_]+\w.*|(?!sample).+id", re.I)
_FRACTION = re.compile(r"[-+]?\d*[.,]\d*[1-9]\d*")
_DATE_NAME = re.compile(r"date|datetime|timestamp", re.I)
_NO_NAME = re.compile(r"|Unnamed: \d+(\.\d+)?|__index_level_\d+__|\.\.\.1")
_DATE = re.compile(r"\d{1,4}([-/.])\w{1,3}\1\d{1,4}([ T].*)?|\d\d?:\d\d.*|\d\d? [A-Za-z]{3,9} \d+")
_ANNOTATED_NUMBER = re.compile(
    r"[<>≤≥~$€£(]*=?\s*[-+]?\d[\d.,'\s]*[-)%*€]?|[-+]?\d+([.,]\d+\s*|\s+)[^\d\s]\S{0,7}|"
    + ERROR_VALUE.pattern
)


@dataclass
class TableSchema:
    """A table's columns. Those without an entry in `labels` hold measurements."""

    names: list[str]
    named: bool
    labels: dict[int, str] = field(default_factory=dict)  # column: reason for exclusion
    ids: list[int] = field(default_factory=list)  # candidate id columns, best first
    unnamed: set[int] = field(default_factory=set)  # columns with an empty header cell
    with_errors: set[int] = field(default_factory=set)  # columns with a sheet's error cells
    has_default_index: bool = False  # whether pandas labelled the rows 0, 1, ... without a column
    arrays: dict[str, range] = field(default_factory=dict)  # array name: its columns

    def has_default_names(self) -> bool:
        """Whether the measurements are named 0, 1, ..., as pandas names the columns of an array."""
        names = (name for column, name in enumerate(self.names) if column not in self.labels)
        return self.named and all(name == str(number) for number, name in enumerate(names))


def is_id_name(name: str) -> bool:
    return len(name) < 60 and bool(_ID_NAME.fullmatch(name.strip()))


def classify_cells(cells: Sequence[str], number_format: NumberFormat) -> str | None:
    """Return the label kind of these cells, or None if they are measurements.

    A minority of words, or numbers with a unit or a '<', leave a column numeric, so that parsing
    fails with their location and no predictor is dropped silently.
    """
    try:
        return EMPTY if all(map(math.isnan, number_format.parse_numbers(cells).tolist())) else None
    except NumberParseError:
        filled = [cell.strip() for cell in cells if not number_format.is_missing(cell)]
    if 2 * sum(1 for cell in filled if _DATE.fullmatch(cell)) > len(filled):
        return DATES
    numbers = sum(1 for cell in filled if is_number(cell) or _ANNOTATED_NUMBER.fullmatch(cell[:60]))
    distinct_words = len({cell for cell in filled if not is_number(cell)})
    return None if 2 * numbers >= len(filled) or numbers >= distinct_words else TEXT


def _parse_integers(cells: Sequence[str]) -> list[int] | None:
    digits = [cell.strip().removesuffix(".0") for cell in cells]
    return list(map(int, digits)) if all(d.isdecimal() and len(d) < 19 for d in digits) else None


def is_row_counter(cells: Sequence[str]) -> bool:
    start = _parse_integers(cells[:10])
    return start is not None and len(start) > 2 and set(np.diff(start)) == {1}


def _is_row_index(cells: Sequence[str], row_count: int) -> bool:
    """Whether a column counts from 0 or 1 and never restarts. `cells` ends with its last row."""
    values = _parse_integers(cells)
    if not values or values[0] > 1 or not is_row_counter(cells):
        return False
    # A cycle between the sampled rows leaves the last value too low.
    return bool((np.diff(values) > 0).all()) and values[-1] - values[0] >= row_count - 1


def _is_id_column(name: str, cells: Sequence[str], leading: bool) -> bool:
    """`leading` is whether only label columns precede this one."""
    if not leading and not name.lower().endswith("id"):
        return False
    if (not leading or _COMPOUND_ID.fullmatch(name)) and any(
        _FRACTION.fullmatch(cell.strip()) for cell in cells
    ):
        return False  # a measurement, such as "pipe ID" or "ID fan speed"
    if not leading:
        return is_id_name(name)
    return is_id_name(name) or bool(_COUNTER_NAME.fullmatch(name) and _parse_integers(cells))


def infer_schema(
    header: Sequence[str] | None,
    width: int,
    samples: Mapping[int, Sequence[str]],
    labels: Mapping[int, str],
    row_count: int,
) -> TableSchema:
    """Name the columns, and add indexes and ids to the `labels` from `classify_cells`."""
    kinds = dict(labels)
    header_names = [" ".join(name.split()) for name in header or ()]
    unnamed = {column for column, name in enumerate(header_names) if _NO_NAME.fullmatch(name)}
    leading = True
    filled = [column for column in range(width) if kinds.get(column) != EMPTY]
    for column in filled:
        cells = samples.get(column, ())
        if header is None:
            if len(filled) > 1 and _is_row_index(cells, row_count):
                kinds[column] = INDEX
            break
        name = header_names[column]
        if column in unnamed and (leading or name):
            kinds[column], header_names[column] = INDEX, "index"
        elif _is_id_column(name, cells, leading):
            kinds[column] = ID
        elif _DATE_NAME.fullmatch(name):
            kinds[column] = DATES
        leading = leading and column in kinds

    def get_id_priority(column: int) -> int | None:
        kind, cells = kinds[column], samples.get(column, ())
        if kind == ID:
            return 0
        if kind == INDEX:
            return 3 if is_row_counter(cells) else 1
        if kind in (TEXT, DATES) and (column == filled[0] or len(set(cells)) == len(cells)):
            return 2
        return None

    ranked = [(p, c) for c in kinds if (p := get_id_priority(c)) is not None]
    ids = [column for _, column in sorted(ranked)]
    names = [name or f"x{column + 1}" for column, name in enumerate(header_names or [""] * width)]
    return TableSchema(deduplicate_names(names), header is not None, kinds, ids, unnamed)
