"""`fit --cv-predictions`, `--permutations`, `--bootstrap` and `--jackknife`."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import gpu_ppls
from tests.cli.outputs import parse_json
from tests.cli.spectra import assert_rejected
from tests.reference import Textbook, consecutive

FIT = "fit data.csv -y fat --drop water -o m.npz --json"


def refit_predictions(X, Y, k, labels):
    predictions = np.empty(Y.shape)
    for label in np.unique(labels):
        test = labels == label
        predictions[test] = Textbook(X[~test], Y[~test], k).predict(X[test], k)
    return predictions


def test_k_alone_with_all_refits(run_on_ranks, run, table):
    options = "-k 5 --cv-predictions cv.csv --permutations 19 --jackknife --seed 4"
    summary = parse_json(run_on_ranks(f"{FIT} {options}"))
    X, Y, labels = table.X, table.Y[:, :1], consecutive(40, 10)
    assert summary["n_components"] == 5 and "press" not in summary
    held_out = pd.read_csv("cv.csv", index_col="id")
    assert held_out.index.tolist() == table.frame["id"].tolist()
    assert_allclose(held_out[["fat"]], refit_predictions(X, Y, 5, labels))
    expected = gpu_ppls.run_permutation_test(X, Y, 5, 19, seed=4)
    assert summary["permutation_p_value"] == expected.p_value == 0.05
    assert_allclose(gpu_ppls.load("m.npz").permutation_test.scores, expected.permutation_scores)

    run("show m.npz --coefficients b.csv")
    found = pd.read_csv("b.csv", index_col="predictor")[1:]
    jackknife = gpu_ppls.run_jackknife(X, Y, 5)
    assert_allclose(found[["fat_se"]], jackknife.standard_errors)
    assert_allclose(found[["fat_t"]], jackknife.t_values)
    assert_allclose(found[["fat_p"]], jackknife.p_values)


def test_the_bootstrap_uses_the_selected_k_and_whole_groups(run_on_ranks, run, table):
    groups = np.arange(40) // 4
    table.frame.assign(batch=groups).to_csv("data.csv", index=False)
    k = parse_json(run_on_ranks(f"{FIT} --groups batch --bootstrap 30 --seed 2"))["n_components"]
    expected = gpu_ppls.run_bootstrap(table.X, table.Y[:, 0], k, 30, groups=groups, seed=2)
    assert "by the bootstrap" in run("show m.npz --coefficients b.csv").out
    found = pd.read_csv("b.csv", index_col="predictor")[1:]
    assert_allclose(found[["fat_se"]], expected.standard_errors)
    assert_allclose(found.fat_high - found.fat_low, 2 * 1.959964 * found.fat_se, rtol=1e-6)


def test_a_validation_set_gives_the_held_out_rows(run, table):
    table.frame[:30].to_csv("data.csv", index=False)
    table.frame[30:].to_csv("new.csv", index=False)
    options = "--validate new.csv --cv-predictions cv.csv --permutations 9 --jackknife --cv 5"
    summary = parse_json(run(f"{FIT} {options}"))
    k, X, y = summary["n_components"], table.X[:30], table.Y[:30, 0]
    held_out, model = pd.read_csv("cv.csv"), gpu_ppls.load("m.npz")
    assert held_out["id"].tolist() == table.frame["id"][30:].tolist()
    assert_allclose(held_out[["fat"]], Textbook(X, y, k).predict(table.X[30:], k))
    assert_allclose(model.standard_errors, gpu_ppls.run_jackknife(X, y, k, 5).standard_errors)
    assert summary["permutation_score"] == pytest.approx(
        gpu_ppls.cross_validate(X, y, k, folds=5).q2[k, 0]
    )


def test_forward_folds_leave_the_first_rows_empty(run, table):
    table.frame.drop(columns="id").to_csv("data.csv", index=False)
    run(f"{FIT} -k 2 --cv-order forward --cv-predictions cv.csv --exclude 2 --rows 23")
    held_out = pd.read_csv("cv.csv", index_col="row").fat
    assert held_out.index.tolist() == [1, *range(3, 24)]
    assert held_out.isna().tolist() == [True] * 2 + [False] * 20
    training = np.delete(np.arange(21), 1)
    expected = Textbook(table.X[training], table.Y[training, 0], 2).predict(table.X[21:23], 2)
    assert_allclose(held_out.iloc[-2:], expected[:, 0])


@pytest.mark.parametrize("option", ["--jackknife", "--bootstrap 5"])
def test_a_model_without_factors(run, table, option):
    noise = np.random.default_rng(1).normal(size=40)
    Z = np.column_stack([np.ones(40), table.X])
    table.frame.assign(fat=noise - Z @ np.linalg.lstsq(Z, noise)[0] + 1e-3 * table.X[:, 0]).to_csv(
        "data.csv", index=False
    )
    outputs = "--cv-predictions cv.csv --report r.html --test data.csv"
    summary = parse_json(run(f"{FIT} --permutations 9 {option} {outputs}"))
    assert (summary["n_components"], summary["permutation_p_value"]) == (0, 1)
    run("show m.npz --coefficients b.csv")
    assert not pd.read_csv("b.csv")[["fat", "fat_se", "fat_t"]][1:].any(axis=None)
    run("predict m.npz data.csv --scores --diagnostics --interval 0.9 --contributions c.csv")


@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        ("--bootstrap 5 --jackknife", "not allowed with"),
        ("--bootstrap 1", "2 or more"),
        ("--permutations 99999999", "at most 10,000,000"),
        ("--jackknife --cv-order forward", "use --bootstrap"),
        ("--cv-predictions data.csv", "would replace the input"),
        ("--cv-predictions out --report out", "name the same file"),
        ("--preprocess smooth", "smooth"),
    ],
)
def test_bad_options(run, table, options, phrase):
    assert_rejected(run, f"{FIT} {options}", phrase)
