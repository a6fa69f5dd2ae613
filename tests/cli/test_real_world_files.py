"""Files that could be misread without a sign: each gives the right model, or says what to do."""

import io
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import gpu_ppls
from tests.reference import Textbook, regression

X, y = regression(0, n=30, m=3)
PREDICTORS = pd.DataFrame(X, columns=list("abc"))
TABLE = PREDICTORS.assign(fat=y)
SHUFFLE = np.random.default_rng(0).permutation(30)
LOTS, NAMES = 100 + 7 * np.arange(30), [f"s{row}" for row in range(30)]


def save(name, frame, index=False, **first):
    pd.concat([pd.DataFrame(first, frame.index), frame], axis=1).to_csv(name, index=index)


def assert_expected_model(run, line):
    done = run(f"{line} -k 2 -o m.npz")
    assert_allclose(gpu_ppls.load("m.npz").coefficients(), Textbook(X, y, 2).coefficients(2))
    return done


@pytest.mark.parametrize(("name", "option"), [("LIMS", "--id Lot"), ("Lot", "")])
def test_unmarked_ids_in_another_order_are_not_paired_by_position(run, name, option):
    save("x.csv", PREDICTORS, Lot=LOTS)
    save("y.csv", TABLE[["fat"]].iloc[SHUFFLE], **{name: LOTS[SHUFFLE]})
    line = "fit x.csv --y-file y.csv -y fat"
    assert "same values in another order" in run(f"{line} {option}", status=2).err
    assert_expected_model(run, f"{line} --id Lot --y-id {name}")


def test_real_ids_beat_the_row_numbers_of_both_files(run):
    save("x.csv", PREDICTORS, index=True, sample=NAMES)
    shuffled = pd.DataFrame({"fat": y[SHUFFLE]})
    save("y.csv", shuffled, index=True, code=np.array(NAMES)[SHUFFLE])
    assert_expected_model(run, "fit x.csv --y-file y.csv")


def test_timestamps_match_between_a_workbook_and_text(run):
    times = pd.date_range("2020-01-01", periods=30, freq="6h")
    save("x.csv", PREDICTORS, time=times)
    pd.DataFrame({"time": times, "fat": y}).iloc[SHUFFLE].to_excel("y.xlsx", index=False)
    assert_expected_model(run, "fit x.csv --y-file y.xlsx")


def test_closing_statistics_and_a_lone_unit_are_not_samples(run):
    save("t.csv", TABLE, sample=NAMES)
    header, *rows = Path("t.csv").read_text().splitlines()
    closing = [f"{name},1,2,3,4" for name in ("Mean", "SD", "Min", "Max")]
    Path("t.csv").write_text(
        "\n".join([header, ",degC,,,", *rows[:9], ",,,,", *rows[9:], *closing])
    )
    assert (
        "skipped 1 blank row(s) among the data"
        in assert_expected_model(run, "fit t.csv -y fat").err
    )
    save("t.csv", TABLE, sample=[*NAMES[1:], "Max"])
    assert_expected_model(run, "fit t.csv -y fat")


def test_measurements_with_id_in_their_names_are_predictors(run):
    save("t.csv", TABLE.rename(columns={"a": "ID Fan Speed", "c": "pipe_id"}))
    assert_expected_model(run, "fit t.csv -y fat")
    save("t.csv", TABLE, NO=LOTS)
    assert json.loads(run("fit t.csv -y fat --keep NO --json").out)["predictors"] == ["NO", *"abc"]


def test_a_word_at_both_ends_of_a_long_column_does_not_drop_it(run):
    frame = pd.concat([TABLE] * 100, ignore_index=True).astype({"b": object})
    frame.loc[(frame.index < 500) | (frame.index > 2500), "b"] = "Shutdown"
    save("t.csv", frame)
    assert "line 2, column 2 ('b'): 'Shutdown'" in run("fit t.csv -y fat", status=2).err


def test_predict_needs_the_models_own_columns(run):
    save("t.csv", TABLE, Lot=LOTS)
    run("fit t.csv -y fat --id Lot -k 2 -o m.npz")
    assert pd.read_csv(io.StringIO(run("predict m.npz t.csv").out))["Lot"].tolist() == list(LOTS)
    save("twice.csv", TABLE, a=LOTS)
    assert "several columns named 'a'" in run("predict m.npz twice.csv", status=2).err
    run("fit t.csv -y fat --window 3 -k 2 -o m.npz")
    save("other.csv", TABLE[["a"]])
    assert "lacks 1 column(s) of the model: 'fat'" in run("predict m.npz other.csv", status=2).err


def test_a_test_set_in_the_same_workbook(run):
    with pd.ExcelWriter("b.xlsx") as book:
        TABLE[:20].to_excel(book, sheet_name="cal", index=False)
        TABLE[20:].to_excel(book, sheet_name="test", index=False)
    line = "fit b.xlsx -y fat --sheet cal --validate b.xlsx --json"
    assert "--validate-sheet" in run(line, status=2).err
    press = json.loads(run(f"{line} --validate-sheet test").out)["press"]
    assert_allclose(press[0], ((y[20:] - y[:20].mean()) ** 2).sum())


def test_a_test_set_without_weight_is_refused(run):
    save("t.csv", TABLE.assign(w=1))
    save("v.csv", TABLE.assign(w=0))
    assert "weight of 0" in run("fit t.csv -y fat --weights w --validate v.csv", status=2).err


def test_an_output_is_not_written_under_another_formats_name(run):
    save("t.csv", TABLE)
    assert "end it in .npz" in run("fit t.csv -y fat -o other.csv", status=2).err
    run("fit t.csv -y fat")
    assert "end it in .csv" in run("predict t.model.npz t.csv -o p.xlsx", status=2).err
    assert run("predict t.model.npz t.csv -o -").out.count("\n") == 31
