"""`gpu-ppls predict` and `gpu-ppls show`."""

import io
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import gpu_ppls
from tests.reference import Textbook


@pytest.fixture
def fitted(run, table):
    run("fit data.csv -y fat -y water -k 4 -o m.npz")
    return Textbook(table.X, table.Y, 4)


def read(text):
    return pd.read_csv(io.StringIO(text))


def test_predictions_keep_ids_and_match_columns_by_name(run, table, fitted):
    table.frame[["id", *"fedcba"]].to_csv("new.csv", index=False)
    found = read(run("predict m.npz new.csv -k 2").out)
    assert list(found) == ["id", "fat", "water"]
    assert found["id"].tolist() == table.frame["id"].tolist()
    assert_allclose(found[["fat", "water"]], fitted.predict(table.X, 2))


def test_diagnostics_come_with_their_limits(run, table, fitted):
    assert run("predict m.npz data.csv --diagnostics -o out.csv").out == ""
    found, expected = pd.read_csv("out.csv"), gpu_ppls.load("m.npz").diagnostics(table.X)
    for name in ("T2", "Q", "T2_limit_95", "T2_limit_99", "Q_limit_95", "Q_limit_99"):
        assert_allclose(found[name], getattr(expected, name.lower()))


def test_a_missing_predictor_is_an_error_or_an_empty_row(run, table, fitted):
    table.frame.loc[5, "c"] = np.nan
    table.frame.to_csv("new.csv", index=False)
    Path("out.csv").write_text("earlier")
    error = run("predict m.npz new.csv -o out.csv", status=2).err
    assert all(part in error for part in ("line 7", "'c'", "--drop-missing"))
    assert Path("out.csv").read_text() == "earlier"
    expected = fitted.predict(table.X, 4)
    expected[5] = np.nan
    found = read(run("predict m.npz new.csv --drop-missing").out)
    assert_allclose(found[["fat", "water"]], expected)


def test_a_model_from_python_predicts_a_npy_file(run, table):
    model = gpu_ppls.fit(table.X, table.Y[:, 0], 3)
    model.save("m.npz")
    np.save("x.npy", table.X)
    assert_allclose(read(run("predict m.npz x.npy").out)["y"], model.predict(table.X))


def test_a_window_model_predicts_its_series(run):
    series = np.sin(np.arange(80) / 3)
    np.savetxt("series.txt", series)
    run("fit series.txt --window 4 --rows 50 -k 4")
    assert_allclose(
        read(run("predict series.model.npz series.txt").out)["y"], series[4:], atol=1e-9
    )


def test_show_repeats_the_summary_of_fit(run, table):
    at_fit = json.loads(run("fit data.csv -y fat --drop water --json").out)
    shown = json.loads(run("show data.model.npz --json").out)
    assert set(shown.pop("seconds")) <= set(at_fit["seconds"])
    assert shown == {name: at_fit[name] for name in shown}
    assert "<- chosen" in run("show data.model.npz").out


def test_show_writes_coefficients(run, table, fitted):
    run("show m.npz --coefficients b.csv")
    found = pd.read_csv("b.csv", index_col="predictor")
    assert found.index.tolist() == ["(intercept)", *"abcdef"]
    B = found[["fat", "water"]].to_numpy()
    assert_allclose(table.X @ B[1:] + B[0], fitted.predict(table.X, 4))
    assert (found["VIP"] ** 2).sum() == pytest.approx(6)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("predict m.npz data.csv -k 5", "this model's 4"),
        ("predict data.csv m.npz", "not a gpu-ppls model"),
        ("predict m.npz data.csv -o m.npz", "would replace the input"),
        ("show absent.npz", "cannot read absent.npz"),
        ("show m.npz --report m.npz", "would replace the input"),
    ],
)
def test_a_mistake_gets_one_line(run, fitted, line, message):
    error = run(line, status=2).err
    assert message in error
    assert error.count("\n") == 1
