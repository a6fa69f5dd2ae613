"""Suggest --scale x where the columns' units would decide the model."""

import numpy as np

from gpu_ppls.distributed import Communicator
from gpu_ppls.io import Dataset
from gpu_ppls.io.axis import find_axis
from gpu_ppls.io.cells import is_number
from gpu_ppls.rows import Array

_MIN_DEVIATION_RATIO = 100
_BLOCK_COUNT = 16  # of evenly spaced rows that each rank samples
_BLOCK_ELEMENTS = 1 << 16


def suggest_scaling(data: Dataset, x_mean: Array, comm: Communicator) -> list[str]:
    """Collective. Return a note if named columns, not on one axis, differ widely in deviation."""
    names, (row_count, column_count) = data.x_names, data.X.shape
    if not data.named or all(map(is_number, names)) or find_axis(names, range(column_count)):
        return []
    block_rows, squares = max(_BLOCK_ELEMENTS // column_count, 1), np.zeros(column_count)
    for start in range(0, row_count, max(block_rows, row_count // _BLOCK_COUNT)):
        rows = slice(start, min(start + block_rows, row_count))
        block = data.X[rows] if data.weights is None else data.X[rows][data.weights[rows] > 0]
        squares += np.nansum(np.square(block - x_mean), axis=0)
    norms = np.sqrt(np.sum(comm.allgather(squares), axis=0))
    # A constant column deviates from its mean by rounding only.
    varying = np.flatnonzero(norms > 1e-10 * abs(x_mean))
    if not len(varying):
        return []
    low, high = varying[norms[varying].argmin()], varying[norms[varying].argmax()]
    if (ratio := norms[high] / norms[low]) < _MIN_DEVIATION_RATIO:
        return []
    return [
        f"the standard deviation of {names[high]!r} is {ratio:,.0f} times that of {names[low]!r}: "
        "if the columns have different units, add --scale x"
    ]
