"""The charts of the surveyed training rows: scores and outliers."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from gpu_ppls.model import Model
from gpu_ppls.model.decimation import select_largest
from gpu_ppls.model.diagnostics import Diagnostics
from gpu_ppls.model.evaluation import WORST_ROW_COUNT, compute_limit_ratios
from gpu_ppls.model.survey import Survey
from gpu_ppls.report.axes import (
    Axis,
    compute_bulk_range,
    create_distance_axis,
    create_linear_axis,
)
from gpu_ppls.report.blocks import Card
from gpu_ppls.report.chart import Chart
from gpu_ppls.report.style import BLUE, GRAY, RED, SERIES_COLORS
from gpu_ppls.report.tables import tabulate_distances
from gpu_ppls.report.text import shorten_text
from gpu_ppls.rows import Array

T2_TITLE, Q_TITLE = "Hotelling's T²", "Q residual"

_LABEL_COUNT = 8


def draw_rows(
    chart: Chart,
    x: Array,
    y: Array,
    labels: Array,
    is_outlier: Array,
    color: str | None = None,
    radius: float | None = None,
) -> None:
    """Draw a point for each row. Outliers are red or, if the color has a meaning, ringed in red."""
    radius = radius or (3.2 if len(x) < 300 else 2.2)
    outlier_style: dict[str, Any] = (
        {"edgecolor": RED, "linewidth": 1.4} if color else {"facecolor": RED}
    )
    for is_drawn, style in ((~is_outlier, {"alpha": 0.55}), (is_outlier, outlier_style)):
        rows = np.flatnonzero(is_drawn)
        tooltips = [f"{shorten_text(labels[i], 48)}: {x[i]:.4g}, {y[i]:.4g}" for i in rows]
        chart.draw_points(x[rows], y[rows], color or BLUE, tooltips, radius, **style)


def draw_limits(
    chart: Chart, name: str, limits: tuple[float, float], is_vertical: bool = False
) -> None:
    """Draw the 95% and 99% limits of a distance. Horizontal ones get legend entries."""
    for level, color, limit in zip(("95%", "99%"), (GRAY, RED), limits, strict=True):
        tooltip = f"{name}'s {level} limit: {limit:.4g}"
        if is_vertical:
            chart.draw_rule(color, tooltip, x=limit)
        else:
            chart.draw_rule(color, tooltip, y=limit)
            chart.add_legend_entry(f"{level} limit", color, lw=1, ls="--")


class SurveyedRows:
    """Draws a model's survey."""

    def __init__(self, model: Model, survey: Survey) -> None:
        self._model, self._survey, self._labels = model, survey, np.array(survey.labels, object)
        self._diagnostics = Diagnostics(survey.t2, survey.q, *model.limits())
        self._is_outlier = self._diagnostics.outliers
        self._ratios = compute_limit_ratios(self._diagnostics)
        self._worst_rows = select_largest(np.fmax(*self._ratios), WORST_ROW_COUNT)
        self._row_numbers = np.arange(1, len(survey.labels) + 1)

    def describe_coverage(self) -> str:
        """Say which rows are drawn."""
        drawn_count, total = len(self._labels), self._model.n_samples
        if drawn_count >= total:
            return f"All {total:,} training rows are drawn."
        text = f"{drawn_count:,} of the {total:,} training rows are drawn: an even sample"
        if self._survey.searched:
            return f"{text} and the worst of all rows, so outliers look commoner than they are."
        return (
            f"{text}. The others were not searched, so worse outliers may exist: "
            "gpu-ppls predict --diagnostics measures every row."
        )

    def create_cards(self) -> Iterator[Card]:
        has_q = not np.isnan(self._diagnostics.q_limit_99)
        if self._model.n_components:
            yield self._draw_scores()
        if self._model.n_components or has_q:
            yield self._draw_distances(has_q)
        rows, survey = self._worst_rows, self._survey
        worst = Diagnostics(survey.t2[rows], survey.q[rows], *self._model.limits())
        summary = (
            f"Past a 99% limit, and marked in red: {self._is_outlier.sum():,} of the rows drawn."
        )
        yield tabulate_distances(self._labels[rows].tolist(), worst, summary)

    def _draw_scores(self) -> Card:
        """The first two factors or, if there is one, that along the rows."""
        model, T = self._model, self._survey.scores[:, :2]
        count = T.shape[1]
        radii = np.sqrt(model.limits(count)[0] * model.solution.score_variance[:count])
        ranges = [compute_bulk_range(scores) for scores in T.T]
        # An extreme outlier inflates the limit too, and the rest would shrink to a dot inside it.
        has_limit = all(radii < 3 * np.ptp(ranges, axis=1))
        axes = []
        for index, ((low, high), radius) in enumerate(zip(ranges, radii, strict=True)):
            title = f"Factor {index + 1} ({model.explained_x_variance[index]:.1%} of X)"
            ends = (min(low, -radius), max(high, radius)) if has_limit else (low, high)
            axes.append(create_linear_axis(title, *ends))
        chart = Chart(axes[0], axes[1]) if count == 2 else Chart(self._create_row_axis(), axes[0])
        x, y = T[:, 0] if count == 2 else self._row_numbers, T[:, -1]
        if model.classes is None:
            draw_rows(chart, x, y, self._labels, self._is_outlier)
        else:
            self._draw_classes(chart, x, y)
        if has_limit:
            chart.add_legend_entry("95% limit", GRAY, lw=1, ls="--")
        if has_limit and count == 2:
            angles = np.linspace(0, 2 * np.pi, 91)
            chart.draw_line(
                radii[0] * np.cos(angles), radii[1] * np.sin(angles), GRAY, lw=1, ls="--"
            )
        elif has_limit:
            for sign in (-1, 1):
                chart.draw_rule(GRAY, y=sign * radii[0])
        for i in self._worst_rows[: _LABEL_COUNT // 2]:
            if self._is_outlier[i]:
                chart.add_label(x[i], y[i], self._labels[i])
        return chart.create_card("Scores", "Rows that lie close together are alike to the model.")

    def _draw_classes(self, chart: Chart, x: Array, y: Array) -> None:
        """Color the first classes, by their indicator responses, and draw any others in gray."""
        survey, classes = self._survey, self._model.classes
        assert classes is not None
        columns = zip(survey.response_indexes, survey.measured.T, SERIES_COLORS, strict=False)
        groups = [(str(classes[index]), values > 0.5, color) for index, values, color in columns]
        is_other = ~np.any([is_member for _, is_member, _ in groups], axis=0)
        if is_other.any():
            groups.insert(0, ("other classes", is_other, GRAY))
        radius = 3.2 if len(x) < 300 else 2.2
        for name, rows, color in groups:
            name = shorten_text(name, 16)
            labels = np.array([f"{label} ({name})" for label in self._labels[rows]], object)
            draw_rows(chart, x[rows], y[rows], labels, self._is_outlier[rows], color, radius)
            chart.add_legend_entry(name, color, marker="o")

    def _draw_distances(self, has_q: bool) -> Card:
        """T² against Q or, where only one of them is defined, that along the rows."""
        t2, q, limits = self._survey.t2, self._survey.q, self._model.limits()
        has_both = has_q and self._model.n_components > 0
        name, title, y, y_limits = (
            ("Q", Q_TITLE, q, limits[2:]) if has_q else ("T²", T2_TITLE, t2, limits[:2])
        )
        x = t2 if has_both else self._row_numbers
        x_axis = (
            create_distance_axis(T2_TITLE, t2, limits[1]) if has_both else self._create_row_axis()
        )
        chart = Chart(x_axis, create_distance_axis(title, y, y_limits[1]))
        draw_limits(chart, name, y_limits)
        if has_both:
            draw_limits(chart, "T²", limits[:2], is_vertical=True)
        draw_rows(chart, x, y, self._labels, self._is_outlier)
        # Alternate between the distances, or one kind of outlier would take all the labels.
        candidates = [
            (order, i)
            for ratios in self._ratios
            for order, i in enumerate(select_largest(ratios, _LABEL_COUNT))
            if ratios[i] > 1
        ]
        for i in [*dict.fromkeys(i for _, i in sorted(candidates))][:_LABEL_COUNT]:
            chart.add_label(x[i], y[i], self._labels[i])
        if not has_q:
            return chart.create_card(
                "T²", "Q is not defined, because the factors explain all of X."
            )
        caption = "T² is a row's distance within the model and Q its distance from it."
        return chart.create_card("T² against Q" if has_both else "Q residuals", caption)

    def _create_row_axis(self) -> Axis:
        title = "Rows drawn, in their order"
        return create_linear_axis(title, 0, len(self._row_numbers), is_integer=True)
