"""NIPALS's passes over one rank's rows. X is deflated as it is read, from the stored scores."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from gpu_ppls.backends.device import Block
from gpu_ppls.backends.observed import Deflation
from gpu_ppls.backends.row_kernels import create_observed_kernels
from gpu_ppls.errors import InputError
from gpu_ppls.matrix.data_matrix import DataMatrix
from gpu_ppls.matrix.incomplete import describe_stage, raise_empty_row
from gpu_ppls.matrix.problem import get_degrees_of_freedom
from gpu_ppls.matrix.shard import Shard
from gpu_ppls.matrix.transformed import check_observed
from gpu_ppls.rows import Array

_MIN_MAGNITUDE = 1e-140
_CONSTANT_RATIO = 1e-10  # of the squares about the rounded mean, left by centring a constant


class ColumnStatistics(NamedTuple):
    """Of each column's observed cells with a positive weight, on the host."""

    weight: Array
    row_count: Array
    mean: Array
    squares: Array  # about the mean, and exactly 0 for a constant column

    def compute_deviation(self) -> Array:
        """The standard deviation with n - 1, or 1 for a constant column."""
        deviation, is_varying = np.ones(len(self.mean)), self.squares > 0
        weight, squares = self.weight[is_varying], self.squares[is_varying]
        divisor = get_degrees_of_freedom(weight, self.row_count[is_varying])
        deviation[is_varying] = np.sqrt(squares / divisor)
        return deviation


class Sweep(NamedTuple):
    """One pass's weighted sums over all ranks, on the host. M is 1 in the observed cells."""

    tE: Array  # (m,), as are the next four
    fE: Array
    ttM: Array
    tfM: Array
    ffM: Array
    tF: Array  # (l,)
    tt: float


def _get_weights(shard: Shard) -> Array:
    weights: Array = (
        shard.weights if shard.weights is not None else shard.device.xp.ones(len(shard.Y))
    )
    return weights


def _sum_columns(matrix: DataMatrix, model: Deflation, T: Array, U: Array) -> tuple[Array, Array]:
    """`ObservedKernels.add_column_sums` over this rank's rows: the sums and the counts."""
    xp, (n, m), kernels = matrix.device.xp, matrix.shape, create_observed_kernels(matrix.device)
    counts = xp.empty(n)

    def sum_blocks(blocks: Iterable[Block]) -> Array:
        sums: Array = xp.zeros((3, U.shape[1], m))
        for rows, X in blocks:
            kernels.add_column_sums(X, model, T[rows], U[rows], sums, counts[rows])
        return sums

    return matrix._sum_round(sum_blocks), counts


def compute_column_statistics(matrix: DataMatrix, shard: Shard, name: str) -> ColumnStatistics:
    """Collective: two passes over `matrix`, which has the shard's rows, that also check it."""
    device, xp, (n, m), weights = shard.device, shard.device.xp, matrix.shape, _get_weights(shard)

    def sum_about(shift: Array, *columns: Array) -> Array:
        model = Deflation(device.upload(shift), xp.ones(m), xp.empty((0, m)))
        sums, counts = _sum_columns(matrix, model, xp.empty((n, 0)), xp.stack(columns, axis=1))
        if not xp.isfinite(sums).all():
            check_observed(matrix)
            raise InputError(f"the weighted squares of {name} overflow (above 1e300): rescale it")
        if (is_empty := (counts == 0) & (weights > 0)).any():
            raise_empty_row(matrix, int(is_empty.argmax()))
        shard.comm.allreduce_sum(sums)
        return device.download(sums)

    sums = sum_about(np.zeros(m), weights, (weights > 0).astype(np.float64), xp.ones(n))
    (total, _, plain_total), (weight, row_count, plain_count) = sums[:2]
    if not weight.any():
        raise InputError("there are no training rows: every row has a weight of 0")
    if n and not shard.first_row and not plain_count.all():
        raise InputError(
            f"{matrix._format_location(0, int(plain_count.argmin()))} is missing, as is every "
            f"other value in that column{describe_stage(matrix)}: remove the column"
        )
    if total.any() and sums[2, 0].max() < _MIN_MAGNITUDE**2:
        raise InputError(f"{name} is too small to square (below {_MIN_MAGNITUDE}): rescale it")
    # A column that only a fold's held-out rows observe is constant, and takes no part in its model.
    divisor = np.where(weight > 0, weight, np.maximum(plain_count, 1))
    shift = np.where(weight > 0, total, plain_total) / divisor
    total, _, squares = sum_about(shift, weights)[:, 0]
    centred = squares - total * (total / divisor)
    centred[(centred <= _CONSTANT_RATIO * squares) | (row_count < 2)] = 0
    return ColumnStatistics(weight, row_count, shift + total / divisor, centred)


class Residuals:
    """E and F, the parts of scaled X and Y that the factors so far leave. Methods are collective.

    `mean` and `gain` run over the m columns of X and then the l of Y, on the host.
    """

    def __init__(self, shard: Shard, mean: Array, gain: Array, k: int) -> None:
        (n, m, _), device = shard.shape, shard.device
        mean, gain = device.upload(mean), device.upload(gain)
        self._shard, self._device, self._weights = shard, device, _get_weights(shard)
        self._T, self._P = device.xp.zeros((n, k)), device.xp.zeros((k, m))
        self._model = Deflation(mean[:m], gain[:m], self._P[:0])
        self._F = (shard.Y - mean[m:]) * gain[m:] * (self._weights > 0)[:, None]

    def compute_covariances(self) -> tuple[Array, Array, Array]:
        """F'E and (F²)'M, both (l, m), and F's sums of squares, (l, 1)."""
        F, l = self._F, self._F.shape[1]
        U = F * self._weights[:, None]
        U = self._device.xp.concatenate([U, U * F], axis=1)
        sums = _sum_columns(self._shard.X, self._model, self._T, U)[0]
        FE, FFM, FF = self._sum_over_ranks(sums[0, :l], sums[1, l:], U[:, l:].sum(axis=0))
        return FE, FFM, FF[:, None]

    def sweep(self, w: Array, q: Array) -> Sweep:
        """Score the rows by w, as a candidate for the next factor, and take sums with f = F q."""
        device, kernels = self._device, create_observed_kernels(self._device)
        w, f, weights = device.upload(w), self._F.dot(device.upload(q)), self._weights

        def sum_blocks(blocks: Iterable[Block]) -> Array:
            sums: Array = device.xp.zeros((5, len(w)))
            for rows, X in blocks:
                kernels.sweep(X, self._model, self._T[rows], w, f[rows], weights[rows], sums)
            return sums

        sums, t = self._shard.X._sum_round(sum_blocks), self._T[:, len(self._model.P)]
        t *= weights > 0  # a removed row's score may be too large to square
        u = t * weights
        sums, tF, tt = self._sum_over_ranks(sums, u.dot(self._F), u[None].dot(t))
        return Sweep._make([*sums, tF, float(tt[0])])

    def deflate(self, p: Array, q: Array) -> None:
        """Accept the scores of the last sweep: E -= t p' and F -= t q'."""
        a = len(self._model.P)
        self._P[a] = self._device.upload(p)
        self._model = self._model._replace(P=self._P[: a + 1])
        self._F -= self._T[:, a, None] * self._device.upload(q)

    def _sum_over_ranks(self, *arrays: Array) -> list[Array]:
        """In one exchange and one download."""
        joined = self._device.xp.concatenate([array.reshape(-1) for array in arrays])
        self._shard.comm.allreduce_sum(joined)
        parts = np.split(self._device.download(joined), np.cumsum([A.size for A in arrays[:-1]]))
        return [part.reshape(A.shape) for part, A in zip(parts, arrays, strict=True)]
