"""Each mistake gets an InputError that names its cause and place."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from gpu_ppls import InputError, cross_validate, fit, fit_classifier
from tests.launching import python
from tests.reference import regression

X, y = regression(0, n=12, m=4)
FRAME = pd.DataFrame(X, columns=list("abcd"))
MODEL = fit(X, y, 2)


def replace_value(array, index, value):
    array = array.copy()
    array[index] = value
    return array


MISTAKES = {
    "X has 12 rows, but y has 11": lambda: fit(X, y[1:], 2),
    "X has no rows": lambda: fit(X[:0], y[:0], 2),
    "X has no columns": lambda: fit(X[:, :0], y, 2),
    "y has no columns": lambda: fit(X, X[:, :0], 2),
    "at least 2 rows": lambda: fit(X[:1], y[:1], 1),
    r"its shape is \(12,\)": lambda: fit(y, y, 1),
    r"use X.reshape\(len\(X\), -1\)$": lambda: fit(X.reshape(12, 2, 2), y, 1),
    'is NaN\nRemove that row, or pass missing="nipals"': lambda: fit(
        replace_value(X, 3, np.nan), y, 2
    ),
    "use fit_classifier": lambda: fit(X, np.resize(["a", "b"], len(X)), 2),
    "some are fractional: for a measured response": lambda: fit_classifier(X, y),
    "y at row 3 is NaN": lambda: fit(X, replace_value(y, 3, np.nan), 2),
    "y at row 3, column 1 is infinite": lambda: fit(X, replace_value(X, (3, 1), np.inf), 2),
    "y must hold real numbers, not NoneType": lambda: fit(X, None, 2),
    "X at row 2, column 'b' is NaN": lambda: fit(FRAME.replace(X[2, 1], np.nan), y, 2),
    "X at row 0, column 'e' is not a number: oak": lambda: fit(FRAME.assign(e="oak"), y, 2),
    "X at row 5, column 0 is NaN": lambda: fit(np.ma.masked_equal(X, X[5, 0]), y, 2),
    "X must hold real numbers, not complex": lambda: fit(X + 1j, y, 2),
    "X is not a table of numbers": lambda: fit([[1, 2], [3]], [1, 2], 1),
    "X is sparse": lambda: fit(sparse.csr_array(X), y, 2),
    "n_components must be a whole number, 1 or more, not 0": lambda: fit(X, y, 0),
    "not 2.5": lambda: fit(X, y, 2.5),
    "n_components is None": lambda: fit(X, y, None),
    "scale must be one of none, x, xy, pareto, not True": lambda: fit(X, y, 2, scale=True),
    "method must be one of": lambda: fit(X, y, 2, method="nipals"),
    "device must be": lambda: fit(X, y, 2, device="gpu"),
    "comm must be": lambda: fit(X, y, 2, comm=4),
    "sample_weight at row 4 is negative": lambda: fit(
        X, y, 2, sample_weight=replace_value(y * 0 + 1, 4, -1)
    ),
    "each of X's 12 rows": lambda: fit(X, y, 2, sample_weight=[1, 2]),
    "2 rows whose weight is not zero": lambda: fit(X, y, 2, sample_weight=y * 0),
    "folds is 13, but there are only 12 rows": lambda: cross_validate(X, y, 2, folds=13),
    "folds is 3, but there are only 2 groups": lambda: cross_validate(
        X, y, 2, folds=3, groups=[1, 2] * 6
    ),
    "folds must be at least 2": lambda: cross_validate(X, y, 2, folds=1),
    "folds must be a count": lambda: cross_validate(X, y, 2, folds="all"),
    "at least 2 groups": lambda: cross_validate(X, y, 2, folds=["a"] * 12),
    "label of row 7 is missing": lambda: cross_validate(X, y, 2, folds=replace_value(y, 7, np.nan)),
    "no training rows": lambda: cross_validate(X, y, 2, folds=2, sample_weight=np.arange(12) < 6),
    "X has 3 columns, but the model has 4": lambda: MODEL.predict(X[:, 1:]),
    "X at row 9, column 3 is NaN": lambda: MODEL.predict(replace_value(X, (9, 3), np.nan)),
    "X at row 1, column 0 is infinite": lambda: MODEL.diagnostics(
        replace_value(X, (1, 0), np.inf), 0
    ),
    "from 0 to this model's 2, not 3": lambda: MODEL.coefficients(3),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistake(message):
    with pytest.raises(InputError, match=message):
        MISTAKES[message]()


def test_a_small_fit_loads_no_heavy_library():
    program = (
        "import sys, gpu_ppls;"
        "gpu_ppls.cross_validate([[1, 2], [2, 1], [4, 3]], [1, 2, 3], folds=3);"
        "print({'sklearn', 'matplotlib', 'cupy', 'numba', 'mpi4py', 'scipy'} & set(sys.modules))"
    )
    assert python("-c", program).stdout == "set()\n"
