"""How far rows lie from a model: Hotelling's T² within it, the Q residual off it, and limits."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpu_ppls.backends.device import Device
from gpu_ppls.backends.kernels import TINY
from gpu_ppls.matrix.data_matrix import DataMatrix
from gpu_ppls.matrix.incomplete import score_incomplete
from gpu_ppls.matrix.shard import Shard
from gpu_ppls.pls.distances import (
    MIN_Q_FRACTION,
    DistanceModels,
    compute_variation,
    map_distances,
)
from gpu_ppls.pls.solution import Solution
from gpu_ppls.rows import Array, iterate_slices, sum_in_place

LEVELS = (0.95, 0.99)

_MIN_SAMPLE_ROWS, _MAX_SAMPLE_ROWS = 32, 4096
_MAX_DEFERRED_ELEMENTS = 1 << 18


@dataclass(frozen=True)
class Diagnostics:
    """The result of `Model.diagnostics`.

    Attributes
    ----------
    t2, q : ndarray of shape (...,)
        Each row's Hotelling T² and Q residual.
    t2_limit_95, t2_limit_99, q_limit_95, q_limit_99 : float
        The limits that 95% and 99% of new rows stay under. Without validation they are too low
        if the model has too many factors. Q's are NaN where the factors leave nothing of X but
        rounding noise.
    """

    t2: Array
    q: Array
    t2_limit_95: float
    t2_limit_99: float
    q_limit_95: float
    q_limit_99: float

    @property
    def outliers(self) -> Array:
        """Whether each row exceeds either 99% limit."""
        return (self.t2 > self.t2_limit_99) | (self.q > self.q_limit_99)


@dataclass(frozen=True)
class Contributions:
    """The result of `Model.compute_contributions`.

    T² and Q are quadratic forms z'Az of a centred and scaled row z, and predictor j's term is
    z_j (Az)_j. Unlike squared residuals, these terms do not spread a fault to other predictors.

    Attributes
    ----------
    t2 : ndarray of shape (..., m)
        The terms of T², some of which are negative. A row sums to its T².
    q : ndarray of shape (..., m)
        Each row's Q, divided in proportion to its positive terms.
    """

    t2: Array
    q: Array


def upload_residual_model(solution: Solution, device: Device, unit: float = 1) -> list[Array]:
    """The argument of `DataMatrix.map_residuals`."""
    arrays = (solution.x_mean, unit / solution.x_scale, solution.R, solution.P)
    return list(map(device.upload, arrays))


def compute_distances(matrix: DataMatrix, solution: Solution, allow_missing: bool) -> list[Array]:
    """Each row's T² and Q."""
    device, s, (n, m) = matrix.device, solution, matrix.shape
    t2, q = device.xp.empty(n), device.xp.empty(n)
    precision = device.upload(1 / s.score_variance)

    def fill(pieces: Iterable[tuple[slice, Array, Array]]) -> None:
        for rows, T, squares in pieces:
            t2[rows], q[rows] = (T * T) @ precision, squares

    if allow_missing:
        fill([(slice(n), *score_incomplete(matrix, s.x_mean, 1 / s.x_scale, s.W, s.P))])
    else:
        matrix.map_residuals(upload_residual_model(s, device), fill)
        if not device.xp.isfinite(q).all():
            matrix.check_finite()
    if s.k == m:  # nothing but rounding is left of any row
        q[...] = np.nan
    return [t2, q]


def compute_contributions(
    matrix: DataMatrix, solution: Solution, allow_missing: bool
) -> list[Array]:
    """Each cell's term in its row's T² and Q. That of a missing cell is 0."""
    device, xp, (n, m) = matrix.device, matrix.device.xp, matrix.shape
    t2, q = xp.empty((n, m)), xp.empty((n, m))
    mean, gain, R, P = upload_residual_model(solution, device)
    W, precision = device.upload(solution.W), device.upload(1 / solution.score_variance)
    if allow_missing:
        T, _ = score_incomplete(matrix, mean, gain, W, P)
    else:
        T = matrix.project(mean, R * gain)

    def fill(rows: slice) -> None:
        Z = (matrix.take_rows(np.arange(rows.start, rows.stop)) - mean) * gain
        E = Z - T[rows] @ P
        if has_missing := allow_missing and bool((is_missing := xp.isnan(Z)).any()):
            Z, E = xp.where(is_missing, 0.0, Z), xp.where(is_missing, 0.0, E)
        G = xp.stack([T[rows] * precision, E @ P.T])
        gradients = G @ R
        if has_missing:
            incomplete = _backpropagate_scores(G, 1.0 - is_missing, W, P, xp)
            gradients = xp.where(is_missing.any(axis=1, keepdims=True), incomplete, gradients)
        terms = xp.maximum(Z * (E - gradients[1]), 0.0)
        terms /= xp.maximum(terms.sum(axis=1, keepdims=True), TINY)
        t2[rows], q[rows] = Z * gradients[0], terms * device.kernels.sum_squares(E)[:, None]

    tiles = list(iterate_slices(0, n, device.tile_elements // m))
    device.map_parts(fill, tiles, matrix.report_progress)
    if solution.k == m:  # as in `compute_distances`
        q[...] = np.nan
    return [t2, q]


def _backpropagate_scores(G: Array, M: Array, W: Array, P: Array, xp: Any) -> Array:
    """The gradient of g't in z, where NIPALS gives the scores t from the cells at which M is 1.

    G is (..., n, k), M is (n, m), and the result is (..., n, m).
    """
    gradient: Array = xp.zeros((*G.shape[:-2], *M.shape))
    norms = M @ (W * W).T
    norms = xp.where(norms > TINY, norms, np.inf)
    for a in reversed(range(len(W))):
        gradient += ((G[..., a] - gradient @ P[a]) / norms[:, a])[..., None] * (M * W[a])
    return gradient


def compute_limits(
    solution: Solution, q_variation: float, held_out: Array | None
) -> tuple[float, float, float, float]:
    """T²'s limits and then Q's, at 95% and 99%, for rows that the model has not seen.

    `held_out` is (2, 2), from `HeldOutSample`. It widens the limits for normal rows.
    """
    from scipy.special import chdtri, fdtri

    def fit_chi_squared(mean: float, variation: float) -> Array:
        # Normal rows give at least one degree of freedom. An outlier would push it to 0, and the
        # limits with it.
        degrees = max(2 / max(variation, 1e-12), 1)
        quantiles: Array = mean * chdtri(degrees, 1 - levels) / degrees
        return quantiles

    n, k, levels = solution.n, solution.k, np.array(LEVELS)
    t2 = k * (n - 1 / n) / (n - k) * fdtri(k, min(n - k, 1e12), levels) if k else np.zeros(2)
    residual = solution.x_squares - solution.x_shares.sum()
    residual *= residual > MIN_Q_FRACTION * solution.x_squares
    # The training residual is that of a regression on the scores, so a new row's is larger.
    q = fit_chi_squared(residual / solution.weight * (n + k + 1) / max(n - k - 1, 1), q_variation)
    if held_out is not None:
        q, t2 = np.maximum([q, t2], [fit_chi_squared(*moments) for moments in held_out])
    if k >= len(solution.x_mean) or not q[0]:
        q = np.full(2, np.nan)
    return float(t2[0]), float(t2[1]), float(q[0]), float(q[1])


class DeferredArray:
    """An array that is computed when NumPy first converts it, or when it is pickled."""

    def __init__(self, compute: Callable[[], Array]) -> None:
        self._value: Array | Callable[[], Array] = compute

    def __array__(self, dtype: object = None, copy: object = None) -> Array:
        if callable(value := self._value):
            self._value = value = value()
        return value

    def __reduce__(self) -> tuple[object, ...]:
        return np.asarray, (np.asarray(self),)


def compute_q_variation(shard: Shard, solution: Solution) -> Array | DeferredArray:
    """Collective. (k + 1,): the variance of Q over its squared mean, for 0 to k factors.

    It comes from a sample of the training rows, which keeps its cost a small part of a large fit's.
    A small sample is kept until the limits are needed, which in a loop of fits they seldom are.
    """
    k, m = solution.k, shard.shape[1]
    size = max(solution.count // 64, (1 << 21) // (m * (k + 1)), _MIN_SAMPLE_ROWS)
    rows, weights = shard.sample_rows(min(size, _MAX_SAMPLE_ROWS), shard.host_weights)
    device = shard.device
    is_small = len(rows) * m <= max(_MAX_DEFERRED_ELEMENTS, 4 * solution.W.size)
    if shard.comm.size == 1 and not device.gpu_id and is_small:
        X = shard.X.take_rows(rows)
        return DeferredArray(lambda: _divide_sums(_sum_q(X.__getitem__, weights, solution, device)))
    sums = _sum_q(lambda part: shard.X.take_rows(rows[part]), weights, solution, device)
    return _divide_sums(shard.sum_over_ranks(sums))


def _divide_sums(sums: Array) -> Array:
    return compute_variation(sums[1] / sums[0], sums[2] / sums[0])


def _sum_q(
    take_rows: Callable[[slice], Array], weights: Array, solution: Solution, device: Device
) -> Array:
    """(3, k + 1): the weighted sums of 1, Q and Q², in units in which they cannot overflow."""
    unit = (solution.weight / solution.x_squares) ** 0.5 if solution.x_squares else 1.0
    mean, gain, R, P = upload_residual_model(solution, device, unit)
    models, weights = DistanceModels(gain[None, None], R[None], P[None]), weights / solution.weight

    def get_rows(_: object, part: slice) -> Array:
        Z: Array = take_rows(part) - mean
        return Z[None]

    def sum_part(_: object, part: slice, _T: Array, Q: Array) -> Array:
        sums, own_weights = np.empty((3, solution.k + 1)), device.upload(weights[part])
        sums[0] = weights[part].sum()
        sums[1:] = device.download_all(own_weights @ Q[0], own_weights @ (Q[0] * Q[0]))
        return sums

    parts = map_distances(sum_part, get_rows, weights[None], models, device)
    return sum_in_place([np.zeros((3, solution.k + 1)), *parts])
