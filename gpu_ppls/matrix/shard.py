"""One rank's rows of X and Y, and their position among all ranks' rows."""

from dataclasses import dataclass
from functools import cached_property
from typing import NoReturn

import numpy as np

from gpu_ppls.backends.device import Device
from gpu_ppls.distributed import Communicator
from gpu_ppls.errors import InputError
from gpu_ppls.matrix.data_matrix import DataMatrix
from gpu_ppls.matrix.inputs import LocationFormatter, check_finite
from gpu_ppls.progress import Monitor
from gpu_ppls.rows import Array, iterate_slices

_SAMPLE_RUN_COUNT = 128  # a sample is so many runs of rows, so that a file needs few seeks


@dataclass
class Shard:
    """This rank's rows, with the ranks that hold the rest."""

    X: DataMatrix
    Y: Array  # float64, on the device
    host_weights: Array | None
    first_row: int  # the global index of row 0
    total_rows: int
    format_y_location: LocationFormatter
    comm: Communicator
    monitor: Monitor

    @property
    def device(self) -> Device:
        return self.X.device

    @cached_property
    def weights(self) -> Array | None:
        """The row weights, on the device."""
        return None if self.host_weights is None else self.device.upload(self.host_weights)

    @property
    def shape(self) -> tuple[int, int, int]:
        """n on this rank, m and l."""
        return self.X.shape[0], self.X.shape[1], self.Y.shape[1]

    @property
    def rows(self) -> slice:
        """This rank's range of the global rows."""
        return slice(self.first_row, self.first_row + self.X.shape[0])

    def replicate(self, X: DataMatrix | None = None) -> "Shard":
        """Collective: all ranks' rows, for work by one thread of this rank alone.

        `X` holds them already, if it is given.
        """
        comm, device = self.comm, self.device
        Y, weights = self.Y, self.host_weights
        if comm.size > 1:
            Y = device.upload(comm.concatenate(device.download(Y)))
            weights = None if weights is None else comm.concatenate(weights)
        if X is None and (comm.size > 1 or not self.X.layout):
            own = device.download(self.X.take_rows(np.arange(self.shape[0])))
            X = self.X.replace_source(device.upload(comm.concatenate(own)))
        matrix = (X or self.X).detach()
        serial = (self.format_y_location, Communicator(), Monitor())
        return Shard(matrix, Y, weights, 0, self.total_rows, *serial)

    def take_rows(self, rows: Array) -> Array:
        """These local rows of X and Y side by side, on the device."""
        parts = [self.X.take_rows(rows), self.Y.take(self.device.upload(rows), axis=0)]
        taken: Array = self.device.xp.concatenate(parts, axis=1)
        return taken

    def split_rows(self, count: int, min_rows: int) -> list[slice]:
        """Ranges that cover `count` rows, each as large as one temporary may be."""
        height = max(self.device.tile_elements // self.X.shape[1], min_rows)
        return list(iterate_slices(0, count, height))

    def get_local_rows(self, global_rows: Array) -> Array:
        """The local indexes of those rows that this rank holds with a positive weight."""
        rows: Array = global_rows - self.first_row
        rows = rows[(rows >= 0) & (rows < self.shape[0])]
        return rows if self.host_weights is None else rows[self.host_weights[rows] > 0]

    def sample_rows(self, size: int, weights: Array | None) -> tuple[Array, Array]:
        """Collective: this rank's rows of a sample in proportion to `weights`, and their weights.

        It does not depend on the number of ranks, nor on rows of weight 0.
        """
        n, count, start = self.shape[0], self.total_rows, float(self.first_row)
        if weights is not None:
            totals = np.array(self.comm.allgather((np.count_nonzero(weights), weights.sum())))
            count, start = int(totals[:, 0].sum()), totals[: self.comm.rank, 1].sum()
        if size >= count:
            rows = np.arange(n) if weights is None else np.flatnonzero(weights)
            return rows, np.ones(n) if weights is None else weights[rows]
        run_count = min(size, _SAMPLE_RUN_COUNT)
        length, runs = size // run_count, np.arange(run_count)
        # The golden ratio scatters each run within its range, so that no period is matched.
        offsets = (runs * 0.6180339887 % 1 * (count // run_count - length + 1)).astype(np.int64)
        positions = ((runs * count // run_count + offsets)[:, None] + np.arange(length)).reshape(-1)
        if weights is None:
            rows = self.get_local_rows(positions)
            return rows, np.ones(len(rows))
        mean_weight = totals[:, 1].sum() / count
        levels = (positions + 0.5) * mean_weight - start
        rows = np.searchsorted(np.cumsum(weights), levels[levels > 0])
        rows, repeats = np.unique(rows[rows < n], return_counts=True)
        return rows, repeats * mean_weight

    def sum_over_ranks(self, array: Array) -> Array:
        """Collective: the sum of the ranks' host arrays."""
        if self.comm.size == 1:
            return array
        self.comm.allreduce_sum(total := self.device.upload(array))
        return self.device.download(total)

    def raise_value_error(self) -> NoReturn:
        """Sums over the rows are not finite: name the value that caused it."""
        check_finite(self.device.download(self.Y), self.format_y_location)
        self.X.check_finite()
        raise InputError(
            "the weighted squares of X or y overflow (above 1e300): rescale the values"
        )
