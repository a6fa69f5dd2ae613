"""Read MATLAB files before version 7.3, and name the fields of structs in any version."""

import struct
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from gpu_ppls.errors import InputError
from gpu_ppls.io.array_formats import check_memory, copy_local_rows
from gpu_ppls.io.arrays import ArrayTable, StoredArray
from gpu_ppls.io.cells import to_labels
from gpu_ppls.io.errors import translate_read_errors
from gpu_ppls.io.hdf5 import Hdf5Table
from gpu_ppls.io.limits import check_decompressed_size
from gpu_ppls.io.table import OpenRequest, ReadContext, Table
from gpu_ppls.io.wavelengths import format_axis
from gpu_ppls.rows import Array, iterate_slices

_NUMERIC_TYPES = {"double": "f8", "single": "f4", "logical": "u1"} | {
    f"{sign}int{bits}": f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)
}
_HEADER_BYTES = 128
_COMPRESSED_TYPE = 15
_INFLATE_BYTES = 1 << 14  # of input at a time, which deflate expands at most 1032 times


def _name_struct_fields(arrays: Sequence[StoredArray]) -> Iterator[StoredArray]:
    """Name 's/data' as 's', and another field of `s` by itself where that is unambiguous."""
    structs = {a.name.removesuffix("/data") for a in arrays if a.name.endswith("/data")}
    counts = Counter(array.name.rpartition("/")[2] for array in arrays) + Counter(structs)
    for array in arrays:
        parent, _, field = array.name.rpartition("/")
        if parent in structs and (field == "data" or counts[field] == 1):
            array = array.rename(parent if field == "data" else field)
        yield array


def _check_inflated_size(path: Path) -> None:
    """A struct's size is unknown until it is decompressed, so do that without storing it."""
    file_size, total = path.stat().st_size, 0
    with path.open("rb") as file:
        tag = struct.Struct("<II" if file.read(_HEADER_BYTES).endswith(b"IM") else ">II")
        while len(raw := file.read(tag.size)) == tag.size:
            (kind, size), start = tag.unpack(raw), file.tell()
            inflater = zlib.decompressobj()
            compressed_size = min(size, file_size) if kind == _COMPRESSED_TYPE else 0
            for chunk in iterate_slices(0, compressed_size, _INFLATE_BYTES):
                total += len(inflater.decompress(file.read(chunk.stop - chunk.start)))
                check_decompressed_size(str(path), file_size, total)
            file.seek(start + size)


def _to_strings(value: Any) -> Array | None:
    """Return the lines of a char matrix or of a cell vector of strings."""
    if not isinstance(value, np.ndarray) or value.size != max(value.shape, default=0):
        return None
    cells = value.ravel()
    if value.dtype.kind in "UT":
        return to_labels(cells.tolist())
    if value.dtype.kind == "O" and all(np.asarray(cell).dtype.kind == "U" for cell in cells):
        return to_labels("".join(cell.ravel()) for cell in cells)
    return None


def _find_labels(fields: dict[str, Any], axis: int) -> Sequence[str] | None:
    """Return the labels that importdata or a PLS_Toolbox DataSet gives to an axis of `data`."""
    candidates = [fields.get(("rowheaders", "colheaders")[axis])]
    for name in ("label", "axisscale")[: axis + 1]:
        cells = np.asarray(fields.get(name, ()))
        if cells.dtype.kind == "O" and len(cells) == 2 and cells.size:
            candidates.append(cells[axis].flat[0])
    for value in candidates:
        if isinstance(value, np.ndarray) and value.size == fields["data"].shape[axis]:
            if (strings := _to_strings(value)) is not None:
                return list(strings)
            if value.dtype.kind in "iuf":
                return format_axis(value.ravel())
    return None


class MatTable(ArrayTable):
    format_name = "a MATLAB file"

    def _list_arrays(self) -> Iterator[StoredArray]:
        from scipy.io import whosmat

        variables, arrays = whosmat(self._path), []
        self._labels: dict[str, list[Sequence[str] | None]] = {}
        structs = [v[0] for v in variables if v[1:] in (((1, 1), "struct"), ((1, 1), "object"))]
        for name, shape, kind in variables:
            if kind in _NUMERIC_TYPES:
                arrays.append(StoredArray(name, shape, np.dtype(_NUMERIC_TYPES[kind])))
                check_decompressed_size(self.title, self._path.stat().st_size, arrays[-1].nbytes)
        if structs:
            _check_inflated_size(self._path)
        for name in structs:
            arrays += self._list_fields(name)
        return _name_struct_fields(arrays)

    def _list_fields(self, name: str) -> Iterator[StoredArray]:
        fields = self._load_fields(name)
        data = fields.get("data")
        if not isinstance(data, np.ndarray) or data.dtype.kind not in "biufc":
            return
        self._labels[f"{name}/data"] = [_find_labels(fields, axis) for axis in range(2)]
        for field, value in fields.items():
            if isinstance(value, np.ndarray) and value.dtype.kind in "biufcT" and value.size:
                yield StoredArray(f"{name}/{field}", value.shape, value.dtype)

    def _load_variable(self, name: str) -> Any:
        from scipy.io import loadmat

        return loadmat(self._path, variable_names=[name])[name]

    def _load_fields(self, name: str) -> dict[str, Any]:
        record = np.asarray(self._load_variable(name))
        fields = {field: record[field].flat[0] for field in record.dtype.names or ()}
        strings = {field: _to_strings(value) for field, value in fields.items() if field != "label"}
        return fields | {field: lines for field, lines in strings.items() if lines is not None}

    def _read_labels(self, array: StoredArray, axis: int) -> Sequence[str] | None:
        return self._labels[array.key][axis] if array.key in self._labels else None

    def _read_rows(self, array: StoredArray, rows: slice, context: ReadContext) -> Array:
        check_memory(self.title, array, context)
        variable, _, field = array.key.partition("/")
        full_array = self._load_fields(variable)[field] if field else self._load_variable(variable)
        if full_array.dtype.kind == "c":
            raise InputError(f"{self.title} holds complex values, not real numbers")
        return copy_local_rows(array, full_array.astype(array.dtype, copy=False), rows)


class Mat73Table(Hdf5Table):
    """From version 7.3 on, MATLAB's files are HDF5, and a struct is a group."""

    def _list_arrays(self) -> Iterator[StoredArray]:
        return _name_struct_fields(list(super()._list_arrays()))


def open_matlab(path: Path, request: OpenRequest) -> Table:
    from scipy.io.matlab import matfile_version

    with translate_read_errors(str(path), MatTable.format_name):
        major_version = matfile_version(str(path))[0]
    return MatTable(path, request) if major_version < 2 else Mat73Table(path, request)
