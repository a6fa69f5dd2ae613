"""Models with the optional parts that the report draws, built from independent plain refits."""

from dataclasses import replace

import numpy as np

import gpu_ppls
from gpu_ppls.backends.selection import open_device
from gpu_ppls.distributed import Communicator
from gpu_ppls.matrix.data_matrix import DataMatrix
from gpu_ppls.matrix.inputs import create_formatter
from gpu_ppls.matrix.shard import Shard
from gpu_ppls.model import Classifier
from gpu_ppls.model.evaluation import EvaluationCollector
from gpu_ppls.model.metrics import compare_responses
from gpu_ppls.model.survey import create_survey
from gpu_ppls.progress import Monitor
from gpu_ppls.rows import iterate_slices


def generate_data(n=80, m=40, l=1):
    rng = np.random.default_rng(0)
    latent = rng.normal(size=(n, 3))
    X = latent @ rng.normal(size=(3, m)) + 0.1 * rng.normal(size=(n, m))
    return X, latent @ rng.normal(size=(3, l)) + 0.1 * rng.normal(size=(n, l))


def fit_with_survey(X, Y, k=3):
    return gpu_ppls.fit(X, Y, k, survey=True)


def create_shard(X, Y, device=None, comm=None):
    device, comm = device or open_device("cpu", 0, 1), comm or Communicator()
    counts, formatter = comm.allgather(len(X)), create_formatter("X")
    matrix, first_row = DataMatrix(X, device, formatter), sum(counts[: comm.rank])
    return Shard(matrix, device.upload(Y), None, first_row, sum(counts), formatter, comm, Monitor())


def predict_held_out(X, Y, k, fold_count=5):
    predicted = np.empty(Y.shape)
    for rows in np.array_split(np.arange(len(X)), fold_count):
        model = gpu_ppls.fit(np.delete(X, rows, 0), np.delete(Y, rows, 0), k)
        predicted[rows] = model.predict(X[rows]).reshape(len(rows), -1)
    return predicted


def create_validated_model(X, Y, raw=None):
    """A model whose survey has held-out rows and, if X is `raw` preprocessed, spectra."""
    model, shard = gpu_ppls.cross_validate(X, Y, 6, folds=5).model, create_shard(X, Y)
    held_out = np.arange(len(X))[:1024], predict_held_out(X, Y, model.n_components)[:1024, :16]
    raw = None if raw is None else create_shard(raw, Y).X
    survey = create_survey(shard, model.solution, None, True, raw=raw, held_out=held_out)
    return replace(model, survey=survey)


def create_classifier(class_count=3, n=90):
    """A model of class indicators, with the confusion matrices of plain refits, and its data."""
    X, _ = generate_data(n)
    indexes, max_k = np.arange(n) % class_count, 5
    X += 0.12 * np.random.default_rng(1).normal(size=(class_count, 40))[indexes]
    Y, classes = np.eye(class_count)[indexes], np.array([f"class {i}" for i in range(class_count)])
    confusion = np.zeros((max_k + 1, class_count, class_count))
    for rows in np.array_split(np.arange(n), 3):
        refit = gpu_ppls.fit(np.delete(X, rows, 0), np.delete(Y, rows, 0), max_k)
        classifier = Classifier(replace(refit, classes=classes))
        for k in range(max_k + 1):
            confusion[k] += classifier.compute_metrics(
                X[rows], classes[indexes[rows]], k
            ).confusion_matrix
    model = gpu_ppls.cross_validate(X, Y, max_k, folds=3, survey=True).model
    validation = replace(model.validation, confusion=confusion)
    return replace(model, classes=classes, validation=validation), X, classes[indexes]


def evaluate_rows(model, X, Y=None, metrics=None, block_height=10_000, comm=None, k=None):
    """Collective: evaluate this rank's rows, whose labels are "s" and their global index."""
    comm = comm or Communicator()
    first_row = sum(comm.allgather(len(X))[: comm.rank])
    collector = EvaluationCollector(
        model, len(X), lambda rows: [f"s{row + first_row}" for row in rows], comm, k
    )
    predicted = None if Y is None else model.predict(X, k).reshape(Y.shape)
    for rows in iterate_slices(0, len(X), block_height):
        responses = () if Y is None else (Y[rows], predicted[rows])
        collector.add_block(rows.start, X[rows], model.diagnostics(X[rows], k), *responses)
    return collector.merge_ranks(metrics if Y is None else compare_responses(Y, predicted, comm))
