"""A fitted batch as the collectors see it, and the interfaces of resamplers and collectors."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from gpu_ppls.matrix.batch import NO_ROWS, Batch
from gpu_ppls.matrix.data_matrix import Rows
from gpu_ppls.matrix.problem import get_degrees_of_freedom
from gpu_ppls.matrix.shard import Shard
from gpu_ppls.operators import Basis
from gpu_ppls.pls.discriminant import Discriminant, fit_discriminant
from gpu_ppls.pls.distances import DistanceModels
from gpu_ppls.pls.factors import Factors
from gpu_ppls.pls.solution import Solution
from gpu_ppls.rows import Array


class ModelTotals(NamedTuple):
    """Of B models, on the host."""

    is_counted: Array  # (B,): false for an inexact model, and for the one on all rows
    tt: Array  # (B, k), and 0 for an absent factor
    weight: Array  # (B,), of the training rows
    row_count: Array  # (B,)

    def get_score_precision(self) -> Array:
        """(B, k): 1 over each score's variance, and 0 for an absent factor."""
        degrees = get_degrees_of_freedom(self.weight, self.row_count)[:, None]
        precision: Array = np.divide(degrees, self.tt, np.zeros(self.tt.shape), where=self.tt > 0)
        return precision


class ModelArrays(NamedTuple):
    """Of B models, on the device. An absent factor is zero."""

    mean: Array  # (B, m + l)
    x_gain: Array  # (B, 1, m)
    q_gain: Array  # (B, 1, m)
    R: Array  # (B, k, m)
    P: Array  # (B, k, m)
    Q: Array  # (B, k, l), in Y's own units


class ScoreBlock(NamedTuple):
    """The scores of h held-out rows under each of some models."""

    models: slice  # of the batch
    rows: Rows  # local, on the device: those of each model in turn
    T: Array  # (models, h, k)
    Q: Array  # (models, k, l): T Q predicts Y less its mean


def describe_factors(factors: Factors, is_counted: Array) -> tuple[ModelTotals, ModelArrays]:
    problem, moments = factors.problem, factors.problem.moments
    return (
        ModelTotals(is_counted, factors.tt, moments.weight, moments.count),
        ModelArrays(problem.mean, problem.x_gain, problem.q_gain, factors.R, factors.P, factors.Q),
    )


@dataclass
class FittedBatch:
    """Models in the coordinates of `shard.X`."""

    shard: Shard
    batch: Batch
    totals: ModelTotals
    arrays: ModelArrays
    W: Array | None = None  # (B, k, m), on the rank that ran the loop; undefined if absent
    error_sums: Array | None = None  # this rank's part of `sum_errors`, if that is already known

    @property
    def y_mean(self) -> Array:
        return self.arrays.mean[:, self.shard.shape[1] :]

    @property
    def distance_models(self) -> DistanceModels:
        return DistanceModels(self.arrays.q_gain, self.arrays.R, self.arrays.P)

    def compute_coefficients(self) -> Array:
        """(B, l, m), for the unscaled columns of `shard.X`."""
        coefficients: Array = self.arrays.Q.mT @ self.arrays.R
        coefficients *= self.arrays.x_gain
        return coefficients

    def take_centred_rows(self, rows: Array, models: slice | Array) -> Array:
        """(models, h, m), from (models, h) local rows."""
        m = self.shard.shape[1]
        Z = self.shard.X.take_rows(rows.reshape(-1)).reshape(*rows.shape, m)
        centred: Array = Z - self.arrays.mean[models, None, :m]
        return centred

    def map_scores[T](self, function: Callable[[Iterator[ScoreBlock]], T]) -> list[T]:
        """One pass over the counted models' held-out rows. Each worker calls `function` once."""
        shard, arrays, (_, k, l) = self.shard, self.arrays, self.arrays.Q.shape
        pairs = zip(self.batch.held_out, self.totals.is_counted, strict=True)
        groups = [rows if is_counted else NO_ROWS for rows, is_counted in pairs]

        def apply(pieces: Iterator[tuple[int, Rows, Array]]) -> T:
            return function(
                ScoreBlock(slice(b, b + 1), rows, S[None], arrays.Q[b : b + 1])
                for b, rows, S in pieces
            )

        model = (arrays.mean[:, : shard.shape[1]], arrays.R, arrays.x_gain)
        return shard.X.map_scores(groups, *model, (k + 1) * l, apply)

    def map_predictions[T](self, function: Callable[[Iterator[ScoreBlock]], T]) -> list[T]:
        """As `map_scores`, where only the running sums of T times Q are meaningful."""
        return self.map_scores(function)

    def map_family[T](
        self, wants_scores: bool, function: Callable[[Iterator[tuple[Rows, Array]]], T]
    ) -> list[T]:
        """As `map_scores`, for models that share their training and held-out rows.

        `function` gets rows with their (h, B, k) scores, or with the (h, B, l) centred predictions.
        """
        arrays, (B, _, l), m = self.arrays, self.arrays.Q.shape, self.shard.shape[1]
        vectors = arrays.R if wants_scores else arrays.Q.mT @ arrays.R
        R = self.shard.device.xp.ascontiguousarray(vectors).reshape(1, -1, m)

        def apply(pieces: Iterator[tuple[int, Rows, Array]]) -> T:
            return function((rows, S.reshape(len(S), *vectors.shape[:2])) for _, rows, S in pieces)

        groups, model = [self.batch.held_out[0]], (arrays.mean[:1, :m], R, arrays.x_gain[:1])
        return self.shard.X.map_scores(groups, *model, max(R.shape[1], B * l), apply)

    def compute_discriminant(self) -> Discriminant:
        """For class indicators."""
        (_, tt, weight, count), device = self.totals, self.shard.device
        Q, y_mean = device.download_all(self.arrays.Q, self.y_mean)  # cuSOLVER is slow to load
        return Discriminant(*map(device.upload, fit_discriminant(tt, Q, y_mean, weight, count)))

    def sum_errors(self) -> Array:
        """`Kernels.add_errors` over this rank's held-out rows, on the host."""
        if self.error_sums is not None:
            return self.error_sums
        shard, device, Q = self.shard, self.shard.device, self.arrays.Q

        def sum_blocks(blocks: Iterator[ScoreBlock]) -> Array:
            sums = device.xp.zeros((2, Q.shape[1] + 1, Q.shape[2]))
            for models, rows, T, own_Q in blocks:
                scores = T.reshape(len(T) * T.shape[1], T.shape[2])
                weights = None if shard.weights is None else shard.weights[rows]
                responses = (shard.Y[rows], self.y_mean[models.start], weights)
                device.kernels.add_errors(
                    sums, scores, own_Q[0] if len(T) == 1 else own_Q, *responses
                )
            return device.download(sums)

        return np.asarray(sum(self.map_predictions(sum_blocks)))


def describe_solution(solution: Solution, shard: Shard, batch: Batch) -> FittedBatch:
    """One model as a batch."""
    s, gain = solution, 1 / solution.x_scale[None]
    totals = ModelTotals(np.ones(1, bool), s.tt[None], np.array([s.weight]), np.array([s.count]))
    arrays = (np.append(s.x_mean, s.y_mean), gain, gain, s.R, s.P, s.Q, s.W)
    *others, W = (shard.device.upload(array[None]) for array in arrays)
    return FittedBatch(shard, batch, totals, ModelArrays(*others), W)


class Resampler(Protocol):
    """Gives each model its rows. The number after the last is the model on all rows."""

    def __len__(self) -> int: ...

    def create_batch(self, models: Array, shard: Shard) -> Batch: ...


class Collector[T](Protocol):
    """Reduces batches as they finish, so that memory does not grow with the number of models."""

    # Whether every rank of a batch's shard measures it. Otherwise the one that ran the loop does.
    reads_rows: bool

    def measure(self, fitted: FittedBatch) -> T:
        """Threads may measure different batches at once."""

    def collect(self, results: list[T], basis: Basis, whole: Solution | None) -> None:
        """Collective, with this rank's new results. Draws come after `whole` is known."""
