"""New rows of any shape, with preprocessing, missing cells and many responses."""

import json
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import signal, stats

from gpu_ppls import InputError, cross_validate, fit
from gpu_ppls.matrix.preprocessing import Preprocessing
from gpu_ppls.model import application
from gpu_ppls.sklearn import PLSRegression
from tests.reference import regression, relative_error

# The order of the axes (line, sample, band) in memory.
INTERLEAVES = {"bip": (0, 1, 2), "bil": (0, 2, 1), "bsq": (2, 0, 1), "fortran": (2, 1, 0)}


def interleave_cube(cube, name):
    order = INTERLEAVES[name]
    return cube.transpose(order).copy().transpose(np.argsort(order).tolist())


def apply_methods(model, X, k=None):
    distances, contributions = model.diagnostics(X, k), model.compute_contributions(X, k)
    results = [model.predict(X, k), model.transform(X, k), model.preprocess(X)]
    return [*results, distances.t2, distances.q, contributions.t2, contributions.q]


@pytest.fixture
def array_kernels(monkeypatch):
    """Otherwise Numba may be imported, after enough work, while memory is being measured."""
    monkeypatch.setenv("GPU_PPLS_KERNELS", "arrays")


def measure_peak_bytes(function):
    function()
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("max_elements", [20, 200, 10**6])
@pytest.mark.parametrize("name", INTERLEAVES)
def test_leading_axes_are_kept(cupy, monkeypatch, name, max_elements):
    monkeypatch.setattr(application, "MAX_COPY_ELEMENTS", max_elements)
    X, y = regression(0)
    model, cube = fit(X, y.ravel(), 3), X.reshape(5, 12, 8)
    on_host = apply_methods(model, interleave_cube(cube, name))
    on_gpu = apply_methods(model, gpu_cube := interleave_cube(cupy.asarray(cube), name))
    for expected, host, gpu in zip(apply_methods(model, X), on_host, on_gpu, strict=True):
        assert host.shape == gpu.shape == (5, 12, *expected.shape[1:])
        assert_allclose([host, gpu.get()], [expected.reshape(host.shape)] * 2)
    assert_allclose(model.predict(gpu_cube, device="cpu").get(), on_host[0])
    assert_allclose(model.predict(interleave_cube(cube, name), device="cuda"), on_host[0])
    cube[3, 7, 2] = np.nan
    with pytest.raises(InputError, match=r"X at row \(3, 7\), column 2 is NaN"):
        model.predict(interleave_cube(cube, name))
    with pytest.raises(InputError, match="12 columns on its last axis"):
        model.predict(cube.transpose(0, 2, 1))


@pytest.mark.parametrize("name", ["bip", "bil", "bsq"])
def test_a_cube_is_not_copied(array_kernels, name):
    model = fit(*regression(0, m=200), 2)
    cube = interleave_cube(np.ones((300, 300, 200), np.float32), name)
    assert measure_peak_bytes(lambda: model.predict(cube)) < cube.nbytes / 3


def test_many_responses_need_no_coefficients(array_kernels, cupy):
    X, Y = regression(0, n=20, m=1500, l=1500)
    model, coefficient_bytes = fit(X, Y, 3, scale="xy"), 8 * 1500**2
    for call in (lambda: replace(model).predict(X), model.intercept):
        assert measure_peak_bytes(call) < coefficient_bytes / 10
    for k in (0, 2, None):
        expected = X @ model.coefficients(k) + model.intercept(k)
        assert relative_error(model.predict(X, k), expected) < 1e-12
        assert relative_error(model.predict(cupy.asarray(X), k).get(), expected) < 1e-12
    estimator = PLSRegression(3).fit(X[:, :30], Y[:, :30])
    assert "coef_" not in vars(estimator)
    assert_allclose(estimator.coef_, estimator.model_.coefficients().T)
    assert estimator.fit(X[:, :9], Y[:, :4]).coef_.shape == (4, 9)


@pytest.mark.parametrize("l", [1, 30])
def test_every_method_applies_the_stored_steps(cupy, l):
    X, Y = regression(1, m=24, l=l)
    Z = stats.zscore(X, axis=1, ddof=1)
    Z = np.hstack([signal.savgol_filter(part, 5, 2, 1) for part in np.hsplit(Z, [10])])
    plain = cross_validate(Z, Y, 3, scale="x").model
    model = replace(plain, preprocessing=Preprocessing(("snv", "savgol:5:2:1"), (10,)))
    results = zip(apply_methods(model, X), apply_methods(model, cupy.asarray(X)), strict=True)
    for (host, gpu), expected in zip(results, apply_methods(plain, Z), strict=True):
        assert_allclose([host, gpu.get()], [expected] * 2, atol=1e-9)
    assert_allclose(model.predict_interval(X), plain.predict_interval(Z))
    assert_allclose(model.compute_metrics(X, Y).rmse, plain.rmse())
    X[4] = 2
    for method in (model.predict, model.preprocess, model.diagnostics, model.compute_contributions):
        with pytest.raises(InputError, match=r"'snv'.*row 4.*flat"):
            method(X)


def test_rows_with_missing_cells_match_ropls(shared, cupy):
    results = json.loads((shared / "r-more" / "missing_gasoline.json").read_text())
    table = np.loadtxt(shared / "gasoline.csv", delimiter=",", skiprows=1)
    complete, y = table[:, :-1], table[:, -1]
    X = complete.copy()
    X[*np.transpose(results["missing_cells"])] = np.nan

    model, M = fit(X, y, 5, missing="nipals"), ~np.isnan(X)
    T = np.array(results["holed"]["scores"]) * np.sign(model.y_loadings[0])
    E = np.nan_to_num(X - results["holed"]["x_mean"] - T @ model.loadings.T)

    assert_allclose(model.predict(X), results["holed"]["fitted"], rtol=1e-9)
    assert relative_error(model.coefficients()[:, 0], np.array(results["holed"]["coef"])) < 1e-8
    assert_allclose(model.transform(cupy.asarray(X), 3).get(), T[:, :3], atol=1e-10)
    assert_allclose(model.diagnostics(X).q, (E**2).sum(axis=1))
    opls = model.compute_opls()
    assert_allclose(opls.transform(X)[:, 0] * opls.y_loading + y.mean(), model.predict(X))
    mixed = np.vstack([X, complete])
    for k in (0, 3, None):
        predicted, _, copy, t2, q, t2_terms, q_terms = apply_methods(model, mixed, k)
        expected = complete @ model.coefficients(k)[:, 0] + model.intercept(k)
        assert_allclose([predicted[60:], model.predict(complete, k)], [expected] * 2)
        assert_allclose([t2_terms.sum(axis=1), q_terms.sum(axis=1)], [t2, q])
        assert not t2_terms[:60][~M].any() and not q_terms[:60][~M].any()
        assert_allclose(copy, mixed)
    assert_allclose(model.compute_contributions(cupy.asarray(mixed)).t2.get(), t2_terms)
