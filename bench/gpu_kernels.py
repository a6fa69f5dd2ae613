"""gpu_check's timings of the kernels alone: beside the array expressions, and by launch setting."""

from dataclasses import replace
from functools import partial

import cupy
import numpy as np

from bench.gpu_common import (
    create_problem,
    expect_close,
    limit_row_count,
    log_message,
    measure_limits,
    report_failure,
    time_on_gpu,
)
from gpu_ppls.backends.cuda import CudaDevice
from gpu_ppls.backends.cuda.kernels import CudaKernels
from gpu_ppls.backends.cuda.launches import Tuning
from gpu_ppls.backends.cuda.row_transform import CudaRowTransform
from gpu_ppls.backends.row_operations import RowTransform
from gpu_ppls.matrix.preprocessing import Preprocessing, parse_steps

_ELEMENTS = 1 << 29


def _iterate_matrices(tiny, widths):
    for m in (12,) if tiny else widths:
        for dtype in (np.float64, np.float32):
            n = 10 if tiny else limit_row_count(cupy, _ELEMENTS // m, m, copies=3)
            yield create_problem(cupy, n, m, dtype=dtype)[0]


def _vary_settings(kernels, alternatives, measure):
    """The figure under each setting in turn."""
    results = []
    for name, values in alternatives.items():
        for value in values:
            kernels.tuning = replace(Tuning(), **{name: value})
            results.append(f"{name}={value:g} {measure()}")
    kernels.tuning = Tuning()
    return ", ".join(results)


def _get_sweep_alternatives(m):
    if m <= 1024:
        return {"waves": (2,), "small_team_rows": (1, 2), "prefetch_from": (1,)}
    if m <= 4096:
        return {"waves": (2,), "large_team_rows": (1,), "prefetch_from": (1,)}
    if m <= 32_768:
        return {"cluster_waves": (1, 4), "prefetch_from": (9,), "max_cluster": (1,)}
    return {"panel_fraction": (0.125, 0.4, 1e6), "waves": (2,)}


def _time_sweeps(kernels, X, bandwidth):
    n, m = X.shape
    v, r, f, t = X[0].astype(float), X[1].astype(float), cupy.ones(n), cupy.empty(n)
    sweep, out = partial(kernels.sweep, X, v, r, t, f), cupy.empty((n, m))

    def measure():
        read, write = (
            time_on_gpu(cupy, call, calls=3) for call in (sweep, partial(sweep, u=f, out=out))
        )
        return (
            f"{X.nbytes / read / bandwidth:.0%}/{(X.nbytes + out.nbytes) / write / bandwidth:.0%}"
        )

    log_message(f"{n:,}×{m:,} {X.dtype}: {measure()}")
    log_message(f"    {_vary_settings(kernels, _get_sweep_alternatives(m), measure)}")


def sweeps(tiny):
    """The fraction of bandwidth, when reading / when reading and writing."""
    kernels, (bandwidth, _) = CudaDevice(0).kernels, measure_limits(cupy, tiny)
    log_message(f"default: {Tuning()}")
    for X in _iterate_matrices(tiny, (50, 500, 501, 4096, 20_000, 50_000)):
        with report_failure(f"sweeps of {X.shape[1]} columns"):
            _time_sweeps(kernels, X, bandwidth)


def _time_products(fused, X, bandwidth, rate):
    (n, m), arrays = X.shape, CudaKernels(cupy, fused.tile_elements, 0, fused.gpu)
    v = cupy.ones(m + 1)
    log_message(f"{n:,}×{m:,} {X.dtype}")

    def compare(label, name, arguments, flops, alternatives):
        def measure(kernels=fused):
            elapsed_seconds = time_on_gpu(
                cupy, partial(getattr(kernels, name), *arguments), calls=2
            )
            return f"{max(X.nbytes / bandwidth, flops / rate) / elapsed_seconds:.0%}"

        line = f"  {label:16} fused {measure()}, arrays {measure(arrays)}"
        log_message(f"{line}   {_vary_settings(fused, alternatives, measure)}")

    if m <= 5000:
        arguments = (cupy.zeros((m + 2, m + 2)), X, cupy.ones((n, 1)), v, None)
        alternatives = {"gram_overhead": (1, 6)} if m < 1000 else {"gram_waves": (4, 16)}
        compare("gram", "add_gram", arguments, n * m * m, alternatives)
    for count in (1, 11, 30):
        R, T, flops = cupy.ones((count, m)), cupy.ones((n, count)), 2 * n * m * count
        compare(f"Z R', {count}", "project", (X, v[:m], R, T), flops, {})
        arguments = (X, v[:m], T, cupy.zeros((count + 1, m)))
        compare(f"U'Z, {count}", "add_column_sums", arguments, flops, {"product_waves": (1, 8)})
    compare("residuals, 30", "compute_residuals", (X, v[:m], v[:m], R, R, T), 2 * flops, {})


def products(tiny):
    """The floor (the larger of one read and the operations) as a fraction of the time."""
    kernels, limits = CudaDevice(0).kernels, measure_limits(cupy, tiny)
    for X in _iterate_matrices(tiny, (50, 500, 2001, 50_000)):
        with report_failure(f"products of {X.shape[1]} columns"):
            _time_products(kernels, X, *limits)


def _time_transform(device, X, steps, bandwidth):
    preprocessing, m = Preprocessing(parse_steps(steps), ()), X.shape[1]
    program = preprocessing.create_operations(m), preprocessing.get_bounds(m)
    out, fractions, samples = cupy.empty(X.shape), [], []
    for transform_type in (CudaRowTransform, RowTransform):
        out.fill(np.nan)
        elapsed_seconds = time_on_gpu(cupy, partial(transform_type(*program, device).apply, X, out))
        fractions.append((X.nbytes + out.nbytes) / elapsed_seconds / bandwidth)
        samples.append(out[:: -max(len(X) // 100, 1)].get())
    name = f"transform_rows {'+'.join(steps)} on {len(X):,}×{m:,} {X.dtype}"
    expect_close(f"{name}: fused {fractions[0]:.0%}, arrays {fractions[1]:.0%}", *samples)


def transforms(tiny):
    """`transform_rows` beside its array expression, as fractions of the bandwidth."""
    device, (bandwidth, _) = CudaDevice(0), measure_limits(cupy, tiny)
    for X in _iterate_matrices(tiny, (100, 1001, 10_000)):
        for steps in (["snv"], ["detrend:2", "snv", "savgol:11:2:1"]):
            with report_failure(f"transform_rows of {X.shape[1]} columns"):
                _time_transform(device, X, steps, bandwidth)
