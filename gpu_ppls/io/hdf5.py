"""Read HDF5 files, including MATLAB's from version 7.3."""

import math
import os
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import nullcontext, suppress
from importlib import import_module
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from gpu_ppls.errors import InputError
from gpu_ppls.io.arrays import ArrayTable, MemoryMapping, StoredArray
from gpu_ppls.io.cells import LABEL_DTYPE, format_cell
from gpu_ppls.io.errors import import_optional
from gpu_ppls.io.table import OpenRequest, ReadContext
from gpu_ppls.names import normalize_name
from gpu_ppls.rows import Array

_MISSING_ATTRIBUTES = ("_FillValue", "missing_value")
_RANGE_ATTRIBUTES = ("valid_min", "valid_max", "valid_range")
_SCALE_ATTRIBUTES = ("scale_factor", "add_offset")
_MIN_CHECKED_WIDTH = 3  # for `_check_last_row`


class Hdf5Table(ArrayTable):
    """Contiguous data sets are memory-mapped."""

    format_name = "an HDF5 file"

    def __init__(self, path: Path, request: OpenRequest) -> None:
        default = "y" if request.for_responses else "x"
        names = *request.expected_names, (request.options.sheet or default).lstrip("/")
        self._requested = set(map(normalize_name, names))
        self._row_limit = request.options.rows
        super().__init__(path, request)

    def _reads_ranges(self, array: StoredArray) -> bool:
        return array.key not in self._mappings

    def _import_h5py(self) -> Any:
        return import_optional("h5py", "hdf5", str(self._path))

    def _list_arrays(self) -> Iterator[StoredArray]:
        h5py = self._import_h5py()
        self._mappings: dict[str, MemoryMapping] = {}
        broken_links = []
        first_names: dict[tuple[str, int], str] = {}
        with h5py.File(self._path, "r") as file:
            for name, item in _walk_links(file, "", h5py, ()):
                if item is None:
                    broken_links.append(name)
                elif "pandas_type" in item.attrs:
                    raise InputError(f"{self.title} is a pandas store: save it with to_parquet")
                elif isinstance(item, h5py.Dataset) and item.shape:
                    dtype = LABEL_DTYPE if h5py.check_string_dtype(item.dtype) else item.dtype
                    matlab = item.attrs.get("MATLAB_class")  # which stores columns as rows
                    if packing := _read_packing(item):
                        is_scaled = not packing.keys().isdisjoint(_SCALE_ATTRIBUTES)
                        dtype = np.result_type(dtype, np.float64 if is_scaled else np.float32)
                    elif item.file.filename == file.filename and _is_mappable(item, h5py):
                        self._mappings[name] = MemoryMapping(item.id.get_offset(), fortran=False)
                    target = first_names.setdefault(_identify(item, h5py), name)
                    if matlab != b"char":
                        is_transposed = matlab is not None
                        yield StoredArray(
                            name, item.shape, dtype, is_transposed, item.chunks, target
                        )
        for name in broken_links:
            if not first_names or normalize_name(name) in self._requested:
                raise InputError(f"{self.title}: the target of the link {name!r} is missing")

    def _check_array(self, array: StoredArray) -> None:
        h5py = self._import_h5py()
        with h5py.File(self._path, "r") as file:
            item, title = file[array.key], f"{self._path}, array {array.name!r}"
            _check_storage(item, h5py, title)
            if item.is_virtual or item.external or not item.size or _reads_fill_as_missing(item):
                return
            if (row := _find_unwritten_row(item, array)) < min(
                self._row_limit or array.length, array.length
            ):
                _reject_unwritten(title, row, array.length, "has chunks that were never written")
            if self._row_limit is None:
                _load_filters(item, h5py, title)
                _check_last_row(item, array, title)

    def _read_rows(self, array: StoredArray, rows: slice, context: ReadContext) -> Array:
        if array.key in self._mappings:
            return array.slice_rows(self._mappings[array.key].open(self._path, array), rows)
        h5py = self._import_h5py()
        with h5py.File(self._path, "r") as file:
            item = file[array.key]
            _load_filters(item, h5py, f"{self._path}, array {array.name!r}")
            values = array.slice_rows(item.asstr() if array.dtype == LABEL_DTYPE else item, rows)
            packing = _read_packing(item)
            return _unpack(values, packing, array.dtype) if packing else values


def _identify(item: Any, h5py: Any) -> tuple[str, int]:
    return item.file.filename, h5py.h5o.get_info(item.id).addr


def _walk_links(
    group: Any, prefix: str, h5py: Any, ancestors: tuple[tuple[str, int], ...]
) -> Iterator[tuple[str, Any]]:
    """Yield each path and its object, or None if the link is broken. h5py's visit skips links."""
    ancestors = *ancestors, _identify(group, h5py)
    for key in group:
        if prefix or not key.startswith("#"):  # MATLAB's internal groups
            item = group.get(key)
            yield prefix + key, item
            if isinstance(item, h5py.Group) and _identify(item, h5py) not in ancestors:
                yield from _walk_links(item, f"{prefix}{key}/", h5py, ancestors)


def _load_filters(item: Any, h5py: Any, title: str) -> None:
    """Register the compression filters of a data set that h5py does not include."""
    properties = item.id.get_create_plist()
    for index in range(properties.get_nfilters()):
        code = properties.get_filter(index)[0]
        if not h5py.h5z.filter_avail(code):
            with suppress(ImportError):
                import_module("hdf5plugin")
        if not h5py.h5z.filter_avail(code):
            raise InputError(
                f"{title} needs the HDF5 compression filter {code}: "
                "run pip install hdf5plugin, which has Zstd, LZ4 and Blosc"
            )


def _check_storage(item: Any, h5py: Any, title: str) -> None:
    """HDF5 returns the fill value, without an error, for data that is not stored."""
    if not item.is_virtual:
        if item.size and not item.external and not item.id.get_storage_size():
            raise InputError(f"{title} was created, but no values were written to it")
        return
    path = Path(item.file.filename)
    for file_name, name in sorted({(s.file_name, s.dset_name) for s in item.virtual_sources()}):
        if "%b" in file_name + name:  # a numbered series, whose length is that of the files found
            continue
        source = path if file_name == "." else Path(file_name)
        prefixes = [*os.environ.get("HDF5_VDS_PREFIX", "").split(os.pathsep), str(path.parent)]
        relative = source.name if source.is_absolute() else source
        candidates = [Path(prefix, relative) for prefix in prefixes if prefix]
        # HDF5 tries an absolute path first, and the working directory last.
        candidates.insert(0 if source.is_absolute() or source is path else len(candidates), source)
        found = next(filter(Path.is_file, candidates), None)
        with h5py.File(found, "r") if found else nullcontext(()) as file:
            if name not in file:
                raise InputError(
                    f"{title} is virtual, and its source {name!r} in {source} is missing"
                )


def _reads_fill_as_missing(item: Any) -> bool:
    if item.dtype.kind not in "iuf":
        return False
    filled = np.full(1, item.fillvalue, item.dtype)
    return bool(np.isnan(_unpack(filled, _read_packing(item), np.dtype(np.float64)))[0])


def _find_unwritten_row(item: Any, array: StoredArray) -> int:
    """Return the first row that lacks one of its chunks, or else the row count."""
    if not item.chunks:
        return array.length
    counts = [-(-size // step) for size, step in zip(item.shape, item.chunks, strict=True)]
    if item.id.get_num_chunks() >= math.prod(counts):
        return array.length
    axis = -1 if array.is_transposed else 0
    written: Counter[int] = Counter()
    item.id.chunk_iter(lambda chunk: written.update([chunk.chunk_offset[axis]]))
    starts = range(0, array.length, item.chunks[axis])
    return next(row for row in starts if written[row] < math.prod(counts) // counts[axis])


def _check_last_row(item: Any, array: StoredArray, title: str) -> None:
    """Within a chunk, HDF5 does not record what was written, but measurements are not all 0."""
    if item.dtype.kind != "f" or array.width < _MIN_CHECKED_WIDTH:
        return

    def is_zero(row: int) -> bool:
        return not array.slice_rows(item, slice(row, row + 1)).any()

    if is_zero(array.length - 1) and (np.modf(array.slice_rows(item, slice(0, 1)))[0] != 0).all():
        row = bisect_left(range(array.length), True, key=is_zero)
        problem = f"is all zeros, as unwritten rows are (--rows {array.length} accepts them),"
        _reject_unwritten(title, row, array.length, problem)


def _reject_unwritten(title: str, row: int, row_count: int, problem: str) -> NoReturn:
    remedy = f"use the rows before it with --rows {row}" if row else "write all of its values"
    raise InputError(f"{title} {problem} from row {row + 1:,} of {row_count:,}: {remedy}")


def _read_packing(item: Any) -> dict[str, Array]:
    """Return the attributes of netCDF's CF conventions that change a data set's values."""
    if item.dtype.kind not in "iuf":
        return {}
    names = (*_MISSING_ATTRIBUTES, *_RANGE_ATTRIBUTES, *_SCALE_ATTRIBUTES)
    packing = {name: np.ravel(item.attrs[name]) for name in names if name in item.attrs}
    # Unwritten values read as the fill value. One that its writer chose marks them as missing.
    if item.dtype.itemsize > 1 and item.fillvalue:
        packing.setdefault("_FillValue", np.ravel(item.fillvalue))
    packing = {k: v if v.dtype.kind in "iuf" else v.astype(np.float64) for k, v in packing.items()}
    if item.dtype.kind == "i" and format_cell(item.attrs.get("_Unsigned")).lower() == "true":
        packing["_Unsigned"] = np.ones(1)
    # A fill value of NaN changes nothing, and the data set can still be mapped.
    return {name: values for name, values in packing.items() if not np.isnan(values).all()}


def _unpack(stored: Array, packing: Mapping[str, Array], dtype: np.dtype[Any]) -> Array:
    """Convert stored values to physical units, with NaN for those marked as missing."""

    def to_stored_type(values: Array) -> Array:
        if "_Unsigned" in packing:
            return values.astype(f"u{stored.itemsize}")
        # A float32 marker may be recorded as a float64, which compares unequal.
        return values.astype(stored.dtype, copy=False) if stored.dtype.kind == "f" else values

    codes = to_stored_type(stored)
    values = codes.astype(dtype)
    for name in packing.keys() & {*_MISSING_ATTRIBUTES, *_RANGE_ATTRIBUTES}:
        markers = to_stored_type(packing[name])
        if name in _MISSING_ATTRIBUTES:
            values[np.isin(codes, markers)] = np.nan
        if name in ("valid_min", "valid_range"):
            values[codes < markers[0]] = np.nan
        if name in ("valid_max", "valid_range"):
            values[codes > markers[-1]] = np.nan
    values *= packing.get("scale_factor", 1)
    values += packing.get("add_offset", 0)
    return values


def _is_mappable(item: Any, h5py: Any) -> bool:
    """Whether a data set's bytes are those of a NumPy array of numbers, all in this file."""
    return bool(
        item.dtype.kind in "iuf"
        and item.id.get_type() == h5py.h5t.py_create(item.dtype)
        and item.id.get_offset() is not None
        and not item.external
        and item.id.get_storage_size() == item.nbytes
    )
