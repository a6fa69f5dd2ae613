"""Fits against R, least squares and the textbook algorithm in extended precision."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_allclose

import gpu_ppls
from gpu_ppls.operators import GramOperator, StreamingOperator, base
from tests.engine.plans import fit_with_plan
from tests.reference import Textbook, least_squares, r_results, regression, relative_error


@pytest.mark.parametrize("scaling", ["unscaled", "scaled"])
@pytest.mark.parametrize("name", ["gasoline", "oliveoil", "tecator", "yarn"])
@pytest.mark.parametrize("method", ["auto", "stream", "deflate"])
def test_matches_r(shared, device, method, name, scaling):
    X, Y, r = r_results(shared, name, scaling)
    scale = "x" if r["scale"] else "none"
    model = gpu_ppls.fit(X, Y, r["max_ncomp"], scale=scale, method=method, device=device)
    tolerance = 1e-6 if method == "auto" else 1e-7
    for expected in r["models"]:
        k = expected["ncomp"]
        assert relative_error(model.coefficients(k), expected["coef"]) < tolerance
        assert relative_error(model.intercept(k), expected["intercept"]) < tolerance
        assert relative_error(model.predict(X, k), expected["fitted"]) < tolerance
    assert_allclose(100 * model.explained_x_variance, r["explained_x_variance_percent"], rtol=1e-6)


def test_the_papers_run_ends_at_least_squares(shared, device):
    series = np.loadtxt(shared / "santafe_d.txt")[:5340]
    X, y = sliding_window_view(series[:-1], 300), series[300:]
    model = gpu_ppls.fit(X, y, 300, device=device)
    assert relative_error(model.coefficients(), least_squares(X, y)) < 1e-9
    assert round(model.rmse()[0], 6) == 0.035331
    assert 200 < model.n_components < 250


@pytest.mark.parametrize("method", ["auto", "stream", "deflate"])
def test_ill_conditioned_spectra_end_at_least_squares(shared, device, method):
    X, Y, _ = r_results(shared, "tecator", "unscaled")
    model = gpu_ppls.fit(X, Y, 100, method=method, device=device)
    assert relative_error(model.coefficients(), least_squares(X, Y)) < 1e-8


def ill_conditioned(noise):
    rng = np.random.default_rng(0)
    rotation = np.linalg.qr(rng.standard_normal((10, 10)))[0]
    X = rng.standard_normal((400, 10)) * np.logspace(0, -6.5, 10) @ rotation
    return X, X @ rng.standard_normal(10) + noise * rng.standard_normal(400)


@pytest.mark.parametrize("noise", [0, 1e-3])
def test_auto_leaves_gram_when_it_would_be_inexact(device, noise):
    X, y = ill_conditioned(noise)
    assert gpu_ppls.fit(X, y, 3, method="gram", device=device).n_components == 3
    with pytest.raises(gpu_ppls.AccuracyError, match="squares the condition number"):
        gpu_ppls.fit(X, y, 10, method="gram", device=device)
    model = gpu_ppls.fit(X, y, 10, device=device)
    assert model.run.method == "stream"
    assert "stream took over" in model.run.notes[0]
    assert relative_error(model.coefficients(), least_squares(X, y)) < 1e-7


@pytest.mark.parametrize("seed", range(8))
def test_random_problems_match_the_textbook(device, each_method, seed):
    rng = np.random.default_rng(seed)
    n, m, l = rng.integers(12, 90), rng.integers(3, 40), (1, 2, 5, 45)[seed % 4]
    k, scale, dpls = min(m, 5), ("none", "x", "xy")[seed % 3], seed >= 5
    X, Y = regression(seed, n, m, l)
    model = gpu_ppls.fit(X, Y, k, scale=scale, dpls=dpls, method=each_method, device=device)
    expected = Textbook(X, Y, k, scale, dpls)
    W, P, Q = (np.array(part, float).T for part in zip(*expected.factors, strict=True))
    assert model.run.method == each_method
    assert relative_error(model.weights, W) < 1e-9
    assert relative_error(model.loadings, P) < 1e-9
    assert relative_error(model.y_loadings, Q) < 1e-9
    assert relative_error(model.transform(X), expected.apply(X, k)[1]) < 1e-9
    assert relative_error(model.coefficients(), expected.coefficients(k)) < 1e-9


def test_dpls_with_one_response_is_pls(device, each_method):
    X, y = regression(0)
    plain, direct = (
        gpu_ppls.fit(X, y, 4, dpls=dpls, method=each_method, device=device)
        for dpls in (False, True)
    )
    assert_allclose(direct.coefficients(), plain.coefficients(), rtol=1e-12)


@pytest.mark.parametrize("scale", ["none", "xy"])
def test_weights_repeat_and_remove_rows(device, each_method, scale):
    X, Y = regression(3, l=2)
    counts = np.random.default_rng(0).integers(0, 4, len(X))
    X[counts == 0] = 1e9  # a removed row may hold anything
    expected = Textbook(X.repeat(counts, 0), Y.repeat(counts, 0), 4, scale)
    options = {"scale": scale, "method": each_method, "device": device}
    model = gpu_ppls.fit(X, Y, 4, sample_weight=counts, **options)
    assert relative_error(model.coefficients(), expected.coefficients(4)) < 1e-10
    rows = X[counts > 0]
    assert relative_error(model.transform(rows), expected.apply(rows, 4)[1]) < 1e-10
    shares = gpu_ppls.fit(X, Y, 4, sample_weight=counts / counts.sum(), **options)
    assert relative_error(shares.predict(rows), expected.predict(rows, 4)) < 1e-10
    assert_allclose(shares.rmse(), model.rmse())


def test_a_sample_warns_auto_off_gram(device, monkeypatch):
    rng = np.random.default_rng(0)
    rotation = np.linalg.qr(rng.standard_normal((6, 6)))[0]
    X = rng.standard_normal((3000, 6)) * np.logspace(0, -6, 6) @ rotation
    y = X.sum(axis=1) + 1e-3 * rng.standard_normal(3000)
    measured, compute_moments = [], base.compute_moments

    def record_call(shard, batch, with_gram):
        measured.append((shard.shape[0], with_gram))
        return compute_moments(shard, batch, with_gram)

    monkeypatch.setattr(base, "compute_moments", record_call)
    steps = (GramOperator, StreamingOperator)
    model = fit_with_plan(steps, X, y, 6, trial_rows=128, device=device)
    assert relative_error(model.coefficients(), least_squares(X, y)) < 1e-7
    fit_with_plan(steps, X, y, 2, trial_rows=128, device=device)
    assert measured == [(128, True), (3000, False), (128, True), (3000, True)]


def test_hundreds_of_responses(device):
    X, Y = regression(0, n=40, m=140, l=130)
    model = gpu_ppls.fit(X, Y, 3, device=device)
    assert relative_error(model.predict(X), Textbook(X, Y, 3).predict(X, 3)) < 1e-9


def test_late_loadings_beside_a_huge_mean(device):
    rng = np.random.default_rng(0)
    X, y = rng.standard_normal((20, 120)) + 1e8, rng.standard_normal(20)
    model = gpu_ppls.fit(X, y, 12, method="stream", device=device)
    expected = np.array([p for _, p, _ in Textbook(X, y, 12).factors], float).T
    assert relative_error(model.loadings, expected) < 1e-7
