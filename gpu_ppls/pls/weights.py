"""The weights w of the next factor, from S."""

from gpu_ppls.backends.kernels import TINY, Kernels
from gpu_ppls.rows import Array


def compute_weights(S: Array, dpls: bool, kernels: Kernels, out: Array) -> None:
    """The leading eigenvector of S'S for each model, or DPLS's estimate of it."""
    _, l, m = S.shape
    if l == 1:
        w = S
    elif l <= m and not dpls:
        w = kernels.compute_leading_eigenvectors(S @ S.mT) @ S
    else:
        start = (
            _select_response(S, kernels) if dpls else kernels.compute_leading_eigenvectors(S.mT @ S)
        )
        # One power step. After an eigenvector it restores the exact zeros of constant columns.
        w = kernels.compute_inner(S, start).mT @ S
    kernels.normalize(w, out)


def _select_response(S: Array, kernels: Kernels) -> Array:
    """The row that dominates S, over its squared norm: the first, if rounding ties several."""
    squares = kernels.sum_squares(S)
    largest = squares.max(axis=1, keepdims=True)
    index = (squares >= (1 - 1e-9) * largest).argmax(axis=1)
    is_selected = kernels.xp.arange(S.shape[1]) == index[:, None]
    row: Array = (is_selected / (largest + TINY))[:, None] @ S
    return row
