"""The CPU's rates, measured on the job's own X, with its threads and its kernels."""

import timeit
from functools import partial

import numpy as np

from gpu_ppls.backends.cpu import CpuDevice
from gpu_ppls.backends.device import Rates
from gpu_ppls.backends.kernels import MIN_GRAM_ROWS
from gpu_ppls.matrix.data_matrix import DataMatrix
from gpu_ppls.operators import GramOperator, StreamingOperator, Workload

_MIN_SECONDS = 0.25  # of planned work on matrices of one kind, which repays measuring
_MAX_SWEEP_ELEMENTS = 1 << 23
_MAX_GRAM_COLUMNS, _GRAM_FLOPS = 512, 2e8  # for each thread
_REPEAT_COUNT = 3
_MAX_KINDS = 1024

# By kind of matrix: the seconds of work planned so far, and then the measured rates.
_records: dict[tuple[object, ...], float | Rates] = {}


def get_rates(X: DataMatrix, workload: Workload, seconds: float) -> Rates:
    """The nominal rates, until the work planned on such an X repays measuring them."""
    device, (n, m) = X.device, X.shape
    if not (isinstance(device, CpuDevice) and X.layout and n):
        return device.rates
    batch_size = workload.max_batch_size
    sweeps = min(
        each.estimate_sweeps(workload, batch_size) for each in (GramOperator, StreamingOperator)
    )
    if n * m * sweeps >= device.small_elements:
        device.load_kernels(n * m * sweeps)
    kind = (m, n.bit_length(), X.layout, device.threads, type(device.kernels))
    record = _records.get(kind, 0.0)
    if isinstance(record, float):
        record += seconds
        if record >= _MIN_SECONDS:
            record = _measure_rates(X, device, workload.item_bytes)
        if len(_records) >= _MAX_KINDS:
            _records.clear()
        _records[kind] = record
    return record if isinstance(record, Rates) else device.rates


def _measure_rates(X: DataMatrix, device: CpuDevice, item_bytes: int) -> Rates:
    """Scale the nominal rates so that the estimates of the two passes match their times."""
    (n, m), rates = X.shape, device.rates
    sweep = Workload(min(max(_MAX_SWEEP_ELEMENTS // m, 1), n), m, 1, 1, item_bytes)
    width = min(m, _MAX_GRAM_COLUMNS)
    height = device.threads * max(int(_GRAM_FLOPS / (width + 50) ** 2), MIN_GRAM_ROWS)
    gram = Workload(min(height, n), width, 1, 1, item_bytes)
    shift, t, Y = np.zeros(m + 1), np.empty(sweep.n), np.zeros((gram.n, 1))
    sweep_seconds, gram_seconds = [], []
    with device.activate():
        for repeat in range(_REPEAT_COUNT):
            # Other rows each time, so that they come from memory as they will in a pass.
            views = [
                X.get_view(
                    slice(start := (n - size.n) * repeat // (_REPEAT_COUNT - 1), start + size.n),
                    size.m,
                )
                for size in (sweep, gram)
            ]
            call = partial(views[0].sweep, shift[:m], shift[1:], t, is_near_zero=True)
            sweep_seconds.append(timeit.timeit(call, number=1))
            call = partial(
                views[1].compute_gram, Y, None, shift[None, : width + 1], [slice(0, gram.n)]
            )
            try:
                gram_seconds.append(timeit.timeit(call, number=1))
            except FloatingPointError:  # the fit will name the value
                return rates
    return rates._replace(
        memory_bytes=rates.memory_bytes * sweep.estimate_sweep_seconds(rates) / min(sweep_seconds),
        flops=rates.flops * gram.estimate_gram_seconds(rates) / min(gram_seconds),
    )
