"""Lags, time order, gaps in time, and the input of a forecast."""

import numpy as np
import pandas as pd
import pytest

from gpu_ppls.distributed.communicator import Communicator
from gpu_ppls.errors import InputError
from gpu_ppls.io import (
    ReadOptions,
    partition,
    read_matching,
    read_series_end,
    read_training,
    sources,
)
from tests.data.forms import save
from tests.data.ranks import read_on_ranks, read_outcome

VALUES = np.random.default_rng(3).normal(size=(20, 3)).round(4)
DATES = np.datetime_as_string(np.datetime64("2024-02-20") + np.arange(20))
LAGS = {"responses": ("NOX",), "lags": 2}
LAG_NAMES = ["AT[t-2]", "AP[t-2]", "AT[t-1]", "AP[t-1]", "AT[t]", "AP[t]"]


def save_table(path, rows=slice(None), values=VALUES, header=("date", "AT", "AP", "NOX")):
    return save(path, [header, *np.column_stack([DATES, values.astype(str)])[rows].tolist()])


def save_series(path, name, labels):
    return save(path, [[name, "level"], *([label, f"{i % 7}.5"] for i, label in enumerate(labels))])


def stack_lags(targets):
    return np.array([VALUES[t - 2 : t + 1, :2].ravel() for t in targets])


@pytest.mark.parametrize("ranks", [None, 3])
def test_lags_follow_the_time_column(tmp_path, ranks):
    clean, present = save_table(tmp_path / "clean.csv"), np.delete(np.arange(20), 7)
    shuffled = np.random.default_rng(0).permutation(20)
    incomplete = VALUES.copy()
    incomplete[7, 0] = incomplete[13, 2] = np.nan
    y_file = save(tmp_path / "y.csv", [["NOX"], *VALUES[::-1, 2:].astype(str).tolist()])
    x_file = save_table(tmp_path / "x.csv", np.s_[::-1], VALUES[:, :2], ("date", "AT", "AP"))
    all_targets, gap_targets = np.r_[2:20], np.r_[2:7, 10:20]
    cases = {
        "clean": (clean, {}, all_targets, {}),
        "few": (clean, {"rows": 4}, np.r_[2:4], {}),
        "shuffled": (save_table(tmp_path / "s.csv", shuffled), {}, all_targets, {}),
        "y file": (x_file, {"y_files": (y_file,)}, all_targets, {}),
        "gap": (save_table(tmp_path / "g.csv", present[::-1]), {}, gap_targets, {"time gap": 2}),
        "test": (clean, {"test": tmp_path / "g.csv"}, gap_targets, {"time gap": 2}),
        "excluded": (clean, {"exclude": (DATES[7],)}, gap_targets, {"excluded": 3}),
        "missing": (
            save_table(tmp_path / "m.csv", values=incomplete),
            {"drop_missing": True},
            np.r_[2:7, 10:13, 14:20],
            {"missing response": 1, "missing predictor": 3},
        ),
    }
    jobs = {name: ([path], LAGS | options) for name, (path, options, *_) in cases.items()}
    jobs["error"] = [tmp_path / "m.csv"], LAGS
    jobs["window"] = [tmp_path / "g.csv"], {"responses": ("NOX",), "window": 2}
    jobs["no lag"] = [clean], LAGS | {"lags": 0}
    results = read_on_ranks(jobs, tmp_path, ranks)
    for name, (_, _, targets, left_out) in cases.items():
        result, responses = results[name], (incomplete if name == "missing" else VALUES)[:, 2:]
        assert np.array_equal(result["X"], stack_lags(targets)), name
        assert np.array_equal(result["Y"], responses[targets]), name
        assert np.array_equal(result["last_values"], responses[targets - 1], equal_nan=True), name
        assert result["ids"].tolist() == DATES[targets].tolist(), name
        assert (result["x_names"], result["left_out"]) == (LAG_NAMES, left_out), name
        assert result["total_rows"] == len(targets), name
    assert np.array_equal(shuffled[results["shuffled"]["row_numbers"] - 1], all_targets)
    assert "missing in 1 row(s)" in results["error"] and "line 9, column 2" in results["error"]
    window = results["window"]
    assert np.array_equal(window["X"], [VALUES[t - 2 : t, 2] for t in gap_targets])
    assert np.array_equal(window["last_values"], window["X"][:, -1:])
    assert "('AT', 'AP'): to predict from them, give --lags" in window["notes"][-1]
    assert np.array_equal(results["no lag"]["last_values"][1:], VALUES[:-1, 2:])
    assert np.isnan(results["no lag"]["last_values"][0, 0])


def test_lags_are_a_view_also_around_a_gap(tmp_path):
    path = save_table(tmp_path / "a.csv", np.delete(np.arange(20), 7)[::-1])
    data = read_training([path], ReadOptions(**LAGS), Communicator())
    assert data.X.matrix.strides == (16, 8)
    assert data.segment_starts == (2, 4)
    assert data.format_location(0, 1).endswith("line 20, column 3 ('AP')")


def test_a_line_of_spaces_is_no_sample(tmp_path):
    content = (
        save_table(tmp_path / "a.csv").read_text().replace("\n2024-03-01", "\n    \n2024-03-01")
    )
    result = read_outcome([save(tmp_path / "b.csv", content)], LAGS)
    assert np.array_equal(result["X"], stack_lags(range(2, 20)))


def test_lags_beyond_memory_are_read_in_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "MAX_UNCHECKED_BYTES", 0)
    monkeypatch.setattr(partition, "get_free_host_memory", lambda _: 100)
    np.save(path := tmp_path / "a.npy", VALUES)
    data = read_training([path], ReadOptions(("3",), lags=2), Communicator())
    assert isinstance(data.X, sources.LazyRows)
    assert np.array_equal(data.X[3:9], stack_lags(range(5, 11)))
    new = read_matching(
        [path], data.x_names, True, None, ReadOptions(lags=2, drop=("3",)), Communicator()
    )
    assert np.array_equal(new.X[:], data.X[:])


def test_a_lagged_model_finds_its_columns_by_name(tmp_path):
    path = save_table(tmp_path / "a.csv", values=VALUES[:, ::-1], header=("date", "z", "AP", "AT"))
    data = read_matching([path], LAG_NAMES, True, None, ReadOptions(lags=2), Communicator())
    assert np.array_equal(data.X, stack_lags(range(2, 20)))
    assert (data.Y, data.ids.tolist()) == (None, DATES[2:].tolist())


@pytest.mark.parametrize(
    ("name", "labels", "following"),
    [
        ("t", "0.1 0.2 0.3 0.4", ["0.5", "0.6"]),
        ("Year", "2024 2023 2022 2021", ["2025", "2026"]),
        ("date", "20240129 20240130 20240131", ["20240201", "20240202"]),
        ("timestamp", "1700000000 1700000060 1700000120", ["1700000180", "1700000240"]),
        ("", "2023-11-30 2023-12-31 2024-01-31", ["2024-02-29", "2024-03-31"]),
        ("Month", "2023-10 2023-11 2023-12", ["2024-01", "2024-02"]),
        ("day", "29.01.2024 30.01.2024 31.01.2024", ["01.02.2024", "02.02.2024"]),
        ("day", "1/30/2024 1/31/2024 2/1/2024", ["02/02/2024", "02/03/2024"]),
        ("day", "01/01/2024 01/02/2024 01/03/2024", ["4", "5"]),
        ("date", " ".join(f"2024-01-{d:02}" for d in (4, 5, 8, 9, 10, 11, 12)), ["2024-01-15"]),
        ("clock", "23:58 23:59 00:00", ["00:01", "00:02"]),
        (
            "at",
            " ".join(f"2024-01-01T{h}:00:00+02:00" for h in (21, 22, 23)),
            ["2024-01-02T00:00:00+02:00"],
        ),
        ("Timestamp", "202401312200 202401312300 202402010000", ["202402010100"]),
        ("at", "2024-01-31_21-00-00 2024-01-31_22-00-00 2024-01-31_23-00-00", ["2024-02-01 00:00"]),
        ("time_utc", "1700000000 1700000060 1700000120", ["1700000180"]),
        ("id", "10 20 30", ["40", "50"]),
        ("id", "a b c", ["4", "5"]),
    ],
)
def test_a_forecast_continues_the_labels(tmp_path, name, labels, following):
    path = save_series(tmp_path / "a.csv", name, labels := labels.split())
    end = read_series_end(
        [path], ["level[t-2]", "level[t-1]"], len(following), ReadOptions(), Communicator()
    )
    assert end.labels == following
    assert end.values.tolist() == (
        [1.5, 0.5] if name == "Year" else [len(labels) - 1.5, len(labels) - 0.5]
    )
    assert read_outcome([path], {"window": 2})["left_out"] == {}


def test_a_date_and_a_time_of_day_in_two_columns(tmp_path):
    times = [f"2024-01-0{1 + h // 24},{h % 24}:00" for h in (21, 22, 23, 24, 28, 29, 30)]
    result = read_outcome([save_series(tmp_path / "a.csv", "Date,Time", times)], {"window": 2})
    assert (result["row_numbers"].tolist(), result["left_out"]) == ([3, 4, 7], {"time gap": 2})


@pytest.mark.parametrize(
    ("name", "labels"), [("T", "9 8 7 5"), ("hour", "23 0 1 0"), ("id", "9 8 7 1")]
)
def test_other_columns_do_not_reorder_a_series(tmp_path, name, labels):
    path = save_series(tmp_path / "a.csv", name, labels.split())
    result = read_outcome([path], {"responses": ("level",), "window": 1})
    assert result["row_numbers"].tolist() == [2, 3, 4]


def test_a_forecast_needs_a_complete_last_window(tmp_path):
    path, names = save_series(tmp_path / "a.csv", "t", "12358"), ["level[t-2]", "level[t-1]"]
    with pytest.raises(InputError, match=r"line 6, column 1 \('t'\) follows a gap"):
        read_series_end([path], names, 1, ReadOptions(), Communicator())
    end = read_series_end([path], names, 1, ReadOptions(drop=("t",)), Communicator())
    assert (end.values.tolist(), end.label_name, end.labels) == ([3.5, 4.5], "row", ["6"])
    with pytest.raises(InputError, match=r"line 6, .* is missing"):
        read_series_end([path], names, 1, ReadOptions(na_values=("4.5",)), Communicator())
    with pytest.raises(InputError, match="gives 1 values, and a forecast needs the last 2"):
        read_series_end([path], names, 1, ReadOptions(rows=1), Communicator())


@pytest.mark.parametrize(
    ("pattern", "following"),
    [
        ("%Y-%m-%d %H:%M:%S UTC", "2024-02-01 03:00:00"),
        ('"%d/%m/%Y, %H:%M"', "01/02/2024 03:00"),
        ("%d.%m.%Y %H:%M:%S +01:00", "01.02.2024 03:00:00"),
        ("%a %b %d %H:%M:%S CET %Y", "Feb 01, 2024 03:00:00"),
        ('"%a, %d %b %Y %H:%M:%S GMT"', "01 Feb 2024 03:00:00"),
        ("%Y%m%d%H%M%S", "20240201030000"),
    ],
)
def test_newest_first_exports_are_forecast_from_their_end(tmp_path, pattern, following):
    labels = pd.date_range("2024-01-31 21:00", periods=6, freq="h").strftime(pattern)[::-1]
    lines = (f"{label},{index}.5\n" for index, label in enumerate(labels))
    path = save(tmp_path / "a.csv", "Timestamp,level\n" + "".join(lines))
    end = read_series_end([path], ["level[t-2]", "level[t-1]"], 1, ReadOptions(), Communicator())
    assert (end.values.tolist(), end.labels) == ([1.5, 0.5], [following])


@pytest.mark.parametrize("ranks", [None, 3])
def test_no_window_spans_a_repeated_or_restarted_time(tmp_path, ranks):
    repeated = np.r_[0:5, 4:9]
    columns = {
        "dates": ("date", DATES[repeated]),
        "numbers": ("time", repeated),
        "batches": ("time", np.r_[0:5, 0:5]),
        "hours": ("hour", np.r_[0:5, 0:5]),
        "coarse": ("date", DATES[np.arange(10) // 2]),
    }
    jobs = {
        key: (
            [save_series(tmp_path / f"{key}.csv", name, map(str, labels))],
            {"responses": ("level",), "window": 2},
        )
        for key, (name, labels) in columns.items()
    }
    results = read_on_ranks(jobs, tmp_path, ranks)
    for key, result in results.items():
        expected = [*range(3, 11)] if key in ("hours", "coarse") else [3, 4, 5, 8, 9, 10]
        assert result["row_numbers"].tolist() == expected, key
    assert "1 repeated time(s), which no window spans" in results["dates"]["notes"][0]
    assert "10 rows for 5 times" in results["coarse"]["notes"][0]


def test_a_forecast_refuses_a_repeated_time(tmp_path):
    path, names = save_series(tmp_path / "a.csv", "t", "12344"), ["level[t-2]", "level[t-1]"]
    with pytest.raises(InputError, match=r"line 6, column 1 \('t'\) repeats the previous time"):
        read_series_end([path], names, 1, ReadOptions(), Communicator())
