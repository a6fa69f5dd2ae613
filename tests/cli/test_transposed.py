"""An error names --transpose if, and only if, that is the remedy."""

import numpy as np
import pytest

from tests.cli.spectra import (
    BASE,
    WAVELENGTHS,
    X,
    Y,
    assert_model,
    assert_predictions,
    assert_rejected,
)

LAST = BASE[[*WAVELENGTHS, "fat"]]
NAMED = LAST.rename(columns={name: f"nm{name}" for name in WAVELENGTHS})


@pytest.mark.parametrize("header", [True, False])
@pytest.mark.parametrize("table", [BASE, LAST, NAMED], ids=["first", "last", "named"])
def test_a_response_in_a_row(run, table, header):
    table.T.to_csv("a.csv", header=header)
    assert_rejected(run, "fit a.csv -y fat", "add --transpose")
    assert_model(run, "a.csv -y fat --transpose")


def test_a_sorted_response_in_a_row_of_a_sheet(run_on_ranks):
    BASE.sort_values("fat").T.to_excel("a.xlsx")
    assert_rejected(run_on_ranks, "fit a.xlsx -y fat", "add --transpose")


@pytest.mark.parametrize("name", ["x.csv", "bare.csv", "x.npy"])
def test_predictors_in_rows(run_on_ranks, name):
    X.T.rename_axis("id").to_csv("x.csv")
    X.T.to_csv("bare.csv", header=False, index=False)
    np.save("x.npy", X.values.T)
    Y.to_csv("y.csv")
    assert_rejected(run_on_ranks, f"fit {name} --y-file y.csv", "add --transpose")
    assert_predictions(run_on_ranks, f"{name} --transpose")
    assert_rejected(run_on_ranks, f"predict m.npz {name}", "add --transpose")


def test_no_hint_for_other_columns(run):
    assert_predictions(run, "base.csv")
    X.add_suffix("5").to_csv("other.csv")
    assert "--transpose" not in assert_rejected(run, "predict m.npz other.csv", "lacks 24")
    assert "--transpose" not in assert_rejected(run, "fit base.csv -y oil", "no column 'oil'")


def test_a_needless_transpose(run):
    LAST.to_csv("a.csv")
    assert_rejected(run, "fit a.csv -y fat --transpose", "remove --transpose")


def test_real_spectra_in_columns(run, shared):
    path = shared / "raw" / "FTIR_Spectra_instant_coffee.csv"
    assert_rejected(run, f"fit {path} -y group_code", "add --transpose")
