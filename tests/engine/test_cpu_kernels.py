"""Each fused CPU loop against the array expression that it speeds up."""

import os
from importlib import import_module

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_allclose

from gpu_ppls.backends.kernels import NumpyKernels
from gpu_ppls.backends.threads import run_in_threads

pytest.importorskip("numba")  # bench/gpu_check.py collects this directory on machines without it

REFERENCE = NumpyKernels()
FUSED = import_module("gpu_ppls.backends.fused").FusedKernels(is_forced=True)

LAYOUTS = {
    "C": lambda X: X,
    "float32": lambda X: X.astype(np.float32),
    "Fortran": np.asfortranarray,
    "some rows, Fortran, float32": lambda X: np.asfortranarray(np.vstack([X, X]), "f")[: len(X)],
    "some columns": lambda X: np.hstack([X, X])[:, 1 : X.shape[1] + 1],
    "windows": lambda X: sliding_window_view(X.ravel(), X.shape[1])[: len(X)],
    "integers": lambda X: (10 * X).astype(int),
}


@pytest.fixture(
    params=[(1, 1), (3, 17), (4, 4), (9, 130), (1030, 600), (22, 5000), (4101, 27)], ids=str
)
def shape(request):
    return request.param


@pytest.fixture(params=LAYOUTS)
def X(request, shape):
    return LAYOUTS[request.param](np.random.default_rng(0).standard_normal(shape))


def assert_kernels_agree(operation):
    for fused, expected in zip(operation(FUSED), operation(REFERENCE), strict=True):
        assert_allclose(fused, expected, rtol=0, atol=1e-12 * np.abs(expected).max())


@pytest.mark.parametrize("use", ["stream", "weighted", "no f", "first deflation", "in place"])
def test_sweep(X, use):
    (n, m), rng = X.shape, np.random.default_rng(1)
    v, r, f, u = (rng.standard_normal(size) for size in (m, m, n, n))

    def sweep(kernels):
        t, out = np.full(n, np.nan), np.array(X, float, order="C")
        options = {
            "stream": {},
            "no f": {},
            "weighted": {"weights": abs(u)},
            "first deflation": {"out": out},
            "in place": {"u": u, "out": out, "weights": abs(u)},
        }[use]
        if use == "no f":
            sums = kernels.sweep(X, v, r, t)
            return t, sums[:m], sums[-1]
        sums = kernels.sweep(out if use == "in place" else X, v, r, t, f, **options)
        return t, sums[:-1], sums[-1], out

    assert_kernels_agree(sweep)


@pytest.mark.parametrize("kernels", [REFERENCE, FUSED], ids=["numpy", "numba"])
@pytest.mark.parametrize("weighted", [False, True])
def test_sweep_near_zero(X, weighted, kernels):
    (n, m), rng = X.shape, np.random.default_rng(5)
    v, r, weights = (
        rng.standard_normal(m),
        rng.standard_normal(m),
        rng.random(n) if weighted else None,
    )
    t = np.empty((2, n))
    sums = np.array(
        [
            kernels.sweep_near_zero(X, v, r, t[0], weights),
            REFERENCE.sweep(X, v, r, t[1], None, weights),
        ]
    )
    for found, expected in (t, sums[:, :m], sums[:, -1]):
        assert_allclose(found, expected, rtol=0, atol=1e-12 * np.abs(expected).max())


@pytest.mark.parametrize("columns", [2, 5, 20])
def test_column_sums(X, columns):
    (n, m), rng = X.shape, np.random.default_rng(2)
    v, U = rng.standard_normal(m), rng.random((n, columns))

    def column_sums(kernels):
        sums = np.ones((columns + 1, m))
        kernels.add_column_sums(X, v, U, sums)
        return sums

    assert_kernels_agree(column_sums)


@pytest.mark.parametrize("columns", [1, 11, 30])
def test_project_and_sweep_batch(X, columns):
    (n, m), rng = X.shape, np.random.default_rng(3)
    v, R, mask = rng.standard_normal(m), rng.standard_normal((columns, m)), rng.random((n, columns))

    def products(kernels):
        T, sums = np.full((n, columns), np.nan), np.ones((columns, m))
        kernels.project(X, v, R, T)
        kernels.sweep_batch(X, v, R, lambda rows, scores: scores * mask[rows], sums)
        return T, sums

    assert_kernels_agree(products)


@pytest.mark.parametrize(("l", "weighted"), [(1, False), (14, True)])
def test_add_gram(X, l, weighted):
    X, rng = X[:, :700], np.random.default_rng(4)
    n, m = X.shape
    Y, shift, weights = rng.standard_normal((n, l)), rng.standard_normal(m + l), rng.random(n)

    def gram(kernels):
        G = np.ones((m + l + 1, m + l + 1))
        kernels.add_gram(G, X, Y, shift, weights if weighted else None)
        kernels.symmetrize(G)
        return [G]

    assert_kernels_agree(gram)


@pytest.mark.parametrize("is_loop_faster", [False, True])
def test_a_loop_runs_only_if_it_wins_its_trial(monkeypatch, is_loop_faster):
    module, calls = import_module("gpu_ppls.backends.fused.kernels"), []

    def time_call(call, number):
        call()
        return 1.0 if isinstance(call.func.__self__, type(FUSED)) == is_loop_faster else 2.0

    monkeypatch.setattr(module.timeit, "timeit", time_call)
    monkeypatch.setattr(module, "_run_trial", module._run_trial.__wrapped__)
    for name in (
        "sweep",
        "sweep_near_zero",
        "add_column_sums",
        "project",
        "sweep_batch",
        "add_gram",
    ):
        assert module._run_trial(name, np.dtype(float), 48, 2, False) == is_loop_faster
    monkeypatch.setattr(module, "_run_trial", lambda *_: is_loop_faster)
    monkeypatch.setattr(module.sweeps, "sweep", lambda *_: calls.append(1))
    X = np.ones((9, 48))
    type(FUSED)(is_forced=False).sweep(X, X[0], X[1], np.zeros(9))
    assert len(calls) == is_loop_faster


def test_nested_threads_do_not_wait_for_the_pool():
    def run_outer(outer, report):
        return run_in_threads(lambda inner, _: (outer, inner), 2, report)

    count = 2 * os.cpu_count() + 2
    expected = [[(outer, 0), (outer, 1)] for outer in range(count)]
    assert run_in_threads(run_outer, count, lambda _: None) == expected
