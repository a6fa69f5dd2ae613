"""The tables that both pages have: metrics, confusion matrices and the most unusual rows."""

from collections.abc import Sequence

import numpy as np

from gpu_ppls.model import Model
from gpu_ppls.model.decimation import select_largest
from gpu_ppls.model.diagnostics import Diagnostics
from gpu_ppls.model.evaluation import compute_limit_ratios
from gpu_ppls.model.metrics import summarize_confusion
from gpu_ppls.model.survey import Accuracy
from gpu_ppls.report.blocks import Card, Cell, Table
from gpu_ppls.report.text import shorten_text
from gpu_ppls.rows import Array

_MAX_CLASSES = 20
_METRIC_NAMES = {
    "rmse": "RMSEP",
    "bias": "Bias",
    "sep": "SEP",
    "slope": "Slope",
    "rpd": "RPD",
    "r2": "R²",
}


def format_value(value: float) -> str:
    return f"{value:#.4g}".removesuffix(".") if np.isfinite(value) else "not defined"


def tabulate_accuracy(model: Model, accuracy: Accuracy, row_kind: str) -> Card:
    """The metrics or the confusion matrix of rows that did not influence the model."""
    if accuracy.confusion is not None:
        return tabulate_confusion(model, accuracy.confusion, row_kind)
    assert accuracy.sample is not None
    names, responses = model.response_names, accuracy.sample.response_indexes
    columns = [map(format_value, accuracy.metrics[key]) for key in _METRIC_NAMES]
    rows = list(zip([names[c] for c in responses], *columns, strict=True))
    caption = f"On {accuracy.row_count:,} rows. The bias is the mean of measured − predicted."
    if len(responses) < model.n_responses:
        caption += f" --json has all {model.n_responses:,} responses."
    table = Table(["Response", *_METRIC_NAMES.values()], rows)
    return Card(f"Metrics of the {row_kind} rows", caption, "whole", table=table)


def tabulate_confusion(model: Model, confusion: Array, row_kind: str) -> Card:
    """Actual against predicted classes. Of too many classes, those with the most errors."""
    assert model.classes is not None
    totals, correct = confusion.sum(axis=1), confusion.diagonal()
    shown = np.sort(select_largest(totals + confusion.sum(axis=0) - 2 * correct, _MAX_CLASSES))
    names = {i: shorten_text(str(model.classes[i]), 48) for i in shown}

    def create_cell(i: int, j: int) -> Cell:
        count, fraction = confusion[i, j], confusion[i, j] / (totals[i] or 1)
        text = f"{count:,.0f}" if count.is_integer() else f"{count:,.4g}"
        tooltip = f"{fraction:.1%} of {names[i]} predicted as {names[j]}"
        return Cell(text, float(np.sqrt(fraction)), i != j, tooltip if count else "")

    rows: list[Sequence[str | Cell]] = []
    for i, name in names.items():
        recall = f"{correct[i] / totals[i]:.1%}" if totals[i] else "no rows"
        rows.append([name, *(create_cell(i, j) for j in shown), recall])
    metrics = summarize_confusion(confusion)
    caption = (
        f"Balanced accuracy {metrics.balanced_accuracy:.1%}, accuracy {metrics.accuracy:.1%}. "
        "Each row is an actual class, and each column a predicted one."
    )
    if len(shown) < len(confusion):
        caption += f" These {len(shown)} of the {len(confusion):,} classes have the most errors."
    table = Table(["Actual class", *names.values(), "Correct"], rows)
    return Card(f"Confusion matrix of the {row_kind} rows", caption, "whole", table=table)


def tabulate_distances(
    labels: Sequence[str], worst: Diagnostics, summary: str, causes: Sequence[str] | None = None
) -> Card:
    """The T² and Q of the worst rows, and optionally the predictor that contributes most."""
    t2_ratios, q_ratios = compute_limit_ratios(worst)
    has_q, rows = not np.isnan(worst.q_limit_99), []
    for i, label in enumerate(labels):
        exceeded = [name for name, ratios in (("T²", t2_ratios), ("Q", q_ratios)) if ratios[i] > 1]
        t2 = format_value(worst.t2[i]), f"{t2_ratios[i]:,.2f}"
        q = (format_value(worst.q[i]), f"{q_ratios[i]:,.2f}") if has_q else ("not defined", "")
        cause = [shorten_text(causes[i], 32)] if causes else []
        rows.append([label, *t2, *q, " and ".join(exceeded) or "neither", *cause])
    header = ["Row", "T²", "T² / limit", "Q", "Q / limit", "Past the limit of"]
    table = Table([*header, "Largest contribution"] if causes else header, rows)
    q_limit = f" and {worst.q_limit_99:.4g} for Q" if has_q else ""
    caption = f"{summary} The limit is {worst.t2_limit_99:.4g} for T²{q_limit}."
    return Card("The most unusual rows", caption, "whole", table=table)
