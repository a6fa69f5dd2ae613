"""One fit from start to end, as both the Python API and the command line run it."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from gpu_ppls.backends.selection import to_host
from gpu_ppls.distributed import Communicator
from gpu_ppls.matrix.batch import NO_ROWS, Batch
from gpu_ppls.matrix.inputs import Samples
from gpu_ppls.matrix.shard import Shard
from gpu_ppls.model.intervals import compute_residual_quantiles
from gpu_ppls.model.job import Job
from gpu_ppls.model.model import Model
from gpu_ppls.model.records import Validation
from gpu_ppls.pls.nipals import truncate_nipals
from gpu_ppls.pls.solution import Solution
from gpu_ppls.progress import Monitor
from gpu_ppls.resampling.fitted import describe_solution
from gpu_ppls.resampling.folds import Folds, FoldSpec
from gpu_ppls.resampling.predictions import HeldOutPredictions
from gpu_ppls.resampling.press import ErrorCollector, ErrorCurve
from gpu_ppls.resampling.splits import Splits
from gpu_ppls.rows import Array
from gpu_ppls.training.incomplete import describe_incomplete
from gpu_ppls.training.options import FitOptions

_EDGE_WIDTH = 3  # a minimum among so many last factors may be a dip in a curve that still falls


class FitResult(NamedTuple):
    model: Model
    predictions: HeldOutPredictions | None  # of this rank's rows, with `keep_predictions`


def fit_model(
    samples: Samples,
    options: FitOptions,
    comm: Communicator,
    monitor: Monitor,
    test: Samples | None = None,
) -> Model:
    """`fit_and_validate`'s model."""
    return fit_and_validate(samples, options, comm, monitor, test).model


def fit_and_validate(
    samples: Samples,
    options: FitOptions,
    comm: Communicator,
    monitor: Monitor,
    test: Samples | None = None,
) -> FitResult:
    """Fit, and choose k by the folds or on `test`. Call it inside `comm.propagate_errors()`."""
    job = Job(samples, options, comm, monitor)
    folds, k, test_shard = job.create_folds(), job.initial_k, None
    with job.open(folds):
        if not (folds or test):
            return FitResult(job.create_model(job.train(k, None)), None)
        while True:
            collector = _create_collector(job.shard, folds, k, options) if folds else None
            result = job.train(k, collector)
            solution = result.solution
            if test:
                test_shard = test_shard or job.create_test_shard(test)
                collector = _validate_on_test(test_shard, solution, options)
            assert collector
            curve = collector.finish(solution)
            is_at_edge = curve.select("min", solution.y_scale) > k - _EDGE_WIDTH
            if not is_at_edge or k == job.max_k or solution.k < k:
                break
            k = min(2 * k, job.max_k)

        best = curve.select(options.select, solution.y_scale)
        truncate = truncate_nipals if result.method == "nipals" else Solution.truncate
        validated = (test or job.samples, test_shard or job.shard)
        validation = _describe_validation(curve, job, folds, *validated)
        survey_parts: dict[str, Any] = {
            "held_out": (curve.sample.rows, curve.sample.values[:, best])
        }
        if test and test_shard:
            survey_parts = {"validation_set": (test_shard, test.get_labels)}
        result = replace(result, solution=truncate(solution, best))
        return FitResult(
            job.create_model(result, validation, best, **survey_parts), curve.predictions
        )


def _create_collector(
    shard: Shard, folds: Folds | Splits | None, k: int, options: FitOptions
) -> ErrorCollector:
    return ErrorCollector(shard, folds, k, options.keep_predictions, options.classes is not None)


def _validate_on_test(test: Shard, solution: Solution, options: FitOptions) -> ErrorCollector:
    """The paper's PRESS: errors on an independent set of rows."""
    collector = _create_collector(test, None, solution.k, options)
    describe = describe_incomplete if options.missing == "nipals" else describe_solution
    fitted = describe(solution, test, Batch((0,), [slice(0, test.shape[0])], NO_ROWS))
    with test.monitor.phase("validation"), np.errstate(invalid="ignore", over="ignore"):
        if not np.isfinite((measured := collector.measure(fitted)).sums).all():
            test.raise_value_error()
        collector.collect([measured])
    return collector


def _describe_validation(
    curve: ErrorCurve, job: Job, folds: Folds | Splits | None, samples: Samples, shard: Shard
) -> Validation:
    """`samples` and `shard` hold the validated rows."""
    spec, (rows, weights, values) = job.options.folds, curve.sample
    description = f"a validation set of {curve.count:,} rows"
    if spec and folds:
        description = _describe_folds(spec, folds, job.total_rows)
    measured = shard.device.download(shard.Y[:, : values.shape[2]][shard.device.upload(rows)])
    residuals = (shard.comm.concatenate(A) for A in (measured[:, None] - values, weights))
    return Validation(
        curve.press,
        curve.weight,
        description,
        job.options.select,
        is_validation_set=not folds,
        squares=curve.squares,
        distances=curve.distances,
        residual_quantiles=compute_residual_quantiles(*residuals),
        confusion=curve.confusion,
        baseline_rmse=_compute_baseline(samples, folds, shard.comm),
    )


def _describe_folds(spec: FoldSpec, folds: Folds | Splits, total_rows: int) -> str:
    count = len(folds)
    if isinstance(folds, Folds) and count == total_rows:
        return "leave-one-out"
    if spec.splits is not None:
        return f"{count} given splits"
    if spec.count is None and spec.order != "forward":
        return f"{count} folds, one for each group"
    grouped = " of whole groups" if spec.labels is not None else ""
    stratified = " stratified" if spec.is_stratified and spec.order != "forward" else ""
    return f"{count} {spec.order}{stratified} folds{grouped}"


def _compute_baseline(
    samples: Samples, folds: Folds | Splits | None, comm: Communicator
) -> Array | None:
    """Collective: the error of repeating a series' last value, on the validated rows."""
    sums = np.zeros((2, samples.Y.shape[1]))
    if samples.last_values is not None and len(samples.Y):
        weights = folds.test_counts if isinstance(folds, Splits) else np.ones(len(samples.Y))
        weights = weights if samples.weights is None else weights * samples.weights
        errors = to_host(samples.Y) - samples.last_values.reshape(samples.Y.shape)
        sums = np.array([weights @ np.nan_to_num(errors) ** 2, weights @ np.isfinite(errors)])
    squares, weight = sum(comm.allgather(sums))  # type: ignore[misc]
    return np.sqrt(squares / weight) if weight.all() else None
