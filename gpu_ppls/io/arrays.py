"""Files of arrays: one is the matrix, and others of its length are auxiliary columns."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path
from typing import Any, cast

import numpy as np

from gpu_ppls.errors import InputError
from gpu_ppls.io import sources
from gpu_ppls.io.cells import format_cell, to_labels
from gpu_ppls.io.columns import ID, INDEX, TableSchema, is_id_name
from gpu_ppls.io.errors import translate_read_errors
from gpu_ppls.io.limits import MAX_COLUMNS, check_column_count
from gpu_ppls.io.table import ColumnSelection, OpenRequest, Origin, ReadContext, Table, TableSlice
from gpu_ppls.names import (
    NameIndex,
    deduplicate_names,
    format_names,
    generate_names,
    normalize_name,
)
from gpu_ppls.rows import Array, RowSource, shift_slice

_REAL_KINDS = "biuf"
_AUXILIARY = "another array"


@dataclass(frozen=True)
class StoredArray:
    """The metadata of an array in a file."""

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    is_transposed: bool = False  # whether samples run along its second axis
    chunks: tuple[int, ...] | None = None  # the HDF5 chunk shape
    link_target: str | None = None  # the first of its names, if the format has links
    stored_name: str | None = None  # its name in the file, if `name` is a shorter one

    @property
    def key(self) -> str:
        return self.stored_name or self.name

    @property
    def length(self) -> int:
        return self.shape[-1 if self.is_transposed else 0]

    @property
    def width(self) -> int:
        return 1 if len(self.shape) == 1 else self.shape[0 if self.is_transposed else 1]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def transpose(self) -> StoredArray:
        return replace(self, is_transposed=not self.is_transposed)

    def rename(self, name: str) -> StoredArray:
        return replace(self, name=name, stored_name=self.key)

    def slice_rows(self, array: Any, rows: slice) -> Array:
        if len(self.shape) == 1:
            return cast(Array, array[rows][:, None])
        return cast(Array, array[:, rows].T if self.is_transposed else array[rows])


@dataclass(frozen=True)
class MemoryMapping:
    """The byte offset and order of an array in a file."""

    offset: int
    fortran: bool

    def open(self, path: Path, array: StoredArray) -> Array:
        if not array.nbytes:
            return np.empty(array.shape, array.dtype)
        order: Any = "F" if self.fortran else "C"
        return np.memmap(path, array.dtype, "r", self.offset, array.shape, order)


def _choose_matrix(
    path: Path, scope: str, arrays: list[StoredArray], request: OpenRequest
) -> StoredArray:
    title, options = str(path), request.options
    option = request.sheet_option
    if options.sheet is not None and any(array.name for array in arrays):
        by_name = {name: array for array in arrays for name in (array.name, array.key)}
        index = NameIndex(list(by_name), title, "array")
        return by_name[index.names[index.require(options.sheet.lstrip("/"), option)]]
    if len(arrays) == 1:
        return arrays[0]
    usable = [a for a in arrays if a.dtype.kind in _REAL_KINDS and len(a.shape) in (1, 2)]
    if request.for_responses or options.window:
        requested = options.responses or (request.expected_names if options.window else ())
        preferred = [{normalize_name(name) for name in requested[:1]}, {"y"}]
    else:
        reserved = set(map(normalize_name, options.named_columns))
        origins = (name for file, name in request.reserved if file == path.resolve())
        reserved |= {normalize_name(name.removeprefix(scope)) for name in origins}
        usable = [a for a in usable if reserved.isdisjoint(map(normalize_name, (a.name, a.key)))]
        usable = [a for a in usable if min(a.length, a.width) > 1] or usable
        preferred = [{"x"}]
    named = ([a for a in usable if normalize_name(a.name) in names] for names in preferred)
    for found in (*named, usable):
        if len({array.link_target or array.name for array in found}) == 1:
            return found[0]
    if not usable:
        raise InputError(f"{title} holds no plain matrix of numbers")
    names = format_names([array.name for array in usable])
    raise InputError(f"{title} holds several arrays ({names}): choose one with {option}")


class ArrayTable(Table):
    format_name: str
    _scope = ""  # the path within the file at which the arrays' names start

    def _reads_ranges(self, array: StoredArray) -> bool:
        """Whether `_read_rows` reads only the requested rows, instead of mapping or loading all."""
        return False

    def _check_array(self, array: StoredArray) -> None:
        """Raise if `_read_rows` would return values that the file does not really hold."""

    def _read_labels(self, array: StoredArray, axis: int) -> Sequence[str] | None:
        """Return the labels along an axis of `array.shape`, if the file has any."""
        return None

    def _align_auxiliary(self, array: StoredArray) -> StoredArray | None:
        """Return `array` with one row for each row of the matrix, if it has such an axis."""
        return next((a for a in (array, array.transpose()) if a.length == self.n_rows), None)

    @abstractmethod
    def _list_arrays(self) -> Iterator[StoredArray]: ...

    @abstractmethod
    def _read_rows(self, array: StoredArray, rows: slice, context: ReadContext) -> Array: ...

    def __init__(self, path: Path, request: OpenRequest) -> None:
        self.title, self._path = str(path), path
        with translate_read_errors(self.title, self.format_name):
            arrays = list(self._list_arrays())
        main = _choose_matrix(path, self._scope, arrays, request)
        if len(arrays) > 1 or self._scope:
            self.title += f", array {self._scope + main.name!r}"
            self.origin = path.resolve(), self._scope + main.name
        if main.dtype.kind not in _REAL_KINDS:
            raise InputError(f"{self.title} holds {main.dtype} values, not real numbers")
        if len(main.shape) not in (1, 2):
            raise InputError(f"{self.title} has the shape {main.shape}, not rows and columns")
        is_vector = request.for_responses or request.options.window
        if main.length == 1 if is_vector else request.options.transpose:
            main = main.transpose()
        check_column_count(self.title, main.width)
        self.n_rows, self.item_size = main.length, main.dtype.itemsize
        if is_vector and main.name:
            names = generate_names(main.name, main.width)
        else:
            names = [f"x{column + 1}" for column in range(main.width)]
        labels = self._get_labels(main, of_rows=False)
        spans = dict.fromkeys((main.key, main.name), range(main.width))
        self.columns = TableSchema(list(labels or names), bool(labels), arrays=spans)
        self._main = main
        self._auxiliary: dict[int, tuple[StoredArray, int]] = {}
        for array in arrays:
            if array.name != main.name and len(array.shape) in (1, 2):
                self._add_auxiliary(self._align_auxiliary(array))
        self._add_row_labels()
        if self.columns.named:
            self.columns.names = deduplicate_names(self.columns.names)
        if len(main.shape) == 2 and not is_vector and self._has_transposed_match(arrays, request):
            self.hints = [request.format_transpose_hint().replace(". Its", "its")]
        # Checking may read an array whole, so unused matrices are skipped.
        requested = set(map(normalize_name, request.expected_names))
        used = [main]
        for column, (array, _) in self._auxiliary.items():
            keys = map(normalize_name, (array.name, array.key, self.columns.names[column]))
            if column in self.columns.ids or not requested.isdisjoint(keys):
                used.append(array)
        with translate_read_errors(self.title, self.format_name):
            for array in dict.fromkeys(used):
                self._check_array(array)

    def _has_transposed_match(self, arrays: list[StoredArray], request: OpenRequest) -> bool:
        """Whether a requested array is unusable, but would pair with the matrix's columns."""
        requested = set(map(normalize_name, request.expected_names))
        unused = (array for array in arrays if array.name not in self.columns.arrays)
        return any(
            normalize_name(a.name) in requested and self._main.width in a.shape for a in unused
        )

    def _get_labels(self, array: StoredArray, of_rows: bool) -> Sequence[str] | None:
        if len(array.shape) == 1 and not of_rows:
            return None
        axis = int(of_rows == array.is_transposed) if len(array.shape) == 2 else 0
        with translate_read_errors(self.title, self.format_name):
            labels = self._read_labels(array, axis)
        return labels if labels and len(labels) == array.shape[axis] and any(labels) else None

    def _add_row_labels(self) -> None:
        """Make the matrix's row labels the id column, unless an array is one."""
        columns = self.columns
        labels = None if columns.ids else self._get_labels(self._main, of_rows=True)
        self._row_labels = {len(columns.names): to_labels(labels)} if labels else {}
        for column, cells in self._row_labels.items():
            # Row numbers, as R gives by default, do not identify a sample in another file.
            is_counter = all(
                cell == str(i) for i, cell in enumerate(cells.tolist(), int(cells[0] == "1"))
            )
            columns.names.append("index")
            columns.labels[column] = INDEX
            columns.ids += [column] * (not is_counter)

    def _add_auxiliary(self, array: StoredArray | None) -> None:
        if array is None or array.dtype.kind not in _REAL_KINDS + "SUT":
            return
        if array.width > MAX_COLUMNS:
            return
        columns = self.columns
        span = range(len(columns.names), len(columns.names) + array.width)
        labels = self._get_labels(array, of_rows=False) if array.width > 1 else None
        columns.names += labels or generate_names(array.name, array.width)
        columns.arrays[array.key] = columns.arrays[array.name] = span
        for position, column in enumerate(span):
            self._auxiliary[column] = array, position
            columns.labels[column] = _AUXILIARY
        if array.width == 1 and is_id_name(array.name.removesuffix("s")):
            columns.labels[span[0]] = ID
            columns.ids.append(span[0])

    def get_origin(self, column: int) -> Origin | None:
        if column in self._auxiliary:
            return self._path.resolve(), self._scope + self._auxiliary[column][0].name
        return self.origin

    def format_location(self, row: int, column: int | None) -> str:
        if column in self._auxiliary:
            return f"{self._path}, row {row + 1} of {self.columns.names[column]!r}"
        if self._main.is_transposed and column is not None and self._main.width > 1:
            return f"{self.title}, sample {row + 1}, variable {column + 1}"
        return super().format_location(row, column)

    def _create_source(self, array: StoredArray, rows: slice, context: ReadContext) -> RowSource:
        def fetch(within: slice) -> Array:
            with translate_read_errors(self.title, self.format_name):
                return self._read_rows(array, shift_slice(within, rows.start), context)

        count = rows.stop - rows.start
        lazy = sources.LazyRows((count, array.width), array.dtype, fetch)
        if not self._reads_ranges(array):
            values = fetch(slice(0, count))
            # Each memory map holds a file descriptor, and their number is limited.
            return lazy if isinstance(values, np.memmap) and not context.keep_files_open else values
        step = array.chunks[-1 if array.is_transposed else 0] if array.chunks else 0
        cache_bytes = 2 * context.thread_count * step * array.width * array.dtype.itemsize
        if step > 1 and sources.fits_in_memory(cache_bytes, context):
            return sources.cache_chunks(lazy, step, rows.start)
        return lazy

    def read(self, rows: slice, selection: ColumnSelection, context: ReadContext) -> TableSlice:
        matrix = self._create_source(self._main, rows, context)
        if context.in_memory and selection.predictors and not sources.is_native_array(matrix):
            matrix = sources.load_rows(matrix, context)
        opened = {self._main: matrix}

        def locate_column(column: int) -> tuple[StoredArray, int]:
            return self._auxiliary.get(column, (self._main, column))

        def read_columns(array: StoredArray, positions: Sequence[int]) -> Array:
            if array not in opened:
                opened[array] = self._create_source(array, rows, context)
            source, index = opened[array], sources.to_index(positions)
            values = np.empty((source.shape[0], len(positions)), source.dtype)
            for block in sources.iterate_row_blocks(source):
                context.check_cancelled()
                values[block] = source[block][:, index]
            return values

        def read_column(column: int) -> Array:
            if column in self._row_labels:
                return self._row_labels[column][rows]
            array, position = locate_column(column)
            return read_columns(array, [position])[:, 0]

        def read_numbers(columns: Sequence[int]) -> Array:
            numbers = np.empty((rows.stop - rows.start, len(columns)))
            start = 0
            # One read for each array, since a read may decompress all its columns.
            for array, group in groupby(columns, lambda column: locate_column(column)[0]):
                members = list(group)
                has_labels = not self._row_labels.keys().isdisjoint(members)
                if has_labels or array.dtype.kind not in _REAL_KINDS:
                    name = self.columns.names[members[-1]]
                    raise InputError(f"{self._path}: {name!r} holds text")
                positions = [locate_column(column)[1] for column in members]
                numbers[:, start : start + len(members)] = read_columns(array, positions)
                start += len(members)
            return numbers

        predictors, width = np.array(selection.predictors, np.intp), self._main.width
        if len(kept := predictors[predictors >= width]):  # auxiliary columns, by --keep
            predictors[predictors >= width] = width + np.arange(len(kept))
            matrix = sources.append_columns(matrix, read_numbers(kept.tolist()))
        numbers = read_numbers(selection.numbers)
        labels = [to_labels(map(format_cell, read_column(c).tolist())) for c in selection.labels]
        return TableSlice(sources.select_columns(matrix, predictors.tolist()), numbers, labels)
