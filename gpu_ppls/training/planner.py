"""Choose the operators by cost and check that they fit, before anything large is allocated."""

import functools
import math
from dataclasses import dataclass, replace

from gpu_ppls.backends.device import Rates
from gpu_ppls.errors import CapacityError
from gpu_ppls.matrix.shard import Shard
from gpu_ppls.memory import format_bytes, get_free_host_memory
from gpu_ppls.operators import (
    CovarianceOperator,
    DeflatingOperator,
    DowndatedOperator,
    EigenbasisOperator,
    GramOperator,
    RowSpaceGramOperator,
    RowSpaceOperator,
    SmallStreamingOperator,
    StreamingOperator,
    Workload,
)
from gpu_ppls.operators.workload import MAX_BATCH_SIZE
from gpu_ppls.training.rates import get_rates

type OperatorType = type[CovarianceOperator]

METHODS: dict[str, OperatorType] = {
    operator.method: operator for operator in (DeflatingOperator, StreamingOperator, GramOperator)
}

_USABLE_FRACTION = 0.9  # of free memory
_TILE_COUNT = 6  # the temporaries that exist at once
_MAX_BATCH_TILES = 8192  # a batch stays within this many tiles, however much is free
_MAX_HOST_LOOP_ELEMENTS = 1 << 19  # the host reads so many in the time of a factor's GPU launches
_THREAD_BATCH_SIZE = 24  # fewer models slow the products, and more leave the cache
_MIN_THREAD_BATCH_ELEMENTS = 1 << 18  # of one vector for each fold
_CLOSE_RATIO = 3  # two estimates within this ratio are a close call
_TRIAL_RATIO, _MIN_TRIAL_SECONDS = 8, 0.05  # beside a longer job, a trial costs little


@dataclass(frozen=True)
class Step:
    """An operator, and how to run it."""

    operator: OperatorType
    batch_size: int = MAX_BATCH_SIZE
    has_host_loop: bool = False  # whether a single model's loop runs on the host, beside a GPU
    is_replicated: bool = False  # whether each thread of each rank fits its own batches


@dataclass(frozen=True)
class ExecutionPlan:
    """Each step takes the models that the steps before it could not fit exactly."""

    steps: tuple[Step, ...]
    is_cached: bool = True  # whether this rank keeps X in its device's memory
    trial_rows: int = 0  # try X'X on a sample this large first, in case it cannot be exact


@functools.lru_cache(256)
def estimate_seconds(operator: OperatorType, workload: Workload, rates: Rates) -> float:
    """An operator's time, together with that of the operators that take its small folds."""
    if operator is not GramOperator or not workload.has_small_folds:
        return operator.estimate_seconds(workload, rates)
    options = (DowndatedOperator, EigenbasisOperator)
    return min(
        each.estimate_seconds(workload, rates) for each in options if each.supports(workload)
    )


def create_plan(method: str, workload: Workload, shard: Shard, rank_count: int) -> ExecutionPlan:
    """Collective. `rank_count` ranks, this one included, share the device's memory."""
    return _Planner(workload, shard, rank_count).create_plan(method)


class _Planner:
    def __init__(self, workload: Workload, shard: Shard, rank_count: int) -> None:
        self._workload, self._shard, self._rank_count = workload, shard, rank_count
        self._rates, self._x_bytes = shard.device.rates, shard.X.cache_bytes
        self._tile_bytes = 8 * shard.device.tile_elements
        self._free_bytes: int | None = None

    def create_plan(self, method: str) -> ExecutionPlan:
        comm, workload = self._shard.comm, self._workload
        candidates = self._select_candidates() if method == "auto" else [METHODS[method]]
        steps, costs = self._agree_on_steps(candidates)
        steps = steps[costs.index(min(costs)) :]
        peak = self._x_bytes + max(self._get_bytes(s.operator, s.batch_size) for s in steps)
        if not self._has_room(peak):
            self._workload = workload = workload._replace(is_cached=False)

        # A read for X'X that is then discarded matters when `stream` does not cost much more.
        trial_rows = max(2 * workload.m, 1000)
        ratio = _TRIAL_RATIO if costs[0] > _MIN_TRIAL_SECONDS else _CLOSE_RATIO
        is_close = len(steps) == 2 and ratio * costs[0] > costs[1]
        needs_trial = is_close and workload.total_rows > 50 * trial_rows
        trial_bytes = peak + 8 * trial_rows * workload.m
        trial_rows *= needs_trial and all(comm.allgather(self._has_room(trial_bytes)))

        if steps[0].operator.uses_gram and workload.has_small_folds:
            steps.insert(0, replace(steps[0], operator=DowndatedOperator))
            seconds = DowndatedOperator.estimate_seconds(workload, self._rates)
            if all(comm.allgather(self._is_preferred(EigenbasisOperator, seconds))):
                steps.insert(0, replace(steps[0], operator=EigenbasisOperator))
        if method == "auto":
            seconds, is_cpu = min(costs), not self._shard.device.gpu_id
            if is_cpu and self._is_preferred(SmallStreamingOperator, seconds):
                steps = [Step(SmallStreamingOperator, 1), steps[-1]]
                seconds = estimate_seconds(SmallStreamingOperator, workload, self._rates)
            if workload.total_rows <= workload.m:
                steps[:0] = self._select_row_space(seconds)
        if steps[-1].operator is StreamingOperator and self._has_many_wide_folds():
            size = max(
                min(_THREAD_BATCH_SIZE, steps[-1].batch_size // self._shard.device.threads), 1
            )
            steps[-1] = replace(steps[-1], batch_size=size, is_replicated=True)
        return ExecutionPlan(tuple(steps), workload.is_cached, trial_rows)

    def _has_many_wide_folds(self) -> bool:
        """Whether the loop's vectors outweigh X, so that threads should divide the batches."""
        workload, shard = self._workload, self._shard
        is_alone = shard.comm.size == 1 and not shard.device.gpu_id and not self._x_bytes
        is_large = workload.fold_count * workload.m > _MIN_THREAD_BATCH_ELEMENTS
        is_many = workload.fold_count > _THREAD_BATCH_SIZE and not workload.has_draws
        return is_alone and is_large and is_many and workload.n <= workload.m

    def _select_row_space(self, other_seconds: float) -> list[Step]:
        """The steps in the row space, if they are faster on every rank."""
        comm, operators = (
            self._shard.comm,
            list[OperatorType]((RowSpaceGramOperator, RowSpaceOperator)),
        )
        if not all(comm.allgather(self._is_preferred(RowSpaceGramOperator, other_seconds))):
            del operators[0]
            if not all(comm.allgather(self._is_preferred(RowSpaceOperator, other_seconds))):
                return []
        reduced = self._workload._replace(m=self._workload.total_rows)
        batch_size = min(comm.allgather(reduced.max_batch_size))
        return [_create_step(operator, batch_size, reduced) for operator in operators]

    def _select_candidates(self) -> list[OperatorType]:
        """`gram` and then its fallback, `stream`. A close call gets measured rates."""
        candidates = [METHODS["gram"], METHODS["stream"]]
        gram, stream = (estimate_seconds(each, self._workload, self._rates) for each in candidates)
        if max(gram, stream) < _CLOSE_RATIO * min(gram, stream):
            self._rates = get_rates(self._shard.X, self._workload, min(gram, stream))
        elif gram > stream and self._shard.comm.size == 1 and not self._x_bytes:
            return candidates[1:]  # X'X's size would only cause a memory query
        return candidates

    def _agree_on_steps(self, candidates: list[OperatorType]) -> tuple[list[Step], list[float]]:
        """The candidates that fit on every rank, and the slowest rank's time for each."""
        comm, steps, costs = self._shard.comm, [], []
        offers = zip(*comm.allgather([self._make_offer(each) for each in candidates]), strict=True)
        for operator, by_rank in zip(candidates, offers, strict=True):
            required, available, batch_sizes, seconds = zip(*by_rank, strict=True)
            short = [rank for rank in range(comm.size) if required[rank] > available[rank]]
            if not short:
                steps.append(_create_step(operator, min(batch_sizes), self._workload))
                costs.append(max(seconds))
        if not steps:
            location = f" on rank {short[0]}" if comm.size > 1 else ""
            size, free = (format_bytes(sizes[short[0]]) for sizes in (required, available))
            advice = operator.memory_advice.format(free=free)
            raise CapacityError(f"method {operator.method} needs {size}{location} {advice}")
        return steps, costs

    def _make_offer(self, operator: OperatorType) -> tuple[int, int, int, float]:
        """This rank's required and available bytes, batch size and seconds."""
        workload, required = self._workload, self._get_bytes(operator, 1)
        batch_size = min(operator.max_batch_size, workload.max_batch_size)
        available = self._get_budget(self._x_bytes + self._get_bytes(operator, batch_size))
        if self._x_bytes + required > available:
            workload = workload._replace(is_cached=False)
        limit = available - self._x_bytes * workload.is_cached
        limit = min(limit, required + _MAX_BATCH_TILES * self._tile_bytes)
        while batch_size > 1 and self._get_bytes(operator, batch_size) > limit:
            batch_size = batch_size * 3 // 4
        seconds = estimate_seconds(operator, workload, self._rates)
        if operator.uses_gram and workload.is_partition and not workload.has_small_folds:
            seconds *= math.ceil((workload.fold_count + 1) / batch_size)  # each reads X again
        return required, available, batch_size, seconds

    def _is_preferred(self, operator: OperatorType, other_seconds: float) -> bool:
        workload = self._workload
        if not operator.supports(workload):
            return False
        if operator.estimate_seconds(workload, self._rates) > other_seconds:
            return False
        reduced = workload._replace(m=workload.total_rows) if operator.uses_row_space else workload
        required = self._get_bytes(operator, reduced.max_batch_size)
        needs_host = self._shard.device.gpu_id and operator is EigenbasisOperator
        if needs_host and required > get_free_host_memory(self._rank_count):
            return False
        return self._has_room(self._x_bytes + required)

    def _get_bytes(self, operator: OperatorType, batch_size: int) -> int:
        workload, runs_loop = self._workload, self._shard.comm.rank == 0
        if workload.is_replicable:
            batch_size, runs_loop = batch_size * self._shard.device.threads, True
            workload = workload._replace(n=workload.total_rows)
        own = operator.estimate_bytes(workload, batch_size, runs_loop)
        return own + _TILE_COUNT * self._tile_bytes

    def _has_room(self, required: int) -> bool:
        return required <= self._get_budget(required)

    def _get_budget(self, required: int) -> int:
        """The memory to plan with. Querying it is slow, so a small job does not."""
        device = self._shard.device
        if self._free_bytes is None and required > device.spare_bytes:
            self._free_bytes = int(_USABLE_FRACTION * device.get_free_memory(self._rank_count))
        return device.spare_bytes if self._free_bytes is None else self._free_bytes


def _create_step(operator: OperatorType, batch_size: int, workload: Workload) -> Step:
    vector_count = 2 * workload.k + 4 * workload.l + workload.m * operator.uses_gram
    has_host_loop = vector_count * workload.m <= _MAX_HOST_LOOP_ELEMENTS
    return Step(operator, batch_size, has_host_loop, workload.is_replicable)
