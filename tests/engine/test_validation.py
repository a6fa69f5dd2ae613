"""PRESS against R and against plain refits."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import gpu_ppls
from gpu_ppls.matrix.data_matrix import DataMatrix
from gpu_ppls.matrix.shard import Shard
from gpu_ppls.operators import GramOperator, StreamingOperator, Workload
from gpu_ppls.resampling.folds import FoldSpec
from gpu_ppls.training import planner
from gpu_ppls.training.planner import Step
from tests.engine.plans import fit_with_plan
from tests.reference import (
    Textbook,
    consecutive,
    hard_validations,
    r_results,
    refit_press,
    regression,
    relative_error,
)

PLANS = {"consecutive10": {}, "interleaved10": {"order": "interleaved"}, "loo": {"folds": "loo"}}
HARD = hard_validations()


@pytest.mark.parametrize("folds", PLANS)
@pytest.mark.parametrize("scaling", ["unscaled", "scaled"])
@pytest.mark.parametrize("name", ["gasoline", "oliveoil", "tecator", "yarn"])
def test_matches_r(shared, device, name, scaling, folds):
    X, Y, r = r_results(shared, name, scaling)
    options = {"scale": "x" if r["scale"] else "none", "select": "one-sigma", **PLANS[folds]}
    cv = gpu_ppls.cross_validate(X, Y, r["max_ncomp"], device=device, **options)
    expected = r["cv"][folds]
    assert_allclose(cv.press[1:], expected["press"], rtol=1e-6)
    if folds == "loo":
        assert_allclose(cv.press[0], expected["press0"], rtol=1e-9)
    if Y.shape[1] == 1:
        assert cv.best == expected["selectNcomp_onesigma"]


@pytest.mark.parametrize("scale", ["none", "xy"])
@pytest.mark.parametrize("method", ["auto", "stream"])
@pytest.mark.parametrize("case", HARD)
def test_hard_cases_match_refits(device, method, case, scale):
    X, Y, k, labels = HARD[case]
    cv = gpu_ppls.cross_validate(X, Y, k, folds=labels, scale=scale, method=method, device=device)
    assert_allclose(cv.press, refit_press(X, Y, k, labels, scale=scale), rtol=1e-6)


@pytest.mark.parametrize("folds", [3, 18])
@pytest.mark.parametrize("dpls", [False, True])
def test_every_method_matches_refits(device, each_method, folds, dpls):
    X, Y = regression(0, n=40, l=3)
    options = {"scale": "x", "dpls": dpls}
    cv = gpu_ppls.cross_validate(X, Y, 3, folds=folds, method=each_method, device=device, **options)
    expected = refit_press(X, Y, 3, consecutive(40, folds), **options)
    assert_allclose(cv.press, expected, rtol=1e-9)
    assert cv.best == cv.model.n_components == expected.sum(axis=1).argmin()
    whole = Textbook(X, Y, cv.best, **options)
    assert relative_error(cv.model.coefficients(), whole.coefficients(cv.best)) < 1e-9


@pytest.mark.parametrize("count", [4, 20])
def test_weights_repeat_rows_within_their_fold(device, each_method, count):
    X, y = regression(1, n=40)
    repeats, labels = np.random.default_rng(0).integers(0, 3, 40), consecutive(40, count)
    expected = refit_press(
        *(A.repeat(repeats, 0) for A in (X, y)), 3, labels.repeat(repeats), scale="x"
    )
    options = {"folds": labels, "scale": "x", "method": each_method, "device": device}
    cv = gpu_ppls.cross_validate(X, y, 3, sample_weight=repeats, **options)
    assert_allclose(cv.press, expected, rtol=1e-9)
    if each_method != "deflate":
        shares = gpu_ppls.cross_validate(X, y, 3, sample_weight=repeats / repeats.sum(), **options)
        assert_allclose(shares.rmsecv, cv.rmsecv, rtol=1e-9)


@pytest.mark.parametrize("operator", [GramOperator, StreamingOperator])
def test_folds_that_do_not_fit_one_batch(device, operator):
    X, y = regression(2)
    folds = FoldSpec(6, order="interleaved")
    model = fit_with_plan([Step(operator, batch_size=3)], X, y, 4, folds=folds, device=device)
    assert_allclose(model.validation.press, refit_press(X, y, 4, np.arange(60) % 6), rtol=1e-9)


def test_groups_are_dealt_to_folds_whole():
    X, y = regression(3)
    groups = [f"g{row // 3}" for row in range(60)]
    cv = gpu_ppls.cross_validate(X, y, 3, folds=4, groups=groups, order="interleaved")
    assert_allclose(cv.press, refit_press(X, y, 3, np.arange(60) // 3 % 4), rtol=1e-9)


def test_random_folds_follow_the_seed():
    X, y = regression(4)
    first, again, other = (
        gpu_ppls.cross_validate(X, y, 3, order="random", seed=seed).press for seed in (1, 1, 2)
    )
    assert_allclose(first, again, rtol=1e-12)
    assert relative_error(first, other) > 1e-4


def test_the_search_goes_on_while_the_minimum_is_at_the_edge(device):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((300, 30)) * np.logspace(0, -3, 30)
    y = X @ np.logspace(0, 3, 30) + 0.01 * rng.standard_normal(300)
    cv = gpu_ppls.cross_validate(X, y, device=device)
    assert cv.best > 25
    assert cv.best == gpu_ppls.cross_validate(X, y, 30).best


def test_the_rule_weighs_responses_as_they_are_scaled():
    rng = np.random.default_rng(0)
    X = rng.standard_normal((50, 6)) * np.logspace(0, -1, 6)
    Y = np.column_stack([1e4 * rng.standard_normal(50), X.sum(axis=1) / X.sum(axis=1).std()])
    assert gpu_ppls.cross_validate(X, Y, 6).best == 0  # the loud response is noise
    cv = gpu_ppls.cross_validate(X, Y, 6, scale="xy")
    assert cv.best == (cv.press / Y.var(axis=0)).sum(axis=1).argmin() > 0


def test_a_batch_is_never_planned_to_need_less_than_one_model():
    workload = Workload(n=500_000, m=20, l=1, k=4, item_bytes=8, fold_count=10, total_rows=500_000)
    for operator in (GramOperator, StreamingOperator):
        needs = [operator.estimate_bytes(workload, models, True) for models in (1, 2, 11)]
        assert needs == sorted(needs)


@pytest.mark.parametrize("seed", range(4))
def test_folds_of_data_whose_rank_ends_in_rounding_noise(device, seed):
    rng = np.random.default_rng(seed)
    time, lag = np.arange(9000)[:, None], np.arange(12)
    X = np.sin(0.3 * time + 0.3 * lag) + np.cos(0.7 * time + 0.7 * lag)
    Y = X @ rng.standard_normal((12, 2)) + 1e-6 * rng.standard_normal((9000, 2))
    cv = gpu_ppls.cross_validate(X, Y, 12, folds=3, method="stream", device=device)
    # Factors past the fourth fit noise of 1e-13, which can do little either way.
    assert_allclose(cv.press[5:], cv.press[[4] * 8], rtol=0.2)


@pytest.mark.parametrize(("noise", "pass_count"), [(1, 0), (1e-5, 1)])
def test_gram_reads_held_out_rows_only_if_their_moments_would_cancel(
    device, monkeypatch, noise, pass_count
):
    rng, passes, map_scores = np.random.default_rng(0), [], DataMatrix.map_scores
    X = rng.standard_normal((90, 6)) + np.linspace(100, 103, 90)[:, None]
    Y = X @ rng.standard_normal((6, 2)) + noise * rng.standard_normal((90, 2))
    monkeypatch.setattr(DataMatrix, "map_scores", lambda *a: passes.append(1) or map_scores(*a))
    options = {"folds": 4, "scale": "xy", "select": "one-sigma", "device": device}
    gram = gpu_ppls.cross_validate(X, Y, 6, method="gram", **options)
    assert len(passes) == pass_count
    assert_allclose(gram.press, refit_press(X, Y, 6, consecutive(90, 4), scale="xy"), rtol=1e-8)
    assert gram.best == gpu_ppls.cross_validate(X, Y, 6, method="stream", **options).best


def test_threads_divide_many_scaled_folds_of_wide_data(monkeypatch):
    monkeypatch.setattr(planner, "_MIN_THREAD_BATCH_ELEMENTS", 100)
    replicas, replicate = [], Shard.replicate
    monkeypatch.setattr(Shard, "replicate", lambda *a: replicas.append(1) or replicate(*a))
    X, y = regression(3, n=40, m=60)
    options = {"folds": "loo", "scale": "x", "method": "stream", "device": "cpu"}
    cv = gpu_ppls.cross_validate(X, y, 4, **options)
    assert replicas
    assert_allclose(cv.press, refit_press(X, y, 4, np.arange(40), scale="x"), rtol=1e-9)
    assert_allclose(cv.model.predict(X), gpu_ppls.fit(X, y, cv.best, scale="x").predict(X))


def test_forward_folds_in_many_batches_read_each_row_once(monkeypatch, device):
    row_counts, compute_gram = [], DataMatrix.compute_gram

    def count_rows(self, Y, weights, shifts, groups):
        row_counts.extend(rows.stop - rows.start for rows in groups)
        return compute_gram(self, Y, weights, shifts, groups)

    monkeypatch.setattr(DataMatrix, "compute_gram", count_rows)
    (X, Y), weights = regression(4, n=120, m=4, l=2), np.resize([1, 2, 0, 1], 120)
    X += 1e5 + 10 * np.arange(120)[:, None]
    folds, steps = FoldSpec(11, order="forward"), [Step(GramOperator, 5)]
    model = fit_with_plan(steps, X, Y, 3, weights, folds=folds, scale="x", device=device)
    assert sum(row_counts) == 120
    expected = 0
    for end in range(10, 120, 10):
        textbook, test = (
            Textbook(X[:end], Y[:end], 3, "x", weights=weights[:end]),
            slice(end, end + 10),
        )
        expected = expected + weights[test] @ (textbook.apply(X[test], 3)[0] - Y[test]) ** 2
    assert_allclose(model.validation.press, expected.astype(float), rtol=1e-7)
