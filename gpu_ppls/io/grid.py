"""Tables held in memory as cells: sheets, and text with samples in columns."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import compress, takewhile

import numpy as np

from gpu_ppls.errors import InputError
from gpu_ppls.io.blank_rows import BlankRows
from gpu_ppls.io.cells import ERROR_VALUE, UNCALCULATED, format_cell, to_labels
from gpu_ppls.io.header import Row, count_cells
from gpu_ppls.io.layout import detect_layout, get_sample_size
from gpu_ppls.io.table import ColumnSelection, OpenRequest, ReadContext, Table, TableSlice
from gpu_ppls.rows import Array, shift_slice

_NUL = "\0"  # one string per column takes far less memory than one per cell


@dataclass(frozen=True)
class GridColumn:
    """A column's text cells, followed by a sheet's numeric cells, which need no parsing."""

    joined: str
    numbers: Array = field(default_factory=lambda: np.empty(0))
    decimal: str = "."

    @classmethod
    def from_cells(cls, cells: Iterable[str]) -> "GridColumn":
        return cls(_NUL.join(cells))

    @property
    def text_count(self) -> int:
        return self.joined.count(_NUL) + 1

    def get_cells(self, rows: slice) -> list[str]:
        texts = self.joined.split(_NUL)
        below = slice(max(rows.start - len(texts), 0), max(rows.stop - len(texts), 0))
        return texts[rows] + [format_cell(x, self.decimal) for x in self.numbers[below].tolist()]


@dataclass
class Grid:
    """Cells, with the file locations of the table's rows and columns."""

    title: str
    columns: list[GridColumn]
    row_locations: tuple[str, Sequence[int]]  # such as "line" and the line numbers
    column_locations: tuple[str, Sequence[int]]


def build_grid(
    title: str, rows: Sequence[tuple[int, Sequence[object]]], first_column: int, decimal: str
) -> Grid:
    """Build a grid from a sheet's numbered rows."""

    def build_column(values: Sequence[object]) -> GridColumn:
        kinds = list(map(type, values))
        texts = max(len(values) - len(list(takewhile({float}.__contains__, reversed(kinds)))), 1)
        joined = _NUL.join([format_cell(value, decimal) for value in values[:texts]])
        return GridColumn(joined, np.array(values[texts:], np.float64), decimal)

    columns = list(map(build_column, zip(*(row for _, row in rows), strict=True)))
    numbers = range(first_column, first_column + len(columns))
    return Grid(title, columns, ("row", [number for number, _ in rows]), ("column", numbers))


def build_transposed_grid(
    title: str, unit: str, rows: Iterable[tuple[int, Row]], first_column: int = 1
) -> Grid:
    """Build the grid whose columns are these numbered rows, without the titles above them."""
    lines = [(number, len(row), count_cells(row), _NUL.join(row)) for number, row in rows]
    length = Counter(line[1] for line in reversed(lines)).most_common(1)[0][0]
    width = max(filled for _, cells, filled, _ in lines if cells == length)
    top = next(i for i, line in enumerate(lines) if 2 * line[2] > width)
    columns: list[str] = []
    for number, cells, filled, joined in lines[top:]:
        if not columns and cells == length - 1 and filled < width:  # R's short header
            joined, cells = _NUL + joined, length
        if cells < width or filled > width:
            raise InputError(
                f"{title}, {unit} {number} has {cells:,} cell(s) where the others have {width:,}"
            )
        columns.append(joined.rsplit(_NUL, cells - width)[0])
    used = np.zeros(width, dtype=bool)
    for column in columns:
        used |= [bool(cell.strip()) for cell in column.split(_NUL)]
        if used.all():
            break
    else:
        columns = [_NUL.join(np.array(c.split(_NUL), dtype=object)[used]) for c in columns]
    locations = ("column", (np.flatnonzero(used) + first_column).tolist())
    line_numbers = [line[0] for line in lines[top:]]
    return Grid(title, list(map(GridColumn, columns)), locations, (unit, line_numbers))


class GridTable(Table):
    is_parsed = True

    def __init__(self, grid: Grid, request: OpenRequest, decimal: str | None = ".") -> None:
        self.title, self._grid = grid.title, grid
        unit, numbers = grid.row_locations
        size = 30 + get_sample_size(len(grid.columns))
        tail = min(max(len(numbers) - size, 0), size // 4)
        last = slice(len(numbers) - tail, len(numbers))
        ends = ([*c.get_cells(slice(0, size)), *c.get_cells(last)] for c in grid.columns)
        rows = list(zip(*ends, strict=True))

        def format_row(row: int) -> str:
            return f"{self.title}, {unit} {numbers[row]}"

        layout = detect_layout(
            self.title, rows[:size], rows[size:], len(numbers), request, format_row, decimal
        )
        self.columns, self.number_format = layout.columns, layout.number_format
        self._first_row = layout.leading_row_count
        self.n_rows = len(numbers) - layout.leading_row_count - layout.trailing_row_count
        blanks = np.setdiff1d(np.arange(numbers[0], numbers[-1]), numbers, assume_unique=True)
        blank_rows = BlankRows(
            np.searchsorted(numbers, blanks), blanks, np.full(len(blanks), True), unit
        )
        self.blank_rows = blank_rows.crop(self._first_row, self.n_rows, self.columns.named)
        self.notes = layout.notes
        has_errors = (ERROR_VALUE.search(column.joined) for column in grid.columns)
        self.columns.with_errors = set(compress(range(len(grid.columns)), has_errors))
        for column in grid.columns[len(self.columns.names) :]:
            if "".join(column.get_cells(slice(self._first_row, len(numbers)))).strip():
                raise InputError(f"{self.title} has values beside the table, under no name")

    def format_location(self, row: int, column: int | None) -> str:
        unit, numbers = self._grid.row_locations
        location = f"{self.title}, {unit} {numbers[row + self._first_row]}"
        if column is None:
            return location
        unit, numbers = self._grid.column_locations
        name = f" ({self.columns.names[column]!r})" if self.columns.named else ""
        return f"{location}, {unit} {numbers[column]}{name}"

    def read(self, rows: slice, selection: ColumnSelection, context: ReadContext) -> TableSlice:
        local = shift_slice(rows, self._first_row)

        def read_matrix(columns: Sequence[int]) -> Array:
            values = np.empty((rows.stop - rows.start, len(columns)))
            for position, column in enumerate(columns):
                grid_column = self._grid.columns[column]
                first = grid_column.text_count
                split = min(max(first, local.start), local.stop)
                cells = grid_column.get_cells(slice(local.start, split))
                below = shift_slice(slice(split, local.stop), -first)
                values[len(cells) :, position] = grid_column.numbers[below]
                values[: len(cells), position] = self._parse_cells(cells, rows.start, [column])
            return values

        labels = [to_labels(self._grid.columns[c].get_cells(local)) for c in selection.labels]
        for column, cells in zip(selection.labels, labels, strict=True):
            for row in np.flatnonzero(cells == UNCALCULATED)[:1].tolist():
                location = self.format_location(rows.start + row, column)
                raise self.number_format.create_parse_error(location, UNCALCULATED)
        return TableSlice(read_matrix(selection.predictors), read_matrix(selection.numbers), labels)
