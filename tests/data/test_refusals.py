"""Bad or ambiguous input gets one line that names the cause and the place, on any ranks."""

import gzip
import sys

import numpy as np
import pandas as pd
import pytest

from gpu_ppls.errors import InputError
from gpu_ppls.io import ReadOptions, limits, text, text_file
from tests.data import forms
from tests.data.forms import CLEAN, COUNT, IDS, OCTANE, ROWS, save, with_cell, with_column
from tests.data.ranks import read_on_ranks, read_outcome


@pytest.fixture(scope="module")
def refusals(tmp_path_factory):
    """name: ((paths, options), what the message must say)"""
    directory = tmp_path_factory.mktemp("refusals")
    cases = {}

    def add(name, content, *phrases, options=OCTANE):
        path = directory / name
        if isinstance(content, np.ndarray):
            np.save(path, content)
        elif content is not None:
            save(path, content)
        cases[name] = ([path], options), phrases

    def write_y_file(name, content):
        return {"y_files": (save(directory / name, content),)}

    word = with_cell(13, 2, "oops")
    add("word.csv", word, "word.csv, line 13, column 2 ('nm902'): 'oops' is not a number")
    add("word-first.csv", with_cell(2, 1, "oops"), "line 2, column 1")
    add("word-in-y.csv", with_cell(9, 10, "high"), "line 9, column 10 ('octane')")
    noted = with_column("note", ['"a\nb"', *"cdefghijklmno"], word, at=10)
    add("word-below.csv", [["Title"], [], *noted[:5], [], *noted[5:]], "line 17, column 2")
    transpose = OCTANE | {"transpose": True}
    add("word-turned.csv", forms.transpose_rows(word), "column 13, line 2", options=transpose)
    add("underscore.csv", with_cell(5, 2, "1_0"), "'1_0' is not a number")
    add("censored.csv", with_column("Pb", ["<0.01"] * 14, at=3), "line 2, column 4 ('Pb')")
    add("units.csv", with_column("mass", [f"{n} mg" for n in COUNT], at=3), "'1 mg'", "--drop")
    add("mostly-words.csv", with_column("Pb", ["ND"] * 13 + ["0.2"], at=3), "'ND' is not a")
    add("mixed-marks.csv", forms.text(with_cell(6, 2, "0,5"), ";"), "line 6", "--decimal")
    add(
        "missing.csv",
        with_cell(14, 3, "NA", with_cell(3, 1, "")),
        "in 2 row(s)",
        "line 3, column 1",
        "line 14, column 3",
        "--drop-missing",
    )
    add("infinite.csv", with_cell(14, 3, "-inf"), "infinite", "line 14, column 3")
    add("infinite-y.csv", with_cell(4, 10, "inf"), "response is infinite", "line 4")
    add(
        "no-y.csv",
        with_column("y", ["NA"] * 14),
        "14 with a missing response",
        options={"responses": ("y",)},
    )
    add("short-row.csv", [*CLEAN, ROWS[0][:4]], "line 16 has 4 cell(s)", "10 columns")
    add("long-row.csv", [*CLEAN[:7], [*ROWS[0], "1"], *CLEAN[7:]], "line 8 has 11 cell(s)")
    add("uneven-rows.csv", [*CLEAN[:7], [*ROWS[0], "1"], ROWS[0][1:], *CLEAN[7:]], "line 8 has 11")
    add("short-header.csv", [CLEAN[0][1:], *ROWS], "line 1 has 9 names", "10 cells")
    add("open-quote.csv", with_cell(7, 2, '"0.5'), "line 7: a quote is never closed")
    add("typo.csv", CLEAN, "did you mean 'octane'?", options={"responses": ("octan",)})
    add("no-drop.csv", CLEAN, "no column 'zz' for --drop", options=OCTANE | {"drop": ("zz",)})
    add("twice.csv", with_column("octane", COUNT), "several columns named 'octane'")
    add(
        "two-cases.csv",
        with_column("Octane", COUNT),
        "could be",
        options={"responses": ("OCTANE",)},
    )
    add("nothing-asked.csv", CLEAN, "say what to predict", options={})
    add("unnamed.csv", ROWS, "no column names", "1 to 10")
    add("only-y.csv", [row[9:] for row in CLEAN], "no columns of numbers left")
    add("empty.csv", "", "empty.csv is empty")
    add("header-only.csv", CLEAN[:1], "no rows")
    add("absent.csv", None, "absent.csv does not exist")
    add("binary.csv", b"PK\3\4\0\0", "NUL byte")
    add("cut.csv.gz", gzip.compress(forms.text(CLEAN).encode())[:200], "cut.csv.gz cannot be read")
    weights = OCTANE | {"weights": "w"}
    add(
        "negative.csv", with_column("w", [*COUNT[1:], "-1"]), "negative", "line 15", options=weights
    )
    add("no-weight.csv", with_column("w", [*COUNT[1:], ""]), "weight is missing", options=weights)

    y = write_y_file("y.csv", [row[9:] for row in CLEAN])
    spectra = [row[:9] for row in ROWS]
    uneven, last = [[*(str(n * n) for n in range(30, 39))], *spectra], {"responses": ("9",)}
    add("axis.csv", uneven, "line 1 may hold", "--header", options=last)
    add(
        "short-axis.csv",
        [["1", "2", "3"], *(row[:3] for row in spectra)],
        "--no-header",
        options={"responses": ("3",)},
    )
    add("word-no-header.csv", with_cell(1, 4, "oops", spectra), "line 1 may hold", options=y)
    add("thousands.csv", "a;octane\n1,234;5\n2,345;6\n", "'2,345' may have", "--decimal")
    add("points.csv", "a;octane\n1.234;5\n987;6\n12;7\n", "'1.234' may have", "--decimal")
    add("one-or-two.txt", "0,643\n0,558\n0,484\n", "one number or two", options={"window": 1})
    add("lengths.csv", spectra[1:], "has 13 rows", "y.csv has 14", options=y)
    labelled = with_column("id", IDS, [row[:9] for row in CLEAN])
    references = with_column("id", IDS, [row[9:] for row in CLEAN])
    other = write_y_file("other.csv", with_cell(13, 1, "S99", references))
    add("ids.csv", labelled, "1 id(s)", "not in", "'S12'", "--by-position", options=other)
    repeated = write_y_file("repeated.csv", [*references, references[3]])
    add("repeated-ids.csv", labelled, "more than once", "'S03'", options=repeated)

    add("short-series.txt", "1\n2\n3\n", "3 values", "window of 3", options={"window": 3})
    add("many-series.csv", CLEAN, "one series", "-y", options={"window": 3})
    series = "1\n2\n3\nNA\n5\n6\n7\n8\n"
    add("gap.txt", series, "in 1 row(s)", "line 4", "--drop-missing", options={"window": 3})

    add("objects.npy", np.array([{}, {}]), "holds object values", options=y)
    add("complex.npy", np.ones((14, 2), complex), "not real numbers", options=y)
    add("cube.npy", np.ones((14, 2, 2)), "(14, 2, 2)", options=y)
    add("cut.npy", (directory / "cube.npy").read_bytes()[:-8], "cut.npy is cut short", options=y)
    np.savez(directory / "several.npz", a=forms.X, b=forms.X)
    add("several.npz", None, "'a', 'b'", "--sheet", options=y)
    forms.save_workbook(directory / "several.xlsx", {"a": CLEAN, "b": CLEAN})
    add("several.xlsx", None, "'a', 'b'", "--sheet")
    forms.save_workbook(directory / "word.xlsx", {"a": [[], *([None, *row] for row in word)]})
    add("word.xlsx", None, "word.xlsx, row 14, column 3 ('nm902')")
    for suffix in ("npy", "npz", "xlsx", "parquet", "mat", "gz"):
        add(f"damaged.{suffix}", "not what it claims\n" * 9, f"damaged.{suffix} cannot be read as")
    return cases


def assert_all_refused(refusals, messages):
    wrong = {
        name: message
        for name, message in messages.items()
        if not isinstance(message, str)
        or "\n" in message
        or not all(phrase in message for phrase in refusals[name][1])
    }
    assert not wrong, wrong


@pytest.mark.parametrize(
    ("bulk_bytes", "block_bytes"), [(1 << 30, 1 << 19), (0, 1 << 19), (0, 150)]
)
def test_on_one_rank(refusals, monkeypatch, bulk_bytes, block_bytes):
    monkeypatch.setattr(text, "MIN_ARROW_BYTES", bulk_bytes)
    monkeypatch.setattr(text_file, "BLOCK_BYTES", block_bytes)
    assert_all_refused(refusals, {name: read_outcome(*job) for name, (job, _) in refusals.items()})


def test_on_three_ranks(refusals, tmp_path):
    jobs = {name: job for name, (job, _) in refusals.items()}
    assert_all_refused(refusals, read_on_ranks(jobs, tmp_path, 3))


@pytest.mark.parametrize(
    ("name", "options", "first_row"),
    [
        ("axis.csv", {"header": True, "responses": ("1444",)}, forms.X[0, :8].tolist()),
        ("short-axis.csv", {"header": False}, [1, 2]),
        ("thousands.csv", {"decimal": ","}, [1.234]),
        ("thousands.csv", {"decimal": "."}, [1234]),
        ("points.csv", {"decimal": ","}, [1234]),
        ("one-or-two.txt", {"decimal": ","}, [0.643]),
    ],
)
def test_the_named_option_settles_it(refusals, name, options, first_row):
    (paths, before), _ = refusals[name]
    assert read_outcome(paths, before | options)["X"][0].tolist() == first_row


@pytest.mark.parametrize(
    ("limit", "value", "name", "phrase"),
    [
        ("MAX_COLUMNS", 9, "a.csv", "10 columns, and the limit is 9"),
        ("MAX_LINE_BYTES", 50, "a.csv", "past the limit of 50 bytes"),
        ("MAX_DECOMPRESSED_BYTES", 100, "a.csv.gz", "unpacks to over"),
        ("MAX_DECOMPRESSED_BYTES", 100, "a.xlsx", "unpacks to over"),
        ("MAX_IN_MEMORY_BYTES", 100, "a.xlsx", "past the limit of 100 bytes"),
        ("MAX_SHEET_CELLS", 100, "a.xlsx", "reaches J15"),
    ],
)
def test_limits(tmp_path, monkeypatch, limit, value, name, phrase):
    save(tmp_path / "a.csv.gz", gzip.compress(save(tmp_path / "a.csv", CLEAN).read_bytes()))
    forms.save_workbook(tmp_path / "a.xlsx", {"a": CLEAN})
    monkeypatch.setattr(limits, "MAX_COMPRESSION_RATIO", 1)
    monkeypatch.setattr(limits, limit, value)
    assert phrase in read_outcome([tmp_path / name], OCTANE)


@pytest.mark.parametrize(
    ("module", "name", "extra"), [("h5py", "a.h5", "hdf5"), ("python_calamine", "a.xlsx", "excel")]
)
def test_a_missing_library_names_its_extra(tmp_path, monkeypatch, module, name, extra):
    monkeypatch.setitem(sys.modules, module, None)
    assert f"pip install '.[{extra}]'" in read_outcome([save(tmp_path / name, "")], OCTANE)


@pytest.mark.parametrize(
    "options",
    [{"window": 0}, {"rows": -1}, {"decimal": ";"}, {"separator": "ab"}, {"encoding": "hex"}],
)
def test_bad_options(options):
    with pytest.raises(InputError, match=f"--{next(iter(options))} must be"):
        ReadOptions(**options)


def test_a_damaged_hdf5_file(tmp_path):
    pytest.importorskip("h5py")
    job = [save(tmp_path / "damaged.h5", "not what it claims\n" * 9)], OCTANE
    for message in (read_outcome(*job), read_on_ranks({"": job}, tmp_path, 3)[""]):
        assert "damaged.h5 cannot be read as" in message
        assert "\n" not in message


def test_the_first_bad_column_of_parquet_is_named(tmp_path):
    frame = pd.DataFrame(np.ones((3000, 33))).add_prefix("a").astype({"a9": str, "a25": str})
    frame.loc[2900, "a9"] = frame.loc[300, "a25"] = "oops"
    frame.to_parquet(tmp_path / "a.parquet")
    for _ in range(5):
        assert "'a9'" in read_outcome([tmp_path / "a.parquet"], {"responses": ("a0",)})
