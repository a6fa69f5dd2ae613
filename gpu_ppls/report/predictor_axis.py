"""Charts whose x axis is the predictors: bars for a few, and decimated lines for many."""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from gpu_ppls.model import Model
from gpu_ppls.model.decimation import select_extremes
from gpu_ppls.report.axes import Axis, create_linear_axis
from gpu_ppls.report.chart import Chart
from gpu_ppls.report.style import CHART_SIZES, measure_text_width
from gpu_ppls.report.text import replace_unprintable, shorten_text
from gpu_ppls.rows import Array

_MAX_BARS = 24
_PIXELS_PER_BIN = 1.6
_PIXELS_PER_TOOLTIP = 8
_LABELED_PEAK_COUNT = 5
_NUMBER = re.compile(r"[-+]?\d{1,15}([.,]\d*)?([eE][-+]?\d{1,2})?")
_UNIT = re.compile(r"(?<![a-z])(?:(nm|[uµμ]m)|cm\^?[-_.⁻]?[1¹])(?![a-z])", re.IGNORECASE)


class PredictorAxis:
    """Positions the predictors by the numbers in their names, or else in column order."""

    def __init__(self, model: Model) -> None:
        self.names, m = model.predictor_names, model.n_features
        self.has_bars = m <= _MAX_BARS
        parsed = parse_positions(model.x_names) if model.x_names and not self.has_bars else None
        by_position: tuple[Array, str] = np.arange(1.0, m + 1), "Predictor, by position"
        self._positions, self._title = parsed or by_position
        self._order = np.argsort(self._positions)
        ascending = self._positions[self._order]
        self._span = ascending[-1] - ascending[0]
        steps = np.diff(ascending)
        # Lines break where a band of the spectrum was cut out.
        min_gap = max(10 * np.median(steps), self._span / 100) if m > 1 else 0
        self._segment_starts = ascending[1:][steps > min_gap]

    def create_chart(self, y: Axis, size: str) -> Chart:
        positions = self._positions
        if self.has_bars:
            names = [replace_unprintable(shorten_text(name, 16)) for name in self.names]
            total_width = len(names) * (max(map(measure_text_width, names)) + 6)
            is_rotated = total_width > CHART_SIZES[size][0] - 120
            x = Axis("" if is_rotated else "Predictor", 0.4, len(names) + 0.6, positions, names)
            return Chart(x, y, size, is_rotated)
        is_integer = bool((positions % 1 == 0).all())
        x = create_linear_axis(self._title, positions.min(), positions.max(), 0, is_integer)
        if positions[0] > positions[-1]:  # as wavenumbers are drawn
            x = replace(x, start=x.end, end=x.start)
        return Chart(x, y, size)

    def draw_series(
        self,
        values: Array,
        title: str,
        colors: Sequence[str],
        size: str,
        margin: Array | None = None,
    ) -> Chart:
        """Draw each row of the (count, m) `values`, and `margin` (m,) around the first."""
        low, high = (values, values) if margin is None else (values - margin, values + margin)
        y = create_linear_axis(title, min(low.min(), 0), max(high.max(), 0), 0.08)
        chart, count = self.create_chart(y, size), len(values)

        def format_tooltip(j: int) -> str:
            text = (
                f"{shorten_text(self.names[j], 60)}: {', '.join(f'{v:.4g}' for v in values[:, j])}"
            )
            return text if margin is None else f"{text} ± {margin[j]:.2g}"

        if self.has_bars:
            half_width = min(0.35, len(self.names) / 25)
            sides = self._positions[:, None] + np.linspace(-half_width, half_width, count + 1)
            for index, color in enumerate(colors[:count]):
                chart.draw_bars(sides[:, index : index + 2], values[index], color)
            if margin is not None:
                chart.draw_error_bars(self._positions, low[0], high[0])
            ranges = self._positions[:, None] + [-0.5, 0.5]
            chart.add_tooltip_strips(ranges, [format_tooltip(j) for j in range(len(ranges))])
            return chart

        edges = self._split_bins(CHART_SIZES[size][0] / _PIXELS_PER_BIN)
        if margin is not None:
            x = self._positions[self._order[edges[:-1]]]
            lows = np.minimum.reduceat(low[0, self._order], edges[:-1])
            highs = np.maximum.reduceat(high[0, self._order], edges[:-1])
            x, lows, highs = self._insert_breaks(x, lows, highs)
            chart.draw_band(x, lows, highs, colors[0], 0.22)
        extremes = self._order[select_extremes(values[:, self._order], edges)]
        for series, columns, color in reversed(list(zip(values, extremes, colors, strict=False))):
            self.draw_curve(chart, columns, series[columns], color)
        edges = self._split_bins(CHART_SIZES[size][0] / _PIXELS_PER_TOOLTIP)
        peaks = self._find_bin_maxima(abs(values).max(axis=0), edges)
        ascending = self._positions[self._order]
        half_step = np.median(np.diff(ascending)) / 2
        ranges = np.column_stack([ascending[edges[:-1]], ascending[edges[1:] - 1]])
        chart.add_tooltip_strips(
            ranges + np.array([-half_step, half_step]), [format_tooltip(j) for j in peaks]
        )
        return chart

    def draw_curve(
        self, chart: Chart, columns: Array, values: Array, color: str, tooltip: str = ""
    ) -> None:
        """Draw a line through the values of some columns, other than those that are NaN."""
        is_observed = ~np.isnan(values)
        x, first = np.unique(self._positions[columns[is_observed]], return_index=True)
        x, y = self._insert_breaks(x, values[is_observed][first])
        # A point between two breaks has no line, so it gets a marker.
        is_gap = np.isnan(np.pad(x, 1, constant_values=np.nan))
        is_isolated = is_gap[:-2] & ~is_gap[1:-1] & is_gap[2:]
        markers = {"marker": ".", "ms": 4, "markevery": is_isolated} if is_isolated.any() else {}
        chart.draw_line(x, y, color, tooltip, lw=1.3, **markers)

    def label_peaks(self, chart: Chart, values: Array, threshold: float) -> None:
        """Name the highest few local maxima above `threshold`, where the ticks do not name them."""
        if self.has_bars:
            return
        maxima = self._find_bin_maxima(values, self._split_bins(140))
        is_near = abs(self._positions[maxima, None] - self._positions[maxima]) <= self._span / 30
        heights = values[maxima]
        peaks = maxima[(heights >= (is_near * heights).max(axis=1)) & (heights > threshold)]
        for j in sorted(peaks, key=lambda j: -values[j])[:_LABELED_PEAK_COUNT]:
            chart.add_label(self._positions[j], values[j], self.names[j])

    def _split_bins(self, count: float) -> Array:
        """The bounds, in the sorted order, of the non-empty ones among `count` equal bins."""
        ascending = self._positions[self._order]
        bounds = np.linspace(ascending[0], ascending[-1], int(count), endpoint=False)
        starts = np.searchsorted(ascending, np.concatenate([bounds, self._segment_starts]))
        return np.union1d(starts, [len(ascending)])

    def _find_bin_maxima(self, values: Array, edges: Array) -> Array:
        return np.array(
            [part[values[part].argmax()] for part in np.split(self._order, edges[1:-1])]
        )

    def _insert_breaks(self, x: Array, *ys: Array) -> list[Array]:
        """Insert NaN between the segments of the ascending `x`."""
        starts = np.searchsorted(x, self._segment_starts)
        return [np.insert(array, starts, np.nan) for array in (x, *ys)]


def parse_positions(names: Sequence[str]) -> tuple[Array, str] | None:
    """The distinct numbers in names that differ in nothing else, and a title for their axis."""
    # Digits that all the names share still belong to the number.
    prefix = re.sub(r"\d[\d.,]{0,30}$", "", _find_common_prefix(names))
    rests = [name[len(prefix) :] for name in names]
    suffix = re.sub(r"^[\d.,]*\d", "", _find_common_prefix([rest[::-1] for rest in rests])[::-1])
    cores = [rest[: len(rest) - len(suffix)] for rest in rests]
    if not all(map(_NUMBER.fullmatch, cores)):
        return None
    numbers = np.array([float(core.replace(",", ".")) for core in cores])
    if len(np.unique(numbers)) < len(numbers) or np.ptp(numbers) <= 1e-9 * abs(numbers).max():
        return None
    unit = _UNIT.search(f"{prefix} {suffix}")
    if unit:
        return numbers, f"Wavelength ({unit[1].lower()})" if unit[1] else "Wavenumber (cm⁻¹)"
    if prefix or suffix:
        first, last = shorten_text(names[0], 24), shorten_text(names[-1], 24)
        return numbers, f"Predictor ({first} to {last})"
    return numbers, "Wavelength, or other number that names the column"


def _find_common_prefix(names: Sequence[str]) -> str:
    first, last = min(names), max(names)
    return first[: next((i for i, c in enumerate(first) if c != last[i]), len(first))]
