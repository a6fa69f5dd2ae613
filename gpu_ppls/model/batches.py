"""Fit rows that arrive in batches, from their accumulated moments."""

import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from gpu_ppls.backends.cpu import CpuDevice
from gpu_ppls.distributed import Communicator
from gpu_ppls.errors import AccuracyError, CapacityError, InputError
from gpu_ppls.matrix.batch import Batch
from gpu_ppls.matrix.inputs import Samples, create_samples
from gpu_ppls.matrix.labels import check_row_labels, select_columns
from gpu_ppls.matrix.moments import Moments, compute_moments, merge_moments, merge_over_ranks
from gpu_ppls.matrix.preprocessing import Preprocessing
from gpu_ppls.matrix.shard import Shard
from gpu_ppls.matrix.transformed import transform_matrix
from gpu_ppls.memory import format_bytes, get_free_host_memory
from gpu_ppls.model.diagnostics import compute_q_variation
from gpu_ppls.model.job import assemble_model
from gpu_ppls.model.model import Model
from gpu_ppls.model.placement import create_shard, select_device
from gpu_ppls.model.records import Run
from gpu_ppls.operators import Basis, GramOperator, Workload
from gpu_ppls.pls.loop import LoopSettings, extract_factors
from gpu_ppls.pls.solution import extract_solution
from gpu_ppls.progress import Monitor, ignore_progress
from gpu_ppls.rows import Array
from gpu_ppls.training.options import FitOptions, check_agreement

_WHOLE = Batch((0,))
_MIN_BLOCK_ROWS = 2048  # smaller batches are joined, or merging their moments would dominate
_MAX_SAMPLE_ROWS, _MAX_SAMPLE_ELEMENTS = 4096, 1 << 22
_MOMENT_COPIES = 8


def _format_row(row: int, column: int) -> str:
    """Unlike a closure, it lets an estimator that holds the accumulator be pickled."""
    return f"X at row {row}, column {column}"


class _StoredMoments(Basis):
    def __init__(self, shard: Shard, scale: str, moments: Moments) -> None:
        super().__init__(shard, scale)
        self._stored = moments

    def get_moments(self, batch: Batch, with_gram: bool) -> Moments:
        return self._stored


class BatchAccumulator:
    """One rank's moments, and an even sample of its rows for Q's limits. All are on the host."""

    def __init__(self, options: FitOptions) -> None:
        options.check()
        self._preprocessing = Preprocessing(options.preprocess, options.segment_starts)
        refusals = {
            f"method={options.method!r}": options.method not in ("auto", "gram"),
            "preprocessing step 'msc'": self._preprocessing.is_learned,
            "missing='nipals'": options.missing == "nipals",
            "survey=True": options.survey,
        }
        for name in (name for name, is_given in refusals.items() if is_given):
            raise InputError(f"{name} needs a second read of the rows, which batches do not allow")
        self.options, self._device_name, self._seconds = options, "cpu", 0.0
        self._layout: Samples | None = (
            None  # the first batch without its rows, with the first names
        )
        self._moments: Moments | None = None
        # Preprocessed rows of X, Y and the weights, side by side.
        self._pending: list[Array] = []
        self._sample: list[Array] = []  # of every `_stride`-th row
        self._row_count, self._stride = 0, 1

    def add_batch(self, comm: Communicator, X: Any, y: Any, sample_weight: Any = None) -> None:
        """A batch that raises an error changes nothing. `comm` only selects the device."""
        started, samples = time.perf_counter(), self._check_batch(X, y, sample_weight)
        n, m = samples.X.shape
        if not n:
            return
        weights = np.ones(n) if samples.weights is None else samples.weights
        workload = Workload(n, m, samples.Y.shape[1], 1, total_rows=n)
        device = select_device(self.options.device, samples, workload, comm)
        rows = np.flatnonzero(weights)
        with device.activate(n * m * (1 + m / 250)):
            shard = create_shard(samples, 0, n, device, Communicator(), Monitor())
            shard = replace(shard, X=transform_matrix(shard.X, self._preprocessing))

            def download_rows(index: Array) -> Array:
                return np.column_stack([device.download(shard.take_rows(index)), weights[index]])

            if len(rows) >= _MIN_BLOCK_ROWS:
                self._add_moments(shard)
            else:
                values = download_rows(np.arange(n))
                if not abs(values).max() < 1e150:
                    shard.raise_value_error()
                self._pending.append(values[rows])
            self._extend_sample(rows, download_rows, m)
        first = self._layout or samples
        self._layout = replace(
            first,
            X=np.empty((0, m)),
            Y=np.empty((0, workload.l)),
            weights=None,
            x_names=first.x_names or samples.x_names,
            y_names=first.y_names or samples.y_names,
            format_location=_format_row,
        )
        self._device_name = device.name
        if sum(map(len, self._pending)) >= _MIN_BLOCK_ROWS:
            self._add_pending()
        self._seconds += time.perf_counter() - started

    def _check_batch(self, X: Any, y: Any, sample_weight: Any) -> Samples:
        layout = self._layout
        check_row_labels(X=X, y=y, sample_weight=sample_weight)
        if layout and layout.x_names:
            X = select_columns(X, list(layout.x_names))[0]
        if layout and layout.y_names and hasattr(y, "columns"):
            y = select_columns(y, list(layout.y_names), "y")[0]
        samples = create_samples(X, y, sample_weight)
        (n, m), l = samples.X.shape, samples.Y.shape[1]
        if n and layout and (m, l) != (expected := (layout.X.shape[1], layout.Y.shape[1])):
            raise InputError(
                f"X and y have {m} and {l} columns, but in the first batch they had "
                f"{expected[0]} and {expected[1]}"
            )
        if n and not layout:
            if not m or not l:
                raise InputError("y has no columns" if m else "X has no columns")
            self._preprocessing.check_columns(m)
            required = 8 * _MOMENT_COPIES * m * (m + l)
            if required > CpuDevice.spare_bytes and required > (free := get_free_host_memory(1)):
                raise CapacityError(
                    f"batches of {m:,} columns need {format_bytes(required)} for X'X, and "
                    f"{format_bytes(free)} is free: pass all rows to fit, which can stream them"
                )
        return samples

    def _extend_sample(self, rows: Array, download_rows: Callable[[Array], Array], m: int) -> None:
        first, self._row_count = self._row_count, self._row_count + len(rows)
        while self._row_count > self._stride * max(
            min(_MAX_SAMPLE_ELEMENTS // m, _MAX_SAMPLE_ROWS), 64
        ):
            self._stride *= 2
            self._sample = [np.concatenate(self._sample)[::2].copy()] if self._sample else []
        if len(own := rows[-first % self._stride :: self._stride]):
            self._sample.append(download_rows(own))

    def _add_moments(self, shard: Shard) -> None:
        own = compute_moments(shard, _WHOLE, with_gram=True).download(shard.device)
        self._moments = merge_moments(self._moments, own, CpuDevice(1)) if self._moments else own

    def _add_pending(self) -> None:
        if sum(map(len, self._pending)):
            assert self._layout
            shard = _create_host_shard(np.concatenate(self._pending), self._layout, Communicator())
            with shard.device.activate(shard.shape[0] * shard.shape[1]):
                self._add_moments(shard)
        self._pending = []

    @property
    def row_count(self) -> int:
        """This rank's rows so far whose weight is not zero."""
        return self._row_count

    def fit_model(self, comm: Communicator) -> Model:
        """Collective: the model of all ranks' batches so far. More may be added afterwards."""
        self._add_pending()
        row_counts, has_batches = zip(
            *comm.allgather((self._row_count, bool(self._layout))), strict=True
        )
        if any(has_batches) and not any(row_counts):
            raise InputError("every row of every batch has a sample_weight of 0")
        # Stand-ins for the rows let the ranks compare their columns, as for any fit.
        layout = self._layout or create_samples(None, None, None)
        n, (m, l) = min(self._row_count, 2), (layout.X.shape[1], layout.Y.shape[1])
        own = replace(layout, X=np.empty((n, m)), Y=np.empty((n, l)))
        layout, options, _ = check_agreement(own, self.options, comm)
        width = layout.X.shape[1] + layout.Y.shape[1] + 1
        sample = np.concatenate([np.empty((0, width)), *self._sample])
        sample[:, -1] *= self._stride
        shard, started = _create_host_shard(sample, layout, comm), time.perf_counter()
        comm.attach(device := shard.device)
        moments = merge_over_ranks(self._moments, shard)
        k = min(int(options.n_components or 0), shard.shape[1])

        def lead() -> tuple[Any, bool]:
            # Doubts count as errors, as they do where `stream` could settle them.
            factors = extract_factors(
                operator, LoopSettings(k, options.dpls, True), ignore_progress
            )
            return extract_solution(factors), bool(factors.is_inexact[0])

        with device.activate():
            operator = GramOperator(_StoredMoments(shard, options.scale, moments), _WHOLE, device)
            solution, is_inexact = comm.broadcast_object(operator.coordinator.run(lead))
            q_variation = compute_q_variation(shard, solution)
        seconds = {"moments": self._seconds, "factors": time.perf_counter() - started}
        devices = comm.allgather(self._device_name)
        run = Run(int(options.n_components or 0), "gram", comm.size, devices, False, seconds, [])
        model = assemble_model(solution, q_variation, layout, options, self._preprocessing, run)
        if is_inexact:
            error = AccuracyError(
                f"X'X gives only {solution.k} of {k} factors exactly, because it squares the "
                "condition number of X, and batches cannot be read again: use the error's `model`, "
                "which has those factors, or pass all rows to fit"
            )
            error.model = replace(model, run=replace(run, asked=solution.k))
            raise error
        return model


def _create_host_shard(values: Array, layout: Samples, comm: Communicator) -> Shard:
    m, counts = layout.X.shape[1], comm.allgather(len(values))
    samples = replace(layout, X=values[:, :m], Y=values[:, m:-1], weights=values[:, -1].copy())
    position = (sum(counts[: comm.rank]), sum(counts), CpuDevice(comm.cores), comm)
    return create_shard(samples, *position, Monitor())
