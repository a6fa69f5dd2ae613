"""Read blank rows as rows of missing values."""

import numpy as np

from gpu_ppls.io.blank_rows import BlankRows
from gpu_ppls.io.cells import LABEL_DTYPE
from gpu_ppls.io.sources import LazyRows
from gpu_ppls.io.table import ColumnSelection, ReadContext, Table, TableSlice
from gpu_ppls.rows import Array, shift_slice


class PaddedTable(Table):
    """`table`, with a row of missing values for each of `blanks`."""

    is_parsed = True

    def __init__(self, table: Table, blanks: BlankRows) -> None:
        self._table, self._blanks = table, blanks
        self._blank_indices = blanks.positions + np.arange(len(blanks.positions))
        self.title, self.columns, self.origin = table.title, table.columns, table.origin
        self.n_rows = table.n_rows + len(blanks.positions)

    def _map_rows(self, rows: slice) -> tuple[slice, Array]:
        """Return the range of the unpadded table, and the mask of `rows` that it fills."""
        first, last = np.searchsorted(self._blank_indices, [rows.start, rows.stop]).tolist()
        is_filled = np.ones(rows.stop - rows.start, dtype=bool)
        is_filled[self._blank_indices[first:last] - rows.start] = False
        return slice(rows.start - first, rows.stop - last), is_filled

    def format_location(self, row: int, column: int | None) -> str:
        unpadded, [is_filled] = self._map_rows(slice(row, row + 1))
        if is_filled:
            return self._table.format_location(unpadded.start, column)
        number = self._blanks.numbers[row - unpadded.start]
        return f"{self.title}, {self._blanks.unit} {number} (blank)"

    def read(self, rows: slice, selection: ColumnSelection, context: ReadContext) -> TableSlice:
        unpadded, is_filled = self._map_rows(rows)
        part = self._table.read(unpadded, selection, context)

        def fetch(within: slice) -> Array:
            span, mask = self._map_rows(shift_slice(within, rows.start))
            return _pad(part.predictors[shift_slice(span, -unpadded.start)], mask)

        shape = len(is_filled), len(selection.predictors)
        labels = [_pad(cells, is_filled) for cells in part.labels]
        predictors = LazyRows(shape, part.predictors.dtype, fetch)
        return TableSlice(predictors, _pad(part.numbers, is_filled), labels)


def _pad(values: Array, is_filled: Array) -> Array:
    missing = "" if values.dtype == LABEL_DTYPE else np.nan
    padded = np.full((len(is_filled), *values.shape[1:]), missing, values.dtype)
    padded[is_filled] = values
    return padded
