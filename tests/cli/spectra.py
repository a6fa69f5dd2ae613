"""Small tables of spectra, and assertions on the models that their variants must give."""

import io
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.testing import assert_allclose

import gpu_ppls
from tests.reference import Textbook

WAVELENGTHS = [str(wavelength) for wavelength in range(1000, 1048, 2)]
_random = np.random.default_rng(7)
_LOADINGS, _COEFFICIENTS = 0.05 * _random.normal(size=(2, 24)), 10 * _random.normal(size=24)


def make_table(row_count=30):
    scores, noise = _random.normal(size=(row_count, 2)), _random.normal(size=(row_count, 24))
    values = (0.5 + scores @ _LOADINGS + 0.002 * noise).round(4)
    ids = pd.Index([f"s{row + 1}" for row in range(row_count)], name="id")
    table = pd.DataFrame(values, ids, WAVELENGTHS)
    fat = 20 + values @ _COEFFICIENTS + 0.1 * _random.normal(size=row_count)
    table.insert(0, "fat", fat.round(2))
    return table


BASE, TEST = make_table(), make_table()
X, Y = BASE[WAVELENGTHS], BASE[["fat"]]
REFERENCE = Textbook(X.to_numpy(), BASE.fat.to_numpy(), 2)


def write_lines(name, lines):
    Path(name).write_text("\n".join(lines) + "\n", "utf-8")


def assert_model(run, arguments, table=BASE):
    """Assert that `fit ARGUMENTS -k 2` gives the model of `table`."""
    result = run(f"fit {arguments} -k 2 -o m.npz")
    expected = Textbook(table[WAVELENGTHS].to_numpy(), table.fat.to_numpy(), 2).coefficients(2)
    assert_allclose(gpu_ppls.load("m.npz").coefficients(), expected, rtol=1e-6)
    return result


def assert_rejected(run, line, *phrases):
    error = run(line, status=2).err
    assert error.count("\n") == 1, error
    assert all(phrase in error for phrase in phrases), error
    return error


def assert_predictions(run, arguments, values=X):
    """Assert that the model of BASE predicts `values`, in order, from `predict ARGUMENTS`."""
    BASE.to_csv("base.csv")
    assert_model(run, "base.csv -y fat")
    result = run(f"predict m.npz {arguments}")
    expected = REFERENCE.predict(np.asarray(values), 2).astype(float).ravel()
    assert_allclose(pd.read_csv(io.StringIO(result.out))["fat"], expected)
    return result
