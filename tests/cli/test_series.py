"""Forecasts, lags and monitoring on the command line."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import gpu_ppls
from tests.cli.outputs import parse_csv, parse_json
from tests.cli.spectra import assert_rejected


def test_two_sinusoids_are_forecast(run_on_ranks, run):
    values = np.sin(0.3 * np.arange(320)) + 0.5 * np.cos(0.07 * np.arange(320))
    days = pd.date_range("2024-01-01", periods=320).strftime("%Y-%m-%d")
    pd.DataFrame({"date": days, "level": values})[:300].to_csv("series.csv", index=False)
    run("fit series.csv -y level --window 24 -o m.npz")
    found = parse_csv(run_on_ranks("predict m.npz series.csv --horizon 20"))
    assert found["date"].tolist() == days[300:].tolist()
    assert_allclose(found.level, values[300:], atol=1e-6)
    assert_rejected(run, "predict m.npz series.csv --horizon 2 --scores", "--scores")


def test_a_delayed_sensor_is_recovered(run_on_ranks, run):
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(400, 3)), columns=list("abc"))
    frame["out"] = np.roll(frame.b, 3)
    frame.to_csv("data.csv", index=False)
    summary = parse_json(run_on_ranks("fit data.csv -y out --lags 4 -o m.npz --json"))
    assert summary["validation"] == "10 forward folds"
    model = gpu_ppls.load("m.npz")
    expected = [name == "b[t-3]" for name in model.x_names]
    assert_allclose(model.coefficients()[:, 0], expected, atol=1e-7)
    assert_allclose(parse_csv(run("predict m.npz data.csv")).out, frame.out[4:], atol=1e-6)
    found = parse_json(run("evaluate m.npz data.csv --json"))
    assert found["rmse"][0] < 1e-6
    assert_allclose(found["baseline_rmse"], np.sqrt(np.mean(np.diff(frame.out)[3:] ** 2)))
    assert_rejected(run, "predict m.npz data.csv --horizon 2", "lagged predictors")


def test_a_random_walk_does_not_look_good(run):
    steps = np.random.default_rng(0).normal(size=1105)
    np.savetxt("walk.txt", steps.cumsum())
    shown = " ".join(run("fit walk.txt --window 5 --jackknife").out.split())
    baseline = np.sqrt(np.mean(steps[105:] ** 2))
    assert f"same as the last value: RMSECV {baseline:.5g}. The model is no better" in shown
    shown = " ".join(run("fit walk.txt --window 5 -k 5").out.split())
    assert "The model is barely better" in shown


def test_a_faulty_sensor_has_the_largest_contribution(run_on_ranks, run, shared):
    frame = pd.read_csv(shared / "gas_turbine.csv", nrows=3000).drop(columns="CO")
    frame.to_csv("normal.csv", index=False)
    run("fit normal.csv -y NOX -k 3 --scale x -o m.npz")
    sensors = list(frame)[:-1]
    faulty = frame[1000 : 1000 + len(sensors)].copy()
    faulty[sensors] += 15 * np.diag(frame[sensors].std())
    faulty.to_csv("faulty.csv", index=False)
    result = run_on_ranks("predict m.npz faulty.csv --diagnostics --contributions c.csv")
    assert parse_csv(result).alarm.all()
    largest = pd.read_csv("c.csv").filter(like="Q_").idxmax(axis=1)
    assert largest.tolist() == [f"Q_{name}" for name in sensors]


def test_overlapping_exports_are_put_in_time_order(run_on_ranks, run):
    times = pd.date_range("2024-01-01", periods=202, freq="h").astype(str)
    frame = pd.DataFrame({"time": times, "level": np.sin(0.3 * np.arange(202))})
    frame[:200].to_csv("all.csv", index=False)
    frame[:103].to_csv("earlier.csv", index=False)
    frame[100:200].to_csv("later.csv", index=False)
    run("fit all.csv -y level --window 4 -k 2 -o m.npz")
    found = parse_csv(run_on_ranks("predict m.npz later.csv earlier.csv --horizon 2"))
    assert found["time"].tolist() == times[200:].tolist()
    assert_allclose(found.level, frame.level[200:], atol=1e-6)


def test_lags_refuse_steps_that_would_mix_rows(run, table):
    for step in ("snv", "msc", "normalize"):
        assert_rejected(run, f"fit data.csv -y fat --lags 2 --preprocess {step}", step, "--lags 2")
    run("fit data.csv -y fat --lags 0 --preprocess snv -k 2")


def test_a_hyphen_is_not_a_file_name(run, table, tmp_path):
    run("fit data.csv -y fat -k 2 -o m.npz")
    assert_rejected(run, "predict m.npz data.csv --contributions -", "--contributions")
    assert_rejected(run, "fit data.csv -y fat --cv-predictions -", "--cv-predictions")
    assert_rejected(run, "fit data.csv -y fat -o -", "-o needs a file name")
    assert not (tmp_path / "-").exists()


def test_added_columns_have_distinct_names(run, table):
    table.frame.rename(columns={"fat": "Q"}).to_csv("data.csv", index=False)
    run("fit data.csv -y Q -x a:f -k 2 -o m.npz")
    found, model = parse_csv(run("predict m.npz data.csv --diagnostics")), gpu_ppls.load("m.npz")
    assert_allclose(found["Q"], model.predict(table.X))
    assert_allclose(found["Q (2)"], model.diagnostics(table.X).q)


def test_laboratory_values_of_some_times(run_on_ranks, run):
    times = pd.date_range("2024-01-01", periods=200, freq="h", name="time")
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(200, 2)), times, ["a", "b"])
    frame.to_csv("sensors.csv")
    frame.b.shift(2).rename("purity")[8::8].to_csv("lab.csv")
    command = "fit sensors.csv --y-file lab.csv --lags 2 -k 6 -o m.npz --json"
    assert_rejected(run, command, "176 id(s)", "--drop-missing")
    summary = parse_json(run_on_ranks(f"{command} --drop-missing"))
    assert (summary["n_samples"], summary["rows_left_out"]) == (24, {"missing response": 174})
    assert_allclose(gpu_ppls.load("m.npz").coefficients()[:, 0], np.eye(6)[1], atol=1e-7)
    frame.b.shift(freq="min").rename("purity").to_csv("lab.csv")
    assert_rejected(run, f"{command} --drop-missing", "200 id(s)")


@pytest.mark.parametrize("options", ["-x a:f", "--window 2"])
def test_evaluate_compares_with_the_named_column(run, table, options):
    run(f"fit data.csv -y fat {options} -k 2 -o m.npz")
    table.frame.assign(fat=table.frame.water).to_csv("renamed.csv", index=False)
    expected = parse_json(run("evaluate m.npz renamed.csv --json"))["rmse"]
    assert parse_json(run("evaluate m.npz data.csv -y water --json"))["rmse"] == expected
    assert_rejected(run, "evaluate m.npz data.csv -y ash", "'ash'")


@pytest.mark.parametrize("has_matrix", [False, True])
def test_a_netcdf_series_has_dates(run_on_ranks, run, has_matrix):
    times = pd.date_range("2024-01-01", periods=102, freq="h", name="time", unit="ns")
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(102, 2)), times, ["a", "b"])
    frame["level"] = np.sin(0.3 * np.arange(102))
    dataset = frame[99::-1].to_xarray()
    if has_matrix:
        dataset = dataset[["level"]].assign(X=dataset[["a", "b"]].to_dataarray("sensor").T)
    units = "nanoseconds since 1970-01-01" if has_matrix else "hours since 2024-01-01"
    dataset.to_netcdf("a.nc", encoding={"time": {"units": units}})
    frame[:100].to_csv("a.csv")
    run("fit a.csv -y level --lags 1 -k 2 -o expected.npz")
    run_on_ranks("fit a.nc -y level --lags 1 -k 2 -o m.npz")
    model, expected = gpu_ppls.load("m.npz"), gpu_ppls.load("expected.npz")
    assert model.x_names == expected.x_names
    assert_allclose(model.coefficients(), expected.coefficients())
    summary = parse_json(run("fit a.nc --y-sheet level --lags 1 -k 2 -o m.npz --json"))
    assert summary["predictors"] == expected.x_names and "a" not in summary["set_aside"]
    run("fit a.nc -y level --window 4 -k 2 -o m.npz")
    found = parse_csv(run("predict m.npz a.nc --horizon 2"))
    assert found["time"].tolist() == times[100:].astype(str).tolist()
    assert_allclose(found.level, frame.level[100:], atol=1e-6)


def test_control_charts_need_no_responses(run_on_ranks, run, table):
    run("fit data.csv -y fat -x a:f -k 2 -o m.npz")
    sensors = table.frame.drop(columns="fat")
    sensors.loc[7, "c"] += 50
    sensors.loc[9, "a"] = np.nan
    sensors.to_csv("today.csv", index=False)
    assert_rejected(run, "evaluate m.npz today.csv", "'fat'")
    command = "evaluate m.npz today.csv --report today.html --drop-missing"
    result = run_on_ranks(f"{command} --json")
    alarms = parse_csv(run("predict m.npz today.csv --diagnostics --drop-missing")).alarm
    assert alarms[7] and parse_json(result)["n_alarms"] == alarms.sum()
    assert "rmse" not in parse_json(result) and "no metrics" in result.err
    assert all(text in Path("today.html").read_text() for text in ("Control charts", "s7"))
    assert "beyond the 99% limits" in run(command).out
