"""The factor loop's arithmetic for a few responses, a block of factors at a time.

Each model's vectors stay in the cache for the whole block. The loop in `pls/loop.py` is the
array expression that these replace, and its criterion judges the factors afterwards.
"""

from typing import Any

import numpy as np

from gpu_ppls.backends.fused.parallel_sweep import ParallelSweep, run_sweep, stop_workers
from gpu_ppls.backends.fused.simd import dot, inline, kernel
from gpu_ppls.backends.kernels import TINY
from gpu_ppls.rows import Array

_MAX_SQUARINGS = 64  # equal eigenvalues never separate, and either's vector will do
_MAX_EIGENVALUE_RATIO = 1e-9  # one more squaring leaves only rounding error


@inline
def _copy(out: Array, a: Array) -> None:
    for j in range(len(out)):
        out[j] = a[j]


@inline
def _add_multiple(out: Array, a: Array, factor: float) -> None:
    for j in range(len(out)):
        out[j] += factor * a[j]


@inline
def _dot_four(rows: Any, v: Array) -> tuple[float, float, float, float]:
    a, b, c, d = rows
    ta = tb = tc = td = 0.0
    for j in range(len(v)):
        ta, tb, tc, td = ta + a[j] * v[j], tb + b[j] * v[j], tc + c[j] * v[j], td + d[j] * v[j]
    return ta, tb, tc, td


@inline
def _add_four(out: Array, rows: Any, fa: float, fb: float, fc: float, fd: float) -> None:
    a, b, c, d = rows
    for j in range(len(out)):
        out[j] += fa * a[j] + fb * b[j] + fc * c[j] + fd * d[j]


@inline
def _find_leading_eigenvector(S: Array) -> Array:
    """Of S S', up to a factor. Each squaring squares the ratios of the eigenvalues."""
    l = len(S)
    C, square = np.empty((l, l)), np.empty((l, l))
    for step in range(_MAX_SQUARINGS):
        trace, largest = TINY, 0
        for i in range(l):
            for j in range(i + 1):
                square[i, j] = square[j, i] = dot(C[i], C[j]) if step else dot(S[i], S[j])
            trace += square[i, i]
            largest = i if square[i, i] > square[largest, largest] else largest
        for i in range(l):
            for j in range(l):
                C[i, j] = square[i, j] / trace
        # The last C had a trace of 1, so that of its square is 1 less twice its other eigenvalues.
        if step and not TINY < trace < 1 - _MAX_EIGENVALUE_RATIO:
            break
    row: Array = C[largest]
    return row


@inline
def _start_factor(S: Array, vectors: Array, a: int, b: int, is_bidiagonal: bool) -> Array:
    """Write model b's w and r, from its (l, m) S."""
    P, R, w, r, l = vectors[1], vectors[2], vectors[0, a, b], vectors[2, a, b], len(S)
    if l == 1:
        _copy(w, S[0])
    else:
        w[:] = 0
        for i, factor in enumerate(_find_leading_eigenvector(S)):
            _add_multiple(w, S[i], factor)
    gain = 1 / np.sqrt(dot(w, w) + TINY)
    for j in range(len(w)):
        w[j] = r[j] = w[j] * gain
    # If P'W is bidiagonal, only the last p is not orthogonal to w.
    for e in range(max(a - 1, 0) if is_bidiagonal else 0, a):
        _add_multiple(r, R[e, b], -dot(P[e, b], w))
    own: Array = r
    return own


@inline
def _finish_factor(S: Array, vectors: Array, products: Array, a: int, b: int) -> None:
    """Write p and t'F, deflate S, and project it off all weights.

    p's memory holds X't. `products` holds t't, and t'F follows that.
    """
    W, p, gain = vectors[0], vectors[1, a, b], 1 / products[0]
    for j in range(len(p)):
        p[j] *= gain
    for i in range(len(S)):
        s = S[i]
        products[1 + i] = tF = dot(s, vectors[2, a, b])
        _add_multiple(s, p, -tF)
        for e in range(0, a - 2, 4):
            rows = W[e, b], W[e + 1, b], W[e + 2, b], W[e + 3, b]
            fa, fb, fc, fd = _dot_four(rows, s)
            _add_four(s, rows, -fa, -fb, -fc, -fd)
        for e in range((a + 1) // 4 * 4, a + 1):
            _add_multiple(s, W[e, b], -dot(W[e, b], s))


@inline
def _multiply_symmetric(G: Array, r: Array, out: Array) -> None:
    """It reads only the lower triangle, so that twice as large a G stays in the cache."""
    m = len(r)
    whole = m // 4 * 4
    for i in range(0, whole, 4):
        rows = G[i], G[i + 1], G[i + 2], G[i + 3]
        _add_four(out[:i], rows, r[i], r[i + 1], r[i + 2], r[i + 3])
        out[i], out[i + 1], out[i + 2], out[i + 3] = _dot_four(rows, r[: i + 4])
    for i in range(whole, m):
        _add_multiple(out[:i], G[i], r[i])
        out[i] = dot(G[i, : i + 1], r)


@kernel
def make_factors_from_gram(
    G: Array,
    A: Array,
    S: Array,
    vectors: Array,
    products: Array,
    start: int,
    stop: int,
    first: int,
    last: int,
) -> None:
    """Factors `start` to `stop` of models `first` to `last`.

    X'X is G less A'A, for (1 or B, m, m) and (B, h, m). A G of one row is a diagonal, and rows of
    G beyond m are ignored.

    S is (B, l, m). `vectors` is W, P and R, (3, k, B, m). `products` is t't and t'F, (B, k, 1 + l).
    """
    for b in range(first, last):
        own = G[b % len(G)]
        for a in range(start, stop):
            r, Xt = _start_factor(S[b], vectors, a, b, S.shape[1] == 1), vectors[1, a, b]
            if len(own) == 1:
                diagonal = own[0]
                for j in range(len(r)):
                    Xt[j] = diagonal[j] * r[j]
            else:
                _multiply_symmetric(own, r, Xt)
            for i in range(A.shape[1]):
                _add_multiple(Xt, A[b, i], -dot(A[b, i], r))
            products[b, a, 0] = dot(Xt, r)
            _finish_factor(S[b], vectors, products[b, a], a, b)


@kernel
def make_factors_from_rows(
    state: ParallelSweep,
    gain: Array,
    S: Array,
    vectors: Array,
    products: Array,
    start: int,
    stop: int,
) -> None:
    """As `make_factors_from_gram`, for one model, with a sweep of X for each factor."""
    t, weights, scaled_r = state.t, state.weights, state.r
    for a in range(start, stop):
        r = _start_factor(S[0], vectors, a, 0, S.shape[1] == 1)
        Xt, tt = vectors[1, a, 0], 0.0
        for j in range(len(r)):
            scaled_r[j], Xt[j] = r[j] * gain[j], 0
        run_sweep(state)
        for sums in state.sums:
            for j in range(len(r)):
                Xt[j] += sums[0, j] * gain[j]
        for i in range(len(t)):
            tt += t[i] * t[i] * weights[i]
        products[0, a, 0] = tt
        _finish_factor(S[0], vectors, products[0, a], a, 0)
    stop_workers(state)


@kernel
def start_factors(
    S: Array, vectors: Array, a: int, is_bidiagonal: bool, first: int, last: int
) -> None:
    """For models `first` to `last`, the steps before the product with X'X."""
    for b in range(first, last):
        _start_factor(S[b], vectors, a, b, is_bidiagonal)


@kernel
def finish_factors(
    S: Array, vectors: Array, a: int, Xt: Array, products: Array, out: Array, first: int, last: int
) -> None:
    """The steps after it. `products` is (B, 1 + l) and holds t't, and `out` gets the new S."""
    for b in range(first, last):
        _copy(vectors[1, a, b], Xt[b, 0])
        for i in range(S.shape[1]):
            _copy(out[b, i], S[b, i])
        _finish_factor(out[b], vectors, products[b], a, b)
