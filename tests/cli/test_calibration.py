"""Preprocessing, test sets, missing cells, and the optional outputs of `predict` and `show`."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.signal import savgol_filter

import gpu_ppls
from tests.cli.outputs import parse_csv, parse_json
from tests.cli.spectra import assert_rejected
from tests.reference import Textbook, regression

FIT = "fit data.csv -y fat --drop water -o m.npz --json"


def test_preprocessing_a_range_an_exclusion_and_a_test_set(run_on_ranks, run):
    X, y = regression(1, n=60, m=30)
    frame = pd.DataFrame(X, columns=range(900, 960, 2)).assign(fat=y, w=1)
    frame.index = pd.Index([f"s{row}" for row in range(60)], name="id")
    frame[:45].to_csv("train.csv")
    frame[45:].drop(columns="w").to_csv("test.csv")
    steps = "--preprocess snv --preprocess savgol:5:2:1 -x 904:950 --exclude s0 --weights w"
    line = f"fit train.csv -y fat -k 3 {steps} --test test.csv -o m.npz --json"
    found = parse_json(run_on_ranks(line))
    Z = X[:, 2:26]
    Z = savgol_filter((Z - Z.mean(1, keepdims=True)) / Z.std(1, ddof=1, keepdims=True), 5, 2, 1)
    predicted = Textbook(Z[1:45], y[1:45], 3).predict(Z[45:], 3).ravel()
    errors, metrics = y[45:].ravel() - predicted, found["test_metrics"]
    assert found["rows_left_out"] == {"excluded": 1}
    assert_allclose(metrics["rmse"], np.sqrt(np.mean(errors**2)))
    assert_allclose(metrics["bias"], errors.mean())
    evaluated = parse_json(run_on_ranks("evaluate m.npz test.csv --json"))
    for name in ("rmse", "bias", "sep", "slope", "rpd", "r2", "n_samples", "n_alarms"):
        assert_allclose(evaluated[name], metrics[name])
    assert_allclose(parse_csv(run("predict m.npz test.csv")).fat, predicted)

    frame.iloc[50, :30] = 1
    frame[45:].to_csv("test.csv")
    assert_rejected(run, "predict m.npz test.csv", "test.csv", "line 7", "snv")


def test_evaluate_takes_a_response_file_and_writes_a_report(run, table):
    run(f"{FIT} -k 3 --scale pareto --report fit.html")
    model = gpu_ppls.load("m.npz")
    assert_allclose(model.solution.x_scale**2, table.X.std(axis=0, ddof=1))
    table.frame[["id", *"abcdef"]].to_csv("x.csv", index=False)
    table.frame[["id", "fat"]][::-1].to_csv("y.csv", index=False)
    shown = run("evaluate m.npz x.csv --y-file y.csv -k 2 --report r.html").out
    assert f"RMSEP {model.rmse(2)[0]:.5g}" in shown
    assert "<svg" in Path("r.html").read_text("utf-8") and Path("fit.html").exists()
    assert_rejected(run, "evaluate m.npz x.csv", "fat")
    table.frame.assign(fat=1).to_csv("constant.csv", index=False)
    assert parse_json(run("evaluate m.npz constant.csv --json"))["r2"] == [None]


@pytest.mark.parametrize("device", ["--cpu", "--device 0"])
def test_optional_columns_equal_the_python_methods(run, table, request, device):
    if device != "--cpu":
        request.getfixturevalue("cupy")
    run(f"{FIT} --cv 5 --scale x --preprocess detrend:0")
    model, X = gpu_ppls.load("m.npz"), table.X.copy()
    X[3, 2] += 100
    table.frame.assign(c=X[:, 2]).to_csv("new.csv", index=False)
    options = f"-k 2 --scores --opls --interval 0.9 --diagnostics --contributions c.csv {device}"
    result = run(f"predict m.npz new.csv {options}")
    found, diagnostics = parse_csv(result), model.diagnostics(X, 2)
    assert_allclose(found[["fat_low", "fat_high"]].T, model.predict_interval(X, 0.9, 2))
    assert_allclose(found[["t1", "t2"]], model.transform(X, 2))
    assert_allclose(found[["t_predictive", "t_orthogonal1"]], model.compute_opls(2).transform(X))
    assert found.alarm.tolist() == diagnostics.outliers.tolist() and found.alarm[3]
    assert f"{found.alarm.sum()} of 40 rows lie beyond the model's 99%" in result.err
    contributions = pd.read_csv("c.csv", index_col="id")
    assert_allclose(contributions.filter(like="T2_").sum(axis=1), diagnostics.t2)
    assert_allclose(contributions.filter(like="Q_").sum(axis=1), diagnostics.q)


def test_missing_cells(run_on_ranks, run, table):
    X = table.X[:, :5].copy()
    X[[1, 7, 30], [0, 2, 4]] = np.nan
    frame = table.frame.assign(**dict(zip("abcde", X.T, strict=True)))
    frame.loc[10:, "f"] = np.nan
    frame.to_csv("data.csv", index=False, na_rep="lost")
    run_on_ranks(f"{FIT} -k 2 --missing nipals --max-missing 0.5 --na-values lost")
    expected = gpu_ppls.fit(X, table.Y[:, 0], 2, missing="nipals")
    assert_allclose(
        parse_csv(run("predict m.npz data.csv --na-values lost")).fat, expected.predict(X)
    )
    found = parse_json(run("evaluate m.npz data.csv --na-values lost --json"))
    assert_allclose(found["rmse"], expected.compute_metrics(X, table.Y[:, 0]).rmse)

    frame.loc[4, list("abcde")] = np.nan
    frame.to_csv("data.csv", index=False)
    assert_rejected(run, "predict m.npz data.csv", "line 6")
    found = parse_csv(run("predict m.npz data.csv --drop-missing --diagnostics"))
    assert found.index[found.fat.isna()].tolist() == found.index[found.alarm.isna()].tolist() == [4]


def test_a_missing_value_in_a_binary_file_gets_remedies(run_on_ranks, table):
    table.X[35, 2] = np.nan
    np.save("x.npy", table.X)
    np.save("y.npy", table.Y)
    [line] = run_on_ranks("fit x.npy --y-file y.npy -k 2", 2).err.splitlines()
    assert all(text in line for text in ("x.npy", "36", "--drop-missing", "--missing nipals"))


def test_drop_missing_with_every_row_missing(run, table):
    run(f"{FIT} -k 2 --preprocess snv")
    table.frame[:3].assign(a=np.nan).to_csv("new.csv", index=False)
    assert parse_csv(run("predict m.npz new.csv --drop-missing --scores")).fat.isna().all()


def test_show_writes_the_selectivity_ratio_and_opls_on_request(run, table):
    run(f"{FIT} -k 3")
    model = gpu_ppls.load("m.npz")
    run("show m.npz --coefficients plain.csv --opls opls.csv")
    run("show m.npz --coefficients ratio.csv --selectivity-ratio")
    assert list(pd.read_csv("plain.csv")) == ["predictor", "fat", "VIP"]
    ratio = pd.read_csv("ratio.csv")[["fat_selectivity_ratio"]][1:]
    assert_allclose(ratio, model.compute_selectivity_ratio())
    found, opls = pd.read_csv("opls.csv"), model.compute_opls()
    assert_allclose(found.weight_predictive, opls.weights)
    assert_allclose(found.filter(like="loading_orthogonal"), opls.orthogonal_loadings)
    assert_rejected(run, "show m.npz --selectivity-ratio", "--coefficients")
    assert_rejected(run, "predict m.npz data.csv --interval 0.9", "not validated")
    assert_rejected(run, "predict m.npz data.csv --interval 95", "between 0 and 1")
