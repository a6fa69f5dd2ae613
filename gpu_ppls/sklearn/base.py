"""What the estimators share."""

from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from sklearn import base
from sklearn.utils.validation import check_is_fitted, validate_data

from gpu_ppls.backends.selection import to_host
from gpu_ppls.errors import InputError
from gpu_ppls.matrix.inputs import as_real_array
from gpu_ppls.model import Model
from gpu_ppls.names import format_names
from gpu_ppls.rows import Array
from gpu_ppls.sklearn.arrays import apply_affine_map, check_matrix, pad_columns


class PLSEstimator(
    base.ClassNamePrefixFeaturesOutMixin,  # type: ignore[misc]
    base.TransformerMixin,  # type: ignore[misc]
    base.BaseEstimator,  # type: ignore[misc]
):
    """The checks of parameters and rows that regression and classification share."""

    scale: bool
    device: str
    method: str
    model_: Model

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "model_")

    def _get_fit_options(self, scale: str = "xy") -> dict[str, Any]:
        if not isinstance(self.scale, bool | np.bool_):
            raise InputError(f"scale must be True or False, not {self.scale!r}")
        return {
            "scale": scale if self.scale else "none",
            "method": self.method,
            "device": self.device,
        }

    def _validate_training_rows(
        self, data: Any, y: Any, min_rows: int = 2, reset: bool = True
    ) -> Array:
        X = check_matrix(data, min_rows)
        validate_data(
            self, data if hasattr(data, "columns") else X, y, reset, skip_check_array=True
        )
        return X

    def _validate_new_rows(self, data: Any) -> Array:
        check_is_fitted(self)
        return self._validate_training_rows(data, "no_validation", min_rows=1, reset=False)

    def _add_feature_names(self, model: Model) -> Model:
        names = getattr(self, "feature_names_in_", None)
        return model if names is None else replace(model, x_names=names.tolist())


class BasePLS(base.RegressorMixin, base.MultiOutputMixin, PLSEstimator):  # type: ignore[misc]
    """A `Model`, under scikit-learn's names."""

    y_labels_: Array | None

    def predict(self, X: Any, copy: bool = True) -> Array:
        """Predict y: (n,) if it was a vector, else (n, l). `copy` is ignored; X is not modified."""
        X = self._validate_new_rows(X)
        return self.model_.predict(X)

    def transform(self, X: Any, y: Any = None, copy: bool = True) -> Any:
        """The scores of X or, with y, the pair of scores of X and y."""
        X = self._validate_new_rows(X)
        T = pad_columns(self.model_.transform(X), self._n_features_out)
        return T if y is None else (T, self._project_y(y))

    def inverse_transform(self, X: Any, y: Any = None) -> Any:
        """Reconstruct the predictors from the scores X and, given y's scores, the responses."""
        check_is_fitted(self)
        rows = apply_affine_map(X, "X", self.x_loadings_.T * self._x_std, offset=self._x_mean)
        if y is None:
            return rows
        return rows, apply_affine_map(y, "y", self.y_loadings_.T * self._y_std, offset=self._y_mean)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """R², averaged over the responses."""
        from sklearn.metrics import r2_score

        predicted = to_host(self.predict(X))
        y = self._encode_labels(y)
        return float(r2_score(to_host(y), predicted, sample_weight=to_host(sample_weight)))

    @cached_property
    def coef_(self) -> Array:
        """(l, m): the coefficients. Computed on first access, because they may be large."""
        return self.model_.coefficients().T

    @cached_property
    def x_scores_(self) -> Array:
        """(n, k): the training rows' scores. They are copied from the GPU on first access."""
        T: Array = to_host(self._training_scores)
        return T

    @cached_property
    def y_scores_(self) -> Array:
        """(n, k): each factor's projection of scaled y, deflated by the earlier factors."""
        T, Q = self.x_scores_, self.y_loadings_
        QQ = Q.T @ Q
        U: Array = self._centred_y / self._y_std @ Q - T @ np.triu(QQ, 1)
        U /= np.where(QQ.diagonal() > 0, QQ.diagonal(), 1)
        return U

    @cached_property
    def y_rotations_(self) -> Array:
        """(l, k): Q (Q'Q)⁺ with scikit-learn's cut-off, without squaring Q's condition number."""
        Q = self.y_loadings_
        rotations: Array = np.linalg.pinv(Q, (Q.shape[1] * np.finfo(np.float64).eps) ** 0.5).T
        return rotations

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds no GPU memory, so it loads on any machine."""
        state = dict(super().__getstate__())
        if "_training_scores" in state:
            state["_training_scores"] = self.x_scores_
        return state

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.regressor_tags.poor_score = True  # two factors need not fit well
        return tags

    def _encode_labels(self, y: Any) -> Any:
        """One indicator column for each training label, or y itself if there were none."""
        if self.y_labels_ is None:
            return y
        indicators = np.asarray(y, object).reshape(-1, 1) == self.y_labels_
        if not (is_known := indicators.any(axis=1)).all():
            raise InputError(
                f"y at row {np.argmin(is_known)} is not among the training labels: "
                + format_names(list(map(str, self.y_labels_)))
            )
        return indicators

    def _set_fitted_attributes(self, model: Model, X: Array, y: Any, width: int) -> Self:
        """Set the fitted attributes, with columns of zeros for factors that were not found."""
        for cached in ("coef_", "x_scores_", "y_scores_", "y_rotations_"):
            self.__dict__.pop(cached, None)
        s = model.solution
        self._x_mean, self._x_std = s.x_mean, s.x_scale
        self._y_mean, self._y_std = s.y_mean, s.y_scale
        self._n_features_out = width
        self.x_weights_ = pad_columns(model.weights, width)
        self.x_loadings_ = pad_columns(model.loadings, width)
        self.x_rotations_ = pad_columns(model.rotations, width)
        self.y_loadings_ = pad_columns(model.y_loadings, width)
        self.y_weights_ = self.y_loadings_.copy()
        self.intercept_ = model.intercept()
        self.n_iter_ = [1] * model.n_components
        # Not deferred, because the caller may modify or free X once fit returns.
        self._training_scores = pad_columns(model.transform(X), width)
        self._centred_y = to_host(as_real_array(y, "y")).reshape(len(X), -1) - s.y_mean
        self.model_ = self._add_feature_names(model)
        return self

    def _project_y(self, y: Any) -> Array:
        y = self._encode_labels(y)
        return apply_affine_map(
            y, "y", self.y_rotations_ / self._y_std[:, None], shift=self._y_mean
        )
