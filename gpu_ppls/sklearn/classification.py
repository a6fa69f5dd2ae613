"""`PLSClassifier`."""

from dataclasses import replace
from typing import Any, Self

import numpy as np
from sklearn import base
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import assert_all_finite, column_or_1d

from gpu_ppls.api import fit_classifier
from gpu_ppls.backends.selection import to_host
from gpu_ppls.model import Classifier
from gpu_ppls.rows import Array
from gpu_ppls.sklearn.arrays import drop_index, pad_columns
from gpu_ppls.sklearn.base import PLSEstimator


class PLSClassifier(base.ClassifierMixin, PLSEstimator):  # type: ignore[misc]
    """PLS-DA: PLS on class indicators, then linear discriminant analysis of the scores.

    Parameters
    ----------
    n_components : int, optional
        The number of factors. None selects it by the held-out balanced error.
    cv : int, "loo", array-like of shape (n,), splitter or list of (train, test), optional
        The folds for that choice. The default is 10 stratified folds, or fewer for fewer rows.
    scale : bool
        Whether X is divided by its standard deviations.
    device, method : str
        As for `gpu_ppls.fit`.

    Attributes
    ----------
    classes_ : ndarray of shape (l,)
    n_components_ : int
        The number of factors that were selected or found.
    classifier_ : gpu_ppls.Classifier
    model_ : gpu_ppls.Model
        Its regression on the indicators.

    Examples
    --------
    >>> X = np.random.default_rng(0).normal(size=(100, 3))
    >>> PLSClassifier(2).fit(X, X[:, 0] > 0).predict([[2, 0, 0]])
    array([ True])
    """

    def __init__(
        self,
        n_components: int | None = None,
        *,
        cv: Any = None,
        scale: bool = True,
        device: str = "auto",
        method: str = "auto",
    ) -> None:
        self.n_components = n_components
        self.cv = cv
        self.scale = scale
        self.device = device
        self.method = method

    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """Fit X, (n, m), and class labels y, (n,). Rows with equal `groups` labels share a fold."""
        X, options = self._validate_training_rows(X, y), self._get_fit_options("x")
        labels = column_or_1d(to_host(y), warn=True)
        assert_all_finite(labels, input_name="y")
        check_classification_targets(labels)
        if self.n_components is None:
            options |= {"folds": drop_index(self.cv), "groups": drop_index(groups)}
        weights = drop_index(sample_weight)
        model = fit_classifier(X, labels, self.n_components, sample_weight=weights, **options).model
        self.classes_ = np.asarray(model.classes, labels.dtype)
        self.model_ = replace(self._add_feature_names(model), classes=self.classes_)
        self.classifier_, self.n_components_ = Classifier(self.model_), model.n_components
        self._n_features_out = self.n_components or max(model.n_components, 1)
        return self

    def predict(self, X: Any) -> Array:
        """(n,): each row's most probable class, in host memory."""
        X = self._validate_new_rows(X)
        return self.classifier_.predict(X)

    def predict_proba(self, X: Any) -> Array:
        """(n, l): the probability of each of `classes_`."""
        X = self._validate_new_rows(X)
        return self.classifier_.predict_proba(X)

    def transform(self, X: Any) -> Array:
        """(n, k): the scores."""
        X = self._validate_new_rows(X)
        return pad_columns(self.model_.transform(X), self._n_features_out)
