"""The steps that every fit shares: check the ranks, place the rows, plan, train, and describe."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from gpu_ppls.distributed import Communicator
from gpu_ppls.errors import InputError
from gpu_ppls.file_changes import watch_memory_map
from gpu_ppls.matrix.data_matrix import DataMatrix
from gpu_ppls.matrix.inputs import Samples
from gpu_ppls.matrix.preprocessing import Preprocessing
from gpu_ppls.matrix.shard import Shard
from gpu_ppls.matrix.transformed import TransformedMatrix, learn_references, transform_matrix
from gpu_ppls.model.diagnostics import DeferredArray, compute_q_variation
from gpu_ppls.model.model import Model
from gpu_ppls.model.placement import create_shard, locate_ranks, select_device
from gpu_ppls.model.records import GRAM_FALLBACK_NOTE, Run, Validation
from gpu_ppls.model.survey import create_survey
from gpu_ppls.operators import DowndatedOperator, GramOperator, Workload
from gpu_ppls.pls.solution import Solution
from gpu_ppls.progress import Monitor
from gpu_ppls.resampling.draws import Bootstrap, Permutations
from gpu_ppls.resampling.fitted import Collector, Resampler
from gpu_ppls.resampling.folds import Folds, create_folds
from gpu_ppls.resampling.splits import Splits
from gpu_ppls.rows import Array, get_storage_dtype
from gpu_ppls.training.incomplete import ImputedMatrix, NipalsTrainer
from gpu_ppls.training.options import FitOptions, check_agreement
from gpu_ppls.training.planner import ExecutionPlan, create_plan
from gpu_ppls.training.trainer import Trainer, TrainingResult

_INITIAL_K = 20  # the factors to try first, when their number is left to validation


class Job:
    """Every method is collective, and belongs inside `comm.propagate_errors()`."""

    shard: Shard  # preprocessed, once the job is open

    def __init__(
        self, samples: Samples, options: FitOptions, comm: Communicator, monitor: Monitor
    ) -> None:
        options.check()
        self._watcher, self.comm, self._monitor = watch_memory_map(samples.X), comm, monitor
        self.samples, self.options, self._row_counts = check_agreement(samples, options, comm)
        self.total_rows = total = sum(self._row_counts)
        self.rows = slice(first := sum(self._row_counts[: comm.rank]), first + len(self.samples.Y))
        self.coefficient_shape = m, _ = self.samples.X.shape[1], self.samples.Y.shape[1]
        self.max_k = min(int(options.n_components or total), m, total - 1)
        self.initial_k = self.max_k if options.n_components else min(_INITIAL_K, self.max_k)
        self._preprocessing = Preprocessing(options.preprocess, options.segment_starts)
        self._trainer: Trainer | NipalsTrainer | None = None

    def create_folds(self) -> Folds | Splits | None:
        """This rank's part of the folds in the options."""
        if not (spec := self.options.folds):
            return None
        return create_folds(spec, self.samples, self.rows, self.total_rows, self.comm)

    @contextmanager
    def open(self, resampler: Resampler | None) -> Iterator[None]:
        """Select the device for the model on all rows and the resampler's, and keep it current."""
        comm, workload = self.comm, self._describe_workload(resampler)
        largest = workload._replace(n=max(self._row_counts))
        device = select_device(self.options.device, self.samples, largest, comm)
        self._resampler = resampler
        self._workload = workload._replace(tile_elements=device.tile_elements)
        with device.activate():
            comm.attach(device)
            self._device_names, self._rank_count, self._notes = locate_ranks(device, comm)
            position = (self.rows.start, self.total_rows, device, comm, self._monitor)
            self.shard = self._raw = create_shard(self.samples, *position)
            try:
                yield
            finally:
                self._trainer = None  # it may refer to self, and the cycle would hold the memory
        self._watcher.check_unchanged()

    def _describe_workload(self, resampler: Resampler | None) -> Workload:
        comm, (m, l), count = self.comm, self.coefficient_shape, len(resampler or ())
        item_bytes = get_storage_dtype(self.samples.X.dtype).itemsize
        sizes = (len(self.samples.Y), m, l, self.initial_k, item_bytes, count, self.total_rows)
        workload = Workload(*sizes, self.options.scale, rank_count=comm.size)
        if isinstance(resampler, Folds):
            if comm.size > 1:
                whole_count = sum(comm.allgather(resampler.count_local_folds()))
                workload = workload._replace(has_split_folds=2 * whole_count < count)
            return workload._replace(is_partition=not self._preprocessing.is_learned)
        if isinstance(resampler, Splits):
            return workload._replace(is_partition=False, has_counts=not resampler.is_forward)
        if isinstance(resampler, Bootstrap | Permutations):
            size = resampler.family_size
            workload = workload._replace(is_partition=False, has_counts=True, has_draws=True)
            return workload._replace(family_size=size)
        return workload

    def train(self, k: int, collector: Collector[Any] | None) -> TrainingResult:
        """Fit all models with up to k factors. A later call reuses what it can."""
        options, workload = self.options, self._workload._replace(k=k)
        is_learned = self._preprocessing.is_learned
        planned = workload.split_families()[0] if is_learned else workload
        plan = options.plan or create_plan(options.method, planned, self.shard, self._rank_count)
        self._trainer = self._trainer or self._create_trainer(plan)
        return self._trainer.fit_models(plan, workload, bool(options.dpls), collector)

    def _create_trainer(self, plan: ExecutionPlan) -> Trainer | NipalsTrainer:
        options, raw = self.options, self._raw.X
        if plan.is_cached:
            with self._monitor.phase("upload"):
                raw.cache()
        self._streamed_count = sum(self.comm.allgather(not plan.is_cached))
        self._has_missing = options.missing == "nipals" and any(
            self.comm.allgather(_has_bad_value(raw))
        )
        if options.preprocess:
            # One read for X'X gains nothing from a copy.
            operator, is_replicated = plan.steps[0].operator, plan.steps[0].is_replicated
            is_read_once = operator is GramOperator or issubclass(operator, DowndatedOperator)
            wants_copy = self._has_missing or is_replicated or not is_read_once
            copy_bytes = 8 * raw.shape[0] * raw.shape[1]
            self._keeps_copy = wants_copy and (
                copy_bytes <= raw.device.spare_bytes
                or 3 * copy_bytes + raw.cache_bytes <= raw.device.get_free_memory(self._rank_count)
            )
            with self._monitor.phase("preprocessing"):
                self._preprocessing, X = self._preprocess(self._raw.host_weights)
            self.shard = replace(self._raw, X=X)
        learn = self._learn_matrix if self._preprocessing.is_learned else None
        trainer_type = NipalsTrainer if self._has_missing else Trainer
        return trainer_type(self.shard, self._resampler, options.scale, learn)

    def _preprocess(self, weights: Array | None) -> tuple[Preprocessing, DataMatrix]:
        """The steps as rows with these weights determine them, and X after those."""
        raw, has_missing = self._raw.X, self._has_missing
        with raw.device.activate(raw.shape[0] * raw.shape[1] * len(self._preprocessing.steps)):
            learned = learn_references(raw, self._preprocessing, weights, self.comm, has_missing)
            X = transform_matrix(raw, learned, has_missing)
            assert isinstance(X, TransformedMatrix)
            return learned, X.materialize() if self._keeps_copy else X

    def _learn_matrix(self, weights: Array | None) -> DataMatrix:
        return self._preprocess(weights)[1]

    def create_test_shard(self, test: Samples) -> Shard:
        """Other rows, preprocessed as the training rows were. Call it after `train`."""
        comm, counts = self.comm, self.comm.allgather(len(test.Y))
        position = (sum(counts[: comm.rank]), sum(counts), self.shard.device, comm, self._monitor)
        shard, allows_missing = create_shard(test, *position), self.options.missing == "nipals"
        return replace(shard, X=transform_matrix(shard.X, self._preprocessing, allows_missing))

    def create_model(
        self,
        result: TrainingResult,
        validation: Validation | None = None,
        requested_k: int | None = None,
        **survey_parts: Any,
    ) -> Model:
        """`survey_parts` are keywords of `create_survey`."""
        samples, options, comm, solution = self.samples, self.options, self.comm, result.solution
        with self._monitor.phase("diagnostics"):
            shard, survey = self.shard, None
            complete = (
                replace(shard, X=ImputedMatrix.create(shard.X, solution))
                if self._has_missing
                else shard
            )
            q_variation = compute_q_variation(complete, solution)
            if options.survey:
                rows = (shard, solution, samples.get_labels, not self._streamed_count)
                has_missing = self._has_missing or (
                    options.missing == "nipals" and "validation_set" in survey_parts
                )
                raw = self._raw.X if options.preprocess else None
                survey = create_survey(*rows, raw=raw, has_missing=has_missing, **survey_parts)
        notes = self._notes + [GRAM_FALLBACK_NOTE] * result.is_gram_inexact
        if self._streamed_count:
            ranks = f" on {self._streamed_count} of {comm.size} ranks" if comm.size > 1 else ""
            notes.append(f"X does not fit in memory{ranks}, so each pass streamed it")
        asked = int(options.n_components or 0) if requested_k is None else requested_k
        hardware = (comm.size, self._device_names, comm.device_buffers)
        run = Run(asked, result.method, *hardware, self._monitor.seconds, notes)
        model = assemble_model(solution, q_variation, samples, options, self._preprocessing, run)
        return (
            replace(model, validation=validation, survey=survey) if validation or survey else model
        )


def assemble_model(
    solution: Solution,
    q_variation: Array | DeferredArray,
    samples: Samples,
    options: FitOptions,
    preprocessing: Preprocessing,
    run: Run,
) -> Model:
    """A model without validation or survey. Of `samples`, only the names are used."""
    y_names = samples.y_names
    if options.classes is not None and len(y_names or ()) != len(options.classes):
        prefix = f"{y_names[0]}=" if y_names else ""
        y_names = [f"{prefix}{label}" for label in options.classes]
    return Model(
        solution,
        q_variation,
        scale=options.scale,
        dpls=bool(options.dpls),
        x_names=list(samples.x_names) if samples.x_names else None,
        y_names=list(y_names) if y_names else None,
        single_response=samples.single_response,
        run=run,
        validation=None,
        survey=None,
        preprocessing=preprocessing if preprocessing.steps else None,
        missing=options.missing,
        classes=options.classes,
    )


def _has_bad_value(X: DataMatrix) -> bool:
    try:
        X.check_finite()
    except InputError:
        return True
    return False
