"""Bounded samples of a fit's rows, for the report to draw."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from gpu_ppls.distributed import Communicator
from gpu_ppls.matrix.data_matrix import DataMatrix
from gpu_ppls.matrix.incomplete import score_incomplete
from gpu_ppls.matrix.shard import Shard
from gpu_ppls.model.decimation import select_extremes
from gpu_ppls.model.diagnostics import upload_residual_model
from gpu_ppls.pls.solution import Solution
from gpu_ppls.rows import Array

EVEN_ROWS = 1024
WORST_ROWS = 100  # by each of T², Q and the error in Y
MAX_RESPONSES = 16
SPECTRUM_COUNT = 8
_SPECTRUM_BIN_COUNT = 256  # a spectrum keeps the minimum and the maximum of each

# Returns the ids of local rows.
type LabelGetter = Callable[[Array], Sequence[str]]
# Ranges of rows, with their scores and Q residuals.
type _Pieces = Iterable[tuple[slice, Array, Array]]


@dataclass(frozen=True)
class PredictionSample:
    """s rows, with their predictions of c of the responses. A NaN is an absent value."""

    labels: list[str]  # each row's id, or its number
    response_indexes: Array  # (c,)
    measured: Array  # (s, c)
    predicted: Array  # (s, c)
    t2: Array  # (s,)
    q: Array  # (s,)


@dataclass(frozen=True)
class Accuracy:
    """How a model predicts rows that did not influence it."""

    row_count: int
    sample: PredictionSample | None  # None for a classifier
    metrics: dict[str, Array]  # the fields of `Metrics` over all rows, for the sample's responses
    confusion: Array | None  # (l, l), for a classifier


@dataclass(frozen=True)
class Spectra:
    """A few rows of X, each reduced to the p columns that give its outline."""

    labels: list[str]
    columns: Array  # (r, p)
    values: Array  # (r, p); NaN where missing


@dataclass(frozen=True)
class Survey:
    """Some training rows, in their order, as the model with all its factors sees them."""

    labels: list[str]
    measured: Array  # (s, c)
    fitted: Array  # (s, c)
    scores: Array  # (s, 2), or fewer columns if there are fewer factors
    t2: Array  # (s,)
    q: Array  # (s,)
    searched: bool  # whether all rows were searched for the worst
    response_indexes: Array  # (c,)
    held_out: PredictionSample | None = None
    test: Accuracy | None = None
    raw_spectra: Spectra | None = None
    preprocessed_spectra: Spectra | None = None

    @property
    def training(self) -> PredictionSample:
        arrays = (self.response_indexes, self.measured, self.fitted, self.t2, self.q)
        return PredictionSample(self.labels, *arrays)


def select_responses(solution: Solution) -> Array:
    """The ascending indexes of up to `MAX_RESPONSES` responses, preferring those that vary."""
    return np.sort(np.argsort(solution.y_squares <= 0, kind="stable")[:MAX_RESPONSES])


def create_survey(
    shard: Shard,
    solution: Solution,
    get_labels: LabelGetter | None,
    search: bool,
    *,
    raw: DataMatrix | None = None,
    held_out: tuple[Array, Array] | None = None,
    validation_set: tuple[Shard, LabelGetter | None] | None = None,
    has_missing: bool = False,
) -> Survey:
    """Collective: sample the rows evenly. Every rank passes the same optional arguments.

    Parameters
    ----------
    shard, solution, get_labels
        The preprocessed training rows, their model, and their ids if they have any.
    search : bool
        Whether one more pass over X adds the worst rows.
    raw : DataMatrix, optional
        X before preprocessing. Without it, the survey holds no row of X.
    held_out : (ndarray of shape (s,), ndarray of shape (s, c)), optional
        Local row indexes and their held-out predictions of the first c responses, on the host.
    validation_set : (Shard, callable or None), optional
        The rows that selected k and their ids, if there were no folds.
    has_missing : bool
        Whether a NaN in X is a missing cell.
    """
    sampler, responses = _RowSampler(shard, get_labels), select_responses(solution)
    rows = sampler.select_even_rows(EVEN_ROWS)
    if search and shard.total_rows > EVEN_ROWS:
        rows = np.union1d(rows, _find_worst_rows(shard, solution, has_missing))
    training, scores = sampler.predict_rows(rows, solution, responses, has_missing)

    validated = raw_spectra = preprocessed_spectra = None
    if held_out is not None:
        order = np.argsort(held_out[0])
        rows, predicted = held_out[0][order], held_out[1][order, :MAX_RESPONSES]
        first_responses = np.arange(predicted.shape[1])
        validated, _ = sampler.predict_rows(rows, solution, first_responses, has_missing, predicted)
    elif validation_set is not None:
        other = _RowSampler(*validation_set)
        rows = other.select_even_rows(EVEN_ROWS)
        validated, _ = other.predict_rows(rows, solution, responses, has_missing)
    if raw is not None:
        rows = sampler.select_even_rows(SPECTRUM_COUNT)
        raw_spectra = sampler.take_spectra(raw, rows)
        preprocessed_spectra = None if raw is shard.X else sampler.take_spectra(shard.X, rows)
    return Survey(
        training.labels,
        training.measured,
        training.predicted,
        scores,
        training.t2,
        training.q,
        searched=search or shard.total_rows <= EVEN_ROWS,
        response_indexes=responses,
        held_out=validated,
        raw_spectra=raw_spectra,
        preprocessed_spectra=preprocessed_spectra,
    )


def concatenate_ranks(comm: Communicator, *arrays: Array) -> list[Array]:
    """Collective: each host array, followed by those of the later ranks, on every rank."""
    by_rank = comm.gather(arrays)
    return comm.broadcast_object([np.concatenate(parts) for parts in zip(*by_rank, strict=True)])


@dataclass(frozen=True)
class _RowSampler:
    """Its methods are collective, take local rows, and return the rows of all ranks."""

    shard: Shard
    get_labels: LabelGetter | None

    def select_even_rows(self, count: int) -> Array:
        weights = self.shard.host_weights
        return self.shard.sample_rows(count, None if weights is None else np.sign(weights))[0]

    def predict_rows(
        self,
        rows: Array,
        solution: Solution,
        responses: Array,
        has_missing: bool,
        predicted: Array | None = None,
    ) -> tuple[PredictionSample, Array]:
        """The sample, with the solution's predictions unless `predicted` is given, and 2 scores."""
        shard, device = self.shard, self.shard.device
        T, q = np.empty((len(rows), solution.k)), np.empty(len(rows))
        for part in shard.split_rows(len(rows), 64):

            def fill(pieces: _Pieces, part: slice = part) -> None:
                for piece, *results in pieces:
                    T[part][piece], q[part][piece] = device.download_all(*results)

            X = shard.X.replace_source(shard.X.take_rows(rows[part]))
            _map_residuals(X, solution, has_missing, fill)
        measured = device.download(shard.Y[device.upload(rows[:, None]), device.upload(responses)])
        if predicted is None:
            predicted = T @ solution.Q[:, responses] + solution.y_mean[responses]
        t2 = (T * T) @ (1 / solution.score_variance)
        labels, scores, *arrays = concatenate_ranks(
            shard.comm, self._label_rows(rows), T[:, :2], measured, predicted, t2, q
        )
        return PredictionSample(labels.tolist(), responses, *arrays), scores

    def take_spectra(self, X: DataMatrix, rows: Array) -> Spectra:
        m = X.shape[1]
        values = X.device.download(X.take_rows(rows)) if len(rows) else np.empty((0, m))
        columns = np.tile(np.arange(m), (len(rows), 1))
        if m > 2 * _SPECTRUM_BIN_COUNT:
            edges = np.linspace(0, m, _SPECTRUM_BIN_COUNT + 1).astype(np.int64)
            columns = select_extremes(values, edges)
        labels, columns, values = concatenate_ranks(
            self.shard.comm, self._label_rows(rows), columns, np.take_along_axis(values, columns, 1)
        )
        return Spectra(labels.tolist(), columns, values)

    def _label_rows(self, rows: Array) -> Array:
        if self.get_labels:
            return np.array(self.get_labels(rows), object)
        return np.array([f"row {row}" for row in rows + self.shard.first_row], object)


def _map_residuals[T](
    X: DataMatrix, solution: Solution, has_missing: bool, function: Callable[[_Pieces], T]
) -> list[T]:
    """As `DataMatrix.map_residuals`, also for rows with missing cells."""
    if not has_missing:
        return X.map_residuals(upload_residual_model(solution, X.device), function)
    scores, q = score_incomplete(X, solution.x_mean, 1 / solution.x_scale, solution.W, solution.P)
    return [function([(slice(0, len(q)), scores, q)])]


def _find_worst_rows(shard: Shard, solution: Solution, has_missing: bool) -> Array:
    """This rank's rows among the worst of all ranks, by each of the three measures."""
    device = shard.device
    y_gain = 1 / np.sqrt(np.where(solution.y_squares > 0, solution.y_squares, 1))
    arrays = (solution.Q, solution.y_mean, y_gain, 1 / solution.score_variance)
    Q, y_mean, y_gain, precision = map(device.upload, arrays)

    def search(pieces: _Pieces) -> tuple[Array, Array]:
        worst = np.empty((3, 0)), np.empty((3, 0), np.int64)
        for rows, T, q in pieces:
            errors = device.kernels.sum_squares((shard.Y[rows] - y_mean - T @ Q) * y_gain)
            measures = device.xp.stack([(T * T) @ precision, q, errors])
            if shard.weights is not None:
                measures *= shard.weights[rows] > 0
            numbers = np.arange(rows.start, rows.stop) + shard.first_row
            new = (device.download(measures), np.broadcast_to(numbers, measures.shape))
            worst = _select_largest([worst, new])
        return worst

    by_worker = _map_residuals(shard.X, solution, has_missing, search)
    _, numbers = _select_largest(shard.comm.allgather(_select_largest(by_worker)))
    return shard.get_local_rows(np.unique(numbers))


def _select_largest(parts: list[tuple[Array, Array]]) -> tuple[Array, Array]:
    """Of pairs of (3, any) values and row numbers, the largest few values in each of the three."""
    values, numbers = (np.concatenate(column, axis=1) for column in zip(*parts, strict=True))
    if values.shape[1] <= WORST_ROWS:
        return values, numbers
    top = np.argpartition(values, -WORST_ROWS, axis=1)[:, -WORST_ROWS:]
    return np.take_along_axis(values, top, 1), np.take_along_axis(numbers, top, 1)
