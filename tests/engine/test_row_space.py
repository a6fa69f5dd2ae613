"""Wide data in the n coordinates of X X', against the textbook and plain refits."""

from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose

import gpu_ppls
from gpu_ppls.operators import RowSpaceOperator, StreamingOperator, row_space
from gpu_ppls.resampling.folds import FoldSpec
from tests.engine.plans import fit_with_plan
from tests.reference import Textbook, consecutive, refit_press, regression, relative_error


@pytest.fixture
def acceptances(monkeypatch):
    """Whether each attempt to factor X X' was accepted."""
    outcomes, factor = [], row_space.factor_row_gram

    def watched(*arguments):
        factored = factor(*arguments)
        outcomes.append(factored is not None)
        return factored

    monkeypatch.setattr(row_space, "factor_row_gram", watched)
    return outcomes


fit = partial(fit_with_plan, (RowSpaceOperator, StreamingOperator))


def replace_value(X, index, value):
    X = X.copy()
    X[index] = value
    return X


# name: (from plain X, whether X X' can be exact)
KINDS = {
    "plain": (lambda X: X, True),
    "float32, Fortran": (lambda X: np.asfortranarray(X, np.float32), True),
    "integers": (lambda X: (10 * X).astype(np.int16), True),
    "a huge mean": (lambda X: X + 1e6, True),
    "tiny units": (lambda X: X * 1e-9, True),
    "unlike units": (lambda X: X * np.resize([1e-6, 1e6], X.shape[1]), True),
    "constant columns": (lambda X: replace_value(X, np.s_[:, ::3], 0.1), True),
    "a huge row": (lambda X: replace_value(X, 7, X[7] * 1e6), True),
    "a repeated row": (lambda X: replace_value(X, 7, X[2]), True),
    "three rows alike, with signed zeros": (
        lambda X: replace_value(X, [0, 5, 13], [[0], [-0.0], [0]]),
        True,
    ),
    "a row nearly repeated": (lambda X: replace_value(X, 7, X[2] + 1e-6 * X[7]), False),
}


@pytest.mark.parametrize(("l", "scale"), [(1, "none"), (3, "x"), (3, "xy")])
@pytest.mark.parametrize("kind", KINDS)
def test_fit(device, acceptances, kind, l, scale):
    (make, exact), (X, Y) = KINDS[kind], regression(0, n=14, m=90, l=l)
    X = make(X)
    model, expected = fit(X, Y, 5, scale=scale, device=device), Textbook(X, Y, 5, scale)
    assert acceptances == [exact]
    assert not model.run.notes
    for k in (1, 5):
        assert relative_error(model.predict(X, k).reshape(14, l), expected.predict(X, k)) < 1e-8
    W, P, _ = (np.array(vectors, float).T for vectors in zip(*expected.factors, strict=True))
    assert relative_error(model.weights, W) < 1e-7
    if kind != "a huge row":  # its rounding is in the later loadings by any method
        assert relative_error(model.loadings, P) < 1e-7
        assert relative_error(model.transform(X), expected.apply(X, 5)[1]) < 1e-7


@pytest.mark.parametrize("count", [4, 14])
@pytest.mark.parametrize("kind", KINDS)
def test_press(device, acceptances, kind, count):
    (make, exact), (X, Y) = KINDS[kind], regression(1, n=14, m=90, l=2)
    X = make(X)
    cv = fit(X, Y, 6, folds=FoldSpec(count), device=device).validation
    assert acceptances == [exact]
    assert_allclose(cv.press, refit_press(X, Y, 6, consecutive(14, count)), rtol=1e-7)


def test_weights_equal_repeated_rows(device, acceptances):
    (X, y), weights = regression(2, n=12, m=70), np.resize([2, 0, 1, 3], 12)
    model = fit(X, y, 4, sample_weight=weights, scale="x", device=device)
    expected = Textbook(X.repeat(weights, axis=0), y.repeat(weights), 4, "x")
    assert acceptances == [True]
    assert relative_error(model.coefficients(), expected.coefficients(4)) < 1e-9


def test_a_constant_response_has_no_factors(device, acceptances):
    X, _ = regression(3, n=8, m=40)
    model = fit(X, np.full(8, 2.5), 3, device=device)
    assert acceptances == [True]
    assert model.n_components == 0
    assert (model.predict(X) == 2.5).all()


def test_the_rounding_of_a_huge_mean_is_no_factor(device, acceptances):
    rng = np.random.default_rng(6)
    X = rng.standard_normal((20, 3)) @ rng.standard_normal((3, 120)) + 1e13
    assert fit(X, rng.standard_normal(20), 10, device=device).n_components == 3


def test_a_bad_value_is_named(device, acceptances):
    X, y = regression(4, n=8, m=40)
    with pytest.raises(gpu_ppls.InputError, match="row 5, column 31 is NaN"):
        fit(replace_value(X, (5, 31), np.nan), y, 3, device=device)


@pytest.mark.parametrize(
    ("options", "expected"), [({}, [True]), ({"scale": "x"}, []), ({"method": "stream"}, [])]
)
def test_auto_takes_it_for_wide_folds_that_share_their_scaling(acceptances, options, expected):
    rng = np.random.default_rng(5)
    X = rng.standard_normal((80, 4000))
    y = X[:, :50].sum(axis=1)
    cv = gpu_ppls.cross_validate(X, y, 3, folds=20, device="cpu", **options)
    assert acceptances == expected
    plain = refit_press(X, y, 3, consecutive(80, 20), scale=options.get("scale", "none"))
    assert_allclose(cv.press, plain, rtol=1e-9)
