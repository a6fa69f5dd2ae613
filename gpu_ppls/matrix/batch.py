"""Models that share the factor loop, and the rows that each of them trains on."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from gpu_ppls.matrix.data_matrix import Rows
from gpu_ppls.matrix.shard import Shard
from gpu_ppls.rows import Array

NO_ROWS = slice(0, 0)

# From a range of local rows: how often each model trains on them, (rows, B), on the device.
type CountFunction = Callable[[slice], Array]


@dataclass(frozen=True)
class Batch:
    """Each model trains on all rows but its own held-out ones, which no other model holds out."""

    models: tuple[int, ...]  # their numbers, which identify the batch
    held_out: Sequence[Rows] | Array = ()  # local rows, for each model
    remainder: Rows | None = None  # the local rows that all train on; None if no rank holds any out

    def get_counts(self, index: int, row_count: int) -> Array | None:
        """(n,), on the host: how often one model trains on each local row. None means once."""
        if self.remainder is None:
            return None
        counts = np.ones(row_count)
        counts[self.held_out[index]] = 0
        return counts

    def upload_counts(self, shard: Shard) -> CountFunction | None:
        """All models' counts. None means once."""
        if self.remainder is None:
            return None
        B = len(self.models)
        excluding_model = np.full(shard.shape[0], B, np.min_scalar_type(B))
        for model, rows in enumerate(self.held_out):
            excluding_model[rows] = model
        column, models = shard.device.upload(excluding_model[:, None]), shard.device.xp.arange(B)
        return lambda rows: column[rows] != models

    def get_responses(self, shard: Shard) -> Array:
        """(n, B, l), or (n, 1, l) if the models share them."""
        return shard.Y[:, None]

    def select_model(self, shard: Shard, index: int) -> Shard:
        """The shard with one model's weights and responses."""
        weights = self.get_counts(index, shard.shape[0])
        if weights is None:
            return shard
        if shard.host_weights is not None:
            weights = weights * shard.host_weights
        responses = self.get_responses(shard)
        Y = shard.device.xp.ascontiguousarray(responses[:, index % responses.shape[1]])
        return replace(shard, Y=Y, host_weights=weights)


@dataclass(frozen=True, kw_only=True)
class PrefixBatch(Batch):
    """Each model trains on the first rows, as in forward validation."""

    ends: Array  # (B,), ascending: each model's number of local training rows

    def get_counts(self, index: int, row_count: int) -> Array:
        counts: Array = (np.arange(row_count) < self.ends[index]).astype(np.float64)
        return counts

    def upload_counts(self, shard: Shard) -> CountFunction:
        xp, ends = shard.device.xp, shard.device.upload(self.ends)
        return lambda rows: xp.arange(rows.start, rows.stop)[:, None] < ends


@dataclass(frozen=True, kw_only=True)
class WeightedBatch(Batch):
    """Each model has its own count of each row, or its own responses."""

    counts: Array  # (n, B) float64 on the host, or (n, 1) if the models share them
    responses: Array | None = None  # (n, B, l), on the device
    family: "WeightedBatch | None" = None  # one model with the counts that these models share
    # By basis and kind. A basis does not keep these, since threads share it.
    moments: dict[Any, Any] = field(default_factory=dict)

    def get_counts(self, index: int, row_count: int) -> Array:
        return np.ascontiguousarray(self.counts[:, index % self.counts.shape[1]])

    def upload_counts(self, shard: Shard) -> CountFunction:
        return shard.device.upload(self.counts).__getitem__

    def get_responses(self, shard: Shard) -> Array:
        return super().get_responses(shard) if self.responses is None else self.responses
