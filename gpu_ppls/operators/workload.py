"""The size of a job, from which the operators estimate their time and memory.

Estimates count operations and bytes moved, and divide them by the device's rates. The counts for
temporaries come from `python -m bench auto`.
"""

from typing import NamedTuple

from gpu_ppls.backends.cpu import CpuDevice
from gpu_ppls.backends.device import Rates
from gpu_ppls.matrix.moments import MAX_FEW_RESPONSES

MAX_BATCH_SIZE = 256
MAX_DRAW_BATCH_SIZE = 1 << 15
LAPACK_FLOPS = 45e9  # of the one host thread that factors a matrix, whatever the device

_MAX_SEPARATE_FOLDS = 16  # up to here, each fold may as well have its own X'X
_MIN_DRAW_BATCH_SIZE = 128
_MAX_DRAW_TILES = 128  # the memory of one batch of draws
_MAX_S_TILES = 8
_MAX_REPLICA_ELEMENTS = 1 << 23
_S_SETUP_BYTES, _S_BYTES = 200, 40  # moved for each element of S: once, and in each factor
_EIGENVECTOR_BYTES = 200  # for each element of the matrix
_PACKING_FLOPS = 40  # shifting and packing one element costs as much as so many operations
_MIN_ELEMENT_BYTES = 5  # a sweep's arithmetic on one element takes as long as reading so many
_ROW_BYTES = 100  # its work for each row, likewise
_WAKING_SECONDS = 1e-4  # to start the threads of a pass, or to synchronize a GPU


class Workload(NamedTuple):
    """The job as one rank sees it."""

    n: int
    m: int
    l: int
    k: int
    item_bytes: int = 8
    fold_count: int = 0
    total_rows: int = 0
    scale: str = "none"
    is_cached: bool = True  # whether X is in the device's memory
    has_split_folds: bool = False  # whether most folds span ranks
    rank_count: int = 1
    is_partition: bool = True  # whether each model trains on all rows but one fold
    has_counts: bool = False  # whether the models come in a `WeightedBatch`
    has_draws: bool = False  # whether they are bootstrap resamples or permutations
    family_size: int = 1  # consecutive models that train on the same rows
    tile_elements: int = 1 << 17

    @property
    def has_small_folds(self) -> bool:
        """Whether folds are better subtracted from one shared X'X than each given their own."""
        is_small = 2 * self.total_rows <= self.fold_count * self.max_small_fold_rows
        is_possible = self.is_partition and not self.has_split_folds
        return is_small and is_possible and self.fold_count > _MAX_SEPARATE_FOLDS

    @property
    def max_small_fold_rows(self) -> int:
        """The larger folds are then few enough for one batch, and so for one more read of X."""
        return max(self.m, 16, self.total_rows // MAX_BATCH_SIZE)

    @property
    def is_replicable(self) -> bool:
        """Whether each thread of each rank may as well fit its own batches on all rows."""
        return self.has_draws and self.total_rows * self.m <= _MAX_REPLICA_ELEMENTS

    @property
    def loop_share(self) -> float:
        """The fraction of the models for which this rank runs the factor loop."""
        return 1 / self.rank_count if self.is_replicable else 1

    @property
    def max_batch_size(self) -> int:
        if not self.has_draws:
            # All models' S together stay within the size of X, or else a few tiles.
            elements = max(self.total_rows * self.m, _MAX_S_TILES * self.tile_elements)
            size = (
                max(elements // (self.m * self.l), 1)
                if self.l > MAX_FEW_RESPONSES
                else MAX_BATCH_SIZE
            )
            return min(self.fold_count + 1, MAX_BATCH_SIZE, size)
        # Vectors that stay in the cache, unless so few would slow the products with X.
        size = max(self.tile_elements // (2 * self.m * self.l), _MIN_DRAW_BATCH_SIZE)
        elements = self.total_rows * (4 + 2 * self.l) + self.m * (3 * self.k + 4 * self.l + 16)
        size = min(size, max(_MAX_DRAW_TILES * self.tile_elements // elements, 8))
        return min(size, self.fold_count, MAX_DRAW_BATCH_SIZE)

    def split_families(self) -> tuple["Workload", int]:
        """One family's work, and the number of families. The model on all rows is one."""
        size = self.family_size
        family = self._replace(
            fold_count=size * (size > 1), has_counts=size > 1, has_draws=size > 1
        )
        return family, self.fold_count // size + 1

    def estimate_loop_seconds(self, rates: Rates) -> float:
        """The factor loop's work on S, which grows with the responses."""
        m, l, k, size = self.m, self.l, self.k, min(self.m, self.l)
        products = 3 * l * m * size * (1 if l > MAX_FEW_RESPONSES else k) / rates.flops
        moved = l * m * (_S_SETUP_BYTES + k * _S_BYTES) + k * size * size * _EIGENVECTOR_BYTES
        seconds = products + moved / rates.memory_bytes
        return (l > 1) * (self.fold_count + 1) * self.loop_share * seconds

    def estimate_read_seconds(self, rates: Rates) -> float:
        rate = rates.memory_bytes if self.is_cached else rates.feed_bytes
        return self.n * self.m * self.item_bytes / rate

    def estimate_gram_seconds(self, rates: Rates) -> float:
        """One pass of `DataMatrix.compute_gram`."""
        few = min(self.l, MAX_FEW_RESPONSES)
        width, other_count = self.m + few + 1, self.l - few
        arithmetic = self.n * width * (width + 2 * other_count + _PACKING_FLOPS) / rates.flops
        return max(self.estimate_read_seconds(rates), arithmetic)

    def estimate_sweep_seconds(self, rates: Rates, wakes_threads: bool = True) -> float:
        """One pass of `DataMatrix.sweep`."""
        arithmetic = self.n * self.m * _MIN_ELEMENT_BYTES / rates.memory_bytes
        by_row = self.n * _ROW_BYTES / rates.memory_bytes
        waking = _WAKING_SECONDS * (wakes_threads and self.n * self.m > CpuDevice.small_elements)
        return max(self.estimate_read_seconds(rates), arithmetic) + by_row + waking
