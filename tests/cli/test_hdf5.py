"""What HDF5 files hold besides plain data sets."""

import sys
from pathlib import Path

import numpy as np
import pytest

from tests.cli.spectra import BASE, X, assert_model, assert_rejected

h5py = pytest.importorskip("h5py")


def write_arrays(name="a.h5", **arrays):
    with h5py.File(name, "w") as file:
        file.update(arrays)


def set_attributes(name, **attributes):
    with h5py.File("a.h5", "r+") as file:
        file[name].attrs.update(attributes)


def test_packed_responses_are_unpacked(run_on_ranks):
    packed = np.r_[-9999, (BASE.fat.values[1:] - 20) * 100].round().astype("i2")
    write_arrays(X=X.values, fat=packed)
    set_attributes("fat", _FillValue=np.int16(-9999), scale_factor=0.01, add_offset=20.0)
    assert_model(run_on_ranks, "a.h5 -y fat", BASE[1:])


@pytest.mark.parametrize(
    ("dtype", "marker", "attributes"),
    [
        (">i4", -1, {"missing_value": [-2, -1]}),
        ("u2", 65535, {"valid_range": [0, 60000]}),
        ("i2", -1, {"_Unsigned": "true", "_FillValue": np.int16(-1)}),
        ("f4", -999.9, {"_FillValue": -999.9}),
    ],
)
def test_packed_predictors_are_unpacked(run, dtype, marker, attributes):
    packed = (X.values * 50_000).round().astype(int).astype(dtype)
    packed[4, 2] = marker
    write_arrays(X=packed, fat=BASE.fat.values)
    set_attributes("X", scale_factor=2e-5, **attributes)
    assert_rejected(run, "fit a.h5 -y fat", "row 5, column 3")
    assert_model(run, "a.h5 -y fat --drop-missing", BASE.drop("s5"))


def test_a_virtual_data_set_needs_its_sources(run_on_ranks):
    Path("data").mkdir()
    layout = h5py.VirtualLayout(X.shape, "f8")
    for name, rows in (("first.h5", slice(0, 15)), ("second.h5", slice(15, 30))):
        write_arrays(f"data/{name}", X=X.values[rows])
        layout[rows] = h5py.VirtualSource(name, "X", (15, 24))
    with h5py.File("data/a.h5", "w") as file:
        file.create_virtual_dataset("X", layout)
        file["fat"] = BASE.fat.values
    assert_model(run_on_ranks, "data/a.h5 -y fat")
    write_arrays("data/second.h5", renamed=X.values[15:])
    assert_rejected(run_on_ranks, "fit data/a.h5 -y fat", "'X' in second.h5 is missing")
    Path("data/first.h5").unlink()
    assert_rejected(run_on_ranks, "fit data/a.h5 -y fat", "'X' in first.h5 is missing")


def test_an_unwritten_data_set_is_not_zeros(run):
    with h5py.File("a.h5", "w") as file:
        file["X"] = X.values
        file.create_dataset("fat", (30,), "f8")
    assert_rejected(run, "fit a.h5 -y fat", "'fat'", "no values were written")


def test_links_are_followed(run_on_ranks):
    write_arrays("raw.h5", padding=np.ones(99), **{"run/spectra": X.values})
    links = {"run": h5py.ExternalLink("raw.h5", "/run"), "fat": h5py.SoftLink("/lab/values")}
    links |= {"alias": h5py.SoftLink("/run/spectra"), "lab/loop": h5py.SoftLink("/lab")}
    write_arrays(**{"lab/values": BASE.fat.values, "stale": h5py.SoftLink("/absent")}, **links)
    assert_model(run_on_ranks, "a.h5 -y fat")
    assert_model(run_on_ranks, "a.h5 -y fat --sheet run/spectra")


def test_a_broken_link_is_named(run):
    write_arrays(X=h5py.ExternalLink("absent.h5", "/X"), dark=X.values, fat=BASE.fat.values)
    assert_rejected(run, "fit a.h5 -y fat", "link 'X' is missing")


def test_a_missing_filter_names_the_plugin_package(run, monkeypatch):
    zstd = 32015
    if h5py.h5z.filter_avail(zstd):
        pytest.skip("the Zstd filter is installed")
    monkeypatch.setitem(sys.modules, "hdf5plugin", None)
    with h5py.File("a.h5", "w") as file:
        file["fat"] = BASE.fat.values
        options = {"chunks": X.shape, "compression": zstd, "allow_unknown_filter": True}
        file.create_dataset("X", X.shape, "f8", **options).id.write_direct_chunk((0, 0), b"zstd")
    assert_rejected(run, "fit a.h5 -y fat", "pip install hdf5plugin")


def write_partly(rows, columns=24, **options):
    with h5py.File("a.h5", "w") as file:
        file["fat"] = BASE.fat.values
        file.create_dataset("X", X.shape, "f8", **options)[:rows, :columns] = X.values[
            :rows, :columns
        ]


@pytest.mark.parametrize("chunks", [(5, 8), (16, 24), None])
def test_unwritten_rows_are_not_zeros(run, chunks):
    write_partly(20, chunks=chunks)
    assert_rejected(run, "fit a.h5 -y fat", "from row 21 of 30", "--rows 20")
    assert_model(run, "a.h5 -y fat --rows 20", BASE[:20])


def test_unwritten_columns_are_not_zeros(run_on_ranks):
    write_partly(30, 16, chunks=(5, 8), compression="gzip")
    assert_rejected(run_on_ranks, "fit a.h5 -y fat", "never written from row 1 ")


@pytest.mark.parametrize("fill_value", [np.nan, -999])
def test_a_chosen_fill_value_is_missing(run, fill_value):
    write_partly(22, chunks=(5, 8), fillvalue=fill_value)
    assert_rejected(run, "fit a.h5 -y fat", "row 23, column 1")
    assert_model(run, "a.h5 -y fat --drop-missing", BASE[:22])
