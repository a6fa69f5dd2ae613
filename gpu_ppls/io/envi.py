"""ENVI images: a text header beside a raw array of lines, samples and bands."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from io import FileIO
from pathlib import Path

import numpy as np

from gpu_ppls.errors import InputError
from gpu_ppls.io import limits
from gpu_ppls.io.errors import check_regular_file, translate_read_errors
from gpu_ppls.memory import format_bytes
from gpu_ppls.names import deduplicate_names
from gpu_ppls.rows import Array

MAX_HEADER_BYTES = 16_000_000
DATA_SUFFIXES = ("", ".img", ".dat", ".raw", ".bin", ".bsq", ".bil", ".bip", ".hyspex")

_DATA_TYPES = {"1": "u1", "2": "i2", "3": "i4", "4": "f4", "5": "f8"}
_DATA_TYPES |= {"12": "u2", "13": "u4", "14": "i8", "15": "u8"}
_FIELD = re.compile(r"^([^=;\n][^=\n]*)=(\s*\{[^}]*\}?|.*)", re.M)
_SPATIAL_FIELDS = (
    "map info",
    "coordinate system string",
    "projection info",
    "geo points",
    "pixel size",
    "rpc info",
    "x start",
    "y start",
)


def find_header(path: Path) -> Path | None:
    """Return the header, if `path` is an ENVI header or the data file of one."""
    if path.suffix.lower() == ".hdr":
        return path
    if path.suffix.lower() not in DATA_SUFFIXES or not path.is_file():
        return None
    stems = (path, path.with_suffix(""))
    candidates = (Path(f"{stem}{suffix}") for stem in stems for suffix in (".hdr", ".HDR"))
    return next(filter(Path.is_file, candidates), None)


def _find_data_file(header: Path) -> Path:
    stem = header.with_suffix("")
    suffixes = (*DATA_SUFFIXES, *map(str.upper, DATA_SUFFIXES))
    found = [path for suffix in suffixes if (path := Path(f"{stem}{suffix}")).is_file()]
    if not found:
        raise InputError(
            f"{header} has no data file: expected {stem.name}, alone or with one of the suffixes "
            + ", ".join(DATA_SUFFIXES[1:])
        )
    if other := [path for path in found if not path.samefile(found[0])]:
        raise InputError(
            f"{header} could describe {found[0]} or {other[0]}: give the data file as DATA"
        )
    return found[0]


class EnviHeader:
    """The fields of a header file. Latin-1 maps any bytes to text and back unchanged."""

    def __init__(self, path: Path) -> None:
        self.path = path
        check_regular_file(path)
        with translate_read_errors(str(path), "ENVI"), path.open(encoding="latin-1") as file:
            text = file.read(MAX_HEADER_BYTES + 1)
        if "ENVI" not in text[:10].upper():
            raise InputError(f"{path} is not an ENVI header: its first line must be ENVI")
        if len(text) > MAX_HEADER_BYTES:
            raise InputError(f"{path} is past the limit of {format_bytes(MAX_HEADER_BYTES)}")
        self.fields: dict[str, str] = {}
        for match in _FIELD.finditer(re.sub(r"(?m)^[ \t]*;.*", "", text)):
            key, value = " ".join(match[1].lower().split()), match[2].strip(" \t\n")
            if value.count("{") > value.count("}") and value.startswith("{"):
                raise InputError(f"{path}: the brace of {key!r} is never closed")
            if value:
                self.fields[key] = value

    def get_choice(self, key: str, choices: Sequence[str], default: str = "") -> str:
        value = self.fields.get(key, default).lower()
        if value not in choices:
            raise self._create_error(key, f"one of {', '.join(choices)}")
        return value

    def get_integer(self, key: str, minimum: int, default: str = "") -> int:
        value = self.fields.get(key, default)
        if not re.fullmatch(r"[0-9]{1,18}", value) or int(value) < minimum:
            raise self._create_error(key, f"an integer of at least {minimum}")
        return int(value)

    def get_items(self, key: str) -> list[str]:
        text = self.fields.get(key, "").encode("latin-1").decode(errors="replace")
        return [item for item in map(str.strip, text.strip("{}").split(",")) if item]

    def get_numbers(self, key: str, count: int | None = None) -> Array | None:
        if not (items := self.get_items(key)):
            return None
        if count not in (None, len(items)):
            raise InputError(f"{self.path}: {key!r} has {len(items):,} values, expected {count:,}")
        try:
            return np.array(items, np.float64)
        except ValueError:
            raise self._create_error(key, "numeric") from None

    def _create_error(self, key: str, expected: str) -> InputError:
        found = f"got {self.fields[key][:40]!r}" if key in self.fields else "but it is missing"
        return InputError(f"{self.path}: {key!r} must be {expected}, {found}")


@dataclass(frozen=True)
class PixelBlock:
    """Consecutive pixels: whole records, or a part of one."""

    pixels: slice
    extents: Sequence[tuple[int, int]]  # the offset and size of each byte range
    shape: tuple[int, int, int]  # records, bands, and pixels per record


class EnviCube:
    """An inspected image. Pixels are numbered line by line.

    Each interleave is a sequence of records, which hold each band's values for `record_width`
    pixels: one pixel in BIP, one line in BIL and the whole image in BSQ.
    """

    def __init__(self, path: Path) -> None:
        self.header = header = EnviHeader(find_header(path) or path)
        self.title = str(header.path)
        self.line_count = header.get_integer("lines", 1)
        self.sample_count = header.get_integer("samples", 1)
        self.band_count = header.get_integer("bands", 1)
        self.pixel_count = self.line_count * self.sample_count
        limits.check_column_count(self.title, self.band_count)
        self._offset = header.get_integer("header offset", 0, "0")
        dtype = np.dtype(_DATA_TYPES[header.get_choice("data type", list(_DATA_TYPES))])
        order = header.get_choice("byte order", ["0", "1"], "0" * (dtype.itemsize == 1))
        self.dtype = dtype.newbyteorder(">" if order == "1" else "<")
        widths = {"bip": 1, "bil": self.sample_count, "bsq": self.pixel_count}
        self.record_width = widths[header.get_choice("interleave", list(widths))]
        self._check_supported()
        self.data_path = _find_data_file(path) if path == header.path else path
        self._check_size()

        factor = header.get_numbers("reflectance scale factor", 1)
        self.scale_factor = 1.0 if factor is None else float(factor[0])
        if not 0 < self.scale_factor < np.inf:
            raise InputError(
                f"{self.title}: 'reflectance scale factor' must be positive and finite, "
                f"got {self.scale_factor:g}"
            )
        marker = header.get_numbers("data ignore value", 1)
        self.ignore_value = None if marker is None else self._to_stored_value(float(marker[0]))

    def _check_supported(self) -> None:
        if "spectral library" in self.header.fields.get("file type", "").lower():
            raise InputError(f"{self.title} is a spectral library, not an image: export it as CSV")
        for key in ("file compression", "major frame offsets", "minor frame offsets"):
            if np.any(self.header.get_numbers(key)):
                raise InputError(f"{self.title}: {key!r} is not supported unless it is 0")

    def _check_size(self) -> None:
        size = self.data_path.stat().st_size
        plane_bytes = self.pixel_count * self.dtype.itemsize
        expected = self._offset + self.band_count * plane_bytes
        # A trailer is harmless, but a surplus of a whole band indicates a wrong type or shape.
        if not expected <= size < expected + plane_bytes:
            raise InputError(
                f"{self.data_path} has {size:,} bytes, but the shape, data type and offset in "
                f"{self.title} require {expected:,}"
            )

    def _to_stored_value(self, value: float) -> Array | None:
        """Return `value` in the file's data type, or None if no stored number equals it."""
        if self.dtype.kind == "f":
            # Headers print the extreme float32 values with too few digits to read back exactly.
            largest = float(np.finfo(self.dtype).max)
            value = np.copysign(largest, value) if abs(value) > 0.99999 * largest else value
            return None if np.isnan(value) else np.array(value, self.dtype)
        bounds = np.iinfo(self.dtype)
        if not (value.is_integer() and bounds.min <= value <= float(bounds.max)):
            return None
        return np.array(min(int(value), bounds.max), self.dtype)

    def iterate_blocks(self, pixels: slice, max_pixels: int) -> Iterator[PixelBlock]:
        """Cover `pixels` with blocks of at most `max_pixels`."""
        width, bands, item_size = self.record_width, self.band_count, self.dtype.itemsize
        start = pixels.start
        while start < pixels.stop:
            record, column = divmod(start, width)
            offset = self._offset + (record * bands * width + column) * item_size
            count = min(max_pixels, pixels.stop - start)
            if column == 0 and count >= width:
                count -= count % width
                extents = [(offset, count * bands * item_size)]
                shape = count // width, bands, width
            else:
                count = min(count, width - column)
                offsets = range(offset, offset + bands * width * item_size, width * item_size)
                extents = [(band_offset, count * item_size) for band_offset in offsets]
                shape = 1, bands, count
            yield PixelBlock(slice(start, start + count), extents, shape)
            start += count

    def read_block(self, file: FileIO, block: PixelBlock, buffer: Array) -> Array:
        """Return the stored values of `block`, as a view of the byte array `buffer`."""
        view, position = buffer.data, 0
        for offset, size in block.extents:
            file.seek(offset)
            stop = position + size
            while position < stop:
                if not (count := file.readinto(view[position:stop])):
                    raise InputError(f"{self.data_path} changed while it was being read")
                position += count
        return buffer[:position].view(self.dtype).reshape(block.shape)


def _format_list(names: Sequence[str]) -> str:
    """The format has no quoting, so a name must not contain its delimiters."""
    return "{" + ", ".join(re.sub(r"[\s,{};]+", " ", name).strip() for name in names) + "}"


def format_map_header(
    cube: EnviCube,
    band_names: Sequence[str],
    class_names: Sequence[str],
    extra_fields: Mapping[str, object],
) -> bytes:
    """Return the header of a little-endian float64 BIP image on the pixel grid of `cube`."""
    fields = {
        "description": "{gpu-ppls prediction map}",
        "samples": cube.sample_count,
        "lines": cube.line_count,
        "bands": len(band_names),
        "header offset": 0,
        "file type": "ENVI Standard",
        "data type": 5,
        "interleave": "bip",
        "byte order": 0,
        "data ignore value": "NaN",
        "band names": _format_list(deduplicate_names(band_names)),
        **({"class names": _format_list(class_names)} if class_names else {}),
        **extra_fields,
    }
    source = cube.header.fields
    copied = "".join(f"{key} = {source[key]}\n" for key in _SPATIAL_FIELDS if key in source)
    own = "".join(f"{key} = {value}\n" for key, value in fields.items())
    return f"ENVI\n{own}".encode() + copied.encode("latin-1")
