"""Inspect a workbook's XML for its size and uncalculated formulas, which calamine omits."""

import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree

from gpu_ppls.errors import InputError
from gpu_ppls.io import limits

_CHUNK_BYTES = 1 << 20
_EXTENT = re.compile(rb'<(?:\w+:)?dimension ref="[A-Z]+\d+:([A-Z]+)(\d+)"')
_REFERENCE = re.compile(rb'\br="([A-Z]+)(\d+)"')
_FILLED_CELL = re.compile(rb'<(?:\w+:)?c [^>]*?\br="([A-Z]+)(\d+)"[^>]*(?<!/)>\s*<(?!/)')
_FORMULA_CELL = re.compile(
    rb"<(?:\w+:)?c ([^>]*)>\s*<(?:\w+:)?f\b[^>]*?(?:/>|>[^<]*<[^>]*>)\s*"
    rb"(?:<(?:\w+:)?v\b[^>]*>([^<]*))?"
)


def check_size(path: Path) -> None:
    """calamine decompresses a whole sheet, and allocates every cell up to the farthest."""
    if not zipfile.is_zipfile(path):
        return
    with zipfile.ZipFile(path) as archive:
        decompressed = sum(member.file_size for member in archive.infolist())
        limits.check_decompressed_size(str(path), path.stat().st_size, decompressed)
        limits.check_in_memory_size(str(path), decompressed, "an unpacked workbook")
        for name in archive.namelist():
            with archive.open(name) as member:
                extent = _EXTENT.search(member.read(4096))
            if extent and int(extent[2]) * _parse_column(extent[1]) > limits.MAX_SHEET_CELLS:
                _check_filled_extent(path, _iterate_chunks(archive, name))


def _check_filled_extent(path: Path, chunks: Iterator[bytes]) -> None:
    """A sheet's declared extent includes cells with only a format, which calamine skips."""
    letters, rows = b"A", 1
    for chunk in chunks:
        for column, row in _FILLED_CELL.findall(chunk):
            if (len(column), column) > (len(letters), letters):
                letters = column
            rows = max(rows, int(row))
    if rows * _parse_column(letters) > limits.MAX_SHEET_CELLS:
        raise InputError(
            f"{path} has a sheet that reaches {letters.decode()}{rows}, past the limit of "
            f"{limits.MAX_SHEET_CELLS:,} cells: delete the stray cells, or save it as CSV"
        )


def find_uncalculated(path: Path, sheet_name: str) -> list[tuple[int, int]]:
    """Return the 0-based (row, column) of each formula that has no saved result."""
    if not zipfile.is_zipfile(path):
        return []
    with zipfile.ZipFile(path) as archive:
        if "xl/workbook.xml" not in archive.namelist():
            return []
        workbook = ElementTree.fromstring(archive.read("xl/workbook.xml"))
        # XlsxWriter saves 0 for every result, and requests a calculation on load.
        all_zero = workbook.find("{*}calcPr[@fullCalcOnLoad='1']") is not None
        empty: list[bytes] = []
        zero: list[bytes] = []
        for chunk in _iterate_chunks(archive, _find_member(archive, workbook, sheet_name)):
            if b"f" not in chunk:  # of the tags in a row, only a formula's has this letter
                continue
            for attributes, value in _FORMULA_CELL.findall(chunk):
                if value.strip():
                    all_zero = all_zero and value == b"0"
                    zero += [attributes] * all_zero
                elif b't="str"' not in attributes:  # which may be an empty string
                    empty.append(attributes)
    references = filter(None, map(_REFERENCE.search, empty + zero * all_zero))
    return [(int(cell[2]) - 1, _parse_column(cell[1]) - 1) for cell in references]


def _parse_column(letters: bytes) -> int:
    return sum((code - ord("A") + 1) * 26**i for i, code in enumerate(reversed(letters)))


def _find_member(archive: zipfile.ZipFile, workbook: ElementTree.Element, sheet_name: str) -> str:
    sheet = next(s for s in workbook.iterfind("{*}sheets/*") if s.get("name") == sheet_name)
    key = next(value for name, value in sheet.items() if name.endswith("}id"))
    links = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
    target = next(link.attrib["Target"] for link in links if link.get("Id") == key)
    return target[1:] if target.startswith("/") else f"xl/{target}"


def _iterate_chunks(archive: zipfile.ZipFile, name: str) -> Iterator[bytes]:
    """Yield a sheet's XML in chunks of whole rows."""
    with archive.open(name) as member:
        pending = b""
        while data := member.read(max(_CHUNK_BYTES, len(pending))):
            rows, end_tag, pending = (pending + data).rpartition(b"row>")
            yield rows + end_tag
