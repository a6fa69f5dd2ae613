"""Data on which other PLS tools have gone wrong."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gpu_ppls
from gpu_ppls.distributed import Communicator
from gpu_ppls.matrix.inputs import create_samples
from gpu_ppls.model.fitting import fit_model
from gpu_ppls.progress import Monitor
from gpu_ppls.resampling.folds import FoldSpec
from gpu_ppls.training.options import FitOptions
from tests.reference import Textbook, least_squares, refit_press, regression, relative_error


@pytest.fixture
def fit(device, each_method):
    return lambda *given, **options: gpu_ppls.fit(
        *given, method=each_method, device=device, **options
    )


@pytest.mark.parametrize("scale", ["none", "xy"])
def test_constant_columns_and_responses(fit, scale):
    X, Y = regression(0, l=3)
    X[:, 1], X[:, 4], Y[:, 2] = 0.1, 0, 1 / 3
    model = fit(X, Y, 8, scale=scale)
    assert model.n_components == 6
    assert not model.coefficients()[[1, 4]].any()
    assert not model.coefficients()[:, 2].any()
    assert_array_equal(model.predict(X)[:, 2], Y[:, 2])
    assert relative_error(model.coefficients(), least_squares(X, Y)) < 1e-10


def test_nothing_to_fit_predicts_the_mean(fit):
    X, y = regression(0)
    for predictors, response in ((X, np.full(60, 0.7)), (np.full_like(X, 0.1), y)):
        model = fit(predictors, response, 3, scale="xy")
        assert model.n_components == 0
        assert_allclose(model.predict(predictors), response.mean())
        assert model.transform(predictors).shape == (60, 0)
        assert not model.vip().any()
        assert not model.diagnostics(predictors).t2.any()


def test_duplicated_columns_share_their_coefficient(fit):
    X, y = regression(1)
    X = np.hstack([X, X[:, :3]])
    model = fit(X, y, 11)
    assert model.n_components == 8
    assert relative_error(model.coefficients(), least_squares(X, y)) < 1e-10


@pytest.mark.parametrize(("n", "m", "rank"), [(80, 12, 3), (7, 30, 6), (2, 5, 1), (9, 1, 1)])
def test_k_above_the_rank(fit, n, m, rank):
    rng = np.random.default_rng(n)
    X = rng.standard_normal((n, rank)) @ rng.standard_normal((rank, m)) + 10
    Y = rng.standard_normal((n, 2))
    model = fit(X, Y, 50)
    assert model.n_components == rank
    assert relative_error(model.coefficients(50), least_squares(X, Y)) < 1e-9


def test_a_response_that_one_factor_explains(fit):
    rng = np.random.default_rng(0)
    X = np.linalg.qr(np.column_stack([np.ones(40), rng.standard_normal((40, 6))]))[0][:, 1:]
    model = fit(X, X @ np.arange(6.0), 6)
    assert model.n_components == 1
    assert_allclose(model.coefficients()[:, 0], np.arange(6), atol=1e-13)


@pytest.mark.parametrize(
    ("x_unit", "y_unit"), [(1e-9, 1e-9), (1e9, 1e-9), (1e-100, 1e-100), (1e100, 1e100)]
)
def test_units_change_nothing(fit, x_unit, y_unit):
    X, Y = regression(2, l=2)
    model = fit(X * x_unit, Y * y_unit, 5)
    expected = Textbook(X, Y, 5).coefficients(5)
    assert relative_error(model.coefficients() * x_unit / y_unit, expected) < 1e-10


@pytest.mark.parametrize("units", [np.logspace(-9, 9, 12), np.repeat([1e-9, 1e9], 6)])
def test_columns_of_very_different_units(fit, units):
    X, y = regression(3, n=100, m=12)
    model = fit(X * units, y, 12)
    assert relative_error(model.coefficients() * units[:, None], least_squares(X, y)) < 1e-8


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_a_mean_a_million_times_the_spread(fit, dtype):
    X, y = regression(4, n=300)
    X, y = (X + 1e6).astype(dtype), (y + 1e6).astype(dtype)
    model = fit(X, y, 5, scale="x")
    expected = Textbook(X, y, 5, "x")
    assert relative_error(model.coefficients(), expected.coefficients(5)) < 1e-9
    assert_allclose(model.predict(X), expected.predict(X, 5)[:, 0], rtol=0, atol=1e-8)


def test_one_row_a_million_times_the_rest(device):
    X, Y = regression(5, l=6)
    X[7] *= 1e6
    Y[7] *= 1e6
    model = gpu_ppls.fit(X, Y, 5, device=device)
    assert relative_error(model.coefficients(), Textbook(X, Y, 5).coefficients(5)) < 1e-8


LAYOUTS = {
    "int8": lambda X: X.astype(np.int8),
    "uint16": lambda X: (X + 100).astype(np.uint16),
    "int64": lambda X: X.astype(np.int64),
    "bool": lambda X: X > 0,
    "float16": lambda X: X.astype(np.float16),
    "long double": lambda X: X.astype(np.longdouble),
    "big-endian": lambda X: X.astype(">f8"),
    "Fortran": np.asfortranarray,
    "Fortran float32": lambda X: np.asfortranarray(X, np.float32),
    "every other row": lambda X: X.repeat(2, 0)[::2],
    "every other column": lambda X: X.repeat(2, 1)[:, ::2],
    "reversed": lambda X: X[::-1, ::-1],
    "lists": lambda X: X.tolist(),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_type_and_layout(fit, layout):
    X, y = regression(6, n=51, m=7)
    X = LAYOUTS[layout](X * 5)
    before, y_before = np.array(X), y.copy()
    model = fit(X, y, 4)
    expected = Textbook(before, y, 4)
    assert relative_error(model.coefficients(), expected.coefficients(4)) < 1e-10
    assert relative_error(model.predict(X), expected.predict(before, 4)[:, 0]) < 1e-10
    assert_array_equal(X, before)
    assert_array_equal(y, y_before)


def test_a_read_only_memory_map(fit, tmp_path):
    X, y = regression(7)
    np.save(tmp_path / "x.npy", X)
    model = fit(np.load(tmp_path / "x.npy", mmap_mode="r"), y, 8)
    assert relative_error(model.coefficients(), least_squares(X, y)) < 1e-10


@pytest.mark.parametrize(("value", "word"), [(np.nan, "NaN"), (-np.inf, "infinite")])
@pytest.mark.parametrize("row", [0, 30, 41, 59])
def test_a_bad_value_is_named(fit, value, word, row):
    X, y = regression(8)
    X[row, 5] = value
    with pytest.raises(gpu_ppls.InputError) as caught:
        fit(X, y, 2)
    assert str(caught.value) == f"X at row {row}, column 5 is {word}"


def test_values_whose_squares_overflow_or_vanish_are_refused(fit):
    X, y = regression(8)
    for predictors, response in ((X * 1e200, y), (X, y * 1e200), (X * 1e-200, y), (X, y * 1e-200)):
        with pytest.raises(gpu_ppls.InputError, match="rescale"):
            fit(predictors, response, 2)


def test_gpu_arrays_stay_on_cuda(cupy, each_method):
    X, y = regression(9)
    expected = Textbook(X, y, 3).predict(X, 3)[:, 0]
    for there in (cupy.asarray(X), cupy.asfortranarray(cupy.asarray(X))):
        model = gpu_ppls.fit(there, cupy.asarray(y), 3, method=each_method)
        assert model.run.devices == ["cuda:0"]
        predicted = model.predict(there)
        assert isinstance(predicted, cupy.ndarray)
        assert_allclose(predicted.get(), expected)
        assert_allclose(model.diagnostics(there).q.get(), model.diagnostics(X).q)
        assert_array_equal(there.get(), X)
    assert_allclose(model.predict(there, device="cpu").get(), expected)
    assert_allclose(model.predict(X, device="cuda"), expected)
    assert_allclose(gpu_ppls.fit(there, y, 3, device="cpu").predict(X), expected)


def test_a_source_that_is_read_by_row_range(device, each_method):
    class File:
        shape, dtype = (60, 8), np.dtype(np.float32)

        def __getitem__(self, rows):
            return X[rows].copy()

    X, y = regression(10)
    X = X.astype(np.float32)
    samples = replace(create_samples(X, y, None), X=File())
    request = FitOptions(3, method=each_method, device=device, folds=FoldSpec(None), survey=True)
    model = fit_model(samples, request, Communicator(), Monitor())
    assert_allclose(model.validation.press, refit_press(X, y, 3, np.arange(60)))
    assert_allclose(model.survey.fitted[:, 0], model.predict(X))


@pytest.mark.parametrize("seed", range(6))
def test_indicator_columns_whose_factors_end_early(device, method, seed):
    rng = np.random.default_rng(seed)
    X, Y = np.eye(30)[rng.integers(30, size=48)], rng.standard_normal((48, 6))
    options = {"method": method, "device": device}
    found = gpu_ppls.fit(X, Y, 30, **options).coefficients()
    assert relative_error(found, least_squares(X, Y)) < 1e-7

    press = 0
    for out in np.array_split(np.arange(48), 3):
        train, y = np.delete(X, out, 0), np.delete(Y[:, :1], out, 0)
        spread = np.where(train.any(axis=0), train.std(axis=0), 1)
        B = least_squares(train / spread, y) / spread[:, None]
        press += (((X[out] - train.mean(axis=0)) @ B + y.mean() - Y[out, :1]) ** 2).sum()
    cv = gpu_ppls.cross_validate(X, Y[:, 0], 20, folds=3, scale="x", **options)
    assert cv.press[-1, 0] == pytest.approx(press, rel=1e-6)


def test_a_row_that_hides_all_the_others_from_gram(device):
    X, y = regression(0, n=40, m=6)
    X[3] *= 1e8
    y[3] *= 1e8
    model = gpu_ppls.fit(X, y, 6, device=device)
    assert relative_error(model.coefficients(), least_squares(X, y)) < 1e-6


def test_small_columns_beside_many_large_ones_that_converge_early(fit):
    rng = np.random.default_rng(0)
    X, units = rng.standard_normal((900, 44)), np.repeat([1e9, 1e-9], [40, 4])
    y = X.sum(axis=1) + rng.standard_normal(900)
    found = fit(X * units, y, 44).coefficients() * units[:, None]
    assert relative_error(found, least_squares(X, y)) < 1e-7


@pytest.mark.parametrize("size", [1e-200, 1, 1e160])
def test_weights_of_any_size_beside_wild_removed_rows(device, size):
    X, y = regression(1)
    expected = gpu_ppls.cross_validate(X[1:], y[1:], 3, folds=np.arange(1, 60) % 4)
    X[0], y[0] = 1e100, 1e200
    options = {"folds": list(np.arange(60) % 4), "sample_weight": size * (np.arange(60) > 0)}
    cv = gpu_ppls.cross_validate(X, y, np.uint8(3), device=device, **options)
    assert_allclose(cv.rmsecv, expected.rmsecv)
    assert np.isfinite(cv.model.limits()).all()


@pytest.mark.parametrize(("seed", "n", "m", "l", "unit"), [(1, 200, 6, 9, 1), (10, 60, 10, 3, 1e6)])
def test_constant_columns_add_no_factors(fit, seed, n, m, l, unit):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, m))
    Y = X @ rng.normal(size=(m, l)) + rng.normal(size=(n, l))
    constant = [0, 2, 4] if unit == 1 else [3, 7]
    X[:, 0] *= unit
    X[:, constant] = 1
    model = fit(X, Y, m)
    assert model.n_components == m - len(constant)
    assert model.explained_x_variance.sum() == pytest.approx(1)
    assert relative_error(model.coefficients(), least_squares(X, Y)) < 1e-8


def test_only_all_rows_together_decide_that_values_are_too_small(fit):
    X, _ = regression(0, n=600)
    peak = np.exp(-((np.arange(600) - 20) ** 2) / 18)
    assert relative_error(fit(X, peak, 8).coefficients(), least_squares(X, peak)) < 1e-9
    with pytest.raises(gpu_ppls.InputError, match="y is too small"):
        fit(X, 1e-170 * (np.arange(600) == 3), 2)
    with pytest.raises(gpu_ppls.InputError, match="sample_weight"):
        fit(1e-15 * X, peak, 2, sample_weight=np.full(600, 1e-300))
