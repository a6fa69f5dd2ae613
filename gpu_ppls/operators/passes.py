"""A rank's local work for one round: one pass over its rows, in the data's own units."""

from dataclasses import dataclass

from gpu_ppls.distributed.coordinator import Message
from gpu_ppls.matrix.batch import Batch
from gpu_ppls.matrix.shard import Shard
from gpu_ppls.rows import Array

MAX_REFRESHED_RESPONSES = 4  # with more, keeping F costs more than it gains


@dataclass
class SweepRequest(Message):
    r: Array  # (m,), of the new factor
    q: Array  # (l, 1), of the last factor
    p: Array  # (m,), of the last factor; empty unless X is deflated


@dataclass
class SweepReply(Message):
    Xt: Array  # (1, 1, m)
    Xf: Array  # (m,): for one response's residual f, if that was requested
    tt: Array  # (1, 1, 1)


@dataclass
class BatchRequest(Message):
    R: Array  # (B, c, m): c is 1 for scores, and l for coefficients
    centre: Array  # (B, c, 1)


@dataclass
class BatchReply(Message):
    XE: Array  # (B, c, m)
    squares: Array  # (B, c, 1), of E
    sums: Array  # (B, c, 1), of E


class Sweeper:
    """One model's scores, its residual F and, to deflate, its working copy of X."""

    def __init__(
        self, shard: Shard, mean: Array, weights: Array | None, deflate: bool, is_near_zero: bool
    ) -> None:
        (n, m, l), xp = shard.shape, shard.device.xp
        self._shard, self._weights, self._is_near_zero = shard, weights, is_near_zero
        self._x_mean, self._y_mean, self.pass_count = mean[:m], mean[m:, None], 0
        self._t, self._last_t = xp.empty((2, n))
        self._copy = shard.X.replace_source(xp.empty((n, m))) if deflate else None
        self._F: Array = xp.empty((l if l <= MAX_REFRESHED_RESPONSES else 0, n))
        if len(self._F):
            xp.subtract(shard.Y.T, self._y_mean, out=self._F)

    def sweep(self, request: SweepRequest, f: Array | None = None) -> Array:
        """Subtract the last factor, and score the new one."""
        X, v, u = self._shard.X, self._x_mean, None
        self._t, self._last_t = self._last_t, self._t
        if self.pass_count and len(self._F):
            self._F -= request.q * self._last_t
        if self.pass_count and self._copy:
            X, v, u = self._copy, request.p, self._last_t
        self.pass_count += 1
        return X.sweep(v, request.r, self._t, f, self._weights, u, self._copy, self._is_near_zero)

    def sweep_and_refresh(self, request: SweepRequest) -> Array:
        """The same read also gives X'f, for each response in turn."""
        return self.sweep(request, self._F[self.pass_count % len(self._F)])

    def restart(self, request: BatchRequest) -> Array:
        """Continue from these coefficients, with X undeflated: later r give the same t from it."""
        shard, self.pass_count = self._shard, 0
        if len(self._F):
            self._F[...] = shard.Y.T - self._y_mean - shard.X.project(self._x_mean, request.R[0]).T
        return request.buffer[:0]


class BatchSweeper:
    """For B models at once, on each one's training rows: E = Z R' - centre, less Y for errors.

    X and Y are taken less one common shift.
    """

    def __init__(self, shard: Shard, shift: Array, batch: Batch) -> None:
        self._shard, self._shift = shard, shift
        self._get_counts, self._Y = batch.upload_counts(shard), batch.get_responses(shard)

    def _get_weights(self, rows: slice) -> Array | None:
        """Each model's weights of these rows, (rows, B), or anything that broadcasts to that."""
        weights = None if self._shard.weights is None else self._shard.weights[rows, None]
        if self._get_counts is None:
            return weights
        return self._get_counts(rows) if weights is None else self._get_counts(rows) * weights

    def multiply_scores(self, request: BatchRequest) -> Array:
        """E is each model's t."""
        return self._sweep(request, subtract_Y=False)

    def multiply_errors(self, request: BatchRequest) -> Array:
        """E is each model's error in each response."""
        return self._sweep(request, subtract_Y=True)

    def _sweep(self, request: BatchRequest, subtract_Y: bool) -> Array:
        shard, xp, (B, _, m) = self._shard, self._shard.device.xp, request.R.shape

        def weigh(rows: slice, T: Array, totals: Array) -> Array:
            E = T.reshape(len(T), B, -1)
            E -= request.centre[:, :, 0]
            if subtract_Y:
                E -= self._Y[rows] - self._shift[m:]
            weights = self._get_weights(rows)
            weighted = E if weights is None else E * weights[:, :, None]
            U, ones = weighted.reshape(T.shape), xp.ones(len(T))
            totals[0] += ones @ (U * E.reshape(T.shape))
            totals[1] += ones @ U
            return U

        return shard.X.sweep_batch(self._shift[:m], request.R.reshape(-1, m), weigh)
