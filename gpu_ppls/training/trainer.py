"""Fit the model on all rows and, beside it, the models of a resampler."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from gpu_ppls.backends.cpu import CpuDevice
from gpu_ppls.backends.device import Device
from gpu_ppls.errors import AccuracyError
from gpu_ppls.matrix.batch import Batch
from gpu_ppls.matrix.data_matrix import DataMatrix
from gpu_ppls.matrix.problem import is_x_scaled
from gpu_ppls.matrix.shard import Shard
from gpu_ppls.operators import (
    Basis,
    CovarianceOperator,
    DowndatedOperator,
    GramOperator,
    RowSpace,
    Workload,
)
from gpu_ppls.pls.loop import LoopSettings, extract_factors
from gpu_ppls.pls.solution import Solution, extract_solution, restore_solution
from gpu_ppls.resampling.fitted import (
    Collector,
    FittedBatch,
    ModelArrays,
    ModelTotals,
    Resampler,
    describe_factors,
)
from gpu_ppls.resampling.folds import Folds
from gpu_ppls.resampling.press import compute_moment_errors
from gpu_ppls.rows import Array, iterate_slices
from gpu_ppls.training.planner import ExecutionPlan, OperatorType, Step
from gpu_ppls.training.small_folds import fit_small_folds, split_small_folds

# Fused kernels save as much on a batch's and a factor's calls as on sweeps of so many values.
_BATCH_ELEMENTS, _FACTOR_ELEMENTS = 6e5, 4e4
_ROUND_BATCHES = 8  # that each thread fits between two collections
_MIN_SHARED_BATCH_SIZE = 16  # batches are not made smaller to occupy more threads

# Collective: X as the models that train on rows with these weights see it.
type LearnFunction = Callable[[Array | None], DataMatrix]


@dataclass(frozen=True)
class TrainingResult:
    """The same on every rank."""

    solution: Solution
    method: str  # of the operator that gave the solution
    is_gram_inexact: bool  # whether X'X was tried for it, and could not be exact


class _LoopResult(NamedTuple):
    is_inexact: Array
    solution: Solution | None  # if the batch holds the model on all rows
    totals: ModelTotals | None = None  # if it has models to collect
    error_sums: Array | None = None


class Trainer:
    """Takes models through a plan's steps in batches. Model `len(resampler)` has all rows."""

    def __init__(
        self,
        shard: Shard,
        resampler: Resampler | None,
        scale: str,
        learn: LearnFunction | None = None,
    ) -> None:
        self._shard, self._resampler, self._learn = shard, resampler, learn
        self._columns, self._whole = Basis(shard, scale), Batch((len(resampler or ()),))
        self._bases: dict[object, Basis | None] = {}

    def fit_models(
        self,
        plan: ExecutionPlan,
        workload: Workload,
        dpls: bool,
        collector: Collector[Any] | None = None,
    ) -> TrainingResult:
        """Collective. Another call, with a larger k, reuses the moments where it can."""
        self._workload, self._collector, self._done_count = workload, collector, 0
        self._solution: Solution | None = None
        self._method, self._is_gram_inexact = "", False
        pending, trial_rows = np.arange(workload.fold_count + 1), plan.trial_rows
        steps = [step for step in plan.steps if step.operator.supports(workload)]
        for index, step in enumerate(steps):
            has_fallback = any(not later.operator.uses_gram for later in steps[index + 1 :])
            self._settings = LoopSettings(workload.k, dpls, has_fallback)
            if step.operator.uses_gram and trial_rows and not step.operator.uses_row_space:
                self._is_gram_inexact, trial_rows = self._run_trial(step, trial_rows), 0
            if len(pending) and not (step.operator.uses_gram and self._is_gram_inexact):
                pending = self._run_step(step, pending)
        if len(pending) or not self._solution:
            raise AccuracyError(
                f"method gram cannot give {workload.k} factors exactly, because X'X squares the "
                "condition number of X: use method auto or stream, or fewer factors"
            )
        return TrainingResult(self._solution, self._method, self._is_gram_inexact)

    def _run_step(self, step: Step, pending: Array) -> Array:
        """Fit the pending models, and return those that would not be exact."""
        operator, workload = step.operator, self._workload
        is_local = issubclass(operator, DowndatedOperator)
        has_own_bases = bool(self._learn) or (
            operator.uses_row_space and is_x_scaled(workload.scale)
        )
        if not (is_local or has_own_bases or workload.has_draws):
            basis = self._get_basis(operator)
            return self._fit_family(step, basis, pending) if basis else pending

        # The model on all rows comes first: if the step fails it, it would fail the others too.
        if not self._solution:
            first_step = replace(step, operator=GramOperator) if is_local else step
            basis = self._get_basis(first_step.operator)
            if not basis or len(self._fit_family(first_step, basis, pending[-1:])):
                return pending
            pending = pending[:-1]
        if not len(pending):
            return pending
        with self._shard.monitor.enclose("resampling" if workload.has_draws else "validation"):
            if issubclass(operator, DowndatedOperator):
                return self._fit_small_folds(operator, pending)
            return self._fit_families(step, pending, has_own_bases)

    def _fit_families(self, step: Step, pending: Array, has_own_bases: bool) -> Array:
        """A family is the models that train on the same rows."""
        families, inexact = [pending], [pending[:0]]
        if has_own_bases or self._workload.family_size > 1:
            starts = np.flatnonzero(np.diff(pending // self._workload.family_size)) + 1
            families = np.split(pending, starts)
        for index, models in enumerate(families):
            if has_own_bases:
                basis = self._create_basis(step.operator, models[:1])
            else:
                basis = self._get_basis(step.operator)
            if not basis:
                return np.concatenate([*inexact, *families[index:]])
            inexact.append(self._fit_family(step, basis, models))
        return np.concatenate(inexact)

    def _get_basis(self, operator: OperatorType) -> Basis | None:
        """The operator's coordinates for all rows."""
        key = RowSpace if operator.uses_row_space else operator
        if key not in self._bases:
            self._bases[key] = operator.create_basis(self._columns, self._whole)
        return self._bases[key]

    def _create_basis(self, operator: OperatorType, model: Array) -> Basis | None:
        """The operator's coordinates for one model's training rows."""
        shard, columns = self._shard, self._columns
        batch = self._create_batch(model, shard)
        if self._learn:
            X = self._learn(batch.select_model(shard, 0).host_weights)
            columns = Basis(replace(shard, X=X), columns.scale)
        return operator.create_basis(columns, batch)

    def _create_batch(self, models: Array, shard: Shard) -> Batch:
        if not self._resampler or models[0] == self._whole.models[0]:
            return self._whole
        return self._resampler.create_batch(models, shard)

    def _fit_family(self, step: Step, basis: Basis, models: Array) -> Array:
        """Fit models that share a basis, and return those that would not be exact."""
        comm, size = basis.shard.comm, min(step.batch_size, step.operator.max_batch_size)
        if step.is_replicated and len(models) > 1:
            sweep_count = len(models) / size * step.operator.estimate_sweeps(self._workload, size)
            with basis.shard.device.activate(math.prod(basis.shard.X.shape) * sweep_count):
                local = basis.get_replica()  # with the kernels that all its batches repay
            worker_count = comm.size * min(comm.allgather(basis.shard.device.threads))
            batch_count = math.ceil(len(models) / size / worker_count) * worker_count
            max_count = math.ceil(len(models) / min(size, _MIN_SHARED_BATCH_SIZE))
            batches = np.array_split(models, min(batch_count, max_count))[comm.rank :: comm.size]
            fit = partial(self._fit_batch, step, local, is_local=True)
            with basis.shard.monitor.phase("factors"):
                exact = self._run_rounds(basis, batches, fit)
            return np.setdiff1d(models, exact, assume_unique=True)
        inexact = []
        for part in iterate_slices(0, len(models), size):
            exact, results = self._fit_batch(step, basis, models[part])
            if len(exact) < part.stop - part.start:
                inexact += np.setdiff1d(models[part], exact).tolist()
            if self._collector:
                self._collect(basis, results, len(exact))
        return np.array(inexact, np.intp)

    def _fit_small_folds(self, operator: type[DowndatedOperator], pending: Array) -> Array:
        whole, folds, settings = self._solution, self._resampler, self._settings
        collector = self._collector
        assert whole and isinstance(folds, Folds) and collector
        is_promising = operator.is_promising(whole.tt, whole.P, whole.R, settings.k)
        if not (is_promising and (basis := self._get_basis(operator))):
            return pending

        def fit(models: Array) -> tuple[Array, list[Any]]:
            fitted = fit_small_folds(operator, basis, folds, models, settings)
            return models[fitted.totals.is_counted], [collector.measure(fitted)]

        max_rows = self._workload.max_small_fold_rows
        batches = split_small_folds(basis.shard, folds, pending, max_rows, settings.k)
        return np.setdiff1d(pending, self._run_rounds(basis, batches, fit), assume_unique=True)

    def _run_rounds(
        self, basis: Basis, batches: list[Array], fit: Callable[[Array], tuple[Array, list[Any]]]
    ) -> Array:
        """Collective: each rank fits its own batches, on threads. Returns all the exact models."""
        comm, device, done = basis.shard.comm, basis.shard.device, [np.empty(0, np.intp)]
        size = _ROUND_BATCHES * device.threads
        for number in range(max(comm.allgather(math.ceil(len(batches) / size)))):
            own = batches[number * size : (number + 1) * size]
            fitted = device.map_parts(fit, own, lambda _: comm.poll())
            done.append(comm.concatenate(np.concatenate([done[0], *(own for own, _ in fitted)])))
            self._collect(basis, [each for _, own in fitted for each in own], len(done[-1]))
        return np.concatenate(done)

    def _collect(self, basis: Basis, results: list[Any], model_count: int) -> None:
        assert self._collector
        self._collector.collect(results, basis, self._solution)
        self._done_count += model_count
        self._shard.monitor.advance(self._done_count / (self._workload.fold_count + 1))

    def _get_loop_device(self, step: Step, batch: Batch, device: Device) -> Device:
        is_on_host = device.gpu_id and step.has_host_loop and len(batch.models) == 1
        return CpuDevice(1) if is_on_host else device

    def _fit_batch(
        self, step: Step, basis: Basis, models: Array, is_local: bool = False
    ) -> tuple[Array, list[Any]]:
        """Returns the exact models, and the collector's measurement if this rank made one."""
        shard, comm, (n, m, _) = basis.shard, basis.shard.comm, basis.shard.shape
        batch, collector = self._create_batch(models, shard), self._collector
        has_whole = batch.models[-1] == self._whole.models[0]
        arrays: list[Array] = []

        def lead(operator: CovarianceOperator) -> _LoopResult:
            factors = extract_factors(operator, self._settings, shard.X.report_progress)
            is_kept = has_whole and not factors.is_inexact[-1]
            solution = extract_solution(factors) if is_kept else None
            if not collector or batch is self._whole or factors.is_inexact.all():
                return _LoopResult(factors.is_inexact, solution)
            totals, own = describe_factors(
                factors, ~factors.is_inexact & (models != self._whole.models)
            )
            arrays.extend([*own, factors.W])
            sums = compute_moment_errors(factors) if collector.reads_rows else None
            return _LoopResult(factors.is_inexact, solution, totals, sums)

        sweep_count = step.operator.estimate_sweeps(self._workload, len(models))
        elements = (
            sweep_count
            and n * m * sweep_count + _BATCH_ELEMENTS + _FACTOR_ELEMENTS * self._settings.k
        )
        context: AbstractContextManager[object] = nullcontext()
        with context if is_local else shard.device.activate(elements):
            step.operator.prepare_moments(basis, batch)  # in a phase of its own
            with shard.monitor.phase("factors"):
                loop_device = self._get_loop_device(step, batch, shard.device)
                operator = step.operator(basis, batch, loop_device)
                result = comm.broadcast_object(operator.coordinator.run(lambda: lead(operator)))
                if result.solution:
                    self._solution, self._method = result.solution, step.operator.method
                    if isinstance(basis, RowSpace):
                        self._solution = restore_solution(result.solution, basis)
            if has_whole and not result.solution and step.operator.method == "gram":
                self._is_gram_inexact = True
            measured = self._measure(shard, batch, result, arrays, loop_device)
        return models[~result.is_inexact], measured

    def _measure(
        self, shard: Shard, batch: Batch, result: _LoopResult, arrays: list[Array], device: Device
    ) -> list[Any]:
        """Collective. On rank 0, `arrays` are the `ModelArrays` and then W, all on `device`."""
        comm, collector, upload = shard.comm, self._collector, shard.device.upload
        if not (collector and result.totals and (collector.reads_rows or comm.rank == 0)):
            return []
        with shard.monitor.phase("validation"):
            W = None if comm.rank else upload(arrays.pop())
            own = comm.broadcast_arrays(arrays, device) if collector.reads_rows else arrays
            sums = None if result.error_sums is None else result.error_sums * (comm.rank == 0)
            fitted = FittedBatch(
                shard, batch, result.totals, ModelArrays(*map(upload, own)), W, sums
            )
            return [collector.measure(fitted)]

    def _run_trial(self, step: Step, size: int) -> bool:
        """Whether X'X is too ill-conditioned on a sample of the rows, and so likely on all."""
        shard, xp, m = self._shard, self._shard.device.xp, self._shard.shape[1]
        rows, weights = shard.sample_rows(size, shard.host_weights)
        # A bad value in the sample is left for the whole pass, which knows its location.
        values = shard.take_rows(rows)
        values = xp.where(xp.isfinite(values), values, 0)
        X, Y = shard.X.replace_source(values[:, :m]), xp.ascontiguousarray(values[:, m:])
        basis = Basis(replace(shard, X=X, Y=Y, host_weights=weights), self._columns.scale)
        if basis.get_moments(self._whole, with_gram=True).count[0] < 2:
            return False
        with shard.monitor.phase("moments"):
            operator = GramOperator(
                basis, self._whole, self._get_loop_device(step, self._whole, X.device)
            )
            factors = operator.coordinator.run(
                lambda: extract_factors(operator, self._settings, X.report_progress)
            )
            return shard.comm.broadcast_object(bool(factors and factors.is_inexact[0]))
