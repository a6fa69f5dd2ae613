"""Apply a model to a `Dataset`: one pass gives scores, T² and Q, and the rest follows from them."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from gpu_ppls.backends.selection import open_device
from gpu_ppls.distributed import Communicator
from gpu_ppls.errors import InputError
from gpu_ppls.io import Dataset
from gpu_ppls.matrix.data_matrix import DataMatrix
from gpu_ppls.matrix.incomplete import score_incomplete
from gpu_ppls.matrix.inputs import check_finite
from gpu_ppls.matrix.transformed import transform_matrix
from gpu_ppls.model import Model
from gpu_ppls.model.diagnostics import Diagnostics, compute_contributions, upload_residual_model
from gpu_ppls.pls.discriminant import compute_log_posteriors, fit_discriminant
from gpu_ppls.progress import Monitor
from gpu_ppls.rows import Array, iterate_slices

BLOCK_ELEMENTS = 1 << 24


class ScoredBlock(NamedTuple):
    """The results of h rows, on the host. Those of a row with a missing predictor are NaN."""

    rows: slice
    X: Array  # (h, m), before preprocessing
    scores: Array  # (h, k)
    predicted: Array  # (h, l): the responses, or the probabilities of the classes
    diagnostics: Diagnostics
    contributions: list[Array]  # to T² and to Q, each (h, m), if they were requested

    @property
    def is_scored(self) -> Array:
        return np.asarray(~np.isnan(self.diagnostics.t2))


class RowScorer:
    """Applies the first k factors of a model. Creating it checks k and the device."""

    def __init__(self, model: Model, k: int | None, device: str, comm: Communicator) -> None:
        self.model, self.k, self._comm = model, k, comm
        self.solution, self._limits = model.truncate(k).solution, model.limits(k)
        self._allows_missing = model.missing == "nipals"
        # One pass does not repay sending X to a GPU, unless that is requested.
        self._device = open_device(
            "cpu" if device == "auto" else device, comm.node_rank, comm.cores
        )

    def iterate_blocks(
        self, data: Dataset, drop_missing: bool, monitor: Monitor, has_contributions: bool = False
    ) -> Iterator[ScoredBlock]:
        """Score this rank's rows in order."""
        row_count, m = data.X.shape
        width = m * (4 if has_contributions else 1) + self.solution.k + self.model.n_responses
        for rows in iterate_slices(0, row_count, BLOCK_ELEMENTS // width):
            X, indexes = data.X[rows], np.arange(rows.start, rows.stop)
            try:
                results = self._score_rows(X, data, indexes, has_contributions)
            except InputError:
                is_missing = np.isnan(X)
                is_kept = ~(is_missing.all(1) if self._allows_missing else is_missing.any(1))
                if is_kept.all() or (self._allows_missing and not drop_missing):
                    raise
                if not drop_missing:
                    cause = "missing: --drop-missing leaves such rows without a prediction"
                    check_finite(X, data.format_location, rows.start, nan=cause)
                kept = self._score_rows(X[is_kept], data, indexes[is_kept], has_contributions)
                results = [np.full((len(X), *part.shape[1:]), np.nan) for part in kept]
                for result, part in zip(results, kept, strict=True):
                    result[is_kept] = part
            T, predicted, t2, q, *contributions = results
            diagnostics = Diagnostics(t2, q, *self._limits)
            yield ScoredBlock(rows, X, T, predicted, diagnostics, contributions)
            self._comm.poll()
            monitor.advance(rows.stop / row_count)

    def _score_rows(
        self, X: Array, data: Dataset, indexes: Array, has_contributions: bool
    ) -> list[Array]:
        """The scores, predictions, T², Q and any contributions of the rows `indexes` of `data`."""
        device, s, preprocessing = self._device, self.solution, self.model.preprocessing
        with device.activate(X.size * max(s.k / 2, 1)):
            matrix = DataMatrix(X, device, lambda row, j: data.format_location(indexes[row], j))
            if preprocessing:
                matrix = transform_matrix(matrix, preprocessing, self._allows_missing)
            results = self._compute_scores(matrix)
            if has_contributions:
                results += compute_contributions(matrix, s, self._allows_missing)
            T, q, *contributions = map(device.download, results)
            if s.k == X.shape[1]:  # the residuals are only rounding errors
                q = np.full(len(X), np.nan)
            with device.use_blas_threads():
                return [T, self._predict(T), (T * T) @ (1 / s.score_variance), q, *contributions]

    def _compute_scores(self, matrix: DataMatrix) -> list[Array]:
        """The scores and the Q residuals."""
        s, xp, row_count = self.solution, self._device.xp, matrix.shape[0]
        if self._allows_missing:
            return list(score_incomplete(matrix, s.x_mean, 1 / s.x_scale, s.W, s.P))
        T, q = xp.empty((row_count, s.k)), xp.empty(row_count)

        def store_parts(parts: Iterable[tuple[slice, Array, Array]]) -> None:
            for rows, scores, squares in parts:
                T[rows], q[rows] = scores, squares

        matrix.map_residuals(upload_residual_model(s, self._device), store_parts)
        if not xp.isfinite(q).all():
            matrix.check_finite()
        return [T, q]

    def _predict(self, T: Array) -> Array:
        s = self.solution
        if self.model.classes is None:
            return np.asarray(T @ s.Q + s.y_mean)
        batch = (np.asarray(value)[None] for value in (s.tt, s.Q, s.y_mean, s.weight, s.count))
        return np.asarray(np.exp(compute_log_posteriors(T[None], fit_discriminant(*batch), np)[0]))
