"""The factor loop's state: the factors so far."""

import numpy as np

from gpu_ppls.matrix.problem import Problem
from gpu_ppls.pls.stopping import StoppingCriterion
from gpu_ppls.rows import Array


class Factors:
    """B models. After `finish`, Q is in Y's own units, and a model's absent factors are zero."""

    tt: Array  # (B, count), on the host
    found: Array  # (B,), on the host: each model's number of factors
    is_inexact: Array  # (B,), on the host: X'X was too ill-conditioned to go on

    def __init__(self, problem: Problem, k: int, projection_count: int) -> None:
        xp, (B, l, m) = problem.device.xp, problem.moments.YX.shape
        self.problem, self.count, self._kernels = problem, 0, problem.device.kernels
        self._projection_count = projection_count
        # Factor by factor in memory, so that each factor writes one contiguous run.
        self.vectors = xp.empty((3, k, B, m))
        self.W, self.P, self.R = self.vectors.swapaxes(1, 2)  # (B, k, m)
        self.Q = xp.empty((k, B, l)).swapaxes(0, 1)

    def append(self) -> tuple[Array, Array, Array, Array]:
        """Views of the next factor's w, r and p, (B, 1, m), and q, (B, l, 1), to be filled."""
        a, self.count = self.count, self.count + 1
        return self.W[:, a, None], self.R[:, a, None], self.P[:, a, None], self.Q[:, a, :, None]

    def rotate(self, w: Array, is_bidiagonal: bool, out: Array) -> None:
        """r = w - R P'w. If P'W is bidiagonal, only the last p is not orthogonal to w."""
        a = self.count - 1
        if not a:
            out[...] = w
        earlier = slice(a - 1 if is_bidiagonal else 0, a)
        for _ in range(self._projection_count if a else 0):
            w = self._kernels.subtract_projection(w, self.P[:, earlier], self.R[:, earlier], out)

    def orthogonalize(self, S: Array, count: int, out: Array | None = None) -> Array:
        """S is orthogonal to the first `count` w but for rounding, which would grow with each."""
        W = self.W[:, :count]
        for _ in range(self._projection_count):
            S = out = self._kernels.subtract_projection(S, W, W, out)
        return S

    def finish(self, criterion: StoppingCriterion) -> None:
        device = self.problem.device
        self.found, self.is_inexact = criterion.found, criterion.is_inexact
        self.count = count = int(self.found.max())
        self.W, self.P, self.R, Q = (A[:, :count] for A in (self.W, self.P, self.R, self.Q))
        is_kept = np.arange(count) < self.found[:, None]
        self.tt = np.where(is_kept, criterion.get_score_squares()[:, :count], 0)
        if not is_kept.all():
            mask = device.upload(is_kept[:, :, None])
            self.P, self.R, Q = (device.xp.where(mask, A, 0) for A in (self.P, self.R, Q))
        self.Q = device.xp.ascontiguousarray(Q * self.problem.y_unit.mT)
