"""Matrices that are read by row range, and the arithmetic of splitting rows."""

import functools
import operator
from collections.abc import Iterable, Iterator
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

# CuPy's arrays are typed as NumPy's: the engine uses only what the two have in common.
type Array = NDArray[Any]


class RowSource(Protocol):
    """An n×m matrix of real numbers: an array, a memory map or a reader of a file.

    Slices have step 1 and may be asked for from several threads at once.
    """

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype[Any]: ...

    def __getitem__(self, rows: slice, /) -> Array: ...


def get_partition(total: int, part: int, parts: int) -> slice:
    """One of `parts` consecutive ranges, of which the first `total % parts` are one longer."""
    size, longer = divmod(total, parts)
    start = part * size + min(part, longer)
    return slice(start, start + size + (part < longer))


def iterate_slices(start: int, stop: int, step: int) -> Iterator[slice]:
    """Consecutive ranges of at most `step` (and at least one) that cover start to stop."""
    step = max(step, 1)
    for first in range(start, stop, step):
        yield slice(first, min(first + step, stop))


def shift_slice(rows: slice, offset: int) -> slice:
    """The same range, `offset` rows later."""
    return slice(rows.start + offset, rows.stop + offset)


@functools.cache
def get_storage_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """float32 where it holds every value of `dtype` exactly, else float64."""
    return np.dtype(np.float32 if np.can_cast(dtype, np.float32) else np.float64)


def sum_in_place(parts: Iterable[Array]) -> Array:
    """The sum of at least one array, accumulated in the first."""
    return functools.reduce(operator.iadd, parts)


class IndexedRows:
    """The rows `matrix[index]`, which are gathered only when a slice of them is read."""

    def __init__(self, matrix: Array, index: Array) -> None:
        self.matrix, self.index = matrix, index
        self.shape, self.dtype = (len(index), matrix.shape[1]), matrix.dtype

    def __getitem__(self, rows: slice, /) -> Array:
        gathered: Array = self.matrix[self.index[rows]]
        return gathered
