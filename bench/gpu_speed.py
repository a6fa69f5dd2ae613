"""gpu_check's timings of whole jobs, against the GPU's measured limits."""

from functools import partial

import cupy
import numpy as np

import gpu_ppls
from bench.gpu_common import (
    create_problem,
    format_against_target,
    limit_row_count,
    log_message,
    measure_limits,
    report_failure,
    time_on_gpu,
)

_BANDWIDTH_TARGET, _MAX_FLOOR_RATIO, _MAX_FOLDS_RATIO = 0.8, 1.7, 2.5
_FEW, _MANY = 5, 30  # factors: the difference in time leaves out all that a fit does once
_CASES = [
    (1_000_000, 500, np.float64),
    (1_000_000, 500, np.float32),
    (10_000_000, 50, np.float64),
    (200_000, 2000, np.float64),
    (50_000, 20_000, np.float64),
    (5040, 300, np.float64),
]


def _time_call(function, *arguments, **options):
    """The median seconds of a call, and its result."""
    results = []
    elapsed_seconds = time_on_gpu(
        cupy, lambda: results.append(function(*arguments, **options)), repeats=5
    )
    return elapsed_seconds, results[-1]


def _report(name, elapsed_seconds, remark=""):
    log_message(f"  {name:18}{elapsed_seconds * 1e3:9.2f} ms  {remark}")


def _describe_bandwidth(moved_bytes, elapsed_seconds, bandwidth, has_target):
    fraction = moved_bytes / elapsed_seconds / bandwidth
    return f"{fraction:.0%} of bandwidth" + format_against_target(
        fraction, _BANDWIDTH_TARGET * has_target
    )


def _time_case(X, y, bandwidth, rate, has_targets):
    (n, m), k = X.shape, min(_MANY, X.shape[1] - 1)
    log_message(f"{n:,}×{m:,} {X.dtype}, {k} factors")
    fit_seconds, model = _time_call(gpu_ppls.fit, X, y, k)
    remark = f"by {model.run.method}"
    if model.run.method == "gram":
        ratio = fit_seconds / max(n * m * m / rate, X.nbytes / bandwidth)
        remark += (
            f", {ratio:.2f} times its floor"
            + format_against_target(-ratio, -_MAX_FLOOR_RATIO) * has_targets
        )
    phases = ", ".join(f"{name} {value * 1e3:.2f}" for name, value in model.run.seconds.items())
    _report("fit", fit_seconds, f"{remark} ({phases})")
    for order in ("consecutive", "random")[: 1 + has_targets]:
        elapsed_seconds, cv = _time_call(gpu_ppls.cross_validate, X, y, k, folds=10, order=order)
        ratio, has_target = elapsed_seconds / fit_seconds, has_targets and order == "consecutive"
        remark = f"by {cv.model.run.method}, {ratio:.2f} fits"
        _report(
            f"{order} folds",
            elapsed_seconds,
            remark + format_against_target(-ratio, -_MAX_FOLDS_RATIO) * has_target,
        )
    for method in ("stream", "deflate"):
        (long, many), (short, few) = (
            _time_call(gpu_ppls.fit, X, y, count, method=method) for count in (k, _FEW)
        )
        each = (long - short) / (many.n_components - few.n_components)
        moved_bytes = X.nbytes if method == "stream" else 16 * X.size
        remark = _describe_bandwidth(
            moved_bytes, each, bandwidth, has_targets and method == "stream"
        )
        _report(method, long, f"{each * 1e3:.3f} ms a factor, {remark}")
    for name in ("predict", "transform", "diagnostics"):
        elapsed_seconds = time_on_gpu(cupy, partial(getattr(model, name), X), repeats=5)
        has_target = has_targets and name == "predict"
        _report(
            name,
            elapsed_seconds,
            _describe_bandwidth(X.nbytes, elapsed_seconds, bandwidth, has_target),
        )


def methods(tiny):
    """Whole calls on an X that is already on the GPU. The targets are for the first case."""
    bandwidth, rate = measure_limits(cupy, tiny)
    log_message(f"measured: {bandwidth / 1e9:,.0f} GB/s, {rate / 1e12:.1f} TFLOP/s in float64")
    for index, (n, m, dtype) in enumerate([(80, 12, np.float32)] if tiny else _CASES):
        with report_failure(f"timing {n}×{m}"):
            X, Y = create_problem(cupy, limit_row_count(cupy, n, m, copies=3.5), m, dtype=dtype)
            _time_case(X, Y, bandwidth, rate, has_targets=index == 0)
        X = Y = None
