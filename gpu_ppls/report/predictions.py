"""Predicted against measured, and the residuals."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gpu_ppls.model import Model
from gpu_ppls.model.decimation import select_largest
from gpu_ppls.model.diagnostics import Diagnostics
from gpu_ppls.model.survey import PredictionSample
from gpu_ppls.report.axes import compute_bulk_range, create_linear_axis
from gpu_ppls.report.blocks import Card
from gpu_ppls.report.chart import Chart
from gpu_ppls.report.rows import draw_rows
from gpu_ppls.report.style import BLUE, GRAY, ORANGE
from gpu_ppls.report.text import shorten_text
from gpu_ppls.rows import Array

_MAX_CHARTED_RESPONSES = 4
_MAX_POINTS = 2400  # over all responses and sets of rows, which bounds the page's size
_KEPT_EXTREME_COUNT = 20
_LABEL_COUNT = 3


class RowSet(NamedTuple):
    """Rows whose predictions of one response are drawn in one color."""

    name: str  # such as "held-out"
    sample: PredictionSample
    error_name: str
    error: float  # over all rows, not only the sample's


class _Points(NamedTuple):
    labels: Array
    measured: Array
    predicted: Array
    is_outlier: Array


def get_response_names(model: Model) -> list[str]:
    """A classifier's responses are named by the classes that they indicate."""
    return model.response_names if model.classes is None else list(map(str, model.classes))


def select_charted_responses(model: Model) -> dict[int, str]:
    """The indexes and names of the first few responses that are not constant."""
    indexes = np.flatnonzero(model.solution.y_squares > 0)[:_MAX_CHARTED_RESPONSES]
    if model.classes is not None and model.n_responses == 2:  # the indicators mirror each other
        indexes = indexes[:1]
    names = get_response_names(model)
    return {index: names[index] for index in indexes.tolist()}


def describe_charted_responses(model: Model, responses: Mapping[int, str]) -> str:
    """Say which responses have charts, unless all do."""
    if len(responses) == model.n_responses:
        return ""
    if model.classes is not None:
        counts = f"{len(responses)} of the {model.n_responses:,}"
        return f"The explained variance and the coefficients are drawn for {counts} classes."
    return (
        f"The charts show {len(responses)} of the {model.n_responses:,} responses: "
        "the first that are not constant."
    )


def draw_predictions(
    row_sets: Sequence[RowSet],
    response: int,
    name: str,
    limits: tuple[float, float, float, float],
    response_count: int,
) -> Iterator[Card]:
    """Two charts of one or two sets of rows, for one of `response_count` charted responses."""
    max_count = _MAX_POINTS // (response_count * len(row_sets))
    selections = [_select_points(rows.sample, response, limits, max_count) for rows in row_sets]
    joined = _Points(*map(np.concatenate, zip(*selections, strict=True)))
    if not len(joined.labels):
        return
    ends = [*compute_bulk_range(joined.measured), *compute_bulk_range(joined.predicted)]
    low, high = min(ends), max(ends)
    x = create_linear_axis("Measured", low - (high - low) / 25, high + (high - low) / 25, 0.01)
    comparison = Chart(x, replace(x, title=x.title.replace("Measured", "Predicted")), "third")
    comparison.draw_line(np.array([x.start, x.end]), np.array([x.start, x.end]), GRAY, lw=1)

    residuals = joined.measured - joined.predicted
    below, above = compute_bulk_range(residuals)
    below, above = min(below, -above / 3), max(above, -below / 3)
    residual_chart = Chart(
        create_linear_axis("Predicted", *compute_bulk_range(joined.predicted)),
        create_linear_axis("Measured − predicted", below, above, 0.08),
        "most",
    )
    residual_chart.draw_rule(GRAY, ls="-")

    colors = (BLUE, ORANGE) if len(row_sets) > 1 else (None,)
    for rows, points, color in zip(row_sets, selections, colors, strict=False):
        labels, measured, predicted, is_outlier = points
        draw_rows(comparison, measured, predicted, labels, is_outlier, color)
        draw_rows(residual_chart, predicted, measured - predicted, labels, is_outlier, color)
        for chart in (comparison, residual_chart):
            chart.add_legend_entry(rows.name, color or BLUE, marker="o")
    threshold = max(3 * min(rows.error for rows in row_sets), 1e-6 * (high - low))
    for i in select_largest(abs(residuals), _LABEL_COUNT):
        if abs(residuals[i]) > threshold:
            comparison.add_label(joined.measured[i], joined.predicted[i], joined.labels[i])
            residual_chart.add_label(joined.predicted[i], residuals[i], joined.labels[i])

    caption = " ".join(f"On the {r.name} rows: {r.error_name} {r.error:.4g}." for r in row_sets)
    yield comparison.create_card(f"Predicted {shorten_text(name, 20)}", caption)
    counts = zip(row_sets, selections, strict=True)
    drawn = " and ".join(f"{len(points.labels):,} {rows.name} rows" for rows, points in counts)
    caption = f"{drawn} are drawn. Red marks a row past a 99% limit of T² or Q."
    yield residual_chart.create_card(f"Residuals of {shorten_text(name, 40)}", caption)


def _select_points(
    sample: PredictionSample,
    response: int,
    limits: tuple[float, float, float, float],
    max_count: int,
) -> _Points:
    """The rows that have both values, thinned evenly but for the largest errors."""
    column = sample.response_indexes.tolist().index(response)
    measured, predicted = sample.measured[:, column], sample.predicted[:, column]
    errors = abs(measured - predicted)
    rows = np.flatnonzero(np.isfinite(errors))
    if len(rows) > max_count:
        even_rows = rows[np.linspace(0, len(rows) - 1, max_count).astype(np.int64)]
        rows = np.union1d(even_rows, select_largest(errors, _KEPT_EXTREME_COUNT))
    is_outlier = Diagnostics(sample.t2, sample.q, *limits).outliers
    labels = np.array(sample.labels, object)
    return _Points(labels[rows], measured[rows], predicted[rows], is_outlier[rows])
