"""PLS2 with many responses stays exact, without Y'Y or a full eigendecomposition per factor."""

import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose

import gpu_ppls
from gpu_ppls.backends.cpu import CpuDevice
from gpu_ppls.operators import GramOperator, RowSpaceOperator, StreamingOperator
from gpu_ppls.pls import lanczos
from tests.engine.plans import fit_with_plan
from tests.reference import (
    Textbook,
    consecutive,
    least_squares,
    refit_press,
    regression,
    relative_error,
)

OPERATORS = pytest.mark.parametrize("operator", [GramOperator, StreamingOperator, RowSpaceOperator])


@OPERATORS
@pytest.mark.parametrize(("n", "m", "l"), [(60, 70, 55), (55, 60, 150), (20, 25, 90)])
def test_coefficients(device, operator, n, m, l):
    (X, Y), weights = regression(0, n, m, l), np.resize([1, 2, 0, 3], n)
    X[9] = X[8]
    X[:, 3], Y[:, 4] = 7, 2
    model = fit_with_plan([operator], X, Y, 6, weights, scale="xy", device=device)
    expected = Textbook(X, Y, 6, "xy", weights=weights).coefficients(6)
    assert relative_error(model.coefficients(), expected) < 1e-9
    assert not model.coefficients()[3].any()


@pytest.mark.parametrize("l", [52, 80])
@pytest.mark.parametrize("kind", ["noise", "exact", "unlike units", "a huge row", "rank 3"])
def test_full_rank_is_least_squares(kind, l):
    X, Y = regression(1, n=90, m=60, l=l, noise=0 if kind == "exact" else 0.5)
    if kind == "a huge row":
        X[7], Y[7] = X[7] * 1e6, Y[7] * 1e6
    if kind == "rank 3":
        X = X[:, :3] @ X[:3]
    units = np.geomspace(1e-5, 1e5, 60) if kind == "unlike units" else np.ones(60)
    coefficients = gpu_ppls.fit(X * units, Y, 60).coefficients() * units[:, None]
    assert relative_error(coefficients, least_squares(X, Y)) < 1e-7


@pytest.mark.parametrize("scale", ["none", "xy"])
@pytest.mark.parametrize(("n", "m", "count"), [(30, 400, 3), (40, 8, 40), (90, 55, 3)])
def test_press(n, m, count, scale):
    X, Y = regression(2, n, m, 70)
    cv = gpu_ppls.cross_validate(X, Y, 4, folds=count, scale=scale)
    assert_allclose(cv.press, refit_press(X, Y, 4, consecutive(n, count), scale=scale), rtol=1e-8)


@pytest.mark.parametrize("max_steps", [300, 5])
@pytest.mark.parametrize(
    "values",
    [
        np.linspace(1, 0, 90),
        np.ones(90),
        np.eye(90)[0],
        np.zeros(90),
        np.r_[1, 1 - 1e-9, np.linspace(0.9, 0, 88)],
    ],
)
def test_lanczos_finds_the_largest_eigenvalue(monkeypatch, values, max_steps):
    monkeypatch.setattr(lanczos, "_MAX_STEPS", max_steps)
    rng = np.random.default_rng(0)
    V = np.linalg.qr(rng.standard_normal((90, 90)))[0]
    C = np.array([V * values @ V.T, np.diag(values), np.full((90, 90), np.nan)])
    with np.errstate(invalid="ignore"):
        start, is_active = rng.standard_normal((3, 1, 90)), np.array([True, True, False])
        v = lanczos.find_leading_eigenvectors(C, start, is_active, 8, CpuDevice(1)).vectors[:2]
    assert_allclose(v @ C[:2], values[0] * v, atol=1e-12)
    assert not values[0] or np.allclose(np.linalg.norm(v, axis=2), 1)


@pytest.mark.parametrize("method", ["auto", "gram"])
def test_memory_grows_with_l_and_not_its_square(method):
    X, Y = regression(3, n=60, m=20, l=4000)
    tracemalloc.start()
    gpu_ppls.cross_validate(X, Y, 5, folds="loo", method=method)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * 4000**2 / 2
