"""The linear maps from new rows to their scores and to their predictions."""

from typing import Any, NamedTuple

from gpu_ppls.backends.device import Device
from gpu_ppls.matrix.data_matrix import DataMatrix, project_directly
from gpu_ppls.matrix.incomplete import score_incomplete
from gpu_ppls.model.application import apply_to_rows
from gpu_ppls.model.records import ModelState
from gpu_ppls.pls.solution import Solution
from gpu_ppls.rows import Array


class Projection(NamedTuple):
    """(X - x_mean) R' Q + offset, where None omits a term."""

    solution: Solution
    R: Array
    Q: Array | None = None
    offset: Array | None = None


def create_scorer(model: ModelState, solution: Solution) -> Projection:
    """The map to the scores of `solution`, which is the model's or its first factors."""
    R = solution.R if model.scale == "none" else solution.R / solution.x_scale
    return Projection(solution, R)


def create_predictor(model: ModelState, solution: Solution) -> Projection:
    """The map to the responses: through the scores, unless the coefficients are fewer numbers."""
    (k, m), l = solution.R.shape, len(solution.y_mean)
    if k * (m + l) < m * l or model.missing == "nipals":
        return create_scorer(model, solution)._replace(Q=solution.Q, offset=solution.y_mean)
    return Projection(solution, solution.Q.T @ solution.R / solution.x_scale, None, solution.y_mean)


def project_rows(
    model: ModelState, X: Any, projection: Projection, device: str | Device | None
) -> Array:
    """Apply `projection` to X, (..., m)."""
    s, R, Q, offset = projection
    is_raw = not (model.preprocessing and model.preprocessing.steps)
    if is_raw and device is None and (T := project_directly(X, s.x_mean, R)) is not None:
        return _combine_scores(T, Q, offset)

    def compute(matrix: DataMatrix) -> list[Array]:
        upload = matrix.device.upload
        own_Q, own_offset = (None if array is None else upload(array) for array in (Q, offset))
        if model.missing == "nipals":
            T, _ = score_incomplete(matrix, s.x_mean, 1 / s.x_scale, s.W, s.P)
        elif Q is None:
            return [matrix.project(upload(s.x_mean), upload(R), own_offset)]
        else:
            T = matrix.project(upload(s.x_mean), upload(R))
        with matrix.device.use_blas_threads():
            return [_combine_scores(T, own_Q, own_offset)]

    return apply_to_rows(model, X, compute, max(len(R) / 4, 1), device)[0]


def _combine_scores(T: Array, Q: Array | None, offset: Array | None) -> Array:
    """T Q + offset, in T's memory if Q is None."""
    Y = T if Q is None else T @ Q
    if offset is not None:
        Y += offset
    return Y
