"""The data that the readers pass to the engine."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike

from gpu_ppls.io.table import Origin
from gpu_ppls.rows import Array, RowSource


@dataclass
class Dataset:
    """This rank's rows. Ranks hold consecutive blocks in rank order, possibly empty."""

    X: RowSource
    Y: Array | None
    x_names: Sequence[str]
    y_names: Sequence[str]
    named: bool  # whether x_names came from the file
    total_rows: int  # over all ranks
    # Formats the location of a 0-based row, in time order if there is one, and of a predictor.
    location_formatter: Callable[[int, int | None], str]
    first_row: int = 0  # the input row at which this rank's partition starts
    kept: Array | None = None  # indices of the partition's remaining rows, if any were dropped
    id_name: str | None = None
    ids: Array | None = None
    groups: Array | None = None
    weights: Array | None = None
    set_aside: dict[str, str] = field(default_factory=dict)  # column: reason
    left_out: dict[str, int] = field(default_factory=dict)  # reason: rows over all ranks
    origins: set[Origin] = field(default_factory=set)  # of the responses and the weights
    notes: list[str] = field(default_factory=list)  # for the summary, the same on all ranks
    # The predictors that follow a gap in the file's axis, ascending. It never includes 0.
    segment_starts: tuple[int, ...] = ()
    classes: tuple[str, ...] | None = None  # if set, Y has one 0/1 column for each, in this order
    last_values: Array | None = None  # of windows and lags: Y one time step earlier, or NaN
    row_order: Array | None = None  # of a reordered series: the input row at each position in time

    def _get_positions(self, rows: ArrayLike) -> Array:
        local = np.asarray(rows, dtype=np.int64)
        return np.asarray((local if self.kept is None else self.kept[local]) + self.first_row)

    def row_number(self, rows: ArrayLike) -> Array:
        """Return the 1-based row numbers in the input, counting dropped rows."""
        positions = self._get_positions(rows)
        return np.asarray((positions if self.row_order is None else self.row_order[positions]) + 1)

    def format_location(self, row: int, column: int | None = None) -> str:
        """Format the file location of a local row and, optionally, of a predictor."""
        position = int(self._get_positions(row))
        return self.location_formatter(position, None if column is None else int(column))
