"""Read the spectra of one JCAMP-DX or SPC file."""

import re
import struct
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from gpu_ppls.io import limits
from gpu_ppls.io.errors import import_optional, translate_read_errors
from gpu_ppls.rows import Array

_NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)"
_ABSCISSA = re.compile(rf"\s*{_NUMBER}(?:[eE][-+]\d\d\d?(?=[-+\s,]))?[\s,]*")
_PLAIN_LINE = re.compile(rf"(?:(?:^|[\s,]+|(?=[-+]))(?>{_NUMBER}(?:[eE][-+]?\d+)?))*+[\s,]*")
_COMPRESSED_LINE = re.compile(r"(?:\s*[@%A-Za-s][\d.]*)+")
_ENDS_IN_DIFFERENCE = re.compile(r"[%J-Rj-r][\d.]*(?:[S-Zs]\d*)?$")
_DATA_LINE = re.compile(r"^[^\S\n]*[-+.\d].*", re.M)
_DUPLICATES = re.compile(r"[S-Zs]\d*")
_DUPLICATE_DIGITS = str.maketrans("STUVWXYZs", "123456789")
_COMMENT = re.compile(r"\$\$.*")
_RECORD_START = re.compile(r"^[ \t]*##", re.M)
_LABEL_FILLERS = re.compile(r"[\s/_-]")
_PAGE_FORM = re.compile(r"\((\w+)\+\+\((\w+)\.\.\2\)\)|\((\w)(\w)\.\.\3\4\)")
_TABLE_KEYS = ("XYDATA", "XYPOINTS")
_PARSED_VALUE_BYTES = 32  # a float in a list

_SPC_BYTE_ORDERS = {b"K": "<", b"L": ">"}
_SPC_OLD_VERSION = b"M"


@dataclass(frozen=True)
class Spectrum:
    """Values on an axis. `label` identifies it among the spectra of one file."""

    axis: Array
    values: Array
    label: str = ""
    unit: str = ""  # of the values, where the file states it


def read_jcamp(path: Path) -> list[Spectrum]:
    """Read each XYDATA or XYPOINTS block, and each page of real values in NTUPLES."""
    decode = import_optional("nmrglue", "jcamp", str(path)).jcampdx.getdataarray
    with translate_read_errors(str(path), "JCAMP-DX"), warnings.catch_warnings(action="ignore"):
        spectra = [_convert_block(block, decode) for block in _iterate_blocks(_read_text(path))]
        if not spectra:
            raise ValueError("it has no XYDATA, XYPOINTS or NTUPLES (peak tables are not read)")
        return spectra


def _read_text(path: Path) -> str:
    """Return the text without its comments."""
    file_size = path.stat().st_size
    limits.check_in_memory_size(str(path), file_size, "JCAMP-DX")
    text = _COMMENT.sub("", path.read_text("utf-8-sig", errors="replace"))
    # A repeat count of a few digits expands to any number of values.
    counts = _DUPLICATES.findall(" ".join(_DATA_LINE.findall(text)))
    total = sum(int(count[:20].translate(_DUPLICATE_DIGITS)) for count in counts)
    limits.check_decompressed_size(str(path), file_size, _PARSED_VALUE_BYTES * total)
    return text


def _iterate_blocks(text: str) -> Iterator[dict[str, str]]:
    """Yield the records of each spectrum. The library's `read` gives only one, of NMR data."""
    open_blocks: list[dict[str, str]] = []
    records = _RECORD_START.split(text)[1:]
    for label, _, value in (record.partition("=") for record in records):
        key = _LABEL_FILLERS.sub("", label).upper()
        if key == "TITLE":
            open_blocks.append({})
        if not open_blocks:
            if key in (*_TABLE_KEYS, "DATATABLE"):
                raise ValueError(f"its ##{key} is outside a block from ##TITLE to ##END")
            continue
        block = open_blocks[-1]
        if key in _TABLE_KEYS and key in block:
            raise ValueError(f"a block has several ##{key} tables")
        block[key] = value.strip()
        if key == "DATATABLE":
            yield from _convert_page(block)
        elif key == "END" and open_blocks.pop().keys() & _TABLE_KEYS:
            yield block
    if open_blocks or not records:
        raise ValueError("it is truncated, or a block lacks its ##TITLE or ##END")


def _convert_page(block: dict[str, str]) -> Iterator[dict[str, str]]:
    """Yield the current NTUPLES page as a plain block, unless it has peaks or imaginary values."""
    description, _, lines = block["DATATABLE"].partition("\n")
    form = "".join(description.upper().split())
    match = _PAGE_FORM.match(form)
    if "PEAK" in form:
        return
    if not match:
        raise ValueError(f"##DATA TABLE must be (X++(Y..Y)) or (XY..XY), got {form[:30]!r}")
    x, y = filter(None, match.groups())
    symbols = [symbol.strip() for symbol in block.get("SYMBOL", "").upper().split(",")]
    if not {x, y} <= {*symbols}:
        raise ValueError(f"##SYMBOL must list {x} and {y}, got {', '.join(symbols)[:40]!r}")
    if y == "I" and "R" in symbols:
        return
    page = {"NPOINTS": block.get("NPOINTS", "")}
    for key, symbol, name in (
        ("FIRST", x, "FIRSTX"),
        ("LAST", x, "LASTX"),
        ("FACTOR", x, "XFACTOR"),
        ("FACTOR", y, "YFACTOR"),
        ("UNITS", y, "YUNITS"),
        ("VARDIM", x, "NPOINTS"),
    ):
        entries = dict(zip(symbols, block.get(key, "").split(","), strict=False))
        page[name] = page.get(name) or entries.get(symbol, "").strip()
    yield page | {"XYDATA": ("(X++(Y..Y))\n" if "++" in form else "(XY..XY)\n") + lines}


def _convert_block(block: dict[str, str], decode: Callable[[Any], Array]) -> Spectrum:
    def get_number(key: str, default: str = "") -> float:
        text = block.get(key) or default
        try:
            return float(text.replace(",", "."))
        except ValueError:
            raise ValueError(f"##{key} must be a number, got {text[:40]!r}") from None

    key = "XYDATA" if "XYDATA" in block else "XYPOINTS"
    form, *lines = block[key].split("\n")
    if "".join(form.split()) == "(X++(Y..Y))":
        values = np.concatenate([np.empty(0), *_decode_lines(lines, decode)])
        axis = np.linspace(get_number("FIRSTX"), get_number("LASTX"), len(values))
    elif "".join(form.split()) in ("(XY..XY)", "(XY)"):
        pairs = np.array(re.findall(r"[^\s,;()]+", " ".join(lines)), np.float64)
        axis, values = pairs[::2] * get_number("XFACTOR", "1"), pairs[1::2]
    else:
        raise ValueError(f"##{key} must be (X++(Y..Y)) or (XY..XY), got {form[:30]!r}")
    if not len(axis) == len(values) == (count := get_number("NPOINTS")):
        raise ValueError(f"##NPOINTS is {count:g}, but the table has {len(values):,} values")
    title, unit = (block.get(name, "") for name in ("TITLE", "YUNITS"))
    return Spectrum(axis, values * get_number("YFACTOR", "1"), title, unit)


def _decode_lines(lines: list[str], decode: Callable[[Any], Array]) -> Iterator[Array]:
    """Decode line by line, because the library skips bad characters and the check values."""
    check_value = None
    for line in filter(None, map(str.strip, lines)):
        abscissa = _ABSCISSA.match(line)
        ordinates = line[abscissa.end() :] if abscissa else "?"
        if _COMPRESSED_LINE.fullmatch(ordinates):
            ordinates = "".join(ordinates.split())
        elif not (ordinates and _PLAIN_LINE.fullmatch(ordinates)):
            raise ValueError(f"the data line {line[:40]!r} is invalid")
        values = decode({"XYDATA": [f"(X++(Y..Y))\n0 {ordinates}"]})
        if values is None:
            raise ValueError(f"the data line {line[:40]!r} is invalid")
        if check_value is not None and not np.isclose(values[0], check_value, rtol=1e-12):
            raise ValueError(f"the data line {line[:40]!r} fails its Y check")
        yield values if check_value is None else values[1:]
        check_value = values[-1] if _ENDS_IN_DIFFERENCE.search(ordinates) else None


def read_spc(path: Path) -> list[Spectrum]:
    """Read each subfile of a Galactic SPC file."""
    library = import_optional("spcfile", "spc", str(path))
    with translate_read_errors(str(path), "Galactic SPC"):
        with path.open("rb") as stream:
            start = stream.read(8)
        if start[1:2] == _SPC_OLD_VERSION:
            raise ValueError("it has the format from before 1996: export it as JCAMP-DX or text")
        if start[1:2] not in _SPC_BYTE_ORDERS or len(start) < 8:
            raise ValueError("it has another format, such as Shimadzu's: export it as text")
        # The library allocates the axis before it reads any value.
        [point_count] = struct.unpack(f"{_SPC_BYTE_ORDERS[start[1:2]]}4xI", start)
        if point_count > (file_size := path.stat().st_size):
            raise ValueError(f"it declares {point_count:,} points, but has {file_size:,} bytes")
        file = library.SPCFile(path)
        axis_dtype = np.float32 if file.explicit_x else np.float64
        unit = file.y_unit if file.header["y_unit_code"] else ""
        return [Spectrum(part.x.astype(axis_dtype), part.y, unit=unit) for part in file.subfiles]


SPECTRUM_READERS = dict.fromkeys((".jdx", ".dx", ".jcamp", ".jcm"), read_jcamp) | {".spc": read_spc}
