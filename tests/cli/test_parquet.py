"""What Parquet files hold besides flat columns."""

import json

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.cli.spectra import BASE, X, Y, assert_model, assert_predictions, assert_rejected

PAIR = "x.parquet --y-file y.parquet"


@pytest.mark.parametrize(("start", "name"), [(101, "sample"), (0, "sample"), (101, None)])
def test_a_range_index_pairs_rows(run_on_ranks, start, name):
    index = pd.RangeIndex(start, start + 30, name=name)
    X.set_axis(index).to_parquet("x.parquet", row_group_size=7)
    Y.set_axis(index)[::-1].to_parquet("y.parquet")
    assert_model(run_on_ranks, PAIR)


def test_a_range_index_labels_predictions(run):
    X.set_axis(pd.RangeIndex(101, 161, 2, name="lot")).to_parquet("x.parquet")
    lines = assert_predictions(run, "x.parquet").out.splitlines()
    assert [line.split(",")[0] for line in lines[:3]] == ["lot", "101", "103"]
    Y.to_parquet("y.parquet", index=False)
    line = f"fit {PAIR} -k 2 --keep lot --json"
    assert json.loads(run(line).out)["predictors"][-1] == "lot"


def test_a_permuted_default_index_is_rejected(run_on_ranks):
    X.reset_index(drop=True).to_parquet("x.parquet")
    Y.reset_index(drop=True)[::-1].to_parquet("y.parquet")
    assert_rejected(run_on_ranks, f"fit {PAIR}", "another order", "index=True")


def test_a_default_index_is_no_id(run):
    X.reset_index(drop=True).to_parquet("x.parquet")
    Y.to_csv("y.csv")
    assert_model(run, "x.parquet --y-file y.csv")
    numbered = BASE.reset_index(drop=True)
    numbered[10:].to_parquet("a.parquet")
    numbered[:10].to_parquet("b.parquet")
    assert_model(run, "a.parquet b.parquet -y fat")


def write_lists(rows, kind=None):
    columns = {"spectrum": pa.array(rows, kind), "fat": BASE.fat.values, "tags": [["a"]] * 30}
    pq.write_table(pa.table(columns), "a.parquet", row_group_size=8)


@pytest.mark.parametrize("kind", [None, pa.list_(pa.float64(), 24), pa.large_list(pa.float64())])
def test_a_list_column_holds_predictors(run_on_ranks, kind):
    write_lists(X.values.tolist(), kind)
    assert_model(run_on_ranks, "a.parquet -y fat")


def test_null_and_short_lists(run):
    rows = X.values.tolist()
    rows[3], rows[11][2] = None, None
    write_lists(rows)
    assert_model(run, "a.parquet -y fat --drop-missing", BASE.drop(["s4", "s12"]))
    assert (
        json.loads(run("fit a.parquet -y spectrum --drop-missing --json").out)["n_responses"] == 24
    )
    del rows[20][-1]
    write_lists(rows)
    assert_rejected(run, "fit a.parquet -y fat", "row 21", "23 values", "have 24")


def test_na_values_reach_string_columns(run):
    frame = BASE.astype({"fat": str})
    frame.iloc[3, frame.columns.get_loc("fat")] = "pending"
    frame.to_parquet("data.parquet")
    summary = json.loads(run("fit data.parquet -y fat -k 2 --na-values pending --json").out)
    assert summary["rows_left_out"] == {"missing response": 1}
    assert summary["classes"] is None
