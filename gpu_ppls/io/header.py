"""Find the header and the first data row among titles, units and axis rows."""

import re
from collections import Counter
from collections.abc import Sequence

import numpy as np

from gpu_ppls.errors import InputError
from gpu_ppls.io.axis import is_monotonic
from gpu_ppls.io.cells import (
    ERROR_VALUE,
    NumberFormat,
    is_number,
    parse_grouped_integer,
)
from gpu_ppls.io.columns import (
    classify_cells,
    is_id_name,
    is_row_counter,
)
from gpu_ppls.io.table import OpenRequest, RowFormatter
from gpu_ppls.names import normalize_name
from gpu_ppls.rows import Array

type Row = Sequence[str]

_AXIS_NAME = re.compile(r"wave\s*(length|number)|raman|(nm|cm-1|ppm|m/z)$", re.I)
_SECOND_AXIS_NAME = re.compile(
    _AXIS_NAME.pattern + r"|\W*(pixel|channel|frequency|energy|1/cm|cm\^?-1|nm|[µu]m|ev)s?\b\D*$",
    re.I,
)
_UNIT = re.compile(r"[(\[].*[)\]]|[%‰$€£¥]|°.|.{1,4}/.{1,4}|[kmµn]?[gml]|ppm|a\.?u\.?|units?", re.I)
_SPLIT_THOUSANDS = re.compile(r"(?<![^,])([1-9]\d?),(\d{3})(?![^,])")


def count_cells(row: Row) -> int:
    """Count the cells, excluding trailing empty ones."""
    length = len(row)
    while length and not row[length - 1].strip():
        length -= 1
    return length


def get_modal_length(rows: Sequence[Row]) -> int:
    """Return the most frequent cell count. Later rows win a tie."""
    return Counter(map(len, reversed(rows))).most_common(1)[0][0]


def _is_evenly_spaced(values: Array) -> bool:
    steps = np.diff(values[np.isfinite(values)])
    return len(steps) > 1 and bool(np.ptp(steps) < 0.02 * abs(steps[0]))


def _is_outlying(values: Array, others: Sequence[Array]) -> bool:
    """Whether most of a row's values lie far outside the range of their columns in `others`."""
    low, high = np.fmin.reduce(others), np.fmax.reduce(others)
    with np.errstate(invalid="ignore", over="ignore"):
        outlying = np.maximum(low - values, values - high) > 10 * (high - low)
    return len(others) > 2 and bool(2 * outlying.sum() > np.isfinite(values).sum())


def _has_shape_of(values: Array, others: Sequence[Array]) -> bool:
    """Whether all of `others` are monotonic in the direction of `values`."""
    finite = np.isfinite(values)
    direction = np.sign(values[finite][-1] - values[finite][0])
    steps = np.sign(np.diff(np.array(others)[:, finite]))
    return bool((direction * steps > 0).mean() >= 0.95)


class HeaderDetector:
    """Compares a table's first `rows` with its `body`, which is assumed to be data."""

    def __init__(
        self, rows: Sequence[Row], body: Sequence[Row], row_count: int, fmt: NumberFormat
    ) -> None:
        self.rows, self.row_count, self.number_format = rows, row_count, fmt
        self.length = get_modal_length(body)
        self.body = [row for row in body if len(row) == self.length][-20:]
        self.width = max(map(count_cells, self.body))
        # A few hundred columns suffice to distinguish a header from data.
        probed = sorted({*range(min(self.width, 200)), *range(self.width)[-50:]})
        samples = {column: [row[column] for row in self.body] for column in probed}
        self.numeric = [c for c in probed if classify_cells(samples[c], fmt) is None]
        self.used = [c for c in probed if "".join(samples[c]).strip()]

    def get_cells(self, row: Row) -> list[str]:
        return [row[column].strip() for column in self.numeric if column < len(row)]

    def parse_values(self, row: Row) -> Array:
        return np.array(list(map(self.number_format.parse_number, self.get_cells(row))), np.float64)

    def get_words(self, row: Row) -> list[str]:
        cells = self.get_cells(row)
        return [c for c in cells if not self.number_format.is_missing(c) and not is_number(c)]

    def is_numeric(self, row: Row) -> bool:
        numbers = sum(map(is_number, self.get_cells(row)))
        if 2 * numbers == len(self.numeric):
            return numbers > 0 and len(row) == self.length
        return 2 * numbers > len(self.numeric) and self.matches_width(row)

    def matches_width(self, row: Row) -> bool:
        """Whether the row has a cell for each column, allowing for R's short header."""
        return len(row) >= self.width - 1 and count_cells(row) <= self.length

    def get_first_cell(self, row: Row) -> str:
        """Return the cell in the table's first used column."""
        return "".join(row[self.used[0] :][:1]).strip()

    def count_names(self, row: Row) -> int:
        return len({row[column].strip() for column in self.used if column < len(row)} - {""})

    def is_text_row(self, row: Row) -> bool:
        """Whether the row spans the table, unlike a title, and has text in numeric columns."""
        filled = sum(1 for cell in row if cell.strip()) + (not self.get_first_cell(row))
        spans = 2 * filled > len(self.used) or len(row) == self.length - 1 == 1
        return spans and bool(self.get_words(row) or len(row) < self.length)

    def is_sparse_data(self, row: Row) -> bool:
        return len(row) == self.length and any(self.get_cells(row)) and not self.get_words(row)

    def is_units(self, row: Row) -> bool:
        cells, words = self.get_cells(row), self.get_words(row)
        if any(is_number(cell) or ERROR_VALUE.fullmatch(cell) for cell in cells):
            return False
        # In a table with ids, a sample has one. A dash is the unit of a pure number.
        has_ids = self.used[0] not in self.numeric
        if has_ids and self.get_first_cell(row) in ("", "-") and (words or "-" in cells):
            return True
        filled = sum(1 for cell in row if cell.strip() not in ("", "-"))
        if len(words) == 1:
            return filled == 1 < len(self.used) - 1 or bool(_UNIT.fullmatch(words[0]))
        return bool(words)

    def _parse_with_later(self, index: int) -> tuple[Array, list[Array]]:
        """Return the values of a row, and those of the comparable rows below it."""
        values = self.parse_values(self.rows[index])
        later = self.body if len(self.rows) > index + 20 else self.rows[index + 1 :]
        below = [self.parse_values(row) for row in later if len(row) == self.length]
        return values, [other for other in below if len(other) == len(values)]

    def is_second_axis(self, index: int) -> bool:
        """Whether a row below the header gives the axis in other units, such as wavenumbers."""
        values, below = self._parse_with_later(index)
        count = np.isfinite(values).sum()
        if count < 3 or not below or not is_monotonic(values):
            return False
        label, next_label = map(self.get_first_cell, self.rows[index : index + 2])
        if _SECOND_AXIS_NAME.match(label) and not _SECOND_AXIS_NAME.match(next_label):
            return True
        if not label and next_label and self.used[0] not in self.numeric:
            return self.is_axis_row(index)
        # A sample can be outlying too, but then it has the shape of the other samples.
        return bool(count >= 8 and _is_outlying(values, below) and not _has_shape_of(values, below))

    def is_axis_row(self, index: int) -> bool:
        """Whether a numeric row is monotonic like an axis, and unlike the rows below it."""
        values, below = self._parse_with_later(index)
        count = int(np.isfinite(values).sum())
        if count < 2 or not below or not is_monotonic(values):
            return False
        if _is_outlying(values, below) and (count > 2 or abs(values[0]) >= 100):
            return True
        if _is_evenly_spaced(values):
            return not any(map(_is_evenly_spaced, below))
        return count >= 8 and not any(map(is_monotonic, below))

    def is_grouped_axis(self, row: Row) -> bool:
        """Whether a row is an axis such as 1,000 and 1,002, which are no numbers in this file."""
        invalid = (c for c in self.get_cells(row) if self.number_format.parse_number(c) is None)
        values = list(filter(None, map(parse_grouped_integer, invalid)))
        return len(set(values)) > 2 and is_monotonic(np.array(values))

    def check_unquoted_thousands(self, index: int, format_row: RowFormatter) -> None:
        """Reject a header whose names were split at their thousands separators."""
        row = self.rows[index]
        splits = list(_SPLIT_THOUSANDS.finditer(",".join(row))) if len(row) > self.length else []
        if len(splits) > 1 and len(row) - len(splits) == self.length:
            raise InputError(
                f"{format_row(index)} has {len(row):,} names for {self.length:,} columns, because "
                f"names such as {splits[0][0]} are split at their comma: put them in quotes, or "
                "remove their thousands separators"
            )

    def is_header(self, index: int) -> bool | None:
        """Whether a mostly numeric row is the header; None if that is ambiguous."""
        row = self.rows[index]
        first_cell = self.get_first_cell(row)
        if len(row) == self.length - 1 or is_id_name(first_cell) or _AXIS_NAME.match(first_cell):
            return True
        if self.is_grouped_axis(row):
            return True
        axis = self.is_axis_row(index)
        if self.get_words(row):
            return True if axis else None
        first_column = [self.get_first_cell(below) for below in self.rows[index + 1 : index + 11]]
        has_labels = is_row_counter(first_column) or self.used[0] not in self.numeric
        if not first_cell and (axis or has_labels):
            return True
        return None if axis else False

    def resolve_header(self, index: int, expected_row_count: int | None) -> bool | None:
        """Decide a row that `is_header` left ambiguous, by its spacing or by the row count."""
        values, below = self._parse_with_later(index)
        if expected_row_count == self.row_count - index - 1:
            return True
        if self.get_words(self.rows[index]):
            return None
        is_outlying = _is_outlying(values, below)
        if _is_evenly_spaced(values):
            return True if is_outlying or np.isfinite(values).sum() >= 8 else None
        return False if expected_row_count == self.row_count - index and not is_outlying else None

    def find_header(self, first: int, request: OpenRequest, format_row: RowFormatter) -> int | None:
        """Return the index of the header, given that of the `first` mostly numeric row."""
        rows = self.rows
        if first:
            self.check_unquoted_thousands(first - 1, format_row)
        text_rows = [index for index in range(first) if self.is_text_row(rows[index])]
        for index in (*reversed(text_rows), first):
            if has_expected_name(rows[index], request.expected_names):
                return index
        # In a narrow table, a title such as "Scans,32" looks like a data row.
        for index, row in enumerate(rows[first:30], first):
            first_cell = self.get_first_cell(row)
            if first_cell and not self.is_numeric(row) and self.is_text_row(row):
                if has_expected_name(row, request.expected_names) or is_id_name(first_cell):
                    return index
            elif is_number(first_cell):
                break
        # Every row above a row of the wrong width is a title too.
        short = [index for index in range(first - 1) if len(rows[index]) < self.width]
        titles = max([-1, *short, *(i for i in range(first) if not self.matches_width(rows[i]))])
        if below := [index for index in text_rows if index > titles]:
            plain = [i for i in below if not self.has_only_units(rows[i])]
            best = max(plain or below, key=lambda index: (self.count_names(rows[index]), index))
            if self.count_names(rows[best]) >= len(self.used) - 1 or not self.is_axis_row(first):
                return best
        has_header = self.is_header(first)
        if has_header is False and titles == first - 1 and titles in text_rows:
            return titles  # a header with too many names or too few, which _align_names rejects
        has_header = request.options.header or has_header
        if has_header is None:
            has_header = self.resolve_header(first, request.expected_row_count)
        if has_header is None:
            hint = "say which with --header or --no-header"
            raise InputError(
                f"{format_row(first)} may hold column names, such as wavelengths, or data: "
                + ("give the file a header of words" if request.for_responses else hint)
            )
        return first if has_header else None

    def is_variable_row(self, index: int, request: OpenRequest) -> bool:
        """Whether a row with a requested name first holds its values, as in a transposed table."""
        row = self.rows[index]
        first_cell = self.get_first_cell(row)
        cells = [row[column] for column in self.used[1:] if column < len(row)]
        names = [name for name in request.expected_names if name != request.options.id]
        if is_number(first_cell) or is_id_name(first_cell) or len(cells) < 5:
            return False
        if not has_expected_name([first_cell], names):
            return False
        parsed = list(map(self.number_format.parse_number, cells))
        if None in parsed:
            return False
        values = np.array(parsed, np.float64)
        if is_monotonic(values):  # wavelengths, or sorted values below a line of sample names
            above = self.rows[index - 1] if index else ()
            has_samples = self.count_names(above) >= len(cells) and self.is_text_row(above)
            return has_samples and not _is_evenly_spaced(values)
        first_column = [self.number_format.parse_number(self.get_first_cell(r)) for r in self.body]
        return index > 0 or None in first_column or is_monotonic(np.array(first_column, np.float64))

    def has_only_units(self, row: Row) -> bool:
        return all(map(_UNIT.fullmatch, self.get_words(row) or "x"))

    def find_data(self, request: OpenRequest, format_row: RowFormatter) -> tuple[int | None, int]:
        """Return the index of the header, if any, and that of the first data row."""
        rows, no_header = self.rows, request.options.header is False
        first = next((index for index, row in enumerate(rows) if self.is_numeric(row)), None)
        if first is None:  # only labels, or no data at all
            return (None, 0) if no_header else (0, 1)
        header = None if no_header else self.find_header(first, request, format_row)
        if header is not None:
            if not request.options.header and self.is_variable_row(header, request):
                name = self.get_first_cell(rows[header])
                raise InputError(
                    f"{format_row(header)} holds the values of {name!r}, "
                    f"not column names{request.format_transpose_hint()}"
                    + " (or, if they are names, --header)"
                    * (not request.for_responses)
                )
            start = header + 1
            while start < len(rows) - 1 and (
                self.is_units(rows[start]) or self.is_second_axis(start)
            ):
                start += 1
            return header, start
        while first and self.is_sparse_data(rows[first - 1]):
            first -= 1
        return None, first


def has_expected_name(row: Row, expected_names: Sequence[str]) -> bool:
    if not expected_names:
        return False
    cells = set(map(normalize_name, (*row[:200], *row[-50:])))
    found = [name for name in expected_names if normalize_name(name) in cells]
    return len(found) > 2 or not all(map(is_number, found))
