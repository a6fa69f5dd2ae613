"""Fit and validate models of an X with missing cells, one at a time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from gpu_ppls.matrix.batch import Batch
from gpu_ppls.matrix.data_matrix import DataMatrix, Rows
from gpu_ppls.matrix.incomplete import predict_each_k, score_incomplete
from gpu_ppls.matrix.shard import Shard
from gpu_ppls.operators import Basis, Workload
from gpu_ppls.pls.nipals import fit_nipals
from gpu_ppls.pls.solution import Solution
from gpu_ppls.resampling.fitted import (
    Collector,
    FittedBatch,
    Resampler,
    ScoreBlock,
    describe_solution,
)
from gpu_ppls.rows import Array, iterate_slices
from gpu_ppls.training.planner import ExecutionPlan
from gpu_ppls.training.trainer import LearnFunction, TrainingResult

_BLOCK_TILES = 8


def _take_rows(matrix: DataMatrix, rows: Array) -> DataMatrix:
    return matrix.replace_source(matrix.take_rows(rows)).renumber_rows(rows)


def _get_model(solution: Solution) -> tuple[Array, Array, Array, Array]:
    """The arguments of `score_incomplete`."""
    return solution.x_mean, 1 / solution.x_scale, solution.W, solution.P


class ImputedMatrix(DataMatrix):
    """Its `take_rows` fills each missing cell from a model, for statistics of sampled rows."""

    _matrix: DataMatrix
    _solution: Solution

    @classmethod
    def create(cls, matrix: DataMatrix, solution: Solution) -> Self:
        imputed = cls.wrap(matrix)
        imputed._matrix, imputed._solution = matrix, solution
        return imputed

    def take_rows(self, rows: Array) -> Array:
        s, device, X = self._solution, self.device, self._matrix.take_rows(rows)
        T, _ = score_incomplete(self.replace_source(X).renumber_rows(rows), *_get_model(s))
        fitted = T @ device.upload(s.P * s.x_scale) + device.upload(s.x_mean)
        filled: Array = device.xp.where(device.xp.isnan(X), fitted, X)
        return filled


@dataclass(kw_only=True)
class _IncompleteBatch(FittedBatch):
    """One model. A complete row's scores change with k, so errors come from predictions."""

    solution: Solution

    def take_centred_rows(self, rows: Array, models: slice | Array) -> Array:
        shard = replace(self.shard, X=ImputedMatrix.create(self.shard.X, self.solution))
        return FittedBatch.take_centred_rows(replace(self, shard=shard), rows, models)

    def _iterate_held_out(self) -> Iterator[tuple[Array, DataMatrix]]:
        """Rows on the device, and their values."""
        shard, index = self.shard, np.arange(self.shard.shape[0])[self.batch.held_out[0]]
        width = max(shard.shape[1], self.arrays.Q.size)
        for part in iterate_slices(
            0, len(index), _BLOCK_TILES * shard.device.tile_elements // width
        ):
            yield shard.device.upload(index[part]), _take_rows(shard.X, index[part])

    def _iterate_scores(self) -> Iterator[tuple[Array, Array]]:
        for rows, X in self._iterate_held_out():
            yield rows, score_incomplete(X, *_get_model(self.solution))[0]

    def map_scores[T](self, function: Callable[[Iterator[ScoreBlock]], T]) -> list[T]:
        pieces, Q = self._iterate_scores(), self.arrays.Q
        return [function(ScoreBlock(slice(0, 1), rows, S[None], Q) for rows, S in pieces)]

    def map_predictions[T](self, function: Callable[[Iterator[ScoreBlock]], T]) -> list[T]:
        xp, s = self.shard.device.xp, self.solution

        def iterate_blocks() -> Iterator[ScoreBlock]:
            for rows, X in self._iterate_held_out():
                Y = predict_each_k(X, *_get_model(s), s.Q)
                # Each row gets its own Q: the steps in its prediction.
                yield ScoreBlock(slice(0, 1), rows, xp.ones((len(Y), 1, s.k)), Y[:, 1:] - Y[:, :-1])

        return [function(iterate_blocks())]

    def map_family[T](
        self, wants_scores: bool, function: Callable[[Iterator[tuple[Rows, Array]]], T]
    ) -> list[T]:
        pieces, Q = self._iterate_scores(), self.arrays.Q[0]
        return [function((rows, (S if wants_scores else S @ Q)[:, None]) for rows, S in pieces)]


def describe_incomplete(solution: Solution, shard: Shard, batch: Batch) -> FittedBatch:
    """One model as a batch, for rows that may have missing cells."""
    # These rotations score one factor after another, so that their first rows suit a smaller k.
    triangle = np.tril(solution.W @ solution.P.T, -1) + np.eye(solution.k)
    nested = replace(solution, R=np.linalg.solve(triangle, solution.W))
    return _IncompleteBatch(**vars(describe_solution(nested, shard, batch)), solution=solution)


class NipalsTrainer:
    """In the place of a `Trainer`. Its models cannot share X'X or a pass."""

    def __init__(
        self, shard: Shard, resampler: Resampler | None, scale: str, learn: LearnFunction | None
    ) -> None:
        self._shard, self._resampler, self._scale, self._learn = shard, resampler, scale, learn

    def fit_models(
        self, plan: ExecutionPlan, workload: Workload, dpls: bool, collector: Collector[Any] | None
    ) -> TrainingResult:
        shard, resampler, basis = self._shard, self._resampler, Basis(self._shard, self._scale)
        whole = fit_nipals(shard, workload.k, self._scale, dpls)
        for model in range(workload.fold_count):
            assert resampler and collector
            with shard.monitor.enclose("resampling" if workload.has_draws else "validation"):
                shard.monitor.advance(model / workload.fold_count)
                batch = resampler.create_batch(np.array([model]), shard)
                training = batch.select_model(shard, 0)
                X = self._learn(training.host_weights) if self._learn else shard.X
                solution = fit_nipals(replace(training, X=X), workload.k, self._scale, dpls)
                fitted = describe_incomplete(solution, replace(shard, X=X), batch)
                if not collector.reads_rows:  # it reads the model's own factors
                    fitted = describe_solution(solution, shard, batch)
                is_measured = collector.reads_rows or shard.comm.rank == 0
                collector.collect([collector.measure(fitted)] if is_measured else [], basis, whole)
        return TrainingResult(whole, "nipals", is_gram_inexact=False)
