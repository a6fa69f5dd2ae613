"""R data files, netCDF files and MATLAB structs."""

import bz2
import gzip
import io
import lzma
import pickle
import struct
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.io import savemat

import gpu_ppls
from gpu_ppls.io import limits
from tests.cli.spectra import (
    BASE,
    TEST,
    WAVELENGTHS,
    X,
    Y,
    assert_model,
    assert_predictions,
    assert_rejected,
)

IDS, FAT = list(BASE.index), BASE.fat.to_numpy()


def pack_integers(*values):
    return struct.pack(f">{len(values)}i", *values)


def pack_string(text):
    return pack_integers(9 | 8 << 12, len(text.encode())) + text.encode()


def pack_pairs(members):
    tag = pack_integers(2 | 1 << 10, 1)
    pairs = (tag + pack_string(name) + pack_object(value) for name, value in members.items())
    return b"".join(pairs) + pack_integers(254)


def pack_object(value, **attributes):
    """R's XDR serialization. A tuple is a list, and bytes are serialized already."""
    if isinstance(value, bytes):
        return value
    if isinstance(value, dict):
        return pack_object(tuple(value.values()), names=list(value), **attributes)
    if isinstance(value, pd.DataFrame):
        return pack_object(value.to_numpy(), dimnames=(list(value.index), list(value)))
    if isinstance(value, np.ndarray):
        kind, dtype = (14, ">f8") if value.dtype.kind == "f" else (13, ">i4")
        body, size = value.astype(dtype).tobytes("F"), value.size
        attributes |= {"dim": np.array(value.shape)} if value.ndim > 1 else {}
    else:
        kind, pack = (19, pack_object) if isinstance(value, tuple) else (16, pack_string)
        body, size = b"".join(map(pack, value)), len(value)
    suffix = pack_pairs(attributes) if attributes else b""
    return pack_integers(kind | bool(attributes) << 9, size) + body + suffix


def pack_frame(columns, row_names=IDS):
    return pack_object(columns, **{"class": ["data.frame"], "row.names": row_names})


def write_r_file(name, value, compress=gzip.compress):
    is_rds = name.endswith(".rds")
    header = b"RDX2\n" * (not is_rds) + b"X\n" + pack_integers(2, 0x40400, 0x20300)
    Path(name).write_bytes(compress(header + (pack_object if is_rds else pack_pairs)(value)))


def test_a_data_frame_with_a_matrix_column(run_on_ranks, run):
    write_r_file("a.RData", {"nir": pack_frame({"fat": FAT, "NIR": X, "train": np.arange(30)})})
    assert_model(run_on_ranks, "a.RData -y fat")
    assert gpu_ppls.load("m.npz").x_names == WAVELENGTHS
    assert list(pd.read_csv(io.StringIO(assert_predictions(run, "a.RData").out)).iloc[:, 0]) == IDS
    run("fit a.RData -y fat --keep train -k 2 -o m.npz")
    expected = gpu_ppls.fit(np.c_[X, np.arange(30)], FAT, 2).coefficients()
    assert_allclose(gpu_ppls.load("m.npz").coefficients(), expected)


@pytest.mark.parametrize("compress", [gzip.compress, bz2.compress, lzma.compress, bytes])
def test_a_plain_data_frame(run, compress):
    columns = {name: values.to_numpy() for name, values in BASE.items()}
    columns["fat"] = np.r_[np.frombuffer(bytes.fromhex("7ff00000000007a2"), ">f8"), FAT[1:]]  # NA
    columns["site"] = pack_object(np.arange(30) % 2 + 1, levels=["é", "b"], **{"class": ["factor"]})
    columns["day"] = pack_object(np.arange(30.0) + 20_000, **{"class": ["Date"]})
    write_r_file("a.rds", pack_frame(columns), compress)
    assert_model(run, "a.rds -y fat --groups site --cv 2 --select min", BASE[1:])


def test_r_objects_are_chosen_by_name(run):
    frames = {"train": BASE, "test": TEST}
    frames = {
        k: pack_frame({"fat": v.fat.to_numpy(), "NIR": v[WAVELENGTHS]}) for k, v in frames.items()
    }
    write_r_file("a.rda", frames)
    assert_rejected(run, "fit a.rda -y fat", "'train', 'test'", "--sheet")
    assert_model(run, "a.rda -y fat --sheet test/NIR", TEST)
    assert_model(run, "a.rda -y fat --sheet train --validate a.rda --validate-sheet test")
    write_r_file("a.rds", {"spectra": X, "reference": Y[::-1]})
    assert_model(run, "a.rds --y-sheet reference")
    write_r_file("a.rda", {"spectra": X.T, "fat": FAT})
    assert_model(run, "a.rda -y fat --transpose")


def test_bad_r_files(run, monkeypatch):
    Path("a.rds").write_bytes(pickle.dumps(BASE))
    assert_rejected(run, "fit a.rds -y fat", "not written by save")
    write_r_file("a.rds", X, lambda content: gzip.compress(gzip.compress(content)))
    assert_rejected(run, "fit a.rds -y fat", "not written by save")
    for size in (20, 5000):
        write_r_file("a.rds", X, lambda content, size=size: content[:size])
        assert_rejected(run, "fit a.rds -y fat", "cannot be read as an R data file")
    symbol = pack_integers(2, 1) + pack_string("compact_intseq") + pack_integers(254)
    sequence = pack_object(np.array([2e9, 1, 1])) + pack_integers(254)
    write_r_file("a.rds", pack_integers(238) + symbol + sequence)
    assert_rejected(run, "fit a.rds -y fat", "unpacks to over")
    monkeypatch.setattr(limits, "MAX_DECOMPRESSED_BYTES", 1000)
    write_r_file("a.rds", np.zeros((1000, 1000)))
    assert_rejected(run, "fit a.rds -y fat", "unpacks to over")


def write_netcdf(table=BASE, version="NETCDF4", is_transposed=False, written_rows=30):
    import netCDF4

    with netCDF4.Dataset("a.nc", "w", format=version) as file:
        for name, size in (("sample", len(table)), ("wavelength", 24), ("letters", 4)):
            file.createDimension(name, size)
        file.createVariable("wavelength", "f4", "wavelength")[:] = np.array(WAVELENGTHS, float)
        if version == "NETCDF4":
            file.createVariable("sample", str, "sample")[:] = np.array(table.index, object)
        else:
            letters = np.array(table.index, "S4").view("S1").reshape(-1, 4)
            file.createVariable("sample", "S1", ("sample", "letters"))[:] = letters
        file.createVariable("fat", "f8", "sample")[:written_rows] = table.fat.values[:written_rows]
        order = -1 if is_transposed else 1
        matrix = file.createVariable("nir", "i2", ("sample", "wavelength")[::order], zlib=True)
        matrix.scale_factor, matrix.add_offset = 1e-4, 0.5
        matrix[:] = table[WAVELENGTHS].to_numpy().transpose((0, 1)[::order])


@pytest.mark.parametrize("version", ["NETCDF4", "NETCDF3_CLASSIC"])
def test_netcdf(run_on_ranks, run, version):
    write_netcdf(version=version, written_rows=28)
    assert_model(run_on_ranks, "a.nc -y fat", BASE[:28])
    assert gpu_ppls.load("m.npz").x_names == WAVELENGTHS
    Y[::-1].to_csv("y.csv")
    assert_model(run, "a.nc --y-file y.csv")
    Path("a.nc").write_bytes(Path("a.nc").read_bytes()[:-4])
    assert_rejected(run, "fit a.nc -y fat", "truncated" if "3" in version else "cannot be read")


def test_netcdf_dimensions_orient_a_square_matrix(run):
    write_netcdf(BASE[:24], is_transposed=True)
    assert_rejected(run, "fit a.nc -y fat", "add --transpose")
    assert_model(run, "a.nc -y fat --transpose", BASE[:24])


@pytest.mark.parametrize("is_compressed", [False, True])
def test_matlab_structs(run, is_compressed):
    def write(**variables):
        savemat("a.mat", variables, do_compression=is_compressed)

    write(nir={"data": X.values, "fat": FAT, "name": "meat"}, settings={"gain": np.eye(30)})
    assert_model(run, "a.mat -y fat")
    write(nir={"data": X.values}, fat={"data": FAT})
    assert_model(run, "a.mat -y fat --sheet nir")
    assert_model(run, "a.mat --y-sheet fat")
    write(imported={"data": BASE.values, "colheaders": np.array(list(BASE), object)})
    assert_model(run, "a.mat -y fat")
    write(nir={"data": X.values * 1j}, fat=FAT)
    assert_rejected(run, "fit a.mat -y fat", "no plain matrix")


def test_a_matlab_data_set_has_labels(run_on_ranks):
    label, scale = np.empty((2, 2, 2), object)
    label.fill(""), scale.fill("")
    label[0, 0], scale[1, 0] = np.array(IDS), np.array(WAVELENGTHS, float)
    savemat("a.mat", {"nir": {"data": X.values, "label": label, "axisscale": scale}})
    Y[::-1].to_csv("y.csv")
    assert_model(run_on_ranks, "a.mat --y-file y.csv")
    assert gpu_ppls.load("m.npz").x_names == WAVELENGTHS


def test_a_matlab_struct_in_hdf5(run):
    h5py = pytest.importorskip("h5py")
    with h5py.File("a.mat", "w", userblock_size=512) as file:
        for name, values in (("nir/data", X.values.T), ("nir/fat", FAT[None])):
            file.create_dataset(name, data=values).attrs["MATLAB_class"] = np.bytes_("double")
    with open("a.mat", "r+b") as file:
        file.write(b"MATLAB 7.3".ljust(124) + b"\0\2IM")
    assert_model(run, "a.mat -y fat --sheet nir")
    assert_model(run, "a.mat -y nir/fat --sheet nir/data")


def test_a_compressed_struct_is_limited(run, monkeypatch):
    monkeypatch.setattr(limits, "MAX_DECOMPRESSED_BYTES", 1000)
    savemat("a.mat", {"nir": {"data": np.zeros((1000, 1000))}}, do_compression=True)
    assert_rejected(run, "fit a.mat -y fat", "unpacks to over")
