"""From `fit`'s arguments to the engine's options."""

from argparse import Namespace
from pathlib import Path

import numpy as np

from gpu_ppls.cli import demo
from gpu_ppls.distributed import Communicator
from gpu_ppls.errors import InputError
from gpu_ppls.io import Dataset, group_replicates
from gpu_ppls.matrix.preprocessing import parse_steps
from gpu_ppls.resampling.folds import FoldSpec
from gpu_ppls.training.options import FitOptions

_DEFAULT_FOLDS = 10
_WHOLE_ROW_STEPS = ("snv", "msc", "normalize")


def resolve_options(args: Namespace) -> None:
    """Refuse options that contradict each other, and fill in those that follow from others."""
    if args.demo:
        columns = args.responses or args.groups or args.weights or args.predictors
        if args.data or args.y_files or columns or args.exclude:
            raise InputError("--demo makes its own data: give it no files or columns")
        args.window = args.window or demo.WINDOW
    elif not args.data:
        raise InputError("give a data file, or try --demo (see `gpu-ppls fit --help`)")
    args.preprocess = parse_steps(args.preprocess)
    args.is_series = bool(args.window) or args.lags is not None
    if args.lags and (step := next((s for s in args.preprocess if s in _WHOLE_ROW_STEPS), None)):
        raise InputError(
            f"--preprocess {step} does not apply to --lags {args.lags}: it would treat the spectra "
            f"of {args.lags + 1} rows as one. Apply it to the file first, or remove either option"
        )
    _check_held_out_sets(args)
    if args.jackknife and args.cv_order == "forward":
        raise InputError("--jackknife does not apply to --cv-order forward: use --bootstrap")
    if not (args.cv or args.groups or args.validate):
        uses_folds = args.permutations or args.jackknife or args.cv_predictions or args.classify
        if args.k and (args.select or (args.cv_order and not uses_folds)):
            raise InputError(
                "-k alone fits exactly that many factors: add --cv to choose among them"
            )
        if args.demo and not (args.cv_order or args.select):
            args.k = args.k or args.window
    if not args.output:
        name = "demo" if args.demo else args.data[0].absolute().name
        args.output = Path(f"{Path(name.removesuffix('.gz')).stem}.model.npz")


def _check_held_out_sets(args: Namespace) -> None:
    unused = args.cv or args.cv_order or (args.groups and not args.bootstrap)
    if args.validate and unused and not (args.permutations or args.jackknife):
        raise InputError("--validate takes the place of folds: drop --cv, --cv-order and --groups")
    if (args.validate_y or args.validate_sheet) and not args.validate:
        raise InputError("--validate-y and --validate-sheet need --validate")
    if args.validate_y and args.window:
        raise InputError("--window predicts a series from itself: drop --validate-y")
    for name in ("validate", "test"):
        if args.sheet and not vars(args)[f"{name}_sheet"] and vars(args)[name] in args.data:
            raise InputError(f"--{name} names the training sheet: choose one with --{name}-sheet")


def create_fold_spec(args: Namespace, data: Dataset, comm: Communicator) -> FoldSpec:
    """Collective. Repeated ids become the groups of `data`, except in a series."""
    if not (args.no_groups or args.is_series):
        group_replicates(data, None if args.cv == "loo" else args.cv, comm)
    count = None if args.cv == "loo" else args.cv or _DEFAULT_FOLDS
    order = args.cv_order or ("forward" if args.is_series and count else "consecutive")
    return FoldSpec(
        count,
        data.groups,
        order,
        args.seed,
        option="--cv",
        at_most=not args.cv,
        is_stratified=data.classes is not None,
    )


def create_fit_options(args: Namespace, data: Dataset, comm: Communicator) -> FitOptions:
    """Collective. The options have folds if those select k."""
    has_folds = not args.validate and (args.cv or args.groups or not args.k)
    return FitOptions(
        args.k,
        args.scale or "none",
        args.method,
        args.dpls,
        args.device,
        create_fold_spec(args, data, comm) if has_folds else None,
        args.select or "min",
        survey=True,
        keep_predictions=bool(args.cv_predictions),
        preprocess=args.preprocess,
        segment_starts=data.segment_starts,
        missing=args.missing,
        classes=None if data.classes is None else np.array(data.classes),
    )
