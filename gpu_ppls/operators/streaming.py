"""`stream` and `deflate`: each factor is one round, in which every rank reads its rows once."""

import math
from typing import Any, ClassVar

from gpu_ppls.backends.device import Device, Rates
from gpu_ppls.distributed.coordinator import Coordinator, Message, MessageFormat, Service
from gpu_ppls.matrix.batch import Batch
from gpu_ppls.matrix.problem import Problem
from gpu_ppls.operators.base import Basis, CovarianceOperator
from gpu_ppls.operators.passes import (
    MAX_REFRESHED_RESPONSES,
    BatchReply,
    BatchRequest,
    BatchSweeper,
    Sweeper,
    SweepReply,
    SweepRequest,
)
from gpu_ppls.operators.workload import Workload
from gpu_ppls.rows import Array

_GPU_LOOK_AHEAD = 4  # a model that ends early wastes up to 3 passes
_RESIDUAL_BYTES, _SCORE_BYTES, _LOOP_BYTES = 50, 100, 500  # moved per element of F, of T and of w
_MIN_BATCH_WIDTH = 8  # thinner products are no faster
_MAX_FUSED_BATCH_SIZE = 64
_SWEEP_CALLS, _BATCH_CALLS = 50, 130  # per factor


class StreamingOperator(CovarianceOperator):
    """One model goes through the fused sweep, and several through matrix products."""

    method = "stream"
    memory_advice = (
        "for the factors and the responses, and {free} is free: ask for fewer factors, or use "
        "more nodes"
    )
    _deflates: ClassVar[bool] = False

    def __init__(self, basis: Basis, batch: Batch, loop_device: Device) -> None:
        super().__init__(basis, batch, loop_device)
        shard, problem, B = basis.shard, self.problem, len(batch.models)
        _, m, l = shard.shape
        if B == 1:
            shard, batch = batch.select_model(shard, 0), Batch(batch.models)
        (shift,) = shard.comm.broadcast_arrays([_get_common_shift(problem)], loop_device)
        batch_shift = shift if shard.X.needs_shift else shift * (loop_device.xp.arange(m + l) >= m)
        self._means = ((problem.moments.shift - batch_shift) + problem.moments.offset)[:, :, None]
        batch_sweeper = BatchSweeper(shard, shard.device.upload(batch_shift), batch)
        shift = shard.device.upload(shift)
        # On a GPU the test would cost more than the products.
        self._is_scaled = bool(loop_device.gpu_id or (problem.x_gain != 1).any())
        self._errors = _create_batch_service(batch_sweeper.multiply_errors, B, l, m)
        self._scores = _create_batch_service(batch_sweeper.multiply_scores, B, 1, m)
        services: list[Service[Any, Any]] = [self._scores, self._errors]
        self._sweeper = None
        if B == 1:
            is_near_zero = not shard.device.gpu_id and problem.is_near_zero()
            self._sweeper = sweeper = Sweeper(
                shard, shift, shard.weights, self._deflates, is_near_zero
            )
            request = MessageFormat(SweepRequest, r=(m,), q=(l, 1), p=(m * self._deflates,))
            reply = MessageFormat(SweepReply, Xt=(1, 1, m), Xf=(m,), tt=(1, 1, 1))
            self._request = request.wrap(loop_device.xp.zeros(request.size))
            self._sweep = Service(sweeper.sweep, request, reply)
            self._refresh = Service(sweeper.sweep_and_refresh, request, reply)
            self._restart = Service(sweeper.restart, self._errors.request, MessageFormat(Message))
            services = [self._sweep, self._refresh, self._errors, self._restart]
            self.can_refresh = l <= MAX_REFRESHED_RESPONSES
        self.recomputes_after_drift = B > 1 and l <= MAX_REFRESHED_RESPONSES
        self.look_ahead = _GPU_LOOK_AHEAD if loop_device.gpu_id else 1
        self.coordinator = Coordinator(shard.comm, shard.device, services, not loop_device.gpu_id)

    @classmethod
    def estimate_seconds(cls, workload: Workload, rates: Rates) -> float:
        n, m, l, B = workload.n, workload.m, workload.l, workload.fold_count + 1
        read = workload.estimate_read_seconds(rates)
        if B == 1:
            moved: float = (
                n * _RESIDUAL_BYTES * l * (l <= MAX_REFRESHED_RESPONSES) + m * _LOOP_BYTES
            )
            factor = workload.estimate_sweep_seconds(rates) + _SWEEP_CALLS * rates.call_seconds
        else:
            width = max(B, _MIN_BATCH_WIDTH)
            loop_bytes = _LOOP_BYTES * (workload.loop_share if workload.has_draws else 2)
            moved = n * width * _SCORE_BYTES + m * B * loop_bytes
            factor = math.ceil(B / workload.max_batch_size) * (
                read / 2 + _BATCH_CALLS * rates.call_seconds
            )
            factor += 6 * n * m * width / rates.flops
        moments = 1.5 * read + 3 * n * m * l * (B if workload.has_counts else 1) / rates.flops
        loop = workload.estimate_loop_seconds(rates)
        return moments + loop + workload.k * (factor + moved / rates.memory_bytes)

    @classmethod
    def estimate_bytes(cls, workload: Workload, batch_size: int, runs_loop: bool) -> int:
        by_row = 4 + 2 * min(workload.l, MAX_REFRESHED_RESPONSES) + workload.m * cls._deflates
        return 8 * workload.n * by_row + super().estimate_bytes(workload, batch_size, runs_loop)

    @classmethod
    def estimate_sweeps(cls, workload: Workload, batch_size: int) -> float:
        is_thin = not workload.has_draws or batch_size <= _MAX_FUSED_BATCH_SIZE
        return is_thin * (workload.k + 1) * math.sqrt(batch_size)

    def multiply(self, r: Array) -> tuple[Array, Array]:
        gain = self.problem.x_gain
        if not self._sweeper:
            return self._multiply_batch(self._scores, r * gain if self._is_scaled else r, 0)
        # Deflated X gives the same t from r as from w, but w would magnify the rounding that is
        # left in a large column.
        self.problem.device.xp.multiply(r[0, 0], gain[0, 0], out=self._request.r)
        service = self._refresh if self.is_refreshing else self._sweep
        self._reply = reply = self.coordinator.call(service, self._request)
        return reply.Xt * gain, reply.tt

    def deflate(self, p: Array, q: Array) -> None:
        problem, xp = self.problem, self.problem.device.xp
        if self._sweeper:
            xp.multiply(q[0], problem.y_unit[0], out=self._request.q)
        if self._deflates:
            xp.multiply(p[0, 0], problem.deviation[0, : p.shape[2]], out=self._request.p)

    def refresh(self, S: Array) -> Array:
        if not (self._sweeper and self.is_refreshing):
            return S
        problem, l = self.problem, S.shape[1]
        response = (self._sweeper.pass_count - 1) % l
        fresh: Array = self._reply.Xf * problem.x_gain * problem.y_gain[:, response]
        if l == 1:
            return fresh
        S = S.copy()  # the stopping criterion may still need the old values
        S[:, response] = fresh[:, 0]
        return S

    def recompute(self, coefficients: Array, restart: bool) -> tuple[Array, Array]:
        problem, m = self.problem, coefficients.shape[2]
        R = coefficients * problem.x_gain * problem.y_unit
        if restart and self._sweeper:
            self.coordinator.call(self._restart, self._create_request(self._errors, R, 0))
        XE, squares = self._multiply_batch(self._errors, R, self._means[:, m:])
        XE *= -problem.y_gain  # E is the prediction less Y, so F = -E
        return XE, squares * problem.y_gain * problem.y_gain

    def _create_request(
        self, service: Service[BatchRequest, BatchReply], R: Array, y_mean: Array | int
    ) -> BatchRequest:
        device = self.problem.device
        centre = device.kernels.compute_inner(R, self._means[:, : R.shape[2]].mT) - y_mean
        return service.request.wrap(device.xp.concatenate([R.reshape(-1), centre.reshape(-1)]))

    def _multiply_batch(
        self, service: Service[BatchRequest, BatchReply], R: Array, y_mean: Array | int
    ) -> tuple[Array, Array]:
        reply = self.coordinator.call(service, self._create_request(service, R, y_mean))
        # E sums to zero but for rounding. Left in, that would swamp the X't of a very small t.
        reply.XE -= reply.sums * self._means[:, : R.shape[2]].mT
        if self._is_scaled:
            reply.XE *= self.problem.x_gain
        return reply.XE, reply.squares.copy()  # a view would keep the whole reply alive


class DeflatingOperator(StreamingOperator):
    """The paper's form: each pass also subtracts the last factor from a copy of X."""

    method = "deflate"
    memory_advice = (
        "for a float64 working copy of X, and {free} is free: use method auto or stream, or "
        "more nodes"
    )
    max_batch_size = 1
    _deflates = True


def _create_batch_service(
    respond: Any, B: int, c: int, m: int
) -> Service[BatchRequest, BatchReply]:
    request = MessageFormat(BatchRequest, R=(B, c, m), centre=(B, c, 1))
    reply = MessageFormat(BatchReply, XE=(B, c, m), squares=(B, c, 1), sums=(B, c, 1))
    return Service(respond, request, reply)


def _get_common_shift(problem: Problem) -> Array:
    """For each column, the mean of the model in which it varies least: near enough to them all."""
    if len(problem.mean) == 1:
        only: Array = problem.mean[0]
        return only
    model = problem.moments.squares.argmin(axis=0)
    shift: Array = problem.device.xp.take_along_axis(problem.mean, model[None], 0)[0]
    return shift
