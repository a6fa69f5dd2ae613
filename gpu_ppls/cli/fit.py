"""`gpu-ppls fit`."""

import re
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from gpu_ppls.api.display import ProgressDisplay, notice
from gpu_ppls.cli import demo
from gpu_ppls.cli.accuracy import evaluate_dataset, summarize_baseline
from gpu_ppls.cli.arguments import create_read_options
from gpu_ppls.cli.datasets import create_samples, describe_left_out
from gpu_ppls.cli.fit_options import create_fit_options, create_fold_spec, resolve_options
from gpu_ppls.cli.input_guard import guard_inputs
from gpu_ppls.cli.outputs import check_outputs, write_report
from gpu_ppls.cli.overwriting import check_is_refit, lock_default_output
from gpu_ppls.cli.rank_output import open_spool, spool_rows, write_in_rank_order
from gpu_ppls.cli.refits import add_inference
from gpu_ppls.cli.scaling import suggest_scaling
from gpu_ppls.cli.scoring import RowScorer
from gpu_ppls.cli.summary import create_summary, summarize_classes
from gpu_ppls.cli.summary_text import print_summary
from gpu_ppls.distributed import Communicator
from gpu_ppls.errors import InputError
from gpu_ppls.io import (
    Dataset,
    ReadOptions,
    check_finite_predictors,
    csv_header,
    dataset_from_series,
    read_test,
    read_training,
    read_validation,
)
from gpu_ppls.model.evaluation import attach_test_rows
from gpu_ppls.model.fitting import FitResult, fit_and_validate
from gpu_ppls.model.serialization import get_survey_path
from gpu_ppls.progress import Monitor
from gpu_ppls.rows import Array

_SERIES_NOTE = (
    "resampling treats rows as independent, and those of a series are not: p-values and standard "
    "errors may be too small"
)


def run(args: Namespace, comm: Communicator) -> int:
    """Read, fit, test, save and summarise."""
    may_overwrite = args.force or args.output
    resolve_options(args)
    read_options = create_read_options(args)
    held_out_paths = (args.validate, args.validate_y, args.test, args.test_y)
    inputs = [*args.data, *args.y_files, *filter(None, held_out_paths)]
    survey_path = None
    if comm.rank == 0:
        survey_path = get_survey_path(args.output)
        outputs = {
            "-o": (args.output, ".npz"),
            "the survey file": (survey_path, None),
            "--cv-predictions": (args.cv_predictions, ".csv"),
            "--report": (args.report, ".html"),
        }
        check_outputs(outputs, inputs)

    with (
        nullcontext() if may_overwrite else lock_default_output(args.output, comm),
        ProgressDisplay(visible=comm.rank == 0) as monitor,
        guard_inputs(inputs, comm) as check,
    ):
        with monitor.phase("load"):
            data, validation, test = _read_datasets(args, read_options, comm)
        check()
        if not may_overwrite:
            check_is_refit(args.output, data, comm)
        with _explain_missing_predictors(data, read_options, comm):
            (model, predictions), results = _fit_datasets(args, data, validation, comm, monitor)
        if test:
            with monitor.phase("test"):
                scorer = RowScorer(model, None, args.device, comm)
                evaluation, results["test_metrics"] = evaluate_dataset(scorer, test, comm, monitor)
            model = attach_test_rows(model, evaluation)
        if not (args.scale or args.window or args.preprocess):
            data.notes += suggest_scaling(data, model.solution.x_mean, comm)
        check()
        if comm.rank == 0:
            with monitor.phase("save"):
                model.save(args.output)
        if args.cv_predictions:
            assert predictions
            values = predictions.compute(model.run.asked)
            _write_held_out(values, validation or data, args.cv_predictions, comm)
        if args.report and comm.rank == 0:
            monitor.begin("report")
            write_report(args.report, model, args.output.name)

    if comm.rank == 0:
        for note in (*data.notes, *model.run.actionable_notes):
            notice(f"note: {note}")
        exclusions = {"set_aside": data.set_aside, "rows_left_out": data.left_out}
        paths = {"model_file": str(args.output), "survey_file": survey_path and str(survey_path)}
        print_summary(create_summary(model) | results | exclusions | paths, args.json)
        for path in filter(None, (args.cv_predictions, args.report)):
            notice(f"wrote {path}")
    return 0


def _read_datasets(
    args: Namespace, options: ReadOptions, comm: Communicator
) -> tuple[Dataset, Dataset | None, Dataset | None]:
    """The training, validation and test sets. The first collects the notes of all."""
    if args.demo:
        series = demo.particle_series(args.rows or demo.VALUES)
        data = dataset_from_series(series, args.window, comm, "position")
    else:
        data = read_training(args.data, options, comm)
    validation = test = None
    if args.validate:
        validation = read_validation(data, options, comm)
        data.notes += validation.notes + describe_left_out(validation, args.validate)
    if args.test:
        # Test metrics are unweighted, so the file need not have the weights.
        drop = (*options.drop, *filter(None, [options.weights]))
        test = read_test(data, replace(options, weights=None, drop=drop), comm)
        data.notes += test.notes
    return data, validation, test


@contextmanager
def _explain_missing_predictors(
    data: Dataset, options: ReadOptions, comm: Communicator
) -> Iterator[None]:
    """Binary files are not scanned for NaN until a fit finds one. Then the error gives remedies."""
    comm.allgather(None)  # a rank's earlier failure must not reach the others in the nested scope
    try:
        with comm.propagate_errors():
            yield
    except InputError as error:
        if match := re.fullmatch(r"(rank \d+: )?.* is NaN", str(error)):
            try:
                check_finite_predictors(data, options, comm)
            except InputError as explained:
                raise InputError(f"{match[1] or ''}{explained}") from None
        raise


def _fit_datasets(
    args: Namespace, data: Dataset, validation: Dataset | None, comm: Communicator, monitor: Monitor
) -> tuple[FitResult, dict[str, Any]]:
    """Return the model with its held-out predictions, and the results that it does not store."""
    options, samples = create_fit_options(args, data, comm), create_samples(data, args.is_series)
    validation_samples = create_samples(validation, args.is_series) if validation else None
    model, predictions = fit_and_validate(samples, options, comm, monitor, validation_samples)
    id_name = data.id_name if data.named else None
    model = replace(model, window=args.window, lags=args.lags, id_name=id_name)

    results = {} if model.validation else summarize_baseline(data, comm)
    needs_held_out = not model.validation and (args.cv_predictions or data.classes)
    needs_inference = args.permutations or args.bootstrap or args.jackknife
    if not options.folds and (needs_held_out or needs_inference):
        options = replace(options, folds=create_fold_spec(args, data, comm), survey=False)
    if needs_held_out:  # with -k alone, the folds do not select k
        with monitor.enclose("validation"):
            validated, predictions = fit_and_validate(samples, options, comm, monitor)
        assert validated.validation
        results |= summarize_classes(validated.validation, args.k)
    if needs_inference:
        model = add_inference(model, samples, options, args, comm, monitor)
        data.notes += [_SERIES_NOTE] * args.is_series
    return FitResult(model, predictions), results


def _write_held_out(values: Array, data: Dataset, path: Path, comm: Communicator) -> None:
    """Collective. Rows may have been left out, so those without ids get their numbers."""
    ids = data.row_number(np.arange(len(values))) if data.ids is None else data.ids
    names = [f"indicator_{label}" for label in data.classes] if data.classes else data.y_names
    with open_spool() as spool:
        spool_rows(spool, [ids, values])
        id_name = "row" if data.ids is None else data.id_name or "id"
        write_in_rank_order(spool, csv_header([id_name, *names]), path, comm)
