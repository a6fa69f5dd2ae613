"""One fitted model as plain host arrays, and what follows from them by algebra."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from gpu_ppls.matrix.problem import Problem, get_degrees_of_freedom, get_effective_rows
from gpu_ppls.operators import RowSpace
from gpu_ppls.pls.factors import Factors
from gpu_ppls.rows import Array


@dataclass(frozen=True)
class Solution:
    """W, P and R belong to (X - x_mean) / x_scale, and Q gives Y - y_mean in Y's own units."""

    x_mean: Array  # (m,)
    x_scale: Array  # (m,)
    y_mean: Array  # (l,)
    y_scale: Array  # (l,)
    W: Array  # (k, m)
    P: Array  # (k, m)
    R: Array  # (k, m)
    Q: Array  # (k, l)
    tt: Array  # (k,)
    x_squares: float  # of all of scaled X
    y_squares: Array  # (l,), in Y's own units
    weight: float  # the sum of the row weights
    count: int  # the rows whose weight is not zero
    column_squares: Array | None = None  # (m,), of scaled X; format 1 files lack it

    @property
    def k(self) -> int:
        return len(self.tt)

    @property
    def n(self) -> float:
        """The number of rows, as the statistics count them."""
        return float(get_effective_rows(self.weight, self.count))

    @property
    def score_variance(self) -> Array:
        """(k,), with n - 1."""
        return self.tt / get_degrees_of_freedom(self.weight, self.count)

    @property
    def x_shares(self) -> Array:
        """(k,): the sum of squares of scaled X that each factor takes."""
        shares: Array = self.tt * np.einsum("aj,aj->a", self.P, self.P)
        return shares

    @property
    def y_shares(self) -> Array:
        """(k, l): the sum of squares of each response that each factor takes."""
        shares: Array = self.tt[:, None] * self.Q**2
        return shares

    def truncate(self, k: int) -> Solution:
        """The model of the first k factors."""
        return replace(self, W=self.W[:k], P=self.P[:k], R=self.R[:k], Q=self.Q[:k], tt=self.tt[:k])


def _fix_signs(W: Array, *others: Array) -> None:
    """Make each factor's largest weight positive. Of several that tie, the first decides."""
    size = abs(W)
    largest = (size >= (1 - 1e-9) * size.max(axis=1, keepdims=True)).argmax(axis=1)
    sign = np.sign(W[np.arange(len(W)), largest])[:, None]
    for array in (W, *others):
        array *= sign


def _describe_columns(problem: Problem) -> tuple[Array, Array, Array, Array]:
    """The last model's means, divisors and squares, and the squares of its scaled X."""
    mean, deviation, squares, x_norm = problem.device.download_all(
        problem.mean[-1], problem.deviation[-1], problem.moments.squares[-1], problem.x_norm[-1, 0]
    )
    return mean.copy(), deviation.copy(), squares.copy(), x_norm * x_norm


def extract_solution(factors: Factors) -> Solution:
    """A batch's last model, in the coordinates of its basis and with each factor's sign fixed."""
    problem, k = factors.problem, factors.found[-1]
    arrays = (factors.W, factors.P, factors.R, factors.Q)
    W, P, R, Q = problem.device.download_all(*(array[-1, :k] for array in arrays))
    mean, deviation, squares, column_squares = _describe_columns(problem)
    Q, m = Q.copy(), len(column_squares)
    if len(factors.found) > 1 or problem.device.gpu_id:  # these are views of more memory
        W, P, R = W.copy(), P.copy(), R.copy()
    _fix_signs(W, P, R, Q)
    return Solution(
        x_mean=mean[:m],
        x_scale=deviation[:m],
        y_mean=mean[m:],
        y_scale=deviation[m:],
        W=W,
        P=P,
        R=R,
        Q=Q,
        tt=factors.tt[-1, :k].copy(),
        x_squares=float(column_squares.sum()),
        y_squares=squares[m:],
        weight=float(problem.moments.weight[-1]),
        count=int(problem.moments.count[-1]),
        column_squares=column_squares,
    )


def restore_solution(solution: Solution, basis: RowSpace) -> Solution:
    """Collective: a model of the row space, in X's own columns."""
    m = basis.columns.shard.shape[1]
    W, P = basis.restore_vectors(np.vstack([solution.W, solution.P])).reshape(2, solution.k, m)
    R, Q = (solution.R @ solution.W.T) @ W, solution.Q.copy()
    _fix_signs(W, P, R, Q)
    mean, deviation, _, column_squares = _describe_columns(basis.problem)
    own = {"x_mean": mean[:m], "x_scale": deviation[:m], "W": W, "P": P, "R": R, "Q": Q}
    return replace(
        solution, **own, x_squares=float(column_squares.sum()), column_squares=column_squares
    )
