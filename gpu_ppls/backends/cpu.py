"""The CPU: NumPy on threads, with fused Numba loops for jobs that repay loading them."""

import copy
import functools
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import ClassVar

import numpy as np

from gpu_ppls.backends.device import Block, BlockFunction, Device, Rates
from gpu_ppls.backends.kernels import NumpyKernels, get_kernel_mode
from gpu_ppls.backends.threads import (
    defer_interrupts,
    get_thread_limit,
    limit_blas_threads,
    run_in_threads,
)
from gpu_ppls.memory import get_free_host_memory
from gpu_ppls.progress import ProgressCallback
from gpu_ppls.rows import Array, RowSource, get_partition, iterate_slices

MIN_THREAD_ELEMENTS = 1 << 17  # fewer per thread do not repay waking it
MAX_VIEW_ELEMENTS = 1 << 25  # per block of an array, so that Ctrl-C is noticed

_MAX_READ_ELEMENTS = 1 << 22  # per block that must be read into memory
_SPARE_SCRATCH_BYTES = 1 << 26  # all workers together may take this without a memory query
_MIN_FUSED_ELEMENTS = 5e8  # on this many, NumPy loses about the time that loading Numba takes

_has_import_failed = False


@functools.cache
def _load_fused_kernels(is_forced: bool) -> NumpyKernels | None:
    """None if Numba does not load. A failed import leaves modules that break a second one."""
    global _has_import_failed
    if _has_import_failed:
        return None
    with defer_interrupts():
        try:
            from gpu_ppls.backends.fused import FusedKernels
        except BaseException as error:
            _has_import_failed = True
            if not isinstance(error, Exception):
                raise
            warnings.warn(f"Numba does not load, so fits are slower: {error}", stacklevel=1)
            return None
    return FusedKernels(is_forced)


class CpuDevice(Device):
    """This rank's share of the node's cores."""

    xp = np
    name = "cpu"
    gpu_id = None
    small_elements = 1 << 19
    spare_bytes = 1 << 25

    # Over the whole process: many medium jobs repay loading Numba as one large job does.
    _elements_read: ClassVar[float] = 0

    def __init__(self, cores: int) -> None:
        self.threads = threads = get_thread_limit(cores)
        self.description = f"{threads} thread{'s' if threads > 1 else ''}"
        self.kernels = NumpyKernels()
        # A socket's memory saturates long before its cores do.
        self.rates = Rates(45e9 * threads, 18e9 * min(threads, 2 * threads**0.5), 1e9, 1.5e-6)

    def load_kernels(self, elements: float) -> None:
        """Switch to the fused kernels if the process's work, with `elements` more, repays it."""
        mode = get_kernel_mode()
        is_repaid = CpuDevice._elements_read + elements >= _MIN_FUSED_ELEMENTS
        if mode == "fused" or (mode == "auto" and is_repaid):
            self.kernels = _load_fused_kernels(is_forced=mode == "fused") or self.kernels

    def activate(self, elements: float = 0) -> AbstractContextManager[object]:
        if 0 < elements < self.small_elements:
            return nullcontext()
        if elements:
            self.load_kernels(elements)
            CpuDevice._elements_read += elements
        # BLAS's idle threads spin for a tenth of a second, and would take the cores from ours.
        return limit_blas_threads(1)

    def get_worker(self) -> Device:
        worker = copy.copy(self)
        worker.threads = 1
        return worker

    def use_blas_threads(self) -> AbstractContextManager[object]:
        return limit_blas_threads(self.threads)

    def upload(self, array: Array) -> Array:
        return array

    def download(self, array: Array, out: Array | None = None) -> Array:
        if out is None:
            return array
        out[...] = array
        return out

    def download_all(self, *arrays: Array) -> tuple[Array, ...]:
        return arrays

    def allocate_pinned(self, size: int) -> Array:
        return np.empty(size)

    def synchronize(self) -> None:
        """NumPy queues nothing."""

    def get_free_memory(self, rank_count: int = 1) -> int:
        return get_free_host_memory(rank_count)

    def get_cache_bytes(self, X: RowSource) -> int:
        """A file stays in the system's page cache, if there is room for it."""
        if isinstance(X, np.ndarray) and not isinstance(X, np.memmap):
            return 0
        return X.shape[0] * X.shape[1] * X.dtype.itemsize

    def cache_matrix(self, X: RowSource, report_progress: ProgressCallback) -> RowSource:
        return X

    def map_blocks[T](
        self,
        X: RowSource,
        function: BlockFunction[T],
        report_progress: ProgressCallback,
        scratch_bytes: int = 0,
    ) -> list[T]:
        n, m = X.shape
        if isinstance(X, np.ndarray) and 0 < n * m <= MIN_THREAD_ELEMENTS:
            with np.errstate(invalid="ignore", over="ignore"):
                return [function([(slice(0, n), np.asarray(X))])]
        height = (MAX_VIEW_ELEMENTS if isinstance(X, np.ndarray) else _MAX_READ_ELEMENTS) // m
        worker_count = max(min(self.threads, n * m // MIN_THREAD_ELEMENTS, n), 1)

        def iterate_blocks(worker: int, report: ProgressCallback) -> Iterator[Block]:
            partition = get_partition(n, worker, worker_count)
            for rows in iterate_slices(partition.start, partition.stop, height):
                yield rows, np.asarray(X[rows])
                report(rows.stop / partition.stop)

        def run_worker(worker: int, report: ProgressCallback) -> T:
            # Non-finite values are found afterwards, in the sums.
            with np.errstate(invalid="ignore", over="ignore"):
                return function(iterate_blocks(worker, report))

        total_bytes = scratch_bytes * worker_count
        if total_bytes > _SPARE_SCRATCH_BYTES and (
            scratch_bytes > 8 * n * m or total_bytes > self.get_free_memory() // 16
        ):  # BLAS's threads share one set of sums, where each worker would have its own
            worker_count = 1
            with self.use_blas_threads():
                return [run_worker(0, report_progress)]
        return run_in_threads(run_worker, worker_count, report_progress)

    def map_parts[P, T](
        self, function: Callable[[P], T], parts: list[P], report_progress: ProgressCallback
    ) -> list[T]:
        if (worker_count := min(self.threads, len(parts))) < 2:
            return super().map_parts(function, parts, report_progress)

        def run_worker(worker: int, report: ProgressCallback) -> list[T]:
            own_parts = parts[get_partition(len(parts), worker, worker_count)]
            return Device.map_parts(self, function, own_parts, report)

        by_worker = run_in_threads(run_worker, worker_count, report_progress)
        return [result for results in by_worker for result in results]
