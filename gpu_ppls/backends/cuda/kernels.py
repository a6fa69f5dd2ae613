"""Launch the CUDA kernels. RawKernel checks nothing, so every argument gets its C type here."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from gpu_ppls.backends.cuda import launches
from gpu_ppls.backends.cuda.launches import (
    GpuProperties,
    LaunchConfig,
    MatrixLayout,
    Tuning,
    Variant,
    divide_up,
)
from gpu_ppls.backends.kernels import TINY, Kernels, get_slices
from gpu_ppls.rows import Array, IndexedRows, RowSource, get_storage_dtype, iterate_slices

NULL = 0  # a Python int is passed in 64 bits

_DEFAULT_SHARED_BYTES = 48 << 10
_MAX_CUBLAS_ELEMENTS = 2**31 - 1
_MAX_BLOCK_ELEMENTS = 1 << 16  # one block reads so many in the time of a few more launches
_MAX_PROJECTION_ROWS = 512
_MAX_RESPONSES = 32  # with more, matrix products and LAPACK are faster


@functools.cache
def compile_kernel(cupy: Any, variant: Variant, gpu_index: int, shared_bytes: int) -> Any:
    """A kernel for the current GPU, since the shared memory limit is set on each."""
    kernel = cupy.RawKernel(variant.source, variant.name, variant.options)
    if shared_bytes > _DEFAULT_SHARED_BYTES:
        kernel.max_dynamic_shared_size_bytes = shared_bytes
    return kernel


def get_address(array: Any) -> int:
    return int(array.data.ptr)


def get_layout(X: RowSource, out: Array | None = None) -> MatrixLayout:
    (n, m), matrix = X.shape, _get_matrix(X)
    offsets = get_address(matrix) | matrix.strides[0] | m * matrix.itemsize
    offsets |= 0 if out is None else get_address(out)
    return MatrixLayout(n, m, matrix.itemsize, is_aligned=offsets % 16 == 0)


def get_matrix_arguments(X: RowSource) -> tuple[object, ...]:
    """X, its row stride, the index of its rows or null, n and m."""
    matrix, index = _get_matrix(X), X.index if isinstance(X, IndexedRows) else NULL
    return matrix, matrix.strides[0] // matrix.itemsize, index, *map(np.int32, X.shape)


def _get_matrix(X: Any) -> Array:
    matrix: Array = X.matrix if isinstance(X, IndexedRows) else X
    return matrix


def check_doubles(array: Array | None, *shape: int) -> Array | int:
    """An array that a kernel takes as a bare pointer to C-ordered float64."""
    if array is None:
        return NULL
    if array.shape != shape or array.dtype.char != "d" or not array.flags.c_contiguous:
        raise ValueError(f"a kernel needs C-ordered float64 {shape}: {array.dtype} {array.shape}")
    return array


class CudaKernels(Kernels):
    """The kernels that every GPU runs, on the current device and stream."""

    def __init__(self, cupy: Any, tile_elements: int, index: int, gpu: GpuProperties) -> None:
        super().__init__(cupy, tile_elements)
        self._index, self.gpu, self.tuning = index, gpu, Tuning()

    def _launch(self, config: LaunchConfig, *arguments: object) -> None:
        # All sizes of a variant share one CUDA function, so a smaller limit would replace a larger.
        limit = self.gpu.shared_bytes if config.shared_bytes > _DEFAULT_SHARED_BYTES else 0
        kernel = compile_kernel(self.xp, config.variant, self._index, limit)
        kernel((config.blocks,), (config.threads,), arguments, shared_mem=config.shared_bytes)

    def _add_partials(self, partials: Array, sums: Array, accumulate: bool) -> Array:
        count, *shape = partials.shape
        target = (sums.size, check_doubles(sums, *shape), np.int32(accumulate))
        self._launch(
            launches.plan_add_partials(count, sums.size), partials, np.int32(count), *target
        )
        return sums

    def _iterate_readable[T: RowSource](self, X: T) -> Iterator[tuple[slice, T | Array]]:
        """X in place if its rows are contiguous floats, else converted a tile at a time."""
        (n, m), matrix = X.shape, _get_matrix(X)
        is_readable = matrix.dtype.char in "fd" and (m == 1 or matrix.strides[1] == matrix.itemsize)
        if is_readable and (get_address(matrix) | matrix.strides[0]) % matrix.itemsize == 0:
            for rows in iterate_slices(0, n, launches.MAX_ROWS):
                yield rows, X if n <= launches.MAX_ROWS else X[rows]
            return
        height = max(self.tile_elements // m, 1)
        buffer = self.xp.empty((min(height, n), m), get_storage_dtype(X.dtype))
        for rows in iterate_slices(0, n, height):
            tile = buffer[: rows.stop - rows.start]
            tile[...] = X[rows]
            yield rows, tile

    def sweep(
        self,
        X: Array,
        v: Array,
        r: Array,
        t: Array,
        f: Array | None = None,
        weights: Array | None = None,
        u: Array | None = None,
        out: Array | None = None,
    ) -> Array:
        m = X.shape[1]
        sums: Array = (self.xp.empty if len(X) else self.xp.zeros)(2 * m + 1)
        for rows, block in self._iterate_readable(X):
            n, optional = len(block), (f, weights, u, t, out)
            *vectors, own_out = optional if n == len(X) else get_slices(rows, *optional)
            layout = get_layout(block, own_out)
            config = launches.plan_sweep(layout, self.gpu, self.tuning, self.tile_elements)
            if config.group_rows and u is not None and get_address(u) == get_address(t):
                vectors[2] = u[rows].copy()  # one block would write t while others still read u
            matrix, stride, _, *shape = get_matrix_arguments(block)
            arguments = (
                *(matrix, stride, *shape, check_doubles(v, m), check_doubles(r, m)),
                *(check_doubles(vector, n) for vector in vectors),
                check_doubles(own_out, n, m),
            )
            if config.group_rows:
                partials = self._sweep_panels(config, n, m, arguments)
            else:
                partials = self.xp.empty((config.groups, 2 * m + 1))
                self._launch(config, *arguments, partials)
            self._add_partials(partials, sums, accumulate=rows.start > 0)
        return sums

    def _sweep_panels(
        self, config: LaunchConfig, n: int, m: int, arguments: tuple[object, ...]
    ) -> Array:
        panel_rows = config.groups * config.group_rows
        partials: Array = self.xp.zeros((config.groups, 2 * m + 1))
        parts = self.xp.empty((2, panel_rows, config.blocks // config.groups))
        arguments += (partials, parts, np.int32(config.group_rows))
        for panel in np.arange(divide_up(n, panel_rows) + 1, dtype=np.int32):
            self._launch(config, *arguments, panel)
        return partials

    def _add_outer_products(self, G: Array, Z: Array) -> None:
        from cupy import cublas

        # CuPy's syrk misreads all but contiguous arrays.
        G, Z = check_doubles(G, *G.shape), check_doubles(Z, *Z.shape)  # type: ignore[assignment]
        for rows in iterate_slices(0, len(Z), _MAX_CUBLAS_ELEMENTS // Z.shape[1]):
            cublas.syrk("T", Z[rows], out=G, beta=1.0)

    def symmetrize(self, G: Array) -> None:
        """In bands, since G may fill most of the GPU's memory."""
        index = self.xp.arange(len(G))
        for band in iterate_slices(0, len(G), self.tile_elements // len(G)):
            lower = G[band, : band.stop]
            is_below = index[band, None] > index[: band.stop]
            lower[...] = self.xp.where(is_below, G[: band.stop, band].T, lower)

    def compute_inner(self, A: Array, b: Array) -> Array:
        B, l, m = A.shape
        if not _suits_blocks(1, A, b):
            return super().compute_inner(A, b)
        out: Array = self.xp.empty((B, l, 1))
        config = launches.plan_vectors("compute_inner", B * l)
        self._launch(config, A, A.strides[0] // 8, b, b.strides[0] // 8, l, m, out)
        return out

    def normalize(self, v: Array, out: Array) -> Array:
        if not _suits_blocks(1, v, out):
            return super().normalize(v, out)
        config = launches.plan_vectors("normalize", len(v))
        self._launch(config, v, v.strides[0] // 8, v.shape[2], TINY, out, out.strides[0] // 8)
        return out

    def subtract_projection(self, V: Array, A: Array, B: Array, out: Array | None = None) -> Array:
        result: Array = self.xp.empty(V.shape) if out is None else out
        count, (model_count, l, m) = A.shape[1], V.shape
        is_alike = A.strides == B.strides and A.strides[2] == 8 and count > 0
        if not (is_alike and count <= _MAX_PROJECTION_ROWS and _suits_blocks(count, V, result)):
            return super().subtract_projection(V, A, B, result)
        config = launches.plan_vectors("subtract_projection", model_count * l, 8 * count)
        arguments = (V, V.strides[0] // 8, A, B, A.strides[0] // 8, A.strides[1] // 8, count, l, m)
        self._launch(config, *arguments, result, result.strides[0] // 8)
        return result

    def compute_leading_eigenvectors(self, C: Array) -> Array:
        B, l, _ = C.shape
        if l > _MAX_RESPONSES:
            vectors: Array = self.xp.asarray(
                super().compute_leading_eigenvectors(self.xp.asnumpy(C))
            )
            return vectors
        out: Array = self.xp.empty((B, 1, l))
        config = launches.plan_vectors("compute_leading_eigenvectors", B, 2 * l * l)
        self._launch(config, check_doubles(C, B, l, l), np.int32(l), out)
        return out

    def add_errors(
        self, sums: Array, T: Array, Q: Array, Y: Array, mean: Array, weights: Array | None
    ) -> None:
        (n, count), l = T.shape, Y.shape[1]
        if Q.ndim == 3:
            super().add_errors(sums, T, Q, Y, mean, weights)
            return
        partials = self.xp.empty((divide_up(n, 128), 2, count + 1, l))
        arrays = (check_doubles(T, n, count), check_doubles(Q, count, l), check_doubles(Y, n, l))
        vectors = (check_doubles(mean, l), check_doubles(weights, n))
        config = launches.plan_vectors("sum_errors", divide_up(len(partials) * l, 8))
        self._launch(config, *arrays, *vectors, n, count, l, partials)
        self._add_partials(partials, sums, accumulate=True)


def _suits_blocks(count: int, V: Array, other: Array) -> bool:
    """Whether a block for each vector of V, reading `count` more, beats cuBLAS on the whole GPU."""
    B, l, m = V.shape
    is_dense = V.strides[2] == other.strides[2] == 8 and (l == 1 or V.strides[1] == 8 * m)
    return is_dense and l <= _MAX_RESPONSES and count * m <= _MAX_BLOCK_ELEMENTS * B
