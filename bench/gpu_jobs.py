"""gpu_check's large jobs: each is compared with the CPU, and timed beside ikpls's JAX back end."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import cupy
import numpy as np

import gpu_ppls
from bench.gpu_common import (
    create_latent_problem,
    expect_close,
    log_message,
    report_failure,
    time_on_gpu,
)
from bench.gpu_peer import create_fit_function, load_jax, report_ratio

_RESPONSES_TARGET, _PERMUTATIONS_TARGET = 5, 100
_MAX_LOOP_DRAWS, _MAX_VMAP_DRAWS, _MAX_VMAP_BYTES = 20, 250, 4e9


class Job(NamedTuple):
    name: str
    run: Callable  # (X, Y, k, draws, device) -> a host array
    run_peer: Callable  # (jax, fit, X, Y, one draw) -> a JAX array
    combine: Callable  # from the stacked results of `run_peer` to the result of `run`
    target: float = 0
    copies_x: bool = True  # whether each draw of a vmap needs a copy of X


def _time_peer(jax, job, X, Y, k, draws):
    """The fastest variant's seconds for each draw, its name, and its results on the first draws."""
    X, Y = jax.numpy.asarray(X), jax.numpy.asarray(Y)
    vmap_size = max(int(_MAX_VMAP_BYTES // X.nbytes), 2) if job.copies_x else _MAX_VMAP_DRAWS
    loop_draws = [jax.numpy.asarray(draw) for draw in draws[:_MAX_LOOP_DRAWS]]
    vmap_draws, timings = jax.numpy.asarray(draws[: min(vmap_size, _MAX_VMAP_DRAWS)]), []

    def measure(name, work, count):
        elapsed_seconds = time_on_gpu(cupy, lambda: jax.block_until_ready(work()), repeats=2)
        timings.append((elapsed_seconds / count, name, work))

    # Algorithm 2 forms X'X, which only costs time where X is much wider than it is tall.
    for algorithm in (1, 2)[: 1 + (X.shape[1] <= 4 * len(X))]:
        function = partial(job.run_peer, jax, create_fit_function(algorithm, k))
        single, mapped = jax.jit(function), jax.jit(jax.vmap(function, (None, None, 0)))
        measure(
            f"algorithm {algorithm}, loop of {len(loop_draws)}",
            lambda single=single: [single(X, Y, draw) for draw in loop_draws],
            len(loop_draws),
        )
        if len(draws) > 1:
            name = f"algorithm {algorithm}, vmap of {len(vmap_draws)}"
            with report_failure(f"ikpls's {name}"):
                measure(name, partial(mapped, X, Y, vmap_draws), len(vmap_draws))
    totals = (
        f"{name}: {elapsed_seconds * len(draws) * 1e3:.1f} ms"
        for elapsed_seconds, name, _ in timings
    )
    log_message(f"    ikpls, scaled to the whole job: {'; '.join(totals)}")
    elapsed_seconds, name, work = min(timings, key=lambda timing: timing[0])
    return elapsed_seconds, name, np.asarray(work())


def _run_job(jax, job, shape, draws, tiny):
    n, m, l, k = shape
    name = f"{job.name} of {n:,}×{m:,}, l={l}, k={k}"
    with report_failure(name):
        X, Y = create_latent_problem(n, m, l)
        run_on_gpu = partial(job.run, cupy.asarray(X), cupy.asarray(Y), k, device="cuda")
        run_on_cpu = partial(job.run, X, Y, k, draws, device="cpu")
        expect_close(name, run_on_gpu(draws), run_on_cpu())
        gpu_seconds = time_on_gpu(cupy, partial(run_on_gpu, draws), repeats=1 if tiny else 3)
        log_message(
            f"    GPU {gpu_seconds * 1e3:.1f} ms, "
            f"CPU {time_on_gpu(cupy, run_on_cpu, 1) * 1e3:.1f} ms"
        )
        if jax:
            cupy.get_default_memory_pool().free_all_blocks()
            draw_seconds, variant, results = _time_peer(jax, job, X, Y, k, draws)
            report_ratio(f"{name} ({variant})", gpu_seconds, draw_seconds * len(draws), job.target)
            found = run_on_gpu(draws[: len(results)])
            expect_close(f"{name} beside ikpls", found, job.combine(results), 1e-5)


def _draw_permutations(count, n):
    return np.random.default_rng(0).permuted(np.tile(np.arange(n), (count, 1)), axis=1)


def _compute_peer_errors(fit, X, Y, train, test):
    coefficients, x_mean, y_mean = fit(X[train], Y[train])
    return (((X[test] - x_mean) @ coefficients + y_mean - Y[test]) ** 2).sum(axis=0)


def responses(tiny):
    """One fit with many responses. The time includes the coefficients of the first 64."""

    def run(X, Y, k, draws, device):
        model = gpu_ppls.fit(X, Y, k, device=device)
        return model.rotations @ model.y_loadings[:64].T

    def run_peer(jax, fit, X, Y, draw):
        return fit(X, Y)[0][:, :64]

    jax, job = load_jax(tiny), Job("fit", run, run_peer, np.squeeze, _RESPONSES_TARGET)
    shapes = [(1200, 2500, 5000, 10), (50_000, 1024, 1000, 60), (600, 20_000, 168, 25)]
    for shape in [(60, 52, 50, 2)] if tiny else shapes:
        _run_job(jax, job, shape, np.zeros((1, 1)), tiny)


def splits(tiny):
    """Random 90/10 splits. A draw is an order of the rows, whose first 90% are for training."""
    shape, count = ((20, 30, 3, 2), 2) if tiny else ((2560, 30_000, 168, 25), 10)
    train_size = shape[0] * 9 // 10

    def run(X, Y, k, draws, device):
        pairs = [np.split(draw, [train_size]) for draw in draws]
        return gpu_ppls.cross_validate(X, Y, k, folds=pairs, device=device).press[k]

    def run_peer(jax, fit, X, Y, draw):
        return _compute_peer_errors(fit, X, Y, draw[:train_size], draw[train_size:])

    job = Job(f"{count} splits", run, run_peer, partial(np.sum, axis=0), _RESPONSES_TARGET)
    _run_job(load_jax(tiny), job, shape, _draw_permutations(count, shape[0]), tiny)


def _create_permutation_job(count, n, folds):
    tests = np.arange(n).reshape(folds or 1, -1)
    trains = np.array([np.delete(np.arange(n), test) for test in tests]) if folds else tests

    def run(X, Y, k, draws, device):
        options = {"permutations": draws, "folds": folds, "device": device}
        return gpu_ppls.run_permutation_test(X, Y, k, **options).permutation_scores

    def run_peer(jax, fit, X, Y, draw):
        compute_errors = partial(_compute_peer_errors, fit, X, Y[draw])
        errors = jax.lax.map(lambda pair: compute_errors(*pair), (trains, tests))
        return 1 - errors.sum() / (n * Y.var())

    name = f"{count} permutations ({f'Q² in {folds} folds' if folds else 'R²'})"
    return Job(name, run, run_peer, np.asarray, _PERMUTATIONS_TARGET, copies_x=False)


def permutations(tiny):
    """Scored by the training R², which is one fit for each permutation, and by Q²."""
    jax, cases = load_jax(tiny), [(2000, 300, 20_000, 10), (5000, 60, 401, 10)]
    for count, n, m, k in [(4, 12, 30, 2)] if tiny else cases:
        for folds in (None, 2 if tiny else 10):
            job = _create_permutation_job(count, n, folds)
            _run_job(jax, job, (n, m, 1, k), _draw_permutations(count, n), tiny)


def bootstraps(tiny):
    """With the coefficients' standard errors. They have no target."""

    def run(X, Y, k, draws, device):
        return gpu_ppls.run_bootstrap(X, Y, k, resamples=draws, device=device).standard_errors

    def run_peer(jax, fit, X, Y, draw):
        return fit(X[draw], Y[draw])[0]

    jax, cases = load_jax(tiny), [(2000, 300, 20_000, 10), (500, 1000, 1900, 15)]
    for count, n, m, k in [(4, 12, 30, 2)] if tiny else cases:
        job = Job(f"{count} bootstraps", run, run_peer, partial(np.std, axis=0, ddof=1))
        _run_job(jax, job, (n, m, 1, k), np.random.default_rng(0).integers(0, n, (count, n)), tiny)
