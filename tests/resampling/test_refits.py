"""Splits, permutations, the bootstrap, the jackknife and batches equal plain refits."""

import json

import numpy as np
import pytest
from numpy.testing import assert_allclose

import gpu_ppls
from gpu_ppls.model import inference
from gpu_ppls.operators import row_space, workload
from tests.reference import Textbook, regression, relative_error
from tests.resampling import cases


def find_errors(case, **options):
    errors = dict(cases.compare_all(case, **options))
    assert len(errors) > 10
    return {name: error for name, error in errors.items() if not error < 1e-7}


@pytest.mark.parametrize(
    ("case", "device"),
    [*((case, "cpu") for case in cases.ALL), *((case, "cuda") for case in cases.QUICK)],
    ids=str,
)
def test_every_result(case, device):
    assert find_errors(case, device=device) == {}


@pytest.mark.parametrize("case", cases.ALL[:3], ids=str)
def test_rows_that_are_too_many_to_replicate(monkeypatch, case):
    monkeypatch.setattr(workload, "_MAX_REPLICA_ELEMENTS", 0)
    monkeypatch.setenv("GPU_PPLS_KERNELS", "fused")
    assert find_errors(case, device="cpu") == {}


@pytest.mark.parametrize("scale", ["none", "x"])
@pytest.mark.parametrize("method", ["auto", "gram", "stream"])
def test_a_resample_that_lacks_the_only_rows_in_which_a_column_varies(method, scale):
    (X, y), rng = regression(0, n=12, m=4), np.random.default_rng(1)
    X[:, 0], X[3] = np.where(np.arange(12) < 8, 0.1, 0.7), X[3] * [1, 1e3, 1, 1]
    resamples = np.vstack([rng.integers(8, 12, 12), rng.integers(8, size=12), np.arange(12)])
    boot = gpu_ppls.run_bootstrap(X, y, 2, resamples=resamples, scale=scale, method=method)
    for found, rows in zip(boot.coefficients.to_array(), resamples, strict=True):
        assert relative_error(found, Textbook(X[rows], y[rows], 2, scale).coefficients(2)) < 1e-8


def test_ill_conditioned_resamples_fall_back_to_stream():
    x = np.linspace(0, 1, 200)
    X, y = x[:, None] ** np.arange(1, 9), np.sin(9 * x)
    resamples = np.random.default_rng(0).integers(200, size=(4, 200))
    boot = gpu_ppls.run_bootstrap(X, y, 8, resamples=resamples)
    for found, rows in zip(boot.coefficients.to_array(), resamples, strict=True):
        assert relative_error(found, Textbook(X[rows], y[rows], 8).coefficients(8)) < 1e-7
    with pytest.raises(gpu_ppls.AccuracyError):
        gpu_ppls.run_bootstrap(X, y, 8, resamples=resamples, method="gram")


def test_many_wide_resamples_share_one_row_space(monkeypatch):
    calls, compute = [], row_space.compute_row_gram
    monkeypatch.setattr(row_space, "compute_row_gram", lambda *a: calls.append(1) or compute(*a))
    X, Y = regression(0, n=20, m=900, l=2)
    resamples = np.random.default_rng(0).integers(20, size=(60, 20))
    boot = gpu_ppls.run_bootstrap(X, Y, 3, resamples=resamples, keep_factors=True)
    assert len(calls) == 1
    models = [Textbook(X[rows], Y[rows], 3) for rows in resamples]
    B = np.array([cases.compute_coefficients(model) for model in models])
    assert relative_error(boot.standard_errors, B.std(axis=0, ddof=1)) < 1e-8
    assert relative_error(boot.get_confidence_interval()[1], np.quantile(B, 0.975, axis=0)) < 1e-8
    W, P = (np.array([[f[i] for f in model.factors] for model in models], float).mT for i in (0, 1))
    P *= np.sign((W * boot.model.weights).sum(axis=1, keepdims=True))
    assert relative_error(boot.loadings.standard_errors, P.std(axis=0, ddof=1)) < 1e-8


@pytest.mark.parametrize("shape", [(60, 5), (400, 5), (40, 90)])
def test_small_folds_keep_their_predictions_and_coefficients(shape):
    (X, y), n = regression(0, *shape), shape[0]
    models = [Textbook(np.delete(X, i, 0), np.delete(y, i), 3) for i in range(n)]
    cv = gpu_ppls.cross_validate(X, y, 3, folds="loo", keep_predictions=True)
    expected = np.array([model.predict(X[[i]], 2)[0, 0] for i, model in enumerate(models)])
    assert relative_error(cv.get_predictions(2), expected) < 1e-9
    B = np.array([cases.compute_coefficients(model) for model in models])
    errors = gpu_ppls.run_jackknife(X, y, 3, folds="loo").standard_errors
    assert relative_error(errors, B.std(axis=0) * (n - 1) ** 0.5) < 1e-8


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize(("plan", "folds"), [("consecutive10", 10), ("loo", "loo")])
def test_r_gives_the_same_jackknife_and_predictions(shared, plan, folds, device):
    expected = json.loads((shared / "r-more" / "jackknife_gasoline.json").read_text())[plan]
    table = np.loadtxt(shared / "gasoline.csv", delimiter=",", skiprows=1)
    X, y = table[:, :-1], table[:, -1]
    jack = gpu_ppls.run_jackknife(X, y, 7, folds=folds, device=device)
    for found, key in ((jack.standard_errors, "sd"), (jack.t_values, "t"), (jack.p_values, "p")):
        assert_allclose(found[:, 0], expected[key], rtol=1e-7)
    cv = gpu_ppls.cross_validate(X, y, 7, folds=folds, keep_predictions=True, device=device)
    found = np.column_stack([cv.get_predictions(k) for k in range(1, 8)])
    assert_allclose(found, expected["cv_predictions"], rtol=1e-9)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("l", [1, 3, 40])
def test_one_huge_row(l, device):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((40, 20))
    Y = X @ rng.standard_normal((20, l)) + 0.3 * rng.standard_normal((40, l))
    X[7] = 1e9
    resamples = np.vstack([np.arange(40), rng.integers(40, size=(3, 40))])
    boot = gpu_ppls.run_bootstrap(X, Y, 5, resamples=resamples, device=device)
    models = (boot.model.coefficients(), *boot.coefficients.to_array())
    for found, rows in zip(models, (resamples[0], *resamples), strict=True):
        # Centring leaves the other rows 9 fewer digits, by any method.
        assert relative_error(found, Textbook(X[rows], Y[rows], 5).coefficients(5)) < 1e-6


@pytest.mark.parametrize("folds", ["loo", 6])
def test_the_jackknife_ignores_folds_of_removed_rows(folds):
    (X, y), weights = regression(0, n=30), np.repeat([0, 1], [10, 20])
    found = gpu_ppls.run_jackknife(X, y, 3, folds, sample_weight=weights)
    expected = gpu_ppls.run_jackknife(X[10:], y[10:], 3, 4 if folds == 6 else folds)
    assert_allclose(found.p_values, expected.p_values)


@pytest.mark.parametrize("classify", [False, True])
def test_permutations_with_many_small_folds(monkeypatch, classify):
    X, y = regression(0, n=40, m=5)
    options = {"folds": "loo", "classify": classify, "sample_weight": np.resize([1, 2, 0], 40)}
    y = y > 5 if classify else y
    found = gpu_ppls.run_permutation_test(X, y, 3, 6, **options)
    monkeypatch.setattr(inference, "_prefers_validations", lambda *_: False)
    expected = gpu_ppls.run_permutation_test(X, y, 3, 6, **options)
    assert_allclose(found.permutation_scores, expected.permutation_scores)
    assert found.score == pytest.approx(expected.score)
