"""Blank rows: spacers in most uses, but missing samples where the position of a row matters."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import partial

import numpy as np

from gpu_ppls.rows import Array

_create_empty = partial(np.empty, 0, np.int64)


@dataclass(frozen=True)
class BlankRows:
    """The blank rows of a table, in file order."""

    positions: Array = field(default_factory=_create_empty)  # the non-blank rows before each
    numbers: Array = field(default_factory=_create_empty)  # line or row numbers in the file
    # Whether each has a cell for every column, as a row of missing values is written.
    has_cells: Array = field(default_factory=partial(np.empty, 0, bool))
    unit: str = "line"

    def select(self, rows: Array | slice) -> BlankRows:
        return BlankRows(self.positions[rows], self.numbers[rows], self.has_cells[rows], self.unit)

    def crop(self, first_row: int, row_count: int, has_header: bool) -> BlankRows:
        """Keep those that adjoin the data rows, less the spacing that follows every row."""
        if not len(self.positions):
            return self
        positions = self.positions - first_row
        below_title = first_row > 0 and not has_header
        inside = (positions >= below_title) & (positions <= row_count)
        if 2 < row_count <= len(positions) + 1:
            spacing = np.bincount(positions[inside], minlength=row_count)[1:row_count].min()
            inside &= np.arange(len(positions)) - np.searchsorted(positions, positions) >= spacing
        return BlankRows(positions, self.numbers, self.has_cells, self.unit).select(inside)
