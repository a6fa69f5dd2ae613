"""Faults put into the real source, which the checks without a GPU must notice."""

import inspect
import sys
import types

import pytest

from gpu_ppls.backends.cuda import feed, kernels
from gpu_ppls.backends.cuda.launches import Variant
from tests.cuda.cases import Fenced, check_sweep, matrix
from tests.cuda.test_streaming import concatenate_blocks

WRONG = "Not equal to tolerance"
BARRIER = "  wait_for_team();\n  const double* own"
REDUCE = "sum_over_lanes<LANES>"

KERNEL_FAULTS = {
    "missing barrier": (600, BARRIER, "  const double* own", WRONG),
    "divergent barrier": (600, BARRIER, f"if (warp){BARRIER}", "divergent barrier"),
    "divergent shuffle": (600, REDUCE, f"if (lane) {REDUCE}", "divergent shuffle"),
    "wrong shuffle offset": (50, "offset = LANES / 2", "offset = LANES / 4", WRONG),
    "unset shared memory": (50, "if (team == 0)", "if (team == 0 && member)", WRONG),
    "slots used again too soon": (600, "parity ^= 1", "parity ^= 0", WRONG),
    "block barrier in a cluster": (5000, "__cluster_barrier_wait()", "__syncthreads()", WRONG),
    "shared memory overrun": (600, "COLUMNS * THREADS;", "COLUMNS * THREADS + 2;", "beyond"),
    "misaligned load": (50, "stride + first_column;", "stride + first_column + 1;", "misaligned"),
    "read past a row": (50, "< columns_left", "<= columns_left", "nan|outside"),
    "write past the end": (50, "first_column == 0 && row + i < n", "first_column == 0", "outside"),
}


@pytest.mark.parametrize("fault", KERNEL_FAULTS)
def test_a_fault_in_a_kernel_is_caught(device, cupy, standin, monkeypatch, fault):
    m, right, wrong, message = KERNEL_FAULTS[fault]
    source = Variant.source.fget
    assert source(Variant("", "sweep_teams", ())).count(right) == 1
    monkeypatch.setattr(Variant, "source", property(lambda v: source(v).replace(right, wrong)))
    monkeypatch.setattr(kernels, "compile_kernel", kernels.compile_kernel.__wrapped__)
    X = matrix(61, m)
    with pytest.raises(AssertionError, match=message):
        for reverse in (False, True):
            monkeypatch.setattr(standin.settings, "reverse_threads", reverse)
            check_sweep(device, X, Fenced(cupy, X).array)


@pytest.mark.parametrize(
    "wait",
    [
        "copier.wait_event(worker.record())",
        "slot.copied.synchronize()",
        "copier.wait_event(slot.consumed)",
        "worker.wait_event(slot.copied)",
        "copier.synchronize()",
    ],
)
def test_every_wait_in_the_feed_is_needed(device, cupy, standin, monkeypatch, wait):
    source, faulty = inspect.getsource(feed), types.ModuleType("faulty_feed")
    assert source.count(wait) == 1
    monkeypatch.setitem(sys.modules, faulty.__name__, faulty)
    exec(source.replace(wait, "pass"), vars(faulty))
    device.feed = faulty.Feed(cupy, block_bytes=512, cores=1)
    with pytest.raises(standin.OrderingError):
        try:
            concatenate_blocks(device, matrix(101, 7))
            device.feed.release()
        finally:
            cupy.cuda.Device().synchronize()
    device.feed.release()
    cupy.cuda.stream.late_errors.clear()
