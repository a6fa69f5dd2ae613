"""What a data set holds beside X and Y, windows, and reading for a model."""

import numpy as np
import pytest

from gpu_ppls.distributed.communicator import Communicator
from gpu_ppls.errors import InputError
from gpu_ppls.io import ReadOptions, dataset_from_series, read_matching, read_training
from tests.data import forms
from tests.data.forms import CLEAN, COUNT, IDS, NAMES, OCTANE, ROWS, save, with_cell, with_column
from tests.data.ranks import read_on_ranks, read_outcome

SERIES = np.sin(np.arange(20.0))


def read_for_model(path, y_names=None, x_names=NAMES, named=True, **options):
    return read_matching([path], x_names, named, y_names, ReadOptions(**options), Communicator())


@pytest.mark.parametrize("ranks", [None, 3])
def test_rows_keep_their_labels_and_numbers(tmp_path, ranks):
    batches = list("aabbbccccddeee")
    table = with_column("batch", batches, with_column("w", COUNT, with_cell(4, 10, "")), at=5)
    roles = OCTANE | {"groups": "batch", "weights": "w"}
    spectra = with_column("id", IDS, [row[:9] for row in CLEAN])
    references = with_column("id", IDS, [[row[0], row[5], row[-1]] for row in table])
    y_file = save(tmp_path / "y.csv", [references[0], *references[:0:-1]])
    replicates = [*spectra[:2], *spectra[1:3]]
    incomplete = [
        ["t", "level"],
        *([f"day {t}", "" if t == 9 else repr(v)] for t, v in enumerate(SERIES.tolist())),
    ]
    np.save(tmp_path / "two.npy", np.eye(2, dtype=np.float32))
    jobs = {
        "one file": ([save(tmp_path / "a.csv", table)], roles),
        "two files": ([save(tmp_path / "x.csv", spectra)], roles | {"y_files": (y_file,)}),
        "replicates": (
            [save(tmp_path / "r.csv", replicates)],
            OCTANE | {"y_files": (y_file,), "drop_missing": True},
        ),
        "series": ([save(tmp_path / "s.csv", incomplete)], {"window": 3, "drop_missing": True}),
        "few": ([tmp_path / "two.npy"], {"responses": ("2",)}),
        "few windows": ([tmp_path / "s.csv"], {"window": 3, "rows": 4}),
    }
    results = read_on_ranks(jobs, tmp_path, ranks)
    kept = np.delete(np.arange(14), 2)
    for result in (results["one file"], results["two files"]):
        assert np.array_equal(result["X"], forms.X[kept])
        assert result["row_numbers"].tolist() == result["weights"].tolist() == list(kept + 1)
        assert result["groups"].tolist() == [batches[row] for row in kept]
    assert results["one file"]["set_aside"] == {"w": "weights", "batch": "groups"}
    assert results["replicates"]["Y"][:, 0].tolist() == forms.Y[[0, 0, 1]].tolist()
    assert "12 row(s) have an id that is not in the data" in results["replicates"]["notes"][0]

    series, targets = results["series"], np.r_[3:9, 13:20]
    assert np.array_equal(series["X"], [SERIES[t - 3 : t] for t in targets])
    assert np.array_equal(series["Y"][:, 0], SERIES[targets])
    assert np.array_equal(series["row_numbers"], targets + 1)
    assert series["ids"].tolist() == [f"day {t}" for t in targets]
    assert series["left_out"] == {"missing response": 1, "missing predictor": 3}
    assert results["few"]["X"].dtype == np.float32
    assert results["few"]["shares"] == ([1, 1, 0] if ranks else [2])
    assert results["few windows"]["X"].tolist() == [SERIES[:3].tolist()]


def test_windows_are_a_view_of_the_series():
    data = dataset_from_series(SERIES, 4, Communicator(), "x")
    assert data.X.shape == (16, 4)
    assert np.shares_memory(data.X, SERIES)
    assert (data.X[5].tolist(), data.Y[5, 0]) == (SERIES[5:9].tolist(), SERIES[9])
    assert (data.x_names[0], data.x_names[-1], data.y_names) == ("x[t-4]", "x[t-1]", ["x"])
    assert (data.format_location(5, 1), data.format_location(5)) == ("x, value 7", "x, value 10")


def test_a_model_finds_its_series_among_others(tmp_path):
    path = save(tmp_path / "a.csv", CLEAN)
    fitted = read_training([path], ReadOptions(("nm904",), window=2), Communicator())
    data = read_for_model(path, x_names=fitted.x_names, named=False, window=2)
    assert np.array_equal(data.X, np.column_stack([forms.X[:-2, 2], forms.X[1:-1, 2]]))
    assert data.Y is None


def test_a_column_that_is_empty_only_in_the_sample_is_not_lost(tmp_path):
    rows = [["a", "late", "note", "y"], *([str(n % 7), "", "", str(n % 5)] for n in range(900))]
    path = save(tmp_path / "a.csv", with_cell(600, 2, "0.5", with_cell(650, 3, "wet", rows)))
    assert "missing in 899 row(s)" in read_outcome([path], {"responses": ("y",)})
    result = read_outcome([path], {"responses": ("y",), "drop": ("late",)})
    assert result["set_aside"] == {"late": "dropped", "note": "text"}


@pytest.mark.parametrize("name", ["acid", "lipid", "NO", "index", "Sample weight", "time"])
def test_a_measurement_in_the_first_column_stays(tmp_path, name):
    path = save(tmp_path / "a.csv", with_cell(1, 1, name))
    assert read_outcome([path], OCTANE)["x_names"][0] == name


@pytest.mark.parametrize(
    "content",
    [
        "Scans,32\nid,y\na,1.5\nb,2.5\nc,0.5\n",
        "Lab,2\n\nSample;y\n7;1,5\n8;2,5\n9;0,5\n",
        ",0\n0,1.5\n1,2.5\n2,0.5\n",
        "Lab 2, run 3\nname y\na 1,5\nb 2,5\nc 0,5\n",
        "Lab 2, run 3\nname,y\nOil 1,1.5\nOil 2,2.5\nOil 3,0.5\n",
        "Lab 2, run 3\ny\n1,5\n2,5\n0,5\n",
        "1 1.5\n2 2.5\n3 0.5\n",
        "y\n(mg/l)\n1.5\n2.5\n0.5\n",
        "y\n1,5\n2,5\n0,5e0\n",
        "0.15D+01\n0.25D+01\n0.5D+00\n",
    ],
)
def test_narrow_response_files(tmp_path, content):
    x = save(tmp_path / "x.csv", [row[:9] for row in CLEAN[:4]])
    result = read_outcome([x], {"y_files": (save(tmp_path / "y.txt", content),)})
    assert not isinstance(result, str), result
    assert result["Y"].tolist() == [[1.5], [2.5], [0.5]]


def test_columns_are_matched_by_name(tmp_path):
    rows = with_column("extra", ["?!", *COUNT[1:]], with_column("Sample", IDS), at=3)
    rows = [[cell.upper() for cell in [row[0], *row[:0:-1]]] for row in rows]
    data = read_for_model(save(tmp_path / "a.csv", rows))
    assert np.array_equal(data.X, forms.X)
    assert (data.Y, data.ids.tolist(), data.id_name) == (None, IDS, "SAMPLE")
    assert np.array_equal(read_for_model(tmp_path / "a.csv", ["octane"]).Y[:, 0], forms.Y)


def test_wavelengths_match_by_value(tmp_path):
    rows = [[f"{name}.00" for name in forms.WAVELENGTHS], ROWS[0][:9]]
    data = read_for_model(save(tmp_path / "a.csv", rows), x_names=forms.WAVELENGTHS)
    assert np.array_equal(data.X, forms.X[:1])


def test_predicting_keeps_every_row(tmp_path):
    path = save(tmp_path / "a.csv", with_cell(3, 2, "", with_cell(5, 10, "")))
    data = read_for_model(path, drop_missing=True)
    assert np.argwhere(np.isnan(data.X)).tolist() == [[1, 1]]
    assert (len(data.X), data.total_rows) == (14, 14)
    assert data.format_location(1, 1).endswith("line 3, column 2 ('nm902')")
    assert read_for_model(path, ["octane"], drop_missing=True).total_rows == 12


def test_without_names_columns_match_by_position(tmp_path):
    bare = save(tmp_path / "bare.csv", [row[:9] for row in ROWS])
    y_file = save(tmp_path / "y.csv", [row[9:] for row in ROWS])
    data = read_for_model(bare, ["octane"], y_files=(y_file,))
    assert np.array_equal(data.X, forms.X)
    assert np.array_equal(data.Y[:, 0], forms.Y)
    clean = save(tmp_path / "clean.csv", CLEAN)
    assert np.array_equal(read_for_model(clean, named=False, drop=("octane",)).X, forms.X)
    assert np.array_equal(read_for_model(clean, named=False, groups="octane").X, forms.X)
    with pytest.raises(InputError, match=r"10 columns of numbers.*9 predictors.*--drop"):
        read_for_model(clean, named=False)


def test_missing_columns_are_named(tmp_path):
    path = save(tmp_path / "a.csv", [row[2:] for row in CLEAN])
    with pytest.raises(InputError, match=r"lacks 2 column\(s\) of the model: 'nm900', 'nm902'"):
        read_for_model(path)
    with pytest.raises(InputError, match="'density'"):
        read_for_model(path, ["density"], x_names=NAMES[2:])
