"""The operations of `ObservedKernels` as loops that keep a row's residual in the L1 cache."""

from collections.abc import Iterator

import numpy as np

from gpu_ppls.backends.fused.row_transform import get_read_only_view
from gpu_ppls.backends.fused.simd import inline, kernel
from gpu_ppls.backends.observed import Deflation, ObservedKernels
from gpu_ppls.rows import Array, get_storage_dtype, iterate_slices

_TINY = float(np.finfo(np.float64).tiny)
_TILE_ELEMENTS = 1 << 15  # of T P, which BLAS leaves in the L2 cache
_MIN_TILE_ROWS = 8
_MAX_VECTORS = 6  # with more, BLAS is faster


class FusedObservedKernels(ObservedKernels):
    def add_column_sums(
        self, X: Array, model: Deflation, T: Array, U: Array, sums: Array, counts: Array
    ) -> None:
        if U.shape[1] > _MAX_VECTORS:
            super().add_column_sums(X, model, T, U, sums, counts)
            return
        for rows, tile, fitted in _iterate_fitted(X, T, model.P):
            _add_column_sums(tile, model.mean, model.gain, fitted, U[rows], sums, counts[rows])

    def sweep(
        self, X: Array, model: Deflation, T: Array, w: Array, f: Array, weights: Array, sums: Array
    ) -> None:
        for rows, tile, fitted in _iterate_fitted(X, T, model.P):
            t = np.empty(len(tile))
            _sweep(tile, model.mean, model.gain, fitted, w, f[rows], weights[rows], t, sums)
            T[rows, len(model.P)] = t

    def score_rows(
        self, X: Array, model: Deflation, W: Array, T: Array, squares: Array, counts: Array
    ) -> None:
        for rows, tile in _iterate_tiles(X):
            _score_rows(tile, *model, W, T[rows], squares[rows], counts[rows])


def _iterate_tiles(X: Array) -> Iterator[tuple[slice, Array]]:
    """A few rows at a time, converted unless they are contiguous floats."""
    for rows in iterate_slices(0, len(X), max(_TILE_ELEMENTS // X.shape[1], _MIN_TILE_ROWS)):
        yield rows, get_read_only_view(np.require(X[rows], get_storage_dtype(X.dtype), ["C", "A"]))


def _iterate_fitted(X: Array, T: Array, P: Array) -> Iterator[tuple[slice, Array, Array]]:
    """Tiles of X and of T P."""
    buffer = np.empty((0, 0))
    for rows, tile in _iterate_tiles(X):
        if len(buffer) < len(tile):
            buffer = np.zeros(tile.shape)
        fitted = buffer[: len(tile)]
        yield rows, tile, T[rows, : len(P)].dot(P, out=fitted) if len(P) else fitted


@inline
def _centre_row(x: Array, mean: Array, gain: Array, e: Array, mask: Array) -> None:
    for j in range(len(x)):
        value, is_observed = (x[j] - mean[j]) * gain[j], x[j] == x[j]
        e[j] = value if is_observed else 0.0
        mask[j] = 1.0 if is_observed else 0.0


@inline
def _deflate_row(e: Array, mask: Array, factor: float, vector: Array) -> None:
    for j in range(len(e)):
        e[j] -= factor * vector[j] * mask[j]


@inline
def _sum_row(values: Array) -> float:
    total = 0.0
    for j in range(len(values)):
        total += values[j]
    return total


@inline
def _regress_row(e: Array, mask: Array, w: Array) -> float:
    numerator = denominator = 0.0
    for j in range(len(e)):
        numerator += e[j] * w[j]
        denominator += mask[j] * w[j] * w[j]
    return numerator / (denominator if denominator > _TINY else np.inf)


@inline
def _add_multiple(target: Array, factor: float, source: Array) -> None:
    for j in range(len(target)):
        target[j] += factor * source[j]


@kernel
def _add_column_sums(
    X: Array, mean: Array, gain: Array, fitted: Array, U: Array, sums: Array, counts: Array
) -> None:
    n, m = X.shape
    e, mask, squares = np.empty(m), np.empty(m), np.empty(m)
    for i in range(n):
        _centre_row(X[i], mean, gain, e, mask)
        _deflate_row(e, mask, 1.0, fitted[i])
        counts[i] = _sum_row(mask)
        for j in range(m):
            squares[j] = e[j] * e[j]
        for c in range(U.shape[1]):
            _add_multiple(sums[0, c], U[i, c], e)
            _add_multiple(sums[1, c], U[i, c], mask)
            _add_multiple(sums[2, c], U[i, c], squares)


@kernel
def _sweep(
    X: Array,
    mean: Array,
    gain: Array,
    fitted: Array,
    w: Array,
    f: Array,
    weights: Array,
    t: Array,
    sums: Array,
) -> None:
    n, m = X.shape
    e, mask = np.empty(m), np.empty(m)
    for i in range(n):
        _centre_row(X[i], mean, gain, e, mask)
        _deflate_row(e, mask, 1.0, fitted[i])
        t[i] = score = _regress_row(e, mask, w)
        if weights[i]:
            u, g = score * weights[i], f[i] * weights[i]
            _add_multiple(sums[0], u, e)
            _add_multiple(sums[1], g, e)
            _add_multiple(sums[2], u * score, mask)
            _add_multiple(sums[3], g * score, mask)
            _add_multiple(sums[4], g * f[i], mask)


@kernel
def _score_rows(
    X: Array, mean: Array, gain: Array, P: Array, W: Array, T: Array, squares: Array, counts: Array
) -> None:
    n, m = X.shape
    e, mask = np.empty(m), np.empty(m)
    for i in range(n):
        _centre_row(X[i], mean, gain, e, mask)
        for a in range(len(W)):
            T[i, a] = score = _regress_row(e, mask, W[a])
            _deflate_row(e, mask, score, P[a])
        e *= e
        squares[i], counts[i] = _sum_row(e), _sum_row(mask)
