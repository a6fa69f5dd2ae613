"""Detect a table's layout: its data rows, number format, column names and column kinds."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from gpu_ppls.errors import InputError
from gpu_ppls.io.cells import (
    UNCALCULATED,
    NumberFormat,
    detect_number_format,
    is_number,
)
from gpu_ppls.io.columns import (
    TableSchema,
    classify_cells,
    infer_schema,
)
from gpu_ppls.io.header import HeaderDetector, Row, count_cells, get_modal_length
from gpu_ppls.io.limits import check_column_count
from gpu_ppls.io.table import OpenRequest, RowFormatter
from gpu_ppls.names import format_names

_SUMMARY = re.compile(r"((grand )?totals?|sum|mean|average|std\.? ?dev|stdev)\W*", re.I)
# Alone, one of these may be a sample's name.
_STATISTIC = re.compile(
    r"(sd|std|min(imum)?|max(imum)?|median|%?rsd|cv|count|var(iance)?)\W*", re.I
)


@dataclass
class TableLayout:
    """Row counts exclude blank rows."""

    columns: TableSchema
    number_format: NumberFormat
    leading_row_count: int
    trailing_row_count: int
    notes: list[str]


def get_sample_size(width: int) -> int:
    """Return the number of rows to sample for classifying `width` columns."""
    return min(max(20_000 // max(width, 1), 12), 400)


def _get_first_cell(row: Row) -> str:
    return next(filter(None, map(str.strip, row)), "")


def _transpose_rows(rows: Sequence[Row], width: int) -> list[Row]:
    padded = ([*row[:width], *[""] * (width - len(row))] for row in rows)
    return list(zip(*padded, strict=True))


def _align_names(header: Row, data: Sequence[Row], location: str) -> list[str]:
    """Return one name per column, empty where the header has none."""
    names = list(header)
    length = get_modal_length(data)
    width = max(count_cells(row) for row in data if len(row) == length)
    if names[0].strip() == "#" and len(names) > length:  # as numpy.savetxt writes it
        del names[0]
    names[0] = names[0].removeprefix("# ")
    count = count_cells(names)
    if len(names) == length - 1 and count < width:  # R leaves the row names' column out
        row_names = [row[0].strip() for row in data]
        fractional = all(map(is_number, row_names)) and not all(map(str.isdecimal, row_names))
        if len(set(row_names)) == len(row_names) and not fractional:
            return ["", *names[:count]]
    if count > length or len(names) < width:
        raise InputError(
            f"{location} has {count:,} names, but the rows below have {width:,} cells: "
            "give each column one name, or ignore the line with --no-header"
        )
    return names[: max(count, width)]


def _find_summary_rows(rows: Sequence[Row]) -> list[str]:
    """Return the names of the totals and statistics below the data, last first."""
    names: list[str] = []
    for name in map(_get_first_cell, reversed(rows[3:])):
        if not (_SUMMARY.fullmatch(name) or (_STATISTIC.fullmatch(name) and name not in names)):
            break
        names.append(name)
    return names if len(names) > 1 or any(map(_SUMMARY.fullmatch, names)) else []


def detect_layout(
    title: str,
    head: Sequence[Row],
    tail: Sequence[Row],
    row_count: int,
    request: OpenRequest,
    format_location: RowFormatter,
    default_decimal: str | None = ".",
) -> TableLayout:
    """Detect the layout of `row_count` rows from the first of them and the last."""
    if not head:
        raise InputError(f"{title} is empty")
    rows = [*head, *tail]
    check_column_count(title, max(map(len, rows)))
    summary_rows = _find_summary_rows(rows)
    summary_note = f"{title}: skipped the closing row(s) {format_names(summary_rows[::-1])}"
    notes = [summary_note] if summary_rows else []
    below = len(summary_rows)
    del rows[len(rows) - below :]
    body = rows[len(rows) // 2 :]

    def detect_format(sample: Sequence[Row]) -> NumberFormat:
        detected = detect_number_format(title, sample, request.options.decimal, default_decimal)
        return replace(detected, na_values=request.options.na_values)

    number_format = detect_format(body)
    header, start = HeaderDetector(head, body, row_count - below, number_format).find_data(
        request, format_location
    )
    data = rows[start:]
    if not data:
        raise InputError(f"{title} has names but no rows of numbers")
    number_format = detect_format(data)
    if header is None:
        length = get_modal_length(data)
        names, width = None, max(count_cells(row) for row in data if len(row) == length)
    else:
        names = _align_names(head[header], data, format_location(header))
        width = len(names)
        if UNCALCULATED in names:
            location = f"{format_location(header)}, name {names.index(UNCALCULATED) + 1}"
            raise number_format.create_parse_error(location, UNCALCULATED)
    skipped = start - (header is not None)
    if skipped:
        notes.append(
            f"{title}: skipped {skipped} line(s) of titles, units or axis values above the data"
        )
    samples = dict(enumerate(_transpose_rows(data, width)))
    labels = {c: kind for c in samples if (kind := classify_cells(samples[c], number_format))}
    schema = infer_schema(names, width, samples, labels, row_count - start - below)
    return TableLayout(schema, number_format, start, below, notes)
