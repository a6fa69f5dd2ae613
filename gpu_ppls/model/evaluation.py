"""Reduce a model's results on any number of new rows to what a report draws."""

from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from gpu_ppls.backends.selection import to_host
from gpu_ppls.distributed import Communicator
from gpu_ppls.model.decimation import select_largest
from gpu_ppls.model.diagnostics import Diagnostics
from gpu_ppls.model.metrics import ClassMetrics, Metrics
from gpu_ppls.model.model import Model
from gpu_ppls.model.survey import (
    EVEN_ROWS,
    Accuracy,
    LabelGetter,
    PredictionSample,
    concatenate_ranks,
    select_responses,
)
from gpu_ppls.rows import Array, RowSource

MAX_BIN_COUNT = 500  # of a control chart: about one for every two pixels
WORST_ROW_COUNT = 10
LARGEST_ERROR_COUNT = 50


@dataclass(frozen=True)
class ControlSeries:
    """T² or Q in b bins of consecutive rows. A bin with no value has NaN."""

    minima: Array  # (b,)
    maxima: Array  # (b,)
    peak_labels: list[str]  # of the row with each maximum
    peak_rows: Array  # (b,): its index over all ranks
    alarm_counts: Array  # (b,): the rows above the 99% limit


@dataclass(frozen=True)
class WorstRows:
    """The w rows that are highest relative to either 99% limit, the highest first."""

    labels: list[str]
    X: Array  # (w, m), before preprocessing
    t2: Array  # (w,)
    q: Array  # (w,)


@dataclass(frozen=True)
class Evaluation:
    """The result of `EvaluationCollector.merge_ranks`. Its size does not depend on the rows."""

    k: int
    row_count: int
    alarm_count: int  # the rows above either 99% limit
    t2: ControlSeries
    q: ControlSeries
    worst: WorstRows
    accuracy: Accuracy | None  # None without measured responses


class EvaluationCollector:
    """Takes one rank's results block by block, in bounded memory. Creating it is collective.

    Parameters
    ----------
    model : Model
    row_count : int
        This rank's rows. Ranks hold consecutive rows in rank order.
    get_labels : callable
        Returns the ids of an array of local row indexes.
    comm : Communicator
    k : int, optional
        The number of factors that the results are for.
    """

    def __init__(
        self,
        model: Model,
        row_count: int,
        get_labels: LabelGetter,
        comm: Communicator,
        k: int | None = None,
    ) -> None:
        self._get_labels, self._comm, self._limits = get_labels, comm, model.limits(k)
        self._k = model.n_components if k is None else min(k, model.n_components)
        counts = comm.allgather(row_count)
        self._first_row, self._total = sum(counts[: comm.rank]), sum(counts)
        self._alarm_count = 0
        self._bins = [_ControlBins(self._total, limit) for limit in self._limits[1::2]]

        self._responses = select_responses(model.solution)
        squares = model.solution.y_squares[self._responses]
        self._error_weights = 1 / np.where(squares > 0, squares, np.inf)
        # A seeded sample does not depend on the blocks or on the ranks.
        size = min(EVEN_ROWS, self._total)
        self._sampled_rows = np.sort(np.random.default_rng(0).choice(self._total, size, False))
        no_rows, no_values = np.empty(0, np.int64), np.empty(0)
        no_responses = np.empty((0, len(squares)))
        # Parallel arrays: the global rows, then the fields of `PredictionSample` or `WorstRows`.
        self._sample = [no_rows, no_responses, no_responses, no_values, no_values]
        self._worst = [no_rows, np.empty((0, model.n_features)), no_values, no_values]

    def add_block(
        self,
        start: int,
        X: RowSource,
        diagnostics: Diagnostics,
        measured: Array | None = None,
        predicted: Array | None = None,
    ) -> None:
        """Add the h rows from the local index `start`. Blocks must come in ascending order.

        `X` is (h, m), before preprocessing, and only its worst rows are read. `diagnostics` and
        the (h, l) responses are on the host. NaN marks an absent value in them. A classifier
        needs no responses.
        """
        t2, q = diagnostics.t2, diagnostics.q
        rows = np.arange(len(t2)) + self._first_row + start
        self._alarm_count += int(diagnostics.outliers.sum())
        for bins, values in zip(self._bins, (t2, q), strict=True):
            bins.add_rows(rows, values)

        worst = self._select_worst(t2, q)
        worst_X = np.array([to_host(X[i : i + 1])[0] for i in worst.tolist()], float)
        new = [rows[worst], worst_X.reshape(-1, X.shape[1]), t2[worst], q[worst]]
        joined = list(map(np.concatenate, zip(self._worst, new, strict=True)))
        self._worst = _take_rows(joined, self._select_worst(*joined[2:]))

        if measured is not None and predicted is not None and len(rows):
            Ys = [Y.reshape(len(rows), -1)[:, self._responses] for Y in (measured, predicted)]
            joined = list(map(np.concatenate, zip(self._sample, [rows, *Ys, t2, q], strict=True)))
            self._sample = _take_rows(joined, self._select_sample(*joined[:3]))

    def merge_ranks(self, metrics: Metrics | ClassMetrics | None = None) -> Evaluation:
        """Collective: the evaluation on every rank. `metrics` are those of all ranks' rows."""
        joined = self._concatenate_ranks(self._worst)
        labels, _, *arrays = _take_rows(joined, self._select_worst(*joined[3:]))
        worst = WorstRows(labels.tolist(), *arrays)
        t2, q = map(self._merge_bins, self._bins)
        accuracy = None
        if isinstance(metrics, ClassMetrics):
            accuracy = Accuracy(self._total, None, {}, metrics.confusion_matrix)
        elif metrics is not None:
            joined = self._concatenate_ranks(self._sample)
            labels, _, *arrays = _take_rows(joined, self._select_sample(*joined[1:4]))
            sample = PredictionSample(labels.tolist(), self._responses, *arrays)
            values = {name: array[self._responses] for name, array in vars(metrics).items()}
            accuracy = Accuracy(self._total, sample, values, None)
        alarm_count = sum(self._comm.allgather(self._alarm_count))
        return Evaluation(self._k, self._total, alarm_count, t2, q, worst, accuracy)

    def _select_worst(self, t2: Array, q: Array) -> Array:
        ratios = compute_limit_ratios(Diagnostics(t2, q, *self._limits))
        return select_largest(np.fmax(*ratios), WORST_ROW_COUNT)

    def _select_sample(self, rows: Array, measured: Array, predicted: Array) -> Array:
        """The indexes of the sampled rows and of those with the largest errors."""
        errors = np.nansum((measured - predicted) ** 2 * self._error_weights, axis=1)
        is_selected = np.isin(rows, self._sampled_rows)
        is_selected[select_largest(errors, LARGEST_ERROR_COUNT)] = True
        return np.flatnonzero(is_selected)

    def _concatenate_ranks(self, arrays: list[Array]) -> list[Array]:
        """The labels of the global rows in `arrays[0]`, and then the arrays, of all ranks."""
        labels = np.array(self._get_labels(arrays[0] - self._first_row), object)
        return concatenate_ranks(self._comm, labels, *arrays)

    def _merge_bins(self, bins: "_ControlBins") -> ControlSeries:
        own = np.flatnonzero(bins.peak_rows >= 0)
        arrays = [bins.peak_rows, bins.minima, bins.maxima, bins.alarm_counts]
        labels, rows, minima, maxima, counts = self._concatenate_ranks(_take_rows(arrays, own))
        # Two ranks may share a bin.
        merged = _ControlBins(self._total, bins.limit)
        for row, minimum, maximum, count in zip(rows, minima, maxima, counts, strict=True):
            merged.update_bin(row, minimum, maximum, count)
        label_by_row = dict(zip(rows.tolist(), labels, strict=True))
        peak_labels = [label_by_row.get(row, "") for row in merged.peak_rows.tolist()]
        return ControlSeries(
            merged.minima, merged.maxima, peak_labels, merged.peak_rows, merged.alarm_counts
        )


class _ControlBins:
    """Accumulates the arrays of a `ControlSeries`."""

    def __init__(self, total_rows: int, limit: float) -> None:
        self._total, self._count, self.limit = total_rows, min(total_rows, MAX_BIN_COUNT), limit
        self.minima, self.maxima = np.full((2, self._count), np.nan)
        self.peak_rows, self.alarm_counts = (
            np.full(self._count, -1),
            np.zeros(self._count, np.int64),
        )

    def add_rows(self, rows: Array, values: Array) -> None:
        rows, values = _take_rows([rows, values], np.flatnonzero(~np.isnan(values)))
        edges = np.diff(rows * self._count // max(self._total, 1), prepend=-1, append=self._count)
        for start, stop in pairwise(np.flatnonzero(edges).tolist()):
            part = values[start:stop]
            alarm_count = int(np.count_nonzero(part > self.limit))
            self.update_bin(rows[start + part.argmax()], part.min(), part.max(), alarm_count)

    def update_bin(self, peak_row: int, minimum: float, maximum: float, alarm_count: int) -> None:
        """Add some rows of the bin that holds `peak_row`."""
        index = peak_row * self._count // self._total
        self.minima[index] = np.fmin(self.minima[index], minimum)
        self.alarm_counts[index] += alarm_count
        if self.peak_rows[index] < 0 or maximum > self.maxima[index]:
            self.maxima[index], self.peak_rows[index] = maximum, peak_row


def compute_limit_ratios(diagnostics: Diagnostics) -> tuple[Array, Array]:
    """T² and Q over their 99% limits. The second is NaN where Q is not defined."""
    return diagnostics.t2 / (diagnostics.t2_limit_99 or 1), diagnostics.q / diagnostics.q_limit_99


def attach_test_rows(model: Model, evaluation: Evaluation) -> Model:
    """Return the model with a test set in its survey, or unchanged if it has no survey."""
    if model.survey is None:
        return model
    return replace(model, survey=replace(model.survey, test=evaluation.accuracy))


def _take_rows(arrays: list[Array], indexes: Array) -> list[Array]:
    return [array[indexes] for array in arrays]
