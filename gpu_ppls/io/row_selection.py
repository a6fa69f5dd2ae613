"""Decide which rows are left out, and remove them. The functions are collective."""

from collections.abc import Mapping, Sequence

import numpy as np

from gpu_ppls.errors import InputError
from gpu_ppls.io.classes import encode_classes
from gpu_ppls.io.dataset import Dataset
from gpu_ppls.io.files import FileSet
from gpu_ppls.io.missing_values import DROP_MISSING_HINT
from gpu_ppls.io.options import ReadOptions
from gpu_ppls.io.responses import RowFields, normalize_id
from gpu_ppls.io.sources import select_rows
from gpu_ppls.names import format_names
from gpu_ppls.rows import Array, IndexedRows

EXCLUDED, TIME_GAP = "excluded", "time gap"
MISSING_RESPONSE, MISSING_PREDICTOR = "missing response", "missing predictor"


def format_left_out(left_out: Mapping[str, int]) -> list[str]:
    """Format each entry of `Dataset.left_out`, such as '3 with a missing response'."""
    return [
        f"{count:,} {reason if reason == EXCLUDED else 'with a ' + reason}"
        for reason, count in left_out.items()
    ]


def find_excluded(data: Dataset, requested: Sequence[str], files: FileSet) -> Array:
    """Return the mask of the rows with a `requested` id, or row number if there are no ids."""
    row_count = data.X.shape[0]
    if not requested:
        return np.zeros(row_count, dtype=bool)
    if data.ids is None:
        labels = list(map(str, data.row_number(np.arange(row_count)).tolist()))
        keys = {text: text.strip().removeprefix("row").strip().lstrip("0") for text in requested}
    else:
        labels, keys = data.ids.tolist(), {text: text.strip() for text in requested}

    def find_present(candidates: set[str], local: list[str]) -> set[str]:
        return set().union(*files.partition.gather_values(candidates.intersection(local)))

    exact = find_present(set(keys.values()), labels)
    mask = np.array([label in exact for label in labels], dtype=bool)
    if inexact := {text: normalize_id(key) for text, key in keys.items() if key not in exact}:
        labels = list(map(normalize_id, labels))
        present = find_present(set(inexact.values()), labels)
        mask |= np.array([label in present for label in labels], dtype=bool)
        if unknown := [text for text, key in inexact.items() if key not in present]:
            hint = f"it has no id column, so give row numbers from 1 to {data.total_rows:,}"
            if data.ids is not None:
                first = files.partition.gather_values(data.ids[:3].tolist())[0]
                hint = f"its ids are in {data.id_name!r}, and start {format_names(first)}"
            raise InputError(
                f"{files.title} has no row {format_names(unknown)} for --exclude: {hint}"
            )
    return mask


def check_responses(
    data: Dataset, sources: Sequence[RowFields], options: ReadOptions
) -> dict[str, Array]:
    """Set Y, the weights and the groups of `data`, and return the masks of rows to drop."""
    source = sources[-1]
    responses = source.roles.responses
    excluded = find_excluded(data, options.exclude, sources[0].roles.files)
    if source.roles.has_classes:
        data.Y, data.classes = encode_classes(source, ~excluded, data.classes, options)
    else:
        data.Y = np.ascontiguousarray(source.numbers[:, : len(responses)])
    problem = "infinity" if options.window else "a response is infinite"
    source.reject_cells(np.isinf(data.Y) & ~excluded[:, None], responses, problem, "correct them")
    reasons = {EXCLUDED: excluded, MISSING_RESPONSE: np.asarray(np.isnan(data.Y).any(axis=1))}
    kept = ~(excluded | reasons[MISSING_RESPONSE])[:, None]
    if data.first_row == 0:  # the rows of the first window have no weight or group
        kept[: options.history_length] = False

    def check_present(fields: RowFields, column: int, missing: Array, role: str) -> None:
        if options.drop_missing:
            reasons[f"missing {role}"] = missing
        else:
            mask = missing[:, None] & kept
            fields.reject_cells(mask, [column], f"the {role} is missing", DROP_MISSING_HINT)

    for fields in sources:
        if fields.roles.weights is not None and data.weights is None:
            weights = data.weights = fields.numbers[:, -1].copy()
            invalid = ((weights < 0) | np.isinf(weights))[:, None] & kept
            problem = "the weight is negative or infinite"
            fields.reject_cells(invalid, [fields.roles.weights], problem, "correct them")
            check_present(fields, fields.roles.weights, np.isnan(weights), "weight")
        if fields.roles.groups is not None and data.groups is None:
            data.groups = fields.labels[fields.roles.groups]
            check_present(fields, fields.roles.groups, data.groups == "", "group")
    return reasons


def select_fields(data: Dataset, rows: slice | Array) -> None:
    """Keep `rows` of the fields that have an entry for each row, other than X."""
    for name in ("Y", "ids", "groups", "weights", "last_values"):
        if (values := getattr(data, name)) is not None:
            setattr(data, name, values[rows])


def drop_rows(data: Dataset, reasons: dict[str, Array], files: FileSet, is_view: bool) -> None:
    """Remove the masked rows. Each is counted under the first of `reasons` that masks it.

    If X `is_view` of a series, its overlapping rows are indexed and not copied.
    """
    dropped = np.zeros(data.X.shape[0], dtype=bool)
    counts = []
    for mask in reasons.values():
        counts.append(np.count_nonzero(mask & ~dropped))
        dropped |= mask
    totals = files.partition.sum_counts(counts).tolist()
    data.left_out = {reason: total for reason, total in zip(reasons, totals, strict=True) if total}
    data.total_rows -= sum(totals)
    if not data.total_rows:
        summary = ", ".join(format_left_out(data.left_out))
        hint = ". Use a shorter window, or ignore the time column with --drop"
        raise InputError(
            f"no rows of {files.title} are left: {summary}" + hint * (TIME_GAP in data.left_out)
        )
    if dropped.any():
        data.kept = np.flatnonzero(~dropped)
        if is_view and isinstance(data.X, np.ndarray):
            data.X = IndexedRows(data.X, data.kept)
        else:
            data.X = select_rows(data.X, data.kept)
        select_fields(data, data.kept)
