"""Linear discriminant analysis of the scores of B models whose Y holds class indicators.

The scores are centred and orthogonal, so their class means and pooled covariance follow from the
factors, without a pass over the data. `xp` is NumPy or CuPy.
"""

from typing import Any, NamedTuple

import numpy as np

from gpu_ppls.rows import Array

_MIN_PRIOR = 1e-12  # below it a class is absent, and its mean indicator is rounding noise
_MIN_WITHIN_FRACTION = 1e-10  # of a direction's variance; perfectly separated classes have 0
_TIE_MARGIN = 1e-11  # in log prior: the first of tied classes wins, whatever the rounding


class Discriminant(NamedTuple):
    """Scores times `whitening` have unit covariance within the classes.

    `whitening` is upper triangular, so the first factors of each array are a smaller model's.
    """

    whitening: Array  # (B, k, k)
    centroids: Array  # (B, k, l), of the whitened scores
    log_priors: Array  # (B, 1, l), and -inf for an absent class


def fit_discriminant(
    tt: Array, Q: Array, y_mean: Array, weight: Array, count: Array, xp: Any = np
) -> Discriminant:
    """From tt (B, k), Q (B, k, l) in Y's own units, y_mean (B, l), weight (B,) and count (B,).

    The arguments may be on the host or on `xp`'s device. A factor with tt = 0 is ignored.
    """
    tt, Q, y_mean, weight, count = (xp.asarray(a, float) for a in (tt, Q, y_mean, weight, count))
    tt, priors, k = tt[:, :, None], y_mean[:, None], tt.shape[1]
    weight, count = weight[:, None, None], count[:, None, None]
    has_factor, has_class = tt > 0, priors > _MIN_PRIOR
    norms, priors = xp.sqrt(xp.where(has_factor, tt, 1.0)), xp.where(has_class, priors, 1.0)
    log_priors = xp.where(has_class, xp.log(priors) - _TIE_MARGIN * xp.arange(Q.shape[2]), -np.inf)
    if not k:
        return Discriminant(xp.zeros((len(Q), 0, 0)), Q, log_priors)

    # For scores of unit norm, the total scatter is I and that between the classes is A A'.
    class_norms = xp.sqrt(weight * priors)
    A = xp.where(has_factor & has_class, Q, 0.0) * norms / class_norms
    within = xp.eye(k) - A @ A.mT
    smallest = xp.linalg.eigvalsh(within)[:, :1, None]
    within += xp.maximum(_MIN_WITHIN_FRACTION - 2 * smallest, 0.0) * xp.eye(k)

    n = xp.maximum(weight, count)  # as `get_effective_rows`
    divisor = weight / n * xp.maximum(n - has_class.sum(axis=2, keepdims=True), 1.0)
    inverse = xp.linalg.inv(xp.linalg.cholesky(within)) * xp.tri(k) * xp.sqrt(divisor)
    return Discriminant(inverse.mT * has_factor / norms, inverse @ (A / class_norms), log_priors)


def compute_log_posteriors(T: Array, discriminant: Discriminant, xp: Any = np) -> Array:
    """(B, h, l): the log probability of each class, from the finite scores T, (B, h, k)."""
    whitening, centroids, log_priors = discriminant
    evidence: Array = T @ (whitening @ centroids)
    evidence += log_priors - (centroids * centroids).sum(axis=1, keepdims=True) / 2
    evidence -= evidence.max(axis=2, keepdims=True)
    evidence -= xp.log(xp.exp(evidence).sum(axis=2, keepdims=True))
    return evidence


def predict_classes(T: Array, discriminant: Discriminant, xp: Any = np) -> Array:
    """(B, h, k + 1): the index of the most probable class with 0 to k factors.

    T is (B, h, k) and finite. The temporaries are (B, h, l).
    """
    whitening, centroids, log_priors = discriminant
    (B, h, k), Z = T.shape, T @ whitening
    classes: Array = xp.empty((B, h, k + 1), np.int64)
    classes[:, :, 0] = log_priors.argmax(axis=2)
    evidence = log_priors
    for a in range(k):
        centroid = centroids[:, a : a + 1]
        evidence = evidence + (Z[:, :, a : a + 1] - centroid / 2) * centroid
        classes[:, :, a + 1] = evidence.argmax(axis=2)
    return classes


def compute_confusion(
    actual: Array, predicted: Array, weights: Array | None, class_count: int, xp: Any = np
) -> Array:
    """(c, l, l): the rows' weights by actual and predicted class, for each of c predictions.

    `actual` (h,) and `predicted` (h, c) are class indices, and `weights` is (h,).
    """
    c, l = predicted.shape[1], class_count
    if not predicted.size:  # CuPy's bincount refuses an empty array
        zeros: Array = xp.zeros((c, l, l))
        return zeros
    cells = (xp.arange(c) * l + actual[:, None]) * l + predicted
    weights = None if weights is None else xp.repeat(weights, c)
    sums: Array = xp.bincount(cells.reshape(-1), weights=weights, minlength=c * l * l)
    return sums.reshape(c, l, l).astype(np.float64, copy=False)


def compute_balanced_accuracy(confusion: Array) -> Array:
    """(...,): the mean recall of the classes that occur, from host matrices (..., l, l)."""
    totals = confusion.sum(axis=-1)
    recalls = confusion.diagonal(axis1=-2, axis2=-1) / np.where(totals > 0, totals, 1)
    accuracy: Array = recalls.sum(axis=-1) / np.maximum((totals > 0).sum(axis=-1), 1)
    return accuracy
