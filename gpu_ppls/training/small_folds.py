"""Each rank fits the small folds that it holds whole, so the ranks divide the work."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from gpu_ppls.matrix.batch import NO_ROWS, Batch
from gpu_ppls.matrix.shard import Shard
from gpu_ppls.operators import Basis, DowndatedOperator
from gpu_ppls.pls.loop import LoopSettings, extract_factors
from gpu_ppls.progress import ignore_progress
from gpu_ppls.resampling.fitted import FittedBatch, ScoreBlock, describe_factors
from gpu_ppls.resampling.folds import Folds
from gpu_ppls.rows import Array, iterate_slices

_BATCH_TILES = 6


@dataclass(kw_only=True)
class _DowndatedBatch(FittedBatch):
    """The operator already holds the held-out rows, in its own coordinates."""

    operator: DowndatedOperator

    def take_centred_rows(self, rows: Array, models: slice | Array) -> Array:
        m, operator = self.shard.shape[1], self.operator
        Z = operator.take_rows(rows.reshape(-1))[:, :m].reshape(*rows.shape, m)
        centred: Array = Z + operator.moved[models, :, :m]
        return centred

    def _compute_scores(self) -> Array:
        Z = self.operator.held_out[:, :, : self.shard.shape[1]]
        T: Array = (Z * self.arrays.x_gain) @ self.arrays.R.mT
        return T

    def map_scores[T](self, function: Callable[[Iterator[ScoreBlock]], T]) -> list[T]:
        """Unlike the base class, it includes the models that are not counted."""
        rows = self.shard.device.upload(np.reshape(self.batch.held_out, -1))  # type: ignore[arg-type]
        return [
            function(iter([ScoreBlock(slice(None), rows, self._compute_scores(), self.arrays.Q)]))
        ]

    def sum_errors(self) -> Array:
        device, T, operator = self.shard.device, self._compute_scores(), self.operator
        (B, h, k), (_, m, l) = T.shape, self.shard.shape
        weights = device.upload((operator.weights * self.totals.is_counted[:, None]).reshape(-1))
        sums, Y = device.xp.zeros((2, k + 1, l)), operator.held_out[:, :, m:].reshape(B * h, l)
        Q = self.arrays.Q[0] if B == 1 else device.xp.repeat(self.arrays.Q, h, axis=0)
        arrays = (T.reshape(B * h, k), Q, device.xp.ascontiguousarray(Y), device.xp.zeros(l))
        device.kernels.add_errors(sums, *arrays, weights)
        return device.download(sums)


def split_small_folds(
    shard: Shard, folds: Folds, pending: Array, max_rows: int, k: int
) -> list[Array]:
    """Batches of those pending folds that this rank holds whole, with at most `max_rows` each."""
    (_, m, l), sizes = shard.shape, folds.get_local_sizes(pending)
    own = pending[(sizes == folds.sizes[pending]) & (sizes <= max_rows)]
    # By size, so that the folds of a batch are equally long and need no padding.
    own = own[np.argsort(folds.sizes[own], kind="stable")]
    batches: list[Array] = []
    for size, start, count in zip(
        *np.unique(folds.sizes[own], return_index=True, return_counts=True), strict=True
    ):
        fold_elements = m * (k + 2 * l + size) + size * k * l
        step = max(_BATCH_TILES * shard.device.tile_elements, m * m) // fold_elements
        batches += (own[part] for part in iterate_slices(start, start + count, step))
    return batches


def fit_small_folds(
    operator_type: type[DowndatedOperator],
    basis: Basis,
    folds: Folds,
    models: Array,
    settings: LoopSettings,
) -> FittedBatch:
    """Fit one of `split_small_folds`'s batches, with no exchange."""
    batch = Batch(tuple(models.tolist()), folds.stack_rows(models), NO_ROWS)
    operator = operator_type(basis, batch, basis.shard.device)
    factors = extract_factors(operator, settings, ignore_progress)
    is_exact = operator.check_factors(factors.R, factors.tt, settings.k) & ~factors.is_inexact
    described = describe_factors(factors, is_exact)
    return _DowndatedBatch(basis.shard, batch, *described, factors.W, operator=operator)
