"""Held-out predictions of every row, kept as scores so that any k can be had afterwards."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gpu_ppls.resampling.fitted import FittedBatch, ScoreBlock
from gpu_ppls.rows import Array


class HeldOutScores(NamedTuple):
    """h rows under each of B models, on the host."""

    rows: Array  # (B * h,), local
    T: Array  # (B, h, k)
    Q: Array  # (B, k, l)
    y_mean: Array  # (B, l)


def download_scores(fitted: FittedBatch) -> list[HeldOutScores]:
    """One pass over a batch's held-out rows."""
    device = fitted.shard.device
    y_mean = np.array(device.download(fitted.y_mean))

    def download_blocks(blocks: Iterator[ScoreBlock]) -> list[HeldOutScores]:
        parts = []
        for models, rows, T, Q in blocks:
            is_range, kept = isinstance(rows, slice), fitted.totals.is_counted[models]
            index = np.r_[rows] if is_range else device.download(rows)  # type: ignore[arg-type]
            part = (index.reshape(T.shape[:2]), *map(device.download, (T, Q)), y_mean[models])
            index, *others = part if kept.all() else (array[kept] for array in part)
            parts.append(HeldOutScores(index.reshape(-1), *others))
        return parts

    return [part for parts in fitted.map_predictions(download_blocks) for part in parts]


@dataclass(frozen=True)
class HeldOutPredictions:
    """Of this rank's rows."""

    shape: tuple[int, int]  # n and l
    parts: list[HeldOutScores]

    def compute(self, k: int) -> Array:
        """(n, l), with k factors: the mean over the models that held a row out, or else NaN."""
        sums, counts = np.zeros(self.shape), np.zeros(self.shape[0])
        for rows, T, Q, y_mean in self.parts:
            values = T[:, :, :k] @ Q[:, :k] + y_mean[:, None]
            np.add.at(sums, rows, values.reshape(len(rows), self.shape[1]))
            np.add.at(counts, rows, 1)
        sums /= np.where(counts > 0, counts, np.nan)[:, None]
        return sums
