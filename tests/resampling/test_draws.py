"""The random draws, the callers' own splits and indexes, and the memory of the results."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.stats import kstest
from sklearn import model_selection
from sklearn.model_selection import RepeatedStratifiedKFold

import gpu_ppls
from gpu_ppls.model import inference
from gpu_ppls.resampling import draws, samples
from tests.reference import Textbook, regression

X, y = regression(0, n=24, m=4)


@pytest.mark.parametrize("has_groups", [False, True])
def test_p_values_are_uniform_under_the_null(has_groups):
    rng, p_values = np.random.default_rng(0), []
    groups = np.repeat(np.arange(12), [1, 2, 3] * 4) if has_groups else np.arange(24)
    for seed in range(150):
        values = rng.standard_normal((24, 6))[groups]  # replicates, which rows alone would split
        X = values[:, 1:] + 0.01 * rng.standard_normal((24, 5))
        options = {"groups": groups if has_groups else None, "seed": seed, "folds": None}
        p_values.append(gpu_ppls.run_permutation_test(X, values[:, 0], 2, 99, **options).p_value)
    assert kstest(p_values, "uniform").pvalue > 0.01


def test_the_identity_permutation_reaches_the_score():
    permutations = [np.arange(24), np.arange(24)[::-1], np.arange(24)]
    test = gpu_ppls.run_permutation_test(X, y, 3, permutations=permutations)
    assert test.p_value == 3 / 4
    assert test.score == pytest.approx(gpu_ppls.cross_validate(X, y, 3).q2[3, 0], rel=1e-10)


def test_draws_keep_groups_whole_and_ignore_removed_rows():
    groups, is_used = np.array([0, 1, 0, 1, 2, 2, 3, 3, 3, 4, 4]), np.arange(11) != 8
    numbers = np.arange(200)
    counts = draws.draw_bootstrap_counts(groups, is_used, 0)(numbers)
    assert np.array_equal(counts[:, [0, 1, 4, 6, 9]], counts[:, [2, 3, 5, 7, 10]])
    assert (counts[:, [0, 1, 4, 6, 9]].sum(axis=1) == 5).all()
    permutations = draws.draw_permutations(groups, is_used, np.arange(11.0)[:, None], 0)(numbers)
    assert (np.sort(permutations) == np.arange(11)).all()
    assert (permutations[:, 8] == 8).all()
    moved = groups[permutations]
    assert np.array_equal(moved[:, [0, 1, 4, 6, 9]], moved[:, [2, 3, 5, 7, 10]])
    assert set(moved[:, 0]) == set(range(5))


def test_a_draw_depends_only_on_its_number():
    draw = draws.draw_bootstrap_counts(None, np.ones(3000, bool), 7)
    assert np.array_equal(draw(np.array([3, 11, 12])), draw(np.arange(20))[[3, 11, 12]])
    assert len(np.unique(draw(np.arange(20)), axis=0)) == 20


@pytest.mark.parametrize(
    "splitter",
    [
        model_selection.KFold(4, shuffle=True, random_state=0),
        model_selection.KFold(3),
        model_selection.LeaveOneOut(),
        model_selection.RepeatedKFold(n_splits=3, n_repeats=2, random_state=0),
        model_selection.ShuffleSplit(4, train_size=0.5, test_size=0.2, random_state=0),
        model_selection.TimeSeriesSplit(3, gap=2),
        model_selection.TimeSeriesSplit(3, max_train_size=8),
        model_selection.GroupShuffleSplit(3, random_state=0),
    ],
    ids=lambda splitter: type(splitter).__name__,
)
def test_splitters(splitter):
    groups = np.arange(24) % 6 if "Group" in type(splitter).__name__ else None
    splits = list(splitter.split(X, y, groups))
    expected = sum(
        ((Textbook(X[train], y[train], 3).apply(X[test], 3)[0] - y[test, None]) ** 2).sum(axis=1)
        for train, test in splits
    )
    masks = [[np.isin(np.arange(24), rows) for rows in split] for split in splits]
    for folds in (splitter, splits, iter(splits), masks):
        cv = gpu_ppls.cross_validate(X, y, 3, folds=folds, groups=groups)
        assert_allclose(cv.press, expected.astype(float), rtol=1e-9)


def test_forward_folds_are_those_of_scikit_learn_and_keep_groups_whole():
    forward = gpu_ppls.cross_validate(X, y, 3, folds=4, order="forward")
    expected = gpu_ppls.cross_validate(X, y, 3, folds=model_selection.TimeSeriesSplit(4))
    assert_allclose(forward.press, expected.press)
    groups = np.repeat([5, 1, 2, 1, 7, 9], 4)
    splits = [(np.arange(8), np.arange(8, 12)), (np.arange(16), np.arange(16, 20))]
    splits.append((np.arange(20), np.arange(20, 24)))
    forward = gpu_ppls.cross_validate(X, y, 3, folds=3, order="forward", groups=groups)
    assert_allclose(forward.press, gpu_ppls.cross_validate(X, y, 3, folds=splits).press)


def test_groups_and_order_apply_to_every_form_of_folds():
    groups = np.arange(24) // 4
    expected = gpu_ppls.cross_validate(X, y, 3, folds=groups).press
    for splitter in (model_selection.LeaveOneOut(), model_selection.LeaveOneGroupOut()):
        assert_allclose(
            gpu_ppls.cross_validate(X, y, 3, folds=splitter, groups=groups).press, expected
        )
    forward = (gpu_ppls.cross_validate(X, y, 3, folds=f, order="forward") for f in (groups, 5))
    assert_allclose(*(cv.press for cv in forward))


def test_samples_beyond_the_memory_limit_go_to_a_file(monkeypatch):
    expected = gpu_ppls.run_bootstrap(X, y, 2, 300)
    monkeypatch.setattr(samples, "_MAX_MEMORY_BYTES", 2000)
    boot = gpu_ppls.run_bootstrap(X, y, 2, 300)
    assert isinstance(boot.coefficients._stores[0].values, np.memmap)
    for result in (boot, pickle.loads(pickle.dumps(boot))):
        assert np.array_equal(result.get_confidence_interval(), expected.get_confidence_interval())


def test_progress_covers_the_resamples(monkeypatch):
    reports = []
    monkeypatch.setattr(
        gpu_ppls.api.display.ProgressDisplay, "advance", lambda _, f: reports.append(f)
    )
    gpu_ppls.run_permutation_test(X, y, 2, 50, folds=4)
    assert reports[-4:] == sorted(set(reports[-4:]))
    assert reports[-1] == 1


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        ("cross_validate", {"folds": [([0, 1, 2], [24])]}, "test rows of split 0 include 24"),
        ("cross_validate", {"folds": [([0, 1], [])]}, "test rows of split 0 are empty"),
        ("cross_validate", {"folds": [([0.5, 1], [2])]}, "must be a vector of row indexes"),
        ("cross_validate", {"folds": iter([])}, "gives no splits"),
        ("cross_validate", {"folds": model_selection.KFold(30)}, "KFold cannot split"),
        ("cross_validate", {"folds": model_selection.KFold}, "pass an instance"),
        ("cross_validate", {"folds": (np.arange(20), np.arange(20, 24))}, "pair in a list"),
        (
            "cross_validate",
            {"folds": model_selection.KFold(), "order": "forward"},
            "does not apply",
        ),
        ("run_jackknife", {"order": "forward"}, "hold out each row once"),
        ("run_bootstrap", {"n_resamples": 1}, "from 2 to 10,000,000, got 1"),
        ("run_bootstrap", {"n_resamples": 10**12}, "from 2 to 10,000,000"),
        ("run_bootstrap", {"resamples": [[0, 1], [2, 24]]}, r"resamples\[1, 1\] is 24"),
        ("run_bootstrap", {"groups": np.zeros(24)}, "at least 2 groups"),
        ("run_bootstrap", {"seed": -1}, "seed must be"),
        ("run_permutation_test", {"permutations": [[0] * 24]}, r"permutations\[0\] lacks row 1"),
        ("run_permutation_test", {"permutations": np.arange(24)}, r"shape \(count, 24\)"),
        ("run_permutation_test", {"groups": [0] * 9 + [1] * 15, "folds": 2}, "unique size"),
    ],
)
def test_bad_arguments(function, options, message):
    with pytest.raises(gpu_ppls.InputError, match=message):
        getattr(gpu_ppls, function)(X, y, 2, **options)


def test_predictions_must_be_asked_for():
    with pytest.raises(gpu_ppls.InputError, match="keep_predictions=True"):
        gpu_ppls.cross_validate(X, y, 2).get_predictions()


@pytest.mark.parametrize("group_size", [1, 2])
def test_labels_are_permuted_within_stratified_folds(group_size):
    """X identifies the folds, so it predicts any labels that are not balanced over them."""
    groups = np.arange(48) // group_size
    labels, X = groups % 2, np.eye(3)[np.arange(48) // 16] + np.arange(48)[:, None] // 16 * 1e-3
    options = {"folds": 3, "groups": groups if group_size > 1 else None, "classify": True}
    test = gpu_ppls.run_permutation_test(X, labels, 1, 50, **options)
    assert_allclose(test.permutation_scores, 0.5)


def test_p_values_are_not_too_small_with_stratified_folds():
    rng, labels = np.random.default_rng(0), np.resize(["a", "b", "c"], 30)
    p_values = [
        gpu_ppls.run_permutation_test(
            rng.normal(size=(30, 3)), labels, 2, 19, folds=5, seed=seed
        ).p_value
        for seed in range(80)
    ]
    assert 0.48 < np.mean(p_values) < 0.65  # about 0.55 with ties, and 0.4 with fixed folds


@pytest.mark.parametrize(
    "folds", [4, RepeatedStratifiedKFold(n_splits=3, n_repeats=2, random_state=0)]
)
def test_given_permutations_get_their_own_stratified_folds(folds):
    rng, labels = np.random.default_rng(0), np.resize(["a", "b", "c"], 30)
    X, permutations = rng.normal(size=(30, 3)), [rng.permutation(30) for _ in range(4)]
    test = gpu_ppls.run_permutation_test(X, labels, 2, permutations=permutations, folds=folds)
    refits = [gpu_ppls.fit_classifier(X, labels[rows], 2, folds=folds) for rows in permutations]
    expected = [1 - refit.model.validation.balanced_error[2] for refit in refits]
    assert_allclose(test.permutation_scores, expected)


@pytest.mark.parametrize(
    ("sizes", "is_batched"),
    [([15, 15], True), ([95, 5], True), ([12] * 3, True), ([10, 10], False), ([3] * 10, False)],
)
def test_folds_that_mix_the_classes_poorly_are_not_used_as_strata(monkeypatch, sizes, is_batched):
    labels, calls, validate_each = (
        np.repeat(np.arange(len(sizes)), sizes),
        [],
        inference._validate_each,
    )
    monkeypatch.setattr(
        inference, "_validate_each", lambda *a: calls.append(a) or validate_each(*a)
    )
    X = np.random.default_rng(0).normal(size=(len(labels), 101)) + labels[:, None]
    assert gpu_ppls.run_permutation_test(X, labels, 2, 19, classify=True).p_value == 0.05
    assert bool(calls) != is_batched


def test_groups_with_identical_responses_cannot_be_permuted():
    X, subjects = np.random.default_rng(0).normal(size=(40, 3)), np.arange(40) // 4
    with pytest.raises(gpu_ppls.InputError, match="exchanging them changes nothing"):
        gpu_ppls.run_permutation_test(X, np.resize(["rest", "task"], 40), 1, groups=subjects)


@pytest.mark.parametrize("method", ["bootstrap", "jackknife"])
def test_results_attach_to_a_model_and_its_file(tmp_path, method):
    X, y = regression(0)
    model = gpu_ppls.cross_validate(X, y, 3).model
    result = getattr(gpu_ppls, f"run_{method}")(X, y, model.n_components, 5)
    test = gpu_ppls.run_permutation_test(X, y, model.n_components, 9)
    test.attach_to(result.attach_to(model)).save(tmp_path / "model.npz")
    loaded = gpu_ppls.load(tmp_path / "model.npz")
    assert_allclose(loaded.standard_errors, result.standard_errors)
    assert (loaded.standard_error_method, loaded.permutation_test.p_value) == (method, 0.1)
    with pytest.raises(gpu_ppls.InputError, match=f"not those of this {method}"):
        result.attach_to(model.truncate(1))
    with pytest.raises(gpu_ppls.InputError, match="must be a Model"):
        test.attach_to(result)
