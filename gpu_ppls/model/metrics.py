"""Statistics that compare predictions with measured responses or labels."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from gpu_ppls.backends.selection import to_host
from gpu_ppls.distributed import Communicator
from gpu_ppls.errors import InputError
from gpu_ppls.matrix.inputs import as_real_array, check_finite, create_formatter
from gpu_ppls.matrix.labels import select_columns
from gpu_ppls.pls.discriminant import compute_balanced_accuracy
from gpu_ppls.rows import Array


@dataclass(frozen=True)
class Metrics:
    """The result of `Model.compute_metrics`. The errors are e = y - prediction, over n rows.

    Attributes
    ----------
    rmse, bias, sep : ndarray of shape (l,)
        The root mean square of e, its mean, and its standard deviation with the divisor n.
    slope : ndarray of shape (l,)
        The slope of the predictions regressed on y.
    rpd : ndarray of shape (l,)
        The standard deviation of y, with the divisor n - 1, over `sep`. Infinite if `sep` is 0.
    r2 : ndarray of shape (l,)
        1 - Σe² / Σ(y - mean y)². Like `slope` and `rpd`, it is NaN where y is constant.
    """

    rmse: Array
    bias: Array
    sep: Array
    slope: Array
    rpd: Array
    r2: Array


@dataclass(frozen=True)
class ClassMetrics:
    """The result of `Classifier.compute_metrics`.

    Attributes
    ----------
    confusion_matrix : ndarray of shape (l, l)
        Row counts, by actual class (rows) and predicted class (columns).
    balanced_accuracy : float
        The mean, over the classes that occur, of the fraction classified correctly.
    accuracy : float
        The fraction of all rows classified correctly.
    """

    confusion_matrix: Array
    balanced_accuracy: float
    accuracy: float


def as_measured_matrix(y: Any, names: list[str] | None, shape: tuple[int, ...]) -> Array:
    """The responses `names` of y as a finite host matrix, if they fit predictions of `shape`."""
    y, names = select_columns(y, names, "y")
    Y = to_host(as_real_array(y, "y"))
    if Y.shape != shape and not (shape[-1] == 1 and Y.shape == shape[:-1]):
        expected = shape[:-1] if shape[-1] == 1 else shape
        raise InputError(f"y must have the shape {expected} of the predictions, got {Y.shape}")
    matrix = np.asarray(Y, np.float64).reshape(-1, shape[-1])
    check_finite(matrix, create_formatter("y", names, shape[-1] == 1))
    return matrix


def compare_responses(measured: Array, predicted: Array, comm: Communicator) -> Metrics:
    """Collective. From each rank's two (n, l) host matrices; a cell with a NaN is skipped."""
    errors = measured - predicted
    is_used = ~np.isnan(errors)

    def sum_rows(*terms: Array) -> Array:
        sums = np.array([term.sum(axis=0, where=is_used) for term in terms])
        total: Array = np.sum(comm.allgather(sums), axis=0)
        return total

    n, y_sum, error_sum = sum_rows(is_used, measured, errors)
    _check_row_count(n.sum())
    with np.errstate(divide="ignore", invalid="ignore"):
        mean, bias = y_sum / n, error_sum / n
        y, errors = measured - mean, errors - bias
        yy, ye, ee, remainder = sum_rows(y * y, y * errors, errors * errors, y)
        # A constant response leaves the rounding error of its mean in every row.
        yy = np.where(yy > 2 * remainder**2 / n, yy, np.nan)
        sep = np.sqrt(ee / n)
        rmse = np.hypot(sep, bias)
        rpd = np.sqrt(yy / (n - 1)) / sep
        return Metrics(rmse, bias, sep, 1 - ye / yy, rpd, 1 - n * rmse**2 / yy)


def summarize_confusion(confusion: Array) -> ClassMetrics:
    """The statistics of one (l, l) confusion matrix."""
    _check_row_count(total := confusion.sum())
    accuracy = float(confusion.trace() / total)
    return ClassMetrics(confusion, float(compute_balanced_accuracy(confusion)), accuracy)


def _check_row_count(count: float) -> None:
    if not count:
        raise InputError("metrics need at least one row with a prediction and a measured value")
