"""Hotelling's T² and the Q residual of a sample of rows, for each number of factors."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gpu_ppls.backends.device import Device
from gpu_ppls.progress import ignore_progress
from gpu_ppls.rows import Array, iterate_slices

MIN_Q_FRACTION = 1e-12  # of a row's squares: below it Q is rounding noise

_MIN_PART_ROWS = 16

type ModelIndex = slice | Array


class DistanceModels(NamedTuple):
    """B models on the device. An absent factor is zero."""

    gain: Array  # (B, 1, m)
    R: Array  # (B, k, m)
    P: Array  # (B, k, m)


def map_distances[T](
    function: Callable[[ModelIndex, slice, Array, Array], T],
    get_rows: Callable[[ModelIndex, slice], Array],
    weights: Array,
    models: DistanceModels,
    device: Device,
) -> list[T]:
    """Call `function` on parts of `weights`, (B, h), in parallel.

    It gets a part's two indexes, the scores, and Q with 0 to k factors. `get_rows` gives a copy of
    the centred rows at those indexes.
    """
    (B, k, m), row_count = models.R.shape, weights.shape[1]
    pattern = device.upload(create_step_pattern(k).T)

    def measure(part: tuple[ModelIndex, slice]) -> T:
        index, rows = part
        R, P, Z = models.R[index], models.P[index], get_rows(index, rows)
        Z *= models.gain[index]
        T = Z @ R.mT
        # Factor a changes |z - Σ t p|² by t (t |p|² + 2 Σ t_b p_b'p - 2 z'p), over b < a.
        steps = T * (T @ ((P @ P.mT) * pattern) - 2 * (Z @ P.mT))
        steps = device.xp.concatenate([device.kernels.sum_squares(Z)[:, :, None], steps], axis=2)
        return function(index, rows, T, steps.cumsum(axis=2))

    parts: list[tuple[ModelIndex, slice]] = []
    for rows in iterate_slices(0, row_count, max(device.tile_elements // (B * m), _MIN_PART_ROWS)):
        active = np.flatnonzero(weights[:, rows].any(axis=1))
        model_count = device.tile_elements // ((rows.stop - rows.start) * m)
        for part in iterate_slices(0, len(active), model_count):
            first, last = active[part][[0, -1]].tolist()
            is_range = last - first < part.stop - part.start  # which needs no copy of R and P
            parts.append((slice(first, last + 1) if is_range else active[part], rows))
    return device.map_parts(measure, parts, ignore_progress)


def compute_variation(mean: Array, mean_square: Array) -> Array:
    """The variance over the squared mean, for values of order 1. Any serves for rounding noise."""
    is_resolved = mean > MIN_Q_FRACTION
    ratio = np.where(is_resolved, mean_square / np.where(is_resolved, mean, 1) ** 2, 3)
    variation: Array = np.maximum(ratio - 1, 0)
    return variation


def create_step_pattern(k: int) -> Array:
    """(k, k): 2 below the diagonal and 1 on it.

    Times a matrix of inner products, row a sums to the step in |v_0 + ... + v_a|².
    """
    order = np.arange(k)
    pattern: Array = 1.0 + np.sign(order[:, None] - order)
    return pattern
