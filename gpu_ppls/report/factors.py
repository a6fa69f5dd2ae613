"""The charts that judge the model as a whole: errors, explained variance and permutations."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from gpu_ppls.model import Model
from gpu_ppls.model.records import PermutationScores
from gpu_ppls.report.axes import Axis, compute_bulk_range, create_linear_axis
from gpu_ppls.report.blocks import Card
from gpu_ppls.report.chart import Chart
from gpu_ppls.report.style import BLACK, BLUE, GRAY, RED, SERIES_COLORS
from gpu_ppls.report.text import shorten_text
from gpu_ppls.rows import Array

_MAX_CURVE_POINTS = 60
_MAX_HISTOGRAM_BINS = 40


class _Curve(NamedTuple):
    name: str
    values: Array  # for 0, 1, ... factors
    color: str
    line_style: str = "-"


def draw_errors(model: Model, responses: Mapping[int, str]) -> Card:
    """The error for each number of factors, with the selected number marked."""
    validation = model.validation
    title, curves = _create_error_curves(model, responses)
    main = curves[0].values
    # Too many factors can make the error explode, which would flatten the part that matters.
    high = min(max(curve.values.max() for curve in curves), 3 * main[0])
    chart = _draw_curves(curves, create_linear_axis(title, 0, high))
    if not validation:
        caption = "On the training rows, which understates the error. The model was not validated."
        return chart.create_card("Training error", caption)
    k = min(model.n_components, len(main) - 1)
    chart.draw_rule(RED, f"chosen: {k}", x=k)
    chart.draw_points(np.array([k]), main[[k]], RED, [f"chosen: k = {k}, {main[k]:.4g}"], 5)
    chart.add_label(k, 0.95 * high, f"chosen: {k}", RED)
    caption = f"On {validation.plan}, which selected k by the {validation.rule} rule."
    return chart.create_card("Validation error", caption)


def draw_explained_variance(model: Model, responses: Mapping[int, str]) -> Card:
    """The cumulative fraction of X and of each response."""
    x_percent = 100 * _accumulate_factors(model.explained_x_variance)
    y_percent = 100 * _accumulate_factors(model.explained_y_variance)
    curves = [_Curve("X", x_percent, GRAY), *_create_response_curves(responses, y_percent)]
    chart = _draw_curves(curves, create_linear_axis("Explained, %", 0, 100))
    return chart.create_card("Explained variance", "Cumulative, on the training rows.")


def draw_permutations(test: PermutationScores, score_name: str) -> Card:
    """A histogram of the scores of permuted responses, and the model's own score."""
    scores = test.scores[np.isfinite(test.scores)]
    low, high = compute_bulk_range(scores) if len(scores) else (test.score, test.score)
    x = create_linear_axis(score_name, min(low, test.score), max(high, test.score))
    bin_width = max((high - low) / _MAX_HISTOGRAM_BINS, (x.end - x.start) / 200)
    edges = low + bin_width * np.arange(int((high - low) / bin_width) + 2)
    counts, _ = np.histogram(scores.clip(low, high), edges)
    y = create_linear_axis("Permutations", 0, int(counts.max()), 0.1, is_integer=True)
    chart, is_drawn = Chart(x, y, "whole"), counts > 0
    ranges, counts = np.column_stack([edges[:-1], edges[1:]])[is_drawn], counts[is_drawn]
    tooltips = [f"{a:.3g} to {b:.3g}: {n:,}" for (a, b), n in zip(ranges, counts, strict=True)]
    chart.draw_bars(ranges + np.diff(ranges) * [0.04, -0.04], counts, GRAY, tooltips)
    chart.draw_rule(RED, f"this model: {test.score:.4g}", x=test.score, ls="-")
    chart.add_label(test.score, 0.92 * y.end, f"this model: {test.score:.3g}", RED)
    caption = (
        f"The scores of {len(test.scores):,} fits to permuted responses, of which "
        f"{np.count_nonzero(scores >= test.score):,} reach this model's: p = {test.p_value:.3g}."
    )
    if ((scores < low) | (scores > high)).any():
        caption += " The outermost bars include a few scores far beyond them."
    return chart.create_card("Permutation test", caption)


def _create_error_curves(model: Model, responses: Mapping[int, str]) -> tuple[str, list[_Curve]]:
    """The title of the y axis, and the curves. The first is the one that selects k."""
    validation, solution = model.validation, model.solution
    if validation and (balanced_error := validation.balanced_error) is not None:
        return "Balanced error, %", [_Curve("balanced error", 100 * balanced_error, BLUE)]
    unexplained = np.maximum(1 - _accumulate_factors(model.explained_y_variance), 0)
    training = model.rmse(0) * np.sqrt(unexplained)
    name, rmse = (validation.error_name, validation.rmsecv) if validation else ("RMSE", training)
    if model.n_responses > 1:
        pooled = _scale_to_first(np.linalg.norm(rmse / solution.y_scale, axis=1))
        curves = _create_response_curves(responses, _scale_to_first(rmse))
        return f"{name}, % of that with no factors", [
            _Curve("all responses", pooled, BLACK),
            *curves,
        ]
    curves = [_Curve(name, rmse[:, 0], BLUE)]
    if validation:
        curves.append(_Curve("training RMSE", training[:, 0], GRAY, "--"))
        if validation.baseline_rmse is not None and np.isfinite(validation.baseline_rmse[0]):
            baseline = np.full(len(rmse), validation.baseline_rmse[0])
            curves.append(_Curve("same as the last value", baseline, SERIES_COLORS[1], "--"))
    return name, curves


def _accumulate_factors(fractions: Array) -> Array:
    """The sums of the first 0, 1, ... rows."""
    sums: Array = np.insert(fractions, 0, 0, axis=0).cumsum(axis=0)
    return sums


def _scale_to_first(values: Array) -> Array:
    percent: Array = 100 * values / np.where(values[0] > 0, values[0], 1)
    return percent


def _create_response_curves(responses: Mapping[int, str], values: Array) -> list[_Curve]:
    pairs = zip(responses.items(), SERIES_COLORS, strict=False)
    return [_Curve(shorten_text(name, 16), values[:, c], color) for (c, name), color in pairs]


def _draw_curves(curves: Sequence[_Curve], y: Axis) -> Chart:
    """The first curve lies on top."""
    max_k = max(len(curve.values) for curve in curves) - 1
    chart = Chart(create_linear_axis("Factors", 0, max_k, 0.03, is_integer=True), y)
    for curve in curves:
        chart.add_legend_entry(curve.name, curve.color, ls=curve.line_style)
    for name, values, color, line_style in reversed(curves):
        chart.draw_line(np.arange(len(values)), values, color, name, ls=line_style)
        ks = np.arange(0, len(values), max_k // _MAX_CURVE_POINTS + 1)
        tooltips = [f"{name}, k = {k}: {values[k]:.4g}" for k in ks]
        chart.draw_points(ks, values[ks], color, tooltips, 2.5 if max_k < 40 else 1.5, zorder=2.7)
    return chart
