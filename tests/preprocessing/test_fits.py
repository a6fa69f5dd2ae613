"""Preprocessing, missing cells and classes through the fitting functions."""

import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.signal import savgol_filter
from scipy.spatial.distance import cdist
from sklearn.metrics import balanced_accuracy_score, confusion_matrix
from sklearn.model_selection import StratifiedKFold

import gpu_ppls
from tests.reference import Textbook, consecutive, refit_press, regression

DEVICES = pytest.mark.parametrize("device", ["cpu", "cuda"])


def read_gasoline(shared, name):
    table = np.loadtxt(shared / "gasoline.csv", delimiter=",", skiprows=1)
    return table[:, :-1], table[:, -1], json.loads((shared / "r-more" / name).read_text())


@DEVICES
@pytest.mark.parametrize(("n", "m"), [(3000, 12), (20, 900)])
@pytest.mark.parametrize("method", ["auto", "stream"])
def test_steps_equal_scipy_before_the_fit(device, method, n, m):
    X, y = regression(0, n, m)
    snv = (X - X.mean(axis=1, keepdims=True)) / X.std(axis=1, ddof=1, keepdims=True)
    Z, options = savgol_filter(snv, 5, 2, 1), {"method": method, "device": device}
    cv = gpu_ppls.cross_validate(X, y, 3, folds=4, preprocess=["snv", "savgol:5:2:1"], **options)
    assert_allclose(cv.press, refit_press(Z, y, 3, consecutive(n, 4)), rtol=1e-8)
    assert_allclose(cv.model.predict(X), Textbook(Z, y, 3).predict(Z, cv.best)[:, 0], rtol=1e-8)


@DEVICES
def test_msc_is_learned_inside_each_fold(shared, device):
    X, y, expected = read_gasoline(shared, "msc_gasoline.json")
    cv = gpu_ppls.cross_validate(X, y, 7, preprocess="msc", keep_predictions=True, device=device)
    assert_allclose(cv.press[1:, 0], expected["press"], rtol=1e-8)
    assert_allclose(cv.get_predictions(4), np.array(expected["cv_predictions"])[:, 3], rtol=1e-9)
    assert_allclose(cv.model.preprocessing.references[0], expected["reference"], atol=1e-12)


@DEVICES
def test_missing_cells_match_ropls(shared, device):
    X, y, expected = read_gasoline(shared, "missing_gasoline.json")
    X[tuple(np.transpose(expected["missing_cells"]))] = np.nan
    model = gpu_ppls.fit(X, y, 5, missing="nipals", device=device, survey=True)
    assert_allclose(model.coefficients()[:, 0], expected["holed"]["coef"], atol=1e-7)
    assert_allclose(model.predict(X), expected["holed"]["fitted"], rtol=1e-9)


@DEVICES
@pytest.mark.parametrize(
    ("options", "has_missing"),
    [
        ({"missing": "nipals"}, True),
        ({"missing": "nipals", "preprocess": "msc"}, True),
        ({"preprocess": "msc", "scale": "x"}, False),
    ],
)
def test_resampling_equals_refits(device, options, has_missing):
    (X, y), rng = regression(1, n=24, m=9), np.random.default_rng(0)
    X[:14][(rng.random((14, 9)) < 0.1) & has_missing] = np.nan
    X += np.linspace(0, 20, 9)
    labels, order = np.arange(24) % 3, rng.permutation(24)

    def predict_held_out(y, k):
        predictions = np.empty(24)
        for is_out in labels == np.arange(3)[:, None]:
            model = gpu_ppls.fit(X[~is_out], y[~is_out], k, **options)
            predictions[is_out] = model.predict(X[is_out])
        return predictions

    own = options | {"device": device}
    cv = gpu_ppls.cross_validate(X, y, 3, folds=labels, keep_predictions=True, **own)
    for k in (1, 2, 3):
        assert_allclose(cv.get_predictions(k), expected := predict_held_out(y, k), rtol=1e-8)
        assert_allclose(cv.press[k], ((expected - y) ** 2).sum(), rtol=1e-8)
    assert np.isfinite(cv.model.limits()).all()
    test = gpu_ppls.run_permutation_test(X, y, 2, permutations=[order], folds=labels, **own)
    q2 = 1 - np.mean((predict_held_out(y[order], 2) - y[order]) ** 2) / y.var()
    assert_allclose(test.permutation_scores, q2, rtol=1e-8)
    resamples = rng.integers(24, size=(3, 24))
    boot = gpu_ppls.run_bootstrap(X, y, 2, resamples=resamples, **own)
    B = [gpu_ppls.fit(X[rows], y[rows], 2, **options).coefficients() for rows in resamples]
    assert_allclose(boot.coefficients.to_array(), B, atol=1e-8)


def test_pandas_na_is_a_missing_cell():
    X, y = regression(2)
    X[3, 4] = np.nan
    tables = (X, pd.DataFrame(X).convert_dtypes())
    assert_allclose(*(gpu_ppls.fit(t, y, 2, missing="nipals").coefficients() for t in tables))


def classify_held_out(X, labels, k, splits):
    predicted = labels.copy()
    for train, test in splits:
        model = Textbook(X[train], labels[train, None] == np.unique(labels), k)
        T, new_T = (model.apply(X[rows], k)[1] for rows in (train, test))
        classes, index, sizes = np.unique(labels[train], return_inverse=True, return_counts=True)
        means = np.array([T[index == c].mean(axis=0) for c in range(len(classes))])
        pooled = (T - means[index]).T @ (T - means[index]) / (len(T) - len(classes))
        distances = cdist(new_T, means, "mahalanobis", VI=np.linalg.inv(pooled))
        predicted[test] = classes[
            (np.log(sizes) - distances**2 / 2 - 1e-9 * np.arange(3)).argmax(axis=1)
        ]
    return predicted


@DEVICES
@pytest.mark.parametrize("count", [4, 60])
def test_classes_are_validated_by_discriminant_analysis(device, count):
    rng, sizes = np.random.default_rng(0), [28, 20, 12]
    labels = np.repeat(["a", "b", "c"], sizes)
    X = rng.standard_normal((60, 7)) + np.repeat(rng.standard_normal((3, 7)), sizes, axis=0) / 2
    alone = [(np.delete(np.arange(60), i), [i]) for i in range(60)]
    splits = list(StratifiedKFold(4).split(X, labels)) if count == 4 else alone
    classifier = gpu_ppls.fit_classifier(X, labels, 4, folds=count, device=device)
    predictions = [classify_held_out(X, labels, k, splits) for k in range(1, 5)]
    expected = [confusion_matrix(labels, predicted) for predicted in predictions]
    assert_allclose(classifier.model.validation.confusion[1:], expected)
    scores = [balanced_accuracy_score(labels, predicted) for predicted in predictions]
    assert classifier.n_components == 1 + np.argmax(np.round(scores, 9))
    assert classifier.classes.tolist() == ["a", "b", "c"]

    order, folds = rng.permutation(60), 4 if count == 4 else None
    test = gpu_ppls.run_permutation_test(
        X, labels, 3, permutations=[order], folds=folds, device=device
    )
    for found, y in ((test.score, labels), (test.permutation_scores[0], labels[order])):
        splits = [(np.arange(60),) * 2]
        if folds:  # each class divides evenly, so the order of the classes does not matter
            splits = list(StratifiedKFold(4).split(X, y))
        assert found == pytest.approx(
            balanced_accuracy_score(y, classify_held_out(X, y, 3, splits))
        )


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (["a"] * 6, "at least 2 classes"),
        (["a", "b", None] * 2, "row 2 is missing"),
        ([1, "b"] * 3, "all numbers or all text"),
    ],
)
def test_bad_labels(labels, message):
    with pytest.raises(gpu_ppls.InputError, match=message):
        gpu_ppls.fit_classifier(np.eye(6), labels)
