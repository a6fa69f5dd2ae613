"""A blank row is a spacer, unless the position of rows matters and it may be a sample."""

import json
from pathlib import Path

import numpy as np
import pytest

from tests.cli.spectra import (
    BASE,
    X,
    Y,
    assert_model,
    assert_predictions,
    assert_rejected,
    write_lines,
)

PAIR = "x.csv --y-file y.csv"
SEPARATORS = "," * 23
SERIES = list(map(repr, np.sin(0.9 * np.arange(400)).tolist()))


def write_pair(x_changes, y_changes):
    """Write x.csv and y.csv without ids. A change maps a line index to a format for its text."""
    for name, table, changes in (("x.csv", X.add_prefix("nm"), x_changes), ("y.csv", Y, y_changes)):
        lines = enumerate(table.to_csv(index=False).splitlines())
        write_lines(name, [changes.get(index, "{}").format(line) for index, line in lines])


def blank_row(table, row):
    table = table.copy()
    table.iloc[row] = np.nan
    return table


@pytest.mark.parametrize(
    ("x_changes", "y_line"),
    [({27: SEPARATORS}, 3), ({27: ""}, 3), ({30: SEPARATORS}, 1), ({1: SEPARATORS}, 30)],
)
def test_blank_rows_at_different_positions_are_rejected(run, x_changes, y_line):
    write_pair(x_changes, {y_line: ""})
    for options in ("", "--drop-missing", "--by-position", "--rows 29"):
        assert_rejected(run, f"fit {PAIR} {options}", "blank rows", f"y.csv, line {y_line + 1}")


def test_blank_rows_of_sheets_are_compared(run_on_ranks):
    blank_row(X.add_prefix("nm"), 26).to_excel("x.xlsx", index=False)
    blank_row(Y, 2).to_excel("y.xlsx", index=False)
    assert_rejected(run_on_ranks, "fit x.xlsx --y-file y.xlsx", "x.xlsx, row 28", "y.xlsx, row 4")


@pytest.mark.parametrize(
    ("x_changes", "y_changes"),
    [
        ({5: "{}\n" + SEPARATORS}, {}),
        ({30: "{}\n"}, {9: "{}\n"}),
        ({9: "{}\n"}, {9: "{}\n", 30: "{}\n\n"}),
        ({9: "{}\n"}, dict.fromkeys(range(31), "{}\n")),
    ],
)
def test_unambiguous_spacers_are_skipped(run, x_changes, y_changes):
    write_pair(x_changes, y_changes)
    assert_model(run, PAIR)


def test_row_counts_identify_missing_samples(run_on_ranks):
    write_pair({12: SEPARATORS}, {1: "", 20: "", 30: ""})
    assert_rejected(run_on_ranks, f"fit {PAIR}", "x.csv, line 13", "--drop-missing")
    assert_model(run_on_ranks, f"{PAIR} --drop-missing", BASE.drop(["s1", "s12", "s20", "s30"]))


@pytest.mark.parametrize(("header", "row", "blank"), [("v", "{}", ""), ("v,u", "{},1", ",")])
def test_windows_do_not_span_blank_values(run_on_ranks, header, row, blank):
    rows = (blank if index % 40 == 10 else row.format(v) for index, v in enumerate(SERIES))
    write_lines("s.csv", [header, *rows, blank])
    line = "fit s.csv -y v --window 4 -k 2 --json"
    assert_rejected(run_on_ranks, line, "in 10 row(s)", "line 12", "--drop-missing")
    summary = json.loads(run_on_ranks(f"{line} --drop-missing").out)
    assert summary["n_samples"] == 396 - 10 * 5
    assert summary["rmse"][0] < 1e-6


def test_a_double_spaced_series_has_no_missing_values(run):
    Path("s.csv").write_bytes("\r\r\n".join(["v", *SERIES]).encode())
    assert json.loads(run("fit s.csv --window 4 -k 2 --json").out)["n_samples"] == 396


def test_predictions_without_ids_keep_their_positions(run_on_ranks):
    incomplete = blank_row(blank_row(X, 26), 0)
    write_lines("x.csv", [*incomplete.to_csv(index=False).splitlines(), SEPARATORS])
    assert_predictions(run_on_ranks, "x.csv --drop-missing", incomplete)
    assert_rejected(run_on_ranks, "predict m.npz x.csv", "line 2", "--drop-missing")


@pytest.mark.parametrize(("index", "spacer"), [(False, ""), (True, "," * 24)])
def test_predict_skips_spacers(run, index, spacer):
    lines = X.to_csv(index=index).splitlines()
    write_lines("x.csv", [*lines[:9], spacer, *lines[9:]])
    assert_predictions(run, "x.csv")
