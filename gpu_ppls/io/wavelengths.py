"""Name the points of a spectral axis, and find predictor names on one."""

import re
from collections.abc import Sequence

import numpy as np

from gpu_ppls.names import deduplicate_names
from gpu_ppls.rows import Array

_STEP_TOLERANCE = 0.02  # points closer than this fraction of the axis step are the same
_FLOAT32_TOLERANCE = 5e-7  # relative; instruments store their axes in single precision
_WAVELENGTH_NAME = re.compile(r"\D{0,20}?(-?\d+(?:[.,](\d+))?)(?:\D{0,20}|\D{0,5}cm\W*1\W?)", re.I)


def format_axis(axis: Array) -> list[str]:
    """Name each point by its shortest digits, without the noise of a computed axis."""
    if axis.dtype == np.float32:
        names = [np.format_float_positional(value, trim="-") for value in axis]
    else:
        names = [f"{value:.12g}" for value in axis.tolist()]
    return deduplicate_names(names)


def compute_step(axis: Array) -> float:
    """Return the median distance between adjacent points, or 0 for a single point."""
    return float(np.median(abs(np.diff(axis)))) if len(axis) > 1 else 0.0


def compute_tolerance(axis: Array) -> Array:
    """Return, for each point, the distance within which another value is the same point."""
    tolerance: Array = _STEP_TOLERANCE * compute_step(axis) + _FLOAT32_TOLERANCE * abs(axis)
    return tolerance


def parse_wavelengths(names: Sequence[str]) -> tuple[Array, Array]:
    """Return the number in each name, as in '900 nm' or 'X900', or NaN; and its rounding error."""
    values, errors = np.full((2, len(names)), np.nan)
    for index, name in enumerate(names):
        if match := _WAVELENGTH_NAME.fullmatch(name):
            values[index] = float(match[1].replace(",", "."))
            errors[index] = 0.5 * 0.1 ** len(match[2] or "")
    return values, errors


def find_points(axis: Array, values: Array, errors: Array | float = 0) -> Array:
    """Return the index on `axis` of each value, or -1. `errors` widens the tolerance."""
    order = np.argsort(axis, kind="stable")
    ascending = axis[order]
    nearest = order[np.searchsorted((ascending[1:] + ascending[:-1]) / 2, values)]
    is_close = abs(axis[nearest] - values) <= compute_tolerance(axis)[nearest] + errors
    return np.where(is_close, nearest, -1)
