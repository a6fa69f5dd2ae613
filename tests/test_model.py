"""What a model tells about itself and about new rows."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import gpu_ppls
from gpu_ppls.model.survey import EVEN_ROWS, WORST_ROWS
from tests.reference import Textbook, regression

X, Y = regression(0, n=80, m=9, l=2)


@pytest.fixture(scope="module", params=["none", "x", "xy"])
def model(request):
    return gpu_ppls.fit(X, Y, 5, scale=request.param)


@pytest.mark.parametrize("k", [0, 2, None])
def test_coefficients_and_intercept_give_the_predictions(model, k):
    assert_allclose(X @ model.coefficients(k) + model.intercept(k), model.predict(X, k))
    assert_allclose(model.rmse(k), np.sqrt(((model.predict(X, k) - Y) ** 2).mean(axis=0)))


def test_predictions_have_the_shape_of_y():
    assert gpu_ppls.fit(X, Y[:, 0], 2).predict(X).shape == (80,)
    assert gpu_ppls.fit(X, Y[:, :1], 2).predict(X).shape == (80, 1)
    assert gpu_ppls.fit(X, Y, 2).predict(X[:0]).shape == (0, 2)


def test_explained_variance_of_each_response(model):
    left = [((model.predict(X, k) - Y) ** 2).sum(axis=0) for k in range(6)]
    assert_allclose(model.explained_y_variance, -np.diff(left, axis=0) / left[0])


@pytest.mark.parametrize("k", [1, 3, 5])
def test_vip_follows_its_definition(model, k):
    expected = Textbook(X, Y, k, model.scale)
    T = expected.apply(X, k)[1]
    W, _, Q = (np.array(part, float) for part in zip(*expected.factors, strict=True))
    explained = (T * T).sum(axis=0) * (Q * Q).sum(axis=1)
    assert_allclose(model.vip(k), np.sqrt(9 * explained @ W**2 / explained.sum()))
    assert (model.vip(k) ** 2).sum() == pytest.approx(9)


@pytest.mark.parametrize("k", [1, 4])
def test_t2_and_q_follow_their_definitions(model, k):
    new, expected = regression(1, n=7, m=9)[0], Textbook(X, Y, k, model.scale)
    _, T, E = expected.apply(X, k)
    _, new_T, new_E = expected.apply(new, k)
    found = model.diagnostics(new, k)
    assert_allclose(found.t2, (new_T**2 / T.var(axis=0, ddof=1)).sum(axis=1))
    assert_allclose(found.q, (new_E**2).sum(axis=1))
    factor = k * (80**2 - 1) / (80 * (80 - k))
    assert found.t2_limit_99 == pytest.approx(factor * stats.f.ppf(0.99, k, 80 - k))
    Q = (E**2).sum(axis=1)
    freedom, mean = 2 * Q.mean() ** 2 / Q.var(), Q.mean() * (81 + k) / (79 - k)
    assert found.q_limit_95 == pytest.approx(mean * stats.chi2.ppf(0.95, freedom) / freedom)


@pytest.mark.parametrize("method", ["gram", "stream"])
@pytest.mark.parametrize(("n", "m", "k"), [(2000, 20, 3), (500, 200, 5), (20_000, 300, 10)])
def test_the_limits_flag_their_share_of_new_normal_rows(method, n, m, k):
    rng = np.random.default_rng(n)
    T = rng.standard_normal((n + 10_000, k)) * np.linspace(2, 1, k)
    X = T @ rng.standard_normal((k, m)) + rng.standard_normal((len(T), m))
    model = gpu_ppls.fit(X[:n], T[:n].sum(axis=1) + rng.standard_normal(n), k, method=method)
    new = model.diagnostics(X[n:])
    assert 0.03 < (new.t2 > new.t2_limit_95).mean() < 0.07
    assert 0.03 < (new.q > new.q_limit_95).mean() < 0.07
    assert 0.004 < (new.q > new.q_limit_99).mean() < 0.02


def test_one_wild_row_does_not_collapse_the_limits():
    X, y = regression(3, n=3000, m=40)
    X[9] += 60 * np.cos(np.arange(40))
    found = gpu_ppls.fit(X, y, 3).diagnostics(X)
    assert found.outliers[9]
    assert found.outliers.mean() < 0.03


def test_rounding_noise_is_not_flagged_when_x_is_exhausted():
    found = gpu_ppls.fit(X, Y, 9).diagnostics(X)
    assert np.isnan([found.q_limit_95, found.q_limit_99, *found.q]).all()
    assert (found.outliers == (found.t2 > found.t2_limit_99)).all()
    duplicated = gpu_ppls.cross_validate(np.hstack([X, X]), X.sum(axis=1), 9).model
    assert duplicated.n_components == 9
    assert np.isnan(duplicated.limits()[2:]).all() and np.isfinite(duplicated.limits(3)).all()


@pytest.mark.parametrize("light", [0, 1e-12])
def test_the_limits_are_those_of_the_rows_that_carry_the_weight(light):
    X, y = regression(4, n=20_000, m=400)
    weights, heavy = np.full(20_000, float(light)), np.arange(60) * 331
    weights[heavy] = 1000
    alone = gpu_ppls.fit(X[heavy], y[heavy], 3, sample_weight=weights[heavy])
    model = gpu_ppls.fit(X, y, 3, sample_weight=weights)
    assert_allclose(model.limits(), alone.limits(), rtol=0.03 if light else 1e-9)


@pytest.mark.parametrize(
    ("name", "response", "k"),
    [("nirsoil", "Nt", 12), ("tecator", "fat", 12), ("gasoline", "octane", 5)],
)
def test_a_validated_models_limits_hold_for_new_real_spectra(shared, name, response, k):
    table = pd.read_csv(shared / f"{name}.csv").dropna(subset=response)
    spectra = table.filter(regex=r"\d").to_numpy(float)
    rates = []
    for seed in range(10):
        order = np.random.default_rng(seed).permutation(len(table))
        test, train = np.split(order, [len(table) // 3])
        model = gpu_ppls.cross_validate(spectra[train], table[response].to_numpy()[train], k).model
        found = model.diagnostics(spectra[test])
        rates.append([(found.t2 > found.t2_limit_99).mean(), (found.q > found.q_limit_99).mean()])
    assert np.mean(rates, axis=0).max() <= 0.03


def test_q2_divides_by_the_total_sum_of_squares():
    order = np.argsort(Y[:, 0])
    cv = gpu_ppls.cross_validate(X[order], Y[order], 4, folds=2)
    assert_allclose(cv.q2, 1 - cv.press / (80 * Y.var(axis=0)))
    assert cv.q2[0, 0] < -1


def test_the_survey_is_bounded_and_keeps_the_worst_rows():
    X, y = regression(2, n=30_000, m=12)
    X[12_345, 3] += 40
    y[777] += 100
    model = gpu_ppls.fit(X, y, 3, survey=True)
    survey, everyone = model.survey, model.diagnostics(X)
    rows = np.array([int(label.split()[1]) for label in survey.labels])
    assert len(rows) <= EVEN_ROWS + 3 * WORST_ROWS
    assert {12_345, 777, *everyone.t2.argsort()[-50:], *everyone.q.argsort()[-50:]} <= set(rows)
    assert_allclose(survey.q, everyone.q[rows])
    assert_allclose(survey.fitted[:, 0], model.predict(X[rows]))
    assert gpu_ppls.fit(X, y, 3).survey is None


def test_data_frames_are_matched_by_name():
    frame = pd.DataFrame(X, columns=list("abcdefghi"))
    model = gpu_ppls.fit(frame, pd.Series(Y[:, 0], name="fat"), 3)
    assert (model.x_names, model.y_names) == (list("abcdefghi"), ["fat"])
    shuffled = frame.iloc[:, ::-1].assign(note="text")
    assert_allclose(model.predict(shuffled), model.predict(X))
    with pytest.raises(gpu_ppls.InputError, match="lacks the columns 'c'"):
        model.predict(frame.drop(columns="c"))


@pytest.mark.parametrize("folds", [10, "loo"])
def test_validated_limits_do_not_depend_on_the_units_of_a_scaled_column(folds):
    X, y = regression(5, n=100, m=10)
    X[:, 9] = np.arange(100) == 5  # constant in one fold's training rows
    limits = [
        gpu_ppls.cross_validate(X * unit, y, 3, folds=folds, scale="x").model.limits()
        for unit in (1, 1e6, 1e80)
    ]
    assert_allclose(limits[1:], limits[:1] * 2)


@pytest.mark.parametrize("size", [30, 1e3, 1e6])
def test_a_gross_outlier_does_not_widen_a_validated_models_limits_past_itself(size):
    X, y = regression(6, n=60, m=12)
    X[7] += size * np.cos(np.arange(12))
    model = gpu_ppls.cross_validate(X, y, 6).model
    assert model.diagnostics(X).outliers[7]
    assert model.limits()[1] < 3 * gpu_ppls.fit(X, y, model.n_components or 1).limits()[1]
