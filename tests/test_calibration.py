"""Metrics, intervals, OPLS and the selectivity ratio, against R and their definitions."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_equal
from scipy import stats

from gpu_ppls import InputError, cross_validate, fit, load
from gpu_ppls.model.intervals import QUANTILE_LEVELS, compute_residual_quantiles
from tests.launching import python
from tests.reference import regression, relative_error


def read_gasoline(shared, name):
    table = np.loadtxt(shared / "gasoline.csv", delimiter=",", skiprows=1)
    results = json.loads((shared / "r-more" / f"{name}_gasoline.json").read_text())
    return table[:, :-1], table[:, -1], results


def replace_quantiles(model, quantiles):
    return replace(model, validation=replace(model.validation, residual_quantiles=quantiles))


def test_metrics_and_selectivity_ratio_match_mdatools(shared):
    X, y, results = read_gasoline(shared, "selectivity")
    for name, rows in (("all_rows", slice(60)), ("first50", slice(50))):
        model = fit(X[rows], y[rows], 5)
        ratio = model.compute_selectivity_ratio()
        assert_allclose(ratio[:, 0], results[name]["selectivity_ratio"], rtol=1e-7)
    for name, rows in (("calibration", slice(50)), ("test", slice(50, 60))):
        for k in range(1, 6):
            for key, value in vars(model.compute_metrics(X[rows], y[rows], k)).items():
                assert_allclose(value, [results["first50"][name][key][k - 1]], 1e-7, 1e-10)


def test_selectivity_ratio_is_a_target_projection_for_each_response():
    X, Y = regression(0, l=3)
    X[:, 2], Y[:, 1] = 5, 7
    model = fit(X, Y, 4, scale="xy")
    ratio, Z = model.compute_selectivity_ratio(2), np.delete(X - X.mean(axis=0), 2, axis=1)
    assert not ratio[2].any() and not ratio[:, 1].any()
    for response in (0, 2):
        t = model.predict(X, 2)[:, response] - Y[:, response].mean()
        explained = np.outer(t, t @ Z / (t @ t))
        expected = (explained**2).sum(axis=0) / ((Z - explained) ** 2).sum(axis=0)
        assert_allclose(np.delete(ratio[:, response], 2), expected)
    format1 = replace(model, solution=replace(model.solution, column_squares=None))
    assert_allclose(format1.compute_selectivity_ratio(2), ratio)
    with pytest.raises(InputError, match=r"format 1.*fit the model again"):
        replace(format1, scale="none").compute_selectivity_ratio()


def test_metrics_match_columns_by_name_and_name_bad_input():
    X, Y = regression(1, l=2)
    table = pd.DataFrame(Y, columns=["u", "v"])
    model = fit(X, table, 3)
    metrics = model.compute_metrics(X, table[["v", "u"]].assign(note="text"))
    assert_allclose(metrics.rmse, model.rmse())
    constant = model.compute_metrics(X, np.full(Y.shape, 0.1))
    assert np.isnan([constant.r2, constant.slope, constant.rpd]).all()
    for X_new, y, message in [
        (X, Y[:, 0], r"y must have the shape \(60, 2\)"),
        (X, table[["u"]], "y lacks the columns 'v'"),
        (X, table.mask(table == Y[7, 1]), "y at row 7, column 'v' is NaN"),
        (pd.DataFrame(X)[::-1], table, "the indexes of X and y differ"),
        (X[:0], Y[:0], "at least one row"),
    ]:
        with pytest.raises(InputError, match=message):
            model.compute_metrics(X_new, y)


def test_metrics_over_ranks_are_those_of_all_rows():
    program = """
from mpi4py import MPI
from numpy.testing import assert_allclose
import gpu_ppls
from tests.reference import regression
X, Y = regression(0, l=2)
model, comm = gpu_ppls.fit(X, Y, 2), MPI.COMM_WORLD
rows = [slice(17), slice(0), slice(17, 60)][comm.rank]
for key, value in vars(model.compute_metrics(X[rows], Y[rows] + 1, comm=comm)).items():
    assert_allclose(value, getattr(model.compute_metrics(X, Y + 1), key))
"""
    done = python("-c", program, ranks=3)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    ("name", "scale"), [("center", "none"), ("pareto", "pareto"), ("standard", "xy")]
)
def test_opls_matches_ropls(shared, name, scale):
    X, y, results = read_gasoline(shared, "opls")
    expected, opls = results[name], fit(X, y, 5, scale=scale).compute_opls(3)
    T = opls.transform(X)
    actual = {
        "weights": opls.weights,
        "loadings": opls.loadings,
        "scores": T[:, 0],
        "ortho_weights": opls.orthogonal_weights,
        "ortho_loadings": opls.orthogonal_loadings,
        "ortho_scores": T[:, 1:],
        "fitted": T[:, 0] * opls.y_loading + y.mean(),
        "r2x": opls.explained_x_variance,
    }
    for key, value in actual.items():
        assert relative_error(value, np.array(expected[key])) < 1e-8, key


@pytest.mark.parametrize("k", [1, 2, 6])
def test_opls_keeps_the_predictions_and_separates_y(cupy, k):
    X, y = regression(k)
    y = y.ravel()
    model = fit(X, y, k, scale="x")
    opls = model.compute_opls()
    T = opls.transform(cupy.asarray(X)).get()
    assert opls.y_loading > 0 and opls.orthogonal_weights.shape == (8, k - 1)
    assert_allclose(T[:, 0] * opls.y_loading + y.mean(), model.predict(X).ravel())
    assert_allclose(y @ T[:, 1:], 0, atol=1e-8)


def test_opls_needs_one_response_and_a_factor():
    with pytest.raises(InputError, match="has 2 responses"):
        fit(*regression(0, l=2), 2).compute_opls()
    with pytest.raises(InputError, match="at least one factor"):
        fit(*regression(0), 2).compute_opls(0)


def test_residual_quantiles_are_conformal_order_statistics():
    residuals = np.random.default_rng(0).permutation(np.arange(1.0, 100))[:, None, None]
    residuals[::2] *= -1
    quantiles = compute_residual_quantiles(residuals, np.full(99, 0.3))
    assert_allclose(quantiles[:, 0, 0], 100 * QUANTILE_LEVELS[QUANTILE_LEVELS <= 0.99])
    padded = np.concatenate([residuals, [[[1e300]]]])
    assert_equal(compute_residual_quantiles(padded, np.append(np.ones(99), 0)), quantiles)
    weights = np.where(abs(residuals[:, 0, 0]) > 50, 1, 1e-9)
    assert compute_residual_quantiles(residuals, weights)[9, 0, 0] == 75  # the median of 51 to 99


def test_intervals_use_the_quantiles_or_else_students_t(cupy):
    X, Y = regression(2, l=2)
    model = cross_validate(X, Y, 4).model
    residuals = np.broadcast_to(np.arange(1.0, 20)[:, None, None], (19, 5, 1))
    model = replace_quantiles(model, compute_residual_quantiles(residuals, np.ones(19)))
    low, high = (bound.get() for bound in model.predict_interval(cupy.asarray(X), 0.9, k=1))
    assert_allclose((low + high) / 2, model.predict(X, 1))
    half_width = stats.t.ppf(0.95, 59) * model.validation.rmsecv[1, 1]
    assert_allclose((high - low) / 2, np.tile([18, half_width], (60, 1)))
    levels = [0.01, 0.5, 0.93, 0.95, 0.99, 0.9999]
    assert (np.diff([model.predict_interval(X, level)[1][0] for level in levels], axis=0) > 0).all()
    for level in (95, 0, np.nan, "0.9"):
        with pytest.raises(InputError, match="level must be between 0 and 1"):
            model.predict_interval(X, level)
    with pytest.raises(InputError, match="not validated"):
        fit(X, Y, 2).predict_interval(X)


@pytest.mark.parametrize("response", ["Nt", "Ciso", "CEC"])
def test_intervals_cover_held_out_soil_samples(shared, response):
    table = pd.read_csv(shared / "nirsoil.csv").dropna(subset=response)
    X, y = table.iloc[:, :-3].to_numpy(), table[response].to_numpy()
    rng, coverages = np.random.default_rng(0), []
    for _ in range(4):
        test, train = np.split(rng.permutation(len(y)), [len(y) // 3])
        model = cross_validate(X[train], y[train], 15, folds=5).model
        assert model.validation.residual_quantiles is not None
        low, high = model.predict_interval(X[test], 0.9)
        coverages.append(np.mean((low <= y[test]) & (y[test] <= high)))
    assert 0.85 < np.mean(coverages) < 0.95


@pytest.mark.parametrize("missing", ["error", "nipals"])
@pytest.mark.parametrize("k", [0, 2])
def test_a_truncated_model_is_saved_with_its_intervals_and_limits(tmp_path, missing, k):
    X, y = regression(0)
    X[3, 2] = np.nan if missing == "nipals" else 0
    model = cross_validate(X, y, 5, missing=missing, survey=True).model
    assert model.n_components > 2 and model.truncate(None) is model
    model.truncate(k).save(tmp_path / "model.npz")
    smaller = load(tmp_path / "model.npz")
    assert (smaller.n_components, smaller.survey) == (k, None)
    assert_allclose(smaller.predict_interval(X), model.predict_interval(X, k=k))
    assert_allclose(smaller.limits(), model.limits(k))
    if k:
        opls = smaller.compute_opls()
        assert_allclose(model.transform(X, k) @ opls.rotation, opls.transform(X))
