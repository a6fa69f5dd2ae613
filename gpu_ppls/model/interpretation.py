"""Views of a fitted model that follow from its factors: OPLS and the selectivity ratio."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gpu_ppls.backends.device import Device
from gpu_ppls.backends.kernels import EPS
from gpu_ppls.errors import InputError
from gpu_ppls.model.application import activate_array_device
from gpu_ppls.pls.solution import Solution
from gpu_ppls.rows import Array


@dataclass(frozen=True, eq=False)
class Opls:
    """The result of `Model.compute_opls`: 1 predictive and k - 1 orthogonal components.

    Attributes
    ----------
    weights, loadings : ndarray of shape (m,)
        Of the predictive component, for centred and scaled X. Its scores rise with y.
    orthogonal_weights, orthogonal_loadings : ndarray of shape (m, k - 1)
        Of the components whose scores are uncorrelated with y.
    y_loading : float
        The prediction is the mean of y plus this times the predictive score.
    explained_x_variance : ndarray of shape (k,)
        Each component's fraction of the variance of scaled X, the predictive one first.
    rotation : ndarray of shape (k, k)
        The OPLS scores are the model's scores with k factors times this matrix.
    """

    weights: Array
    loadings: Array
    orthogonal_weights: Array
    orthogonal_loadings: Array
    y_loading: float
    explained_x_variance: Array
    rotation: Array = field(repr=False)
    _transform_pls: Callable[..., Array] = field(repr=False)

    def transform(self, X: Any, *, device: str | Device | None = None) -> Array:
        """Compute the scores of new rows. The parameters are `Model.predict`'s.

        Returns
        -------
        ndarray of shape (..., k)
            The predictive score, then the orthogonal ones.
        """
        T = self._transform_pls(X, len(self.rotation), device=device)
        with activate_array_device(T) as home:
            return T @ home.upload(self.rotation)


def rotate_to_opls(solution: Solution, transform_pls: Callable[..., Array]) -> Opls:
    """Rotate the factors of a model whose responses are all proportional to its last."""
    if not solution.k:
        raise InputError("OPLS needs at least one factor, but k is 0")
    q, norms = solution.Q[:, -1], np.sqrt(solution.tt)
    # OPLS has the PLS weights, signed by q: the later ones negated, and the first one used last.
    signs = np.where(q < 0, 1, -1)
    signs[0] *= -1
    # X W' = T C, where C is bidiagonal and only its first column covaries with y. C is also P W',
    # but only for complete data, and this form keeps the predictions with missing cells too.
    covariances = solution.tt * q
    ratios = covariances[1:] / np.where(covariances[:-1] != 0, covariances[:-1], np.inf)
    C = np.eye(solution.k) - np.diag(ratios, 1)
    # Deflation orthogonalizes the columns in turn.
    basis, triangle = np.linalg.qr(norms[:, None] * np.roll(C * signs, -1, axis=1))
    basis, lengths = np.roll(basis, 1, axis=1), np.roll(triangle.diagonal(), 1)
    W = solution.W * signs[:, None]
    P = (norms[:, None] * basis / lengths).T @ solution.P
    return Opls(
        weights=W[0],
        loadings=P[0],
        orthogonal_weights=W[1:].T,
        orthogonal_loadings=P[1:].T,
        y_loading=float((q * norms) @ basis[:, 0] / lengths[0]),
        explained_x_variance=lengths**2 * (P * P).sum(axis=1) / solution.x_squares,
        rotation=basis * lengths / norms[:, None],
        _transform_pls=transform_pls,
    )


def compute_selectivity_ratio(solution: Solution, scale: str) -> Array:
    """(m, l): each column's variance along a response's fitted values, over its other variance."""
    if solution.column_squares is not None:
        squares = solution.column_squares[:, None]
    elif scale != "none":
        squares = np.array(solution.weight * (1 - 1 / solution.n))
    else:
        raise InputError(
            "the selectivity ratio needs each predictor's variance, which a format 1 model file "
            "does not hold: fit the model again"
        )
    # With missing cells both sums are estimates, and the factors' may be the larger.
    squares = np.maximum(squares, (solution.tt @ solution.P**2)[:, None])
    norms = np.sqrt(solution.y_shares.sum(axis=0))
    explained = solution.P.T @ (solution.tt[:, None] * solution.Q / np.where(norms > 0, norms, 1))
    explained *= explained
    residual = np.maximum(squares - explained, EPS * squares)
    ratio: Array = np.divide(explained, residual, out=np.zeros_like(explained), where=residual > 0)
    return ratio
