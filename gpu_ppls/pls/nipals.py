"""PLS on the observed cells of X, by NIPALS.

Ranks exchange only sums of length m and l. Each decision is rank 0's, so that unlike ranks cannot
disagree.
"""

from collections import deque
from dataclasses import replace

import numpy as np

from gpu_ppls.backends.kernels import EPS, TINY, NumpyKernels
from gpu_ppls.distributed import Communicator
from gpu_ppls.matrix.incomplete import compute_rotations
from gpu_ppls.matrix.inputs import check_finite
from gpu_ppls.matrix.problem import SCALE_POWERS
from gpu_ppls.matrix.shard import Shard
from gpu_ppls.matrix.transformed import allow_missing_cells
from gpu_ppls.pls.observed_passes import (
    ColumnStatistics,
    Residuals,
    Sweep,
    compute_column_statistics,
)
from gpu_ppls.pls.solution import Solution, _fix_signs
from gpu_ppls.pls.weights import compute_weights
from gpu_ppls.rows import Array

_PASS_COST = 4  # in sweeps of complete data
_MAX_ITERATIONS, _MAX_HISTORY, _TOLERANCE = 100, 10, 1e-10  # for the direction in several responses
_MIN_SHRINK_RATIO = 1e-4  # of f'f in one step, below which its recurrence loses too many digits


def fit_nipals(shard: Shard, k: int, scale: str, dpls: bool) -> Solution:
    """Collective: fit up to k factors to an X in which a NaN is a missing cell.

    Parameters
    ----------
    shard : Shard
        A row of weight 0 is left out, so a fold is a fit with other weights.
    k : int
        There are fewer factors if X or Y is exhausted first.
    scale : {"none", "x", "xy", "pareto"}
        Means and standard deviations are those of each column's observed cells.
    dpls : bool
        Whether to take DPLS's estimate of the weights for several responses, and not iterate.

    Returns
    -------
    Solution
        The same on every rank. Its R scores complete rows. Shorten it with `truncate_nipals`.
    """
    shard, (n, m, _) = replace(shard, X=allow_missing_cells(shard.X)), shard.shape
    check_finite(shard.device.download(shard.Y), shard.format_y_location)
    with shard.device.activate(_PASS_COST * (k + 3) * n * m), np.errstate(all="ignore"):
        with shard.monitor.phase("moments"):
            x = compute_column_statistics(shard.X, shard, "X")
            y = compute_column_statistics(shard.X.replace_source(shard.Y), shard, "y")
        with shard.monitor.phase("factors"):
            return shard.comm.broadcast_object(_extract_factors(shard, x, y, k, scale, dpls))


def truncate_nipals(solution: Solution, k: int) -> Solution:
    """The model of the first k factors, whose R is not the first k rows of the solution's."""
    truncated = solution.truncate(k)
    return replace(truncated, R=compute_rotations(truncated.W, truncated.P))


def _extract_factors(
    shard: Shard, x: ColumnStatistics, y: ColumnStatistics, k: int, scale: str, dpls: bool
) -> Solution:
    (_, m, l), comm, weight, count = shard.shape, shard.comm, y.weight[0], int(y.row_count[0])
    x_power, y_power = SCALE_POWERS[scale]
    x_scale, y_scale = x.compute_deviation() ** x_power, y.compute_deviation() ** y_power
    x_gain, y_gain = (x.squares > 0) / x_scale, (y.squares > 0) / y_scale
    # Extrapolated to all rows, as each factor's share t't p'p is.
    column_squares = x.squares * x_gain**2 * _divide(np.full(m, weight), x.weight)
    x_norm, y_norm = np.sqrt(column_squares), np.sqrt(y.squares) * y_gain
    # One more gain for all responses keeps F near 1, so that its products cannot overflow.
    y_unit = y_norm.max() or 1.0
    y_gain, y_norm = y_gain / y_unit, y_norm / y_unit
    x_error = EPS * (8 * max(16, count**0.5) * x_norm + abs(x.mean) * x_gain * weight**0.5 / 2)

    k = max(min(k, count - 1, int(np.count_nonzero(x_gain))), 0) if y_gain.any() else 0
    residuals = Residuals(shard, np.append(x.mean, y.mean), np.append(x_gain, y_gain), k)
    (W, P, R), Q, tt = np.zeros((3, k, m)), np.zeros((k, l)), np.zeros(k)
    should_iterate = l > 1 and not dpls and bool((x.row_count < count).any())
    found = 0
    covariances: list[Array] = []
    for a in range(k):
        FE, FFM, FF = covariances or residuals.compute_covariances()
        W[a] = comm.broadcast_object(_compute_start(_divide(FE, FFM) * FF, dpls))
        sweep = residuals.sweep(W[a], np.ones(l))
        if should_iterate:
            W[a], sweep = _iterate_weights(residuals, sweep, comm)
        P[a], Q[a], tt[a] = _divide(sweep.tE, sweep.ttM), sweep.tF / max(sweep.tt, TINY), sweep.tt
        R[a] = W[a] - (P[:a] @ W[a]) @ R[:a]  # so that t = X r in a complete row

        is_resolved = tt[a] > (abs(R[a]) @ x_error) ** 2 + TINY
        is_useful = (sweep.tF * Q[a] > (16 * EPS * y_norm) ** 2).any()
        # A small step is not the end while some column, in its own units, has more to give.
        has_signal = (abs(FE) > 4 * EPS * np.outer(y_norm, x_norm)).any()
        if not comm.broadcast_object(bool(is_resolved and (is_useful or has_signal))):
            break
        residuals.deflate(P[a], Q[a])
        found = a + 1
        if l == 1:
            covariances = comm.broadcast_object(_update_covariances(sweep, P[a], Q[a, 0], x_gain))
        shard.X.report_progress(found / k)

    W, P, Q = W[:found].copy(), P[:found].copy(), Q[:found] * y_unit * y_scale
    _fix_signs(W, P, Q)
    return Solution(
        x_mean=x.mean,
        x_scale=x_scale,
        y_mean=y.mean,
        y_scale=y_scale,
        W=W,
        P=P,
        R=compute_rotations(W, P),
        Q=Q,
        tt=tt[:found],
        x_squares=float(column_squares.sum()),
        y_squares=y.squares,
        weight=float(weight),
        count=count,
        column_squares=column_squares,
    )


def _divide(numerators: Array, denominators: Array) -> Array:
    """0 where a column has no observed cell that contributes."""
    quotients: Array = numerators / np.where(denominators > 0, denominators, np.inf)
    return quotients


def _normalize(v: Array) -> Array:
    """A unit vector, or zeros."""
    v = v / max(abs(v).max(), TINY)
    unit: Array = v / max(np.linalg.norm(v), TINY)
    return unit


def _compute_start(S: Array, dpls: bool) -> Array:
    """The weights of complete data with covariances S. For one response they are NIPALS's."""
    w = np.empty((1, 1, S.shape[1]))
    compute_weights(S[None] / max(abs(S).max(), TINY), dpls, NumpyKernels(), out=w)
    return w.reshape(-1)


def _update_covariances(sweep: Sweep, p: Array, q: float, x_gain: Array) -> list[Array]:
    """`compute_covariances` after a factor of one response, without a pass. Empty if inaccurate."""
    ffM = sweep.ffM - 2 * q * sweep.tfM + q * q * sweep.ttM
    if ((ffM < _MIN_SHRINK_RATIO * sweep.ffM) & (x_gain > 0)).any():
        return []
    # F's own sum of squares is only a common factor of the weights.
    return [(sweep.fE - p * sweep.tfM)[None], ffM[None], np.ones((1, 1))]


def _iterate_weights(residuals: Residuals, sweep: Sweep, comm: Communicator) -> tuple[Array, Sweep]:
    """Find the fixed point of NIPALS's inner loop, q to u to w to t to q: its w and its sweep.

    Each round costs two passes, so Anderson's method extrapolates q while that helps.
    """
    q, no_weights = _normalize(sweep.tF), np.zeros(len(sweep.tE))
    images: deque[Array] = deque(maxlen=min(len(q), _MAX_HISTORY))
    changes = images.copy()
    for _ in range(_MAX_ITERATIONS):
        sums = residuals.sweep(no_weights, q := comm.broadcast_object(q))
        w = comm.broadcast_object(_normalize(_divide(sums.fE, sums.ffM)))
        sweep = residuals.sweep(w, q)
        image = _normalize(sweep.tF)
        size = np.linalg.norm(image - q)
        if comm.broadcast_object(not size > _TOLERANCE):
            break
        if changes and size >= np.linalg.norm(changes[-1]):
            images.clear()
            changes.clear()
        images.append(image)
        changes.append(image - q)
        mixture = np.linalg.lstsq(np.diff(changes, axis=0).T, changes[-1], rcond=1e-12)[0]
        proposal = image - mixture @ np.diff(images, axis=0)
        # A step against the loop's own would approach a fixed point that the loop moves away from.
        q = _normalize(proposal) if (proposal - q) @ changes[-1] > 0 else image
    return w, sweep
