"""`RowTransform.apply` as one loop, which takes each row through all operations in the L1 cache."""

import math
from functools import cached_property
from typing import Any

import numpy as np

from gpu_ppls.backends.fused.simd import LANES, dot, inline, kernel, load, splat_from, store
from gpu_ppls.backends.fused.sweeps import add_four_products, splat_four
from gpu_ppls.backends.row_operations import MIN_DIVISOR_RATIO, MIN_SPREAD, RowTransform
from gpu_ppls.rows import Array, get_storage_dtype, iterate_slices

# These mirror `Kind`: the cache of compiled loops covers only this package's sources.
_ABSORBANCE, _NORMALIZE, _SNV, _MSC, _DETREND, _FILTER = range(6)
_GROUP = 8 * LANES  # outputs of a filter at a time


class FusedRowTransform(RowTransform):
    @cached_property
    def _encoded(self) -> tuple[Array, Array, Array]:
        return self.encode()

    def apply(self, X: Array, out: Array) -> None:
        is_readable = X.flags.c_contiguous and X.flags.aligned
        if is_readable and X.dtype == get_storage_dtype(X.dtype):
            _transform(get_read_only_view(X), *self._encoded, MIN_DIVISOR_RATIO, MIN_SPREAD, out)
            return
        for rows in iterate_slices(0, len(X), self.device.tile_elements // X.shape[1]):
            out[rows] = X[rows]
            self.apply(out[rows], out[rows])


def get_read_only_view(X: Array) -> Array:
    """So that one compiled loop serves memory maps too."""
    view = np.asarray(X).view()
    view.flags.writeable = False
    return view


@kernel
def _subtract_mean(z: Array) -> None:
    """A kernel of its own, so that the subtraction is not reassociated with later arithmetic."""
    total = 0.0
    for j in range(len(z)):
        total += z[j]
    mean = total / len(z)
    for j in range(len(z)):
        z[j] -= mean


@inline
def _load_four(z: Array, j: int) -> Any:
    return load(z, j), load(z, j + LANES), load(z, j + 2 * LANES), load(z, j + 3 * LANES)


@inline
def _filter_segment(z: Array, matrix: Array, size: int, out: Array) -> None:
    half, length = size // 2, len(z)
    count, taps = length - 2 * half, matrix[half * size : (half + 1) * size]
    if count >= _GROUP:
        for group in range(0, count, _GROUP):
            j = min(group, count - _GROUP)  # the last group overlaps the one before
            low = high = splat_four((0.0, 0.0, 0.0, 0.0))
            for k in range(size):
                tap = splat_from(taps, k)
                low = add_four_products(low, _load_four(z, j + k), tap)
                high = add_four_products(high, _load_four(z, j + k + 4 * LANES), tap)
            for vector in range(4):
                store(out, j + half + vector * LANES, low[vector])
                store(out, j + half + (4 + vector) * LANES, high[vector])
    else:
        for j in range(count):
            out[j + half] = dot(taps, z[j : j + size])
    used = min(size, length)
    for j in range(half):
        out[j] = dot(z[:used], matrix[j * size :])
        out[length - half + j] = dot(z[length - used :], matrix[(half + 2 + j) * size - used :])


@inline
def _detrend_segment(z: Array, basis: Array, height: int, m: int) -> None:
    for b in range(height):
        vector = basis[b * m :]
        coefficient = dot(z, vector)
        for j in range(len(z)):
            z[j] -= coefficient * vector[j]


@kernel
def _transform(
    X: Array,
    program: Array,
    values: Array,
    bounds: Array,
    min_ratio: float,
    min_spread: float,
    out: Array,
) -> None:
    """`out` may be X."""
    n, m = X.shape
    z, other = np.empty(m), np.empty(m)
    for i in range(n):
        squares = 0.0
        for j in range(m):
            z[j] = value = np.float64(X[i, j])
            squares += value * value
        magnitude = math.sqrt(squares / m)
        for index in range(len(program)):
            kind, offset, height = program[index, 0], program[index, 1], program[index, 2]
            parameter, constants = values[offset], values[offset + 1 :]
            if kind == _ABSORBANCE:
                for j in range(m):
                    z[j] = parameter * np.log(z[j])
                magnitude = 1 + math.sqrt(dot(z, z) / m)
            elif kind == _DETREND:
                for s in range(len(bounds) - 1):
                    _detrend_segment(
                        z[bounds[s] : bounds[s + 1]], constants[bounds[s] :], height, m
                    )
            elif kind == _FILTER:
                for s in range(len(bounds) - 1):
                    start, stop = bounds[s], bounds[s + 1]
                    _filter_segment(z[start:stop], constants, height, other[start:stop])
                z, other, magnitude = other, z, magnitude * parameter
            else:
                if kind != _NORMALIZE:
                    _subtract_mean(z)
                if kind == _MSC:
                    squares = dot(constants[:m], constants)
                    divisor = dot(z, constants) / squares
                    spread = abs(divisor) * math.sqrt(squares / m)
                else:
                    squares = dot(z, z)
                    divisor = math.sqrt(squares / (m - 1 if kind == _SNV else 1))
                    spread = math.sqrt(squares / m)
                gain = 1 / divisor if spread > min_ratio * magnitude + min_spread else np.nan
                for j in range(m):
                    z[j] = z[j] * gain + parameter
                magnitude = magnitude * abs(gain) + abs(parameter)
        for j in range(m):
            out[i, j] = z[j]
