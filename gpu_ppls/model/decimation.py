"""Select the few values that stand for a long array in a chart."""

from itertools import pairwise

import numpy as np

from gpu_ppls.rows import Array


def select_extremes(values: Array, edges: Array) -> Array:
    """Return the indexes of each bin's minimum and maximum, ascending along the last axis.

    `values` is (..., m), and `edges` are the increasing bounds of the bins, from 0 to m.
    A NaN is selected only in a bin that has no other value.
    """
    is_missing = np.isnan(values)
    lows, highs = np.where(is_missing, np.inf, values), np.where(is_missing, -np.inf, values)
    indexes = [
        start + index
        for start, stop in pairwise(edges.tolist())
        for index in (lows[..., start:stop].argmin(-1), highs[..., start:stop].argmax(-1))
    ]
    return np.sort(np.stack(indexes, axis=-1), axis=-1)


def select_largest(values: Array, count: int) -> Array:
    """Return the indexes of up to `count` values, largest first, with ties in order and no NaN."""
    indexes = np.flatnonzero(~np.isnan(values))
    if len(indexes) > count:
        indexes = np.flatnonzero(values >= np.partition(values[indexes], -count)[-count])
    return indexes[np.argsort(-values[indexes], kind="stable")[:count]]
