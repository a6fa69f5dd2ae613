"""A rank's processor: its memory, its transfers and its iteration over blocks of rows."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

from gpu_ppls.backends.kernels import Kernels
from gpu_ppls.progress import ProgressCallback, ignore_progress
from gpu_ppls.rows import Array, RowSource, get_partition

DLPACK_GPU_TYPES = (2, 13)  # device memory and managed memory

_MIN_RANGE_ELEMENTS = 1 << 19  # fewer for each thread do not repay waking it

# A range of this rank's rows, and those rows of X on the device.
type Block = tuple[slice, Array]
type BlockFunction[T] = Callable[[Iterable[Block]], T]


class Rates(NamedTuple):
    """One rank's speeds, by which the planner compares operators."""

    flops: float  # float64 matrix products, per second
    memory_bytes: float  # reading data that the device holds, per second
    feed_bytes: float  # reading data that it does not hold, per second
    call_seconds: float  # one small array operation


class Device(ABC):
    """One rank's CPU cores or GPU."""

    xp: Any  # numpy or cupy
    kernels: Kernels
    name: str  # "cpu" or "cuda:N"
    description: str  # the GPU's name, or the number of threads
    gpu_id: str | None  # the PCI id and UUID, which shows when ranks share a GPU
    rates: Rates  # nominal; the planner measures the CPU's for jobs that repay it
    threads = 1  # the calls that `map_parts` makes at once
    small_elements = 0  # up to this size of X, the calls of a pass cost more than its arithmetic
    spare_bytes = 0  # a job this small need not query the free memory

    @property
    def tile_elements(self) -> int:
        """The size of one float64 temporary."""
        return self.kernels.tile_elements

    @abstractmethod
    def activate(self, elements: float = 0) -> AbstractContextManager[object]:
        """Be the current device, for about as much work as one sweep of `elements` numbers."""

    @abstractmethod
    def upload(self, array: Array) -> Array:
        """The array on this device. It does not synchronize."""

    @abstractmethod
    def download(self, array: Array, out: Array | None = None) -> Array:
        """This device's array in host memory. It synchronizes."""

    @abstractmethod
    def download_all(self, *arrays: Array) -> tuple[Array, ...]:
        """Several arrays in host memory, with one synchronization. Copy those that are kept."""

    @abstractmethod
    def allocate_pinned(self, size: int) -> Array:
        """A float64 host vector that this device copies to and from directly."""

    @abstractmethod
    def synchronize(self) -> None:
        """Wait until all queued work is done."""

    @abstractmethod
    def get_free_memory(self, rank_count: int = 1) -> int:
        """Bytes that this rank may allocate, if `rank_count` ranks share the memory."""

    @abstractmethod
    def get_cache_bytes(self, X: RowSource) -> int:
        """What `cache_matrix` would allocate."""

    @abstractmethod
    def cache_matrix(self, X: RowSource, report_progress: ProgressCallback) -> RowSource:
        """X in this device's memory."""

    @abstractmethod
    def map_blocks[T](
        self,
        X: RowSource,
        function: BlockFunction[T],
        report_progress: ProgressCallback,
        scratch_bytes: int = 0,
    ) -> list[T]:
        """One pass over X, cached or not: call `function` once per worker with its blocks.

        There is at least one call, even for no rows. A block is valid until the next is drawn,
        and may have any real dtype and layout. Each call allocates about `scratch_bytes`.
        """

    def map_parts[P, T](
        self, function: Callable[[P], T], parts: list[P], report_progress: ProgressCallback
    ) -> list[T]:
        """Call `function` on independent parts, in parallel where that is faster."""
        results = []
        for part in parts:
            results.append(function(part))
            report_progress(len(results) / len(parts))
        return results

    def map_ranges(self, function: Callable[[slice], object], count: int, item_size: int) -> None:
        """Call `function` on ranges that cover `count` items, each of `item_size` elements."""
        part_count = min(self.threads, count, count * item_size // _MIN_RANGE_ELEMENTS)
        if part_count < 2:
            function(slice(0, count))
            return
        ranges = [get_partition(count, part, part_count) for part in range(part_count)]
        self.map_parts(function, ranges, ignore_progress)

    def get_worker(self) -> "Device":
        """The part of this device that one call of `map_parts`'s function may use."""
        return self

    def use_blas_threads(self) -> AbstractContextManager[object]:
        """For a few large matrix products, which may each use the whole device."""
        return nullcontext()
