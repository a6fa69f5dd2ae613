"""Prediction intervals, from the absolute residuals of held-out rows."""

from numbers import Real

import numpy as np

from gpu_ppls.errors import InputError
from gpu_ppls.model.records import Validation
from gpu_ppls.pls.solution import Solution
from gpu_ppls.rows import Array

# Part of the model format: row i of `Validation.residual_quantiles` is for level i.
QUANTILE_LEVELS = np.array([*(np.arange(1, 20) / 20), 0.96, 0.97, 0.98, 0.99, 0.995, 0.998])


def compute_residual_quantiles(residuals: Array, weights: Array) -> Array:
    """Summarize held-out residuals as split conformal prediction does.

    Parameters
    ----------
    residuals : ndarray of shape (s, k + 1, l)
        On the host, in Y's own units.
    weights : ndarray of shape (s,)
        Only their ratios matter. At least one is positive.

    Returns
    -------
    ndarray of shape (levels, k + 1, l)
        The bound on a new row's absolute residual at each of the first `QUANTILE_LEVELS`: those
        up to s / (s + 1), since s rows resolve no higher level.
    """
    sizes, s = np.abs(residuals), len(weights)
    is_uniform = weights.min() == weights.max()
    if not is_uniform:
        sizes, weights = sizes[weights > 0], weights[weights > 0] / weights.max()
    n = s if is_uniform else weights.sum() ** 2 / weights.dot(weights)
    fractions = QUANTILE_LEVELS * ((n + 1) / n) - 1e-9
    fractions = fractions[fractions <= 1]
    if not is_uniform:
        return np.quantile(sizes, fractions, axis=0, weights=weights, method="inverted_cdf")
    sizes.sort(axis=0)
    quantiles: Array = sizes[(fractions * s).astype(np.intp)]
    return quantiles


def compute_half_widths(validation: Validation | None, solution: Solution, level: float) -> Array:
    """(l,): half the width of the interval that holds a new response with probability `level`."""
    if not (isinstance(level, Real) and 0 < level < 1):
        raise InputError(f"level must be between 0 and 1, such as 0.95, got {level!r}")
    if validation is None:
        raise InputError(
            "prediction intervals need held-out residuals, but this model was not validated: "
            "use the model from cross_validate, or fit with --cv"
        )
    from scipy.special import stdtrit

    n = validation.weight if validation.is_validation_set else solution.n
    degrees = max(n - 1, 1)
    t = stdtrit(degrees, (1 + float(level)) / 2)
    widths: Array = t * validation.rmsecv[solution.k]
    if validation.residual_quantiles is not None:
        # Between the stored levels and beyond the last, the width is linear in Student's quantile.
        quantiles = validation.residual_quantiles[:, solution.k]
        knots = stdtrit(degrees, (1 + QUANTILE_LEVELS[: len(quantiles)]) / 2)
        for response, column in enumerate(quantiles.T):
            width = np.interp(t, [0, *knots], [0, *column])
            widths[response] = width * max(t / knots[-1], 1)
    return widths
