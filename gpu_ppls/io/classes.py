"""Read a response of class labels as 0/1 indicator columns. The functions are collective."""

import unicodedata
from collections.abc import Iterable, Sequence

import numpy as np

from gpu_ppls.errors import InputError
from gpu_ppls.io.cells import NumberFormat, is_number, parse_any_number
from gpu_ppls.io.columns import DATES, TEXT, classify_cells
from gpu_ppls.io.dataset import Dataset
from gpu_ppls.io.options import ReadOptions
from gpu_ppls.io.responses import RowFields
from gpu_ppls.io.roles import ColumnRoles
from gpu_ppls.io.sentinels import parse_sentinels
from gpu_ppls.io.table import ColumnSelection
from gpu_ppls.names import format_names
from gpu_ppls.rows import Array

MAX_CLASS_COUNT = 1000
_SAMPLE_ROWS = 1000


def detect_classes(roles: ColumnRoles, options: ReadOptions) -> bool:
    """Whether the response holds classes: with --classify, or if it is text."""
    files, kinds = roles.files, roles.files.columns.labels
    is_text = any(kinds.get(column) == TEXT for column in roles.responses)
    if len(roles.responses) > 1:
        if options.classify or is_text:
            cause = "--classify" if options.classify else "a response of text, which holds classes,"
            raise InputError(
                f"{cause} must be used with one response, not {len(roles.responses):,} "
                f"({format_names(roles.get_response_names())}): choose one with -y"
            )
        return False
    if options.classify or is_text or kinds.get(roles.responses[0], DATES) == DATES:
        return options.classify or is_text
    # The column was set aside by its name or as another array, which hides its content.
    rows = slice(0, min(files.n_rows, _SAMPLE_ROWS))
    [cells] = files.read(rows, ColumnSelection(labels=roles.responses)).labels
    return classify_cells(cells.tolist(), NumberFormat(na_values=options.na_values)) == TEXT


def _parse_label(label: str) -> float | str:
    """Return a label's number or its NFC form, so that 1 and 1.0, or two forms of é, are equal."""
    value = parse_any_number(label)
    return value if value is not None and is_number(label) else unicodedata.normalize("NFC", label)


def _find_missing_labels(
    labels: set[str], classes: Sequence[str], options: ReadOptions
) -> set[str]:
    """Return the labels that stand for a missing value."""
    number_format, sentinels = NumberFormat(na_values=options.na_values), parse_sentinels(options)
    missing = {x for x in labels if number_format.is_missing(x) or _parse_label(x) in sentinels}
    if not all(map(is_number, labels - missing)):
        # Among words, 'none' is a class, and so is '-' beside '+'.
        words = {"none", "-"} if "+" in labels else {"none"}
        words -= {word.lower() for word in options.na_values}
        missing = {label for label in missing if label.lower() not in words}
    return missing.difference(classes)


def _sort_classes(labels: Iterable[str]) -> tuple[str, ...]:
    """Return one label for each class: by value if all are numbers, else alphabetically."""
    spellings = {
        _parse_label(x): x for x in sorted(labels, key=lambda x: (len(x), x), reverse=True)
    }
    if all(isinstance(value, float) for value in spellings):
        return tuple(spellings[value] for value in sorted(spellings))
    return tuple(sorted(spellings.values()))


def encode_classes(
    fields: RowFields, used: Array, classes: Sequence[str] | None, options: ReadOptions
) -> tuple[Array, tuple[str, ...]]:
    """Return each `used` row's class index or NaN, as (n, 1), and the classes if not given."""
    roles, partition = fields.roles, fields.roles.files.partition
    cells = np.where(used, fields.labels[roles.responses[0]], "").tolist()
    local = sorted(set(cells))
    labels = set().union(*partition.gather_values(local[: 2 * MAX_CLASS_COUNT]))
    labels -= (missing := _find_missing_labels(labels, classes or (), options))
    if classes is None:
        if not options.classify and classify_cells(list(labels), NumberFormat()) is None:
            words = {label for label in labels if not is_number(label)}
            mask = np.array([cell in words for cell in cells], bool)[:, None]
            hint = "correct them or, if the response holds classes, add --classify"
            fields.reject_cells(mask, roles.responses, "the response is not a number", hint)
        classes = _sort_classes(labels)
        if len(classes) > MAX_CLASS_COUNT:
            raise InputError(
                f"{roles.get_response_names()[0]!r} of {roles.files.title} has more than "
                f"{MAX_CLASS_COUNT:,} distinct values, the limit for classes: check -y"
            )
    indices = {_parse_label(label): index for index, label in enumerate(classes)}
    codes = {x: np.nan if x in missing else indices.get(_parse_label(x), -1) for x in local}
    Y = np.array([codes[cell] for cell in cells], np.float64)[:, None]
    hint = f"the model's classes are {format_names(classes)}"
    fields.reject_cells(Y < 0, roles.responses, "the class is unknown", hint)
    return Y, tuple(classes)


def expand_classes(data: Dataset, roles: ColumnRoles, is_training: bool) -> None:
    """Replace the class indices in `data.Y` with indicator columns."""
    assert data.Y is not None and data.classes is not None
    codes = data.Y[:, 0].astype(np.intp)
    indices = np.arange(len(data.classes))
    if is_training:  # a class may have lost all its rows
        counts = roles.files.partition.sum_counts(np.bincount(codes, minlength=len(indices)))
        indices = np.flatnonzero(counts)
        data.classes = classes = tuple(data.classes[index] for index in indices)
        subject = f"{data.y_names[0]!r} of {roles.files.title}"
        if len(classes) < 2:
            raise InputError(f"{subject} has only the class {classes[0]!r}: at least 2 are needed")
        if 2 * np.count_nonzero(counts == 1) > data.total_rows:
            raise InputError(
                f"{subject} has {len(classes):,} distinct values in {data.total_rows:,} rows "
                f"({format_names(classes)}), so it holds neither classes nor numbers to fit: "
                "check -y" + " and --classify" * all(map(is_number, classes))
            )
        if len({label.casefold() for label in classes}) < len(classes):
            data.notes.append(f"{subject} has classes that differ only in case, and stay separate")
        if singletons := [name for name, n in zip(classes, counts[indices], strict=True) if n == 1]:
            data.notes.append(
                f"{subject} has only 1 row of {format_names(singletons)}, which no fold can "
                "predict: check the spelling, or leave the row out with --exclude"
            )
    data.Y = (codes[:, None] == indices).astype(np.float64)
