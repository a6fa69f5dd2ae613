"""The compiled blocks of factors equal the loop's array expressions."""

from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from gpu_ppls.backends import cpu, device
from gpu_ppls.backends.fused import factors, kernels, parallel_sweep
from gpu_ppls.operators import (
    DowndatedOperator,
    EigenbasisOperator,
    GramOperator,
    SmallStreamingOperator,
    StreamingOperator,
)
from gpu_ppls.resampling.folds import FoldSpec
from tests.engine.plans import LEAVE_ONE_OUT, fit_with_plan
from tests.reference import Textbook, regression, relative_error


@pytest.mark.parametrize(
    ("m", "k", "l"), [(9, 9, 1), (10, 4, 1), (71, 40, 1), (9, 9, 16), (71, 30, 3)]
)
@pytest.mark.parametrize(
    ("operator", "folds", "scale"),
    [
        (SmallStreamingOperator, None, "x"),
        (StreamingOperator, None, "none"),
        (StreamingOperator, FoldSpec(3), "x"),
        (DowndatedOperator, LEAVE_ONE_OUT, "x"),
        (GramOperator, None, "none"),
        (GramOperator, FoldSpec(3), "x"),
        (EigenbasisOperator, LEAVE_ONE_OUT, "none"),
    ],
)
def test_blocks(monkeypatch, operator, folds, scale, m, k, l):
    calls = []
    monkeypatch.setattr(device, "_MIN_RANGE_ELEMENTS", 100)
    for name in ("make_factors_from_gram", "make_factors_from_rows", "finish_factors"):
        kernel = getattr(factors, name)
        monkeypatch.setattr(factors, name, lambda *a, f=kernel: calls.append(a[-1]) or f(*a))
    (X, y), weights = regression(0, n=150, m=m, l=l), np.resize([1, 2, 0, 3, 1], 150)
    X = np.asfortranarray(X * np.geomspace(1, 0.05, m), np.float32)
    models = []
    for mode in ("arrays", "fused"):
        monkeypatch.setenv("GPU_PPLS_KERNELS", mode)
        models.append(fit_with_plan([operator], X, y, k, weights, folds=folds, scale=scale))
        assert bool(calls) == (mode == "fused")
    arrays, fused = models
    assert relative_error(fused.coefficients(), arrays.coefficients()) < 1e-10
    assert relative_error(fused.loadings[:, :4], arrays.loadings[:, :4]) < 1e-10
    expected = Textbook(X, y, k, scale, weights=weights).coefficients(fused.n_components)
    assert relative_error(fused.coefficients(), expected) < 1e-9
    if folds:
        assert_allclose(fused.validation.press, arrays.validation.press, rtol=1e-10)


@pytest.mark.parametrize("second_value", [0, 0.5, 1 - 1e-6, 1])
def test_leading_eigenvector(second_value):
    rng = np.random.default_rng(0)
    U, V = (np.linalg.qr(rng.standard_normal((size, 5)))[0] for size in (5, 40))
    S = U * (np.array([1, second_value, 0.3, 0.01, 0]) * 1e-60) @ V.T
    v = factors._find_leading_eigenvector(S)
    C, v = S @ S.T * 1e120, v / np.linalg.norm(v)
    assert_allclose(C @ v, v, atol=1e-14)


@pytest.fixture
def fit_on_three_threads(monkeypatch):
    monkeypatch.setenv("GPU_PPLS_KERNELS", "fused")
    monkeypatch.setattr(cpu, "get_thread_limit", lambda _: 3)
    monkeypatch.setattr(kernels, "_MIN_SPINNING_ELEMENTS", 100)
    (X, y), weights = regression(1, n=200, m=300), np.resize([1, 2, 0], 200)

    def fit(_=None):
        return fit_with_plan([SmallStreamingOperator], X, y, 30, weights).coefficients()

    assert relative_error(fit(), Textbook(X, y, 30, weights=weights).coefficients(30)) < 1e-10
    return fit


def test_a_parallel_sweep_does_not_depend_on_its_workers(fit_on_three_threads, monkeypatch):
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(fit_on_three_threads, range(40)))
    monkeypatch.setattr(parallel_sweep, "submit_task", submit_task := mock.Mock())
    expected = fit_on_three_threads()
    assert submit_task.called
    for result in results:
        assert_array_equal(result, expected)


def test_workers_end_without_a_sweep(fit_on_three_threads, monkeypatch):
    with ThreadPoolExecutor(2) as pool:
        monkeypatch.setattr(parallel_sweep, "submit_task", pool.submit)
        monkeypatch.setattr(factors, "make_factors_from_rows", mock.Mock(side_effect=MemoryError))
        with pytest.raises(MemoryError):
            fit_on_three_threads()
        assert pool.submit(int, 7).result(timeout=30) == 7
