"""`PLSRegression` and `PLSRegressionCV`."""

import inspect
import warnings
from dataclasses import replace
from typing import Any, Self, cast

import numpy as np
from sklearn.model_selection import LeaveOneOut

from gpu_ppls.api import cross_validate, fit
from gpu_ppls.api.arguments import check_has_components
from gpu_ppls.backends.selection import is_on_gpu, to_host
from gpu_ppls.distributed import Communicator
from gpu_ppls.errors import AccuracyError, InputError
from gpu_ppls.matrix.inputs import as_real_array
from gpu_ppls.model import Model
from gpu_ppls.model.batches import BatchAccumulator
from gpu_ppls.rows import Array
from gpu_ppls.sklearn.arrays import drop_index, find_class_labels
from gpu_ppls.sklearn.base import BasePLS
from gpu_ppls.training.options import FitOptions, is_integer

_MAX_KEPT_ELEMENTS = 1 << 12  # `fit` keeps so few values, since scikit-learn's checks continue
_LIBRARY_MODULES = ("gpu_ppls.sklearn.", "sklearn.", "imblearn.")


class PLSRegression(BasePLS):
    """A drop-in replacement for `sklearn.cross_decomposition.PLSRegression`.

    Parameters
    ----------
    n_components : int
        The number of factors.
    scale : bool
        Whether X and y are divided by their standard deviations. Both are always centred.
    max_iter, tol, copy
        Ignored: each factor is solved for directly, and X is neither copied nor modified.
    device, method : str
        As for `gpu_ppls.fit`.
    keep_moments : bool
        Whether `fit` also computes and keeps X'X, (m, m), so that `partial_fit` can add rows.

    Attributes
    ----------
    model_ : gpu_ppls.Model
        The fitted model. The other attributes are scikit-learn's.

    Examples
    --------
    >>> X = np.random.default_rng(0).normal(size=(100, 3))
    >>> PLSRegression(3).fit(X, X @ [1, -2, 3]).coef_.round(6)
    array([[ 1., -2.,  3.]])
    """

    keep_moments = False  # a pickle may predate the parameter

    def __init__(
        self,
        n_components: int = 2,
        *,
        scale: bool = True,
        max_iter: int = 500,
        tol: float = 1e-06,
        copy: bool = True,
        device: str = "auto",
        method: str = "auto",
        keep_moments: bool = False,
    ) -> None:
        self.n_components = n_components
        self.scale = scale
        self.max_iter = max_iter
        self.tol = tol
        self.copy = copy
        self.device = device
        self.method = method
        self.keep_moments = keep_moments

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit X, (n, m), and y, (n,) or (n, l). A `sample_weight` of 2 equals a repeated row."""
        X, k = self._validate_training_rows(X, y), self.n_components
        if is_integer(k) and k > min(X.shape):
            raise InputError(
                f"n_components is {k}, but its upper bound is {min(X.shape)}: "
                f"X has {len(X)} samples and {X.shape[1]} feature(s)"
            )
        self.y_labels_, weights = find_class_labels(y), drop_index(sample_weight)
        y = self._encode_labels(y)
        model = fit(X, y, k, sample_weight=weights, **self._get_fit_options())
        accumulator = self._create_accumulator() if self.keep_moments else None
        if accumulator:
            accumulator.add_batch(Communicator(), X, y, weights)
        self._accumulator, self._first_batch = accumulator, None
        if not accumulator and X.size + len(X) * model.n_responses <= _MAX_KEPT_ELEMENTS:
            rows = (X, as_real_array(y, "y"), weights)
            self._first_batch = [None if A is None else np.array(to_host(A)) for A in rows]
        if model.n_components < k:
            warnings.warn(
                f"X or y is exhausted after {model.n_components} of {k} components: "
                "the others are zero",
                stacklevel=2,
            )
        return self._set_fitted_attributes(model, X, y, k)

    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None, classes: Any = None) -> Self:
        """Add a batch of rows. The model equals one fit on all batches so far.

        Memory grows with m², and not with the rows. `x_scores_` and `y_scores_` are this batch's.
        After `fit`, it needs `keep_moments=True`. If y is text and the first batch lacks some
        labels, pass all of them as `classes` with that batch.
        """
        accumulator, comm = getattr(self, "_accumulator", None), Communicator()
        is_fitted = self.__sklearn_is_fitted__()
        X = self._validate_training_rows(X, y, min_rows=1, reset=not (accumulator or is_fitted))
        empty = self._create_accumulator()
        labels = None if classes is None else np.unique(np.asarray(to_host(classes), object))
        if not accumulator:
            accumulator = empty
            if not is_fitted:
                self.y_labels_ = find_class_labels(y) if labels is None else labels
            elif self._first_batch:
                accumulator.add_batch(comm, *self._first_batch)
            else:
                raise InputError(
                    "partial_fit cannot continue from fit, which did not keep X'X: set "
                    "keep_moments=True before fit, or pass the first rows to partial_fit too"
                )
        if labels is not None and not np.array_equal(labels, np.asarray(self.y_labels_)):
            raise InputError(f"classes must be those of the first batch, {self.y_labels_}")
        y = self._encode_labels(y)
        accumulator.options = empty.options
        accumulator.add_batch(comm, X, y, drop_index(sample_weight))
        self._accumulator, self._first_batch = accumulator, None
        if accumulator.row_count < 2:
            return self
        try:
            model = accumulator.fit_model(comm)
        except AccuracyError as error:  # later batches may yet make the other factors exact
            model = cast(Model, error.model)
            warnings.warn(
                f"X'X of the rows so far gives only {model.n_components} of {self.n_components} "
                "components exactly: the others are zero. Use fit for all of them",
                stacklevel=2,
            )
        return self._set_fitted_attributes(model, X, y, self.n_components)

    def fit_transform(self, X: Any, y: Any = None, sample_weight: Any = None) -> Any:
        """The pair of scores of X and y. The next step of a pipeline gets only those of X."""
        T = self.fit(X, y, sample_weight)._training_scores.copy()
        return T if _is_intermediate_step() else (T, self._project_y(y))

    def _create_accumulator(self) -> BatchAccumulator:
        check_has_components(self.n_components)
        options = FitOptions(self.n_components, **self._get_fit_options())
        options.check()
        # Batches are always fitted from X'X, so `method` applies only to `fit`.
        return BatchAccumulator(replace(options, method="auto"))


class PLSRegressionCV(BasePLS):
    """PLS regression with the number of factors chosen by cross-validation, all folds at once.

    Parameters
    ----------
    max_components : int, optional
        The maximum number of factors. None raises the maximum while PRESS keeps falling.
    cv : int, "loo", array-like of shape (n,), splitter or list of (train, test)
        Consecutive folds, each row's fold label, or any training and test rows.
    select : {"min", "one-sigma"}
        The least PRESS, or the fewest factors within one standard error of it.
    scale, device, method
        As for `PLSRegression`.

    Attributes
    ----------
    n_components_ : int
        The selected number of factors. `PLSRegression`'s attributes are set too.
    press_, rmsecv_, q2_ : ndarray of shape (max_components + 1, l)
        Row k is for k factors.
    """

    def __init__(
        self,
        max_components: int | None = None,
        *,
        cv: Any = 10,
        select: str = "min",
        scale: bool = True,
        device: str = "auto",
        method: str = "auto",
    ) -> None:
        self.max_components = max_components
        self.cv = cv
        self.select = select
        self.scale = scale
        self.device = device
        self.method = method

    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """Select k and fit X, (n, m), and y. Rows with equal `groups` labels share a fold."""
        X, max_k = self._validate_training_rows(X, y), self.max_components
        if max_k is not None and not (is_integer(max_k) and max_k >= 1):
            raise InputError(f"max_components must be None, or 1 or more and whole, not {max_k!r}")
        self.y_labels_ = find_class_labels(y)
        options = self._get_fit_options() | self._get_fold_options(X, y, groups)
        y = self._encode_labels(y)
        result = cross_validate(
            X, y, max_k, select=self.select, sample_weight=drop_index(sample_weight), **options
        )
        self.n_components_ = result.best
        self.press_, self.rmsecv_, self.q2_ = result.press, result.rmsecv, result.q2
        # The next step of a pipeline needs a column, even if no factor beats the mean.
        return self._set_fitted_attributes(result.model, X, y, max(result.best, 1))

    def fit_transform(
        self, X: Any, y: Any = None, sample_weight: Any = None, groups: Any = None
    ) -> Array:
        """The scores of X."""
        return self.fit(X, y, sample_weight, groups)._training_scores.copy()

    def _get_fold_options(self, X: Array, y: Any, groups: Any) -> dict[str, Any]:
        cv: Any = 10 if self.cv is None else drop_index(self.cv)
        is_splitter = hasattr(cv, "get_n_splits") and not isinstance(cv, LeaveOneOut)
        if is_splitter and self.y_labels_ is not None:
            # A stratified splitter needs the labels, and `cross_validate` gets their indicators.
            rows = np.empty((len(X), 0)) if is_on_gpu(X) else X
            return {"folds": cv.split(rows, y, to_host(groups))}
        return {"folds": cv, "groups": drop_index(groups)}


def _is_intermediate_step() -> bool:
    """Whether a Pipeline, FeatureUnion or ColumnTransformer will consume `fit_transform`'s result.

    Scripts unpack a pair from `fit_transform(X, y)`, and these need one matrix from the very
    same call, so only the caller tells the two apart. Nested pipelines only pass the result on.
    """
    frame = inspect.currentframe()
    while frame and not frame.f_code.co_name.startswith("_fit_transform_one"):
        if not frame.f_globals.get("__name__", "").startswith(_LIBRARY_MODULES):
            return False
        frame = frame.f_back
    return frame is not None
