"""The commands and their options."""

import argparse
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import Any, NoReturn

from gpu_ppls import __version__
from gpu_ppls.errors import InputError
from gpu_ppls.io.options import MISSING_METHODS, ReadOptions
from gpu_ppls.matrix.problem import SCALES
from gpu_ppls.model.inference import MAX_DRAWS
from gpu_ppls.resampling.folds import ORDERS
from gpu_ppls.resampling.press import RULES
from gpu_ppls.training.planner import METHODS

_REPEATABLE: dict[str, Any] = {"action": "append", "default": []}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see `{self.prog} --help`)")


def parse_command_line(argv: Sequence[str] | None) -> argparse.Namespace:
    """The command line, whose `command` names the module that runs it."""
    parser = _Parser(
        prog="gpu-ppls", description="Exact PLS regression on CPUs, GPUs and MPI ranks."
    )
    parser.add_argument("--version", action="version", version=f"gpu-ppls {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, summary, add_options in (
        ("fit", "fit a model and save it", _add_fit_options),
        ("predict", "apply a model to new rows", _add_predict_options),
        (
            "evaluate",
            "compare a model's predictions with measured responses",
            _add_evaluate_options,
        ),
        ("show", "describe a model", _add_show_options),
        ("doctor", "check the devices and MPI, alone or under mpiexec", _add_doctor_options),
    ):
        add_options(commands.add_parser(name, help=summary, description=summary))
    return parser.parse_args(argv)


def create_read_options(args: argparse.Namespace) -> ReadOptions:
    """The options that are about the input files."""
    names = {field.name for field in fields(ReadOptions)}
    given = {name: value for name, value in vars(args).items() if name in names}
    return ReadOptions(**{k: tuple(v) if isinstance(v, list) else v for k, v in given.items()})  # type: ignore[arg-type]


def _create_integer_parser(minimum: int, maximum: int | None = None) -> Callable[[str], int]:
    def parse_integer(text: str) -> int:
        if not text.isdecimal() or int(text) < minimum:
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number, {minimum} or more")
        if maximum and int(text) > maximum:
            raise argparse.ArgumentTypeError(f"must be at most {maximum:,}, got {text}")
        return int(text)

    return parse_integer


def _parse_fold_count(text: str) -> int | str:
    return "loo" if text.lower() == "loo" else _create_integer_parser(2)(text)


def _parse_level(text: str) -> float:
    with suppress(ValueError):
        if 0 < float(text) < 1:
            return float(text)
    raise argparse.ArgumentTypeError(f"must be between 0 and 1, such as 0.95, got {text!r}")


def _add_fit_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "data", nargs="*", type=Path, help="one file, or several with consecutive blocks of rows"
    )
    add = parser.add_argument
    add("--demo", action="store_true", help="run the paper's experiment on generated data")
    add("-o", dest="output", type=Path, metavar="FILE", help="default: DATA's stem + .model.npz")
    add("--force", action="store_true", help="without -o, replace another response's model")
    _add_summary_options(parser)

    add = parser.add_argument_group("responses").add_argument
    _add_response_options(add)
    add(
        "--window",
        type=_create_integer_parser(1),
        metavar="W",
        help="predict a series from its last W values",
    )
    add(
        "--lags",
        type=_create_integer_parser(0),
        metavar="L",
        help="predict from every predictor at lags 0 to L",
    )
    add(
        "--classify",
        action="store_true",
        help="the response holds classes (default: if it is text)",
    )

    add = parser.add_argument_group("model").add_argument
    add(
        "-k",
        type=_create_integer_parser(1),
        help="factors; with validation, the most to try (default: chosen)",
    )
    add(
        "--scale",
        choices=SCALES,
        help="what to divide by its deviation; pareto divides X by its root (default: none)",
    )
    add(
        "--preprocess",
        metavar="STEP",
        help="snv, msc, detrend:ORDER, normalize, absorbance or "
        "savgol:WINDOW:ORDER:DERIVATIVE; repeatable, in order",
        **_REPEATABLE,
    )
    add(
        "--missing",
        choices=MISSING_METHODS,
        default="error",
        help="nipals fits through missing predictors",
    )
    add(
        "--max-missing",
        type=float,
        metavar="FRACTION",
        help="set aside predictors that are missing in more of the rows",
    )
    add("--weights", metavar="NAME", help="a column of row weights")
    add("--method", choices=("auto", *METHODS), default="auto", help="all give the same model")
    add("--dpls", action="store_true", help="approximate the eigenproblem of several responses")

    section = parser.add_argument_group("choosing k")
    add, add_grouping = section.add_argument, section.add_mutually_exclusive_group().add_argument
    add("--cv", type=_parse_fold_count, metavar="N|loo", help="folds (default without -k: 10)")
    add(
        "--cv-order",
        choices=ORDERS,
        help="how rows are assigned to folds (default: consecutive; for a series, forward)",
    )
    add(
        "--seed",
        type=_create_integer_parser(0),
        default=0,
        help="for random folds, permutations and resamples",
    )
    add_grouping("--groups", metavar="NAME", help="a column whose equal values stay in one fold")
    add_grouping("--no-groups", action="store_true", help="allow a repeated id in several folds")
    add("--validate", type=Path, metavar="FILE", help="a validation set, in place of folds")
    add("--validate-y", type=Path, metavar="FILE", help="its responses, if in a separate file")
    add("--validate-sheet", metavar="NAME", help="its sheet or array (default: --sheet)")
    add("--validate-y-sheet", metavar="NAME", help="the sheet or array of its responses")
    add("--select", choices=RULES, help="the rule (default: min)")

    add("--cv-predictions", type=Path, metavar="FILE", help="write the held-out predictions as CSV")

    section = parser.add_argument_group("testing the model")
    add, add_errors = section.add_argument, section.add_mutually_exclusive_group().add_argument
    add("--test", type=Path, metavar="FILE", help="a test set, which does not influence the model")
    add("--test-y", type=Path, metavar="FILE", help="its responses, if in a separate file")
    add("--test-sheet", metavar="NAME", help="its sheet or array (default: --sheet)")
    add("--test-y-sheet", metavar="NAME", help="the sheet or array of its responses")
    add(
        "--permutations",
        type=_create_integer_parser(1, MAX_DRAWS),
        metavar="N",
        help="run a permutation test",
    )
    add_errors(
        "--bootstrap",
        type=_create_integer_parser(2, MAX_DRAWS),
        metavar="N",
        help="store the coefficients' standard errors, from N resamples",
    )
    add_errors("--jackknife", action="store_true", help="store them, from the folds")

    _add_input_options(parser, "leave out rows with a missing predictor")
    _add_device_options(parser)


def _add_response_options(add: Callable[..., object]) -> None:
    add("-y", dest="responses", metavar="NAME", help="a response column; repeatable", **_REPEATABLE)
    add(
        "--y-file",
        dest="y_files",
        type=Path,
        metavar="FILE",
        help="responses; repeatable",
        **_REPEATABLE,
    )
    add("--y-sheet", metavar="NAME", help="the responses' sheet or array, in --y-file or DATA")
    add("--y-id", metavar="NAME", help="the id column of --y-file, if it has another name")
    add("--by-position", action="store_true", help="pair --y-file's rows in order, not by id")
    add(
        "--exclude",
        metavar="ID",
        help="leave out the rows with this id, or this row number; repeatable",
        **_REPEATABLE,
    )


def _add_summary_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--json", action="store_true", help="print the summary as one JSON object")
    add("--report", type=Path, metavar="FILE", help="write a self-contained HTML report")


def _add_model_and_data(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path)
    parser.add_argument("data", nargs="+", type=Path)
    parser.add_argument("-k", type=_create_integer_parser(0), help="use only the first K factors")


def _add_evaluate_options(parser: argparse.ArgumentParser) -> None:
    _add_model_and_data(parser)
    _add_summary_options(parser)
    _add_response_options(parser.add_argument_group("responses").add_argument)
    _add_input_options(parser, "leave out rows with a missing predictor")
    _add_device_options(parser)


def _add_predict_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    _add_model_and_data(parser)
    add("--diagnostics", action="store_true", help="add T2 and Q, their limits and an alarm")
    add("--scores", action="store_true", help="add each row's scores")
    add("--opls", action="store_true", help="add each row's OPLS scores")
    add(
        "--interval",
        type=_parse_level,
        metavar="LEVEL",
        help="add prediction intervals, such as 0.95",
    )
    add(
        "--contributions",
        type=Path,
        metavar="FILE",
        help="write each predictor's part in T2 and Q as CSV",
    )
    add(
        "--horizon",
        type=_create_integer_parser(1),
        metavar="H",
        help="forecast the H values after the end of a series",
    )
    add("-o", dest="output", type=Path, metavar="FILE", help="default: standard output")
    _add_input_options(parser, "give rows with a missing predictor an empty prediction")
    _add_device_options(parser)


def _add_show_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", type=Path)
    _add_summary_options(parser)
    add(
        "--coefficients",
        type=Path,
        metavar="FILE",
        help="write the coefficients, VIP and any standard errors as CSV",
    )
    add("--selectivity-ratio", action="store_true", help="add it to --coefficients")
    add("--opls", type=Path, metavar="FILE", help="write the OPLS weights and loadings as CSV")
    parser.set_defaults(device="cpu")


def _add_doctor_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    _add_device_options(parser)


def _add_input_options(parser: argparse.ArgumentParser, drop_missing: str) -> None:
    add = parser.add_argument_group("input files").add_argument
    add("--rows", type=_create_integer_parser(1), metavar="N", help="use only the first N rows")
    add("--id", metavar="NAME", help="the column that labels the rows")
    add(
        "-x",
        dest="predictors",
        metavar="NAME|FIRST:LAST",
        help="use only these predictors; repeatable",
        **_REPEATABLE,
    )
    add("--drop", metavar="NAME|FIRST:LAST", help="leave columns out; repeatable", **_REPEATABLE)
    add("--keep", metavar="NAME", help="use a column that is set aside", **_REPEATABLE)
    add(
        "--na-values",
        metavar="WORD",
        help="another word or number for a missing value; repeatable",
        **_REPEATABLE,
    )
    add("--drop-missing", action="store_true", help=drop_missing)
    add("--sheet", metavar="NAME", help="which sheet or data set")
    add("--transpose", action="store_true", help="the samples are in columns")
    add("--header", action=argparse.BooleanOptionalAction, help="whether line 1 holds names")
    add("--decimal", metavar=".|,", help="the decimal mark, if it is ambiguous")
    add("--encoding", metavar="NAME", help="of the text files, such as cp1251 or shift_jis")
    add("--separator", metavar="SEP", help="',', ';', '|', tab or space, if it is ambiguous")


def _add_device_options(parser: argparse.ArgumentParser) -> None:
    section = parser.add_argument_group("device (default: a GPU, if usable and the job repays it)")
    add = section.add_mutually_exclusive_group().add_argument
    add("--cpu", dest="device", action="store_const", const="cpu", help="use no GPU")
    add("--device", type=_parse_gpu_index, metavar="N", help="use GPU N")
    add(
        "--device-per-rank",
        dest="device",
        action="store_const",
        const="per-rank",
        help="give each rank the GPU with its index on the node",
    )
    parser.set_defaults(device="auto")


def _parse_gpu_index(text: str) -> str:
    # argparse passes a default through here too.
    return text if text == "auto" else f"cuda:{_create_integer_parser(0)(text)}"
