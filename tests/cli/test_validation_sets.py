"""Calibration and validation sets in the sheets or arrays of one file."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.io import savemat

from tests.cli.spectra import (
    BASE,
    REFERENCE,
    TEST,
    WAVELENGTHS,
    X,
    Y,
    assert_model,
    assert_rejected,
)

WORKBOOK = "sets.xlsx --sheet Xcal --y-file sets.xlsx --y-sheet Ycal --validate sets.xlsx"
MATLAB = "sets.mat --sheet Xcal -y Ycal --validate sets.mat"


def write_sets(test=TEST):
    sets = {"Xcal": BASE[WAVELENGTHS], "Ycal": BASE[["fat"]]}
    sets |= {"Xtest": test[WAVELENGTHS], "Ytest": test[["fat"]]}
    savemat("sets.mat", {"w": np.ones(30)} | {name: table.values for name, table in sets.items()})
    with pd.ExcelWriter("sets.xlsx") as writer:
        for name, table in sets.items():
            table.to_excel(writer, sheet_name=name)


def assert_validated_on(run, line, test):
    predictions = REFERENCE.predict(test[WAVELENGTHS].values, 2).astype(float).ravel()
    press = json.loads(run(f"{line} -k 2 --json").out)["press"]
    assert_allclose(press[2], ((predictions - test.fat.values) ** 2).sum())


@pytest.mark.parametrize("row_count", [30, 12])
@pytest.mark.parametrize(
    "arguments",
    [MATLAB, f"{MATLAB} --validate-y sets.mat", WORKBOOK, f"{WORKBOOK} --validate-y ./sets.xlsx"],
)
def test_training_responses_are_not_reused(run, arguments, row_count):
    write_sets(TEST[:row_count])
    line = f"fit {arguments} --validate-sheet Xtest"
    assert_rejected(run, line, "--validate-y-sheet")
    assert_validated_on(run, f"{line} --validate-y-sheet Ytest", TEST[:row_count])


def test_validation_sheets_over_ranks(run_on_ranks):
    write_sets()
    line = f"fit {MATLAB} --validate-sheet Xtest"
    assert_rejected(run_on_ranks, line, "'Ycal'", "--validate-y-sheet")
    assert_validated_on(run_on_ranks, f"{line} --validate-y-sheet Ytest", TEST)


@pytest.mark.parametrize("stored_name", [b"a validation set", b"a test set"])
def test_the_error_that_chose_k_is_a_validation_error(run, stored_name):
    BASE.to_csv("base.csv")
    TEST.to_csv("new.csv")
    output = run("fit base.csv -y fat --validate new.csv -o m.npz").out
    with np.load("m.npz") as file:
        arrays = dict(file, about=file["about"].item().replace(b"a validation set", stored_name))
    np.savez("m.npz", **arrays)
    outputs = [run(f"show m.npz {option}").out for option in ("--json", "--report r.html")]
    for text in (output, *outputs, Path("r.html").read_text("utf-8")):
        assert "RMSEV" in text and "a validation set of 30 rows" in text
        assert "RMSEP" not in text and "test set" not in text


def test_training_responses_can_be_requested(run):
    write_sets()
    line = f"fit {MATLAB} --validate-sheet Xtest --validate-y-sheet Ycal"
    assert_validated_on(run, line, TEST.assign(fat=BASE.fat))


@pytest.mark.parametrize("suffix", [".xlsx", ".mat"])
def test_training_responses_are_not_read_from_a_copy(run_on_ranks, suffix):
    write_sets(TEST[:12])
    Path(f"sets{suffix}").rename(f"original{suffix}")
    write_sets()
    responses = "-y Ycal" if suffix == ".mat" else "--y-sheet Ycal"
    line = f"fit original{suffix} --sheet Xcal {responses} --validate sets{suffix}"
    line += " --validate-sheet Xtest"
    assert_rejected(run_on_ranks, line, "'Ycal'", "--validate-y-sheet")
    assert_validated_on(run_on_ranks, f"{line} --validate-y-sheet Ytest", TEST)


def test_a_file_of_one_set_may_rename_only_its_predictors(run):
    np.savez("a.npz", X=X.values, fat=BASE.fat.values)
    np.savez("b.npz", new=TEST[WAVELENGTHS].values, fat=TEST.fat.values)
    for option in ("", "--sheet X"):
        line = f"fit a.npz {option} -y fat --validate b.npz --validate-sheet new"
        assert_validated_on(run, line, TEST)


def test_training_weights_are_not_reused(run):
    write_sets()
    line = f"fit {MATLAB} --weights w --validate-sheet Xtest --validate-y-sheet Ytest"
    assert_rejected(run, line, "'w'", "training")


def test_another_file_may_use_the_same_array_names(run):
    for name, table in (("a.npz", BASE), ("b.npz", TEST)):
        np.savez(name, X=table[WAVELENGTHS].values, fat=table.fat.values)
    assert_validated_on(run, "fit a.npz -y fat --validate b.npz", TEST)
    assert_rejected(run, "fit a.npz -y fat --validate-y-sheet fat", "needs --validate")


@pytest.mark.parametrize("name", ["sets.xlsx", "sets.mat"])
def test_y_sheet_defaults_to_the_data_file(run_on_ranks, name):
    write_sets()
    arguments = f"{name} --sheet Xcal --y-sheet Ycal"
    assert_model(run_on_ranks, arguments)
    line = f"fit {arguments} --validate {name} --validate-sheet Xtest"
    assert_rejected(run_on_ranks, line, "--validate-y-sheet")
    assert_validated_on(run_on_ranks, f"{line} --validate-y-sheet Ytest", TEST)


def test_y_sheet_leaves_the_other_sheet_for_the_predictors(run):
    with pd.ExcelWriter("a.xlsx") as writer:
        Y[::-1].to_excel(writer, sheet_name="lab")
        X.to_excel(writer, sheet_name="spectra")
    assert_model(run, "a.xlsx --y-sheet lab")
    TEST.to_csv("test.csv")
    assert_validated_on(run, "fit a.xlsx --y-sheet lab --validate test.csv", TEST)
    assert_rejected(run, "fit test.csv --y-sheet lab", "--y-sheet needs --y-file")


def test_the_training_sheet_is_not_chosen_again(run):
    with pd.ExcelWriter("a.xlsx") as writer:
        BASE.to_excel(writer, sheet_name="data")
        pd.DataFrame({"note": ["calibration"]}).to_excel(writer, sheet_name="notes", index=False)
    assert_rejected(run, "fit a.xlsx -y fat --validate a.xlsx", "'data'", "--validate-sheet")
