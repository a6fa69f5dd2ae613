"""NIPALS's operations on the observed cells of X, as array expressions for NumPy and CuPy.

X has any real dtype and layout, and NaN in each missing cell. M is 1 in the observed cells, and E
is (X - mean) * gain - T P there. Both are 0 in the missing cells. Other arrays are C-ordered
float64.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from gpu_ppls.backends.device import Device
from gpu_ppls.backends.kernels import TINY
from gpu_ppls.rows import Array, iterate_slices


class Deflation(NamedTuple):
    """What defines E, beside the scores."""

    mean: Array  # (m,)
    gain: Array  # (m,)
    P: Array  # (a, m)


class ObservedKernels:
    """A subclass may replace an expression with a fused kernel, which is tested against it."""

    def __init__(self, device: Device) -> None:
        self._xp, self._kernels = device.xp, device.kernels

    def add_column_sums(
        self, X: Array, model: Deflation, T: Array, U: Array, sums: Array, counts: Array
    ) -> None:
        """Add U'E, U'M and U'(E * E) to `sums`, (3, c, m). Write each row's observed cell count."""
        for rows, E, M in self._iterate_residuals(X, model, T):
            counts[rows] = M.sum(axis=1)
            sums[0] += U[rows].T.dot(E)
            sums[1] += U[rows].T.dot(M)
            E *= E
            sums[2] += U[rows].T.dot(E)

    def sweep(
        self, X: Array, model: Deflation, T: Array, w: Array, f: Array, weights: Array, sums: Array
    ) -> None:
        """Write t = E w / M w² to the column of T after the model's factors.

        Add the weighted t'E, f'E, (t²)'M, (t f)'M and (f²)'M to `sums`, (5, m).
        """
        xp, squares = self._xp, w * w
        for rows, E, M in self._iterate_residuals(X, model, T):
            T[rows, len(model.P)] = t = self._divide(E.dot(w), M.dot(squares))
            u, g = t * weights[rows], f[rows] * weights[rows]
            sums[:2] += xp.stack([u, g]).dot(E)
            sums[2:] += xp.stack([u * t, g * t, g * f[rows]]).dot(M)

    def score_rows(
        self, X: Array, model: Deflation, W: Array, T: Array, squares: Array, counts: Array
    ) -> None:
        """Write each row's scores, (n, a), residual sum of squares and count of observed cells.

        Each score is the regression of the row's residual on that factor's weights.
        """
        for rows, E, M in self._iterate_residuals(X, model, None):
            counts[rows] = M.sum(axis=1)
            numerators, denominators, scores = E.dot(W.T), M.dot((W * W).T), T[rows]
            for a in range(len(W)):
                # The earlier factors' part in E w, so that E is deflated only once.
                earlier = (M.dot((model.P[:a] * W[a]).T) * scores[:, :a]).sum(axis=1)
                scores[:, a] = self._divide(numerators[:, a] - earlier, denominators[:, a])
            E -= M * scores.dot(model.P)
            squares[rows] = self._kernels.sum_squares(E)

    def _divide(self, numerators: Array, denominators: Array) -> Array:
        """A row that has no observed cell with a weight gets a score of 0."""
        quotients: Array = numerators / self._xp.where(denominators > TINY, denominators, np.inf)
        return quotients

    def _iterate_residuals(
        self, X: Array, model: Deflation, T: Array | None
    ) -> Iterator[tuple[slice, Array, Array]]:
        """E and M, a few rows at a time, in reused buffers."""
        xp, (n, m) = self._xp, X.shape
        height = max(self._kernels.tile_elements // (2 * m), 1)
        buffers = xp.empty((2, min(height, n), m))
        for rows in iterate_slices(0, n, height):
            E, M = buffers[:, : rows.stop - rows.start]
            is_missing = xp.isnan(xp.subtract(X[rows], model.mean, out=E))
            E *= model.gain
            if T is not None and len(model.P):
                E -= T[rows, : len(model.P)].dot(model.P, out=M)
            xp.copyto(E, 0, where=is_missing)
            M[...] = ~is_missing
            yield rows, E, M
