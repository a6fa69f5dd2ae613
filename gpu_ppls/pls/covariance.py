"""S = X'F, from which each factor takes its weights, and the steps that keep it accurate."""

from contextlib import AbstractContextManager, nullcontext

import numpy as np

from gpu_ppls.backends.kernels import TINY
from gpu_ppls.matrix.moments import MAX_FEW_RESPONSES
from gpu_ppls.operators import CovarianceOperator
from gpu_ppls.pls.factors import Factors
from gpu_ppls.pls.lanczos import find_leading_eigenvectors
from gpu_ppls.pls.stopping import SFunction, StoppingCriterion
from gpu_ppls.pls.weights import compute_weights
from gpu_ppls.rows import Array

_MAX_DIRECT_SIZE = 48  # of C, up to which a direct eigensolver is faster than Lanczos
_MIN_EIGENVALUE_RATIO = 1e-4  # C keeps the rounding error of the size that it had when computed
_START_NOISE = 1e-2  # so that a warm start has a part along the leading eigenvector
_MIN_THREADED_ELEMENTS = 1 << 19


class CrossCovariance:
    """S by its recurrence, for as long as the criterion finds that accurate."""

    def __init__(
        self,
        operator: CovarianceOperator,
        factors: Factors,
        criterion: StoppingCriterion,
        dpls: bool,
    ) -> None:
        problem, device = operator.problem, operator.problem.device
        self._operator, self._factors, self._criterion = operator, factors, criterion
        self._device, self._kernels, self._dpls = device, device.kernels, dpls
        self._S = self._projected = problem.scale_products()
        # The criterion keeps each factor's S until it has judged that factor.
        self._look_ahead = max(min(operator.look_ahead, device.tile_elements // self._S.size), 1)
        self.is_bidiagonal = self._S.shape[1] == 1 and criterion.projection_count == 1

    def prepare_block(self) -> int:
        """Act on the last review, and return how many factors to make before the next."""
        operator, factors, criterion = self._operator, self._factors, self._criterion
        if criterion.is_stale:
            # Factors that were made from the stale S are dropped.
            restart, a = factors.count > criterion.count, criterion.count
            factors.count = a
            S, FF = operator.recompute(factors.Q[:, :a].mT @ factors.R[:, :a], restart)
            self._replace(S, a)
            criterion.renew(FF)
        # With look-ahead the drift would be noticed too late, and a GPU refreshes at no cost.
        may_start = operator.can_refresh and not operator.is_refreshing
        if may_start and (self._look_ahead > 1 or criterion.has_drifted(self._projected)):
            operator.is_refreshing = criterion.is_refreshing = True
            self.is_bidiagonal = False
        is_recomputing = operator.recomputes_after_drift and criterion.is_refreshing
        return min(1 if is_recomputing else self._look_ahead, criterion.remaining_count)

    def _replace(self, S: Array, factor_count: int) -> None:
        self._S, self.is_bidiagonal = S, False
        self._projected = self._factors.orthogonalize(S, factor_count)

    def compute_weights(self, out: Array) -> None:
        """Write the next factor's w."""
        compute_weights(self._projected, self._dpls, self._kernels, out)

    def multiply(self, r: Array) -> Array:
        """t'F = S r."""
        self._S = self._operator.refresh(self._S)
        return self._kernels.compute_inner(self._S, r)

    def deflate(self, r: Array, p: Array, tF: Array) -> SFunction:
        """S -= t'F p. The result gives the new S, even after later factors."""
        self._S = S = self._kernels.subtract_projection(self._S, r, p)
        # Projecting S itself would carry a large column's rounding into the small columns.
        out = S if self._criterion.projection_count == 1 else None
        self._projected = projected = self._factors.orthogonalize(S, self._factors.count, out)
        return lambda _: projected


class DeferredCrossCovariance(CrossCovariance):
    """For many responses: S is a stored matrix less the factors since, and is seldom written.

    w comes from C, the smaller of S S' and S'S, which each factor changes by rank 2.
    """

    def __init__(
        self, operator: CovarianceOperator, factors: Factors, criterion: StoppingCriterion
    ) -> None:
        super().__init__(operator, factors, criterion, dpls=False)
        device, (B, l, m) = self._device, self._S.shape
        self._look_ahead, self._is_over_responses = 1, l <= m
        self._tF = device.xp.empty(factors.Q.shape)  # (B, k, l)
        self._P = device.xp.empty(factors.P.shape)  # each p, orthogonal to the earlier w
        self._rng, self._first_check = np.random.default_rng(0), 16
        self._start = device.xp.zeros((B, 1, min(l, m)))
        self._replace(self._S, 0)

    def _use_threads(self) -> AbstractContextManager[object]:
        is_large = self._S[0].size > _MIN_THREADED_ELEMENTS
        return self._device.use_blas_threads() if is_large else nullcontext()

    def _replace(self, S: Array, factor_count: int) -> None:
        with self._use_threads():
            A = self._factors.orthogonalize(S, factor_count) if factor_count else S
            self._S = A if self._criterion.projection_count == 1 else S
            self._C = A @ A.mT if self._is_over_responses else A.mT @ A
        self._gain = 1 / (self._C.diagonal(0, 1, 2).sum(axis=1)[:, None, None] + TINY)
        self._C *= self._gain
        self._deferred = slice(factor_count, factor_count)
        self._min_eigenvalues: Array | None = None

    def _get_deferred(self) -> tuple[Array, Array]:
        """t'F, (B, a, l), and p, (B, a, m), of the factors that the stored S lacks."""
        return self._tF[:, self._deferred], self._P[:, self._deferred]

    def _multiply_left(self, c: Array) -> Array:
        """c S, (B, 1, m), from (B, 1, l)."""
        (tF, P), product = self._get_deferred(), c @ self._S
        return product - (c @ tF.mT) @ P if P.shape[1] else product

    def multiply(self, r: Array) -> Array:
        with self._use_threads():
            (tF, P), product = self._get_deferred(), self._kernels.compute_inner(self._S, r)
        return product - tF.mT @ (P @ r.mT) if P.shape[1] else product

    def compute_weights(self, out: Array) -> None:
        earlier_count = self._factors.count - 1
        with self._use_threads():
            v, is_accurate = self._find_eigenvectors()
            if not is_accurate:
                tF, P = self._get_deferred()
                self._replace(self._S - tF.mT @ P, earlier_count)
                v, _ = self._find_eigenvectors()
            # In X's columns, a power step restores the exact zeros of the constant ones.
            w = self._multiply_left(v) if self._is_over_responses else v @ self._C
        w = self._factors.orthogonalize(w, earlier_count) if earlier_count else w
        self._kernels.normalize(w, out)

    def _find_eigenvectors(self) -> tuple[Array, bool]:
        """C's leading eigenvectors, and whether C is still large beside its rounding error."""
        C, device, is_running = self._C, self._device, self._criterion.is_running
        size = C.shape[1]
        if size <= (MAX_FEW_RESPONSES if device.gpu_id else _MAX_DIRECT_SIZE):
            v = self._kernels.compute_leading_eigenvectors(C)
            values = device.download(v @ C @ v.mT)[:, 0, 0]
        else:
            noise = device.upload(self._rng.normal(0, _START_NOISE / size**0.5, size))
            pairs = find_leading_eigenvectors(
                C, self._start + noise, is_running, self._first_check, device
            )
            values, v, self._start = pairs.values, pairs.vectors, pairs.next_vectors
            self._first_check = max(pairs.step_count - 2, 8)
        if self._min_eigenvalues is None:
            self._min_eigenvalues = _MIN_EIGENVALUE_RATIO * values
        return v, bool((values >= self._min_eigenvalues)[is_running].all())

    def deflate(self, r: Array, p: Array, tF: Array) -> SFunction:
        xp, f, earlier_count = self._device.xp, tF.mT, self._factors.count - 1
        # Only rounding error lies along the earlier w, but one huge row makes it exceed p.
        p = self._factors.orthogonalize(p, earlier_count) if earlier_count else p
        self._P[:, earlier_count] = p[:, 0]
        with self._use_threads():
            if self._is_over_responses:
                u, g = f, self.multiply(p).mT - (p @ p.mT / 2) * f
            else:
                u, g = p, self._multiply_left(f) - (f @ tF / 2) * p
            g *= self._gain
            self._C -= xp.concatenate([u, g], axis=1).mT @ xp.concatenate([g, u], axis=1)
        self._tF[:, self._deferred.stop] = f[:, 0]
        self._deferred = slice(self._deferred.start, count := self._deferred.stop + 1)
        # The criterion keeps the result, so a reference to self would be a cycle that holds S.
        S, factors, (deferred_tF, P) = self._S, self._factors, self._get_deferred()
        return lambda _: factors.orthogonalize(S - deferred_tF.mT @ P, count)


def create_cross_covariance(
    operator: CovarianceOperator, factors: Factors, criterion: StoppingCriterion, dpls: bool
) -> CrossCovariance:
    """The form of S that suits the number of responses."""
    if dpls or factors.Q.shape[2] <= MAX_FEW_RESPONSES:
        return CrossCovariance(operator, factors, criterion, dpls)
    return DeferredCrossCovariance(operator, factors, criterion)
