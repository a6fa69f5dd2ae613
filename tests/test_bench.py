"""The benchmarks' own answers are right, so that the errors they report mean something."""

import numpy as np
import pytest

from bench.problems import compute_exact_coefficients, create_mixtures
from tests.reference import Textbook, consecutive, refit_press, relative_error


@pytest.mark.parametrize(("l", "scale"), [(1, "none"), (3, "xy")])
@pytest.mark.parametrize("k", [4, 12])
def test_the_exact_answer(l, scale, k):
    X, Y = create_mixtures(80, 12, l)
    expected = Textbook(X, Y, k, scale).coefficients(k)
    assert relative_error(compute_exact_coefficients(X, Y, k, scale == "xy"), expected) < 1e-10


def test_the_peers_are_asked_the_same_question():
    pytest.importorskip("ikpls")
    from bench import dpls, fits, validation

    X, Y = create_mixtures(40, 50, 2)
    for fit in fits.list_ikpls_settings(X, Y, 3, True).values():
        found = fits.get_ikpls_coefficients(fit(), 3, True)
        assert relative_error(found, Textbook(X, Y, 3, "xy").coefficients(3)) < 1e-9
    labels = consecutive(40, 10)
    press = refit_press(X, Y, 3, labels)
    settings = validation.list_ikpls_settings(X, Y, 3, labels)
    for name in ("fast, n_jobs=1", "plain, n_jobs=1"):
        assert relative_error(settings[name](), press[1:]) < 1e-9
    np.testing.assert_allclose(dpls.compute_nipals_press(X, Y, 3), press.sum(axis=1), rtol=0.02)
