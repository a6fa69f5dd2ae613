"""Values that a file does not really hold are an error, never missing values or data."""

import zipfile
from pathlib import Path

import numpy as np
import pytest
from openpyxl import load_workbook

from tests.cli.spectra import BASE, X, assert_model, assert_rejected

FORMULAS = [f"=B{row + 2}*2" for row in range(30)]


def replace_in_sheet(path, *replacements):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            for old, new in replacements:
                content = content.replace(old, new)
            archive.writestr(name, content)


def flip_bit(path, value):
    content = bytearray(Path(path).read_bytes())
    content[content.index(np.float64(value).tobytes()) + 5] ^= 1
    Path(path).write_bytes(content)


@pytest.mark.parametrize("result", [b"<v />", b"", b"<v>0</v>"])
def test_uncalculated_formulas(run, result):
    BASE.assign(double=FORMULAS).to_excel("a.xlsx", startrow=1, startcol=1)
    replace_in_sheet("a.xlsx", (b"<v />", result), (b"<v></v>", result))
    assert_rejected(run, "fit a.xlsx -y double", "row 3, column 28 ('double')", "no saved result")
    assert_rejected(run, "fit a.xlsx -y fat", "('double')", "--drop")
    assert_model(run, "a.xlsx -y fat --drop double")


def test_uncalculated_ids_and_names(run):
    BASE.set_axis(FORMULAS).rename_axis("id").to_excel("a.xlsx")
    assert_rejected(run, "fit a.xlsx -y fat", "row 2, column 1", "no saved result")
    BASE.rename(columns={"1002": "=C1+2"}).to_excel("a.xlsx")
    assert_rejected(run, "fit a.xlsx -y fat", "row 1, name 4", "no saved result")


def test_calculated_formulas_are_values(run):
    BASE.assign(fat=[*BASE.fat[:-1], "=1+1"]).to_excel("a.xlsx")
    replace_in_sheet("a.xlsx", (b"<v />", b"<v>2</v>"), (b"<v></v>", b"<v>2</v>"))
    assert_model(run, "a.xlsx -y fat", BASE.assign(fat=[*BASE.fat[:-1], 2]))


@pytest.mark.parametrize("error", ["#REF!", "#DIV/0!", "#NAME?"])
def test_error_cells(run, error):
    table = BASE.astype(object)
    table.loc["s9", "fat"] = error
    table.to_excel("a.xlsx")
    assert_rejected(run, "fit a.xlsx -y fat", "row 10, column 2", error)
    table.loc["s1"] = error
    table.to_excel("a.xlsx")
    assert_rejected(run, "fit a.xlsx -y fat", "row 2, column", error)


def test_the_not_available_error_is_a_missing_value(run):
    BASE.assign(fat=["#N/A", *BASE.fat[1:]]).to_excel("a.xlsx")
    assert_model(run, "a.xlsx -y fat", BASE[1:])


@pytest.mark.parametrize("value", [X.iloc[25, 3], BASE.fat.iloc[25]])
def test_a_flipped_bit_in_npz(run_on_ranks, value):
    np.savez("a.npz", X=X.values, fat=BASE.fat.values)
    flip_bit("a.npz", value)
    assert_rejected(run_on_ranks, "fit a.npz -y fat", "a.npz", "CRC")


def test_a_flipped_bit_in_parquet(run_on_ranks):
    BASE.to_parquet("a.parquet", compression=None, write_page_checksum=True, write_statistics=False)
    flip_bit("a.parquet", X.iloc[25, 3])
    assert_rejected(run_on_ranks, "fit a.parquet -y fat", "a.parquet", "CRC")


def test_only_cells_with_values_count_toward_the_size_limit(run):
    BASE.to_excel("a.xlsx")
    book = load_workbook("a.xlsx")
    book.active["XFD1048576"].number_format = "0.0"
    book.save("a.xlsx")
    assert_model(run, "a.xlsx -y fat")
    book.active["XFD1048576"] = 1
    book.save("a.xlsx")
    assert_rejected(run, "fit a.xlsx -y fat", "reaches XFD1048576")
