"""One small table, saved in the many ways that people save tables."""

import gzip
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pytest

_random = np.random.default_rng(5)
X = _random.normal(size=(14, 9)).round(5)
Y = _random.normal(80, 5, size=14).round(2)
NAMES = [f"nm{900 + 2 * column}" for column in range(9)]
WAVELENGTHS = [name[2:] for name in NAMES]
IDS = [f"S{row + 1:02}" for row in range(14)]
HEADER = [*NAMES, "octane"]
ROWS = [list(map(repr, row)) for row in np.column_stack([X, Y]).tolist()]
CLEAN = [HEADER, *ROWS]
COUNT = [str(row + 1) for row in range(14)]
UNNAMED = {"named": False, "y_names": ["y"], "x_names": [f"x{c + 1}" for c in range(9)]}
OCTANE = {"responses": ("octane",)}


@dataclass
class Form:
    """Files, the options that read them, and the fields of the data set that they must give."""

    paths: list[Path]
    options: dict
    expected: dict = field(default_factory=dict)


def text(rows, separator=",", end="\n"):
    return "".join(separator.join(row) + end for row in rows)


def with_column(name, cells, rows=CLEAN, at=0):
    return [[*row[:at], cell, *row[at:]] for cell, row in zip([name, *cells], rows, strict=True)]


def with_cell(line, column, cell, rows=CLEAN):
    changed = [list(row) for row in rows]
    changed[line - 1][column - 1] = cell
    return changed


def use_decimal_commas(rows):
    return [[cell.replace(".", ",") for cell in row] for row in rows]


def quote_cells(rows):
    return [[f'"{cell}"' for cell in row] for row in rows]


def transpose_rows(rows):
    return [list(column) for column in zip(*rows, strict=True)]


def save(path, content):
    """Write bytes, text or rows of cells."""
    content = text(content) if isinstance(content, list) else content
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def save_workbook(path, sheets):
    from openpyxl import Workbook

    book = Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


def add_text_forms(add, directory):
    labelled = with_column("Sample", IDS)
    has_ids = {"ids": IDS, "id_name": "Sample", "set_aside": {"Sample": "id"}}
    accented = [f"Prüfling µ{row}" for row in range(14)]
    foreign = text(with_column("Probe", accented))
    wavelengths = [[*WAVELENGTHS, "octane"], *ROWS]
    plain = {"responses": ("10",)}
    aligned = [[cell.rjust(12) for cell in row] for row in labelled]

    add("clean.csv", CLEAN)
    add("UPPER.CSV", CLEAN)
    add("packed.csv.GZ", gzip.compress(text(CLEAN).encode()))
    add("joined.csv.gz", b"".join(map(gzip.compress, text(CLEAN).encode().splitlines(True))))
    add("semicolons.csv", text(CLEAN, ";"))
    add("decimal-commas.csv", text(use_decimal_commas(labelled), ";"), **has_ids)
    add("quoted-decimal-commas.csv", quote_cells(use_decimal_commas(CLEAN)))
    add("tabs.tsv", text(labelled, "\t"), **has_ids)
    add("tabs-decimal-commas.txt", text(use_decimal_commas(CLEAN), "\t"))
    add("bars.txt", text(CLEAN, "|"))
    add("aligned.txt", text(aligned, " "), **has_ids)
    add("aligned-decimal-commas.txt", text(use_decimal_commas(aligned), " "), **has_ids)
    add("padded.csv", text(aligned, " , "), **has_ids)
    add("all-quoted.csv", quote_cells(labelled), **has_ids)
    add("bom.csv", text(labelled).encode("utf-8-sig"), **has_ids)
    for encoding in ("utf-8", "utf-16", "cp1252"):
        add(f"{encoding}.csv", foreign.encode(encoding), ids=accented)
    add("utf-16-be.csv", ("\ufeff" + foreign).encode("utf-16-be"), ids=accented)
    add("crlf.csv", text(CLEAN, end="\r\n"))
    add("cr.csv", text(CLEAN, end="\r"))
    add("no-last-break.csv", text(CLEAN).rstrip())
    add("titles.csv", "NIR run, lab 2\nScans,32\n\n" + text(CLEAN))
    add("padded-titles.csv", [["Report", *[""] * 9], ["Scans", "32", *[""] * 8], *CLEAN])
    add("sep-line.csv", "sep=;\n" + text(CLEAN, ";"))
    add("units.csv", [HEADER, [*["AU"] * 9, "RON"], *ROWS])
    add("two-headers.csv", [[*["Spectrum"] * 9, "Reference"], *CLEAN])
    add("total.csv", [*labelled, ["Total", *["1"] * 10]], **has_ids)
    add("savetxt.txt", "# " + text(CLEAN, " "))
    add("savetxt.csv", "# " + text(CLEAN))
    add("blank-rows.csv", [[], *CLEAN[:4], [], [" "], [""] * 10, *CLEAN[4:], [""] * 10, []])
    add("trailing-separator.csv", text(CLEAN, end=",\n"), set_aside={})
    add("trailing-separator-in-rows.csv", text([HEADER]) + text(ROWS, end=",\n"))
    add("trailing-separator-in-header.csv", text([HEADER], end=",\n") + text(ROWS))
    add("empty-column.csv", with_column("notes", [""] * 14, at=3), set_aside={"notes": "empty"})
    add("minus-sign.csv", text(CLEAN).replace("-", "\u2212"))
    add("wavelengths.csv", wavelengths, x_names=WAVELENGTHS)
    add("wavelengths-titled.csv", "Lab 2\n" + text(wavelengths), x_names=WAVELENGTHS)
    add("no-header.csv", ROWS, plain, **UNNAMED)
    add("no-header-titled.csv", "Lab 2\n" + text(ROWS), plain, **UNNAMED)
    add("r-table.txt", text([*quote_cells([HEADER]), *labelled[1:]], " "), ids=IDS)
    add("r-short-header.csv", [HEADER, *with_column("", COUNT)[1:]], ids=COUNT)
    add("r-csv.csv", with_column('""', [f'"{n}"' for n in COUNT]), ids=COUNT)
    add("pandas-index.csv", with_column("", COUNT), ids=COUNT, id_name="index")
    add("pandas-twice.csv", with_column("Unnamed: 0", COUNT, with_column("", COUNT), 1))
    add("other-case.csv", CLEAN, {"responses": ("OCTANE",)})
    add("numeric-id.csv", with_column("Sample ID", COUNT[::-1]), ids=COUNT[::-1])
    add("chosen-id.csv", with_column("vial", COUNT, at=4), OCTANE | {"id": "Vial"}, ids=COUNT)
    dates = [f"{day + 1:02}.03.2024" for day in range(14)]
    add("dates.csv", with_column("taken", dates, at=2), set_aside={"taken": "id"})
    notes = with_column("note", ['"wet,\nsee ""log"""', '5" cup'] * 7, at=5)
    add("notes.csv", notes, set_aside={"note": "text"})
    add("dropped.csv", with_column("t", COUNT, at=2), OCTANE | {"drop": ("t",)})
    add("longer.csv", [*CLEAN, *ROWS], OCTANE | {"rows": 14})
    transpose = OCTANE | {"transpose": True}
    add("transposed.csv", transpose_rows(labelled), transpose, **has_ids)
    add(
        "transposed-titled.csv",
        "Lab 2\n" + text(transpose_rows(use_decimal_commas(CLEAN)), ";", ";\n"),
        transpose,
    )

    unlabelled = [[*ROWS[0][:9], mark] for mark in ("", "NA", " n/a ", "NaN", "#N/A")]
    incomplete = [*CLEAN[:3], *unlabelled[:2], *CLEAN[3:], *unlabelled[2:]]
    add("missing-responses.csv", incomplete, left_out={"missing response": 5})
    incomplete_rows = [HEADER, ["", *ROWS[0][1:]], *ROWS, ["NA", *ROWS[0][1:]]]
    add(
        "missing-predictors.csv",
        incomplete_rows,
        OCTANE | {"drop_missing": True},
        left_out={"missing predictor": 2},
    )


def add_paired_forms(add, directory):
    spectra = with_column("Sample", IDS, [row[:9] for row in CLEAN])
    references = with_column("ID", IDS, [row[9:] for row in CLEAN])

    def write_y_file(name, content):
        return {"y_files": (save(directory / name, content),)}

    add("same-order.csv", spectra, write_y_file("y1.csv", references), ids=IDS)
    shuffled = [references[0], *references[:0:-1]]
    add(
        "by-id.csv",
        spectra,
        write_y_file("y2.csv", text(use_decimal_commas(shuffled), ";")),
        ids=IDS,
    )
    add("by-id-other-case.csv", spectra, write_y_file("y3.csv", text(shuffled).lower()), ids=IDS)
    add("by-position.csv", spectra, write_y_file("y4.txt", [row[9:] for row in CLEAN]))
    renamed = with_column("ID", COUNT, [row[9:] for row in CLEAN])
    add("told-by-position.csv", spectra, write_y_file("y5.csv", renamed) | {"by_position": True})
    wider = with_column("density", COUNT, shuffled, at=1)
    add("picked.csv", spectra, write_y_file("y6.csv", wider) | OCTANE)
    add("response-twice.csv", CLEAN, write_y_file("y7.csv", [row[9:] for row in CLEAN]))
    numeric = with_column(" ", IDS, [WAVELENGTHS, *(row[:9] for row in ROWS)])
    add("blank-corner.csv", numeric, write_y_file("y8.csv", shuffled), x_names=WAVELENGTHS)
    explicit = write_y_file("y9.csv", references) | {"header": True}
    add("told-header.csv", [row[1:] for row in numeric], explicit, x_names=WAVELENGTHS)
    blocks = [
        save(directory / "block1.csv", CLEAN[:3]),
        save(directory / "block2.csv", [row[::-1] for row in [HEADER, *ROWS[2:11]]]),
        save(directory / "block3.csv", ROWS[11:]),
    ]
    add("blocks", blocks)


def add_binary_forms(add, directory):
    import pandas as pd
    from scipy.io import savemat

    def npy(name, array):
        np.save(directory / name, array)
        return directory / name

    y_file, y_inside = {"y_files": (npy("y.npy", Y),)}, {"responses": ("y",)}
    add("npy", [npy("x.npy", X)], y_file, **UNNAMED)
    add("npy-fortran", [npy("f.npy", np.asfortranarray(X))], y_file, **UNNAMED)
    add("npy-big-endian", [npy("b.npy", X.astype(">f8"))], y_file, **UNNAMED)
    add("npy-transposed", [npy("t.npy", X.T)], y_file | {"transpose": True}, **UNNAMED)
    add("npy-with-y", [npy("xy.npy", np.column_stack([X, Y]))], {"responses": ("10",)}, **UNNAMED)
    x_shards = [npy(f"x{i}.npy", part) for i, part in enumerate(np.split(X, [1, 1, 9]))]
    y_shards = [npy(f"y{i}.npy", part) for i, part in enumerate(np.split(Y, [6]))]
    add("npy-shards", x_shards, {"y_files": tuple(y_shards)}, **UNNAMED)
    gap = {"y_files": (npy("gap-y.npy", np.insert(Y, 4, np.nan)),)}
    incomplete = npy("gap-x.npy", np.insert(X, 4, 1.0, axis=0))
    add("npy-missing-response", [incomplete], gap, left_out={"missing response": 1}, **UNNAMED)

    np.savez(directory / "plain.npz", spectra=X, y=Y, ids=np.array(IDS))
    add("npz", [directory / "plain.npz"], y_inside, ids=IDS, **UNNAMED)
    np.savez_compressed(directory / "packed.npz", X=X, raw=2 * X, y=Y)
    add(
        "npz-packed",
        [directory / "packed.npz"],
        y_inside,
        set_aside={"raw": "another array"},
        **UNNAMED,
    )
    add("npz-as-y-file", [directory / "x.npy"], {"y_files": (directory / "packed.npz",)}, **UNNAMED)
    savemat(directory / "old.mat", {"NIR": X, "y": Y, "note": "lab 2"}, do_compression=True)
    add("mat", [directory / "old.mat"], y_inside, **UNNAMED)

    frame = pd.DataFrame(np.column_stack([X, Y]), columns=HEADER)
    frame.to_parquet(directory / "plain.parquet", row_group_size=4)
    add("parquet", [directory / "plain.parquet"])
    frame = frame.assign(taken=pd.Timestamp("2024-03-01"), nm900=frame.nm900.map(repr))
    frame.set_index(pd.Index(range(100, 114)).to_numpy()[::-1] ** 2).to_parquet(
        directory / "i.parquet"
    )
    add("parquet-labels", [directory / "i.parquet"], set_aside={"taken": "dates", "index": "id"})

    cells = [
        ["Sample", *HEADER],
        *([i, *map(float, row)] for i, row in zip(IDS, ROWS, strict=True)),
    ]
    offset = [["Report"], [], *([None, *row] for row in cells)]
    books = {
        "plain": {"data": cells},
        "offset": {"notes": [["Version", 3]], "data": offset},
        "text-numbers": {
            "data": [cells[0], *use_decimal_commas(with_column("", IDS)[1:8]), *cells[8:]]
        },
    }
    for name, sheets in books.items():
        add(f"xlsx-{name}", [save_workbook(directory / f"{name}.XLSX", sheets)], ids=IDS)
    two = save_workbook(directory / "two.xlsx", {"old": cells[:5], "new": transpose_rows(cells)})
    add("xlsx-sheet", [two], OCTANE | {"sheet": "New", "transpose": True}, ids=IDS)


def add_hdf5_forms(add, directory):
    h5py = pytest.importorskip("h5py")
    y_inside = {"responses": ("y",)}
    with h5py.File(directory / "data.h5", "w") as file:
        file.create_dataset("run/spectra", data=X, chunks=(4, 9), compression="gzip")
        file["run/raw"], file["y"], file["sample"] = 2 * X, Y, IDS
    add("hdf5", [directory / "data.h5"], y_inside | {"sheet": "/run/spectra"}, ids=IDS, **UNNAMED)
    with h5py.File(directory / "plain.h5", "w", userblock_size=1024) as file:
        file["X"] = X.astype(">f8")
        file.create_dataset("y", data=Y, external=[(directory / "y.raw", 0, Y.nbytes)])
        file.create_dataset("never written", Y.shape, "f8")
    add("hdf5-big-endian-and-external", [directory / "plain.h5"], y_inside, **UNNAMED)
    with h5py.File(directory / "new.mat", "w", userblock_size=512) as file:
        file["X"], file["y"] = X.T, Y[None, :]
        for item in file.values():
            item.attrs["MATLAB_class"] = np.bytes_("double")
    with (directory / "new.mat").open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\x00\x02IM")
    add("mat-7.3", [directory / "new.mat"], y_inside, **UNNAMED)


def write_forms(directory, writers):
    """Write the forms of `writers` into the directory, and return them by name."""
    forms = {}

    def add(name, content, options=OCTANE, **expected):
        written = isinstance(content, list) and isinstance(content[0], Path)
        paths = content if written else [save(directory / name, content)]
        defaults = {"x_names": NAMES, "y_names": ["octane"], "named": True, "left_out": {}}
        forms[name] = Form(paths, options, defaults | expected)

    for write in writers:
        write(add, directory)
    return forms
