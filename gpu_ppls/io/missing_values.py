"""Find missing and infinite predictors, and the remedy for them. The functions are collective."""

from collections.abc import Callable, Iterator

import numpy as np

from gpu_ppls.io.dataset import Dataset
from gpu_ppls.io.options import ReadOptions
from gpu_ppls.io.partition import Communicator, RowPartition
from gpu_ppls.io.sources import iterate_row_blocks
from gpu_ppls.names import format_names
from gpu_ppls.rows import Array

DROP_MISSING_HINT = "fill them in, or leave those rows out with --drop-missing"
SPARSE_SUFFIX = "% missing"  # ends the reason for a column that --max-missing sets aside
_SUGGESTED_FRACTIONS = (1, 0, 0.5, 0.2, 0.05)  # for --max-missing, in order of preference
_MAX_NAMED_COLUMNS = 3
_MIN_KEPT_FRACTION = 0.8  # of the observed values; below it, NIPALS is suggested first


def _iterate_nonfinite(data: Dataset, partition: RowPartition) -> Iterator[tuple[slice, Array]]:
    """Yield the blocks of X that hold NaN or infinity."""
    for rows in iterate_row_blocks(data.X):
        partition.context.check_cancelled()
        if not np.isfinite(block := data.X[rows]).all():
            yield rows, block


def _compute_missing_fractions(data: Dataset, used: Array, partition: RowPartition) -> Array:
    """Return each predictor's fraction of missing values in the `used` rows of all ranks."""
    counts = np.zeros(data.X.shape[1], np.int64)
    for rows, block in _iterate_nonfinite(data, partition):
        counts += np.isnan(block[used[rows]]).sum(axis=0)
    return partition.sum_counts(counts) / max(int(partition.sum_counts(used.sum())), 1)


def find_sparse_columns(
    data: Dataset, used: Array, max_missing: float, partition: RowPartition
) -> dict[int, str]:
    """Return the predictors whose missing fraction exceeds `max_missing`, with that reason."""
    fractions = _compute_missing_fractions(data, used, partition)
    sparse = np.flatnonzero(fractions > max_missing).tolist()
    return {index: f"{100 * fractions[index]:.3g}{SPARSE_SUFFIX}" for index in sparse}


def _suggest_remedy(data: Dataset, used: Array, is_training: bool, partition: RowPartition) -> str:
    """Describe the deletion of rows and columns that keeps the most values, and NIPALS."""
    fractions = _compute_missing_fractions(data, used, partition)
    # A row stays incomplete as long as its least sparse missing column is kept.
    minima = np.full(len(used), np.inf)
    for rows, block in _iterate_nonfinite(data, partition):
        minima[rows] = np.where(np.isnan(block), fractions, np.inf).min(axis=1)
    limits = np.array(_SUGGESTED_FRACTIONS if is_training else _SUGGESTED_FRACTIONS[:1])
    row_count = int(partition.sum_counts(used.sum()))
    lost_rows = partition.sum_counts((minima[used] <= limits[:, None]).sum(axis=1))
    kept_counts = (row_count - lost_rows) * (fractions <= limits[:, None]).sum(axis=1)
    best = int(kept_counts.argmax())
    observed_count = round(row_count * (1 - fractions).sum())
    nipals = f"--missing nipals keeps all {observed_count:,} observed values"
    if not kept_counts[best]:
        return f"--drop-missing would leave no rows; {nipals}"
    flags, losses = [], []
    if names := [
        data.x_names[index] for index in np.flatnonzero(fractions > limits[best]).tolist()
    ]:
        is_short = len(names) <= _MAX_NAMED_COLUMNS and data.named
        drop = " ".join(f"--drop {name!r}" for name in names) if is_short else ""
        flags.append(f"--max-missing {limits[best]:g}" + f" (or {drop})" * is_short)
        listed = "" if is_short else f" ({format_names(names)})"
        losses.append(f"{len(names):,} of {len(fractions):,} columns{listed}")
    if lost_rows[best]:
        flags.append("--drop-missing")
        losses.append(f"{lost_rows[best]:,} of {row_count:,} rows")
    deletion = (
        f"{' with '.join(flags)} leaves out {' and '.join(losses)} and keeps "
        f"{kept_counts[best]:,} values"
    )
    is_costly = kept_counts[best] < _MIN_KEPT_FRACTION * observed_count
    return f"{nipals}; {deletion}" if is_costly else f"{deletion}; {nipals}"


def check_predictors(
    data: Dataset, used: Array, options: ReadOptions, is_training: bool, partition: RowPartition
) -> Array:
    """Return the mask of the rows to drop for missing predictors, or reject the `used` ones."""
    missing, infinite, empty = np.zeros((3, data.X.shape[0]), dtype=bool)
    for rows, block in _iterate_nonfinite(data, partition):
        is_nan = np.isnan(block)
        missing[rows], empty[rows] = is_nan.any(axis=1), is_nan.all(axis=1)
        infinite[rows] = np.isinf(block).any(axis=1)

    def reject_values(mask: Array, test: Callable[[Array], Array], state: str, hint: str) -> None:
        def format_row(row: int) -> str:
            return data.format_location(row, int(test(data.X[row : row + 1]).argmax()))

        partition.reject_rows(mask & used, format_row, f"a predictor is {state}", hint)

    if options.missing == "nipals":
        missing = empty
    elif not options.drop_missing and partition.sum_counts(np.count_nonzero(missing & used)):
        reject_values(
            missing, np.isnan, "missing", _suggest_remedy(data, used, is_training, partition)
        )
    reject_values(infinite & ~missing, np.isinf, "infinite", "correct them")
    return missing


def check_finite_predictors(data: Dataset, options: ReadOptions, comm: Communicator) -> None:
    """Raise the readers' error for NaN or inf in a binary file, which they do not scan."""
    check_predictors(data, np.ones(data.X.shape[0], bool), options, True, RowPartition(comm))
