"""The engine's operations as array expressions, for NumPy and CuPy.

Subclasses replace them with fused kernels, which are tested against these. X has any real dtype
and layout, and Z is X less a shift. All other arrays are float64, and C-ordered beside X.
"""

import math
import os
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from gpu_ppls.backends.threads import limit_new_blas_libraries
from gpu_ppls.errors import InputError
from gpu_ppls.rows import Array, RowSource, iterate_slices

MIN_GRAM_ROWS = 1024  # with fewer rows in a tile, adding the m×m results costs as much as BLAS
EPS, TINY = float(np.finfo(np.float64).eps), float(np.finfo(np.float64).tiny)

_MIN_PARTIAL_EIGH_SIZE = 128  # from here on, SciPy finds one eigenvector in a third of the time

# From a row range and its scores: the vectors to multiply those rows by.
type ScoreFunction = Callable[[slice, Array], Array]

# A kernel of `fused/factors.py`. Its last two arguments are a range of a batch's models.
type FactorKernel = Callable[..., None]


def get_kernel_mode() -> str:
    """GPU_PPLS_KERNELS: "auto", "fused" or "arrays"."""
    mode = os.environ.get("GPU_PPLS_KERNELS") or "auto"
    if mode not in ("auto", "fused", "arrays"):
        raise InputError(f"GPU_PPLS_KERNELS must be auto, fused or arrays, got {mode!r}")
    return mode


class Kernels:
    """`tile_elements` bounds each temporary.

    Products with X use `dot`, because NumPy's `@` holds the GIL when its result is small.
    """

    def __init__(self, xp: Any, tile_elements: int) -> None:
        self.xp, self.tile_elements = xp, tile_elements

    def sum_squares(self, A: Array) -> Array:
        """The sum of squares along the last axis."""
        squares: Array = (A * A).sum(axis=-1)
        return squares

    def compute_inner(self, A: Array, b: Array) -> Array:
        """A b', (B, l, 1), from (B, l, m) and (B, 1, m)."""
        return A @ b.mT

    def normalize(self, v: Array, out: Array) -> Array:
        """Each vector of (B, 1, m) over its norm. Zeros stay zeros."""
        unit: Array = self.xp.divide(v, self.xp.sqrt(v @ v.mT + TINY), out=out)
        return unit

    def subtract_projection(self, V: Array, A: Array, B: Array, out: Array | None = None) -> Array:
        """V - V A' B for each model, from (·, l, m) and two (·, a, m). `out` may be V."""
        overlap = (A @ V.mT).mT  # in this form CuPy does not copy A
        part = overlap * B if B.shape[1] == 1 else overlap @ B
        result: Array = self.xp.subtract(V, part, out=part if out is None else out)
        return result

    def compute_leading_eigenvectors(self, C: Array) -> Array:
        """(B, 1, l): for each positive semidefinite matrix, a unit vector of either sign."""
        C, size = np.where(np.isfinite(C), C, 0), C.shape[1]  # a finished model may hold NaN
        if size < _MIN_PARTIAL_EIGH_SIZE:
            return np.linalg.eigh(C)[1][:, None, :, -1]
        from scipy.linalg import eigh

        limit_new_blas_libraries()  # SciPy has its own
        return np.array([eigh(A, subset_by_index=[size - 1] * 2)[1].T for A in C])

    def bind_gram_factors(self, G: Array, A: Array | None = None) -> FactorKernel | None:
        """A kernel that replaces the factor loop's arithmetic where X'X is G less A'A, if any."""
        return None

    def bind_row_factors(
        self, X: Array, v: Array, gain: Array, weights: Array | None, threads: int
    ) -> FactorKernel | None:
        """Likewise, for a `sweep` of X in each factor."""
        return None

    def get_factor_steps(self) -> tuple[FactorKernel, FactorKernel] | None:
        """Kernels for the loop's arithmetic before and after any operator's product, if any."""
        return None

    def add_gram(
        self, G: Array, X: RowSource, Y: Array, shift: Array, weights: Array | None
    ) -> None:
        """G += Z'Z, where a row of Z is (x - shift, y - shift, 1) times its weight's root.

        Only the upper triangle is defined until `symmetrize` is called.
        """
        xp, (n, m) = self.xp, X.shape
        height = max(self.tile_elements // len(G), MIN_GRAM_ROWS)
        buffer = xp.empty((min(height, n), len(G)))
        for rows in iterate_slices(0, n, height):
            Z = buffer[: rows.stop - rows.start]
            xp.subtract(X[rows], shift[:m], out=Z[:, :m])
            xp.subtract(Y[rows], shift[m:], out=Z[:, m:-1])
            Z[:, -1] = 1
            if weights is not None:
                Z *= xp.sqrt(weights[rows])[:, None]
            self._add_outer_products(G, Z)

    def _add_outer_products(self, G: Array, Z: Array) -> None:
        G += Z.T @ Z

    def symmetrize(self, G: Array) -> None:
        """Complete the result of `add_gram` in place."""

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
        """With Z = X - u v', write t = Z r. Return Z't, Z'f and t't, weighted, in one vector.

        `u` defaults to ones. Without f, Z'f is undefined. Z is stored in `out`, which may be X.
        """
        sums: Array = self.xp.zeros(2 * len(v) + 1)
        for rows, Z in self._iterate_tiles(X, v, u):
            if out is not None:
                out[rows] = Z
            t[rows] = self.sweep_tile(Z, r, sums, *get_slices(rows, f, weights))
        return sums

    def sweep_tile(
        self, Z: Array, r: Array, sums: Array, f: Array | None, weights: Array | None
    ) -> Array:
        """Add `sweep`'s sums over rows that are already shifted to `sums`, and return t."""
        t: Array = Z.dot(r)
        weighted = t if weights is None else t * weights
        sums[: len(r)] += weighted.dot(Z)
        sums[-1] += weighted.dot(t)
        if f is not None:
            sums[len(r) : -1] += (f if weights is None else f * weights).dot(Z)
        return t

    def sweep_near_zero(
        self, X: Array, v: Array, r: Array, t: Array, weights: Array | None
    ) -> Array:
        """`sweep` without f, for a v small enough to be subtracted from the products."""
        return self.sweep(X, v, r, t, None, weights)

    def add_column_sums(self, X: RowSource, v: Array, U: Array, sums: Array) -> None:
        """sums[:-1] += U'Z and sums[-1] += U[:, 0]'(Z * Z)."""
        for rows, Z in self._iterate_tiles(X, v, min_rows=get_min_rows(U.shape[1])):
            sums[:-1] += U[rows].T.dot(Z)
            Z *= Z
            sums[-1] += U[rows, 0].dot(Z)

    def add_products(self, X: RowSource, v: Array, U: Array, sums: Array) -> None:
        """sums += U'Z."""
        for rows, Z in self._iterate_tiles(X, v, min_rows=get_min_rows(U.shape[1])):
            sums += U[rows].T.dot(Z)

    def add_weighted_squares(self, X: RowSource, v: Array, W: Array, sums: Array) -> None:
        """For each column w of W, add w'(Z * Z) to (B, m) `sums`, or Z' diag(w) Z to (B, m, m)."""
        m, is_gram = len(v), sums.ndim == 3
        height = max(self.tile_elements // sums[0].size, min(W.shape[1], 64))
        for part in iterate_slices(0, X.shape[0], height):
            for rows, Z in self._iterate_tiles(X[part], v, min_rows=height):
                pairs = (Z[:, :, None] * Z[:, None]).reshape(-1, m * m) if is_gram else Z * Z
                sums += W[part][rows].T.dot(pairs).reshape(sums.shape)

    def project(self, X: RowSource, v: Array, R: Array, T: Array) -> None:
        """T = Z R'."""
        for rows, Z in self._iterate_tiles(X, v, min_rows=get_min_rows(len(R))):
            T[rows] = Z.dot(R.T)

    def sweep_batch(self, X: Array, v: Array, R: Array, weigh: ScoreFunction, sums: Array) -> None:
        """sums += weigh(rows, Z R')' Z, one row range at a time."""
        for rows, Z in self._iterate_tiles(X, v, min_rows=max(get_min_rows(len(R)), 64)):
            sums += weigh(rows, Z.dot(R.T)).T.dot(Z)

    def compute_residuals(
        self, X: Array, v: Array, gain: Array, R: Array, P: Array, T: Array
    ) -> Array:
        """With Z scaled by `gain`, write T = Z R'. Return each row's sum of squares of Z - T P."""
        squares: Array = self.xp.empty(len(X))
        for rows, Z in self._iterate_tiles(X, v, min_rows=32):
            Z *= gain
            T[rows] = Z.dot(R.T)
            Z -= T[rows] @ P
            squares[rows] = self.sum_squares(Z)
        return squares

    def add_errors(
        self, sums: Array, T: Array, Q: Array, Y: Array, mean: Array, weights: Array | None
    ) -> None:
        """Add the squared and the plain errors with 0 to a factors to `sums`, (2, a + 1, l).

        T is (rows, a), and predicts Y - mean. Q is (a, l), or (rows, a, l) for a model per row.
        """
        xp, (n, a), l = self.xp, T.shape, Y.shape[1]
        # Rows come last, so that every inner loop is long and a product does the running sum.
        steps = xp.empty((a, l, n))
        Q = Q[:, :, None] if Q.ndim == 2 else Q.transpose(1, 2, 0)
        xp.multiply(xp.ascontiguousarray(T.T)[:, None], Q, out=steps)
        E = (xp.tri(a + 1, a, -1) @ steps.reshape(a, l * n)).reshape(a + 1, l, n)
        xp.subtract(xp.ascontiguousarray((Y - mean).T), E, out=E)
        E = E.reshape(-1, n)
        if weights is None:
            weights = xp.ones(n)
        else:
            E *= weights > 0  # a removed row's error may be too large to square
        sums[1] += (E @ weights).reshape(a + 1, l)
        E *= E
        sums[0] += (E @ weights).reshape(a + 1, l)

    def _iterate_tiles(
        self, X: RowSource, v: Array, u: Array | None = None, min_rows: int = 1
    ) -> Iterator[tuple[slice, Array]]:
        """X - u v' in float64, a few rows at a time, in one reused buffer."""
        n, m = X.shape
        height = max(self.tile_elements // m, min_rows)
        buffer = self.xp.empty((min(height, n), m))
        for rows in iterate_slices(0, n, height):
            Z = buffer[: rows.stop - rows.start]
            shift = v if u is None else self.xp.multiply(u[rows, None], v, out=Z)
            yield rows, self.xp.subtract(X[rows], shift, out=Z)


def get_min_rows(vector_count: int) -> int:
    """The rows of a tile that keep its product with so many vectors at the speed of BLAS."""
    return vector_count if vector_count <= 64 else min(2 * vector_count, MIN_GRAM_ROWS)


def get_slices(rows: slice | Array, *arrays: Array | None) -> list[Array | None]:
    """These rows of each optional array."""
    return [None if array is None else array[rows] for array in arrays]


class NumpyKernels(Kernels):
    """The expressions that NumPy has a faster form for."""

    def __init__(self) -> None:
        super().__init__(np, 1 << 17)

    def sum_squares(self, A: Array) -> Array:
        squares: Array = np.vecdot(A, A) if A.shape[-1] > 32 else np.einsum("...j,...j->...", A, A)
        return squares

    # For a single vector, `dot` and scalars take half the time of the batched calls.
    def normalize(self, v: Array, out: Array) -> Array:
        if len(v) > 1:
            return super().normalize(v, out)
        unit: Array = np.divide(v, math.sqrt(np.vdot(v, v) + TINY), out)
        return unit

    def subtract_projection(self, V: Array, A: Array, B: Array, out: Array | None = None) -> Array:
        if V.size > V.shape[2]:
            return super().subtract_projection(V, A, B, out)
        result: Array = np.subtract(V, A[0].dot(V[0, 0]).dot(B[0]), out)
        return result

    def sweep_near_zero(
        self, X: Array, v: Array, r: Array, t: Array, weights: Array | None
    ) -> Array:
        """BLAS reads X in place, in half the time that NumPy takes to shift it."""
        if X.dtype != np.float64 or not X.flags.c_contiguous:
            return self.sweep(X, v, r, t, None, weights)
        sums, centre = np.zeros(2 * len(v) + 1), v.dot(r)
        Xt = sums[: len(v)]
        for rows in iterate_slices(0, len(X), max(2 * self.tile_elements // len(v), 16)):
            scores = np.subtract(X[rows].dot(r), centre, out=t[rows])
            Xt += (scores if weights is None else scores * weights[rows]).dot(X[rows])
        return finish_near_zero(sums, v, t, weights)


def finish_near_zero(sums: Array, v: Array, t: Array, weights: Array | None) -> Array:
    """Turn X't into `Kernels.sweep`'s result, in place."""
    weighted = t if weights is None else t * weights
    sums[: len(v)] -= weighted.sum() * v
    sums[-1] = weighted.dot(t)
    return sums
