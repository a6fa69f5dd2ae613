"""Adapt arrays of any dtype and layout to the loops, and use each only where it beats BLAS."""

import functools
import timeit
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from gpu_ppls.backends.fused import factors, products, sweeps
from gpu_ppls.backends.fused.parallel_sweep import start_workers
from gpu_ppls.backends.fused.simd import HAS_WIDE_FMA, LANES
from gpu_ppls.backends.kernels import (
    MIN_GRAM_ROWS,
    FactorKernel,
    Kernels,
    NumpyKernels,
    ScoreFunction,
    finish_near_zero,
)
from gpu_ppls.backends.threads import is_blas_threaded
from gpu_ppls.rows import Array, RowSource, get_storage_dtype, iterate_slices, shift_slice

_CACHED_ELEMENTS = 1 << 18
_FORTRAN_ROWS = 4096  # at a time in Fortran order, because memory serves short runs slowly
_MAX_VECTORS = 64  # with more, packing X is a small part of BLAS's time
_MAX_GRAM_WIDTH = 2048  # likewise
_MAX_FACTOR_GRAM_ELEMENTS = 1 << 21  # a larger X'X is read faster by all of BLAS's threads
_MAX_TRIAL_COLUMNS = 384
_MIN_SPINNING_ELEMENTS = 1 << 16  # of a sweep, for each thread of a `ParallelSweep`


class FusedKernels(NumpyKernels):
    """Unless `is_forced`, a loop is used only if it has won a trial against its expression."""

    def __init__(self, is_forced: bool) -> None:
        super().__init__()
        self._is_forced = is_forced

    def _is_faster(self, operation: str, X: RowSource, vector_count: int = 1) -> bool:
        if self._is_forced:
            return True
        # One trial serves a range of sizes. A power of two would collide in the cache.
        m = min(3 << max(X.shape[1].bit_length() - 2, 0), _MAX_TRIAL_COLUMNS)
        shape = (m, 1 << (vector_count - 1).bit_length(), _is_fortran(X))
        return _run_trial(operation, get_storage_dtype(X.dtype), *shape)

    def _is_faster_product(self, operation: str, X: RowSource, vector_count: int) -> bool:
        is_supported = HAS_WIDE_FMA and 0 < vector_count <= _MAX_VECTORS
        is_supported &= X.shape[1] >= products.STRIP
        return is_supported and self._is_faster(operation, X, vector_count)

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
        if out is None and (u is not None or len(v) < LANES or not self._is_faster("sweep", X)):
            return super().sweep(X, v, r, t, f, weights, u)
        result = np.zeros(2 * len(v) + 1)
        sums = result[:-1].reshape(2, -1)
        if weights is not None and f is not None:
            f = f * weights
        factors = np.ones(len(t)) if weights is None else weights
        if out is not None:
            if not np.may_share_memory(X, out):
                out[...] = X
            u = np.ones(len(t)) if u is None else u
            sweeps.deflate(out.reshape(-1), u, v, r, f, factors, t, sums)
        else:
            for rows, x, step, by_columns in _iterate_pieces(X):
                own_f = None if f is None else f[rows]
                arguments = (x, step, v, r, own_f, factors[rows], t[rows], sums)
                if by_columns:
                    sweeps.sweep_by_columns(*arguments)
                else:
                    sweeps.sweep(*arguments, 0.0)
        result[-1] = t.dot(t if weights is None else t * weights)
        return result

    def sweep_near_zero(
        self, X: Array, v: Array, r: Array, t: Array, weights: Array | None
    ) -> Array:
        if not self._is_faster("sweep_near_zero", X):
            return super().sweep_near_zero(X, v, r, t, weights)
        if len(v) < LANES or _is_fortran(X):
            return self.sweep(X, v, r, t, None, weights)
        result, centre = np.zeros(2 * len(v) + 1), float(v.dot(r))
        sums, factors = result[:-1].reshape(2, -1), np.ones(len(t)) if weights is None else weights
        for rows, x, step, _ in _iterate_pieces(X):
            sweeps.sweep(x, step, None, r, None, factors[rows], t[rows], sums, centre)
        return finish_near_zero(result, v, t, weights)

    def add_column_sums(self, X: RowSource, v: Array, U: Array, sums: Array) -> None:
        count = U.shape[1]
        if count != 2 and not self._is_faster_product("add_column_sums", X, count - 2):
            super().add_column_sums(X, v, U, sums)
            return
        for rows, x, step, by_columns in _iterate_pieces(X):
            loop = sweeps.add_column_sums_by_columns if by_columns else sweeps.add_column_sums
            loop(x, step, v, np.ascontiguousarray(U[rows, :2].T), sums)
            if count > 2:
                _accumulate(x, step, by_columns, v, U[rows, 2:], sums[2:-1])

    def add_products(self, X: RowSource, v: Array, U: Array, sums: Array) -> None:
        if not self._is_faster_product("add_column_sums", X, U.shape[1]):
            super().add_products(X, v, U, sums)
            return
        for rows, x, step, by_columns in _iterate_pieces(X):
            _accumulate(x, step, by_columns, v, U[rows], sums)

    def project(self, X: RowSource, v: Array, R: Array, T: Array) -> None:
        if not self._is_faster_product("project", X, len(R)):
            super().project(X, v, R, T)
            return
        for rows, x, step, by_columns in _iterate_pieces(X):
            _project(x, step, by_columns, v, R, T[rows])

    def sweep_batch(self, X: Array, v: Array, R: Array, weigh: ScoreFunction, sums: Array) -> None:
        if not self._is_faster_product("sweep_batch", X, len(R)):
            super().sweep_batch(X, v, R, weigh, sums)
            return
        height = _FORTRAN_ROWS if _is_fortran(X) else _CACHED_ELEMENTS // max(len(v), 4 * len(R))
        for part in iterate_slices(0, len(X), max(height, 512)):
            for rows, x, step, by_columns in _iterate_pieces(X[part]):
                T = np.empty((rows.stop - rows.start, len(R)))
                _project(x, step, by_columns, v, R, T)
                U = weigh(shift_slice(rows, part.start), T)
                _accumulate(x, step, by_columns, v, U, sums)

    def add_gram(
        self, G: Array, X: RowSource, Y: Array, shift: Array, weights: Array | None
    ) -> None:
        is_supported = HAS_WIDE_FMA and len(G) <= _MAX_GRAM_WIDTH and not is_blas_threaded()
        if not (is_supported and self._is_faster("add_gram", X)):
            super().add_gram(G, X, Y, shift, weights)
            return
        roots = np.ones(len(Y)) if weights is None else np.sqrt(weights)
        for rows, x, step, by_columns in _iterate_pieces(X):
            products.add_gram(x, step, by_columns, Y[rows], shift, roots[rows], G)

    def bind_gram_factors(self, G: Array, A: Array | None = None) -> FactorKernel | None:
        if G.shape[1] > 1 and G.shape[2] ** 2 > _MAX_FACTOR_GRAM_ELEMENTS:
            return None
        A = np.empty((0, 0, 0)) if A is None else A
        return functools.partial(factors.make_factors_from_gram, G, A)

    def bind_row_factors(
        self, X: Array, v: Array, gain: Array, weights: Array | None, threads: int
    ) -> FactorKernel | None:
        if X.shape[1] < LANES:
            return None
        if X.strides[1] != X.itemsize or not _is_readable(X):
            X = np.array(X, get_storage_dtype(X.dtype), order="C")
        threads = max(min(threads, X.size // _MIN_SPINNING_ELEMENTS, len(X) // 16), 1)
        weights = np.ones(len(X)) if weights is None else weights
        sweep_arguments = (_flatten(X), X.strides[0] // X.itemsize, v, weights, threads)

        def make_factors(*arguments: Any) -> None:
            state = start_workers(*sweep_arguments)
            factors.make_factors_from_rows(state, gain, *arguments[:-2])  # there is one model

        return make_factors

    def get_factor_steps(self) -> tuple[FactorKernel, FactorKernel] | None:
        return factors.start_factors, factors.finish_factors

    def symmetrize(self, G: Array) -> None:
        products.mirror_triangle(G)


@functools.cache
def _run_trial(operation: str, dtype: np.dtype[Any], m: int, count: int, is_fortran: bool) -> bool:
    """Whether the loop beats the expression here, on a few milliseconds of generated rows."""
    n = max(_CACHED_ELEMENTS // m, MIN_GRAM_ROWS)
    X = np.ones((n, m), dtype, "F" if is_fortran else "C")
    v, R, T = np.zeros(m + 1), np.ones((count, m)), np.ones((n, count))
    arguments: dict[str, Callable[[], tuple[object, ...]]] = {
        "sweep": lambda: (X, v[:m], R[0], T[:, 0]),
        "sweep_near_zero": lambda: (X, v[:m], R[0], T[:, 0], None),
        "add_column_sums": lambda: (X, v[:m], np.ones((n, count + 2)), np.zeros((count + 3, m))),
        "project": lambda: (X, v[:m], R, T),
        "sweep_batch": lambda: (X, v[:m], R, lambda _, scores: scores, np.zeros_like(R)),
        "add_gram": lambda: (np.zeros((m + 2, m + 2)), X, np.ones((n, 1)), v, None),
    }
    candidates: list[Kernels] = [FusedKernels(is_forced=True), NumpyKernels()]
    calls = [functools.partial(getattr(k, operation), *arguments[operation]()) for k in candidates]
    seconds = np.array([[timeit.timeit(call, number=1) for call in calls] for _ in range(4)])
    return not seconds.min(axis=0).argmin()


def _project(x: Array, step: int, by_columns: bool, v: Array, R: Array, T: Array) -> None:
    if by_columns:
        transposed = np.zeros(T.shape[::-1])
        products.accumulate(x, step, v, None, _pad_columns(R.T), transposed)
        T[...] = transposed.T
    elif len(R) == 1 and T.flags.c_contiguous:  # a strip would be all padding
        r, t = np.ascontiguousarray(R[0]), T[:, 0]
        sweeps.sweep(x, step, v, r, None, np.zeros(len(t)), t, np.zeros((2, len(r))), 0.0)
    else:
        T[...] = 0
        products.project(x, step, None, v, np.ascontiguousarray(R), T)


def _accumulate(x: Array, step: int, by_columns: bool, v: Array, U: Array, sums: Array) -> None:
    if by_columns:
        transposed = np.zeros(sums.shape[::-1])
        products.project(x, step, v, None, np.ascontiguousarray(U.T), transposed)
        sums += transposed.T
    else:
        products.accumulate(x, step, None, v, _pad_columns(U), sums)


def _pad_columns(U: Array) -> Array:
    padded = np.zeros((len(U), -(-U.shape[1] // 4) * 4))
    padded[:, : U.shape[1]] = U
    return padded


def _is_readable(X: Array) -> bool:
    return X.dtype == get_storage_dtype(X.dtype) and X.flags.aligned and min(X.strides) > 0


def _is_fortran(X: RowSource) -> bool:
    return (
        isinstance(X, np.ndarray) and X.strides[0] == X.itemsize != X.strides[1] and _is_readable(X)
    )


def _iterate_pieces(X: RowSource) -> Iterator[tuple[slice, Array, int, bool]]:
    """Rows of X as a flat read-only vector, the step between lines, and whether those are columns.

    What the loops cannot read in place is converted, a piece that fits the cache at a time.
    """
    (n, m), size, done = X.shape, X.dtype.itemsize, 0
    if isinstance(X, np.ndarray) and n and X.strides[1] == size and _is_readable(X):
        yield slice(0, n), _flatten(X), X.strides[0] // size, False
        return
    if isinstance(X, np.ndarray) and _is_fortran(X):
        for rows in iterate_slices(0, n, _FORTRAN_ROWS):
            if rows.stop - rows.start >= products.STRIP:
                yield rows, _flatten(X[rows].T), X.strides[1] // size, True
                done = rows.stop
    for rows in iterate_slices(done, n, max(_CACHED_ELEMENTS // m, 16)):
        piece = np.array(X[rows], dtype=get_storage_dtype(X.dtype), order="C")
        yield rows, _flatten(piece), m, False


def _flatten(lines: Array) -> Array:
    if lines.flags.c_contiguous:
        flat = lines.reshape(-1)
        flat.flags.writeable = False  # so that one compiled loop serves memory maps too
        return flat
    length = (len(lines) - 1) * (lines.strides[0] // lines.itemsize) + lines.shape[1]
    return as_strided(lines, (length,), (lines.itemsize,), writeable=False)
