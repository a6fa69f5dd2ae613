"""Find the columns whose names form one axis, such as wavelengths, and the jumps in it."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from gpu_ppls.io.cells import parse_grouped_integer
from gpu_ppls.rows import Array

MIN_AXIS_COLUMNS = 20
MIN_AXIS_FRACTION = 0.8

# A prefix, the last number outside the unit cm-1, a suffix, and the mark of a repeated name.
_AXIS_POINT = re.compile(
    r"(.*?)(-?\d+(?:[.,]\d+)?(?:e[-+]\d+)?)(\D*?(?:cm\W*1\D*?)?)(?: \(\d+\))?", re.I
)
_MAX_NAME_LENGTH = 100
_JUMP_RATIO = 1.5
_NEIGHBOR_COUNT = 5  # steps on each side that give the local spacing


def is_monotonic(values: Array) -> bool:
    """Whether 95% of the steps have one sign, which allows for a change of detector."""
    steps = np.sign(np.diff(values[np.isfinite(values)]))
    return bool(abs(steps.sum()) >= 0.9 * len(steps))


def parse_axis(names: Sequence[str], columns: Iterable[int]) -> tuple[str, dict[int, float]]:
    """Return the most frequent prefix of numbered names, and the number of each such column."""
    series: defaultdict[tuple[str, str], dict[int, str]] = defaultdict(dict)
    for column in sorted(columns):
        if point := _AXIS_POINT.fullmatch(names[column][-_MAX_NAME_LENGTH:]):
            series[point[1].lower(), point[3].lower()][column] = point[2]
    if not series:
        return "", {}
    (prefix, _), texts = max(series.items(), key=lambda item: len(item[1]))
    axis = {column: float(text.replace(",", ".")) for column, text in texts.items()}
    # In 996, 998, 1,000 the mark separates thousands.
    integers = [axis[column] for column, text in texts.items() if text.isdecimal()]
    if len(integers) < len(axis) and integers and min(integers) >= 100:
        grouped = {c: parse_grouped_integer(t) for c, t in texts.items() if not t.isdecimal()}
        if all(value and axis[column] < 100 for column, value in grouped.items()):
            axis |= {column: value for column, value in grouped.items() if value}
    if prefix[-1:].isalpha() and max(axis.values()) <= 0:  # the hyphen of 'band-12'
        axis = {column: -value for column, value in axis.items()}
    return prefix, axis


def find_jumps(values: Array) -> Array:
    """Return the indices of the axis `values` that follow a reversal or an unusually long step."""
    if len(values) < 4 or not is_monotonic(values):
        return np.empty(0, np.intp)
    steps = np.diff(values)
    steps *= np.sign(np.median(steps))
    padded = np.pad(steps, _NEIGHBOR_COUNT, mode="median")
    medians = np.median(sliding_window_view(padded, _NEIGHBOR_COUNT), axis=1)
    spacing = np.maximum(medians[: len(steps)], medians[_NEIGHBOR_COUNT + 1 :])
    is_long = steps > _JUMP_RATIO * spacing
    # An axis with a spacing such as 1.2, rounded to integers, has recurring steps of 2.
    decimals = next((d for d in range(10) if np.allclose(values.round(d), values, 1e-13, 0)), 10)
    is_rounding = is_long & (steps - spacing < 1.01 * 10.0**-decimals)
    if np.count_nonzero(is_rounding) > 2:
        is_long &= ~is_rounding
    return np.flatnonzero(is_long | (steps < 0)) + 1


def find_segment_starts(
    names: Sequence[str] | None, predictors: Sequence[int], omitted: Iterable[int]
) -> tuple[int, ...]:
    """Return the indices in `predictors` that follow an `omitted` column or a jump of the axis."""
    columns = sorted({*predictors, *omitted})
    axis = parse_axis(names, columns)[1] if names else {}
    is_on_axis = np.isin(predictors, list(axis))
    if 2 * np.count_nonzero(is_on_axis) <= len(predictors):
        is_start = np.diff(np.searchsorted(columns, predictors)) > 1
    else:
        positions = np.searchsorted(list(axis), predictors)
        follows_gap = np.isin(positions[1:], find_jumps(np.array(list(axis.values()))))
        follows_gap |= np.diff(positions) > 1
        is_start = (is_on_axis[1:] != is_on_axis[:-1]) | (follows_gap & is_on_axis[1:])
    return tuple((np.flatnonzero(is_start) + 1).tolist())


def find_axis(
    names: Sequence[str], columns: Sequence[int], dropped: Iterable[int] = ()
) -> set[int]:
    """Return the columns of the axis that most of `columns` form, if there is one.

    `dropped` columns count toward the axis, so that trimming it does not readmit the others.
    """
    prefix, axis = parse_axis(names, {*columns, *dropped})
    others = [column for column in columns if column not in axis]
    is_dominant = len(axis) >= max(MIN_AXIS_COLUMNS, MIN_AXIS_FRACTION * (len(axis) + len(others)))
    is_ordered = not prefix or is_monotonic(np.array(list(axis.values())))
    return set(axis) if is_dominant and is_ordered and len(others) < len(columns) else set()
