"""Choosing predictors and rows, missing values, classes, and test and evaluation sets."""

import numpy as np
import pytest

from gpu_ppls.distributed.communicator import Communicator
from gpu_ppls.errors import InputError
from gpu_ppls.io import (
    ReadOptions,
    check_finite_predictors,
    format_left_out,
    read_evaluation,
    read_training,
    read_validation,
    text,
)
from tests.data.forms import CLEAN, IDS, NAMES, OCTANE, X, Y, save, with_cell, with_column
from tests.data.ranks import read_on_ranks, read_outcome

KINDS = [*"bbbbbaaaaa", *["none"] * 4]
SPECTRA = [row[:9] for row in CLEAN]
LABELLED = with_column("kind", KINDS, SPECTRA, at=9)
KIND = {"responses": ("kind",)}


def set_missing(cells, word="", rows=CLEAN):
    for row, column in cells:
        rows = with_cell(row + 2, column + 1, word, rows)
    return rows


@pytest.mark.parametrize(
    ("options", "columns", "starts"),
    [
        ({}, range(9), ()),
        ({"predictors": ("903:908",)}, [2, 3, 4], ()),
        ({"predictors": ("916:912", "nm900", "nm902")}, [0, 1, 6, 7, 8], (2,)),
        ({"predictors": ("octane:nm912",)}, [6, 7, 8], ()),
        ({"drop": ("904:906", "nm912")}, [0, 1, 4, 5, 7, 8], (2, 4)),
        ({"predictors": ("0:910",), "drop": ("nm900:nm902",)}, [2, 3, 4, 5], ()),
    ],
)
def test_ranges_select_predictors(tmp_path, options, columns, starts):
    result = read_outcome([save(tmp_path / "a.csv", CLEAN)], OCTANE | options)
    assert result["x_names"] == [NAMES[column] for column in columns]
    assert np.array_equal(result["X"], X[:, columns])
    assert result["segment_starts"] == starts


@pytest.mark.parametrize(
    ("start", "bounds"), [(996, "998:1002"), (996, "998:1,002"), (1000, "1,002:1,006")]
)
def test_names_with_thousands_separators(tmp_path, start, bounds):
    names = [f"{start + 2 * column:,}" for column in range(9)]
    path = save(tmp_path / "a.csv", [[f'"{name}"' for name in names], *SPECTRA[1:]])
    options = {"y_files": (save(tmp_path / "y.csv", [row[9:] for row in CLEAN]),)}
    result = read_outcome([path], options)
    assert (result["x_names"], result["segment_starts"]) == (names, ())
    assert np.array_equal(read_outcome([path], options | {"predictors": (bounds,)})["X"], X[:, 1:4])
    unquoted = save(tmp_path / "b.csv", [names, *SPECTRA[1:]])
    assert "names such as 1,000 are split at their comma" in read_outcome([unquoted], options)


def test_a_dash_below_a_lone_response_name_is_named(tmp_path):
    y_file = save(tmp_path / "y.csv", [["octane"], ["-"], *(row[9:] for row in CLEAN[1:])])
    message = read_outcome([save(tmp_path / "x.csv", SPECTRA)], {"y_files": (y_file,)})
    assert "y.csv, line 2 holds only '-'" in message


def test_a_range_of_positions_applies_to_the_validation_set(tmp_path):
    np.save(path := tmp_path / "a.npy", np.column_stack([X, Y]))
    options = ReadOptions(("10",), predictors=("1:2", "5:6"), validate=path)
    data = read_training([path], options, Communicator())
    assert data.segment_starts == (2,)
    assert np.array_equal(read_validation(data, options, Communicator()).X, X[:, [0, 1, 4, 5]])


@pytest.mark.parametrize(
    ("axis", "starts"),
    [
        (np.r_[1100:1140:2, 1400:1440:2], (20,)),
        (np.r_[60:31:-1, 30:0:-1], (29,)),
        (np.r_[400:440:2, 440:600:8], ()),
        (np.arange(900, 960, 1.2).round(), ()),
        ((1e7 / np.linspace(4000, 12000, 60)).round(2), ()),
        (np.r_[900:950:2, 945:990:2], (25,)),
    ],
)
def test_a_jump_in_the_axis_starts_a_segment(tmp_path, axis, starts):
    values = np.random.default_rng(0).normal(size=(6, len(axis) + 1)).astype(str).tolist()
    path = save(tmp_path / "a.csv", [["y", *(f"{x:g}" for x in axis)], *values])
    assert read_outcome([path], {"responses": ("y",)})["segment_starts"] == starts


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (
            CLEAN,
            {"predictors": ("1:10",)},
            "range 1:10 of -x: its axis runs from 'nm900' to 'nm916'",
        ),
        (CLEAN, {"predictors": ("nm900:nm999",)}, "no column 'nm999'"),
        (CLEAN, {"predictors": ("octane",)}, "also a response"),
        (CLEAN, {"exclude": ("15",)}, "no row '15' for --exclude: it has no id column"),
        (with_column("id", IDS), {"exclude": ("3",)}, "its ids are in 'id'"),
        (with_cell(5, 10, "high"), {}, "line 5, column 10 ('octane'): 'high' is not a number"),
        (CLEAN, {"classify": True}, "14 distinct values in 14 rows"),
        (with_column("kind", ["a"] * 14), KIND, "only the class 'a'"),
        (with_column("kind", KINDS), {"responses": ("kind", "octane")}, "with one response"),
        (set_missing((0, c) for c in range(9)), {"max_missing": 0}, "leaves no predictor"),
        (
            set_missing([(3, 2)]),
            {},
            "--drop-missing leaves out 1 of 14 rows and keeps 117 values; "
            "--missing nipals keeps all 125 observed values",
        ),
        (
            set_missing((row, 2) for row in range(6)),
            {},
            "): --max-missing 0 (or --drop 'nm904') leaves out 1 of 9 columns and keeps 112",
        ),
        (
            set_missing([*((row, 2) for row in range(9)), (12, 0), (12, 1)]),
            {},
            "with --drop-missing leaves out 1 of 9 columns and 1 of 14 rows and keeps 104",
        ),
        (set_missing((i, i) for i in range(7)), {}, "): --missing nipals keeps all 119"),
    ],
)
def test_errors_name_the_cause(tmp_path, rows, options, message):
    assert message in read_outcome([save(tmp_path / "a.csv", rows)], OCTANE | options)


@pytest.mark.parametrize("ranks", [None, 3])
def test_options_give_the_same_data_on_any_rank_count(tmp_path, ranks):
    def write(name, rows):
        return [save(tmp_path / f"{name}.csv", rows)]

    sparse = set_missing([(0, 2), (6, 2), (13, 2), (4, 5)])
    with_ids = with_column("id", IDS, set_missing([(12, 0)]))
    unknown = with_cell(14, 10, "c", LABELLED)
    jobs = {
        "ids": (write("ids", with_ids), OCTANE | {"exclude": ("S13", "s02")}),
        "numbers": (write("clean", CLEAN), OCTANE | {"exclude": ("1", "row 14")}),
        "sparse": (write("sparse", sparse), OCTANE | {"max_missing": 0.2, "missing": "nipals"}),
        "remedy": (write("sparse", sparse), OCTANE),
        "classes": (write("classes", with_cell(3, 10, "NA", LABELLED)), KIND),
        "test": (write("all", LABELLED), KIND | {"test": write("test", LABELLED[:3])[0]}),
        "unknown": (write("all", LABELLED), KIND | {"test": write("unknown", unknown)[0]}),
    }
    results = read_on_ranks(jobs, tmp_path, ranks)
    assert np.array_equal(results["ids"]["X"], np.delete(X, [1, 12], axis=0))
    assert format_left_out(results["ids"]["left_out"]) == ["2 excluded"]
    assert results["numbers"]["row_numbers"].tolist() == list(range(2, 14))

    expected = X.copy()
    expected[4, 5] = np.nan
    assert np.array_equal(results["sparse"]["X"], np.delete(expected, 2, axis=1), equal_nan=True)
    assert results["sparse"]["set_aside"] == {"nm904": "21.4% missing"}
    assert results["sparse"]["segment_starts"] == (2,)
    assert "1 of 9 columns and 1 of 14 rows and keeps 104 values" in results["remedy"]

    classes = results["classes"]
    assert (classes["classes"], classes["y_names"]) == (("a", "b", "none"), ["kind"])
    kinds = np.delete(KINDS, 1)[:, None]
    assert np.array_equal(classes["Y"], kinds == classes["classes"])
    assert classes["left_out"] == {"missing response": 1}
    assert results["test"]["Y"].tolist() == [[0, 1, 0]] * 2
    assert "the class is unknown in 1 row(s), at " in results["unknown"]
    assert "unknown.csv, line 14" in results["unknown"]


@pytest.mark.parametrize("min_arrow_bytes", [0, 1 << 30])
def test_na_values_are_words_or_numbers(tmp_path, monkeypatch, min_arrow_bytes):
    monkeypatch.setattr(text, "MIN_ARROW_BYTES", min_arrow_bytes)
    rows = set_missing([(0, 1), (5, 9)], "no_data", set_missing([(2, 3), (7, 9)], "-999.0"))
    options = OCTANE | {"na_values": ("No_Data", "-999"), "drop_missing": True}
    result = read_outcome([save(tmp_path / "a.csv", rows)], options)
    assert result["left_out"] == {"missing response": 2, "missing predictor": 2}
    assert np.array_equal(result["X"], np.delete(X, [0, 2, 5, 7], axis=0))


def test_na_values_apply_to_binary_files(tmp_path):
    table = np.column_stack([X, Y]).astype(np.float32)
    table[3, 4] = -999.9
    np.save(path := tmp_path / "a.npy", table)
    options = ReadOptions(("10",), na_values=("-999.9",))
    data = read_training([path], options, Communicator())
    assert np.argwhere(np.isnan(data.X[:])).tolist() == [[3, 4]]
    with pytest.raises(InputError, match="row 4, column 5: --drop-missing leaves out 1 of 14"):
        check_finite_predictors(data, options, Communicator())


def test_numeric_classes_are_sorted_by_value(tmp_path):
    labels = ["10", "2", "2.0", "-1"] * 3 + ["10", "-1"]
    path = save(tmp_path / "a.csv", with_column("kind", labels, SPECTRA))
    result = read_outcome([path], KIND | {"classify": True})
    assert result["classes"] == ("-1", "2", "10")
    assert result["Y"].argmax(axis=1).tolist() == [2, 1, 1, 0] * 3 + [2, 0]


@pytest.mark.parametrize("form", ["ids", "header", "bare", "array"])
def test_classes_in_a_response_file(tmp_path, form):
    rows = {
        "ids": [["id", "kind"], *map(list, zip(IDS[::-1], KINDS[::-1], strict=True))],
        "header": [["kind"], *([kind] for kind in KINDS)],
    }.get(form, [[kind] for kind in KINDS])
    path = save(tmp_path / "x.csv", with_column("id", IDS, SPECTRA))
    options = {"y_files": (save(tmp_path / "y.csv", rows),)}
    if form == "array":
        np.savez(path := tmp_path / "a.npz", X=X, kind=KINDS)
        options = KIND
    result = read_outcome([path], options)
    assert not isinstance(result, str), result
    assert [result["classes"][index] for index in result["Y"].argmax(axis=1)] == KINDS


def test_the_coffee_file_holds_two_classes(shared):
    path = shared / "raw" / "FTIR_Spectra_instant_coffee.csv"
    result = read_outcome([path], {"transpose": True, "responses": ("Wavenumbers",)})
    assert result["classes"] == ("Arabica", "Robusta")
    assert result["Y"].sum(axis=0).tolist() == [29, 27]
    assert (result["X"].shape, result["segment_starts"]) == ((56, 286), ())


def test_a_test_set_in_other_arrays_of_the_training_file(tmp_path):
    np.savez(path := tmp_path / "a.npz", X=X[:7], y=Y[:7], X_test=X[7:], y_test=Y[7:])
    options = {"sheet": "X", "y_sheet": "y", "test": path, "test_sheet": "X_test"}
    assert "name the test responses with --test-y-sheet" in read_outcome([path], options)
    result = read_outcome([path], options | {"test_y_sheet": "y_test"})
    assert np.array_equal(np.column_stack([result["X"], result["Y"]]), np.c_[X, Y][7:])


def test_evaluation_reads_a_models_responses_or_classes(tmp_path):
    def read(rows, y_names, classes=None, **options):
        paths, options = [save(tmp_path / "a.csv", rows)], ReadOptions(**options)
        return read_evaluation(paths, NAMES, True, y_names, classes, options, Communicator())

    y_file = save(tmp_path / "y.csv", [row[9:] for row in CLEAN])
    data = read(SPECTRA, ["octane"], y_files=(y_file,), exclude=("1",))
    assert np.array_equal(np.column_stack([data.X, data.Y]), np.c_[X, Y][1:])
    assert read(LABELLED[:3], ["kind"], ["a", "b"]).Y.tolist() == [[0, 1]] * 2
    with pytest.raises(InputError, match="give them with --y-file"):
        read(SPECTRA, ["octane"])
