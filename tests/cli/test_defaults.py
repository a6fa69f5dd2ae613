"""The default predictors and folds do not flatter the model."""

import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from tests.cli.spectra import BASE, WAVELENGTHS, X, Y, assert_model, assert_rejected
from tests.reference import refit_press

WATER = (100 - 1.3 * BASE.fat).round(1)


def summarize(run, arguments):
    return json.loads(run(f"fit {arguments} --json").out)


@pytest.mark.parametrize(
    "pattern", ["{}", "nm{}", "X{}.5", "{} nm", "{} cm-1", "S2_{}", "-{}", "A({})", "{}.0e+00"]
)
def test_columns_off_the_axis_are_set_aside(run, pattern):
    table = BASE.rename(columns={name: pattern.format(name) for name in WAVELENGTHS})
    table.assign(water=WATER, C18=[np.nan, *WATER[1:]]).to_csv("a.csv")
    note = assert_model(run, "a.csv -y fat").err
    assert all(phrase in note for phrase in ("'water', 'C18'", "--keep"))


def test_keep_includes_a_column_off_the_axis(run_on_ranks):
    BASE.assign(water=WATER, ash=WATER**2).to_csv("a.csv")
    summary = summarize(run_on_ranks, "a.csv -y fat --keep water")
    assert summary["predictors"] == [*WAVELENGTHS, "water"]
    assert summary["set_aside"] == {"id": "id", "ash": "off the axis"}


@pytest.mark.parametrize(
    ("axis_count", "other_count", "expected"), [(20, 5, 20), (19, 1, 20), (20, 6, 26)]
)
def test_the_size_of_an_axis(run, axis_count, other_count, expected):
    others = dict.fromkeys("abcdef"[:other_count], WATER)
    BASE.iloc[:, : axis_count + 1].assign(**others).to_csv("a.csv")
    assert summarize(run, "a.csv -y fat -k 1")["n_features"] == expected


def test_unordered_numbers_after_a_prefix_are_no_axis(run):
    names = [f"sensor{number}" for number in np.random.default_rng(0).permutation(24)]
    BASE.set_axis(["fat", *names], axis=1).assign(water=WATER).to_csv("a.csv")
    assert summarize(run, "a.csv -y fat -k 1")["n_features"] == 25


def test_a_trimmed_axis_is_still_an_axis(run):
    BASE.assign(water=WATER).to_csv("a.csv")
    drops = " ".join(f"--drop {name}" for name in WAVELENGTHS[:6])
    assert summarize(run, f"a.csv -y fat {drops}")["predictors"] == WAVELENGTHS[6:]


def test_other_reference_values_of_real_data(run, shared):
    tecator = summarize(run, f"{shared}/tecator.csv -y fat")
    assert tecator["rmsecv"][tecator["n_components"]][0] == pytest.approx(2.28, abs=0.005)
    assert summarize(run, f"{shared}/nirsoil.csv -y Nt -k 2")["n_samples"] == 645


def assert_folds(run, arguments, table, folds):
    result = run(f"fit {arguments} -k 2 --json")
    expected = refit_press(table[WAVELENGTHS].values, table[["fat"]].values, 2, folds)
    assert_allclose(json.loads(result.out)["press"], expected)
    return result


def test_replicates_share_a_fold(run_on_ranks):
    table, rows = pd.concat([BASE] * 3), np.arange(90)
    table.to_csv("a.csv")
    result = assert_folds(run_on_ranks, "a.csv -y fat --cv 10", table, rows % 30 // 3)
    assert "--no-groups" in result.err
    assert_folds(run_on_ranks, "a.csv -y fat --cv 10 --no-groups", table, rows // 9)


def test_replicates_with_a_response_file(run):
    pd.concat([X] * 2).to_csv("x.csv")
    Y.to_csv("y.csv")
    line = "x.csv --y-file y.csv"
    assert_folds(run, f"{line} --cv loo", pd.concat([BASE] * 2), np.arange(60) % 30)
    assert_rejected(run, f"fit {line} --cv 40", "30 groups", "--no-groups")
    assert "share a fold" in run(f"fit {line}").err
    assert "share a fold" not in run(f"fit {line} -k 2").err


@pytest.mark.parametrize(
    ("ids", "folds"),
    [
        ([*"abcde"] * 6, np.arange(30) % 5),
        ([*"abcd"] * 7 + [*"ab"], np.arange(30)),
        ([*"abcde"] * 5 + [""] * 5, np.r_[np.arange(25) % 5, 5:10]),
    ],
    ids=["five ids", "four ids", "blank ids"],
)
def test_the_ids_that_form_groups(run, ids, folds):
    BASE.set_axis(pd.Index(ids, name="id")).to_csv("a.csv")
    assert_folds(run, "a.csv -y fat --cv loo", BASE, folds)
