"""PLS-DA: a model of class indicators, with linear discriminant analysis of its scores."""

import os
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpu_ppls.backends.device import Device
from gpu_ppls.backends.selection import to_host
from gpu_ppls.distributed import wrap_communicator
from gpu_ppls.errors import InputError
from gpu_ppls.matrix.inputs import check_row_count
from gpu_ppls.matrix.labels import check_row_labels, drop_index_columns
from gpu_ppls.model.application import activate_array_device
from gpu_ppls.model.metrics import ClassMetrics, summarize_confusion
from gpu_ppls.model.model import Model
from gpu_ppls.names import format_names
from gpu_ppls.pls.discriminant import (
    Discriminant,
    compute_confusion,
    compute_log_posteriors,
    fit_discriminant,
)
from gpu_ppls.rows import Array


@dataclass(frozen=True, eq=False, repr=False)
class Classifier:
    """A PLS-DA classifier, from `fit_classifier` or `load`.

    The parameters X, `k` and `device` of its methods are those of `Model.predict`.

    Attributes
    ----------
    model : Model
        The regression on one indicator column per class, with the loadings, VIP and diagnostics.
    """

    model: Model

    def __post_init__(self) -> None:
        if self.model.classes is None:
            raise InputError("model is a regression model, without classes: use fit_classifier")

    def __repr__(self) -> str:
        return (
            f"<gpu_ppls.Classifier: {self.n_components} factors from {self.model.n_samples} rows, "
            f"{self.model.n_features} predictors and {len(self.classes)} classes>"
        )

    @property
    def classes(self) -> Array:
        """(l,): the labels, in the order of `predict_proba`'s columns."""
        return np.asarray(self.model.classes)

    @property
    def n_components(self) -> int:
        """The number of factors."""
        return self.model.n_components

    def predict(self, X: Any, k: int | None = None, *, device: str | Device | None = None) -> Array:
        """Predict each row's most probable class.

        Returns
        -------
        ndarray of shape (...,)
            Labels, in host memory.
        """
        labels: Array = self.classes[self._predict_indices(X, k, device)]
        return labels

    def predict_proba(
        self, X: Any, k: int | None = None, *, device: str | Device | None = None
    ) -> Array:
        """Compute each class's probability, with the training proportions as priors.

        Returns
        -------
        ndarray of shape (..., l)
        """
        T = self.transform(X, k, device=device)
        *shape, factor_count = T.shape
        s = self.model.solution.truncate(factor_count)
        statistics = (s.tt, s.Q, s.y_mean, s.weight, s.count)
        discriminant = fit_discriminant(*(np.asarray(value)[None] for value in statistics))
        with activate_array_device(T) as home:
            batch = T.reshape(1, int(np.prod(shape)), factor_count)
            discriminant = Discriminant(*map(home.upload, discriminant))
            probabilities: Array = home.xp.exp(compute_log_posteriors(batch, discriminant, home.xp))
            return probabilities.reshape(*shape, len(self.classes))

    def transform(
        self, X: Any, k: int | None = None, *, device: str | Device | None = None
    ) -> Array:
        """Compute the scores, (..., k)."""
        return self.model.transform(X, k, device=device)

    def compute_metrics(
        self,
        X: Any,
        labels: Any,
        k: int | None = None,
        *,
        device: str | Device | None = None,
        comm: Any = None,
    ) -> ClassMetrics:
        """Compare the predicted classes of X, (n, m), with the actual `labels`, (n,).

        With `comm`, each rank passes its own rows, and all get the metrics of all rows.

        Returns
        -------
        ClassMetrics
        """
        with closing(wrap_communicator(comm)) as ranks, ranks.propagate_errors():
            predicted = self._predict_indices(X, k, device).reshape(-1, 1)
            actual = find_class_indices(labels, self.classes, len(predicted))
            check_row_labels(X=X, labels=labels)
            (confusion,) = compute_confusion(actual, predicted, None, len(self.classes))
            return summarize_confusion(np.sum(ranks.allgather(confusion), axis=0).astype(np.int64))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model file, as `Model.save` does. `load` returns a classifier from it."""
        self.model.save(path)

    def _predict_indices(self, X: Any, k: int | None, device: str | Device | None) -> Array:
        probabilities = self.predict_proba(X, k, device=device)
        with activate_array_device(probabilities) as home:
            return home.download(probabilities.argmax(axis=-1))


def find_class_indices(labels: Any, classes: Array, row_count: int) -> Array:
    """(row_count,): each label's index in `classes`. An unknown label is an error."""
    labels = to_host(drop_index_columns(labels))
    labels = np.asarray(labels, object if isinstance(labels, list | tuple) else None)
    labels = check_row_count(labels, "labels", row_count)
    index = {label: position for position, label in enumerate(classes)}
    indices = np.fromiter((index.get(label, -1) for label in labels), np.intp, row_count)
    if (indices < 0).any():
        row = int(indices.argmin())
        raise InputError(
            f"labels at row {row} is {labels[row : row + 1].tolist()[0]!r:.60}, which is not among "
            f"the model's {classes.dtype.name} classes: {format_names(list(map(str, classes)))}"
        )
    return indices
