"""When a model has all its factors, and when S or X'X is no longer accurate.

Every test compares a quantity with its own rounding error, so none depends on units.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from gpu_ppls.backends.kernels import EPS, TINY
from gpu_ppls.operators.base import GRAM_TOLERANCE, CovarianceOperator
from gpu_ppls.rows import Array

# The bound of t is Σ|r_j||x_j|, its norm if nothing in X r cancelled. X'X gives t't within eps
# times the bound's square, so |t| must be at least this fraction of the bound.
_GRAM_FLOOR = (EPS / GRAM_TOLERANCE) ** 0.5
_MARGIN = 8  # data that was itself computed, as by sin, holds more than one rounding
_MAX_NORM_RATIO = 1e4  # of two columns, above which each projection is done twice
_CANCELLATION_RATIO = 1e-3  # the fraction of its bound below which t is mostly cancellation
_NOISE_RATIO = 1e-9  # and below which it may be the data's own rounding
_MAX_DRIFT = 1e-8  # the bound on the relative error of S up to which its recurrence is enough
_STALE_RATIO = 1e-3  # S keeps the rounding error of its F, until F has shrunk by this

# From a factor's index among those that were recorded together: the S that it leaves.
type SFunction = Callable[[int], Array]


class StoppingCriterion:
    """Judges a batch's factors on the host, several for each synchronization.

    Its arrays are (B, 1, 1) or (B, l, 1). For one model of one response they are scalars, on which
    NumPy is several times faster.
    """

    def __init__(self, operator: CovarianceOperator, k: int, has_fallback: bool) -> None:
        problem, uses_gram = operator.problem, operator.uses_gram
        self._recomputes_after_drift = operator.recomputes_after_drift
        moments, x_norm, device = problem.moments, problem.x_norm, problem.device
        self._problem, self._uses_gram, self._has_fallback = problem, uses_gram, has_fallback
        self._limits = np.minimum(moments.count - 1, k).astype(np.intp)
        self._response_count = problem.y_norm.shape[1]
        self._is_scalar = problem.y_norm.size == 1
        self._index: Any = (0, 0, 0) if self._is_scalar else ...

        # Sums over n rows gather error as √n. Each stored value is also rounded, mean and all.
        sum_error = EPS * np.maximum(16, np.sqrt(moments.count))[:, None, None]
        rounding = EPS / 2 * np.sqrt(moments.weight)[:, None, None]
        level = abs(problem.mean[:, None, : x_norm.shape[2]]) * problem.x_gain
        floor = sum_error + _GRAM_FLOOR if uses_gram else _MARGIN * sum_error
        self._x_error = x_norm * device.upload(floor) + level * device.upload(rounding)
        # The last columns of a triangle have few entries, which some resample will nearly lack.
        norms = x_norm.max(axis=0) if operator.uses_row_space else x_norm
        is_small: Any = (norms > 0) & (norms * _MAX_NORM_RATIO < problem.largest_x_norm)
        x_noise = device.kernels.compute_inner(self._x_error, self._x_error)
        is_uneven, y_norm, x_noise = device.download_all(is_small.any(), problem.y_norm, x_noise)
        # What one projection leaves of a large column's rounding can outweigh a small column.
        self.projection_count = 2 if is_uneven else 1
        self._sum_error, self._y_norm = sum_error[self._index], y_norm[self._index]
        self._FF = self._FF_of_S = self._y_norm**2
        self._negligible = (16 * EPS) ** 2 * self._FF
        self._drift_levels = (x_noise * self._FF).max(axis=1) / (_MARGIN * _MAX_DRIFT) ** 2

        self.count = 0  # the factors judged
        self.found = np.zeros(len(moments.count), np.intp)
        self.is_inexact = np.zeros(len(moments.count), bool)
        self.is_stale = self.is_refreshing = False
        self._set_running(self._limits > 0)
        self._pending: list[Array] = []
        self._S_functions: list[Callable[[], Array]] = []
        # Of the judged factors.
        self._tt, self._bounds = np.empty((2, k, *np.shape(self._running_mask)))
        self._tF = np.empty((k, *np.shape(self._FF)))
        self._get_last_S: Callable[[], Array] = problem.scale_products

    def _set_running(self, is_running: Array) -> None:
        self.is_running, self._running_count = is_running, np.count_nonzero(is_running)
        self._running_mask, limits = (
            is_running[:, None, None][self._index],
            self._limits[is_running],
        )
        self.should_continue = bool(self._running_count)
        self._limit_range = (int(limits.min()), int(limits.max())) if len(limits) else (0, 0)

    @property
    def remaining_count(self) -> int:
        """The most factors that any model may still get."""
        return self._limit_range[1] - self.count

    def get_score_squares(self) -> Array:
        """t't, (B, count)."""
        return np.reshape(self._tt[: self.count], (self.count, len(self.found))).T

    def record(self, tt: Array, tF: Array, get_S: SFunction) -> None:
        """Keep the t't, (B, 1, c), and t'F, (B, l, c), of c new factors."""
        self._pending += (tt, tF)
        self._S_functions += (partial(get_S, index) for index in range(tt.shape[2]))

    def review(self, R: Array) -> None:
        """Judge the recorded factors in order, until all models have ended or S is stale."""
        device, magnitudes = self._problem.device, abs(R)
        watched = self._S_functions if self._recomputes_after_drift else []
        errors, bounds, *values = device.download_all(
            device.kernels.compute_inner(magnitudes, self._x_error),
            device.kernels.compute_inner(magnitudes, self._problem.x_norm),
            *(device.kernels.sum_squares(get_S()) for get_S in watched),
            *self._pending,
        )
        S_squares, values = values[: len(watched)], values[len(watched) :]
        S_functions, self._pending, self._S_functions = self._S_functions, [], []
        tt, tF = values if len(values) == 2 else (np.concatenate(values[i::2], 2) for i in (0, 1))
        # Factor by factor, each shaped as this class's arrays are.
        tt, tF, errors, bounds = (
            A[0, 0] if self._is_scalar else A.transpose(2, 0, 1)[..., None]
            for A in (tt, tF, errors.mT, bounds.mT)
        )
        first = self._accept_leading(tt, tF, errors, bounds) if self._uses_gram else 0
        if first:
            self._get_last_S = S_functions[first - 1]
        for a in range(first, len(tt)):
            get_S = S_functions[a]
            self._judge(get_S, tt[a], tF[a], errors[a], bounds[a])
            self._get_last_S = get_S
            self.is_stale = not self._uses_gram and self._has_shrunk()
            if S_squares and (self.is_refreshing or self._is_drifted(S_squares[a])):
                self.is_stale = self.is_refreshing = True
            if self.is_stale or not self.should_continue:
                return

    def _test_factors(self, tt: Array, tF: Array, t_error: Array) -> tuple[Array, Array, Array]:
        """Whether t is above its rounding error; a t't to divide by; and what t explains."""
        min_tt = t_error**2 + TINY
        safe_tt = np.maximum(tt, min_tt)
        return tt > min_tt, safe_tt, tF * tF / safe_tt

    def _accept_leading(self, tt: Array, tF: Array, t_error: Array, bounds: Array) -> int:
        """Accept at once the first factors, up to one that `_judge` might end a model at."""
        is_resolved, safe_tt, explained = self._test_factors(tt, tF, t_error)
        is_doubtful = ~(is_resolved & (explained > self._negligible)) & self._running_mask
        is_doubtful = is_doubtful.reshape(len(tt), -1).any(axis=1).tolist()
        count = min([*is_doubtful, True].index(True), self._limit_range[0] - self.count - 1)
        new = slice(self.count, self.count + count)
        self._tt[new], self._bounds[new], self._tF[new] = (
            safe_tt[:count],
            bounds[:count],
            tF[:count],
        )
        self.count += count
        return count

    def has_drifted(self, S: Array) -> bool:
        """Whether one model's S has shrunk so far that its accumulated error may matter."""
        squares = self._problem.device.kernels.sum_squares(S)
        return self.projection_count > 1 or not np.count_nonzero(squares > self._drift_levels)

    def _is_drifted(self, squares: Array) -> bool:
        """From the (B, l) squares of S: whether that holds for any running model."""
        return bool((~(squares > self._drift_levels).any(axis=1) & self.is_running).any())

    def renew(self, FF: Array) -> None:
        """S was recomputed from a residual with these sums of squares."""
        self._FF = self._FF_of_S = self._problem.device.download(FF)[self._index]
        self.is_stale = False

    def _has_shrunk(self) -> bool:
        level = _STALE_RATIO**2 * self._FF_of_S
        has_shrunk = (level > self._FF) & (level > self._negligible) & self._running_mask
        return bool(np.count_nonzero(has_shrunk))

    def _any_response(self, flags: Array) -> Array:
        """(B,)"""
        by_model: Array = np.logical_or.reduce(flags.reshape(len(self.found), -1), axis=1)
        return by_model

    def _judge(
        self, get_S: Callable[[], Array], tt: Array, tF: Array, t_error: Array, bound: Array
    ) -> None:
        is_resolved, safe_tt, explained = self._test_factors(tt, tF, t_error)
        is_useful = explained > self._negligible
        if not self._uses_gram:
            is_refreshed = self.is_refreshing and self._response_count == 1
            # Once S is only rounding, w may point nearly into X's null space. q is then noise
            # over a tiny t't. The same noise over a sound t't does no harm.
            if np.count_nonzero(is_weak := safe_tt < (_CANCELLATION_RATIO * bound) ** 2):
                F = np.maximum(self._FF_of_S, EPS * self._y_norm**2) ** 0.5
                is_exact = is_refreshed & (safe_tt > (_NOISE_RATIO * bound) ** 2)
                is_signal = abs(tF) > np.where(is_exact, EPS, self._sum_error / 4) * bound * F
                is_signal = (
                    is_signal if self._response_count == 1 else is_signal.any(1, keepdims=True)
                )
                is_resolved &= ~is_weak | is_signal
            self._FF_of_S = self._FF if is_refreshed else self._FF_of_S
            self._FF = self._FF - explained
        self._tt[self.count], self._bounds[self.count], self._tF[self.count] = safe_tt, bound, tF
        self.count += 1
        good_count = np.count_nonzero(is_resolved & is_useful & self._running_mask)
        if (
            good_count == self._running_count * self._response_count
            and self.count < self._limit_range[0]
        ):
            return

        # A small step is not the end while some column, in its own units, has more to give.
        is_running, is_accepted = self.is_running, self._any_response(is_resolved)
        is_idle = is_running & ~self._any_response(is_useful)
        if np.count_nonzero(is_idle):
            # A factor that is not resolved has spoiled S, so the S before it decides.
            after, before = self._has_signal(get_S()), self._has_signal(self._get_last_S())
            has_signal = np.where(is_accepted, after, before)
            is_running = is_running & (~is_idle | has_signal)
        if self._uses_gram and np.count_nonzero(is_lost := is_running & ~is_accepted):
            self.is_inexact |= is_lost & ~self._is_beyond_rank(tt)
        is_running = is_running & is_accepted
        self.found[self.is_running] = self.count - 1
        self.found += is_running
        self._set_running(is_running & (self.found < self._limits))

    def _has_signal(self, S: Array) -> Array:
        """Whether any entry of each model's S is above rounding."""
        problem, device = self._problem, self._problem.device
        floor = (4 * EPS * problem.y_norm) * problem.x_norm
        return device.download(device.xp.any(abs(S) > floor, axis=(1, 2)))

    def _is_beyond_rank(self, tt: Array) -> Array:
        """Whether the last factor, which X'X could not resolve, had nothing to add."""
        safe_tt, bound, tF = (A[: self.count] for A in (self._tt, self._bounds, self._tF))
        y_size = self._y_norm + (abs(tF) * bound / safe_tt)[:-1].sum(axis=0)
        error = self._sum_error * bound[-1]
        is_beyond = abs(tF[-1]) <= error * y_size
        if self._has_fallback:
            # Beside a dominant direction of both X and Y, real ones look like rounding too.
            explained = (tF * tF / safe_tt)[:-1].sum(axis=0)
            is_beyond &= tt <= error * bound[-1]
            is_beyond &= explained <= (1 - _STALE_RATIO**2) * self._y_norm**2
        return ~self._any_response(~is_beyond)
