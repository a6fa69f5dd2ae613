"""A model's charts along the predictors: spectra, coefficients, loadings and VIP."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from gpu_ppls.model import Model
from gpu_ppls.model.survey import Spectra
from gpu_ppls.report.axes import create_linear_axis
from gpu_ppls.report.blocks import Card
from gpu_ppls.report.predictor_axis import PredictorAxis
from gpu_ppls.report.style import BLUE, GRAY, GREEN, SERIES_COLORS
from gpu_ppls.report.text import shorten_text

_LOADING_COUNT = 3


def draw_spectra(
    axis: PredictorAxis, spectra: Spectra, heading: str, caption: str, size: str
) -> Card:
    """A few training rows. A row has the same color before and after preprocessing."""
    observed = spectra.values[~np.isnan(spectra.values)]
    low, high = (observed.min(), observed.max()) if len(observed) else (0, 0)
    chart = axis.create_chart(create_linear_axis("Value", low, high), size)
    rows = zip(spectra.columns, spectra.values, SERIES_COLORS, spectra.labels, strict=False)
    for columns, values, color, label in rows:
        axis.draw_curve(chart, columns, values, color, shorten_text(label, 48))
    return chart.create_card(heading, caption)


def draw_coefficients(axis: PredictorAxis, model: Model, response: int, name: str) -> Card:
    """One response's coefficients, with their intervals if the model has standard errors."""
    solution, errors = model.solution, model.standard_errors
    # The coefficients of all responses may not fit in memory.
    single = replace(solution, Q=solution.Q[:, [response]], y_mean=solution.y_mean[[response]])
    single_model = replace(model, solution=single)
    values, margin = (
        single_model.coefficients().T,
        None if errors is None else 2 * errors[:, response],
    )
    chart = axis.draw_series(values, "Coefficient", [BLUE], "whole", margin)
    chart.draw_rule(GRAY, ls="-")
    units = "the preprocessed predictors" if model.preprocessing else "the data"
    caption = f"In the units of {units}. The intercept is {single_model.intercept()[0]:.6g}."
    if margin is not None:
        method = f" ({model.standard_error_method})" if model.standard_error_method else ""
        caption += (
            f" The intervals are ± 2 standard errors{method}, about 95%:"
            f" {np.count_nonzero(abs(values) > margin):,} of the {len(margin):,} exclude 0."
        )
    return chart.create_card(f"Coefficients for {shorten_text(name, 40)}", caption)


def draw_factor_profiles(axis: PredictorAxis, model: Model) -> Iterator[Card]:
    """The loadings of the first factors, and the VIP with its highest peaks named."""
    P = model.solution.P[:_LOADING_COUNT]
    chart = axis.draw_series(P, "Loading", SERIES_COLORS, "whole")
    chart.draw_rule(GRAY, ls="-")
    for index, fraction in enumerate(model.explained_x_variance[: len(P)]):
        chart.add_legend_entry(f"factor {index + 1} ({fraction:.1%} of X)", SERIES_COLORS[index])
    yield chart.create_card("Loadings", "The pattern in X that each factor describes.")

    vip = model.vip()
    chart = axis.draw_series(vip[None], "VIP", [GREEN], "whole")
    chart.draw_rule(GRAY, "VIP = 1", y=1)
    axis.label_peaks(chart, vip, 1)
    above_count = np.count_nonzero(vip > 1 + 1e-9)
    yield chart.create_card(
        "Variable importance in the projection",
        f"Above 1, which marks average importance: {above_count:,} of the {len(vip):,} predictors.",
    )
