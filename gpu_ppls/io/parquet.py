"""Parquet, read in batches from the row groups that a range of rows touches."""

import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from gpu_ppls.backends.threads import run_in_threads
from gpu_ppls.errors import InputError
from gpu_ppls.io.cells import NumberFormat, format_cell, to_labels
from gpu_ppls.io.columns import DATES, INDEX, classify_cells, infer_schema
from gpu_ppls.io.errors import translate_read_errors
from gpu_ppls.io.limits import check_column_count
from gpu_ppls.io.sources import LazyRows, iterate_overlaps
from gpu_ppls.io.table import ColumnSelection, OpenRequest, ReadContext, Table, TableSlice
from gpu_ppls.names import generate_names
from gpu_ppls.rows import Array, RowSource, get_partition, iterate_slices, shift_slice

_BATCH_CELLS = 1 << 19
MAX_THREADS = 4
_SAMPLE_ROWS = 200
_LIST_TYPES = pa.ListType, pa.LargeListType, pa.FixedSizeListType
_LEADING_COLUMNS = 4  # those that may be ids although they hold numbers


def _is_real(kind: Any) -> bool:
    tests = (pa.types.is_floating, pa.types.is_integer, pa.types.is_decimal, pa.types.is_boolean)
    return any(test(kind) for test in tests)


def _is_real_list(kind: Any) -> bool:
    return isinstance(kind, _LIST_TYPES) and _is_real(kind.value_type)


def _to_numpy(array: Any) -> Any:
    if not pa.types.is_floating(array.type):
        array = array.cast(pa.float64(), safe=False)
    return array.to_numpy(zero_copy_only=False)


def _find_range_index(indexes: Sequence[Any], row_count: int) -> tuple[str, range]:
    """Return the name and values of pandas' RangeIndex, if the metadata has one of these rows."""
    for index in indexes:
        if isinstance(index, dict) and index.get("kind") == "range":
            values = range(index["start"], index["stop"], index["step"])
            if len(values) == row_count:
                return format_cell(index["name"]), values
    return "", range(0)


class _Cursor(threading.local):
    """A thread's position in the file, so that consecutive reads decode each row once."""

    batches: Iterator[tuple[int, Any]] | None = None
    start = 0
    values: Array = np.empty((0, 0))


class ParquetTable(Table):
    def __init__(self, path: Path, request: OpenRequest) -> None:
        self.title, self._path = str(path), path
        if request.options.transpose:
            raise InputError(f"{path}: --transpose does not apply to Parquet")
        decimal = request.options.decimal
        self.number_format = NumberFormat(decimal or ".", bool(decimal), request.options.na_values)
        with translate_read_errors(self.title, "Parquet"), pq.ParquetFile(path) as file:
            schema, metadata = file.schema_arrow, file.metadata
            groups = range(metadata.num_row_groups)
            self._starts = [0, *accumulate(metadata.row_group(g).num_rows for g in groups)]
            indexes = (schema.pandas_metadata or {}).get("index_columns", [])
        if len(set(schema.names)) < len(schema):
            raise InputError(f"{path} has several columns of the same name")
        self.n_rows = self._starts[-1]
        sample_rows = slice(0, min(self.n_rows, _SAMPLE_ROWS))
        # pandas stores a RangeIndex as metadata. It is read as one more field.
        index_name, self._index = _find_range_index(indexes, self.n_rows)
        has_default_index = not index_name and self._index == range(self.n_rows)
        fields, self._index_field = dict(zip(schema.names, schema.types, strict=True)), None
        index_name = index_name or "__index_level_0__"
        if self._index and not has_default_index and index_name not in fields:
            fields[index_name], self._index_field = pa.int64(), index_name
        names, types, arrays = self._expand_lists(fields, sample_rows)
        self._float32_columns = {c for c, kind in enumerate(types) if kind == pa.float32()}
        self.item_size = 4 if len(self._float32_columns) > 0.9 * len(types) else 8

        others = [column for column, kind in enumerate(types) if not _is_real(kind)]
        labels = {c: INDEX for c, name in enumerate(names) if name in (*indexes, self._index_field)}
        leading = [c for c in range(len(types))[:_LEADING_COLUMNS] if self._items[c] is None]
        sampled = sorted({*leading, *others, *labels})
        sample = self._read_labels(sample_rows, sampled)
        samples = {c: cells.tolist() for c, cells in zip(sampled, sample, strict=True)}
        for column in others:
            if pa.types.is_nested(types[column]):
                labels[column] = "nested values"
            elif pa.types.is_temporal(types[column]):
                labels[column] = DATES
            elif kind := classify_cells(samples[column], self.number_format):
                labels.setdefault(column, kind)
        self.columns = infer_schema(names, len(types), samples, labels, self.n_rows)
        self.columns.has_default_index, self.columns.arrays = has_default_index, arrays

    def _expand_lists(
        self, fields: dict[str, Any], sample_rows: slice
    ) -> tuple[list[str], list[Any], dict[str, range]]:
        """Return each column's name and type, and the columns of each list of numbers."""
        self._fields: list[str] = []  # of each column
        self._items: list[int | None] = []  # each column's index in its list
        self._list_lengths: dict[str, int] = {}
        names: list[str] = []
        types, arrays = [], {}
        for field, kind in fields.items():
            length = self._find_list_length(field, sample_rows) if _is_real_list(kind) else 0
            check_column_count(self.title, len(names) + (length or 1))
            if length:
                self._list_lengths[field] = length
                arrays[field] = range(len(names), len(names) + length)
            names += generate_names(field, length or 1)
            types += [kind.value_type] * length if length else [kind]
            self._fields += [field] * (length or 1)
            self._items += range(length) or [None]
        return names, types, arrays

    def _find_list_length(self, field: str, rows: slice) -> int:
        """Return the length that most lists of a field have in `rows`, or 0 if there is none."""
        lengths: Counter[int] = Counter()
        for _, batch in self._iterate_fields(rows, [field], _SAMPLE_ROWS):
            lengths.update(batch[field].value_lengths().drop_null().to_pylist())
        return next((n for n, count in lengths.items() if 2 * count > lengths.total()), 0)

    def _iterate_fields(
        self, rows: slice, fields: Sequence[str], size: int
    ) -> Iterator[tuple[int, dict[str, Any]]]:
        """Yield (first row, array by field) for each batch, trimmed to `rows`."""
        groups = [group for group, _ in iterate_overlaps(rows, self._starts)]
        if not groups:
            return
        path, names = self._path, [field for field in fields if field != self._index_field]
        # Without a buffer size, all the pages of a row group are read at once.
        options = {"pre_buffer": False, "buffer_size": 1 << 14, "page_checksum_verification": True}
        with translate_read_errors(self.title, "Parquet"), pq.ParquetFile(path, **options) as file:
            row = self._starts[groups[0]]
            for batch in file.iter_batches(size, groups, names, use_threads=False):
                start, stop = max(rows.start, row), min(rows.stop, row + len(batch))
                if start < stop:
                    trimmed = batch.slice(start - row, stop - start).columns
                    arrays = dict(zip(names, trimmed, strict=True))
                    if self._index_field and self._index_field in fields:
                        arrays[self._index_field] = pa.array(self._index[start:stop], pa.int64())
                    yield start, arrays
                row += len(batch)
                if row >= rows.stop:
                    return

    def _iterate_batches(self, rows: slice, columns: Sequence[int]) -> Iterator[tuple[int, Any]]:
        """Yield (first row, arrays of `columns`). Those from lists are NumPy's, not Arrow's."""
        fields = list(dict.fromkeys(self._fields[column] for column in columns))
        width = sum(self._list_lengths.get(field, 1) for field in fields)
        size = min(max(_BATCH_CELLS // width, 256), 1 << 16)
        sources = [(self._fields[column], self._items[column]) for column in columns]
        for start, batch in self._iterate_fields(rows, fields, size):
            for field in self._list_lengths.keys() & batch.keys():
                batch[field] = self._convert_lists(batch[field], field, start)
            yield start, [batch[f] if item is None else batch[f][:, item] for f, item in sources]

    def _convert_lists(self, lists: Any, field: str, start: int) -> Array:
        """Return one row for each list. A null list is a row of missing values."""
        length = self._list_lengths[field]
        lengths = lists.value_lengths().fill_null(length).to_numpy()
        for row in np.flatnonzero(lengths != length)[:1].tolist():
            raise InputError(
                f"{self.format_location(start + row, None)}: {field!r} has {lengths[row]:,} values "
                f"where other rows have {length:,}: correct it, or leave it out with --drop"
            )
        values = np.full((len(lists), length), np.nan)
        is_valid = lists.is_valid().to_numpy(zero_copy_only=False)
        values[is_valid] = _to_numpy(lists.flatten()).reshape(-1, length)
        return values

    def _read_labels(self, rows: slice, columns: Sequence[int]) -> list[Array]:
        def iterate_cells(column: int) -> Iterator[str]:
            for _, [array] in self._iterate_batches(rows, [column]):
                yield from map(format_cell, array.tolist())

        return [to_labels(iterate_cells(column)) for column in columns]

    def _convert_batch(self, batch: Any, start: int, columns: Sequence[int], dtype: Any) -> Array:
        values = np.empty((len(batch[0]), len(columns)), dtype, order="F")
        for position, (column, array) in enumerate(zip(columns, batch, strict=True)):
            if isinstance(array, np.ndarray):
                values[:, position] = array
            elif _is_real(array.type):
                values[:, position] = _to_numpy(array)
            else:
                cells = list(map(format_cell, array.to_pylist()))
                values[:, position] = self._parse_cells(cells, start, [column])
        return values

    def _create_source(self, rows: slice, columns: Sequence[int], dtype: Any) -> LazyRows:
        cursor = _Cursor()

        def fetch(within: slice) -> Array:
            span = shift_slice(within, rows.start)
            block = np.empty((span.stop - span.start, len(columns)), dtype)
            [(_, in_group)] = iterate_overlaps(slice(span.start, span.start + 1), self._starts)
            reached = cursor.start + len(cursor.values)
            skips_group = span.start - in_group.start > reached
            batches = cursor.batches
            if batches is None or span.start < cursor.start or skips_group:
                batches = self._iterate_batches(slice(span.start, rows.stop), columns)
                cursor.start, cursor.values = span.start, block[:0]
            cursor.batches = None  # until this read has succeeded
            row = span.start
            while row < span.stop:
                piece = cursor.values[row - cursor.start : span.stop - cursor.start]
                block[row - span.start :][: len(piece)] = piece
                row += len(piece)
                if row < span.stop:
                    start, batch = next(batches)
                    if start + len(batch[0]) > row:
                        cursor.values = self._convert_batch(batch, start, columns, dtype)
                        cursor.start = start
            cursor.batches = batches if span.stop < rows.stop else None
            return block

        return LazyRows((rows.stop - rows.start, len(columns)), np.dtype(dtype), fetch)

    def read(self, rows: slice, selection: ColumnSelection, context: ReadContext) -> TableSlice:
        def read_matrix(columns: Sequence[int], dtype: Any) -> Array:
            values = np.empty((rows.stop - rows.start, len(columns)), dtype)

            # Every column being decoded holds megabytes of pages, so few are decoded at once.
            # A list is decoded whole, so its columns are not split.
            step = len(columns) if self._list_lengths else max(len(columns) // 16, 8)
            parts = list(iterate_slices(0, len(columns), step))
            workers = max(min(context.thread_count, MAX_THREADS, len(parts)), 1)

            def fill_columns(worker: int, report: Callable[[float], None]) -> InputError | None:
                try:
                    for subset in parts[get_partition(len(parts), worker, workers)]:
                        for start, batch in self._iterate_batches(rows, columns[subset]):
                            report(0)
                            block = self._convert_batch(batch, start, columns[subset], dtype)
                            values[start - rows.start :][: len(block), subset] = block
                except InputError as error:
                    if not worker:
                        raise
                    return error  # deferred, so that the first invalid column is reported
                return None

            errors = run_in_threads(fill_columns, workers, lambda _: context.check_cancelled())
            for error in filter(None, errors):
                raise error
            return values

        dtype = np.float32 if self._float32_columns.issuperset(selection.predictors) else np.float64
        predictors: RowSource
        if context.in_memory:
            predictors = read_matrix(selection.predictors, dtype)
        else:
            predictors = self._create_source(rows, selection.predictors, dtype)
        numbers = read_matrix(selection.numbers, np.float64)
        return TableSlice(predictors, numbers, self._read_labels(rows, selection.labels))
