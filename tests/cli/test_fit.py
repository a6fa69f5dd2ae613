"""`gpu-ppls fit`."""

import json
from pathlib import Path

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_allclose

import gpu_ppls
from gpu_ppls.cli.demo import particle_series
from tests.cli import spectra
from tests.launching import cli
from tests.reference import Textbook, consecutive, least_squares, refit_press, relative_error

BOTH = "fit data.csv -y fat -y water"


def window_solution(series):
    return least_squares(sliding_window_view(series[:-1], 300), series[300:])


@pytest.mark.parametrize(
    ("ranks", "device"), [(None, "--cpu"), (4, "--cpu"), (4, "--device-per-rank")]
)
def test_the_papers_run(shared, tmp_path, ranks, device):
    options = ["--window", 300, "--rows", 5340, "-k", 300, device]
    done = cli("fit", shared / "santafe_d.txt", *options, ranks=ranks, cwd=tmp_path)
    model = gpu_ppls.load(tmp_path / "santafe_d.model.npz")
    expected = window_solution(np.loadtxt(shared / "santafe_d.txt")[:5340])
    assert relative_error(model.coefficients(), expected) < 1e-9
    assert done.stdout.count("RMSE 0.035331") == 1
    assert f"{model.n_components} of the 300 asked for" in done.stdout


def test_the_demo_is_the_papers_experiment(run):
    summary = json.loads(run("fit --demo --cpu --json").out)
    assert (summary["n_samples"], summary["n_features"]) == (5040, 300)
    assert (summary["ranks"], summary["devices"], summary["method"]) == (1, ["cpu"], "gram")
    assert {"load", "moments", "factors"} <= set(summary["seconds"])
    found = gpu_ppls.load("demo.model.npz").coefficients()
    assert relative_error(found, window_solution(particle_series())) < 1e-6


def test_without_k_ten_folds_choose(run, table):
    shown = run(BOTH).out
    expected = refit_press(table.X, table.Y, 6, consecutive(40, 10))
    best = expected.sum(axis=1).argmin()
    model = gpu_ppls.load("data.model.npz")
    assert model.n_components == best
    assert_allclose(model.validation.press, expected)
    (marked,) = (line.split() for line in shown.splitlines() if "chosen" in line)
    assert int(marked[0]) == best
    assert float(marked[1]) == pytest.approx(np.sqrt(expected[best, 0] / 40), rel=1e-4)


def test_tiny_data_gets_fewer_folds(run, table):
    summary = json.loads(run(f"{BOTH} --rows 5 --json").out)
    assert_allclose(summary["press"], refit_press(table.X[:5], table.Y[:5], 4, np.arange(5)))


@pytest.mark.parametrize(
    ("options", "labels"),
    [
        ("--cv loo --drop batch", np.arange(40)),
        ("--cv 3 --cv-order interleaved --drop batch", np.arange(40) % 3),
        ("--groups batch", np.arange(40) % 7),
        ("--groups batch --cv 2", np.arange(40) % 7 >= 4),
    ],
)
def test_fold_options(run, table, options, labels):
    table.frame.assign(batch=[f"b{row % 7}" for row in range(40)]).to_csv("data.csv", index=False)
    summary = json.loads(run(f"{BOTH} -k 3 --scale xy --json {options}").out)
    assert_allclose(summary["press"], refit_press(table.X, table.Y, 3, labels, scale="xy"))


@pytest.mark.parametrize("ranks", [None, 3])
def test_a_validation_set(table, tmp_path, ranks):
    table.frame[:30].to_csv(tmp_path / "data.csv", index=False)
    table.frame.iloc[30:, ::-1].to_csv(tmp_path / "test.csv", index=False)
    done = cli(*f"{BOTH} --validate test.csv --json".split(), ranks=ranks, cwd=tmp_path)
    predictions = Textbook(table.X[:30], table.Y[:30], 6).apply(table.X[30:], 6)[0].astype(float)
    expected = ((predictions - table.Y[30:]) ** 2).sum(axis=1)
    summary = json.loads(done.stdout)
    assert_allclose(summary["press"], expected)
    assert summary["n_components"] == expected.sum(axis=1).argmin()


def test_weights_and_dpls(run, table):
    counts = np.arange(40) % 3
    table.frame.assign(w=counts).to_csv("data.csv", index=False)
    run(f"{BOTH} -k 2 --weights w --dpls -o out.npz")
    expected = Textbook(table.X.repeat(counts, 0), table.Y.repeat(counts, 0), 2, dpls=True)
    assert_allclose(gpu_ppls.load("out.npz").coefficients(), expected.coefficients(2))


def test_a_negative_weight_is_refused(run, table):
    table.frame.assign(w=3 - np.arange(40)).to_csv("data.csv", index=False)
    error = run(f"{BOTH} --weights w", status=2).err
    assert "negative" in error
    assert "line 6" in error


def test_responses_without_data_are_an_error_unless_dropped(run, table):
    table.frame[["id", *"abcdef"]][2:].to_csv("x.csv", index=False)
    line = "fit x.csv --y-file data.csv -y fat -k 2 --json"
    assert "2 id(s) of data.csv are not in x.csv, first 's0'" in run(line, status=2).err
    assert json.loads(run(f"{line} --drop-missing").out)["n_samples"] == 38


def test_the_table_counts_the_responses_that_it_omits(run, table):
    assert "omits" not in run(f"{BOTH} -y a").out
    assert "omits 2 more response(s)" in run(f"{BOTH} -y a -y b -y c -o five.npz").out


def test_the_fallback_to_stream_is_recorded_but_not_displayed(run):
    generator = np.random.default_rng(0)
    rotation = np.linalg.qr(generator.normal(size=(10, 10)))[0]
    latent = generator.normal(size=(2000, 10))
    np.save("x.npy", latent * np.logspace(0, -8, 10) @ rotation)
    np.save("y.npy", latent.sum(axis=1))
    result = run("fit x.npy --y-file y.npy -k 10 --json")
    assert "stream took over" in json.loads(result.out)["notes"][0]
    assert result.err == ""
    run("show x.model.npz --report r.html")
    assert "took over" not in Path("r.html").read_text("utf-8")


def test_columns_of_different_spread_get_one_scaling_note(run_on_ranks, table):
    table.frame.assign(c=table.frame.c * 1e4).to_csv("data.csv", index=False)
    [line] = run_on_ranks(f"{BOTH} -k 2").err.splitlines()
    assert "of 'c' is" in line and line.endswith("--scale x")


def test_no_scaling_note_without_cause(run, table):
    table.frame.assign(constant=0.1, zero=0).to_csv("data.csv", index=False)
    assert run(f"{BOTH} -k 2").err == ""
    table.frame.assign(c=table.frame.c * 1e4).to_csv("data.csv", index=False)
    assert run(f"{BOTH} -k 2 --scale x").err == run(f"{BOTH} -k 2 --scale none").err == ""


@pytest.mark.parametrize(("prefix", "column_count"), [("", 24), ("nm", 24), ("", 6)])
def test_no_scaling_note_for_spectra(run, prefix, column_count):
    values = spectra.X.iloc[:, :column_count] * np.logspace(0, 5, column_count)
    spectra.Y.join(values.add_prefix(prefix)).to_csv("data.csv")
    assert run("fit data.csv -y fat -k 2").err == ""


def test_names_reach_the_terminal_as_plain_text(run, table):
    table.frame.rename(columns={"a": "[/red]\x1b[2J"}).to_csv("data.csv", index=False)
    assert r"[/red]\x1b[2J" in run(f"{BOTH} -k 1").out


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("fit", "give a data file"),
        ("fit data.csv --demo", "--demo makes its own data"),
        ("fit absent.csv -y fat", "absent.csv"),
        (f"{BOTH} -k 0", "-k"),
        (f"{BOTH} --cv 41", "--cv is 41, but there are only 40 rows"),
        (f"{BOTH} -k 2 --select one-sigma", "add --cv"),
        (f"{BOTH} --cv 3 --validate data.csv", "takes the place of folds"),
        (f"{BOTH} --cpu --device 0", "not allowed with"),
        (f"{BOTH} -o data.csv", "would replace the input"),
        (f"{BOTH} -o nowhere/m.npz", "there is no directory"),
    ],
)
def test_a_mistake_gets_one_line(run, table, line, message):
    done = run(line, status=2)
    assert message in done.err
    assert (done.out, done.err.count("\n")) == ("", 1)


def test_an_absent_gpu_is_an_error(run, table):
    assert "GPU" in run(f"{BOTH} --device 99", status=1).err
