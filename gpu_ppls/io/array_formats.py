"""Readers of NumPy files."""

import struct
from collections.abc import Iterator
from typing import IO

import numpy as np
from numpy.lib import format as npy

from gpu_ppls.errors import CapacityError, InputError
from gpu_ppls.io.arrays import ArrayTable, MemoryMapping, StoredArray
from gpu_ppls.io.limits import check_decompressed_size
from gpu_ppls.io.sources import fits_in_memory
from gpu_ppls.io.table import ReadContext
from gpu_ppls.memory import format_bytes
from gpu_ppls.rows import Array, iterate_slices

_CHECKSUM_BYTES = 1 << 18


def check_memory(title: str, array: StoredArray, context: ReadContext) -> None:
    if not fits_in_memory(2 * array.nbytes, context):
        raise CapacityError(
            f"{title} can only be read whole, and {format_bytes(array.nbytes)} do not fit in "
            "memory: save it as .npy or HDF5"
        )


def copy_local_rows(array: StoredArray, full_array: Array, rows: slice) -> Array:
    """Return `rows` without a reference to the rest of `full_array`, which can then be freed."""
    local = array.slice_rows(full_array, rows)
    return local if local.size == full_array.size else local.copy()


def _read_header(title: str, name: str, stream: IO[bytes], size: int) -> tuple[StoredArray, bool]:
    """Return the metadata of a .npy stream of `size` bytes, and whether it is in Fortran order."""
    first_version = npy.read_magic(stream) == (1, 0)
    read = npy.read_array_header_1_0 if first_version else npy.read_array_header_2_0
    shape, fortran, dtype = read(stream)
    array = StoredArray(name, shape, dtype)
    required = stream.tell() + array.nbytes
    if size < required and not dtype.hasobject:
        raise InputError(
            f"{title} is cut short: its shape {shape} needs {required:,} bytes, and it has {size:,}"
        )
    return array, fortran


class NpyTable(ArrayTable):
    format_name = "a .npy file"

    def _list_arrays(self) -> Iterator[StoredArray]:
        with self._path.open("rb") as stream:
            array, fortran = _read_header(self.title, "", stream, self._path.stat().st_size)
            self._mapping = MemoryMapping(stream.tell(), fortran)
        yield array

    def _read_rows(self, array: StoredArray, rows: slice, context: ReadContext) -> Array:
        return array.slice_rows(self._mapping.open(self._path, array), rows)


class NpzTable(ArrayTable):
    """Uncompressed members are memory-mapped inside the archive."""

    format_name = "a .npz file"

    def _list_arrays(self) -> Iterator[StoredArray]:
        import zipfile

        self._mappings: dict[str, MemoryMapping] = {}
        self._checksums: dict[str, tuple[int, int, int]] = {}  # offset, size and CRC-32
        with zipfile.ZipFile(self._path) as archive, self._path.open("rb") as file:
            for member in archive.infolist():
                name = member.filename.removesuffix(".npy")
                check_decompressed_size(self.title, member.compress_size, member.file_size)
                with archive.open(member) as stream:
                    array, fortran = _read_header(self.title, name, stream, member.file_size)
                    if member.compress_type == zipfile.ZIP_STORED:
                        # A member's own header has 30 bytes, the last four of them two lengths.
                        file.seek(member.header_offset + 26)
                        start = member.header_offset + 30 + sum(struct.unpack("<HH", file.read(4)))
                        self._mappings[name] = MemoryMapping(start + stream.tell(), fortran)
                        self._checksums[name] = start, member.file_size, member.CRC
                yield array

    def _check_array(self, array: StoredArray) -> None:
        """A memory map bypasses the checksum that zipfile would verify."""
        from isal.isal_zlib import crc32

        if array.name not in self._checksums:
            return
        start, size, expected = self._checksums[array.name]
        checksum = 0
        with self._path.open("rb") as file:
            file.seek(start)
            for chunk in iterate_slices(0, size, _CHECKSUM_BYTES):
                checksum = crc32(file.read(chunk.stop - chunk.start), checksum)
        if checksum != expected:
            raise InputError(f"{self._path} is damaged: array {array.name!r} fails its CRC check")

    def _read_rows(self, array: StoredArray, rows: slice, context: ReadContext) -> Array:
        if array.name in self._mappings:
            return array.slice_rows(self._mappings[array.name].open(self._path, array), rows)
        check_memory(self.title, array, context)
        with np.load(self._path, allow_pickle=False) as archive:
            return copy_local_rows(array, archive[array.name], rows)
