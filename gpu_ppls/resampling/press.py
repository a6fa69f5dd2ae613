"""Prediction errors on rows that a model has not seen, and the rules that choose k from them."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gpu_ppls.backends.kernels import EPS
from gpu_ppls.distributed import Communicator
from gpu_ppls.errors import InputError
from gpu_ppls.matrix.problem import get_effective_rows
from gpu_ppls.matrix.shard import Shard
from gpu_ppls.pls.discriminant import (
    Discriminant,
    compute_balanced_accuracy,
    compute_confusion,
    predict_classes,
)
from gpu_ppls.pls.distances import create_step_pattern
from gpu_ppls.pls.factors import Factors
from gpu_ppls.pls.solution import Solution
from gpu_ppls.resampling.fitted import FittedBatch, ScoreBlock
from gpu_ppls.resampling.folds import Folds
from gpu_ppls.resampling.held_out_sample import HeldOutSample, SampledPredictions
from gpu_ppls.resampling.predictions import HeldOutPredictions, HeldOutScores, download_scores
from gpu_ppls.resampling.splits import Splits
from gpu_ppls.rows import Array

RULES = ("min", "one-sigma")

_MAX_MOMENT_ERROR = 1e-10  # relative to PRESS; the rule `min` ignores differences of 1e-9


@dataclass(frozen=True)
class ErrorCurve:
    """Validation errors for 0, 1, ... factors, in Y's own units."""

    press: Array  # (k + 1, l)
    bias: Array  # (k + 1, l): the sum of the residuals
    weight: float  # of all validated rows
    count: int  # of the distinct validated rows
    effective_rows: float  # the n of their standard error
    squares: Array  # (l,): of the validated responses, about their means
    distances: Array  # from `HeldOutSample`
    sample: SampledPredictions
    predictions: HeldOutPredictions | None
    confusion: Array | None  # (k + 1, l, l), for classes

    def select(self, rule: str, y_scale: Array) -> int:
        """The number of factors, with each response weighed as the model scales it."""
        if self.confusion is not None:
            return self._select_by_classes(rule, self.confusion)
        press = (self.press / y_scale**2).sum(axis=1)
        if rule == "min":
            # Differences within rounding must not decide: they vary with device and ranks.
            return int(np.argmax(press <= press.min() * (1 + 1e-9) + press[0] * 1e-24))
        mean_square = press / self.weight
        variance = mean_square - ((self.bias / y_scale / self.weight) ** 2).sum(axis=1)
        standard_error = np.sqrt(np.maximum(variance, 0) / max(self.effective_rows - 1, 1))
        rmse = np.sqrt(mean_square)
        best = self.select("min", y_scale)
        return int(np.argmax(np.append(rmse[:best] - standard_error[:best] < rmse[best], True)))

    def _select_by_classes(self, rule: str, confusion: Array) -> int:
        """By the balanced error, whose standard error is that of each class's binomial recall."""
        accuracy, totals = compute_balanced_accuracy(confusion), confusion[0].sum(axis=1)
        best, margin = int(accuracy.argmax()), 1e-9
        if rule != "min":
            recalls = confusion[best].diagonal()[totals > 0] / totals[totals > 0]
            counts = totals[totals > 0] / totals.sum() * self.effective_rows
            margin += np.sqrt(abs(recalls * (1 - recalls) / counts).sum()) / len(counts)
        return int(np.argmax(accuracy >= accuracy[best] - margin))


class BatchErrors(NamedTuple):
    """Of one batch's held-out rows on this rank. All are on the host."""

    sums: Array  # (2, factors + 1, l), as `Kernels.add_errors` makes them
    confusion: Array | None  # (factors + 1, l, l)
    scores: list[HeldOutScores]


class ErrorCollector:
    """Adds up the held-out errors. Without folds, one model holds out all rows."""

    reads_rows = True

    def __init__(
        self,
        shard: Shard,
        folds: Folds | Splits | None,
        k: int,
        keeps_scores: bool,
        has_classes: bool,
    ) -> None:
        self._shard, self._folds, self._k, l = shard, folds, k, shard.shape[2]
        if not isinstance(folds, Folds) and shard.host_weights is not None:
            weights = shard.host_weights * (folds.test_counts if folds else 1)
            check_test_weights(
                weights, shard.comm, "the test sets" if folds else "the validation set"
            )
        self._sums, self._sample = np.zeros((2, k + 1, l)), HeldOutSample(shard, folds, k)
        self._confusion = np.zeros((k + 1, l, l)) if has_classes else None
        self._scores: list[HeldOutScores] | None = [] if keeps_scores else None

    def measure(self, fitted: FittedBatch) -> BatchErrors:
        self._sample.measure(fitted)
        confusion = None if self._confusion is None else _count_confusion(fitted)
        scores = [] if self._scores is None else download_scores(fitted)
        return BatchErrors(fitted.sum_errors(), confusion, scores)

    def collect(
        self, results: list[BatchErrors], basis: object = None, whole: object = None
    ) -> None:
        for sums, confusion, scores in results:
            # A model that ended early stays the same.
            counts = np.minimum(np.arange(self._k + 1), sums.shape[1] - 1)
            self._sums += sums[:, counts]
            if self._confusion is not None and confusion is not None:
                self._confusion += confusion[counts]
            if self._scores is not None:
                self._scores += scores

    def finish(self, solution: Solution) -> ErrorCurve:
        """Collective."""
        shard, folds, (n, _, l) = self._shard, self._folds, self._shard.shape
        press, bias = shard.sum_over_ranks(self._sums)
        weight, count, squares = solution.weight, solution.count, solution.y_squares
        distinct_weight = weight
        if not isinstance(folds, Folds):
            counts = folds.test_counts if folds else np.ones(n)
            own = np.sign(counts) * (1 if shard.host_weights is None else shard.host_weights)
            totals = (own @ counts, own.sum(), np.count_nonzero(own))
            weight, distinct_weight, count = np.sum(shard.comm.allgather(totals), axis=0).tolist()
            weights = shard.device.upload(own * counts)
            squares = compute_response_squares(shard, shard.Y[:, None], weights)[0]
        return ErrorCurve(
            press,
            bias,
            weight,
            int(count),
            float(get_effective_rows(distinct_weight, count)),
            squares,
            self._sample.summarize(solution),
            self._sample.predictions,
            None if self._scores is None else HeldOutPredictions((n, l), self._scores),
            None if self._confusion is None else shard.sum_over_ranks(self._confusion),
        )


def _count_confusion(fitted: FittedBatch) -> Array:
    shard, (_, k, l), xp = fitted.shard, fitted.arrays.Q.shape, fitted.shard.device.xp
    discriminant, is_counted = (
        fitted.compute_discriminant(),
        shard.device.upload(fitted.totals.is_counted),
    )

    def count_blocks(blocks: Iterator[ScoreBlock]) -> Array:
        confusion = xp.zeros((k + 1, l, l))
        for models, rows, T, _ in blocks:
            own = Discriminant(*(array[models] for array in discriminant))
            weights = xp.repeat(is_counted[models], T.shape[1]).astype(np.float64)
            weights *= 1 if shard.weights is None else shard.weights[rows]
            predicted = predict_classes(T, own, xp).reshape(len(weights), k + 1)
            confusion += compute_confusion(shard.Y[rows].argmax(axis=1), predicted, weights, l, xp)
        return shard.device.download(confusion)

    return np.asarray(sum(fitted.map_scores(count_blocks)))


def check_test_weights(weights: Array, comm: Communicator, name: str) -> None:
    """Collective: some held-out row must count."""
    if not any(comm.allgather(bool(weights.any()))):
        raise InputError(f"every row of {name} has a weight of 0")


def compute_response_squares(shard: Shard, Y: Array, weights: Array) -> Array:
    """Collective. (B, l), on the host: the squares of (n, B, l) responses about their means."""
    device, columns = shard.device, Y.reshape(len(Y), Y.shape[1] * Y.shape[2])

    def sum_rows(*arrays: Array) -> Array:
        return shard.sum_over_ranks(np.array(device.download_all(*(weights @ A for A in arrays))))

    total = float(sum(shard.comm.allgather(float(weights.sum()))))
    deviations = columns - device.upload(sum_rows(columns)[0] / total)
    sums, raw = sum_rows(deviations, deviations * deviations)
    squares = raw - sums / total * sums
    # The rounding of its mean is all that a constant response has.
    return np.where(squares > 1e-9 * raw, squares, 0).reshape(Y.shape[1:])


def compute_moment_errors(factors: Factors) -> Array | None:
    """A batch's error sums from its held-out rows' moments, which saves a read of X.

    None if those are not known, or if too many digits cancel.
    """
    problem, training = factors.problem, factors.problem.moments
    if (held_out := training.held_out) is None or factors.is_inexact.any():
        return None
    R, Q, (B, k, m) = factors.R * problem.x_gain, factors.Q, factors.R.shape
    weight, squares = held_out.weight[:B, None, None], held_out.squares[:B, None]
    distance = (held_out.shift[:B] - training.shift) + (held_out.offset[:B] - training.offset)
    norm = (squares + problem.device.upload(weight) * distance[:, None] ** 2) ** 0.5
    products = problem.device.xp.empty((B, held_out.products.shape[1], k))

    def multiply(models: slice) -> None:
        problem.device.xp.matmul(held_out.products[models], R[models].mT, out=products[models])

    problem.device.map_ranges(multiply, B, held_out.products[0].size)
    TT, YT, mean_T, bounds, Q, squares, distance, y_norm = problem.device.download_all(
        *(
            R @ products[:, :m],
            products[:, m:],
            R @ distance[:, :m, None],
            abs(R) @ norm[..., :m].mT,
        ),
        *(Q, squares[..., m:], distance[:, None, m:], norm[..., m:]),
    )

    def accumulate(start: Array, steps: Array) -> Array:
        return np.concatenate([start, steps], axis=1).cumsum(axis=1)

    with np.errstate(all="ignore"):
        bias = accumulate(distance, -mean_T * Q)
        spread = accumulate(squares, Q * ((TT * create_step_pattern(k)) @ Q - 2 * YT.mT))
        sums = np.array([spread + weight * bias**2, weight * bias]).sum(axis=1)
        rounding = 16 * EPS * (accumulate(y_norm, bounds * abs(Q)) ** 2).sum(axis=0)
    return sums if (rounding <= _MAX_MOMENT_ERROR * sums[0]).all() else None
