"""The range and ticks of one axis."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from matplotlib.ticker import LogLocator, MaxNLocator, ScalarFormatter

from gpu_ppls.rows import Array

_FAR_QUARTILE_RANGES = 10
_MAX_CLIPPED_FRACTION = 0.03
_MAX_LINEAR_RATIO = 8  # a distance above this multiple of its limit gets a log scale


@dataclass(frozen=True)
class Axis:
    """It runs from `start` to `end`, which may be the smaller."""

    title: str
    start: float
    end: float
    ticks: Array
    tick_labels: Sequence[str]
    scale: str = "linear"

    def clip(self, values: Array) -> Array:
        """Move the values that lie outside the range to its ends."""
        clipped: Array = np.clip(values, min(self.start, self.end), max(self.start, self.end))
        return clipped

    def is_outside(self, values: Array) -> Array:
        """Whether each value lies outside the range. Small distances on a log scale do not."""
        is_outside: Array = (
            values > self.end if self.scale == "log" else values != self.clip(values)
        )
        return is_outside


def create_linear_axis(
    title: str, low: float, high: float, padding: float = 0.05, is_integer: bool = False
) -> Axis:
    """An axis with round ticks. An end at 0 gets no padding."""
    if high - low <= 1e-12 * max(abs(low), abs(high)):
        half = 1.0 if is_integer else abs(low) / 10 or 1.0
        low, high = low and low - half, high + half
    margin = padding * (high - low)
    low, high = low and low - margin, high and high + margin
    ticks = np.array(MaxNLocator(8, steps=[1, 2, 5, 10], integer=is_integer).tick_values(low, high))
    ticks = ticks[(ticks >= low) & (ticks <= high + 1e-9 * (high - low))]
    if is_integer and high >= 1e4:
        return Axis(title, low, high, ticks, [f"{tick:,.0f}" for tick in ticks])
    formatter = ScalarFormatter(useOffset=False)
    formatter.create_dummy_axis()
    assert formatter.axis
    formatter.axis.set_view_interval(low, high)
    labels = formatter.format_ticks(ticks.tolist())
    multiplier = formatter.get_offset()
    return Axis(f"{title} (× {multiplier})" if multiplier else title, low, high, ticks, labels)


def create_distance_axis(title: str, values: Array, limit: float) -> Axis:
    """An axis for T² or Q that includes `limit`, with a log scale if the values far exceed it."""
    high = max(values.max(), limit)
    if not 0 < _MAX_LINEAR_RATIO * limit < high:
        return create_linear_axis(title, 0, high, padding=0.08)
    low = 10 ** np.floor(np.log10(np.clip(np.quantile(values, 0.02), limit / 1e4, limit / 10)))
    high *= (high / low) ** 0.06
    ticks = np.array(LogLocator(numticks=8).tick_values(low, high))
    ticks = ticks[(ticks >= low * (1 - 1e-9)) & (ticks <= high)]
    labels = [f"{tick:g}".replace("-", "−") for tick in ticks]
    return Axis(f"{title} (log scale)", low, high, ticks, labels, "log")


def compute_bulk_range(values: Array) -> tuple[float, float]:
    """The range of `values`, without a few extreme outliers that would compress the others."""
    lower, upper = np.quantile(values, [0.25, 0.75])
    margin = _FAR_QUARTILE_RANGES * (upper - lower)
    bulk = values[(values >= lower - margin) & (values <= upper + margin)]
    is_rare = len(values) - len(bulk) <= max(3, _MAX_CLIPPED_FRACTION * len(values))
    shown = bulk if is_rare and 0 < 3 * np.ptp(bulk) < np.ptp(values) else values
    return float(shown.min()), float(shown.max())
