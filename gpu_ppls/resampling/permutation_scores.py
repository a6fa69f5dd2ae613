"""Each permutation's score, as the sum of its folds' parts."""

from collections.abc import Callable, Iterator

import numpy as np

from gpu_ppls.matrix.data_matrix import Rows
from gpu_ppls.operators import Basis
from gpu_ppls.pls.discriminant import compute_log_posteriors
from gpu_ppls.pls.solution import Solution
from gpu_ppls.resampling.fitted import FittedBatch
from gpu_ppls.resampling.press import compute_response_squares
from gpu_ppls.rows import Array


class ScoreCollector:
    """Q², averaged over the responses. A constant response counts as 0.

    `test_weights` covers all ranks' rows: each one's weight times how often it is held out.
    """

    reads_rows = True
    _wants_scores = False

    def __init__(self, family_size: int, fold_count: int, test_weights: Array) -> None:
        self.scores, self._fold_count = np.zeros(family_size), fold_count
        self._test_weights = test_weights

    def measure(self, fitted: FittedBatch) -> tuple[Array, Array]:
        shard, device, Y = (
            fitted.shard,
            fitted.shard.device,
            fitted.batch.get_responses(fitted.shard),
        )
        compare = self._create_comparison(fitted)

        def sum_pieces(pieces: Iterator[tuple[Rows, Array]]) -> Array:
            sums = device.xp.zeros(Y.shape[1] * Y.shape[2])
            for rows, T in pieces:
                weights = device.xp.ones(len(T)) if shard.weights is None else shard.weights[rows]
                sums += weights @ compare(T, Y[rows]).reshape(len(T), -1)
            return device.download(sums).reshape(Y.shape[1:])

        sums = shard.sum_over_ranks(
            np.asarray(sum(fitted.map_family(self._wants_scores, sum_pieces)))
        )
        parts = self._normalize(fitted, sums, device.upload(self._test_weights[shard.rows]))
        is_kept = fitted.totals.is_counted & (shard.comm.rank == 0)
        return np.array(fitted.batch.models)[is_kept] % len(self.scores), parts[is_kept]

    def collect(
        self, results: list[tuple[Array, Array]], basis: Basis, whole: Solution | None
    ) -> None:
        for own in basis.shard.comm.allgather(results):
            for numbers, parts in own:
                self.scores[numbers] += parts

    def _create_comparison(self, fitted: FittedBatch) -> Callable[[Array, Array], Array]:
        """From `map_family`'s values and the (h, B, l) responses: each held-out row's terms."""
        return lambda predictions, Y: (Y - fitted.y_mean - predictions) ** 2

    def _normalize(self, fitted: FittedBatch, sums: Array, test_weights: Array) -> Array:
        """(B,): this fold's part of each score, from the (B, l) sums of its terms."""
        Y = fitted.batch.get_responses(fitted.shard)
        squares = compute_response_squares(fitted.shard, Y, test_weights)
        parts = (squares > 0) * (1 / self._fold_count - sums / np.where(squares > 0, squares, 1))
        return np.asarray(parts.mean(axis=1))


class AccuracyCollector(ScoreCollector):
    """For class indicators: the mean recall of the classes that occur in held-out rows."""

    _wants_scores = True

    def _create_comparison(self, fitted: FittedBatch) -> Callable[[Array, Array], Array]:
        xp, discriminant = fitted.shard.device.xp, fitted.compute_discriminant()

        def mark_correct(T: Array, Y: Array) -> Array:
            classes = compute_log_posteriors(T.swapaxes(0, 1), discriminant, xp).argmax(axis=2)
            is_correct: Array = Y * (classes.T[:, :, None] == xp.arange(Y.shape[2]))
            return is_correct

        return mark_correct

    def _normalize(self, fitted: FittedBatch, sums: Array, test_weights: Array) -> Array:
        shard, Y = fitted.shard, fitted.batch.get_responses(fitted.shard)
        own = shard.device.download(test_weights @ Y.reshape(len(Y), sums.size))
        totals = shard.sum_over_ranks(own).reshape(sums.shape)
        recalls = sums / np.where(totals > 0, totals, 1)
        return np.asarray(recalls.sum(axis=1) / np.count_nonzero(totals, axis=1))
