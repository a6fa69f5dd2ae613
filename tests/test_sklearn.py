import gc
import inspect
import pickle
import tracemalloc
import weakref

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import cross_decomposition, model_selection
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.pipeline import make_pipeline, make_union
from sklearn.preprocessing import StandardScaler
from sklearn.utils import estimator_checks

from gpu_ppls import InputError
from gpu_ppls.sklearn import PLSClassifier, PLSRegression, PLSRegressionCV
from tests.reference import Textbook, regression

MATRICES = [
    f"{block}_{part}_" for block in "xy" for part in ("weights", "loadings", "rotations", "scores")
] + ["coef_"]
BOTH = pytest.mark.parametrize("kind", [PLSRegression, PLSRegressionCV])


def data(n=60, m=8, l=2):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n, m)) * np.linspace(1, 3, m) + 5
    return X, X @ rng.normal(size=(m, l)) + rng.normal(size=(n, l))


def create_reference(k, **options):
    return cross_decomposition.PLSRegression(k, tol=1e-26, max_iter=20_000, **options)


def assert_near(ours, expected, tolerance=1e-6, name=""):
    assert np.shape(ours) == np.shape(expected), name
    assert_allclose(ours, expected, rtol=0, atol=tolerance * np.abs(expected).max(), err_msg=name)


def assert_same_fit(ours, reference, X, y):
    for name in MATRICES:
        assert_near(getattr(ours, name), getattr(reference, name), name=name)
    assert len(ours.n_iter_) == len(reference.n_iter_)
    assert_near(ours.predict(X), reference.predict(X))
    scores = reference.transform(X, y)
    for a, b in zip(ours.transform(X, y), scores, strict=True):
        assert_near(a, b)
    for a, b in zip(*(e.inverse_transform(*scores) for e in (ours, reference)), strict=True):
        assert_near(a, b)
    assert ours.score(X, y) == pytest.approx(reference.score(X, y))
    assert_near((X @ ours.coef_.T + ours.intercept_).reshape(y.shape), ours.predict(X), 1e-10)


@BOTH
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_check_estimator(kind):
    results = estimator_checks.check_estimator(kind(), on_fail=None)
    assert len(results) > 50
    assert {r["check_name"]: r["exception"] for r in results if r["status"] == "failed"} == {}


@BOTH
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_column_names_and_set_output(kind):
    estimator_checks.check_dataframe_column_names_consistency(kind.__name__, kind())
    estimator_checks.check_set_output_transform_pandas(kind.__name__, kind())
    X, Y = data()
    frame = pd.DataFrame(X, columns=list("abcdefgh"), index=range(100, 160))
    estimator = kind().set_output(transform="pandas").fit(frame, Y)
    scores = estimator.transform(frame)
    assert list(scores.columns[:2]) == [kind.__name__.lower() + digit for digit in "01"]
    assert scores.index.equals(frame.index)
    assert list(estimator.feature_names_in_) == estimator.model_.x_names == list("abcdefgh")


def test_constructor_extends_scikit_learns():
    ours = inspect.signature(PLSRegression).parameters
    expected = inspect.signature(cross_decomposition.PLSRegression).parameters
    assert list(ours) == [*expected, "device", "method", "keep_moments"]
    for name, parameter in expected.items():
        assert (ours[name].default, ours[name].kind) == (parameter.default, parameter.kind)


@pytest.mark.parametrize("scale", [True, False])
@pytest.mark.parametrize("responses", [101, slice(100, 103)])
def test_tecator_matches(shared, scale, responses):
    table = np.loadtxt(shared / "tecator.csv", delimiter=",", skiprows=1)
    X, y = table[:, :100], table[:, responses]
    ours = PLSRegression(15, scale=scale).fit(X, y)
    assert_same_fit(ours, create_reference(15, scale=scale).fit(X, y), X, y)


@pytest.mark.parametrize("method", ["gram", "stream", "deflate"])
@pytest.mark.parametrize("l", [1, 3])
def test_each_method_matches_with_a_constant_column(method, l):
    X, Y = data(l=l)
    X[:, 2] = 4
    ours = PLSRegression(4, method=method).fit(X, Y)
    assert ours.model_.run.method == method
    assert_same_fit(ours, create_reference(4).fit(X, Y), X, Y)


def test_exhausted_y_leaves_columns_of_zeros():
    X = np.array([[a, b, c] for a in (-1.0, 1) for b in (-1, 1) for c in (-1, 1)])
    y = 2 * X[:, 0] + 1
    with pytest.warns(UserWarning, match="exhausted after 1 of 3"):
        ours = PLSRegression(3).fit(X, y)
    with pytest.warns(UserWarning):
        assert_same_fit(ours, create_reference(3).fit(X, y), X, y)


def test_exhausted_x_gives_least_squares():
    X, Y = data(m=3)
    X = np.hstack([X, X])
    with pytest.warns(UserWarning, match="exhausted after 3 of 5"):
        ours = PLSRegression(5).fit(X, Y)
    assert_near(ours.predict(X), LinearRegression().fit(X, Y).predict(X))
    for scores in (ours.x_scores_, ours.y_scores_, *ours.transform(X, Y)):
        assert scores.shape == (60, 5) and not scores[:, 3:].any()


def test_fit_transform_gives_a_script_the_pair():
    X, Y = data()
    expected = create_reference(3).fit_transform(X, Y)
    ours = PLSRegression(3)
    for pair in (ours.fit_transform(X, Y), make_pipeline(ours).fit_transform(X, Y)):
        assert_near(pair, expected)
    pair[0][:] = 0
    assert_near(ours.x_scores_, expected[0])


@BOTH
@pytest.mark.parametrize("output", ["default", "pandas"])
def test_middle_of_a_pipeline(kind, output):
    X, Y = data()
    expected = kind(3).fit(X, Y).predict(X)
    for step in (kind(3), make_union(kind(3)), make_column_transformer((kind(3), slice(8)))):
        pipeline = make_pipeline(StandardScaler(), step, LinearRegression())
        assert_near(pipeline.set_output(transform=output).fit(X, Y).predict(X), expected)


@BOTH
@pytest.mark.parametrize("output", ["default", "pandas"])
def test_end_of_a_nested_pipeline(kind, output):
    X, Y = data()
    expected, inner = kind(3).fit(X, Y).predict(X), make_pipeline(StandardScaler(), kind(3))
    columns = make_column_transformer((inner, slice(8)))
    for step in (inner, make_pipeline(inner), make_union(inner), columns):
        pipeline = make_pipeline(clone(step), LinearRegression())
        assert_near(pipeline.set_output(transform=output).fit(X, Y).predict(X), expected)


@BOTH
@pytest.mark.parametrize("form", [np.asarray, list, pd.Series, pd.Categorical])
def test_text_labels_become_indicator_columns(kind, form):
    X, Y = data(l=3)
    labels, indicators = np.array(["a", "b", "c"])[X[:, :3].argmax(axis=1)], X[:, :3]
    indicators = indicators == indicators.max(axis=1, keepdims=True)
    pipeline = make_pipeline(make_pipeline(kind(3)), LogisticRegression()).fit(X, form(labels))
    ours, reference = pipeline[0][0], kind(3).fit(X, indicators)
    assert_near(ours.transform(X, labels), reference.transform(X, indicators))
    assert ours.score(X, labels) == pytest.approx(reference.score(X, indicators))
    assert pipeline.score(X, labels) > 0.8
    with pytest.raises(InputError, match="row 1 is not among the training labels"):
        ours.score(X[:2], ["a", "z"])
    for measurements in (["1", "2", "n/a"] * 20, [str(y).replace(".", ",") for y in Y[:, 0]]):
        with pytest.raises(InputError, match="is not a number"):
            ours.fit(X, measurements)


def test_grid_search_and_the_batched_folds_agree_with_scikit_learn():
    X, Y = data(l=1)
    grid = {"n_components": range(1, 7)}
    ours, reference = (
        model_selection.GridSearchCV(e, grid, scoring="neg_mean_squared_error").fit(X, Y)
        for e in (PLSRegression(), create_reference(2))
    )
    errors = -reference.cv_results_["mean_test_score"]
    assert_near(-ours.cv_results_["mean_test_score"], errors)
    batched = PLSRegressionCV(6, cv=5).fit(X, Y)
    assert_near(batched.rmsecv_[1:, 0] ** 2, errors)
    assert batched.n_components_ == reference.best_params_["n_components"]
    assert_same_fit(batched, reference.best_estimator_, X, Y)


GROUPS = np.arange(24) % 6
SHUFFLED = model_selection.KFold(4, shuffle=True, random_state=0)


@pytest.mark.parametrize(
    ("cv", "groups", "same_as"),
    [
        ("loo", None, model_selection.LeaveOneOut()),
        (model_selection.LeaveOneOut(), None, model_selection.LeaveOneOut()),
        (GROUPS, None, model_selection.PredefinedSplit(GROUPS)),
        (list("abcdef" * 4), None, model_selection.PredefinedSplit(GROUPS)),
        (3, GROUPS, model_selection.PredefinedSplit(GROUPS // 2)),
        (model_selection.LeaveOneGroupOut(), GROUPS, model_selection.PredefinedSplit(GROUPS)),
        (SHUFFLED, None, SHUFFLED),
        (list(SHUFFLED.split(GROUPS)), None, SHUFFLED),
        (SHUFFLED.split(GROUPS), None, SHUFFLED),
    ],
)
def test_ways_to_give_folds(cv, groups, same_as):
    X, Y = data(n=24, l=1)
    press = PLSRegressionCV(3, cv=cv).fit(X, Y, groups=groups).press_
    errors = model_selection.cross_val_predict(create_reference(3), X, Y, cv=same_as) - Y
    assert_near(press[3], (errors**2).sum(axis=0))


@pytest.mark.parametrize(
    "cv",
    [
        model_selection.TimeSeriesSplit(3),
        model_selection.RepeatedKFold(n_splits=2, n_repeats=3, random_state=0),
        model_selection.ShuffleSplit(4, train_size=0.5, test_size=0.2, random_state=0),
        model_selection.PredefinedSplit([0, 1, -1] * 20),
        [(np.arange(60), np.arange(5))],
    ],
    ids=lambda cv: type(cv).__name__,
)
def test_splits_that_are_no_partition_equal_refits(cv):
    X, Y = data(l=1)
    errors = [
        create_reference(3).fit(X[train], Y[train]).predict(X[test]) - Y[test]
        for train, test in model_selection.check_cv(cv).split(X)
    ]
    estimator = PLSRegressionCV(3, cv=cv).fit(X, Y)
    assert_near(estimator.rmsecv_[3] ** 2, np.mean(np.concatenate(errors) ** 2, axis=0))


def test_a_stratified_splitter_gets_the_text_labels():
    X, _ = data()
    labels, cv = np.repeat(["a", "b", "c"], 20), model_selection.StratifiedKFold(4)
    expected = PLSRegressionCV(3, cv=list(cv.split(X, labels))).fit(X, labels)
    assert_near(PLSRegressionCV(3, cv=cv).fit(X, labels).press_, expected.press_)


def test_a_split_beyond_the_rows_is_refused():
    with pytest.raises(InputError, match="test rows of split 0 include 60, but X has 60 rows"):
        PLSRegressionCV(cv=[(range(60), [60])]).fit(*data())


def test_no_useful_factor_predicts_the_mean():
    X, _ = data()
    ours = PLSRegressionCV().fit(X, np.full(60, 3.0))
    assert ours.n_components_ == 0
    assert_allclose(ours.predict(X), 3)
    assert_array_equal(ours.transform(X), np.zeros((60, 1)))


def test_weights_repeat_rows():
    X, Y = data()
    weights = np.arange(60) % 3
    ours = PLSRegression(3).fit(X, Y, sample_weight=weights)
    reference = create_reference(3).fit(X.repeat(weights, axis=0), Y.repeat(weights, axis=0))
    assert_near(ours.coef_, reference.coef_)
    assert_near(ours.y_scores_.repeat(weights, axis=0), reference.y_scores_)


@BOTH
def test_scores_outlive_x_and_follow_a_refit(kind):
    X, Y = data()
    ours = kind(3).fit(X[:30], Y[:30])
    assert ours.x_scores_.shape == ours.y_scores_.shape == (30, 3)
    reference, alive = create_reference(3).fit(X, Y), weakref.ref(X)
    gc.disable()  # X must go at once, and not wait in a cycle for the collector
    try:
        ours.fit(X, Y)
        X[:], Y[:] = 0, 0
        del X
        assert alive() is None
    finally:
        gc.enable()
    for estimator in (pickle.loads(pickle.dumps(ours)), ours):
        assert_near(estimator.x_scores_, reference.x_scores_)
        assert_near(estimator.y_scores_, reference.y_scores_)
    assert not hasattr(clone(ours), "x_scores_")


@pytest.mark.parametrize("form", [np.asarray, np.asfortranarray, pd.DataFrame])
def test_float32_x_is_not_copied(form):
    X = np.random.default_rng(0).random((40_000, 400), np.float32)
    y, size, X = X[:, 0] + X[:, 1], X.nbytes, form(X)
    estimator = PLSRegression()
    estimator.fit(X, y).predict(X)  # compiles the kernels, which takes memory of its own
    tracemalloc.start()
    estimator.fit(X, y).predict(X)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 0.9 * size


@pytest.mark.parametrize("estimator", [PLSRegression(3), PLSRegressionCV(3, cv=SHUFFLED)])
def test_cupy_arrays(cupy, estimator):
    X, Y = data()
    there = cupy.asarray(X), cupy.asarray(Y)
    ours, reference = clone(estimator).fit(*there), create_reference(3).fit(X, Y)
    scores = ours.transform(*there)
    results = [ours.predict(there[0]), *scores, *ours.inverse_transform(*scores)]
    scores = reference.transform(X, Y)
    expected = [reference.predict(X), *scores, *reference.inverse_transform(*scores)]
    for result, value in zip(results, expected, strict=True):
        assert_near(result.get(), value)
    assert ours.score(*there) == pytest.approx(reference.score(X, Y))
    pickled = pickle.dumps(ours)
    assert b"cupy" not in pickled
    assert_same_fit(pickle.loads(pickled), reference, X, Y)


def test_cupy_arrays_with_exhausted_x(cupy):
    X, Y = data(m=2)
    with pytest.warns(UserWarning, match="exhausted"):
        T, _ = PLSRegression(3).fit_transform(cupy.asarray(np.hstack([X, X])), Y)
    assert T.get().any(axis=0).tolist() == [True, True, False]


@BOTH
def test_bad_input_is_named(kind):
    X, Y = data()
    fitted, holed = kind(2).fit(X, Y), X.copy()
    holed[7, 3] = np.nan
    for call, message in [
        (lambda: kind().fit(sparse.csr_array(X), Y), r"X is sparse.*X\.toarray\(\)"),
        (lambda: fitted.predict(sparse.csr_matrix(X)), "X is sparse"),
        (lambda: kind().fit(holed, Y), "X at row 7, column 3 is NaN"),
        (lambda: fitted.predict(holed), "X at row 7, column 3 is NaN"),
        (lambda: fitted.transform(X, holed[:, 2:4]), "y at row 7, column 1 is NaN"),
        (lambda: fitted.inverse_transform(X), "X must have 2 columns"),
        (lambda: kind(scale="xy").fit(X, Y), "scale must be True or False"),
        (lambda: kind(0).fit(X, Y), "_components must be"),
        (lambda: kind(device="tpu").fit(X, Y), "device must be"),
        (lambda: PLSRegression(9).fit(X, Y), "upper bound is 8"),
    ]:
        with pytest.raises(InputError, match=message):
            call()
    with pytest.raises(TypeError, match="X is sparse"):
        kind().fit(sparse.coo_array(X), Y)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("n_components", [None, 2])
def test_check_estimator_of_the_classifier(n_components):
    results = estimator_checks.check_estimator(PLSClassifier(n_components), on_fail=None)
    assert len(results) > 50
    assert {r["check_name"]: r["exception"] for r in results if r["status"] == "failed"} == {}


@pytest.mark.parametrize("first_method", ["fit", "partial_fit"])
def test_partial_fit_equals_one_fit(first_method):
    (X, Y), weights = regression(0, n=90, l=2), np.resize([1, 2, 0], 90)
    estimator = getattr(PLSRegression(3), first_method)(X[:20], Y[:20], weights[:20])
    for rows in (slice(20, 21), slice(21, 90)):
        estimator = pickle.loads(pickle.dumps(estimator))
        estimator.partial_fit(X[rows], Y[rows], weights[rows])
    assert_allclose(estimator.coef_.T, Textbook(X, Y, 3, "xy", weights=weights).coefficients(3))
    assert_allclose(estimator.fit(X[:30], Y[:30]).coef_, PLSRegression(3).fit(X[:30], Y[:30]).coef_)


def test_partial_fit_says_what_it_cannot_do():
    x = np.linspace(0, 1, 900)
    X, y = x[:, None] ** np.arange(1, 11), np.sin(9 * x)
    with pytest.warns(UserWarning, match=r"only \d of 10 components exactly"):
        PLSRegression(10).partial_fit(X, y)
    with pytest.raises(ValueError, match="cannot continue from fit"):
        PLSRegression(2).fit(X, y).partial_fit(X, y)


@pytest.mark.parametrize("method", ["auto", "stream"])
def test_partial_fit_continues_from_a_fit_that_keeps_its_moments(method):
    (X, Y), weights = regression(0, n=900, l=2), np.resize([1, 2, 0], 900)
    estimator = PLSRegression(3, method=method, keep_moments=True)
    estimator = pickle.loads(pickle.dumps(estimator.fit(X[:800], Y[:800], weights[:800])))
    estimator.partial_fit(X[800:], Y[800:], weights[800:])
    assert_allclose(estimator.coef_.T, Textbook(X, Y, 3, "xy", weights=weights).coefficients(3))


def test_partial_fit_takes_text_labels_as_fit_does():
    X, labels = regression(0, n=90)[0], np.array(["b", "a"] * 30 + ["c"] * 30)
    expected = PLSRegression(3).fit(X, labels).coef_
    assert_allclose(PLSRegression(3).partial_fit(X, labels).coef_, expected)
    estimator = PLSRegression(3).partial_fit(X[:3], labels[:3], classes=["c", "a", "b"])
    assert_allclose(estimator.partial_fit(X[3:], labels[3:]).coef_, expected)
    with pytest.raises(ValueError, match="classes must be those of the first batch"):
        estimator.partial_fit(X, labels, classes=["a", "b"])
    with pytest.raises(ValueError, match="row 60 is not among the training labels: 'a', 'b'"):
        PLSRegression(3).partial_fit(X[:60], labels[:60]).partial_fit(X, labels)
