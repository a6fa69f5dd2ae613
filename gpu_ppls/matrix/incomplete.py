"""Scores and residuals of rows that have missing cells."""

from collections.abc import Iterable
from typing import NoReturn

import numpy as np

from gpu_ppls.backends.device import Block
from gpu_ppls.backends.observed import Deflation
from gpu_ppls.backends.row_kernels import create_observed_kernels
from gpu_ppls.errors import InputError
from gpu_ppls.matrix.data_matrix import DataMatrix
from gpu_ppls.matrix.transformed import TransformedMatrix, allow_missing_cells, check_observed
from gpu_ppls.rows import Array, iterate_slices

_MAX_AMPLIFICATION = 10


def compute_rotations(W: Array, P: Array) -> Array:
    """R, (k, m), with R' = W' inv(P W'), on the host.

    With missing cells P W' is not triangular, so R of fewer factors is not R's first rows.
    """
    return np.asarray(np.linalg.solve(_compute_overlap(W, P).T, W))


def _compute_overlap(W: Array, P: Array) -> Array:
    """P W', or its unit upper triangle if the inverse of the whole would amplify the scores.

    Factors that fit mostly the missing cells' noise make P W' nearly singular. The triangle scores
    a complete row as NIPALS does, one factor after another, which stays accurate.
    """
    overlap: Array = P @ W.T
    triangle: Array = np.triu(overlap, 1) + np.eye(len(W))
    singular_values = np.linalg.svd(np.linalg.solve(triangle, overlap), compute_uv=False)
    return overlap if singular_values.min(initial=1) * _MAX_AMPLIFICATION > 1 else triangle


def score_incomplete(
    matrix: DataMatrix, mean: Array, gain: Array, W: Array, P: Array
) -> tuple[Array, Array]:
    """The scores and Q residuals of rows in which a NaN is a missing cell.

    A row with missing cells is scored as in NIPALS, one factor after another, and a complete row
    by `compute_rotations`. An infinity, or a row with no observed cell, is an `InputError`.

    Parameters
    ----------
    matrix : DataMatrix, (n, m)
    mean, gain : ndarray, (m,)
        The model's rows are (x - mean) * gain. On the host or the device, as are W and P.
    W, P : ndarray, (k, m)

    Returns
    -------
    T : ndarray, (n, k)
        On the device.
    q : ndarray, (n,)
        The residual sum of squares over the observed cells, on the device.
    """
    return _score_rows(matrix, mean, gain, W, P)[:2]


def predict_each_k(
    matrix: DataMatrix, mean: Array, gain: Array, W: Array, P: Array, Q: Array
) -> Array:
    """(n, k + 1, l), on the device: Y less its mean, as predicted with 0 to k factors.

    W, P and Q, (k, l), are on the host. Otherwise as `score_incomplete`, whose scores of complete
    rows change with k.
    """
    T, _, counts = _score_rows(matrix, mean, gain, W, P)
    device, (n, m), (k, l), overlap = matrix.device, matrix.shape, Q.shape, _compute_overlap(W, P)
    nested, rotated = np.zeros((2, k, k + 1, l))
    for a in range(1, k + 1):
        nested[:a, a] = Q[:a]
        rotated[:, a] = overlap[:, :a] @ np.linalg.solve(_compute_overlap(W[:a], P[:a]), Q[:a])
    is_complete = (counts == m)[:, None]
    Y: Array = (T * is_complete).dot(device.upload(rotated.reshape(k, (k + 1) * l)))
    Y += (T * ~is_complete).dot(device.upload(nested.reshape(k, (k + 1) * l)))
    return Y.reshape(n, k + 1, l)


def _score_rows(
    matrix: DataMatrix, mean: Array, gain: Array, W: Array, P: Array
) -> tuple[Array, Array, Array]:
    """`score_incomplete`, and each row's count of observed cells."""
    matrix = allow_missing_cells(matrix)
    device, xp, (n, m) = matrix.device, matrix.device.xp, matrix.shape
    mean, gain, W, P = (xp.ascontiguousarray(device.upload(A), float) for A in (mean, gain, W, P))
    R = device.upload(compute_rotations(device.download(W), device.download(P)))
    T, squares, counts = xp.empty((n, len(W))), xp.empty(n), xp.empty(n)
    kernels, model = create_observed_kernels(device), Deflation(mean, gain, P)

    def fill(blocks: Iterable[Block]) -> None:
        for rows, block in blocks:
            for part in iterate_slices(0, len(block), 8 * device.tile_elements // m):
                X, own_T, own_squares = block[part], T[rows][part], squares[rows][part]
                kernels.score_rows(X, model, W, own_T, own_squares, counts[rows][part])
                complete = xp.flatnonzero(counts[rows][part] == m)
                if len(complete) and len(W):
                    scores = xp.empty((len(complete), len(W)))
                    own_squares[complete] = device.kernels.compute_residuals(
                        X[complete], mean, gain, R, P, scores
                    )
                    own_T[complete] = scores

    matrix._map_blocks(fill)
    if not xp.isfinite(squares).all():
        check_observed(matrix)
    if not counts.all():
        raise_empty_row(matrix, int(counts.argmin()))
    return T, squares, counts


def raise_empty_row(matrix: DataMatrix, row: int) -> NoReturn:
    """Report a local row that has no observed cell."""
    raise InputError(
        f"{matrix._format_location(row, 0)} is missing, as is every other predictor in that row"
        f"{describe_stage(matrix)}: remove the row"
    )


def describe_stage(matrix: DataMatrix) -> str:
    """The end of a message about missing cells, if preprocessing may have added to them."""
    steps = matrix.preprocessing.steps if isinstance(matrix, TransformedMatrix) else ()
    if any(step.startswith("savgol") for step in steps):
        return " after preprocessing ('savgol' widens each long gap by half its window)"
    return ""
