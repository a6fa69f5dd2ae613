"""Parse an RData or RDS file into vectors, matrices and named lists. No R code is evaluated."""

import io
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from gpu_ppls.io import limits
from gpu_ppls.io.cells import LABEL_DTYPE, format_cell
from gpu_ppls.io.errors import import_optional, translate_read_errors
from gpu_ppls.names import deduplicate_names
from gpu_ppls.rows import Array

FORMAT_NAME = "an R data file"

_DECOMPRESSORS = {b"\x1f\x8b": "isal.igzip", b"BZh": "bz2", b"\xfd7zXZ": "lzma"}
_SERIALIZED_PREFIXES = (b"X\n", b"A\n", b"A\r\n", b"B\n")
_WORKSPACE_PREFIX_BYTES = len(b"RDX3\n")
_CHUNK_BYTES = 1 << 22
_LATIN1_FLAG, _UTF8_FLAG = 4, 8
_DATE_UNITS = {"Date": "datetime64[D]", "POSIXct": "datetime64[s]"}


@dataclass
class RArray:
    """A vector or an array of float64 or text, with the labels of each axis where it has them."""

    values: Array
    labels: list[Sequence[str] | None]


@dataclass
class RList:
    """A list, a data frame or a workspace, without the members that are not data."""

    members: "dict[str, RArray | RList]" = field(default_factory=dict)
    is_data_frame: bool = False
    row_names: Sequence[str] | None = None


def _read_decompressed(path: Path) -> bytes:
    with path.open("rb") as file:
        magic = file.read(8)
    module = next((name for key, name in _DECOMPRESSORS.items() if magic.startswith(key)), "io")
    content, file_size = io.BytesIO(), path.stat().st_size
    with import_module(module).open(path, "rb") as stream:
        while chunk := stream.read(_CHUNK_BYTES):
            content.write(chunk)
            _check_size(path, file_size, content.tell())
    return content.getvalue()


def _check_size(path: Path, file_size: int, size: int) -> None:
    limits.check_decompressed_size(str(path), file_size, size)
    limits.check_in_memory_size(str(path), size, "R data")


def _limit_constructors(path: Path, constructors: dict[bytes, Any]) -> dict[bytes, Any]:
    """R stores a sequence such as 1:1e9 as three numbers, which the parser expands."""
    total, file_size = 0, path.stat().st_size

    def construct(expand: Callable[[Any], Any], is_text: bool, state: Any) -> Any:
        nonlocal total
        # A parsed string is an object of a few hundred bytes.
        total += 300 * len(state.value[0].value) if is_text else 8 * abs(int(state.value[0]))
        _check_size(path, file_size, total)
        return expand(state)

    names = (b"compact_intseq", b"compact_realseq", b"deferred_string")
    return constructors | {n: partial(construct, constructors[n], n == names[2]) for n in names}


def _iterate_pairs(node: Any) -> Iterator[tuple[str, Any]]:
    """Yield the tags and values of a pairlist."""
    while node is not None and node.info.type.name == "LIST":
        symbol = node.tag.referenced_object or node.tag
        yield format_cell(symbol.value.value), node.value[0]
        node = node.value[1]


class _Converter:
    """The library's own converter cannot represent a data frame with a matrix column."""

    def __init__(self, encoding: str) -> None:
        self._encoding = encoding

    def convert_strings(self, node: Any) -> list[str]:
        if node is None or node.info.type.name != "STR":
            return []
        return [self._decode(item.value or b"", item.info.gp) for item in node.value]

    def _decode(self, raw: bytes, flags: int) -> str:
        declared = "utf-8" if flags & _UTF8_FLAG else "cp1252" if flags & _LATIN1_FLAG else None
        return raw.decode(declared or self._encoding, "replace")

    def convert_object(self, node: Any) -> RArray | RList | None:
        kind, attributes = node.info.type.name, dict(_iterate_pairs(node.attributes))
        classes = self.convert_strings(attributes.get("class"))
        names = self.convert_strings(attributes.get("names"))
        if kind == "VEC":
            names = names or [""] * len(node.value)
            names = deduplicate_names([name or str(i) for i, name in enumerate(names, 1)])
            result = self.convert_members(zip(names, node.value, strict=True))
            result.is_data_frame = "data.frame" in classes
            result.row_names = self.convert_strings(attributes.get("row.names")) or None
            return result
        if kind == "STR":
            values = np.array(self.convert_strings(node), LABEL_DTYPE)
        elif kind in ("REAL", "INT", "LGL"):
            values = self._convert_numbers(node.value, classes, attributes.get("levels"))
        else:
            return None
        if "dim" not in attributes:
            return RArray(values, [names or None])
        shape = tuple(map(int, attributes["dim"].value))
        if math.prod(shape) != values.size:
            raise ValueError(f"an array of shape {shape} has {values.size:,} values")
        axes = attributes["dimnames"].value if "dimnames" in attributes else [None] * len(shape)
        labels: list[Sequence[str] | None] = [self.convert_strings(axis) or None for axis in axes]
        return RArray(values.reshape(shape, order="F"), labels)

    def convert_members(self, pairs: Iterator[tuple[str, Any]]) -> RList:
        converted = ((name, self.convert_object(node)) for name, node in pairs)
        return RList({name: member for name, member in converted if member is not None})

    def _convert_numbers(self, stored: Array, classes: list[str], levels: Any) -> Array:
        if "integer64" in classes:  # stored in the bits of a double
            stored = np.ma.masked_equal(stored.view(np.int64), np.iinfo(np.int64).min)
        values: Array = np.ma.filled(stored.astype(np.float64), np.nan)
        is_missing = np.isnan(values)
        values[is_missing] = np.nan  # R's NA may be a signalling NaN
        if "factor" in classes:
            codes = np.where(is_missing, 0, values).astype(np.intp)
            values = np.array(["", *self.convert_strings(levels)], LABEL_DTYPE)[codes]
        for name in _DATE_UNITS.keys() & classes:
            dates = np.where(is_missing, 0, values).astype(np.int64).astype(_DATE_UNITS[name])
            values = np.where(is_missing, "", np.datetime_as_string(dates)).astype(LABEL_DTYPE)
        return values


def read_r_file(path: Path) -> RList:
    """Return the objects of a workspace, or an RDS file's one object under an empty name."""
    parser = import_optional("rdata", "rdata", str(path)).parser
    with translate_read_errors(str(path), FORMAT_NAME), warnings.catch_warnings(action="ignore"):
        content = _read_decompressed(path)
        is_workspace = content.startswith(b"RD")
        if not content.startswith(_SERIALIZED_PREFIXES, is_workspace * _WORKSPACE_PREFIX_BYTES):
            raise ValueError("it was not written by save or saveRDS with gzip, bzip2 or xz")
        constructors = _limit_constructors(path, dict(parser.DEFAULT_ALTREP_MAP))
        try:
            parsed = parser.parse_data(content, altrep_constructor_dict=constructors)
        except (IndexError, AssertionError):
            raise ValueError("it is truncated or damaged") from None
        except NotImplementedError as error:
            raise ValueError(f"{error}: save the table alone, with saveRDS") from None
        except RecursionError:
            raise ValueError("it has too many objects: save the table alone") from None
        converter = _Converter(parsed.extra.encoding or "utf-8")
        pairs = _iterate_pairs(parsed.object) if is_workspace else iter([("", parsed.object)])
        return converter.convert_members(pairs)
