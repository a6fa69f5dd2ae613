"""One chart: Matplotlib axes whose marks have tooltips and whose labels avoid each other."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.transforms import Bbox

from gpu_ppls.report.axes import Axis
from gpu_ppls.report.blocks import Card
from gpu_ppls.report.style import BLACK, CHART_SIZES, FONT_SIZE, GRAY, measure_text_width
from gpu_ppls.report.svg import CLASS_PREFIX, convert_figure
from gpu_ppls.report.text import replace_unprintable, shorten_text
from gpu_ppls.rows import Array

_DPI = 72  # one point is one pixel
_TICK_ROTATION = 45
_LEGEND_ROW_HEIGHT = 16
_LABEL_OFFSETS = [(dx, dy) for dy in (0, 11, -11, 24, -24, 37, -37) for dx in (7, -7)]


class Chart:
    """Takes data coordinates, and clips them to the axes. Use it inside `use_chart_style`."""

    def __init__(self, x: Axis, y: Axis, size: str = "half", is_rotated: bool = False) -> None:
        """With `is_rotated`, the tick labels of x are names, and are rotated so that all fit."""
        self.x_axis, self.y_axis, self._size = x, y, size
        self._tooltips: list[str] = []
        self._legend: list[tuple[Line2D, str]] = []
        self._label_boxes: list[Bbox] = []
        self._drawn_pixels: Array = np.empty((0, 2))  # labels cover as few of these as possible
        self._has_clipped_points = False

        width, height = CHART_SIZES[size]
        x_labels = [replace_unprintable(label) for label in x.tick_labels]
        x_widths = [measure_text_width(label) for label in x_labels]
        left, bottom = 28 + max(map(measure_text_width, y.tick_labels), default=0), 42.0
        right = width - max(16, 0 if is_rotated else x_widths[-1] / 2)
        if is_rotated:
            angle = math.radians(_TICK_ROTATION)
            left, bottom = (
                max(left, x_widths[0] * math.cos(angle)),
                24 + max(x_widths) * math.sin(angle),
            )
        self._frame = Bbox.from_extents(left, bottom, right, height - 24)
        self._figure = Figure((width / _DPI, height / _DPI), _DPI, frameon=False)
        self._axes = axes = self._figure.add_axes((0, 0, 1, 1), xscale=x.scale, yscale=y.scale)
        self._resize(width, height)
        axes.minorticks_off()
        axes.set_yticks(y.ticks, y.tick_labels)
        if is_rotated:
            axes.set_xticks(
                x.ticks, x_labels, rotation=_TICK_ROTATION, ha="right", rotation_mode="anchor"
            )
        else:
            step = math.ceil(len(x_labels) * (max(x_widths) + 4) / self._frame.width)
            first = int(np.argmin(abs(x.ticks))) % step
            axes.set_xticks(x.ticks[first::step], x_labels[first::step])
        axes.set(xlim=(x.start, x.end), ylim=(y.start, y.end))
        axes.set_xlabel(replace_unprintable(x.title), va="baseline")
        axes.set_ylabel(replace_unprintable(y.title), va="baseline")
        pixels = self._figure.dpi_scale_trans
        axes.xaxis.set_label_coords((left + right) / 2 / _DPI, 4 / _DPI, pixels)
        axes.yaxis.set_label_coords(FONT_SIZE / _DPI, self._frame.intervaly.mean() / _DPI, pixels)

    def draw_line(self, x: Array, y: Array, color: str, tooltip: str = "", **style: Any) -> None:
        """Join the points in their order. A NaN breaks the line. `style` is that of a `Line2D`."""
        url = self._register_tooltips([tooltip])[0] if tooltip else None
        self._axes.plot(*self._register_points(x, y), color=color, url=url, **{"lw": 1.8, **style})

    def draw_rule(
        self, color: str, tooltip: str = "", x: float | None = None, y: float = 0, ls: str = "--"
    ) -> None:
        """Draw a vertical line at x or, without x, a horizontal one at y."""
        xs = [self.x_axis.start, self.x_axis.end] if x is None else [x, x]
        ys = [y, y] if x is None else [self.y_axis.start, self.y_axis.end]
        self.draw_line(np.array(xs), np.array(ys), color, tooltip, lw=1, ls=ls, zorder=2.6)

    def draw_points(
        self, x: Array, y: Array, color: str, tooltips: Sequence[str], radius: float, **style: Any
    ) -> None:
        """Points outside the axes become diamonds on the frame. `style` is that of `scatter`."""
        is_outside = self.x_axis.is_outside(x) | self.y_axis.is_outside(y)
        self._has_clipped_points |= bool(is_outside.any())
        urls, (x, y) = np.array(self._register_tooltips(tooltips)), self._register_points(x, y)
        style = {"facecolor": color, "linewidth": 0, "zorder": 3, **style}
        for rows, marker, diameter in ((~is_outside, "o", 2 * radius), (is_outside, "D", 7.5)):
            if rows.any():
                points = self._axes.scatter(x[rows], y[rows], diameter**2, marker=marker, **style)
                points.set(urls=urls[rows].tolist(), gid=f"{CLASS_PREFIX}mark")

    def draw_bars(
        self, x_ranges: Array, heights: Array, color: str, tooltips: Sequence[str] = ()
    ) -> None:
        """Draw a rectangle from 0 to each height, over each row of the (count, 2) `x_ranges`."""
        self._add_rectangles(x_ranges, 0 * heights, heights, tooltips, "mark", color, 0.9)

    def add_tooltip_strips(self, x_ranges: Array, tooltips: Sequence[str]) -> None:
        """Add transparent full-height rectangles, so that lines and short bars have tooltips."""
        low, high = (np.full(len(x_ranges), end) for end in (self.y_axis.start, self.y_axis.end))
        self._add_rectangles(x_ranges, low, high, tooltips, "strip", BLACK, 1)

    def draw_band(self, x: Array, low: Array, high: Array, color: str, alpha: float) -> None:
        """Fill between two lines. A NaN breaks the band."""
        low, high = self.y_axis.clip(low), self.y_axis.clip(high)
        self._axes.fill_between(x, low, high, facecolor=color, alpha=alpha, linewidth=0)

    def draw_error_bars(self, x: Array, low: Array, high: Array) -> None:
        self._axes.vlines(x, low, high, BLACK, linewidth=1.2)

    def add_label(self, x: float, y: float, text: str, color: str = BLACK) -> None:
        """Name a point at the offset that covers the fewest others, if any offset is free."""
        text = replace_unprintable(shorten_text(text, 18))
        point = float(self.x_axis.clip(np.array(x))), float(self.y_axis.clip(np.array(y)))
        (a, b), width = self._axes.transData.transform(point), measure_text_width(text)
        frame, pixels = self._frame, self._drawn_pixels
        bounds = Bbox.from_extents(frame.x0, frame.y0, frame.x1 + 16, frame.y1 + 7)
        choices = []
        for dx, dy in _LABEL_OFFSETS:
            box = Bbox.from_bounds(a + dx - width * (dx < 0), b + dy - 7, width, 14)
            is_inside = bounds.contains(*box.p0) and bounds.contains(*box.p1)
            if is_inside and not box.count_overlaps(self._label_boxes):
                cost = box.padded(2).count_contains(pixels) + abs(dy) / 20
                choices.append((cost, dx, dy, box))
        if not choices:
            return
        _, dx, dy, box = min(choices, key=lambda choice: choice[0])
        self._label_boxes.append(box)
        if abs(dy) > FONT_SIZE:
            end = self._axes.transData.inverted().transform((a + 0.8 * dx, b + 0.9 * dy))
            self._axes.plot(*zip(point, end, strict=True), color=GRAY, lw=1)
        self._axes.annotate(
            text,
            point,
            (dx, dy - FONT_SIZE / 3),
            textcoords="offset points",
            annotation_clip=False,
            ha="left" if dx > 0 else "right",
            color=color,
            gid=f"{CLASS_PREFIX}label",
            zorder=4,
        )

    def add_legend_entry(self, name: str, color: str, **style: Any) -> None:
        """`style` is that of a `Line2D`. A `marker` replaces the line."""
        style = {"lw": 0 if "marker" in style else 1.8, "markeredgewidth": 0, **style}
        self._legend.append((Line2D([], [], color=color, **style), replace_unprintable(name)))

    def create_card(self, heading: str, caption: str) -> Card:
        """Render the finished chart."""
        if self._legend:
            self._draw_legend()
        if self._has_clipped_points:
            caption += " Diamonds on the frame lie far beyond it."
        return Card(
            heading, caption, self._size, convert_figure(self._figure, self._tooltips, heading)
        )

    def _resize(self, width: float, height: float) -> None:
        """Keep the axes at the same pixels, measured from the lower left corner."""
        self._figure.set_size_inches(width / _DPI, height / _DPI)
        self._axes.set_position(Bbox(self._frame.get_points() / [width, height]))

    def _draw_legend(self) -> None:
        """Draw the entries above the axes, which adds height if they need several rows."""
        (width, height), (handles, names) = CHART_SIZES[self._size], zip(*self._legend, strict=True)
        entry_widths = np.array([32 + measure_text_width(name) for name in names])
        column_count = len(names)
        while column_count > 1:
            columns = np.array_split(entry_widths, column_count)
            if sum(column.max() for column in columns) <= width - self._frame.x0 + 10:
                break
            column_count -= 1
        row_count = math.ceil(len(names) / column_count)
        self._resize(width, height + _LEGEND_ROW_HEIGHT * (row_count - 1))
        location = (0, 1 + 8 / self._frame.height)
        self._axes.legend(handles, names, loc=location, ncols=column_count)

    def _register_tooltips(self, tooltips: Sequence[str]) -> list[str]:
        """Return the URLs by which `convert_figure` finds them."""
        first = len(self._tooltips)
        self._tooltips += tooltips
        return [str(index) for index in range(first, len(self._tooltips))]

    def _register_points(self, x: Array, y: Array) -> tuple[Array, Array]:
        """Return them clipped to the axes, and record their pixels for `add_label`."""
        x, y = self.x_axis.clip(x), self.y_axis.clip(y)
        pixels = self._axes.transData.transform(np.column_stack([x, y]))
        self._drawn_pixels = np.vstack([self._drawn_pixels, pixels])
        return x, y

    def _add_rectangles(
        self,
        x_ranges: Array,
        low: Array,
        high: Array,
        tooltips: Sequence[str],
        css_class: str,
        color: str,
        alpha: float,
    ) -> None:
        x = self.x_axis.clip(x_ranges)[:, [0, 1, 1, 0]]
        corners = np.stack([x, np.column_stack([low, low, high, high])], axis=2)
        rectangles = PolyCollection(list(corners), facecolor=color, alpha=alpha, linewidth=0)
        rectangles.set(urls=self._register_tooltips(tooltips), gid=f"{CLASS_PREFIX}{css_class}")
        rectangles.set_zorder(2.5 if css_class == "strip" else 1)
        self._axes.add_collection(rectangles, autolim=False)
