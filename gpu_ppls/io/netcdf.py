"""Read netCDF files of any version. The library applies the CF packing attributes."""

import mmap
import re
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from gpu_ppls.errors import InputError
from gpu_ppls.io import limits
from gpu_ppls.io.arrays import ArrayTable, StoredArray
from gpu_ppls.io.cells import LABEL_DTYPE, format_cell, to_labels
from gpu_ppls.io.columns import is_id_name
from gpu_ppls.io.errors import import_optional
from gpu_ppls.io.table import OpenRequest, ReadContext
from gpu_ppls.io.wavelengths import format_axis
from gpu_ppls.names import normalize_name
from gpu_ppls.rows import Array

_LOCK = threading.Lock()  # the C library is not thread-safe
_TIME_UNITS = re.compile(r"\s*((micro|milli|nano)?second|minute|hour|day)s? since \d", re.I)


def _walk_variables(group: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    yield from ((prefix + name, variable) for name, variable in group.variables.items())
    for name, child in group.groups.items():
        yield from _walk_variables(child, f"{prefix}{name}/")


def _is_char_array(variable: Any) -> bool:
    """Whether the last dimension counts the characters of a string."""
    return bool(variable.dtype == "S1")


def _is_time(variable: Any) -> bool:
    """Whether it is a vector of offsets from a date, as the CF conventions store times."""
    units = str(getattr(variable, "units", ""))
    is_vector = variable.ndim == 1 and variable.dtype is not str and not _is_char_array(variable)
    return bool(is_vector and _TIME_UNITS.match(units))


def _format_times(variable: Any, offsets: Array) -> Array:
    """Return ISO 8601 labels, which are empty for missing `offsets`."""
    from netCDF4 import num2date

    offsets, units = np.ma.masked_invalid(offsets), variable.units
    if "nano" in units.lower():  # as xarray may write, but the library does not read
        offsets, units = offsets // 1000, units.lower().replace("nano", "micro")
    moments = num2date(offsets.compressed(), units, getattr(variable, "calendar", "standard"))
    labels = np.full(len(offsets), "", LABEL_DTYPE)
    labels[~np.ma.getmaskarray(offsets)] = list(map(str, np.asarray(moments)))
    return labels


class NetcdfTable(ArrayTable):
    """Coordinate variables label the rows and the columns."""

    format_name = "a netCDF file"

    def __init__(self, path: Path, request: OpenRequest) -> None:
        self._stacks_vectors = not (request.for_responses or request.options.sheet)
        # Responses that are read separately must not be among the predictors.
        responses = request.options.responses if request.options.y_files else ()
        self._responses = set(map(normalize_name, (*responses, *(n for _, n in request.reserved))))
        self._stacked: dict[str, list[StoredArray]] = {}
        super().__init__(path, request)

    @contextmanager
    def _open_dataset(self, memory: mmap.mmap | None = None) -> Iterator[Any]:
        library = import_optional("netCDF4", "netcdf", str(self._path))
        # An absolute path cannot be taken for a URL.
        with _LOCK, library.Dataset(str(self._path.absolute()), memory=memory) as dataset:
            dataset.set_auto_chartostring(False)
            yield dataset

    def _list_arrays(self) -> Iterator[StoredArray]:
        self._dimensions: dict[str, tuple[str, ...]] = {}
        arrays = []
        with self._open_dataset() as dataset:
            is_classic = dataset.data_model.startswith("NETCDF3")
            for name, variable in _walk_variables(dataset):
                shape = variable.shape[: -1 if _is_char_array(variable) else None]
                if variable.dtype is str or _is_char_array(variable) or _is_time(variable):
                    dtype: np.dtype[Any] = LABEL_DTYPE
                elif isinstance(variable.datatype, np.dtype):
                    is_scaled = {"scale_factor", "add_offset"} & {*variable.ncattrs()}
                    dtype = np.result_type(variable.dtype, "f8" if is_scaled else "f4")
                else:
                    continue
                if shape:
                    chunks = variable.chunking()
                    chunks = tuple(chunks[: len(shape)]) if isinstance(chunks, list) else None
                    arrays.append(StoredArray(name, shape, dtype, chunks=chunks))
                    self._dimensions[name] = variable.dimensions[: len(shape)]
        if is_classic:
            self._check_complete()
        self._vectors = {array.name: array for array in arrays if len(array.shape) == 1}
        return iter(self._stack_vectors(arrays) if self._stacks_vectors else arrays)

    def _stack_vectors(self, arrays: list[StoredArray]) -> list[StoredArray]:
        """Without a matrix, the variables along one dimension are the columns of a table."""
        numeric = [array for array in arrays if array.dtype != LABEL_DTYPE]
        by_dimension: dict[str, list[StoredArray]] = {}
        for array in numeric:
            dimension = self._dimensions[array.name][0]
            is_label = array.name == dimension or is_id_name(array.name.removesuffix("s"))
            if not is_label and normalize_name(array.name) not in self._responses:
                by_dimension.setdefault(dimension, []).append(array)
        if len(by_dimension) != 1 or any(len(array.shape) > 1 for array in numeric):
            return arrays
        [(dimension, columns)] = by_dimension.items()
        if len(columns) < 2 or len({array.shape for array in columns}) > 1:
            return arrays
        dtype = np.result_type(*{array.dtype for array in columns})
        table = StoredArray(f"({dimension})", (columns[0].length, len(columns)), dtype)
        self._stacked[table.name], self._dimensions[table.name] = columns, (dimension, "")
        stacked = set(columns)
        return [table, *(array for array in arrays if array not in stacked)]

    def _check_complete(self) -> None:
        """Past the end of a classic file, the library invents values, unless it reads memory."""
        with self._path.open("rb") as file:
            memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        with self._open_dataset(memory) as dataset:
            for name, variable in dataset.variables.items():
                try:
                    if variable.size:
                        variable[(-1,) * variable.ndim]
                except RuntimeError:
                    raise InputError(f"{self._path} is truncated in variable {name!r}") from None

    def _check_array(self, array: StoredArray) -> None:
        limits.check_decompressed_size(self.title, self._path.stat().st_size, array.nbytes)

    def _reads_ranges(self, array: StoredArray) -> bool:
        return True

    def _is_paired(self, array: StoredArray) -> bool:
        """In a square matrix, the lengths alone do not show which axis counts the samples."""
        rows, *columns = self._dimensions[self._main.name][:: -1 if self._main.is_transposed else 1]
        own = self._dimensions[array.name][-1 if array.is_transposed else 0]
        return own == rows or own not in columns

    def _align_auxiliary(self, array: StoredArray) -> StoredArray | None:
        for candidate in (array, array.transpose()):
            if candidate.length == self.n_rows and self._is_paired(candidate):
                return candidate
        return None

    def _read_labels(self, array: StoredArray, axis: int) -> Sequence[str] | None:
        if axis == 1 and array.name in self._stacked:
            return [column.name for column in self._stacked[array.name]]
        dimension = self._dimensions[array.name][axis]
        names = (array.name[: array.name.rfind("/") + 1] + dimension, dimension)
        coordinate = next(filter(None, map(self._vectors.get, names)), None)
        if coordinate in (None, array) or self._dimensions[coordinate.name] != (dimension,):
            return None
        self._check_array(coordinate)
        values = self._read_values(coordinate, slice(0, coordinate.length))[:, 0]
        is_number = values.dtype.kind == "f" and len(values) <= limits.MAX_COLUMNS
        if is_number and len(np.unique(values)) == len(values):
            return format_axis(values)
        return list(map(format_cell, values.tolist()))

    def _read_values(self, array: StoredArray, rows: slice) -> Array:
        with self._open_dataset() as dataset:
            if not (columns := self._stacked.get(array.name)):
                return self._read_variable(dataset, array, rows)
            if array.is_transposed:
                return np.hstack(
                    [self._read_variable(dataset, c, np.s_[:]) for c in columns[rows]]
                ).T
            return np.hstack([self._read_variable(dataset, column, rows) for column in columns])

    def _read_variable(self, dataset: Any, array: StoredArray, rows: slice) -> Array:
        variable = dataset[array.name]
        values = array.slice_rows(variable, rows)
        if _is_time(variable):
            return _format_times(variable, values[:, 0])[:, None]
        if not _is_char_array(variable):
            if array.dtype == LABEL_DTYPE:
                return np.asarray(values, LABEL_DTYPE)
            return np.asarray(np.ma.filled(values.astype(array.dtype), np.nan))
        if len(array.shape) > 1:
            raise InputError(f"{self._path}: {array.name!r} is a matrix of text")
        characters = np.ma.filled(values[:, 0], b"")
        return to_labels(format_cell(b"".join(row)) for row in characters)[:, None]

    def _read_rows(self, array: StoredArray, rows: slice, context: ReadContext) -> Array:
        return self._read_values(array, rows)
