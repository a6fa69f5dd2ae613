"""A fitted model."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from gpu_ppls.backends.device import Device
from gpu_ppls.backends.selection import to_host
from gpu_ppls.distributed import wrap_communicator
from gpu_ppls.errors import InputError
from gpu_ppls.matrix.labels import check_row_labels
from gpu_ppls.model.application import activate_array_device, apply_to_rows, copy_rows
from gpu_ppls.model.diagnostics import (
    Contributions,
    Diagnostics,
    compute_contributions,
    compute_distances,
    compute_limits,
)
from gpu_ppls.model.forecasting import check_window_model, forecast_series
from gpu_ppls.model.interpretation import Opls, compute_selectivity_ratio, rotate_to_opls
from gpu_ppls.model.intervals import compute_half_widths
from gpu_ppls.model.metrics import Metrics, as_measured_matrix, compare_responses
from gpu_ppls.model.projection import Projection, create_predictor, create_scorer, project_rows
from gpu_ppls.model.records import ModelState
from gpu_ppls.model.serialization import write_model
from gpu_ppls.names import generate_names
from gpu_ppls.pls.nipals import truncate_nipals
from gpu_ppls.pls.solution import Solution
from gpu_ppls.rows import Array
from gpu_ppls.training.options import is_integer


class Model(ModelState):
    """A PLS model, from `fit`, `cross_validate` or `load`.

    It has m predictors and l responses. Wherever a method takes `k`, it uses only the first k
    factors; None uses all. New rows are raw, since the stored preprocessing is applied to them.
    They may have any leading axes, as an image does. Results are on the same device as the rows.

    Attributes
    ----------
    x_names, y_names : list of str or None
        The column names of the training data.
    run : Run
        How the fit ran: `method`, `ranks`, `devices`, `seconds` and `notes`.
    validation : Validation or None
        For a validated model: `press`, `rmsecv` and `q2`, with one row for each k from 0.
    survey : Survey or None
        The sample of rows that the report plots, after `survey=True`.

    Examples
    --------
    >>> from gpu_ppls import fit
    >>> X = np.random.default_rng(0).normal(size=(100, 3))
    >>> model = fit(X, X @ [1, -2, 3], n_components=3)
    >>> model.predict([[1, 1, 1]]).round(6), model.transform(X, k=2).shape
    (array([2.]), (100, 2))
    """

    def __repr__(self) -> str:
        return (
            f"<gpu_ppls.Model: {self.n_components} factors from {self.n_samples} rows, "
            f"{self.n_features} predictors and {self.n_responses} responses>"
        )

    @property
    def n_components(self) -> int:
        """The number of factors. It is below the requested number if X or y was exhausted."""
        return self.solution.k

    @property
    def n_samples(self) -> int:
        """The number of training rows over all ranks, excluding rows of weight 0."""
        return self.solution.count

    @property
    def n_features(self) -> int:
        """The number of predictors, m."""
        return len(self.solution.x_mean)

    @property
    def n_responses(self) -> int:
        """The number of responses, l."""
        return len(self.solution.y_mean)

    @property
    def predictor_names(self) -> list[str]:
        """`x_names`, or x1, x2, ... if the data had none."""
        return self.x_names or [f"x{j + 1}" for j in range(self.n_features)]

    @property
    def response_names(self) -> list[str]:
        """`y_names`, or y or y1, y2, ... if the data had none."""
        return self.y_names or generate_names("y", self.n_responses)

    @property
    def weights(self) -> Array:
        """W, (m, k): orthonormal, with each column's largest entry positive."""
        return self.solution.W.T.copy()

    @property
    def loadings(self) -> Array:
        """P, (m, k): centred and scaled X is about scores @ P'."""
        return self.solution.P.T.copy()

    @property
    def rotations(self) -> Array:
        """R, (m, k): the scores are centred and scaled X @ R."""
        return self.solution.R.T.copy()

    @property
    def y_loadings(self) -> Array:
        """Q, (l, k): centred and scaled Y is about scores @ Q'."""
        Q: Array = (self.solution.Q / self.solution.y_scale).T
        return Q

    @property
    def explained_x_variance(self) -> Array:
        """(k,): the fraction of the variance of scaled X that each factor explains."""
        return self.solution.x_shares / (self.solution.x_squares or 1)

    @property
    def explained_y_variance(self) -> Array:
        """(k, l): the fraction of each response's variance that each factor explains."""
        squares = self.solution.y_squares
        return self.solution.y_shares / np.where(squares > 0, squares, 1)

    def rmse(self, k: int | None = None) -> Array:
        """(l,): the error on the training rows, resolved down to 1e-7 of a response's spread."""
        s = self._truncate(k)
        rmse: Array = np.sqrt(np.maximum(s.y_squares - s.y_shares.sum(axis=0), 0) / s.weight)
        return rmse

    def coefficients(self, k: int | None = None) -> Array:
        """(m, l): the regression coefficients, in the units of the unscaled data."""
        s = self._truncate(k)
        B: Array = (s.Q.T @ s.R / s.x_scale).T
        return B

    def intercept(self, k: int | None = None) -> Array:
        """(l,), such that preprocess(X) @ coefficients + intercept is the prediction."""
        s = self._truncate(k)
        intercept: Array = s.y_mean - s.R @ (s.x_mean / s.x_scale) @ s.Q
        return intercept

    def vip(self, k: int | None = None) -> Array:
        """(m,): each predictor's importance in the projection. The squares sum to m."""
        s = self._truncate(k)
        explained = (s.y_shares / s.y_scale**2).sum(axis=1)
        vip: Array = np.sqrt(self.n_features * (explained / (explained.sum() or 1)) @ s.W**2)
        return vip

    def predict(self, X: Any, k: int | None = None, *, device: str | Device | None = None) -> Array:
        """Predict the responses of new rows.

        Parameters
        ----------
        X : array-like of shape (n, m) or (..., m)
            A data frame's columns are matched by name.
        k : int, optional
            The number of factors to use.
        device : str, optional
            Where to compute, if not on X's device.

        Returns
        -------
        ndarray of shape (...,) if y was a vector, else (..., l)
        """
        predictor = self._predictor if k is None else create_predictor(self, self._truncate(k))
        Y = project_rows(self, X, predictor, device)
        return Y[..., 0] if self.single_response else Y

    def predict_interval(
        self,
        X: Any,
        level: float = 0.95,
        k: int | None = None,
        *,
        device: str | Device | None = None,
    ) -> tuple[Array, Array]:
        """Compute prediction intervals from the held-out residuals of a validated model.

        Parameters
        ----------
        level : float
            The probability that a response lies in its interval. The others are `predict`'s.

        Returns
        -------
        low, high : ndarray
            Each has the shape of the predictions.
        """
        half_widths = compute_half_widths(self.validation, self._truncate(k), level)
        Y = self.predict(X, k, device=device)
        with activate_array_device(Y) as home:
            half_widths = home.upload(half_widths)
            return Y - half_widths, Y + half_widths

    def forecast(self, series: Any, horizon: int, k: int | None = None) -> Array:
        """Predict the values after the end of a series, each from the m before it.

        The model must have been fitted to sliding windows, with the oldest value first.

        Parameters
        ----------
        series : array-like of shape (length,)
            Only its last m values are used.
        horizon : int
            The number of values to predict.
        k : int, optional
            The number of factors to use.

        Returns
        -------
        ndarray of shape (horizon,)
        """
        check_window_model(self)
        predictor = create_predictor(self, self._truncate(k))
        return forecast_series(
            self, series, horizon, lambda x: project_rows(self, x[None], predictor, None).item()
        )

    def transform(
        self, X: Any, k: int | None = None, *, device: str | Device | None = None
    ) -> Array:
        """Compute the scores of new rows. The parameters are `predict`'s.

        Returns
        -------
        ndarray of shape (..., k)
        """
        return project_rows(self, X, create_scorer(self, self._truncate(k)), device)

    def preprocess(self, X: Any, *, device: str | Device | None = None) -> Array:
        """Apply the stored steps, without centring or scaling. The parameters are `predict`'s.

        Returns
        -------
        ndarray of shape (..., m)
            A float64 copy, to which `coefficients` and `intercept` apply.
        """
        return self._apply(copy_rows, X, device)[0]

    def diagnostics(
        self, X: Any, k: int | None = None, *, device: str | Device | None = None
    ) -> Diagnostics:
        """Each row's Hotelling T² and Q residual, with their 95% and 99% limits.

        The parameters are `predict`'s.

        Returns
        -------
        Diagnostics
        """
        t2, q = self._apply(partial(compute_distances, solution=self._truncate(k)), X, device)
        return Diagnostics(t2, q, *self.limits(k))

    def compute_contributions(
        self, X: Any, k: int | None = None, *, device: str | Device | None = None
    ) -> Contributions:
        """Split each row's T² and Q among the predictors. The parameters are `predict`'s.

        Returns
        -------
        Contributions
        """
        compute = partial(compute_contributions, solution=self._truncate(k))
        return Contributions(*self._apply(compute, X, device))

    def compute_metrics(
        self,
        X: Any,
        y: Any,
        k: int | None = None,
        *,
        device: str | Device | None = None,
        comm: Any = None,
    ) -> Metrics:
        """Compare the predictions for X with measured responses.

        Parameters
        ----------
        y : array-like of shape (n,) or (n, l)
            A data frame's columns are matched by name.
        comm : mpi4py.MPI.Intracomm, optional
            Each rank passes its own rows, and all get the metrics of all rows. The other
            parameters are `predict`'s.

        Returns
        -------
        Metrics
        """
        with closing(wrap_communicator(comm)) as ranks, ranks.propagate_errors():
            predicted = to_host(self.predict(X, k, device=device))
            predicted = predicted[..., None] if self.single_response else predicted
            measured = as_measured_matrix(y, self.y_names, predicted.shape)
            check_row_labels(X=X, y=y)
            return compare_responses(measured, predicted.reshape(measured.shape), ranks)

    def compute_selectivity_ratio(self, k: int | None = None) -> Array:
        """Compute each predictor's ratio of explained to residual variance, for each response.

        Returns
        -------
        ndarray of shape (m, l)
        """
        return compute_selectivity_ratio(self._truncate(k), self.scale)

    def compute_opls(self, k: int | None = None) -> Opls:
        """Rotate the factors into one predictive and k - 1 orthogonal components.

        It needs one response, or two classes. The predictions do not change.

        Returns
        -------
        Opls
        """
        if self.n_responses != (1 if self.classes is None else 2):
            kind = "responses" if self.classes is None else "classes"
            raise InputError(
                f"OPLS needs one response or two classes, but this model has {self.n_responses} "
                f"{kind}"
            )
        return rotate_to_opls(self._truncate(k), self.transform)

    def limits(self, k: int | None = None) -> tuple[float, float, float, float]:
        """The limits of T² at 95% and 99%, and then those of Q, which may be NaN."""
        s = self._truncate(k)
        distances = self.validation.distances if self.validation else None
        held_out = None if distances is None else distances[:, :, s.k]
        return compute_limits(s, float(np.asarray(self.q_variation)[s.k]), held_out)

    def truncate(self, k: int | None) -> Model:
        """Create the model of the first k factors, to use or save it without a refit.

        It keeps the validation, and so has prediction intervals. With fewer factors it has no
        survey, standard errors or permutation test, which belong to the full model.

        Returns
        -------
        Model
        """
        solution = self._truncate(k)
        if solution.k == self.n_components:
            return self
        return replace(
            self,
            solution=solution,
            q_variation=np.asarray(self.q_variation)[: solution.k + 1],
            run=replace(self.run, asked=solution.k),
            validation=self.validation and replace(self.validation, rule="manual"),
            survey=None,
            standard_errors=None,
            standard_error_method=None,
            jackknife_degrees=None,
            permutation_test=None,
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model file. An existing file at `path` is replaced atomically.

        It holds no per-row data. A survey is written to NAME.survey.npz, which `load` also reads.
        """
        write_model(self, path)

    @cached_property
    def _predictor(self) -> Projection:
        return create_predictor(self, self.solution)

    def _truncate(self, k: int | None) -> Solution:
        if k is None:
            return self.solution
        max_k = self.run.asked
        if not (is_integer(k) and 0 <= k <= max_k):
            raise InputError(f"k must be a whole number from 0 to this model's {max_k}, not {k!r}")
        if self.missing == "nipals":
            return truncate_nipals(self.solution, k)
        return self.solution.truncate(k)

    def _apply(
        self, compute: Callable[..., list[Array]], X: Any, device: str | Device | None
    ) -> list[Array]:
        compute = partial(compute, allow_missing=self.missing == "nipals")
        return apply_to_rows(self, X, compute, 1, device)
