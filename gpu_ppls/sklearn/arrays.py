"""Check and convert arrays as scikit-learn's conventions require."""

from contextlib import suppress
from typing import Any

import numpy as np
from sklearn.utils.validation import check_array

from gpu_ppls.backends.selection import is_on_gpu, to_host
from gpu_ppls.errors import InputError
from gpu_ppls.matrix.inputs import (
    as_predictor_matrix,
    as_real_array,
    check_finite,
    create_formatter,
    is_sparse,
    is_torch_bfloat16,
)
from gpu_ppls.model.application import activate_array_device
from gpu_ppls.rows import Array

# These are read without a copy. Any other dtype is converted to the first.
_SUPPORTED_DTYPES = [np.dtype(code) for code in "dfe?bBhHiIqQ"]


class InputTypeError(InputError, TypeError):
    """scikit-learn's programs expect a TypeError for sparse input."""


def drop_index(values: Any) -> Any:
    """scikit-learn pairs rows by position, whatever their pandas or xarray index."""
    return values.to_numpy() if hasattr(values, "iloc") or hasattr(values, "isel") else values


def find_class_labels(y: Any) -> Array | None:
    """The sorted class labels, if y is a column of text, as for a pipeline's classifier."""
    if is_on_gpu(y) or is_torch_bfloat16(y):
        return None
    try:
        column = np.asarray(y)
    except (RuntimeError, TypeError, ValueError):
        return None
    is_column = column.ndim > 0 and column.size == len(column)
    if not (is_column and all(isinstance(value, str) for value in column.flat)):
        return None
    labels = np.unique(column.astype(object))
    for label in labels:
        with suppress(ValueError):
            float(label)
            return None  # numbers, and any word among them is an error
    # Mostly distinct values are misformatted measurements, such as "1,5".
    return labels if 2 * len(labels) <= len(column) else None


def check_matrix(data: Any, min_rows: int) -> Array:
    """X in the caller's own memory where possible. The engine's first pass checks its values."""
    if is_sparse(data) or is_on_gpu(data) or is_torch_bfloat16(data):
        try:
            return as_predictor_matrix(data)
        except InputError as error:
            raise InputTypeError(str(error)) from None
    is_plain = type(data) is np.ndarray and data.ndim == 2 and data.dtype.char in "fd"
    if is_plain and len(data) >= min_rows and data.shape[1]:
        return as_predictor_matrix(data)
    # scikit-learn's check gives the messages that its users know.
    X: Array = check_array(
        data,
        dtype=_SUPPORTED_DTYPES,
        ensure_all_finite=False,
        ensure_min_samples=min_rows,
        input_name="X",
    )
    # It would hide a mask, and that a file is behind the array.
    return as_predictor_matrix(data) if isinstance(data, np.memmap | np.ma.MaskedArray) else X


def apply_affine_map(
    data: Any, name: str, matrix: Array, shift: Array | None = None, offset: Array | None = None
) -> Array:
    """(data - shift) @ matrix + offset, for a narrow array, where that array lives."""
    A = as_real_array(data, name)
    A = A[:, None] if A.ndim == 1 else A
    if A.ndim != 2 or A.shape[1] != len(matrix):
        raise InputError(f"{name} must have {len(matrix)} columns, but its shape is {A.shape}")
    with activate_array_device(A) as device:
        if not device.xp.isfinite(A).all():
            check_finite(to_host(A), create_formatter(name))
        out: Array = (A if shift is None else A - device.upload(shift)) @ device.upload(matrix)
        if offset is not None:
            out += device.upload(offset)
        return out


def pad_columns(A: Array, width: int) -> Array:
    """The matrix, with columns of zeros added to make this width."""
    if A.shape[1] == width:
        return A
    with activate_array_device(A) as device:
        padded: Array = device.xp.zeros((len(A), width))
        padded[:, : A.shape[1]] = A
    return padded
