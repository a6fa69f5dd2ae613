"""A model's page: the summary, and the charts in their order."""

from collections import Counter
from collections.abc import Iterator, Mapping

import numpy as np

from gpu_ppls.model import Classifier, Model
from gpu_ppls.model.survey import MAX_RESPONSES, Survey
from gpu_ppls.report.blocks import Block, Card, Note, Section, Table, render_page
from gpu_ppls.report.factors import draw_errors, draw_explained_variance, draw_permutations
from gpu_ppls.report.predictions import (
    RowSet,
    describe_charted_responses,
    draw_predictions,
    get_response_names,
    select_charted_responses,
)
from gpu_ppls.report.predictor_axis import PredictorAxis
from gpu_ppls.report.predictors import draw_coefficients, draw_factor_profiles, draw_spectra
from gpu_ppls.report.rows import SurveyedRows
from gpu_ppls.report.tables import format_value, tabulate_accuracy, tabulate_confusion
from gpu_ppls.report.text import shorten_text

_SCALE_NAMES = {"none": "none", "x": "X", "xy": "X and Y", "pareto": "Pareto"}
_NO_SURVEY = (
    "This model holds no rows, so predicted against measured, the scores and T² against Q are "
    "missing. To get them, keep the .survey.npz file from the same fit beside the model file. "
    "In Python, pass survey=True to fit or cross_validate."
)


def render(model: Model | Classifier, title: str) -> str:
    """Render a model's report. Its size is bounded, whatever the numbers of rows and columns.

    Parameters
    ----------
    model : Model or Classifier
        The charts of rows need its survey.
    title : str

    Returns
    -------
    str
        A complete HTML page.
    """
    model = model.model if isinstance(model, Classifier) else model
    facts = {
        "Rows": f"{model.n_samples:,}",
        "Predictors": f"{model.n_features:,}",
        "Responses" if model.classes is None else "Classes": f"{model.n_responses:,}",
        "Factors": f"{model.n_components:,}",
        "X explained": f"{model.explained_x_variance.sum():.2%}",
        "Scaling": _SCALE_NAMES.get(model.scale, model.scale),
    }
    kind = "model" if model.classes is None else "discriminant analysis"
    return render_page(f"Partial Least Squares {kind}", title, facts, _create_blocks(model))


def _create_blocks(model: Model) -> Iterator[Block]:
    k, validation, responses = model.n_components, model.validation, select_charted_responses(model)
    survey = model.survey if model.survey and model.survey.labels else None
    yield from _create_summary(model)

    if responses and (k or validation):
        yield Section("Factors", describe_charted_responses(model, responses))
        yield draw_errors(model, responses)
        if k:
            yield draw_explained_variance(model, responses)
    if model.permutation_test:
        is_q2 = validation and not validation.is_validation_set and model.classes is None
        yield draw_permutations(model.permutation_test, "Q²" if is_q2 else "Score")

    if cards := list(_create_prediction_cards(model, survey, responses)):
        yield Section("Predictions")
        yield from cards
    if cards := list(_create_predictor_cards(model, survey, responses)):
        yield Section("Predictors")
        yield from cards

    if survey:
        rows = SurveyedRows(model, survey)
        yield Section("Rows and outliers", rows.describe_coverage())
        yield from rows.create_cards()
    else:
        yield Section("Rows and outliers")
        yield Note(_NO_SURVEY)


def _create_summary(model: Model) -> Iterator[Block]:
    k, requested_k = model.n_components, model.run.asked
    yield Card("Fit", _describe_fit(model), "whole", table=_tabulate_responses(model))
    if not k:
        prediction = "training mean" if model.classes is None else "most frequent class"
        yield Note(f"This model has no factors: it predicts the {prediction} for every row.")
    elif k < requested_k:
        yield Note(f"{k} of the {requested_k} factors asked for reach least squares.")
    for note in model.run.actionable_notes[:10]:
        yield Note(f"Note: {shorten_text(str(note), 300)}.")


def _tabulate_responses(model: Model) -> Table:
    listed = slice(MAX_RESPONSES)
    columns = {
        "Explained": [f"{value:.2%}" for value in model.explained_y_variance[:, listed].sum(0)],
        "Training RMSE": list(map(format_value, model.rmse()[listed])),
    }
    if validation := model.validation:
        k = _get_validated_k(model)
        columns[validation.error_name] = list(map(format_value, validation.rmsecv[k, listed]))
        columns["Q²"] = [f"{q2:.4f}" for q2 in validation.q2[k, listed]]
        if validation.baseline_rmse is not None:
            columns["Last-value RMSE"] = list(map(format_value, validation.baseline_rmse[listed]))
    pairs = zip(get_response_names(model)[listed], model.solution.y_squares[listed], strict=True)
    names = [name if squares > 0 else f"{name} (constant)" for name, squares in pairs]
    header = ["Response" if model.classes is None else "Class indicator", *columns]
    return Table(header, list(zip(names, *columns.values(), strict=True)))


def _describe_fit(model: Model) -> str:
    devices = ", ".join(
        f"{count} × {name}" if count > 1 else str(name)
        for name, count in Counter(model.run.devices).items()
    )
    text = f"Fitted by the {model.run.method} method{' with DPLS' * model.dpls} on {devices}"
    if model.window:
        text += f", from windows of {model.window} values"
    if model.lags:
        text += f", with lags 0 to {model.lags}"
    if model.preprocessing:
        text += f". Preprocessing: {', '.join(model.preprocessing.steps)}"
    if model.n_responses > MAX_RESPONSES:
        text += f". gpu-ppls show --json has {model.n_responses - MAX_RESPONSES:,} more responses"
    return f"{text}."


def _get_validated_k(model: Model) -> int:
    assert model.validation
    return min(model.n_components, len(model.validation.press) - 1)


def _create_prediction_cards(
    model: Model, survey: Survey | None, responses: Mapping[int, str]
) -> Iterator[Card]:
    validation, test = model.validation, survey.test if survey else None
    confusion = validation.confusion if validation else None
    if confusion is not None:
        yield tabulate_confusion(model, confusion[_get_validated_k(model)], "held-out")
    if test:
        yield tabulate_accuracy(model, test, "test")
    has_confusion = confusion is not None or (test and test.confusion is not None)
    if survey and model.n_components and not has_confusion:
        for response, name in responses.items():
            row_sets = _select_row_sets(model, survey, response)
            yield from draw_predictions(row_sets, response, name, model.limits(), len(responses))


def _select_row_sets(model: Model, survey: Survey, response: int) -> list[RowSet]:
    """The held-out and the test rows or, if neither has this response, the training rows."""
    row_sets, validation, held_out, test = [], model.validation, survey.held_out, survey.test
    if validation and held_out and response in held_out.response_indexes:
        name = "validation" if validation.is_validation_set else "held-out"
        error = validation.rmsecv[_get_validated_k(model), response]
        row_sets.append(RowSet(name, held_out, validation.error_name, error))
    if test and test.sample:
        error = test.metrics["rmse"][np.searchsorted(test.sample.response_indexes, response)]
        row_sets.append(RowSet("test", test.sample, "RMSEP", error))
    return row_sets or [RowSet("training", survey.training, "RMSE", model.rmse()[response])]


def _create_predictor_cards(
    model: Model, survey: Survey | None, responses: Mapping[int, str]
) -> Iterator[Card]:
    axis = PredictorAxis(model)
    if survey and (raw := survey.raw_spectra):
        preprocessed = survey.preprocessed_spectra if model.preprocessing else None
        caption = f"{len(raw.labels)} training rows."
        yield draw_spectra(axis, raw, "Raw spectra", caption, "half" if preprocessed else "whole")
        if preprocessed and model.preprocessing:
            caption = f"The same rows after {', '.join(model.preprocessing.steps)}."
            yield draw_spectra(axis, preprocessed, "Preprocessed spectra", caption, "half")
    if model.n_components:
        for response, name in responses.items():
            yield draw_coefficients(axis, model, response, name)
        yield from draw_factor_profiles(axis, model)
