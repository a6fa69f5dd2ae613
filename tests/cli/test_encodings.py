"""A text file has one encoding."""

import json
from pathlib import Path

import pytest

from gpu_ppls.io import text, text_file
from tests.cli.spectra import BASE, assert_model, assert_rejected


def write_table(name, encoding, separator=","):
    table = BASE.rename(columns={"fat": name}).rename(index=f"{name}{{}}".format)
    table.to_csv("a.csv", sep=separator, encoding=encoding)


@pytest.mark.parametrize("min_arrow_bytes", [0, 1 << 30])
@pytest.mark.parametrize("separator", ",|")
@pytest.mark.parametrize(
    ("encoding", "name"),
    [("cp1250", "tłuszcz"), ("cp1251", "жир"), ("shift_jis", "ポリ脂肪"), ("utf-16-le", "жир")],
)
def test_a_named_encoding(run, monkeypatch, encoding, name, separator, min_arrow_bytes):
    monkeypatch.setattr(text, "MIN_ARROW_BYTES", min_arrow_bytes)
    write_table(name, encoding, separator)
    assert_rejected(run, f"fit a.csv -y {name}", "--encoding")
    assert_model(run, f"a.csv -y {name} --encoding {encoding}")
    assert run(f"predict m.npz a.csv --encoding {encoding}").out.startswith(f"id,{name}\n{name}s1,")


def test_a_guessed_encoding_is_noted(run_on_ranks):
    write_table("Öl", "cp1252")
    result = run_on_ranks("fit a.csv -y Öl --json")
    assert json.loads(result.out)["responses"] == ["Öl"]
    assert "read as windows-1252" in result.err


def test_a_later_block_does_not_change_the_encoding(run, monkeypatch):
    monkeypatch.setattr(text_file, "BLOCK_BYTES", 200)
    write_table("Öl", "utf-8")
    Path("a.csv").write_bytes(Path("a.csv").read_bytes().replace("Öls20".encode(), b"\xd6ls20"))
    assert_rejected(run, "fit a.csv -y Öl", "line 21 is not utf-8", "--encoding")
