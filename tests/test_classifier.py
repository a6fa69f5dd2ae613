"""Discriminant analysis of the scores, against MASS and a direct computation."""

import json
from dataclasses import replace
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_equal
from scipy.special import softmax
from sklearn import metrics

from gpu_ppls import InputError, fit, load
from gpu_ppls.model import Classifier
from gpu_ppls.pls.discriminant import (
    compute_confusion,
    compute_log_posteriors,
    fit_discriminant,
    predict_classes,
)

RNG = np.random.default_rng(0)
INDICES = RNG.choice(3, 70, p=[0.5, 0.3, 0.2])
X = RNG.normal(size=(70, 6)) + RNG.normal(size=(3, 6))[INDICES]
CLASSES = np.array(["ash", "elm", "oak"])


def create_classifier(X, indices, k, classes=CLASSES, **options):
    model = fit(X, np.eye(len(classes))[indices], k, **options)
    return Classifier(replace(model, classes=classes))


def compute_expected_posteriors(T, indices, T_new):
    present, counts = np.unique(indices, return_counts=True)
    means = np.array([T[indices == index].mean(axis=0) for index in present])
    within = T - means[np.searchsorted(present, indices)]
    precision = np.linalg.inv(within.T @ within / (len(T) - len(present)))
    offsets, posteriors = T_new[:, None] - means, np.zeros((len(T_new), 3))
    distances = (offsets @ precision * offsets).sum(axis=2)
    posteriors[:, present] = softmax(np.log(counts) - distances / 2, axis=1)
    return posteriors


def test_iris_matches_mass(shared):
    results = json.loads((shared / "r-more" / "plsda_iris.json").read_text())
    X, indices, classes = (np.array(results[key]) for key in ("X", "labels", "classes"))
    classifier = create_classifier(X, indices, 3, classes)
    for k in (2, 3):
        expected = results[f"k{k}"]
        assert_allclose(classifier.predict_proba(X, k), expected["posterior_lda"], rtol=1e-7)
        assert_equal(classifier.predict(X, k), classes[expected["class_lda"]])


@pytest.mark.parametrize("module", ["numpy", "cupy"])
def test_a_batch_with_an_absent_class_and_absent_factors(cupy, module):
    xp, download = (cupy, cupy.asnumpy) if module == "cupy" else (np, np.asarray)
    subsets = [(np.arange(50), 4), (np.flatnonzero(INDICES != 1), 4), (np.arange(20, 70), 2)]
    models = [create_classifier(X[rows], INDICES[rows], k, scale="xy").model for rows, k in subsets]
    tt, Q, T = np.zeros((3, 4)), np.full((3, 4, 3), np.nan), np.zeros((3, 70, 4))
    for index, model in enumerate(models):
        s = model.solution
        tt[index, : s.k], Q[index, : s.k], T[index, :, : s.k] = s.tt, s.Q, model.transform(X)
    names = ("y_mean", "weight", "count")
    totals = [np.array([getattr(model.solution, name) for model in models]) for name in names]
    discriminant = fit_discriminant(tt, xp.asarray(Q), *totals, xp)
    log_posteriors = download(compute_log_posteriors(xp.asarray(T), discriminant, xp))
    classes = predict_classes(xp.asarray(T), discriminant, xp)
    for index, (rows, found) in enumerate(subsets):
        for k in range(5):
            scores = T[index, :, : min(k, found)]
            expected = compute_expected_posteriors(scores[rows], INDICES[rows], scores)
            assert_equal(download(classes)[index, :, k], expected.argmax(axis=1))
        assert_allclose(np.exp(log_posteriors[index]), expected)
    weights = np.linspace(0, 2, 70)
    confusion = compute_confusion(xp.asarray(INDICES), classes[0], xp.asarray(weights), 3, xp)
    expected = metrics.confusion_matrix(INDICES, download(classes)[0, :, 2], sample_weight=weights)
    assert_allclose(download(confusion)[2], expected)


def test_weights_repeat_rows():
    weights = np.arange(70) % 4
    weighted = create_classifier(X, INDICES, 3, sample_weight=weights)
    repeated = create_classifier(X.repeat(weights, axis=0), INDICES.repeat(weights), 3)
    assert_allclose(weighted.predict_proba(X), repeated.predict_proba(X))


def test_perfect_separation_gives_certain_probabilities():
    indices = np.arange(12) % 3
    wide = np.random.default_rng(1).normal(size=(12, 40))
    for rows in (wide, np.eye(3)[indices]):
        classifier = create_classifier(rows, indices, 11)
        assert_allclose(classifier.predict_proba(rows), np.eye(3)[indices], atol=1e-12)
    assert set(classifier.predict(rows, 0)) == {"ash"}  # equal priors


def test_images_and_gpu_arrays(cupy):
    classifier = create_classifier(X, INDICES, 3)
    image = cupy.asarray(X.reshape(7, 10, 6))
    for k in (0, 3):
        assert_equal(classifier.predict(image, k), classifier.predict(X, k).reshape(7, 10))
        expected = classifier.predict_proba(X, k).reshape(7, 10, 3)
        assert_allclose(classifier.predict_proba(image, k).get(), expected)
    assert classifier.predict(X[:0]).shape == (0,)


def test_metrics_match_scikit_learn():
    classifier, labels = create_classifier(X, INDICES, 1), CLASSES[INDICES]
    predicted, actual = classifier.predict(X), classifier.compute_metrics(X, pd.Series(labels))
    assert_equal(actual.confusion_matrix, metrics.confusion_matrix(labels, predicted))
    assert_allclose(actual.balanced_accuracy, metrics.balanced_accuracy_score(labels, predicted))
    assert actual.accuracy == metrics.accuracy_score(labels, predicted) < 1
    with pytest.raises(InputError, match=r"labels at row 1 is 'fir'.*'ash', 'elm', 'oak'"):
        classifier.compute_metrics(X[:2], ["ash", "fir"])


def test_two_classes_have_an_opls_model():
    indices = INDICES % 2
    opls = create_classifier(X, indices, 3, CLASSES[:2]).model.compute_opls()
    assert_allclose(opls.transform(X), fit(X, indices, 3).compute_opls().transform(X))


@pytest.mark.parametrize(
    "classes",
    [
        np.array(["01", "µ", "=a"]),
        np.array([3, 5, 2**62]),
        np.array([0.5, 1, 2], np.float32),
        np.array(["a", 2, 2.5], object),
        np.array(["2020-01", "2020-02", "2021-01"], "datetime64[M]"),
    ],
    ids=lambda classes: classes.dtype.name,
)
def test_labels_keep_their_type_through_a_file(tmp_path, classes):
    classifier = create_classifier(X, INDICES, 3, classes)
    classifier.save(tmp_path / "model.npz")
    loaded = load(tmp_path / "model.npz")
    assert isinstance(loaded, Classifier) and loaded.classes.dtype == classes.dtype
    assert list(map(type, loaded.classes)) == list(map(type, classes))
    assert_equal(loaded.predict(X), classifier.predict(X))


def test_a_label_that_needs_pickle_is_refused(tmp_path):
    classifier = create_classifier(X, INDICES, 1, np.array([*map(Decimal, "123")]))
    with pytest.raises(InputError, match="of type Decimal"):
        classifier.save(tmp_path / "model.npz")
    assert not list(tmp_path.iterdir())
