"""Check the arrays and data frames that callers pass, without copying X."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpu_ppls.backends.selection import get_gpu_view, is_on_gpu, to_host
from gpu_ppls.errors import InputError
from gpu_ppls.matrix.labels import drop_index_columns, get_column_names
from gpu_ppls.rows import Array, RowSource

_REAL_KINDS = "biuf"

# Formats the location in the input of a local row index and a column index.
type LocationFormatter = Callable[[int, int], str]


@dataclass(frozen=True)
class Samples:
    """One rank's rows. The first pass checks the values of X, and those of a Y on a GPU."""

    X: RowSource
    Y: Array  # (n, l); C-ordered float64 if it is on the host
    weights: Array | None
    x_names: Sequence[str] | None
    y_names: Sequence[str] | None
    single_response: bool  # y was a vector, so predictions are too
    format_location: LocationFormatter
    get_labels: Callable[[Array], Sequence[str]] | None = None  # names local rows, if not by number
    last_values: Array | None = None  # (n, l): in a series, each response one step earlier


def create_formatter(
    name: str, columns: Sequence[str] | None = None, is_vector: bool = False
) -> LocationFormatter:
    """Name a cell by its indices, counted from 0."""

    def format_location(row: int, column: int) -> str:
        if is_vector:
            return f"{name} at row {row}"
        return f"{name} at row {row}, column {repr(columns[column]) if columns else column}"

    return format_location


def check_finite(
    array: Array, format_location: LocationFormatter, first_row: int = 0, nan: str = "NaN"
) -> None:
    """Raise an error that names a host matrix's first NaN or infinity. `nan` describes a NaN."""
    is_finite = np.isfinite(array)
    if not is_finite.all():
        row, column = divmod(int(np.argmin(is_finite)), array.shape[1])
        kind = nan if np.isnan(array[row, column]) else "infinite"
        raise InputError(f"{format_location(first_row + row, column)} is {kind}")


def is_sparse(value: Any) -> bool:
    """Whether this is a sparse matrix, and not a data frame with a column named nnz."""
    return hasattr(value, "nnz") and not hasattr(value, "columns")


def is_torch_bfloat16(value: Any) -> bool:
    """Whether this is a tensor that NumPy cannot convert, but its own `float()` can."""
    return hasattr(value, "float") and "bfloat16" in str(getattr(value, "dtype", ""))


def as_real_array(value: Any, name: str) -> Array:
    """A NumPy or CuPy array of real numbers: the caller's own memory where possible."""
    if is_sparse(value):
        raise InputError(
            f"{name} is sparse, but PLS centres it, which makes it dense: pass {name}.toarray()"
        )
    if is_torch_bfloat16(value):
        value = value.float()
    if is_on_gpu(value):
        array = get_gpu_view(value)
    elif isinstance(value, np.ma.MaskedArray):
        array = np.where(value.mask, np.nan, value.data) if value.mask.any() else value.data
    elif isinstance(value, np.memmap):
        array = value
    else:
        try:
            array = np.asarray(value)
        except (ValueError, TypeError, RuntimeError) as error:
            raise InputError(f"{name} is not a table of numbers: {error}") from None
    if array.dtype.kind == "O" and hasattr(value, "isna") and hasattr(value, "to_numpy"):
        array = np.where(np.asarray(value.isna()), np.nan, array)  # pandas' NA is not a float
    if array.dtype.kind in "OUS" and array.ndim in (1, 2):
        return _convert_objects(
            array, create_formatter(name, get_column_names(value), array.ndim == 1)
        )
    if array.dtype.kind not in _REAL_KINDS:
        if np.can_cast(array.dtype, np.float32):  # bfloat16 and the other types of ml_dtypes
            gpu: Any = array.device if is_on_gpu(array) else nullcontext()
            with gpu:
                return array.astype(np.float32)
        kind = array.dtype if array.ndim else type(value).__name__
        raise InputError(f"{name} must hold real numbers, not {kind}")
    return array


def _convert_objects(objects: Array, format_location: LocationFormatter) -> Array:
    try:
        return objects.astype(np.float64)
    except (ValueError, TypeError, OverflowError) as error:
        for (row, column), cell in np.ndenumerate(objects.reshape(len(objects), -1)):
            try:
                float(cell)
            except (ValueError, TypeError, OverflowError):
                raise InputError(
                    f"{format_location(row, column)} is not a number: {cell!s:.40}"
                ) from None
        raise InputError(str(error)) from None


def as_predictor_matrix(value: Any) -> Array:
    """X as a matrix."""
    X = as_real_array(value, "X")
    if X.ndim != 2:
        hint = "use X.reshape(1, -1) for one row or X.reshape(-1, 1) for one column"
        if X.ndim > 2:
            hint = "if the first axis counts the samples, use X.reshape(len(X), -1)"
        raise InputError(
            f"X must have two dimensions, rows and columns, but its shape is {X.shape}: {hint}"
        )
    return X


def check_row_count(array: Array, name: str, row_count: int) -> Array:
    """The array, if it has one entry for each row of X."""
    if array.ndim == 2 and array.shape[1] == 1:
        array = array[:, 0]
    if array.shape != (row_count,):
        raise InputError(
            f"{name} must have one entry for each of X's {row_count} rows, not {array.shape}"
        )
    return array


def _check_weights(weights: Array, format_location: LocationFormatter) -> Array:
    """Row weights as float64, if they are finite and none is negative."""
    weights = np.ascontiguousarray(weights, np.float64)
    check_finite(weights[:, None], format_location)
    if (weights < 0).any():
        row = int(np.argmax(weights < 0))
        raise InputError(
            f"{format_location(row, 0)} is negative ({weights[row]:g}): weights must be 0 or more"
        )
    return weights


def create_samples(X: Any, y: Any, sample_weight: Any) -> Samples:
    """The arguments of `fit`. A rank with no rows may pass None or any empty arrays."""
    if X is None and y is None:
        X, y = np.empty((0, 0)), np.empty(0)
    X, y = drop_index_columns(X), drop_index_columns(y)
    x_names, y_names = get_column_names(X), get_column_names(y)
    X = np.empty((0, 0)) if isinstance(X, list | tuple) and not X else as_predictor_matrix(X)
    if isinstance(getattr(y, "name", None), str) and y.ndim == 1:
        y_names = [y.name]
    Y = as_real_array(y, "y")
    if Y.ndim not in (1, 2):
        raise InputError(f"y must be a vector or a matrix, but its shape is {Y.shape}")
    if len(Y) != len(X):
        raise InputError(f"X has {len(X)} rows, but y has {len(Y)}")
    is_vector = Y.ndim == 1
    Y = Y[:, None] if is_vector else Y
    if not is_on_gpu(Y):
        Y = np.ascontiguousarray(Y, np.float64)
        check_finite(Y, create_formatter("y", y_names, is_vector))

    weights = None
    if sample_weight is not None:
        weights = to_host(as_real_array(drop_index_columns(sample_weight), "sample_weight"))
        weights = np.full(len(X), weights) if weights.ndim == 0 else weights
        weights = check_row_count(weights, "sample_weight", len(X))
        weights = _check_weights(weights, create_formatter("sample_weight", is_vector=True))
    return Samples(X, Y, weights, x_names, y_names, is_vector, create_formatter("X", x_names))
