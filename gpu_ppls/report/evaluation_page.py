"""An evaluation's page: a model's accuracy and alarms on new rows."""

from collections.abc import Iterator

from gpu_ppls.model import Model
from gpu_ppls.model.evaluation import Evaluation
from gpu_ppls.model.survey import Accuracy
from gpu_ppls.report.blocks import Block, Note, Section, render_page
from gpu_ppls.report.monitoring import create_worst_row_cards, draw_control_charts
from gpu_ppls.report.predictions import (
    RowSet,
    describe_charted_responses,
    draw_predictions,
    select_charted_responses,
)
from gpu_ppls.report.tables import tabulate_accuracy


def render_evaluation(model: Model, evaluation: Evaluation, title: str) -> str:
    """Render the report of a model on new rows. Its size is bounded.

    Parameters
    ----------
    model : Model
    evaluation : Evaluation
        From an `EvaluationCollector` of the same model.
    title : str

    Returns
    -------
    str
        A complete HTML page.
    """
    facts = {
        "Rows": f"{evaluation.row_count:,}",
        "Predictors": f"{model.n_features:,}",
        "Factors": f"{evaluation.k:,}",
        "Alarms": f"{evaluation.alarm_count:,}",
        "Alarm rate": f"{evaluation.alarm_count / max(evaluation.row_count, 1):.2%}",
    }
    kind = "Evaluation of a Partial Least Squares model"
    return render_page(kind, title, facts, _create_blocks(model, evaluation))


def _create_blocks(model: Model, evaluation: Evaluation) -> Iterator[Block]:
    if evaluation.accuracy:
        yield from _create_accuracy_blocks(model, evaluation.accuracy, evaluation.k)
    else:
        yield Note("The data has no measured responses, so there are no metrics.")
    if charts := list(draw_control_charts(model, evaluation)):
        yield Section(
            "Control charts",
            "T² is a row's distance within the model and Q its distance from it. "
            "Each 99% limit is passed by about 1% of the rows that resemble the training rows.",
        )
        yield from charts
        yield Section("Contributions")
        yield from create_worst_row_cards(model, evaluation)


def _create_accuracy_blocks(model: Model, accuracy: Accuracy, k: int) -> Iterator[Block]:
    sample, responses = accuracy.sample, select_charted_responses(model)
    yield Section("Predictions", describe_charted_responses(model, responses) if sample else "")
    yield tabulate_accuracy(model, accuracy, "evaluated")
    if sample:
        errors = dict(zip(sample.response_indexes.tolist(), accuracy.metrics["rmse"], strict=True))
        for response, name in responses.items():
            row_sets = [RowSet("evaluated", sample, "RMSEP", errors[response])]
            yield from draw_predictions(row_sets, response, name, model.limits(k), len(responses))
