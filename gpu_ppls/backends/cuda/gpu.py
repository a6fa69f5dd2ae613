"""One NVIDIA GPU as a `Device`. All work goes to CuPy's current stream."""

import itertools
import os
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from typing import Any

import numpy as np

from gpu_ppls.backends.cuda.feed import Feed, allocate_pinned_bytes
from gpu_ppls.backends.cuda.kernels import CudaKernels, _get_matrix
from gpu_ppls.backends.cuda.library import (
    OLD_GPU_REASON,
    get_gpu_count,
    list_supported_gpus,
    load_cupy,
)
from gpu_ppls.backends.cuda.properties import query_gpu
from gpu_ppls.backends.cuda.tensor_kernels import TensorCoreKernels, check_tensor_cores
from gpu_ppls.backends.device import Block, BlockFunction, Device
from gpu_ppls.backends.kernels import get_kernel_mode
from gpu_ppls.errors import CapacityError, SetupError
from gpu_ppls.memory import get_free_host_memory
from gpu_ppls.progress import ProgressCallback, annotate
from gpu_ppls.rows import Array, IndexedRows, RowSource, get_storage_dtype, iterate_slices

_MIN_TILE_ELEMENTS, _MAX_TILE_ELEMENTS = 1 << 12, 1 << 24
_MAX_FEED_BYTES = 64 << 20  # a few milliseconds on the bus, which hides a block's overheads
_PINNED_DOWNLOAD_ELEMENTS = range(1 << 12, 1 << 22)  # the pinned pool keeps what it allocates


def _get_series(X: RowSource) -> Array | None:
    """The values behind a host view of overlapping rows (windows or lags), as one column."""
    if not (isinstance(X, np.ndarray) and X.size and X.strides[1] == X.itemsize):
        return None
    (n, m), (step, remainder) = X.shape, divmod(X.strides[0], X.itemsize)
    if remainder or not 0 < step < m:
        return None
    return np.lib.stride_tricks.as_strided(X, ((n - 1) * step + m, 1), (X.itemsize, X.itemsize))


class CudaDevice(Device):
    """The GPU with this number among those visible. `cores` bounds the threads that feed it."""

    def __init__(self, index: int, cores: int | None = None) -> None:
        self.xp = cupy = load_cupy()
        if not 0 <= index < (count := get_gpu_count()):
            raise SetupError(f"there is no GPU {index}: the highest number here is {count - 1}")
        if index not in list_supported_gpus(cupy):
            raise SetupError(f"GPU {index} cannot be used. {OLD_GPU_REASON}")
        self.index, self.name = index, f"cuda:{index}"
        try:
            self.description, self.gpu_id, self._is_integrated, gpu, self.rates = query_gpu(
                cupy, index
            )
            free = self.get_free_memory()
        except cupy.cuda.runtime.CUDARuntimeError as error:
            raise SetupError(f"GPU {index} cannot be used ({error}): check `nvidia-smi`") from error
        # A power of two, so that small changes in free memory leave the order of sums alone.
        tile = min(1 << (max(free // 512, _MIN_TILE_ELEMENTS).bit_length() - 1), _MAX_TILE_ELEMENTS)
        self.kernels = CudaKernels(cupy, tile, index, gpu)
        if gpu.capability >= 80 and get_kernel_mode() != "arrays":
            with self._get_cupy_device():
                if check_tensor_cores(cupy, index, gpu):
                    self.kernels = TensorCoreKernels(cupy, tile, index, gpu)
        self.feed = Feed(cupy, min(8 * tile, _MAX_FEED_BYTES), cores or os.cpu_count() or 1)

    def _get_cupy_device(self) -> Any:
        return self.xp.cuda.Device(self.index)

    def pin(self) -> None:
        """Stay the current GPU, with a live context for a CUDA-aware MPI to find as it starts."""
        self._get_cupy_device().use()
        self.xp.cuda.runtime.free(0)

    @contextmanager
    def activate(self, elements: float = 0) -> Iterator[None]:
        try:
            with self._get_cupy_device():
                yield
        except self.xp.cuda.memory.OutOfMemoryError as error:
            raise CapacityError(
                f"{self.name} ran out of memory: free the GPU, use more ranks with a GPU each, "
                f"or use the CPU ({error})"
            ) from error
        finally:
            self.feed.release()

    def _is_on_any_gpu(self, array: object) -> bool:
        return isinstance(array, self.xp.ndarray)

    def _is_on_this_gpu(self, array: Any) -> bool:
        return self._is_on_any_gpu(array) and array.device.id == self.index

    def upload(self, array: Array) -> Array:
        if self._is_on_this_gpu(array):
            return array
        if self._is_on_any_gpu(array):
            return self._copy_from_other_gpu(array)
        host = np.asarray(array)
        # CuPy has no long double.
        uploaded: Array = self.xp.asarray(host, float if host.dtype.char == "g" else None, "C")
        return uploaded

    def _copy_from_other_gpu(self, array: Any) -> Array:
        """CuPy orders neither GPU's stream after the other's."""
        cupy, here = self.xp, self.xp.cuda.get_current_stream()
        with array.device:
            there = cupy.cuda.get_current_stream()
            source = cupy.asarray(array, order="C")
            ready = there.record()
        here.wait_event(ready)
        copy: Array = source.copy()
        copied = here.record()
        with array.device:
            there.wait_event(copied)
        return copy

    def download(self, array: Array, out: Array | None = None) -> Array:
        host: Array = self.xp.asnumpy(array, out=out)
        return host

    def download_all(self, *arrays: Array) -> tuple[Array, ...]:
        flat = [array.reshape(-1) for array in arrays]
        joined = flat[0] if len(flat) == 1 else self.xp.concatenate(flat)
        is_pinned = joined.size in _PINNED_DOWNLOAD_ELEMENTS and joined.dtype.char == "d"
        host = self.download(joined, self.allocate_pinned(joined.size) if is_pinned else None)
        ends = itertools.accumulate(array.size for array in arrays)
        pieces = zip(arrays, ends, strict=True)
        return tuple(host[end - array.size : end].reshape(array.shape) for array, end in pieces)

    def allocate_pinned(self, size: int) -> Array:
        return allocate_pinned_bytes(self.xp, 8 * size).view(np.float64)

    def synchronize(self) -> None:
        self.xp.cuda.get_current_stream().synchronize()

    def get_free_memory(self, rank_count: int = 1) -> int:
        with self._get_cupy_device() as gpu:
            pool = self.xp.get_default_memory_pool()
            # For memory that it shares with the host, the driver counts the page cache as used.
            is_shared = self._is_integrated
            free = get_free_host_memory(rank_count) if is_shared else gpu.mem_info[0] // rank_count
            free += pool.free_bytes()
            if limit := pool.get_limit():  # each process has a limit of its own
                free = min(free, limit - pool.used_bytes())
        return max(int(free), 0)

    def get_cache_bytes(self, X: RowSource) -> int:
        if self._is_on_this_gpu(_get_matrix(X)):
            return 0
        (n, m), item_size = X.shape, get_storage_dtype(X.dtype).itemsize
        if (series := _get_series(_get_matrix(X))) is None:
            return n * m * item_size
        return series.size * item_size + (X.index.nbytes if isinstance(X, IndexedRows) else 0)

    def cache_matrix(self, X: RowSource, report_progress: ProgressCallback) -> RowSource:
        matrix = _get_matrix(X)
        if self._is_on_this_gpu(matrix):
            return X
        with annotate("upload"):
            if (series := _get_series(matrix)) is None:
                return self._copy_matrix(X, report_progress)
            cached = self._copy_matrix(series, report_progress)
            strides = [stride // series.itemsize * cached.itemsize for stride in matrix.strides]
            view: Array = self.xp.lib.stride_tricks.as_strided(cached, matrix.shape, tuple(strides))
            return IndexedRows(view, self.upload(X.index)) if isinstance(X, IndexedRows) else view

    def _copy_matrix(self, X: RowSource, report_progress: ProgressCallback) -> Array:
        cached: Array = self.xp.empty(X.shape, get_storage_dtype(X.dtype))
        is_from_gpu = self._is_on_any_gpu(_get_matrix(X))
        blocks = (
            self._iterate_gpu_blocks(X, report_progress)
            if is_from_gpu
            else self.feed.iterate_blocks(X, report_progress, into=cached)
        )
        with closing(blocks):
            for rows, block in blocks:
                if is_from_gpu:
                    cached[rows] = block
        return cached

    def _iterate_gpu_blocks(
        self, X: RowSource, report_progress: ProgressCallback
    ) -> Generator[Block, None, None]:
        """One block if X is on this GPU, and pieces if it is on another or is indexed."""
        n = X.shape[0]
        for rows in iterate_slices(
            0, n, n if self._is_on_this_gpu(X) else self.feed.get_block_rows(X)
        ):
            yield rows, self.upload(X[rows])
            report_progress(rows.stop / n)

    def map_blocks[T](
        self,
        X: RowSource,
        function: BlockFunction[T],
        report_progress: ProgressCallback,
        scratch_bytes: int = 0,
    ) -> list[T]:
        blocks = (
            self._iterate_gpu_blocks(X, report_progress)
            if self._is_on_any_gpu(_get_matrix(X))
            else self.feed.iterate_blocks(X, report_progress)
        )
        with closing(blocks):
            return [function(blocks)]
