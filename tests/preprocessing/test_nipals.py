"""NIPALS on observed cells against ropls, its textbook loop and the fit of complete data."""

import json

import numpy as np
import pytest

import gpu_ppls
from gpu_ppls.errors import InputError
from gpu_ppls.matrix.incomplete import predict_each_k, score_incomplete
from gpu_ppls.pls.nipals import fit_nipals, truncate_nipals
from tests.launching import python
from tests.preprocessing.reference import (
    apply_steps,
    assert_close,
    create_matrix,
    create_shard,
    create_spectra,
    create_transformed,
    get_coefficients,
    run_nipals,
)
from tests.reference import Textbook


def fit(backend, X, Y, k, scale="none", weights=None, dpls=False):
    return fit_nipals(create_shard(create_matrix(X, backend), Y, weights), k, scale, dpls)


def score_rows(backend, X, s):
    results = score_incomplete(create_matrix(X, backend), s.x_mean, 1 / s.x_scale, s.W, s.P)
    return map(backend.download, results)


@pytest.mark.parametrize("case", ["holed", "complete"])
def test_gasoline_matches_ropls(backend, shared, case):
    results = json.loads((shared / "r-more" / "missing_gasoline.json").read_text())
    data = np.loadtxt(shared / "gasoline.csv", delimiter=",", skiprows=1)
    X, Y, expected = data[:, :-1], data[:, -1:].copy(), results[case]
    if case == "holed":
        X[tuple(np.transpose(results["missing_cells"]))] = np.nan
    solution = fit(backend, X, Y, 5)
    T, _ = score_rows(backend, X, solution)
    assert_close(solution.x_mean, expected["x_mean"])
    assert_close(get_coefficients(solution)[:, 0], expected["coef"])
    assert_close(T * np.sign(solution.Q[:, 0]), expected["scores"])
    assert_close((T @ solution.Q + solution.y_mean)[:, 0], expected["fitted"])


@pytest.mark.parametrize("l", [1, 3])
@pytest.mark.parametrize(
    ("scale", "powers"), [("none", (0, 0)), ("x", (1, 0)), ("xy", (1, 1)), ("pareto", (0.5, 0))]
)
def test_fit_matches_the_textbook_loop(backend, l, scale, powers):
    X, Y = create_spectra(l=l, missing=0.15)
    solution, (coefficients, fitted) = fit(backend, X, Y, 4, scale), run_nipals(X, Y, 4, *powers)
    T, q = score_rows(backend, X, solution)
    assert_close(get_coefficients(solution), coefficients, 1e-7)
    assert_close(T @ solution.Q + solution.y_mean, fitted, 1e-7)
    E = (X - solution.x_mean) / solution.x_scale - T @ solution.P
    assert_close(q, np.nansum(E * E, axis=1))


@pytest.mark.parametrize(("l", "dpls"), [(1, False), (3, False), (3, True)])
def test_complete_data_gives_the_ordinary_fit(backend, l, dpls):
    X, Y = create_spectra(l=l)
    X[:, 5], weights = 0.1, np.arange(24.0) % 4
    found = fit(backend, X, Y, 6, "xy", weights, dpls)
    options = {"scale": "xy", "sample_weight": weights, "dpls": dpls, "device": "cpu"}
    for name, expected in vars(gpu_ppls.fit(X, Y, 6, **options).solution).items():
        assert_close(getattr(found, name), expected, 1e-8)


def test_weights_count_as_repeats(backend):
    X, Y = create_spectra(missing=0.1)
    repeats = np.arange(24) % 3
    X[0], X[3, 7] = np.nan, 1e100  # rows of weight 0
    expected = run_nipals(X.repeat(repeats, axis=0), Y.repeat(repeats, axis=0), 4, 1)[0]
    assert_close(get_coefficients(fit(backend, X, Y, 4, "x", repeats * 1.0)), expected)


def test_a_column_observed_only_in_removed_rows_has_no_coefficient(backend):
    X, Y = create_spectra(missing=0.1)
    X[0, 0], X[1:, 0] = 1, np.nan
    found = get_coefficients(fit(backend, X, Y, 3, weights=np.arange(24.0).clip(0, 1)))
    assert_close(found, np.vstack([0, run_nipals(X[1:, 1:], Y[1:], 3)[0]]))


def test_preprocessing_precedes_the_fit(backend):
    (X, Y), steps = create_spectra(missing=0.02), ["snv", "savgol:5:2:1"]
    solution = fit_nipals(create_shard(create_transformed(X, backend, steps), Y), 3, "none", False)
    assert_close(get_coefficients(solution), run_nipals(apply_steps(X, steps), Y, 3)[0])


def test_each_k_predicts_as_its_own_model(backend):
    X, Y = create_spectra(l=2, missing=0.01)
    s, is_complete = fit(backend, X, Y, 4, "x"), ~np.isnan(X).any(axis=1)
    assert 3 < is_complete.sum() < 21
    found = predict_each_k(create_matrix(X, backend), s.x_mean, 1 / s.x_scale, s.W, s.P, s.Q)
    found = backend.download(found)
    assert not found[:, 0].any()
    for k in range(1, 5):
        coefficients, fitted = run_nipals(X, Y, k, 1)
        fitted[is_complete] = (X[is_complete] - s.x_mean) @ coefficients + s.y_mean
        assert_close(found[:, k] + s.y_mean, fitted, 1e-7)
        assert_close(get_coefficients(truncate_nipals(s, k)), coefficients, 1e-7)


def test_too_many_factors_do_not_spoil_complete_rows(backend):
    rng = np.random.default_rng(18)
    X = rng.standard_normal((200, 8)) * np.logspace(0, -3, 8) @ rng.standard_normal((8, 8))
    Y = X[:, :1] - X[:, 1:2] + 0.1 * rng.standard_normal((200, 1))
    incomplete = np.where(rng.random((100, 8)) < 0.1, np.nan, X[:100])
    s = fit(backend, incomplete, Y[:100], 8)
    errors = [
        ((X[100:] - s.x_mean) @ coefficients + s.y_mean - Y[100:]).std()
        for coefficients in (get_coefficients(s), run_nipals(incomplete, Y[:100], 8)[0])
    ]
    assert errors[0] < 0.15 and errors[1] > 0.3
    found = predict_each_k(create_matrix(X, backend), s.x_mean, 1 / s.x_scale, s.W, s.P, s.Q)
    for k in range(1, 9):
        expected = (X - s.x_mean) @ get_coefficients(truncate_nipals(s, k))
        assert_close(backend.download(found)[:, k], expected)


def test_the_fit_ends_when_x_or_y_is_exhausted(backend):
    X, Y = create_spectra()
    low_rank = X[:, :3] @ X[:3]
    solution = fit(backend, low_rank, Y, 10)
    assert solution.k == 3
    assert_close(get_coefficients(solution), Textbook(low_rank, Y, 3).coefficients(3), 1e-8)
    principal_score = np.linalg.svd(X - X.mean(axis=0))[0][:, :1].copy()
    assert fit(backend, X, principal_score, 10).k == 1
    assert fit(backend, X, np.full((24, 1), 0.1), 10).k == 0
    assert fit(backend, np.full((24, 3), 0.1), Y, 3).k == 0


@pytest.mark.parametrize(("x_unit", "y_unit"), [(1e-120, 1e120), (1e120, 1e120)])
def test_units_do_not_matter(backend, x_unit, y_unit):
    X, Y = create_spectra(missing=0.1)
    found = get_coefficients(fit(backend, X * x_unit, Y * y_unit, 4))
    assert_close(found * x_unit / y_unit, run_nipals(X, Y, 4)[0])


@pytest.mark.parametrize(
    ("cells", "value", "message"),
    [
        ((13, slice(None)), np.nan, "row 13, column 0 is missing, .* in that row"),
        ((13, 8), np.inf, "row 13, column 8 is infinite"),
        ((slice(None), 8), np.nan, "column 8 is missing, .* in that column"),
    ],
)
def test_bad_values_are_named(backend, cells, value, message):
    X, Y = create_spectra(missing=0.1)
    solution = fit(backend, X, Y, 2)
    X[cells] = value
    with pytest.raises(InputError, match=message):
        fit(backend, X, Y, 2)
    if "row 13" in message:
        with pytest.raises(InputError, match=message):
            score_rows(backend, X, solution)


@pytest.mark.parametrize("device_name", ["cpu", "cuda"])
def test_ranks_fit_the_same_model(device_name):
    done = python("-m", "mpi4py", "-m", "tests.preprocessing.ranks", device_name, ranks=3)
    assert (done.returncode, done.stdout.count("matched")) == (0, 3), done.stderr


@pytest.mark.parametrize(("seed", "m", "l"), [(24, 12, 6), (28, 40, 5)])
def test_each_factor_is_a_fixed_point_where_the_loop_has_several(backend, seed, m, l):
    X, Y = create_spectra(m=m, l=l, missing=0.3, seed=seed)
    s, M = fit(backend, X, Y, 5, "x"), ~np.isnan(X)
    assert not np.allclose(get_coefficients(s), run_nipals(X, Y, 5, 1)[0], atol=1e-3)
    E, F = np.nan_to_num((X - s.x_mean) / s.x_scale), Y - s.y_mean
    for w, p, q in zip(s.W, s.P, s.Q, strict=True):
        t = E @ w / (M @ w**2)
        u = F @ (t @ F)
        image = u @ E / (u**2 @ M)
        assert_close(image / np.linalg.norm(image), w, 1e-8)
        E, F = E - np.outer(t, p) * M, F - np.outer(t, q)
