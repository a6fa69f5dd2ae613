"""Prediction maps of ENVI images."""

import io
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import gpu_ppls
from gpu_ppls.cli import image
from gpu_ppls.io import pixels
from gpu_ppls.matrix.preprocessing import Preprocessing
from tests.cli.spectra import BASE, REFERENCE, WAVELENGTHS, assert_model, assert_rejected

CUBE = np.random.default_rng(0).integers(4000, 6000, (5, 7, 24)) / 10_000
EXPECTED = REFERENCE.predict(CUBE.reshape(-1, 24), 2).astype(float).reshape(5, 7)
AXES = {"bip": (0, 1, 2), "bil": (0, 2, 1), "bsq": (2, 0, 1)}
DATA_TYPES = {"u1": 1, "i2": 2, "f4": 4, "f8": 5, "u2": 12}
MAP_INFO = "{UTM, 1, 1, 500000.0, 4100000.0, 30.0, 30.0, 11, North, WGS-84}"


def write_cube(values=CUBE, dtype="<f8", layout="bil", offset=0, **fields):
    stored = values.transpose(AXES[layout]).astype(dtype)
    Path("cube.img").write_bytes(bytes(offset) + stored.tobytes())
    header = dict(zip(("lines", "samples", "bands"), values.shape, strict=True))
    header |= {"data_type": DATA_TYPES[dtype[1:]], "byte_order": int(dtype[0] == ">")}
    header |= {"interleave": layout, "header_offset": offset, "wavelength": WAVELENGTHS} | fields
    lines = ["ENVI", "; a comment", "description = {5 µm,", " lines = 99}"]
    for key, value in header.items():
        text = "{\n" + ",\n ".join(map(str, value)) + "}" if isinstance(value, list) else value
        lines += [f"{key.replace('_', ' ')} = {text}"] * (value is not None)
    Path("cube.hdr").write_text("\n".join(lines), "latin-1", newline="\r\n")


def predict_map(run, options=""):
    run(f"predict m.npz cube.hdr -o map.npy {options}")
    return np.load("map.npy")


@pytest.fixture(autouse=True)
def model(run):
    BASE.to_csv("base.csv")
    assert_model(run, "base.csv -y fat")
    return gpu_ppls.load("m.npz")


@pytest.mark.parametrize("layout", AXES)
@pytest.mark.parametrize("dtype", ["<i2", ">u2", "<f4", ">f8"])
@pytest.mark.parametrize(("tile_pixels", "extent_bytes"), [(3, 1), (2, 40), (15, 40)])
def test_layouts_and_block_sizes(run, monkeypatch, layout, dtype, tile_pixels, extent_bytes):
    monkeypatch.setattr(image, "CPU_TILE_ELEMENTS", 24 * tile_pixels)
    monkeypatch.setattr(pixels, "MIN_EXTENT_BYTES", extent_bytes)
    values, expected = (CUBE * 10_000).round(), EXPECTED.copy()
    values[0] = values[3, 2, 5] = 9999
    expected[0] = expected[3, 2] = np.nan
    write_cube(values, dtype, layout, 3, reflectance_scale_factor=1e4, data_ignore_value=9999)
    assert_allclose(predict_map(run), expected)


@pytest.mark.parametrize("layout", AXES)
def test_envi_map_with_diagnostics(run_on_ranks, model, layout):
    envi = pytest.importorskip("spectral.io.envi")
    envi.save_image("cube.hdr", CUBE, interleave=layout, metadata={"map info": MAP_INFO})
    run_on_ranks("predict m.npz cube.hdr -o map.hdr --diagnostics -k 1")
    result, X = envi.open("map.hdr"), CUBE.reshape(-1, 24)
    diagnostics = model.diagnostics(X, 1)
    expected = np.c_[REFERENCE.predict(X, 1).astype(float), diagnostics.t2, diagnostics.q]
    assert_allclose(result.open_memmap(), expected.reshape(5, 7, 3))
    assert result.metadata["band names"] == ["fat", "T2", "Q"]
    assert float(result.metadata["q limit 99"]) == diagnostics.q_limit_99
    assert f"map info = {MAP_INFO}\n" in Path("map.hdr").read_text()


@pytest.mark.parametrize("layout", AXES)
@pytest.mark.parametrize("dtype", ["<f4", ">f8", "<u1"])
def test_gpu_map(run, cupy, layout, dtype):
    values = (CUBE * 100).round()
    write_cube(values, dtype, layout)
    assert_allclose(
        predict_map(run, "--device 0 --diagnostics"), predict_map(run, "--cpu --diagnostics")
    )


def test_csv_map_and_non_finite_pixels(run_on_ranks):
    values, expected = CUBE.copy(), EXPECTED.copy()
    values[1, 2, 3], values[4, 6, 0], values[2, 2] = np.nan, np.inf, np.finfo("f4").min
    expected[[1, 4, 2], [2, 6, 2]] = np.nan
    write_cube(values, "<f4", data_ignore_value="-3.40282e+38")
    result = run_on_ranks("predict m.npz cube.img")
    table = pd.read_csv(io.StringIO(result.out))
    assert_allclose(table.pivot(index="line", columns="sample", values="fat"), expected, rtol=1e-6)
    assert "3 pixels have no data" in result.err


@pytest.mark.parametrize("layout", AXES)
def test_bands_are_matched_by_wavelength(run, layout):
    values = np.insert(CUBE, [0, 10], np.nan, axis=2)[..., ::-1]
    nanometres = np.insert(np.array(WAVELENGTHS, float), [0, 10], [998, 1019])[::-1] + 0.3
    flags = np.isfinite(values[0, 0]).astype(int).tolist()
    write_cube(values, layout=layout, wavelength=(nanometres / 1000).tolist(), bbl=flags)
    assert_allclose(predict_map(run), EXPECTED)


def test_good_bands_are_matched_by_position(run):
    write_cube(np.insert(CUBE, 1, 0, axis=2), wavelength=None, bbl=[1, 0] + [1] * 23)
    assert_allclose(predict_map(run), EXPECTED)


def test_bands_are_matched_by_name(run):
    write_cube(CUBE[..., ::-1], wavelength=None, band_names=WAVELENGTHS[::-1])
    assert_allclose(predict_map(run), EXPECTED)


@pytest.mark.parametrize(
    ("fields", "phrase"),
    [
        ({"wavelength": list(range(1001, 1049, 2))}, "no band at 24 wavelength(s)"),
        ({"wavelength": WAVELENGTHS[1:]}, "'wavelength' has 23 values, expected 24"),
        ({"bbl": [0] + [1] * 23}, "as bad ('1000')"),
        ({"lines": 6}, "require 8,064"),
        ({"data_type": 4}, "has 6,720 bytes"),
        ({"data_type": 6}, "'data type' must be one of"),
        ({"byte_order": None}, "'byte order' must be one of 0, 1, but it is missing"),
        ({"samples": -7}, "'samples' must be an integer of at least 1, got '-7'"),
        ({"reflectance_scale_factor": 0}, "must be positive"),
        ({"file_compression": 1}, "'file compression' is not supported"),
        ({"map_info": "{UTM"}, "never closed"),
    ],
)
def test_bad_headers_keep_the_earlier_map(run, fields, phrase):
    write_cube()
    run("predict m.npz cube.hdr -o map.hdr")
    write_cube(**fields)
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert_rejected(run, "predict m.npz cube.hdr -o map.hdr", phrase)
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_bad_arguments(run):
    write_cube()
    for output in ("cube.hdr", "cube.img", "cube.img.hdr"):
        assert_rejected(run, f"predict m.npz cube.hdr -o {output}", "would replace the input")
    assert_rejected(run, "predict m.npz cube.hdr -o map.tif", ".hdr, .npy or .csv")
    assert_rejected(run, "predict m.npz cube.hdr --rows 3", "--rows does not apply")
    assert_rejected(run, "predict m.npz cube.hdr base.csv", "the only data file")
    Path("map").touch()
    assert_rejected(run, "predict m.npz cube.hdr -o map.hdr", "map exists")
    Path("cube.img").unlink()
    assert_rejected(run, "predict m.npz cube.hdr", "has no data file")


@pytest.mark.parametrize("layout", ["bip", "bsq"])
@pytest.mark.parametrize("steps", [["snv", "savgol:5:2:1"], ["absorbance", "msc"]])
def test_pixels_that_preprocessing_cannot_handle(run, model, layout, steps):
    references = (CUBE[1, 1],) * ("msc" in steps)
    model = replace(model, preprocessing=Preprocessing(tuple(steps), references=references))
    model.save("m.npz")
    values, expected = CUBE.copy(), model.predict(CUBE)
    values[0, 0], values[2, 3], values[4, 1, 5] = 0, 0.5, np.nan
    expected[[0, 2, 4], [0, 3, 1]] = np.nan
    write_cube(values, layout=layout)
    assert_allclose(predict_map(run), expected)


@pytest.mark.parametrize("layout", AXES)
@pytest.mark.parametrize(("dtype", "steps"), [("<i2", []), ("<f8", []), ("<f4", ["snv"])])
def test_a_nipals_model_predicts_from_the_observed_bands(run, layout, dtype, steps):
    model = gpu_ppls.fit(BASE[WAVELENGTHS], BASE.fat, 2, missing="nipals", preprocess=steps)
    model.save("m.npz")
    values = (CUBE * 10_000).round()
    values[1, 2, 3] = values[3, 3, 4:9] = np.nan
    expected = model.predict(values / 10_000)
    values[0, 0], values[4, 4] = np.nan, 5000
    expected[0, 0], expected[4, 4] = (
        np.nan,
        np.nan if steps else model.predict(np.full((1, 24), 0.5))[0],
    )
    values[3] = np.nan_to_num(values[3], nan=-1)
    values = np.nan_to_num(values, nan=-1) if dtype == "<i2" else values
    write_cube(values, dtype, layout, reflectance_scale_factor=1e4, data_ignore_value=-1)
    assert_allclose(predict_map(run), expected)


@pytest.mark.parametrize("layout", AXES)
def test_integer_cubes_give_the_map_of_float_cubes(run, layout):
    gpu_ppls.fit(BASE[WAVELENGTHS], np.c_[BASE.fat, BASE.fat**2], 3, scale="xy").save("m.npz")
    values, maps = (CUBE * 10_000).round(), []
    values[2, 3, 4] = -9999
    for dtype in ("<i2", "<f8"):
        write_cube(values, dtype, layout, reflectance_scale_factor=1e4, data_ignore_value=-9999)
        maps.append(predict_map(run, "-k 2"))
    assert np.isnan(maps[0]).sum() == 2
    assert_allclose(*maps, rtol=1e-11)


def test_class_map(run):
    indicators = np.eye(2)[(BASE.fat > BASE.fat.median()).astype(int)]
    model = gpu_ppls.fit(BASE[WAVELENGTHS], indicators, 2)
    replace(model, classes=np.array(["lean", "fat, =raw"])).save("m.npz")
    classifier, values = gpu_ppls.load("m.npz"), CUBE.copy()
    values[0, 0] = np.nan
    write_cube(values)
    probabilities = classifier.predict_proba(CUBE[1:])
    assert_allclose(predict_map(run)[1:], np.dstack([probabilities.argmax(axis=2), probabilities]))
    table = pd.read_csv(io.StringIO(run("predict m.npz cube.hdr").out), keep_default_na=False)
    assert list(table["class"]) == ["", *classifier.predict(CUBE).ravel()[1:]]


def test_score_and_interval_bands(run):
    model = gpu_ppls.cross_validate(BASE[WAVELENGTHS], BASE.fat, 3).model
    model.save("m.npz")
    write_cube()
    table = pd.read_csv(io.StringIO(run("predict m.npz cube.hdr -k 2 --scores --interval 0.9").out))
    names, X = ["fat", "fat_low", "fat_high", "t1", "t2"], CUBE.reshape(-1, 24)
    assert list(table)[-5:] == names
    columns = model.predict(X, 2), *model.predict_interval(X, 0.9, 2), model.transform(X, 2)
    assert_allclose(table[names], np.column_stack(columns))


@pytest.mark.parametrize("option", ["--horizon 2", "--contributions c.csv", "--opls", "-x 1:2"])
def test_table_options_are_refused(run, option):
    write_cube()
    assert_rejected(run, f"predict m.npz cube.hdr {option}", f"{option.split()[0]} does not apply")
