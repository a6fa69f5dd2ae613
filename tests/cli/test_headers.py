"""Tell the header, further axes and units from samples, and a row index from a predictor."""

import json

import numpy as np
import pandas as pd
import pytest

from tests.cli.spectra import (
    BASE,
    WAVELENGTHS,
    X,
    Y,
    assert_model,
    assert_predictions,
    assert_rejected,
    write_lines,
)

WAVENUMBERS = ",".join(f"{1e7 / int(name):.1f}" for name in WAVELENGTHS)
PIXELS = ",".join(map(str, range(24)))


def write_below_header(name, table, *lines, index=True):
    header, *rows = table.to_csv(index=index).splitlines()
    write_lines(name, [header, *lines, *rows])


@pytest.mark.parametrize(
    "lines",
    [
        [f"Wavenumber,{WAVENUMBERS}"],
        [f",{WAVENUMBERS}"],
        [f"Wellenzahl,{WAVENUMBERS}"],
        [f"Pixel,{PIXELS}", f"cm-1,{WAVENUMBERS}", ",AU" * 24],
    ],
)
def test_a_second_axis_is_no_sample(run, lines):
    write_below_header("x.csv", X, *lines)
    note = f"skipped {len(lines)} line(s)"
    assert note in assert_predictions(run, "x.csv").err
    Y.to_csv("y.csv")
    assert_model(run, "x.csv --y-file y.csv")


def test_a_second_axis_without_ids_or_above_one_sample(run):
    write_below_header("x.csv", X, WAVENUMBERS, index=False)
    assert_predictions(run, "x.csv")
    write_below_header("x.csv", X[:1], f"Wavenumber,{WAVENUMBERS}")
    assert_predictions(run, "x.csv", X[:1])


def test_an_outlying_first_sample_is_kept(run):
    for table in (X.copy(), X.cumsum(axis=1)):
        table.iloc[0] *= 100
        table.to_csv("x.csv")
        assert_predictions(run, "x.csv", table)


def write_counter_table(counter, width=1):
    noise = np.random.default_rng(0).normal(size=(len(counter), width))
    np.savetxt("a.csv", np.c_[counter, noise, counter + noise[:, 0]], delimiter=",", fmt="%.12g")


@pytest.mark.parametrize(
    ("period", "row_count", "width"), [(12, 60, 1), (24, 25, 1), (365, 700, 200)]
)
def test_a_cyclic_first_column_is_a_predictor(run, period, row_count, width):
    write_counter_table(np.arange(row_count) % period + 1, width)
    summary = json.loads(run(f"fit a.csv -y {width + 2} -k {width + 1} --json").out)
    assert summary["n_features"] == width + 1
    assert summary["rmse"][0] < 1e-6


@pytest.mark.parametrize("index", [np.arange(900), np.delete(np.arange(1, 60), [20, 33])])
def test_an_increasing_first_column_is_an_index(run, index):
    write_counter_table(index)
    assert json.loads(run("fit a.csv -y 3 -k 1 --json").out)["n_features"] == 1


def test_predict_on_one_cycle_needs_keep(run):
    write_counter_table(np.arange(60) % 12 + 1)
    run("fit a.csv -y 3 -k 2 -o m.npz")
    write_counter_table(np.arange(1, 13))
    assert_rejected(run, "predict m.npz a.csv --drop 3", "--keep 1")
    assert run("predict m.npz a.csv --drop 3 --keep 1").out.count("\n") == 13


@pytest.mark.parametrize("names", [WAVELENGTHS, WAVENUMBERS.split(","), np.geomspace(1, 900, 24)])
@pytest.mark.parametrize("index", [True, False])
def test_a_numeric_header_needs_no_option(run, names, index):
    X.set_axis(names, axis=1).rename_axis("Probe").to_csv("x.csv", index=index)
    Y.to_csv("y.csv", index=index)
    assert_model(run, "x.csv --y-file y.csv")


def test_an_evenly_spaced_header_is_never_a_sample(run_on_ranks):
    X.to_csv("x.csv", index=False)
    pd.concat([Y, Y[:1]]).to_csv("y.csv", index=False)
    assert_rejected(run_on_ranks, "fit x.csv --y-file y.csv", "has 30 rows", "has 31")
    assert_model(run_on_ranks, "x.csv --y-file y.csv --rows 30")


def test_the_default_headers_of_pandas(run):
    pd.DataFrame(X.values).to_csv("x.csv", index=False)
    pd.DataFrame(Y.values).to_csv("y.csv", index=False)
    assert_model(run, "x.csv --y-file y.csv")


def test_the_row_count_shows_that_a_monotonic_row_is_a_sample(run):
    table = BASE.copy()
    table.iloc[0, 1:] = np.sort(X.values[0])
    table[WAVELENGTHS].to_csv("x.csv", index=False, header=False)
    Y.to_csv("y.csv", index=False)
    assert_model(run, "x.csv --y-file y.csv", table)


@pytest.mark.parametrize(
    ("original", "rewritten"),
    [("{}", "X{}"), ("{} nm", "X{}.nm"), ("-{}", "X.{}"), ("A({})", "A.{}.")],
)
def test_names_that_r_has_rewritten(run, original, rewritten):
    for name, pattern, response in (
        ("a.csv", original, "fat (%)"),
        ("r.csv", rewritten, "fat...."),
    ):
        names = [response, *map(pattern.format, WAVELENGTHS)]
        table = BASE.set_axis(names, axis=1)
        table.to_csv(name)
        table.iloc[:, ::-1].to_csv(f"reversed-{name}")
    run("fit r.csv -y fat.... -k 2 -o r.npz")
    run("fit a.csv -y fat_(%) -k 2 -o a.npz")
    expected = run("predict a.npz a.csv").out
    assert run("predict a.npz reversed-r.csv").out == expected
    assert run("predict r.npz reversed-a.csv").out.splitlines()[1:] == expected.splitlines()[1:]
    assert "RMSEV" in run("fit a.csv -y fat_(%) --validate r.csv").out


def test_different_punctuation_is_a_different_name(run):
    BASE.rename(columns={"1000": "a+b"}).to_csv("a.csv")
    BASE.rename(columns={"1000": "a-b"}).to_csv("b.csv")
    run("fit a.csv -y fat --keep a+b -k 2 -o m.npz")
    assert_rejected(run, "predict m.npz b.csv", "'a+b'")


@pytest.mark.parametrize("units", [",-,$,-", ",-,-,-", "-,wt%,-,-", ",,kWh,", "unit,-,€,-"])
def test_a_line_of_units(run, units):
    table = BASE.iloc[:, :3].set_axis(["fat", "price", "ratio"], axis=1)
    table.to_csv("clean.csv")
    write_below_header("a.csv", table, units)
    expected, found = (
        json.loads(run(f"fit {name}.csv -y fat -k 2 --json").out) for name in ("clean", "a")
    )
    assert (found["rmse"], found["rows_left_out"]) == (expected["rmse"], {})


def test_a_word_in_the_first_sample_is_no_unit(run):
    write_below_header("a.csv", BASE.iloc[:, :3], "s0,-,oops,-")
    assert_rejected(run, "fit a.csv -y fat", "line 2", "'oops'")


def test_names_in_scientific_notation(run):
    X.rename(columns=lambda name: f"{int(name):.18E}").to_csv("x.csv")
    assert_predictions(run, "x.csv")
