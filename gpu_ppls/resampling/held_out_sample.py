"""A sample of held-out rows: their T² and Q give the limits, and their errors the intervals."""

from typing import NamedTuple

import numpy as np

from gpu_ppls.matrix.shard import Shard
from gpu_ppls.pls.distances import MIN_Q_FRACTION, ModelIndex, compute_variation, map_distances
from gpu_ppls.pls.solution import Solution
from gpu_ppls.resampling.fitted import FittedBatch
from gpu_ppls.resampling.folds import Folds
from gpu_ppls.resampling.splits import Splits
from gpu_ppls.rows import Array

_MIN_ROWS, _MAX_ROWS = 256, 1024
_MAX_RESPONSES = 16
_MAX_MEDIAN_RATIO = 100  # a row beyond it would widen the limits until they flag nothing


class SampledPredictions(NamedTuple):
    """This rank's part of the sample, on the host."""

    rows: Array  # (s,), local
    weights: Array  # (s,)
    values: Array  # (s, k + 1, l'), of the first responses


class HeldOutSample:
    """This rank's part of a sample of the rows. Without folds, one model holds out all of them."""

    def __init__(self, shard: Shard, folds: Folds | Splits | None, k: int) -> None:
        size = min(max((1 << 24) // (shard.shape[1] * (k + 1)), _MIN_ROWS), _MAX_ROWS)
        weights = shard.host_weights
        if isinstance(folds, Splits):
            weights = np.sign(folds.test_counts) * (1 if weights is None else weights)
        rows, weights = shard.sample_rows(size, weights)
        row_folds = folds.find_folds(rows) if folds else np.zeros(len(rows), np.intp)
        order = np.argsort(row_folds, kind="stable")
        self._shard, self._folds = shard, row_folds[order]
        self._distances = np.zeros((len(rows), 2, k + 1))
        values = np.zeros((len(rows), k + 1, min(shard.shape[2], _MAX_RESPONSES)))
        self.predictions = SampledPredictions(rows[order], weights[order], values)

    def measure(self, fitted: FittedBatch) -> None:
        """Record a batch's rows. Threads may do so at once for different batches."""
        device, folds, count = self._shard.device, fitted.batch.models, fitted.arrays.R.shape[1]
        starts, stops = (np.searchsorted(self._folds, folds, side) for side in ("left", "right"))
        sizes = (stops - starts) * fitted.totals.is_counted
        # A fold with fewer sampled rows repeats its last.
        steps = np.arange(sizes.max())
        if not len(steps):
            return
        index = np.minimum(starts[:, None] + steps, stops[:, None] - 1)
        is_own, precision = steps < sizes[:, None], fitted.totals.get_score_precision()
        factor_counts = np.minimum(np.arange(self._distances.shape[2]), count)
        rows, _, values = self.predictions
        y_loadings, y_mean = device.download_all(
            fitted.arrays.Q[:, None, :, :_MAX_RESPONSES], fitted.y_mean[:, None, :_MAX_RESPONSES]
        )

        def get_rows(active: ModelIndex, part: slice) -> Array:
            return fitted.take_centred_rows(rows[index[active, part]], active)

        def record_part(active: ModelIndex, part: slice, *arrays: Array) -> None:
            T, Q = device.download_all(*arrays)
            t2, terms = np.zeros(Q.shape), np.empty((*Q.shape, values.shape[2]))
            t2[:, :, 1:] = (T * T * precision[active, None]).cumsum(axis=2)
            terms[:, :, 0], terms[:, :, 1:] = y_mean[active], T[..., None] * y_loadings[active]
            mask = is_own[active, part]
            own = index[active, part][mask]
            self._distances[own] = np.stack([Q, t2], axis=2)[mask][..., factor_counts]
            values[own] = terms[mask].cumsum(axis=1)[:, factor_counts]

        map_distances(record_part, get_rows, is_own, fitted.distance_models, device)

    def summarize(self, solution: Solution) -> Array:
        """Collective. (2, 2, k + 1): for Q and T², the mean and the variance over its square."""
        units = np.array([[solution.x_squares / solution.weight or 1], [1]])
        by_rank = self._shard.comm.allgather((self.predictions.weights, self._distances / units))
        weights, values = (np.concatenate(parts) for parts in zip(*by_rank, strict=True))
        order = np.argsort(values, axis=0)
        middle = (weights[order].cumsum(axis=0) >= (0.5 - 1e-9) * weights.sum()).argmax(axis=0)
        median = np.take_along_axis(values, np.take_along_axis(order, middle[None], 0), 0)
        is_kept = values <= np.maximum(_MAX_MEDIAN_RATIO * median, MIN_Q_FRACTION)
        weights, values = (
            weights[:, None, None] / weights.sum() * is_kept,
            np.where(is_kept, values, 0),
        )
        mean, mean_square = (
            (weights * values**power).sum(axis=0) / weights.sum(axis=0) for power in (1, 2)
        )
        return np.stack(
            [mean * (mean > MIN_Q_FRACTION) * units, compute_variation(mean, mean_square)], axis=1
        )
