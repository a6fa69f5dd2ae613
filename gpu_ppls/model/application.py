"""Apply a computation to new rows: match their columns, choose the device, restore their shape."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from gpu_ppls.backends.device import Device
from gpu_ppls.backends.selection import check_device_name, get_device_name, open_device, to_host
from gpu_ppls.distributed import Communicator
from gpu_ppls.errors import InputError
from gpu_ppls.matrix.data_matrix import DataMatrix
from gpu_ppls.matrix.inputs import (
    LocationFormatter,
    as_predictor_matrix,
    as_real_array,
    create_formatter,
)
from gpu_ppls.matrix.labels import select_columns
from gpu_ppls.matrix.preprocessing import Preprocessing
from gpu_ppls.matrix.transformed import TransformedMatrix, transform_matrix
from gpu_ppls.model.records import ModelState
from gpu_ppls.rows import Array, iterate_slices

MAX_COPY_ELEMENTS = 1 << 21  # per block of an array whose leading axes do not form a view

# From n rows to arrays on their device, each of shape (n,) or (n, any).
type RowFunction = Callable[[DataMatrix], Sequence[Array]]


@contextmanager
def activate_array_device(array: Array) -> Iterator[Device]:
    """Make the device that holds `array` the current one."""
    device = open_device(get_device_name(array), 0, Communicator().cores)
    with device.activate(max(array.size, 1)):
        yield device


def apply_to_rows(
    model: ModelState,
    table: Any,
    compute: RowFunction,
    sweeps: float,
    device: str | Device | None,
) -> list[Array]:
    """Run `compute` on `device`, at a cost of about `sweeps` passes over the table, (..., m).

    It sees the preprocessed rows. The results have the table's leading axes and device.
    """
    table, names = select_columns(table, model.x_names)
    X, m = as_real_array(table, "X"), len(model.solution.x_mean)
    X = X if X.ndim > 2 else as_predictor_matrix(X)
    shape, x_device = X.shape[:-1], get_device_name(X)
    if X.shape[-1] != m:
        axis = f" on its last axis (its shape is {X.shape})" if X.ndim > 2 else ""
        raise InputError(f"X has {X.shape[-1]} columns{axis}, but the model has {m}")
    if not isinstance(device, Device):
        check_device_name(name := device or "auto")
        device = open_device(x_device if name == "auto" else name, 0, Communicator().cores)
    home = device if device.name == x_device else open_device(x_device, 0, 1)

    row_count, start, outputs = math.prod(shape), 0, list[Array]()
    for block in _iterate_blocks(X):
        if block.ndim > 2:
            with home.activate(1):
                block = block.reshape(-1, m)
        with device.activate(block.size * sweeps):
            source = block if device.gpu_id else to_host(block)
            matrix = DataMatrix(source, device, _create_formatter(shape, start, names))
            if model.preprocessing:
                matrix = transform_matrix(matrix, model.preprocessing, model.missing == "nipals")
            results = compute(matrix)
            if x_device == "cpu":
                results = [device.download(result) for result in results]
        with home.activate(1):
            if len(block) == row_count:
                outputs = [home.upload(result) for result in results]
                break
            outputs = outputs or [home.xp.empty((row_count, *r.shape[1:])) for r in results]
            for output, result in zip(outputs, results, strict=True):
                output[start : start + len(block)] = home.upload(result)
        start += len(block)
    return [output.reshape(shape + output.shape[1:]) for output in outputs]


def copy_rows(matrix: DataMatrix, allow_missing: bool) -> list[Array]:
    """A `RowFunction` that returns the rows themselves, as float64."""
    if not isinstance(matrix, TransformedMatrix):
        matrix = TransformedMatrix(matrix, Preprocessing(()), allow_missing)
    return [matrix.materialize().get_array()]


def _iterate_blocks(X: Array) -> Iterator[Array]:
    """Consecutive parts of X, each of which reshapes to a matrix as a view or as a small copy."""
    axes = [axis for axis in zip(X.shape[:-1], X.strides[:-1], strict=True) if axis[0] > 1]
    is_view = all(outer == size * inner for (_, outer), (size, inner) in itertools.pairwise(axes))
    if is_view or X.size <= MAX_COPY_ELEMENTS:
        yield X
    elif len(X) == 1:
        yield from _iterate_blocks(X[0])
    else:
        for part in iterate_slices(0, len(X), MAX_COPY_ELEMENTS // X[0].size):
            yield from _iterate_blocks(X[part])


def _create_formatter(
    shape: tuple[int, ...], first_row: int, names: list[str] | None
) -> LocationFormatter:
    """Name a row by its indices along the leading axes, whose sizes are `shape`."""
    format_location: Callable[[Any, int], str] = create_formatter("X", names)
    if len(shape) == 1:
        return format_location
    return lambda row, column: format_location(
        tuple(map(int, np.unravel_index(first_row + row, shape))), column
    )
