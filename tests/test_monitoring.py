"""Forecasts, and the contributions of predictors to T² and Q."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_allclose

from gpu_ppls import InputError, fit
from tests.reference import regression

TIMES = np.arange(420)
SERIES = 3 + np.sin(0.3 * TIMES) + 0.5 * np.cos(0.071 * TIMES + 1)


def fit_windows(series, window, k, **options):
    return fit(sliding_window_view(series, window)[:-1], series[window:], k, **options)


@pytest.mark.parametrize("scale", ["none", "xy"])
def test_two_sinusoids_are_continued(cupy, scale):
    past = SERIES[:400]
    model = fit_windows(past, 24, 6, scale=scale)
    for series in (past, past[-24:].tolist(), pd.Series(past), pd.DataFrame({"level": past})):
        assert_allclose(model.forecast(series, 20), SERIES[400:], rtol=0, atol=1e-8)
    assert_allclose(model.forecast(cupy.asarray(past), 20).get(), SERIES[400:], rtol=0, atol=1e-8)
    assert_allclose(model.forecast(past, 1, k=2), model.predict(past[None, -24:], 2))


def test_a_bad_forecast_request_is_named():
    model, growth = fit_windows(SERIES, 8, 4), 1.5 ** np.arange(30)
    for message, call in {
        "horizon must be an integer from 1": lambda: model.forecast(SERIES, 0),
        "got 2.5": lambda: model.forecast(SERIES, 2.5),
        "got 1000000000000": lambda: model.forecast(SERIES, 10**12),
        "has 7 values, but the model's window is 8": lambda: model.forecast(SERIES[:7], 1),
        "series must be a vector": lambda: model.forecast(SERIES.reshape(-1, 2), 1),
        "series at row 420 is NaN": lambda: model.forecast([*SERIES, np.nan, 1], 1),
        "lagged predictors": lambda: replace(model, lags=3).forecast(SERIES, 1),
        "named columns": lambda: replace(model, x_names=list("abcdefgh")).forecast(SERIES, 1),
        "has 2 responses": lambda: fit(*regression(0, l=2), 2).forecast(SERIES, 1),
        "overflows at step 1,7": lambda: fit_windows(growth, 2, 1).forecast(growth, 5000),
    }.items():
        with pytest.raises(InputError, match=message):
            call()
    assert np.isfinite(model.forecast([np.nan, *SERIES], 2)).all()


@pytest.mark.parametrize("k", [0, 3, 8])
def test_contributions_sum_to_the_distances(cupy, k):
    X, Y = regression(0, l=2)
    model = fit(X[:40], Y[:40], 8, scale="x")
    distances, contributions = model.diagnostics(X, k), model.compute_contributions(X, k)
    assert_allclose(contributions.t2.sum(axis=1), distances.t2)
    assert_allclose(contributions.q.sum(axis=1), distances.q)
    assert not (contributions.q < 0).any()
    on_gpu = model.compute_contributions(cupy.asarray(X), k)
    assert_allclose(on_gpu.t2.get(), contributions.t2)
    assert_allclose(on_gpu.q.get(), contributions.q)
    X[5, 6] = np.inf
    with pytest.raises(InputError, match="X at row 5, column 6 is infinite"):
        model.compute_contributions(X, k)


@pytest.mark.parametrize("k", [2, 3, 4])
def test_a_faulty_sensor_has_the_largest_contribution(shared, k):
    table = pd.read_csv(shared / "gas_turbine.csv", nrows=7000).to_numpy()
    X = table[:, :9]
    model = fit(X, table[:, 9:], k, scale="xy")
    faulty = X[:6993:7].reshape(-1, 9, 9) + np.diag(10 * X.std(axis=0))
    contributions = model.compute_contributions(faulty)
    for terms, min_rate in ((contributions.t2, 0.8), (contributions.q, 0.95)):
        assert (terms.argmax(axis=2) == np.arange(9)).mean(axis=0).min() > min_rate
