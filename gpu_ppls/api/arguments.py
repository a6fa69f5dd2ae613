"""Turn the arguments that all fitting functions share into `Samples` and `FitOptions`."""

import re
from collections.abc import Iterator, Sequence, Sized
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import Any, NamedTuple, TypedDict

import numpy as np

from gpu_ppls.backends.selection import is_on_gpu, to_host
from gpu_ppls.distributed import Communicator, wrap_communicator
from gpu_ppls.errors import InputError
from gpu_ppls.matrix.inputs import Samples, as_real_array, check_row_count, create_samples
from gpu_ppls.matrix.labels import check_row_labels, drop_index_columns
from gpu_ppls.matrix.preprocessing import parse_steps
from gpu_ppls.resampling.folds import FoldSpec, is_missing_label
from gpu_ppls.resampling.splits import holds_splits
from gpu_ppls.rows import Array
from gpu_ppls.training.options import FitOptions, is_integer

_MAX_CLASSES = 1000
_MISSING_REMEDY = (
    'Remove that row, or pass missing="nipals" to a gpu_ppls function to fit the observed cells'
)


class FitKeywords(TypedDict, total=False):
    """The keywords of `fit`."""

    scale: str
    method: str
    dpls: bool
    preprocess: str | Sequence[str] | None
    segment_starts: Sequence[int]
    missing: str
    sample_weight: Any
    device: str
    comm: Any
    survey: bool


class Arguments(NamedTuple):
    samples: Samples
    options: FitOptions
    comm: Communicator


def create_options(n_components: Any, keywords: FitKeywords) -> FitOptions:
    """The keywords that are not about the rows. An unknown one is a TypeError, as in Python."""
    if unknown := keywords.keys() - FitKeywords.__annotations__:
        raise TypeError(f"got an unexpected keyword argument {unknown.pop()!r}")
    given: dict[str, Any] = {
        k: v for k, v in keywords.items() if k not in ("sample_weight", "comm")
    }
    if "preprocess" in given:
        given["preprocess"] = parse_steps(given["preprocess"])
    starts = given.pop("segment_starts", ())
    return FitOptions(n_components, **given, segment_starts=tuple(np.ravel(starts).tolist()))


def check_has_components(n_components: Any) -> None:
    if n_components is None:
        raise InputError("n_components is None: give a number, or let cross_validate choose")


@contextmanager
def parse_arguments(
    X: Any,
    y: Any,
    n_components: Any,
    keywords: FitKeywords,
    classify: bool | None = False,
    **labels: Any,
) -> Iterator[Arguments]:
    """The caller's block runs inside the agreement too, so that all ranks raise together.

    `labels` are the other arguments that may have one entry for each row. With `classify` None,
    y holds class labels if it is text.
    """
    with closing(wrap_communicator(keywords.get("comm"))) as comm, comm.propagate_errors():
        options, weights, responses = (
            create_options(n_components, keywords),
            keywords.get("sample_weight"),
            y,
        )
        if classify is None:
            classify = any(comm.allgather(_holds_words(y)))
        if classify:
            row_count = (
                0 if X is None else len(X if isinstance(X, Sized) else as_real_array(X, "X"))
            )
            classes, responses = _encode_labels(y, row_count, comm)
            options, X = replace(options, classes=classes), np.empty((0, 0)) if X is None else X
        try:
            samples = create_samples(X, responses, weights)
        except InputError as error:
            if str(error).startswith("y at") and _holds_words(responses):
                raise InputError(f"{error}. If y holds class labels, use fit_classifier") from None
            raise
        if classify and isinstance(name := getattr(y, "name", None), str):
            samples = replace(samples, y_names=[f"{name}={label}" for label in classes])
        check_row_labels(X=X, y=y, sample_weight=weights, **labels)
        try:
            yield Arguments(samples, options, comm)
        except InputError as error:
            if re.fullmatch("X at .* is NaN", str(error)):
                error.add_note(_MISSING_REMEDY)
            raise


def parse_labels(labels: Any, name: str, row_count: int) -> Array:
    """One label of any type for each row, on the host."""
    labels = to_host(drop_index_columns(labels))
    try:
        array = np.asarray(labels, object if isinstance(labels, list) else None)
    except ValueError:
        hint = ": put a single (train, test) pair in a list" if name == "folds" else ""
        raise InputError(
            f"{name} must have one entry for each of X's {row_count} rows{hint}"
        ) from None
    return check_row_count(array, name, row_count)


def _holds_words(y: Any) -> bool:
    """Whether y has text that is not a number, and so holds class labels."""
    if y is None or is_on_gpu(y) or getattr(getattr(y, "dtype", None), "kind", "O") not in "OUST":
        return False
    values = np.asarray(y, object)
    try:
        for value in dict.fromkeys(value for value in values.flat if isinstance(value, str)):
            float(value)
    except ValueError:
        return values.size == len(values)
    return False


def _encode_labels(labels: Any, row_count: int, comm: Communicator) -> tuple[Array, Array]:
    """Collective: the sorted classes of all ranks, and this rank's (n, l) indicators."""
    labels = parse_labels([] if labels is None else labels, "labels", row_count)
    values = labels.tolist()
    try:
        own = dict.fromkeys(values)
        for label in filter(is_missing_label, own):
            row = next(row for row, value in enumerate(values) if value is label)
            raise InputError(f"labels at row {row} is missing")
        if len(own) > _MAX_CLASSES:
            raise InputError(
                f"labels has {len(own):,} distinct values, and the limit is {_MAX_CLASSES:,} "
                "classes: for a measured response, use fit or cross_validate"
            )
        by_rank = comm.allgather((list(own), labels.dtype, row_count))
        names = sorted({label for theirs, _, _ in by_rank for label in theirs})
    except TypeError as error:
        raise InputError(f"labels must be all numbers or all text: {error}") from None
    if len(names) < 2:
        raise InputError(f"classification needs at least 2 classes, and labels has {len(names)}")
    total_rows = sum(count for _, _, count in by_rank)
    if 2 * len(names) > total_rows and any(isinstance(x, float) and x % 1 for x in names):
        raise InputError(
            f"labels has {len(names):,} distinct values in {total_rows:,} rows, and some are "
            "fractional: for a measured response, use fit or cross_validate"
        )
    index = {label: position for position, label in enumerate(names)}
    indicators = np.zeros((row_count, len(names)))
    indicators[np.arange(row_count), [index[label] for label in values]] = 1
    dtype = np.result_type(*(dtype for theirs, dtype, _ in by_rank if theirs))
    return np.array(names, None if dtype.kind == "O" else dtype), indicators


def parse_folds(
    folds: Any, groups: Any, order: str, seed: int, arguments: Arguments, needs_groups: bool = False
) -> FoldSpec:
    """`needs_groups` says that `groups` has another use, and so may accompany fold labels."""
    n, is_stratified = len(arguments.samples.Y), arguments.options.classes is not None
    grouping = None if groups is None else parse_labels(groups, "groups", n)
    if isinstance(folds, type):
        raise InputError(f"folds is the class {folds.__name__}: pass an instance of it")
    if not isinstance(folds, str) and holds_splits(folds):
        if order != "consecutive":
            raise InputError(f"order={order!r} does not apply to a splitter or to given splits")
        # Listing the splits of these two would take n² steps.
        name = type(folds).__name__
        if name != "LeaveOneOut" and (name != "LeaveOneGroupOut" or (grouping is None and n)):
            return FoldSpec(None, grouping, splits=folds, is_stratified=is_stratified)
        folds = "loo"
    if is_integer(folds) or (isinstance(folds, str) and folds == "loo"):
        count = int(folds) if is_integer(folds) else None
        return FoldSpec(count, grouping, order, seed, is_stratified=is_stratified and bool(count))
    if isinstance(folds, str) or not hasattr(folds, "__len__"):
        raise InputError(
            "folds must be a count, 'loo', one label per row, a splitter or (train, test) pairs, "
            f"not {folds!r}"
        )
    if groups is not None and not needs_groups:
        raise InputError("give groups with a count of folds, or labels as folds, but not both")
    return FoldSpec(None, parse_labels(folds, "folds", n), order, seed)
