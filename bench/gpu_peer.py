"""gpu_check's comparison with ikpls's JAX back end, on the same arrays on the same GPU."""

import time
from functools import partial

import cupy
import numpy as np

import gpu_ppls
from bench.gpu_common import (
    SKIPPED,
    expect_close,
    format_against_target,
    limit_row_count,
    log_message,
    report_failure,
    time_on_gpu,
)

_TARGET = 3
_CENTRED = {"center_X": True, "center_Y": True, "scale_X": False, "scale_Y": False}
_COMPILING = ("backend_compile_duration", "jaxpr_to_mlir_module_duration")


def load_jax(tiny):
    """JAX in float64, or None after reporting why ikpls cannot be timed."""
    try:
        import jax

        jax.config.update("jax_enable_x64", True)
        import ikpls.jax  # noqa: F401
    except ImportError as error:
        log_message(f"{SKIPPED} ikpls's JAX back end: {error}")
        return None
    if jax.default_backend() != "gpu" and not tiny:
        log_message(f"{SKIPPED} ikpls's JAX back end: JAX sees no GPU")
        return None
    return jax


def create_fit_function(algorithm, k):
    """A traceable ikpls fit, from X and Y to the coefficients of k factors and the two means."""
    from ikpls.jax import PLS

    model = PLS(algorithm=algorithm, **_CENTRED)

    def fit(X, Y):
        coefficients, *_, x_mean, y_mean, _, _ = model.stateless_fit(X, Y, k)
        return coefficients[-1], x_mean, y_mean

    return fit


def ikpls(tiny):
    """Each side's first run is not timed. ikpls gets its faster algorithm."""
    if not (jax := load_jax(tiny)):
        return
    from ikpls.fast_cross_validation.jax import PLS as FastFolds
    from ikpls.jax import PLS

    for n, m, k in [(80, 12, 3)] if tiny else [(1_000_000, 500, 30), (50_000, 20_000, 20)]:
        with report_failure(f"ikpls on {n}×{m}"):
            _compare_fits(jax, PLS, *_problem(jax, limit_row_count(cupy, n, m, copies=4.5), m), k)
    with report_failure("ikpls's leave-one-out"):
        n, m, k = (30, 8, 3) if tiny else (5040, 300, 20)
        _compare_folds(jax, FastFolds, *_problem(jax, n, m), k)


def _problem(jax, n, m):
    X = jax.random.normal(jax.random.key(0), (n, m)) * np.geomspace(1, 0.01, m)
    return X, (X.sum(axis=1) + 0.1 * jax.random.normal(jax.random.key(1), (n,)))[:, None]


def report_ratio(name, ours, peer_seconds, target=_TARGET):
    ratio = peer_seconds / ours
    log_message(f"{name}: {ours * 1e3:.1f} ms, ikpls {peer_seconds * 1e3:.1f} ms, "
 f"{ratio:.1f} times as fast"
        + format_against_target(ratio, target))  # fmt: skip


def _compare_fits(jax, PLS, X, Y, k):
    fit, name = partial(gpu_ppls.fit, X, Y, k, device="cuda"), f"{len(X):,}×{X.shape[1]:,}, k={k}"
    ours, coefficients = time_on_gpu(cupy, fit), fit().coefficients()
    cupy.get_default_memory_pool().free_all_blocks()

    def fit_peer(model):
        model.fit(X, Y, k)
        jax.block_until_ready(model.B)

    models = [PLS(algorithm=algorithm, **_CENTRED) for algorithm in (1, 2)]
    report_ratio(name, ours, min(time_on_gpu(cupy, partial(fit_peer, model)) for model in models))
    expect_close(f"{name} beside ikpls", coefficients, np.asarray(models[0].B[-1]), 1e-5)


def _compare_folds(jax, FastFolds, X, Y, k):
    validate = partial(gpu_ppls.cross_validate, X, Y, k, folds="loo", device="cuda")
    compiling = []

    def listen(event, duration, **_):
        if event.endswith(_COMPILING):
            compiling.append(duration)

    def sum_squared_errors(true, predicted):
        return ((predicted - true) ** 2).sum(axis=(1, 2))

    # Its cross_validate may compile again on every call, so JAX's own account of that is taken off.
    jax.monitoring.register_event_duration_secs_listener(listen)
    model = FastFolds(algorithm=2, **_CENTRED)
    for _ in range(2):
        compiling.clear()
        start = time.perf_counter()
        errors = model.cross_validate(
            X, Y, k, np.arange(len(X)), sum_squared_errors, batch_size=1008, show_progress=False
        )
        peer_seconds = time.perf_counter() - start - sum(compiling)
    name = f"leave-one-out on {len(X):,}×{X.shape[1]}, k={k}"
    report_ratio(name, time_on_gpu(cupy, validate, repeats=1), peer_seconds)
    expect_close(f"{name} beside ikpls", validate().press[1:, 0], sum(errors.values()), 1e-5)
