"""The leading eigenvector of each matrix of a batch, by the Lanczos method."""

from typing import NamedTuple

import numpy as np

from gpu_ppls.backends.device import Device
from gpu_ppls.rows import Array

_TOLERANCE = 2e-14  # of the residual, relative to the eigenvalue
_MAX_STEPS = 300
_MIN_CHECK_INTERVAL = 4


class RitzPairs(NamedTuple):
    values: Array  # (B,), on the host: the largest eigenvalues
    vectors: Array  # (B, 1, size): their unit eigenvectors
    next_vectors: Array  # (B, 1, size): estimates of the second eigenvectors
    step_count: int


def find_leading_eigenvectors(
    C: Array, start: Array, is_active: Array, first_check: int, device: Device
) -> RitzPairs:
    """`C` is (B, size, size), positive semidefinite and of order 1. `start` is (B, 1, size).

    Convergence is tested after `first_check` steps, and then at intervals, each with one
    synchronization. Models that are not `is_active` may hold NaN, and get arbitrary results.
    """
    xp, kernels, (B, size, _) = device.xp, device.kernels, C.shape
    max_steps = min(size, _MAX_STEPS)
    V, CV = xp.empty((2, B, max_steps + 1, size))
    kernels.normalize(start, V[:, :1])
    next_check = min(first_check, max_steps)
    for count in range(1, max_steps + 1):
        basis = V[:, :count]
        CV[:, count - 1 : count] = z = V[:, count - 1 : count] @ C
        for _ in range(2):  # one projection does not keep the basis orthogonal
            kernels.subtract_projection(z, basis, basis, z)
        kernels.normalize(z, V[:, count : count + 1])
        if count < next_check:
            continue
        H = device.download(V[:, : count + 1] @ CV[:, :count].mT)
        values, coordinates, is_converged = _solve_projection(H)
        if (is_converged | ~is_active).all() or count == size:
            is_converged[:] = True
            break
        next_check = min(count + max(count // 4, _MIN_CHECK_INTERVAL), max_steps)
    vectors = device.upload(coordinates) @ basis
    for model in np.flatnonzero(is_active & ~is_converged).tolist():
        vectors[model, :1] = kernels.compute_leading_eigenvectors(C[model : model + 1])[0]
    return RitzPairs(values, vectors[:, :1], vectors[:, 1:], count)


def _solve_projection(H: Array) -> tuple[Array, Array, Array]:
    """From V C V', (B, count + 1, count): the top eigenvalue, two eigenvectors, and convergence."""
    H = np.where(np.isfinite(H), H, 0)
    alpha, beta = H.diagonal(0, 1, 2), H.diagonal(-1, 1, 2)
    # Once a step adds only rounding, the subspace is invariant and later vectors are noise.
    is_open = np.logical_and.accumulate(beta > _TOLERANCE / 4 * alpha.max(1, keepdims=True), 1)
    beta, index = beta * is_open, np.arange(H.shape[2])
    T = np.zeros_like(H[:, :-1])
    T[:, index, index] = alpha
    T[:, index[1:], index[1:]] *= is_open[:, :-1]
    T[:, index[1:], index[:-1]] = beta[:, :-1]
    values, vectors = np.linalg.eigh(T)
    is_converged = abs(beta[:, -1] * vectors[:, -1, -1]) <= _TOLERANCE * values[:, -1]
    return values[:, -1], np.ascontiguousarray(vectors[:, :, :-3:-1].mT), is_converged
