"""What a fit is asked to do, and the checks that all ranks ask the same of matching data."""

from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

import numpy as np

from gpu_ppls.backends.selection import check_device_name
from gpu_ppls.distributed import Communicator
from gpu_ppls.errors import InputError
from gpu_ppls.matrix.inputs import Samples
from gpu_ppls.matrix.problem import SCALES
from gpu_ppls.resampling.folds import FoldSpec
from gpu_ppls.resampling.press import RULES
from gpu_ppls.rows import Array
from gpu_ppls.training.planner import METHODS, ExecutionPlan

MISSING_RULES = ("error", "nipals")

_SHARED_OPTIONS = "n_components scale method dpls select survey keep_predictions preprocess missing"


@dataclass(frozen=True)
class FitOptions:
    """With validation, `n_components` is the most to try, and None looks as far as it helps."""

    n_components: int | None
    scale: str = "none"
    method: str = "auto"
    dpls: bool = False
    device: str = "auto"
    folds: FoldSpec | None = None
    select: str = "min"
    survey: bool = False
    keep_predictions: bool = False  # of every held-out row
    preprocess: tuple[str, ...] = ()  # as `parse_steps` gives them
    segment_starts: tuple[int, ...] = ()  # the columns that follow a gap in the axis
    missing: str = "error"
    classes: Array | None = None  # the label that each response indicates, for PLS-DA
    plan: ExecutionPlan | None = None  # replaces the planner's

    def check(self) -> None:
        """Refuse what could not work on any data."""
        k = self.n_components
        if k is not None and not (is_integer(k) and k >= 1):
            raise InputError(f"n_components must be a whole number, 1 or more, not {k!r}")
        choices = {
            "scale": SCALES,
            "method": ("auto", *METHODS),
            "select": RULES,
            "missing": MISSING_RULES,
        }
        for name, allowed in choices.items():
            value = getattr(self, name)
            if not isinstance(value, str) or value not in allowed:
                raise InputError(f"{name} must be one of {', '.join(allowed)}, not {value!r}")
        for name in ("dpls", "survey", "keep_predictions"):
            if getattr(self, name) not in (False, True):
                raise InputError(f"{name} must be True or False, not {getattr(self, name)!r}")
        check_device_name(self.device)
        if self.folds:
            self.folds.check()


def is_integer(value: object) -> bool:
    """Whether this is an integer, and not a truth value."""
    return isinstance(value, Integral) and not isinstance(value, bool)


def check_agreement(
    samples: Samples, options: FitOptions, comm: Communicator
) -> tuple[Samples, FitOptions, list[int]]:
    """Compare the ranks. Gives each one's row count, and the columns to a rank that has no rows."""
    n, m = samples.X.shape
    folds = options.folds
    settings = {name: getattr(options, name) for name in _SHARED_OPTIONS.split()}
    settings["folds"] = folds and (folds.count, folds.order, folds.seed, folds.splits is not None)
    data = {
        "the number of columns of X": m,
        "the number of responses": samples.Y.shape[1],
        "the names of X's columns": samples.x_names and tuple(samples.x_names),
        "the names of the responses": samples.y_names and tuple(samples.y_names),
        "whether y is a vector": samples.single_response,
        "whether rows have weights": samples.weights is not None,
        "whether rows have fold labels": bool(folds and folds.labels is not None),
    }
    weighted_count = n if samples.weights is None else int(np.count_nonzero(samples.weights))
    by_rank = comm.allgather((n, weighted_count, settings, data))
    counts = [rows for rows, *_ in by_rank]
    if not any(counts):
        raise InputError("X has no rows")
    _get_common_values({rank: values[2] for rank, values in enumerate(by_rank)})
    common = _get_common_values(
        {rank: values[3] for rank, values in enumerate(by_rank) if values[0]}
    )
    m, l, x_names, y_names, single, weighted, labelled = common.values()
    if not m or not l:
        raise InputError("y has no columns" if m else "X has no columns")
    usable = sum(values[1] for values in by_rank)
    if usable < 2:
        rows = "rows whose weight is not zero" if weighted else "rows"
        raise InputError(f"a fit needs at least 2 {rows}, and there is {usable}")
    if not n:
        samples = replace(
            samples,
            X=np.empty((0, m)),
            Y=np.empty((0, l)),
            weights=np.empty(0) if weighted else None,
            x_names=x_names,
            y_names=y_names,
            single_response=single,
        )
        if folds:
            options = replace(
                options, folds=replace(folds, labels=np.empty(0) if labelled else None)
            )
    return samples, options, counts


def _get_common_values(by_rank: dict[int, dict[str, Any]]) -> dict[str, Any]:
    (first, expected), *others = by_rank.items()
    for rank, values in others:
        for name, value in expected.items():
            other = values[name]
            if other == value:
                continue
            if isinstance(value, tuple) and isinstance(other, tuple) and len(value) == len(other):
                value, other = next((a, b) for a, b in zip(value, other, strict=True) if a != b)
            raise InputError(
                f"the ranks disagree on {name}: {value!r:.60} on rank {first}, "
                f"{other!r:.60} on rank {rank}"
            )
    return expected
