"""Every way of saving a table gives the clean table."""

import numpy as np
import pytest

from gpu_ppls.io import array_formats, text, text_file
from tests.data import forms
from tests.data.ranks import read_on_ranks, read_outcome

WRITERS = {
    "hdf5": [forms.add_hdf5_forms],
    "others": [forms.add_text_forms, forms.add_paired_forms, forms.add_binary_forms],
}


@pytest.fixture(scope="module", params=WRITERS)
def saved(request, tmp_path_factory):
    return forms.write_forms(tmp_path_factory.mktemp("forms"), WRITERS[request.param])


def find_differences(form, result):
    if isinstance(result, str):
        return result
    expected = {"X": forms.X, "Y": forms.Y[:, None], "total_rows": 14, **form.expected}
    return {k: result[k] for k, value in expected.items() if not np.array_equal(result[k], value)}


def assert_all_clean(saved, results):
    found = {name: find_differences(form, results[name]) for name, form in saved.items()}
    assert not (wrong := {name: difference for name, difference in found.items() if difference}), (
        wrong
    )


def read_all(saved):
    return {name: read_outcome(form.paths, form.options) for name, form in saved.items()}


def test_on_one_rank(saved):
    assert_all_clean(saved, read_all(saved))


def test_on_three_ranks(saved, tmp_path):
    jobs = {name: (form.paths, form.options) for name, form in saved.items()}
    results = read_on_ranks(jobs, tmp_path, 3)
    assert_all_clean(saved, results)
    others = ("clean.csv", "blank-rows.csv", "blocks", "npy-shards", "parquet", "xlsx-plain")
    for name in ["hdf5"] if "hdf5" in saved else others:
        assert results[name]["shares"] == [5, 5, 4], name


@pytest.mark.parametrize("block_bytes", [7, 250, 1 << 19])
@pytest.mark.parametrize("bulk_bytes", [0, 1 << 30], ids=["in bulk", "by cell"])
def test_however_text_is_cut_and_parsed(saved, monkeypatch, block_bytes, bulk_bytes):
    monkeypatch.setattr(text_file, "BLOCK_BYTES", block_bytes)
    monkeypatch.setattr(text, "MIN_ARROW_BYTES", bulk_bytes)
    assert_all_clean(saved, read_all(saved))


def test_when_nothing_fits_in_memory(saved, monkeypatch):
    monkeypatch.setattr(
        array_formats, "fits_in_memory", lambda *_: True
    )  # these can only be read whole
    monkeypatch.setattr("gpu_ppls.io.files.fits_in_memory", lambda *_: False)
    monkeypatch.setattr("gpu_ppls.io.sources.fits_in_memory", lambda *_: False)
    monkeypatch.setattr("gpu_ppls.io.files.MAX_OPEN_FILES", 1)
    assert_all_clean(saved, read_all(saved))


@pytest.mark.parametrize("ranks", [None, 3])
def test_real_files(shared, tmp_path, ranks):
    raw = shared / "raw"
    jobs = {
        "cane": ([raw / "F750.CSV"], {"y_files": (raw / "References.csv",), "responses": ("TS",)}),
        "coffee": (
            [raw / "FTIR_Spectra_instant_coffee.csv"],
            {"transpose": True, "responses": ("Group Code:",)},
        ),
        "soil": ([shared / "nirsoil.csv"], {"responses": ("Nt",), "drop": ("Ciso", "CEC")}),
        "series": ([shared / "santafe_d.txt"], {"window": 300, "rows": 5340}),
    }
    cane, coffee, soil, series = read_on_ranks(jobs, tmp_path, ranks).values()
    assert cane["X"].shape == (57, 231)
    assert cane["left_out"] == {"missing response": 3}
    assert (cane["ids"][3], cane["Y"][3, 0], cane["X"][3, 0]) == ("104", 50.42, 0.19876)
    assert coffee["X"].shape == (56, 286)
    assert (coffee["x_names"][0], coffee["X"][1, 0]) == ("810.548", 10.36424268)
    assert coffee["Y"][:, 0].tolist() == [1] * 29 + [2] * 27
    table = np.genfromtxt(shared / "nirsoil.csv", delimiter=",", skip_header=1)
    assert soil["X"].shape == (645, 350)
    assert np.array_equal(soil["X"], table[~np.isnan(table[:, 350]), :350])
    assert series["X"].shape == (5040, 300)
    assert np.array_equal(series["Y"][:, 0], np.loadtxt(shared / "santafe_d.txt")[300:5340])
