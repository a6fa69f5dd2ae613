"""Sweeps that several threads share without returning to Python.

A sweep of a small X takes less time than waking a thread, so the workers spin between sweeps.
Any thread may claim any part, so the caller never waits for a worker that has not started. Each
part has its own sums, so the result does not depend on which thread claims it.
"""

from typing import NamedTuple

import numpy as np

from gpu_ppls.backends.fused.simd import (
    LINE,
    atomic_load,
    atomic_max,
    inline,
    kernel,
    yield_processor,
)
from gpu_ppls.backends.fused.sweeps import sweep
from gpu_ppls.backends.threads import submit_task
from gpu_ppls.rows import Array

_STOPPED = 1 << 62
_MAX_SPIN_COUNT = 1 << 17  # about 50 microseconds
_MAX_YIELD_COUNT = 1 << 11  # about a millisecond


class ParallelSweep(NamedTuple):
    """The arguments of `sweep`, and the state that the threads share."""

    x: Array
    step: int
    shift: Array
    weights: Array
    r: Array
    t: Array
    sums: Array  # (parts, 2, m)
    # (1 + 2 parts, LINE), one number in each cache line: the current sweep, and then for each
    # part the last sweep that was claimed and the last that was finished.
    counters: Array


def start_workers(x: Array, step: int, shift: Array, weights: Array, threads: int) -> ParallelSweep:
    """The caller is one of the `threads`."""
    m, counters = len(shift), np.zeros((1 + 2 * threads, LINE), np.int64)
    scratch = (np.empty(m), np.empty(len(weights)), np.empty((threads, 2, m)))
    state = ParallelSweep(x, step, shift, weights, *scratch, counters)
    if threads > 1:
        _run_worker(state, 0, 0)  # compiles it in this thread, where Ctrl-C and errors are seen
    for part in range(1, threads):
        submit_task(_run_worker, state, part, _MAX_YIELD_COUNT)
    return state


@inline
def _sweep_unclaimed_parts(state: ParallelSweep, number: int, first_part: int) -> None:
    n, part_count = len(state.t), len(state.sums)
    for offset in range(part_count):
        part = (first_part + offset) % part_count
        if atomic_max(state.counters, (1 + 2 * part) * LINE, number) < number:
            start, stop, sums = (
                n * part // part_count,
                n * (part + 1) // part_count,
                state.sums[part],
            )
            sums[:] = 0
            x, weights, t = (
                state.x[start * state.step :],
                state.weights[start:stop],
                state.t[start:stop],
            )
            sweep(x, state.step, state.shift, state.r, None, weights, t, sums, 0.0)
            atomic_max(state.counters, (2 + 2 * part) * LINE, number)


@inline
def run_sweep(state: ParallelSweep) -> None:
    """Write `state.t` and `state.sums` for `state.r`."""
    number = atomic_load(state.counters, 0) + 1
    atomic_max(state.counters, 0, number)
    _sweep_unclaimed_parts(state, number, 0)
    spin_count = 0
    for part in range(len(state.sums)):
        while atomic_load(state.counters, (2 + 2 * part) * LINE) < number:
            spin_count += 1
            if spin_count > _MAX_SPIN_COUNT:  # the worker may be waiting for this core
                yield_processor()


@inline
def stop_workers(state: ParallelSweep) -> None:
    atomic_max(state.counters, 0, _STOPPED)


@kernel
def _run_worker(state: ParallelSweep, first_part: int, max_yield_count: int) -> None:
    """Take parts of each `run_sweep`, until `stop_workers` is called or no sweep comes."""
    last_number = yield_count = 0
    while yield_count < max_yield_count:
        number = atomic_load(state.counters, 0)
        if number == _STOPPED:
            break
        if number > last_number:
            _sweep_unclaimed_parts(state, number, first_part)
            last_number, yield_count = number, 0
        else:
            yield_count += 1
            yield_processor()
