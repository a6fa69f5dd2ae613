"""Parse the text of a cell as a number, a missing value or a label."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from gpu_ppls.errors import InputError
from gpu_ppls.rows import Array

MISSING_TOKENS = frozenset(
    {"", "na", "n/a", "n.a.", "#n/a", "<na>", "nan", "null", "none", "-", ".", "?"}
)
UNCALCULATED = "#UNCALCULATED!"  # stands for a formula whose result was not saved
ERROR_VALUE = re.compile(r"#[A-Z/0]+[!?]")  # of a spreadsheet, such as #REF!
LABEL_DTYPE = np.dtypes.StringDType()

_SWAP_MARKS = str.maketrans(",.", ".,")
_DIGITS_TO_ONE = str.maketrans("23456789", "1" * 8)
_BOOLEANS = {"true": 1.0, "false": 0.0}
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?")
_GROUPING_SPACE = re.compile(r"(?<=\d)[\xa0\u202f'’](?=\d{3}(?!\d))")
_FORTRAN_EXPONENT = re.compile(r"(?<=\.)(\d*)d(?=[-+]\d+$)")
_FRACTION = re.compile(r"[-+]?(?:\d{1,3}(?:[.,]\d{3})*|\d*)([.,])\d+(?:[eEdD][-+]?\d+)?")
_AMBIGUOUS_NUMBER = re.compile(r"[-+]?[1-9]\d{0,2}([.,])\d{3}(?:\1\d{3})*")


class NumberParseError(Exception):
    """The cell at `index` is not a number."""

    def __init__(self, index: int) -> None:
        self.index = index


@dataclass(frozen=True)
class NumberFormat:
    """The decimal mark of a file, and the words that stand for a missing value."""

    decimal: str = "."
    explicit: bool = False  # set by --decimal, which disambiguates 1,234
    na_values: tuple[str, ...] = ()  # of --na-values

    @cached_property
    def missing_tokens(self) -> frozenset[str]:
        """In lower case. Numbers in `na_values` are replaced by value instead, after parsing."""
        words = (word.strip().lower() for word in self.na_values if not is_number(word))
        return MISSING_TOKENS.union(words)

    def is_missing(self, cell: str) -> bool:
        return cell.strip().lower() in self.missing_tokens

    def parse_number(self, cell: str) -> float | None:
        """Return the cell's value: NaN if it is missing, and None if it is not a number."""
        text = cell.translate(_SWAP_MARKS) if self.decimal == "," else cell
        if "_" in text:  # Python would read the label 1_2 as twelve
            return math.nan if self.is_missing(cell) else None
        try:
            return float(text)
        except ValueError:
            pass
        if self.is_missing(cell):
            return math.nan
        text = unicodedata.normalize("NFKC", _GROUPING_SPACE.sub("", text))
        text = text.strip().lower().replace("\u2212", "-")
        if _GROUPED.fullmatch(text) and (self.explicit or "." in text):
            text = text.replace(",", "")
        try:
            return float(_FORTRAN_EXPONENT.sub(r"\1e", text))
        except ValueError:
            return _BOOLEANS.get(text)

    def parse_numbers(self, cells: Sequence[str]) -> Array:
        """Parse all cells, or raise NumberParseError for the first invalid one."""
        joined = "\0".join(cells)
        if cells and "_" not in joined:
            plain = joined.translate(_SWAP_MARKS).split("\0") if self.decimal == "," else cells
            with suppress(ValueError):
                return np.array(plain, dtype=np.float64)
        values = list(map(self.parse_number, cells))
        if None in values:
            raise NumberParseError(values.index(None))
        return np.array(values, dtype=np.float64)

    def create_parse_error(self, location: str, cell: str) -> InputError:
        """Create the error for a non-numeric cell in a numeric column."""
        shown = cell.strip()[:40]
        if shown == UNCALCULATED:
            return InputError(
                f"{location} is a formula with no saved result: open and save the workbook in a "
                "spreadsheet program, or leave the column out with --drop"
            )
        if _FRACTION.fullmatch(shown):
            return InputError(
                f"{location}: {shown!r} is not a number with {self.decimal!r} as the decimal mark: "
                "correct it or, if that is a thousands separator or the true mark, give --decimal"
            )
        return InputError(
            f"{location}: {shown!r} is not a number: correct it, empty the cell if the value is "
            "missing (or name the word with --na-values), or leave the column out with --drop"
        )


def parse_any_number(cell: str) -> float | None:
    """As `NumberFormat.parse_number`, with a comma as the decimal mark if the cell has one."""
    return NumberFormat("," if "," in cell else ".").parse_number(cell)


def is_number(cell: str) -> bool:
    """Whether the cell holds a value under either decimal mark."""
    values = (NumberFormat(mark).parse_number(cell) for mark in ".,")
    return any(value is not None and not math.isnan(value) for value in values)


def parse_grouped_integer(cell: str) -> int | None:
    """Return the value of a cell such as 1,000 or 1.000, read with a thousands separator."""
    text = cell.strip()
    return int(re.sub("[.,]", "", text)) if _AMBIGUOUS_NUMBER.fullmatch(text) else None


def detect_number_format(
    title: str, rows: Sequence[Sequence[str]], explicit: str | None, default: str | None
) -> NumberFormat:
    """Choose the decimal mark by majority. Ambiguous cells such as 1.234 need a `default`."""
    if explicit:
        return NumberFormat(explicit, explicit=True)
    if default == "." and not any("," in "".join(row) for row in rows):
        return NumberFormat()
    votes = {".": 0, ",": 0}
    # Many cells differ only in their digits, and are matched once.
    patterns = Counter("\0".join(map("\0".join, rows)).translate(_DIGITS_TO_ONE).split("\0"))
    for pattern, count in patterns.items():
        fraction = _FRACTION.fullmatch(pattern.strip())
        if fraction and not _AMBIGUOUS_NUMBER.fullmatch(fraction[0]):
            votes[fraction[1]] += count
    if any(votes.values()):
        return NumberFormat(max(votes, key=votes.__getitem__))
    ambiguous: dict[int, str] = {}
    integer_columns: set[int] = set()
    for row in rows:
        for column, cell in enumerate(map(str.strip, row)):
            if _AMBIGUOUS_NUMBER.fullmatch(cell):
                ambiguous[column] = cell
            elif cell.isdecimal():
                integer_columns.add(column)
    for column, cell in ambiguous.items():
        if "," in cell or (default != "." and column in integer_columns):
            raise InputError(
                f"{title}: {cell!r} may have a decimal mark or a thousands separator: "
                "say which with --decimal . or --decimal ,"
            )
    return NumberFormat()


def format_cell(value: object, decimal: str = ".") -> str:
    """Format a typed value as CSV text, with 100.0 as 100."""
    if isinstance(value, float):
        return "" if math.isnan(value) else repr(value).removesuffix(".0").replace(".", decimal)
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return "" if value is None else str(getattr(value, "value", value))  # unwraps a CellError


def to_labels(cells: Iterable[str]) -> Array:
    return np.array([cell.strip() for cell in cells], dtype=LABEL_DTYPE)
