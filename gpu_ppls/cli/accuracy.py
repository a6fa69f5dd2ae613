"""Compare a model's predictions with measured responses, for `evaluate` and `fit --test`."""

from functools import partial
from typing import Any

import numpy as np

from gpu_ppls.cli.datasets import get_row_labels
from gpu_ppls.cli.scoring import RowScorer
from gpu_ppls.cli.summary import summarize_metrics
from gpu_ppls.distributed import Communicator
from gpu_ppls.io import Dataset
from gpu_ppls.model.evaluation import Evaluation, EvaluationCollector
from gpu_ppls.model.metrics import ClassMetrics, Metrics, compare_responses, summarize_confusion
from gpu_ppls.pls.discriminant import compute_confusion
from gpu_ppls.progress import Monitor
from gpu_ppls.rows import Array


def evaluate_dataset(
    scorer: RowScorer,
    data: Dataset,
    comm: Communicator,
    monitor: Monitor,
    drop_missing: bool = False,
) -> tuple[Evaluation, dict[str, Any]]:
    """Collective. Return what the report draws, and the metrics for the summary."""
    model, Y = scorer.model, data.Y
    get_labels = partial(get_row_labels, data)
    collector = EvaluationCollector(model, data.X.shape[0], get_labels, comm, scorer.k)
    predicted = np.empty((0, 0) if Y is None else Y.shape)
    for block in scorer.iterate_blocks(data, drop_missing, monitor):
        responses: tuple[Array, ...] = ()
        if Y is not None:
            predicted[block.rows] = block.predicted
            responses = (Y[block.rows], block.predicted) if model.classes is None else ()
        collector.add_block(block.rows.start, block.X, block.diagnostics, *responses)
    metrics = None if Y is None else _compute_metrics(Y, predicted, model.classes is not None, comm)
    evaluation = collector.merge_ranks(metrics)
    counts = {
        "n_samples": evaluation.row_count,
        "n_alarms": evaluation.alarm_count,
        "rows_left_out": data.left_out,
    }
    accuracy = {} if metrics is None else summarize_metrics(metrics)
    return evaluation, accuracy | summarize_baseline(data, comm) | counts


def _compute_metrics(
    Y: Array, predicted: Array, has_classes: bool, comm: Communicator
) -> Metrics | ClassMetrics:
    if not has_classes:
        return compare_responses(Y, predicted, comm)
    actual, classes = Y.argmax(axis=1), predicted.argmax(axis=1)[:, None]
    (confusion,) = compute_confusion(actual, classes, None, Y.shape[1])
    return summarize_confusion(np.sum(comm.allgather(confusion), axis=0).astype(np.int64))


def summarize_baseline(data: Dataset, comm: Communicator) -> dict[str, Any]:
    """Collective: the error of repeating the last value, if the rows are an unweighted series."""
    if data.Y is None or data.last_values is None or data.weights is not None:
        return {}
    if not np.any(comm.allgather(np.isfinite(data.last_values).any(axis=0)), axis=0).all():
        return {}
    return {"baseline_rmse": compare_responses(data.Y, data.last_values, comm).rmse.tolist()}
