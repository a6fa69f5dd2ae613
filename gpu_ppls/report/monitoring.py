"""Control charts of T² and Q, and the contributions of the worst rows."""

from collections.abc import Iterator

import numpy as np

from gpu_ppls.model import Model
from gpu_ppls.model.decimation import select_largest
from gpu_ppls.model.diagnostics import Diagnostics
from gpu_ppls.model.evaluation import MAX_BIN_COUNT, ControlSeries, Evaluation, compute_limit_ratios
from gpu_ppls.report.axes import Axis, create_distance_axis, create_linear_axis
from gpu_ppls.report.blocks import Card
from gpu_ppls.report.chart import Chart
from gpu_ppls.report.predictor_axis import PredictorAxis
from gpu_ppls.report.rows import Q_TITLE, T2_TITLE, draw_limits
from gpu_ppls.report.style import BLUE, GRAY, PURPLE, RED
from gpu_ppls.report.tables import tabulate_distances
from gpu_ppls.report.text import shorten_text
from gpu_ppls.rows import Array

_CHARTED_ROW_COUNT = 3
_LABEL_COUNT = 3
_MIN_RATE_BIN_ROWS = 10
_COLORS = {"T²": BLUE, "Q": PURPLE}


def draw_control_charts(model: Model, evaluation: Evaluation) -> Iterator[Card]:
    """T² and Q in row order, where each is defined, and their alarm rates in long series."""
    limits, row_count, alarm_counts = model.limits(evaluation.k), evaluation.row_count, {}
    for name, title, series, own_limits in (
        ("T²", T2_TITLE, evaluation.t2, limits[:2]),
        ("Q", Q_TITLE, evaluation.q, limits[2:]),
    ):
        if own_limits[1] > 0 and (series.peak_rows >= 0).any():
            yield _draw_control_chart(name, title, series, own_limits, row_count)
            alarm_counts[name] = series.alarm_counts
    if alarm_counts and row_count >= _MIN_RATE_BIN_ROWS * MAX_BIN_COUNT:
        yield _draw_alarm_rates(alarm_counts, row_count)


def create_worst_row_cards(model: Model, evaluation: Evaluation) -> Iterator[Card]:
    """The table of the worst rows, and each predictor's part in the T² and Q of the first few."""
    worst, axis = evaluation.worst, PredictorAxis(model)
    diagnostics = Diagnostics(worst.t2, worst.q, *model.limits(evaluation.k))
    contributions = model.compute_contributions(worst.X, evaluation.k, device="cpu")
    # A missing cell contributes nothing.
    t2_parts, q_parts = np.nan_to_num(contributions.t2), np.nan_to_num(contributions.q)
    t2_ratios, q_ratios = compute_limit_ratios(diagnostics)
    dominant = np.where((q_ratios > t2_ratios)[:, None], q_parts, t2_parts)
    causes = [axis.names[j] for j in dominant.argmax(axis=1)]
    summary = "The contribution is to the distance that is higher relative to its 99% limit."
    yield tabulate_distances(worst.labels, diagnostics, summary, causes)

    distances = [
        ("T²", worst.t2, diagnostics.t2_limit_99, t2_parts),
        ("Q", worst.q, diagnostics.q_limit_99, q_parts),
    ]
    distances = [distance for distance in distances if distance[2] > 0]
    size = "half" if len(distances) == 2 else "whole"
    for i, label in enumerate(worst.labels[:_CHARTED_ROW_COUNT]):
        for name, values, limit, parts in distances:
            chart = axis.draw_series(parts[[i]], f"Contribution to {name}", [_COLORS[name]], size)
            chart.draw_rule(GRAY, ls="-")
            axis.label_peaks(chart, parts[i], parts[i].max() / 3)
            yield chart.create_card(
                f"Contributions to {name} of {shorten_text(label, 32)}",
                f"They sum to {values[i]:.4g}, which is {values[i] / limit:,.2f} times the limit.",
            )


def _draw_control_chart(
    name: str, title: str, series: ControlSeries, limits: tuple[float, float], row_count: int
) -> Card:
    """A bin is drawn by its maximum, so that every bin with an alarm has a red point."""
    bins, bin_count = np.flatnonzero(series.peak_rows >= 0), len(series.maxima)
    is_binned = bin_count < row_count
    extremes = np.concatenate([series.minima[bins], series.maxima[bins]])
    chart = Chart(
        _create_row_axis(row_count), create_distance_axis(title, extremes, limits[1]), "whole"
    )
    x = series.peak_rows + 1
    chart.draw_line(x, series.maxima, BLUE, lw=1.1)
    if is_binned:
        chart.draw_band(x, series.minima, series.maxima, BLUE, 0.2)
    draw_limits(chart, name, limits)

    def format_tooltip(i: int) -> str:
        text = f"{shorten_text(series.peak_labels[i], 48)}: {series.maxima[i]:.4g}"
        count = series.alarm_counts[i]
        return f"{text}; alarms in its bin: {count:,}" if is_binned and count else text

    has_alarm = series.alarm_counts[bins] > 0
    normal_radius = 1.5 if bin_count > 150 else 2.5
    for drawn, color, radius in (
        (bins[~has_alarm], BLUE, normal_radius),
        (bins[has_alarm], RED, 3),
    ):
        tooltips = [format_tooltip(i) for i in drawn]
        chart.draw_points(x[drawn], series.maxima[drawn], color, tooltips, radius)
    chart.add_legend_entry("alarm", RED, marker="o")
    for i in select_largest(series.maxima, _LABEL_COUNT):
        if series.alarm_counts[i]:
            chart.add_label(x[i], series.maxima[i], series.peak_labels[i])
    caption = f"Above the 99% limit: {series.alarm_counts.sum():,} of the {row_count:,} rows."
    if is_binned:
        caption += (
            f" Each point is the maximum of about {round(row_count / bin_count):,} consecutive "
            "rows, and the band reaches down to their minimum."
        )
    return chart.create_card(f"{name} control chart", caption)


def _draw_alarm_rates(alarm_counts: dict[str, Array], row_count: int) -> Card:
    """In a long series most bins have a false alarm, and only the rate shows a run of alarms."""
    edges = -(-np.arange(MAX_BIN_COUNT + 1) * row_count // MAX_BIN_COUNT)
    rates = {name: 100 * counts / np.diff(edges) for name, counts in alarm_counts.items()}
    high = max(5, *(values.max() for values in rates.values()))
    chart = Chart(_create_row_axis(row_count), create_linear_axis("Alarms, %", 0, high), "whole")
    for name, values in rates.items():
        chart.draw_line((edges[:-1] + edges[1:]) / 2, values, _COLORS[name], name, lw=1.3)
        chart.add_legend_entry(name, _COLORS[name])
    chart.draw_rule(GRAY, "the expected 1%", y=1)
    return chart.create_card("Alarm rate", "The rows of each bin that are above a 99% limit.")


def _create_row_axis(row_count: int) -> Axis:
    return create_linear_axis("Rows, in their order", 0, row_count, 0.01, is_integer=True)
