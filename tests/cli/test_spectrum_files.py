"""JCAMP-DX, SPC and two-column files, alone, in lists and in directories."""

import io
import itertools
import struct
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import gpu_ppls
from gpu_ppls.io import spectra
from gpu_ppls.io.spectrum_formats import read_jcamp, read_spc
from tests.cli.spectra import (
    BASE,
    REFERENCE,
    WAVELENGTHS,
    X,
    Y,
    assert_model,
    assert_predictions,
    assert_rejected,
)

AXIS = np.array(WAVELENGTHS, float)


def encode_digit(value, positive, negative):
    digits = str(abs(value))
    return (negative if value < 0 else positive)[int(digits[0])] + digits[1:]


def encode_line(codes, form):
    if form in ("AFFN", "PAC"):
        return "".join(f" {code:.6E}" if form == "AFFN" else f"{code:+d}" for code in codes)
    tokens = [encode_digit(code, "@ABCDEFGHI", "@abcdefghi") for code in codes]
    if form == "DIFDUP":
        tokens[1:] = [encode_digit(step, "%JKLMNOPQR", "%jklmnopqr") for step in np.diff(codes)]
    runs = ((token, len(list(run))) for token, run in itertools.groupby(tokens))
    return "".join(t + (encode_digit(n, " STUVWXYZs", "") if n > 1 else "") for t, n in runs)


def format_jcamp(values, form="DIFDUP", axis=AXIS, title="a", kind="INFRARED SPECTRUM"):
    codes = (values * 10_000).round().astype(int)
    lines = [f"##TITLE={title}", "##JCAMP-DX=4.24 $$ a comment", f"##DATA TYPE={kind}"]
    lines += ["##YUNITS=ABSORBANCE", "##YFACTOR=1E-4", f"##NPOINTS={len(codes)}"]
    lines += [f"##FIRSTX={axis[0]}", f"##LASTX={axis[-1]}"]
    if form == "XY":
        lines += ["##XYPOINTS=(XY..XY)", *(f"{x}, {y};" for x, y in zip(axis, codes, strict=True))]
    else:
        lines.append("##XYDATA=(X++(Y..Y))")
        for start in range(0, len(codes), 13):
            part = codes[start : start + 13 + (form == "DIFDUP")]
            lines.append(f"{axis[start]:g}{encode_line(part, form)}")
        if form == "DIFDUP" and len(part) > 1:
            lines.append(f"{axis[-1]:g}{encode_line(codes[-1:], form)}")
    return "\r\n".join([*lines, "##END=", ""]).encode()


def format_spc(values, axis=AXIS, is_explicit=False, is_float=False, order="<"):
    rows = np.atleast_2d(values)
    flags, exponent = 4 * (len(rows) > 1) + 128 * is_explicit, -128 if is_float else 1
    fields = flags, 75 + (order == ">"), 0, exponent, len(axis), axis[0], axis[-1], len(rows)
    parts = [struct.pack(f"{order}BBBbIddI", *fields).ljust(512, b"\0")]
    parts += [axis.astype(f"{order}f4").tobytes()] * is_explicit
    for row in rows:
        parts.append(struct.pack("Bb30x", 0, exponent * (len(rows) > 1)))
        stored = (
            row.astype(f"{order}f4") if is_float else (row * 2**31).round().astype(f"{order}i4")
        )
        parts.append(stored.tobytes())
    return b"".join(parts)


def format_text(values, axis=AXIS, header="nm,absorbance\n", line="{:g},{}\n"):
    return (header + "".join(map(line.format, axis, values))).encode()


WRITERS = {".jdx": format_jcamp, ".spc": format_spc, ".csv": format_text}


def write_directory(suffix, **options):
    Path("spectra").mkdir()
    for name, row in X.iterrows():
        Path(f"spectra/{name}{suffix}").write_bytes(WRITERS[suffix](row.to_numpy(), **options))
    Y[::-1].to_csv("y.csv")
    return [f"spectra/{name}{suffix}" for name in X.index]


@pytest.mark.parametrize("suffix", WRITERS)
def test_a_directory_gives_the_model_of_the_table(run_on_ranks, suffix):
    write_directory(suffix)
    Path("y.csv").rename("spectra/y.csv")
    Path(f"spectra/._s1{suffix}").write_bytes(b"\0")
    Path("spectra/notes.pdf").touch()
    assert "'notes.pdf'" in assert_model(run_on_ranks, "spectra --y-file spectra/y.csv").err
    assert gpu_ppls.load("m.npz").x_names == WAVELENGTHS


@pytest.mark.parametrize("suffix", WRITERS)
def test_lists_and_single_files_are_predicted_with_ids(run, monkeypatch, suffix):
    monkeypatch.setattr(spectra, "MAX_CACHED_BYTES", 0)
    paths = write_directory(suffix)
    Path(paths[3]).write_bytes(WRITERS[suffix](X.to_numpy()[3, ::-1], axis=AXIS[::-1]))
    assert_model(run, " ".join(paths) + " --y-file y.csv")
    assert_model(run, " ".join(paths) + " --y-file y.csv -y fat --rows 20", BASE[:20])
    result = assert_predictions(run, "spectra")
    assert list(pd.read_csv(io.StringIO(result.out))["id"]) == list(X.index)
    assert_predictions(run, paths[0], X[:1])
    assert_rejected(run, f"predict m.npz spectra -o {paths[0]}", "")
    assert Path(paths[0]).read_bytes() == WRITERS[suffix](X.to_numpy()[0])


@pytest.mark.parametrize(
    ("header", "line"), [("", "{:.1f}\t{}\r\n"), ("Sample 1\n\nx y\n", " {:g}  {}\n")]
)
def test_two_column_dialects(run, header, line):
    paths = write_directory(".csv", header=header, line=line)
    assert_model(run, " ".join(paths) + " --y-file y.csv")


@pytest.mark.parametrize(
    ("header", "separator", "trailer"),
    [
        ("Pixels: 24\n>>>>>Begin Spectral Data<<<<<\n", "\t", ">>>>>End Spectral Data<<<<<\n"),
        ("FIRSTX\t1000\nNPOINTS\t24\nXYDATA\n", "\t", "\n[Comments]\nAccumulation\t16\n"),
        ("PE IR  ASCII  1.60\n24/01/01\n#GR\n1.0\n0.0\n24\n#DATA\n", "\t", ""),
        ("#Acq. time (s)=\t10\n#Accumulations=\t2\n#Laser=\t532\n", "\t", ""),
        ("#Wave\t\t#Intensity\n", "\t", ""),
        ("##NAMES=Quartz\n", ", ", "##END=\n"),
    ],
)
def test_metadata_around_a_text_spectrum(run, header, separator, trailer):
    paths = write_directory(".csv", header=header, line=f"{{:g}}{separator}{{}}\n")
    for path in map(Path, paths):
        path.write_text(path.read_text() + trailer)
    assert_model(run, "spectra --y-file y.csv")
    assert_model(run, " ".join(paths) + " --y-file y.csv")
    assert_predictions(run, paths[0], X[:1])
    Path(paths[1]).write_text(Path(paths[1]).read_text().replace("\n1020", "\nl020"))
    line_number = header.count("\n") + 11
    assert_rejected(run, "predict m.npz spectra", f"s2.csv, line {line_number}", "'l020'")


def test_responses_may_be_listed_by_file_name(run):
    write_directory(".spc")
    Y[::-1].rename(index="{}.SPC".format).to_csv("y.csv")
    assert_model(run, "spectra --y-file y.csv")


def test_blocks_of_a_two_column_table_are_not_spectra(run):
    table = pd.DataFrame({"time": np.arange(20.0) / 2, "dose": np.arange(20.0) % 7})
    table[:10].to_csv("a.csv", index=False)
    table[10:].to_csv("b.csv", index=False)
    np.save("y.npy", table @ [2, 3])
    run("fit a.csv b.csv --y-file y.npy -k 2 -o m.npz")
    assert_allclose(gpu_ppls.load("m.npz").coefficients()[:, 0], [2, 3])
    run("fit a.csv a.csv -y dose -k 1 -o m.npz")
    assert gpu_ppls.load("m.npz").n_samples == 20


def test_names_with_units_match_the_axis(run):
    BASE.rename(columns={name: f"{name} nm" for name in WAVELENGTHS}).to_csv("base.csv")
    run("fit base.csv -y fat -k 2 -o m.npz")
    Path("a.spc").write_bytes(format_spc(X.to_numpy()))
    found = pd.read_csv(io.StringIO(run("predict m.npz a.spc").out))["fat"]
    assert_allclose(found, REFERENCE.predict(X.to_numpy(), 2).astype(float).ravel())
    Path("a.spc").write_bytes(format_spc(X.to_numpy(), AXIS + 0.5))
    assert_rejected(run, "predict m.npz a.spc", "lacks 24 column(s)")


@pytest.mark.parametrize("suffix", WRITERS)
def test_different_axes_are_refused(run, suffix):
    paths = write_directory(suffix)
    for axis, phrase in ((AXIS + 0.5, "point 1 at 1000.5"), (AXIS[1:], "23 points")):
        Path(paths[1]).write_bytes(WRITERS[suffix](X.to_numpy()[1, : len(axis)], axis=axis))
        for data in ("spectra", " ".join(paths)):
            assert_rejected(run, f"fit {data} --y-file y.csv", f"s2{suffix}", phrase, "same axis")


def test_one_rank_finds_a_bad_file(run_on_ranks):
    Path(write_directory(".spc")[4]).write_bytes(b"")
    assert_rejected(run_on_ranks, "fit spectra --y-file y.csv", "s5.spc cannot be read")


@pytest.mark.parametrize("form", ["AFFN", "PAC", "SQZ", "DIFDUP", "XY"])
def test_jcamp_forms_read_back_exactly(tmp_path, form):
    random, path = np.random.default_rng(0), tmp_path / "a.jdx"
    for kind in ("INFRARED SPECTRUM", "NMR SPECTRUM") * 10:
        steps = random.integers(-600, 600, 8) * random.integers(0, 2, 8)
        values = np.repeat(steps, random.integers(1, 15, 8)).cumsum() / 10_000
        axis = 4000.0 - 2 * np.arange(len(values))
        path.write_bytes(format_jcamp(values, form, axis, kind=kind))
        [spectrum] = read_jcamp(path)
        assert_allclose(spectrum.values, values, rtol=1e-14)
        assert_allclose(spectrum.axis, axis)


@pytest.mark.parametrize("options", [{"is_explicit": True}, {"is_float": True}, {"order": ">"}])
def test_spc_forms(tmp_path, options):
    (tmp_path / "a.spc").write_bytes(format_spc(X.to_numpy(), **options))
    found = read_spc(tmp_path / "a.spc")
    assert_allclose([spectrum.values for spectrum in found], X, rtol=1e-7)
    assert_allclose(found[-1].axis, AXIS)


def test_files_of_several_spectra(run):
    blocks = [format_jcamp(row.to_numpy(), title=name) for name, row in X[::-1].iterrows()]
    Path("a.jdx").write_bytes(b"##TITLE=all\n##DATA TYPE=LINK\n" + b"".join(blocks) + b"##END=\n")
    Path("a.spc").write_bytes(format_spc(X.to_numpy()))
    Y.to_csv("y.csv")
    assert_model(run, "a.jdx --y-file y.csv")
    assert_model(run, "a.spc --y-file y.csv")


def format_ntuples(pages, symbols):
    """`pages` holds the symbol and the values of each page."""
    lines = ["##TITLE=run", "##JCAMP-DX=5.01", "##DATA CLASS=NTUPLES", "##NTUPLES=NMR SPECTRUM"]
    lines += [f"##SYMBOL= {symbols}", "##VAR_DIM= 24, 24, 24", "##FACTOR= 1, 1E-4, 1"]
    lines += [f"##FIRST= {AXIS[0]}, 0, 0", f"##LAST= {AXIS[-1]}, , "]
    for number, (symbol, values) in enumerate(pages, 1):
        table = format_jcamp(values).decode().partition("(X++(Y..Y))")[2].removesuffix("##END=\r\n")
        lines += [f"##PAGE= N={number}", f"##DATA TABLE= (X++({symbol}..{symbol})), XYDATA{table}"]
    return "\n".join([*lines, "##END NTUPLES=NMR SPECTRUM", "##END="]).encode()


def test_ntuples(run):
    for name, row in zip(write_directory(".jdx"), X.to_numpy(), strict=True):
        Path(name).write_bytes(format_ntuples([("R", row), ("I", row[::-1])], "X, R, I, N"))
    assert_model(run, "spectra --y-file y.csv")
    pages = format_ntuples([("Y", row) for row in X.to_numpy()], "X, Y, N")
    Path("a.jdx").write_bytes(pages)
    assert_predictions(run, "a.jdx")
    for content, phrase in (
        (pages.removesuffix(b"##END="), "truncated"),
        (pages.replace(b"X, Y, N", b"X, Z, N"), "##SYMBOL must list X and Y"),
        (pages.replace(b"DIM= 24", b"DIM= 25"), "is 25, but the table has 24"),
    ):
        Path("a.jdx").write_bytes(content)
        assert_rejected(run, "predict m.npz a.jdx", phrase)


JCAMP, SPC = format_jcamp(np.arange(24.0) ** 2 / 10_000), format_spc(X.to_numpy()[0])


@pytest.mark.parametrize(
    ("name", "content", "phrase"),
    [
        ("a.jdx", JCAMP[:-12], "truncated"),
        ("a.jdx", JCAMP.replace(b"NPOINTS=24", b"NPOINTS=25"), "##NPOINTS is 25"),
        ("a.jdx", JCAMP.replace(b"1000@J", b"1000@K"), "fails its Y check"),
        ("a.jdx", JCAMP.replace(b"1000@J", b"1000@?"), "is invalid"),
        ("a.jdx", JCAMP.replace(b"1000@J", b"1000@Js99999999999"), "unpacks to over"),
        ("a.jdx", JCAMP.replace(b"1E-4", b"one"), "##YFACTOR must be a number"),
        ("a.jdx", JCAMP.replace(b"XYDATA", b"PEAK TABLE"), "no XYDATA"),
        ("a.spc", SPC[:-1], "File ended"),
        ("a.spc", SPC[:4] + b"\xff" * 4 + SPC[8:], "declares 4,294,967,295 points"),
        ("a.spc", b"\0M" + SPC[2:], "before 1996"),
    ],
    ids=itertools.count(),
)
def test_bad_files(run, name, content, phrase):
    Path(name).write_bytes(content)
    Y.to_csv("y.csv")
    assert_rejected(run, f"fit {name} --y-file y.csv", name, phrase)


def test_inconsistent_directories(run):
    path = Path(write_directory(".jdx")[2])
    path.write_bytes(path.read_bytes().replace(b"ABSORBANCE", b"TRANSMITTANCE"))
    assert_rejected(run, "fit spectra --y-file y.csv", "transmittance in spectra/s3.jdx")
    Path("spectra/s1.spc").write_bytes(SPC)
    assert_rejected(run, "fit spectra --y-file y.csv", "several files for one id")


@pytest.mark.parametrize(
    ("suffix", "module", "extra"),
    [
        (".jdx", "nmrglue", "jcamp"),
        (".spc", "spcfile", "spc"),
        (".RData", "rdata", "rdata"),
        (".nc", "netCDF4", "netcdf"),
    ],
)
def test_a_missing_library_names_its_extra(run, monkeypatch, suffix, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    Path(f"a{suffix}").touch()
    assert_rejected(run, f"fit a{suffix} -y fat", f"'.[{extra}]'")


def test_a_bad_cell_of_a_text_spectrum_is_located(run):
    paths = write_directory(".csv")
    assert_model(run, "spectra --y-file y.csv")
    Path(paths[0]).write_bytes(format_text([*X.to_numpy()[0, :-1], "0.5x"]))
    assert_rejected(run, f"predict m.npz {paths[0]}", "s1.csv, line 25", "'0.5x'")
    assert_rejected(run, f"fit {' '.join(paths)} --y-file y.csv", "s1.csv, line 25", "'0.5x'")
