"""Column labels and indexes are honoured, or the input is refused."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose

from gpu_ppls import InputError, cross_validate, fit, load
from gpu_ppls.sklearn import PLSRegression, PLSRegressionCV
from tests.launching import python
from tests.reference import Textbook, regression

X, y = regression(0, n=30, m=4)
EXPECTED = Textbook(X, y, 2).predict(X, 2).astype(float).ravel()
IDS = pd.Index([f"s{row}" for row in range(30)])
GROUPS = np.arange(30) % 5
LABELS = {
    "integers": [900, 902, 904, 906],
    "range": pd.RangeIndex(900, 908, 2),
    "floats": [0.5, 1.0, 1.5, 2e-7],
    "mixed": ["a", 1, 2.5, None],
    "dates": pd.date_range("2020-01-01", periods=4),
    "levels": pd.MultiIndex.from_product([["a", "b"], [1, 2]]),
    "attributes": ["column_names", "schema", "name", "index"],
    "permuted default": [3, 2, 1, 0],
}


class PolarsLikeTable:
    def __init__(self, frame):
        self.frame, self.columns = frame, list(frame.columns)

    def __getitem__(self, names):
        return PolarsLikeTable(self.frame[names])

    def __array__(self, dtype=None, copy=None):
        return self.frame.to_numpy(dtype)


@pytest.mark.parametrize("kind", LABELS)
def test_column_labels_of_any_type_are_matched(kind, tmp_path):
    frame = pd.DataFrame(X, columns=LABELS[kind])
    fit(frame, y, 2).save(tmp_path / "m.npz")
    model = load(tmp_path / "m.npz")
    for table in (frame, frame.iloc[:, ::-1], X):
        assert_allclose(model.predict(table), EXPECTED)
    assert_allclose(model.diagnostics(frame.iloc[:, ::-1]).q, model.diagnostics(X).q)
    with pytest.raises(InputError, match="X lacks"):
        model.predict(pd.DataFrame(X, columns=[1000, 1002, 1004, 1006]))


@pytest.mark.parametrize("convert", [pa.table, pa.RecordBatch.from_pandas, PolarsLikeTable])
def test_other_tables_are_matched(convert):
    frame = pd.DataFrame(X, IDS, list("abcd"))
    model = fit(convert(frame), y, 2)
    assert model.x_names == list("abcd")
    assert_allclose(model.predict(convert(frame.iloc[:, ::-1].assign(note="text"))), EXPECTED)


@pytest.mark.parametrize("template", ["{}", "{}.0", "X{}"])
def test_names_match_as_on_the_command_line(template):
    frame = pd.DataFrame(X, columns=LABELS["integers"])
    renamed = frame.rename(columns=template.format).iloc[:, ::-1]
    assert_allclose(fit(frame, y, 2).predict(renamed), EXPECTED)


def test_default_column_labels_are_positions():
    default, named = pd.DataFrame(X), pd.DataFrame(X, columns=LABELS["integers"])
    model = fit(default, y, 2)
    assert model.x_names is None
    assert_allclose(model.predict(named), EXPECTED)
    assert_allclose(fit(named, y, 2).predict(default), EXPECTED)
    with pytest.raises(InputError, match="in another order"):
        model.predict(default.iloc[:, ::-1])


def test_repeated_column_labels_match_only_in_the_same_order():
    frame = pd.DataFrame(X, columns=[7, 8, 8, 9])
    model = fit(frame, y, 2)
    assert_allclose(model.predict(frame), EXPECTED)
    with pytest.raises(InputError, match="several columns named '8'"):
        model.predict(frame.iloc[:, ::-1])


@pytest.mark.parametrize("name", ["y", "sample_weight", "groups", "folds"])
@pytest.mark.parametrize("convert", [pd.DataFrame, pa.table])
@pytest.mark.parametrize(
    "index", [IDS, pd.RangeIndex(30), pd.MultiIndex.from_arrays([GROUPS, IDS])]
)
def test_a_permuted_index_is_refused(name, convert, index):
    table = convert(pd.DataFrame(X, index, list("abcd")))
    series = pd.Series(y if name == "y" else GROUPS + 1, index)
    arguments = {"y": y, "folds": 5}
    expected = cross_validate(X, **arguments | {name: series.to_numpy()}).press
    assert_allclose(cross_validate(table, **arguments | {name: series}).press, expected)
    with pytest.raises(InputError, match=f"indexes of X and {name} differ, first at row 0"):
        cross_validate(table, **arguments | {name: series[::-1]})


def test_indexes_are_compared_without_one_on_x():
    with pytest.raises(InputError, match="indexes of y and sample_weight"):
        fit(X, pd.Series(y, IDS), 2, sample_weight=pd.Series(1.0, IDS + "b"))


@pytest.mark.parametrize("index", [IDS, np.arange(30) * 2, pd.date_range("2020", periods=30)])
def test_a_default_index_pairs_by_position(index):
    assert_allclose(fit(pd.DataFrame(X, index), pd.Series(y), 2).predict(X), EXPECTED)


def test_the_estimators_ignore_indexes():
    tables = pd.DataFrame(X, IDS), pd.Series(y, IDS[::-1]), pd.Series(1.0, IDS)
    assert_allclose(PLSRegression(scale=False).fit(*tables).predict(X), EXPECTED)
    labels, expected = pd.Series(GROUPS, IDS), PLSRegressionCV(cv=GROUPS).fit(X, y).press_
    assert_allclose(PLSRegressionCV(cv=labels).fit(*tables).press_, expected)
    assert_allclose(PLSRegressionCV(cv=5).fit(*tables, groups=labels).press_, expected)


RANK_PROGRAM = """
import pandas as pd, pytest
from mpi4py import MPI
from gpu_ppls import InputError, fit
from tests.reference import regression

comm = MPI.COMM_WORLD
X, y = regression(0, n=30, m=4)
frame, series = pd.DataFrame(X, columns=[900, 902, 904, 906]), pd.Series(y)
rows = slice(10 * comm.rank, 10 * comm.rank + 10)
model = fit(frame.set_axis(frame.index.map("s{}".format))[rows], series[rows], 2, comm=comm)
assert model.predict(frame.iloc[:, ::-1]) == pytest.approx(fit(X, y, 2).predict(X))
with pytest.raises(InputError, match="indexes of X and y differ"):
    fit(frame[rows], series[::-1][rows], 2, comm=comm)
with pytest.raises(InputError, match="disagree on the names of X's columns"):
    fit(frame.iloc[rows, :: -1 if comm.rank == 2 else 1], y[rows], 2, comm=comm)
"""


def test_labels_over_ranks():
    process = python("-m", "mpi4py", "-c", RANK_PROGRAM, ranks=3)
    assert process.returncode == 0, process.stderr
