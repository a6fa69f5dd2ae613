"""Launch the products that shift X on its way into the float64 tensor cores (sm_80 and later)."""

import functools
from typing import Any

import numpy as np

from gpu_ppls.backends.cuda import launches
from gpu_ppls.backends.cuda.kernels import (
    NULL,
    CudaKernels,
    check_doubles,
    get_address,
    get_layout,
    get_matrix_arguments,
)
from gpu_ppls.backends.cuda.launches import MAX_VECTORS, GpuProperties
from gpu_ppls.backends.kernels import ScoreFunction
from gpu_ppls.rows import Array, IndexedRows, RowSource, iterate_slices

_MAX_FUSED_VECTORS = 4 * MAX_VECTORS  # with more, one shifted copy and cuBLAS move fewer bytes


class TensorCoreKernels(CudaKernels):
    """Each product reads X in place, once for every MAX_VECTORS vectors."""

    def add_gram(
        self, G: Array, X: RowSource, Y: Array, shift: Array, weights: Array | None
    ) -> None:
        xp, width, l = self.xp, len(G), Y.shape[1]
        for rows, block in self._iterate_readable(X):
            n, flags = block.shape[0], (isinstance(block, IndexedRows), weights is not None)
            config, reduction, tasks = launches.plan_gram(
                get_layout(block), width, *flags, self.gpu, self.tuning, self.tile_elements
            )
            roots = NULL if weights is None else xp.sqrt(weights[rows])
            table = xp.asarray(tasks)
            partials = xp.empty((config.blocks, reduction.threads, reduction.threads))
            arguments = (check_doubles(Y[rows], n, l), np.int32(l), check_doubles(shift, width - 1))
            self._launch(config, *get_matrix_arguments(block), *arguments, roots, table, partials)
            target = (np.int32(width), check_doubles(G, width, width))
            self._launch(reduction, partials, table[config.blocks :], *target)

    def symmetrize(self, G: Array) -> None:
        """`add_gram` writes both triangles."""

    def project(self, X: RowSource, v: Array, R: Array, T: Array) -> None:
        m = X.shape[1]
        if len(R) > _MAX_FUSED_VECTORS:
            super().project(X, v, R, T)
            return
        if not R.flags.c_contiguous or get_address(R) % 16:
            R = R.copy()
        for rows, block in self._iterate_readable(X):
            for vectors in iterate_slices(0, len(R), MAX_VECTORS):
                out, count = T[rows, vectors], vectors.stop - vectors.start
                config, span = launches.plan_project("project", get_layout(block), count, self.gpu)
                is_direct = config.groups == 1 and (count == 1 or T.strides[1] == 8)
                target = out if is_direct else self.xp.empty((config.groups, *out.shape))
                arguments = (check_doubles(v, m), R[vectors], np.int32(count), np.int32(span))
                stride = target.strides[-2] // 8
                self._launch(config, *get_matrix_arguments(block), *arguments, target, stride)
                if not is_direct and out.flags.c_contiguous:
                    self._add_partials(target, out, accumulate=False)
                elif not is_direct:
                    out[...] = target.sum(axis=0)

    def add_column_sums(self, X: RowSource, v: Array, U: Array, sums: Array) -> None:
        add = super().add_column_sums if U.shape[1] > _MAX_FUSED_VECTORS else self._back_project
        add(X, v, U, sums)

    def add_products(self, X: RowSource, v: Array, U: Array, sums: Array) -> None:
        add = super().add_products if U.shape[1] > _MAX_FUSED_VECTORS else self._back_project
        add(X, v, self.xp.ascontiguousarray(U), sums)

    def _back_project(self, X: RowSource, v: Array, U: Array, sums: Array) -> None:
        """`add_column_sums`. The squares are left out if `sums` has no row for them."""
        m, total = X.shape[1], U.shape[1]
        check_doubles(U, X.shape[0], total)
        for rows, block in self._iterate_readable(X):
            for vectors in iterate_slices(0, total, MAX_VECTORS):
                count = vectors.stop - vectors.start
                out = sums[vectors.start :] if vectors.stop == total else sums[vectors]
                config = launches.plan_back_project(
                    get_layout(block), count, self.gpu, self.tuning, self.tile_elements
                )
                partials = self.xp.empty((config.groups, *out.shape))
                weights = U[rows] if len(out) > count else NULL
                arguments = (check_doubles(v, m), U[rows, vectors], weights, total, np.int32(count))
                splits = np.int32(config.groups)
                self._launch(config, *get_matrix_arguments(block), *arguments, splits, partials)
                self._add_partials(partials, out, accumulate=True)

    def sweep_batch(self, X: Array, v: Array, R: Array, weigh: ScoreFunction, sums: Array) -> None:
        for rows in iterate_slices(0, len(X), self.tile_elements // len(R)):
            T = self.xp.empty((rows.stop - rows.start, len(R)))
            self.project(X[rows], v, R, T)
            self.add_products(X[rows], v, weigh(rows, T), sums)

    def compute_residuals(
        self, X: Array, v: Array, gain: Array, R: Array, P: Array, T: Array
    ) -> Array:
        m, count = X.shape[1], len(R)
        self.project(X, v, R * gain, T)
        squares: Array = self.xp.empty(len(X))
        for rows, block in self._iterate_readable(X):
            config, span = launches.plan_project("sum_residuals", get_layout(block), 1, self.gpu)
            matrix, stride, _, *shape = get_matrix_arguments(block)
            partials = self.xp.empty((config.groups, len(block)))
            arrays = (
                check_doubles(v, m),
                check_doubles(gain, m),
                T[rows],
                check_doubles(P, count, m),
            )
            sizes = (np.int32(count), np.int32(span))
            self._launch(config, matrix, stride, *shape, *arrays, *sizes, partials)
            self._add_partials(partials, squares[rows], accumulate=False)
        return squares


@functools.cache
def check_tensor_cores(cupy: Any, index: int, gpu: GpuProperties) -> bool:
    """Whether a small product compiles and is exact on this GPU, which must be the current one."""
    X = np.random.default_rng(0).integers(-9, 9, (32, 32)).astype(float)
    try:
        Z, T = cupy.asarray(X), cupy.empty((32, 8))
        TensorCoreKernels(cupy, X.size, index, gpu).project(Z, Z[0], Z[8:16], T)
        return bool(np.array_equal(T.get(), (X - X[0]) @ X[8:16].T))
    except Exception:  # each CUDA library has its own types; a lasting fault recurs in the fit
        return False
