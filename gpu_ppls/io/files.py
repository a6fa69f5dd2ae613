"""Open files of any format, and read several as one table."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import accumulate
from pathlib import Path

import numpy as np

from gpu_ppls.errors import InputError
from gpu_ppls.io import spectra
from gpu_ppls.io.cells import to_labels
from gpu_ppls.io.errors import check_regular_file
from gpu_ppls.io.padding import PaddedTable
from gpu_ppls.io.partition import RowPartition
from gpu_ppls.io.sources import fits_in_memory, iterate_overlaps, stack_rows
from gpu_ppls.io.spectrum_formats import SPECTRUM_READERS
from gpu_ppls.io.table import ColumnSelection, OpenRequest, Origin, ReadContext, Table, TableSlice
from gpu_ppls.io.text import open_text
from gpu_ppls.io.text_spectra import open_unless_spectra
from gpu_ppls.names import NameIndex, format_names, normalize_name
from gpu_ppls.rows import Array

MAX_OPEN_FILES = 100
MAX_SEARCHED_ROWS = 100_000  # for names that show a table to be transposed
_HDF5_SUFFIXES = {".h5", ".hdf5", ".hdf"}
_NETCDF_SUFFIXES = {".nc", ".nc4", ".cdf"}
_R_SUFFIXES = {".rdata", ".rda", ".rds"}
_ARRAY_SUFFIXES = {".npz", ".mat"} | _HDF5_SUFFIXES | _NETCDF_SUFFIXES
_WORKBOOK_SUFFIXES = {".xlsx", ".xlsm", ".xls", ".ods"}
# Of files with named sheets or arrays.
CONTAINER_SUFFIXES = _ARRAY_SUFFIXES | _WORKBOOK_SUFFIXES | _R_SUFFIXES
LAZY_SUFFIXES = _ARRAY_SUFFIXES | {".npy", ".parquet", ".pq"}  # of files that each pass may read


def open_table(path: Path, request: OpenRequest, context: ReadContext) -> Table:
    check_regular_file(path)
    match path.suffix.lower():
        case ".npy" | ".npz" as suffix:
            from gpu_ppls.io.array_formats import NpyTable, NpzTable

            return NpyTable(path, request) if suffix == ".npy" else NpzTable(path, request)
        case suffix if suffix in _HDF5_SUFFIXES:
            from gpu_ppls.io.hdf5 import Hdf5Table

            return Hdf5Table(path, request)
        case ".mat":
            from gpu_ppls.io.matlab import open_matlab

            return open_matlab(path, request)
        case suffix if suffix in _NETCDF_SUFFIXES:
            from gpu_ppls.io.netcdf import NetcdfTable

            return NetcdfTable(path, request)
        case suffix if suffix in _R_SUFFIXES:
            from gpu_ppls.io.r_tables import open_r_file

            return open_r_file(path, request)
        case ".hdr":
            raise InputError(f"{path} is an ENVI image, which only `gpu-ppls predict` reads")
        case suffix if suffix in SPECTRUM_READERS:
            raise InputError(f"{path} holds spectra, which can only be predictors")
        case ".parquet" | ".pq":
            from gpu_ppls.io.parquet import ParquetTable

            return ParquetTable(path, request)
        case suffix if suffix in _WORKBOOK_SUFFIXES:
            from gpu_ppls.io.sheets import open_sheet

            return open_sheet(path, request)
    return open_text(path, request, context)


def _format_title(first: object, count: int) -> str:
    return f"{first} (and {count - 1} more)" if count > 1 else str(first)


def _open_tables(
    paths: Sequence[Path], request: OpenRequest, partition: RowPartition
) -> list[Table]:
    """Open each file as a block of rows, or files and directories of spectra as one table."""
    opener = partial(open_table, request=request, context=partition.context)
    if request.for_responses:
        return partition.open_tables(paths, opener)
    files, notes = [], []
    for path in paths:
        found, skipped = spectra.list_directory(path, request) if path.is_dir() else ([path], [])
        files += found
        notes += skipped
    if not any(path.is_dir() or path.suffix.lower() in SPECTRUM_READERS for path in paths):
        tables = open_unless_spectra(files, opener, request, partition)
        if tables is not None:
            return tables + (partition.open_tables(files[2:], opener) if files[2:] else [])
    if request.options.transpose:
        raise InputError(f"--transpose does not apply to {files[0]}, whose spectra are the rows")
    table = spectra.SpectraTable(_format_title(paths[0], len(paths)), files, request, partition)
    table.notes = notes
    return [table]


class FileSet:
    """Consecutive blocks of rows. The columns are the first file's, found by name in the others."""

    def __init__(self, paths: Sequence[Path], request: OpenRequest, partition: RowPartition):
        if not paths:
            raise InputError("no data file was given")
        self.partition, self._context = partition, partition.context
        self._tables = _open_tables(list(map(Path, paths)), request, partition)
        self._count_rows()
        first = self._tables[0]
        self.title = _format_title(first.title, len(self._tables))
        self.columns, self.transpose_hint = first.columns, request.format_transpose_hint()
        self.index = NameIndex(self.columns.names, first.title, suggest=self._suggest_for_names)
        if isinstance(first, spectra.SpectraTable):
            self.index = spectra.AxisIndex(first, self._suggest_for_names)
        self.is_parsed = all(table.is_parsed for table in self._tables)
        self.notes = [note for table in self._tables for note in table.notes][:5]
        if not self.n_rows or not self.columns.names:
            raise InputError(f"{self.title} is empty")
        for table in self._tables[1:]:
            self._check_compatible(table)

    def _suggest_for_names(self, names: Sequence[str]) -> str:
        """Return the end of the error for `names` that are not among the columns."""
        table = self._tables[0]
        if table.is_parsed and table.n_rows <= MAX_SEARCHED_ROWS:
            selection = ColumnSelection(labels=[0])
            with suppress(InputError):  # of a damaged row, which is not what is being reported
                [cells] = table.read(slice(0, table.n_rows), selection, self._context).labels
                row_names = set(map(normalize_name, cells.tolist()))
                if 2 * sum(normalize_name(name) in row_names for name in names) > len(names):
                    return self.transpose_hint
        return "".join(f" ({hint})" for hint in table.hints)

    def _count_rows(self) -> None:
        self._starts = [0, *accumulate(table.n_rows for table in self._tables)]
        self.n_rows = self._starts[-1]

    def get_row_count(self, max_rows: int | None) -> int:
        """Return the number of rows that --rows leaves."""
        return min(self.n_rows, max_rows or self.n_rows)

    def collect_notes(self) -> list[str]:
        skipped = [
            f"{table.title}: skipped {count:,} blank row(s) among the data"
            for table in self._tables
            if (count := np.count_nonzero(table.blank_rows.positions % max(table.n_rows, 1)))
        ]
        return [*self.notes, *skipped[:5]]

    def find_blank_rows(self, with_cells: bool) -> Array:
        """Return the number of data rows before each blank row, or each that has cells."""
        return np.concatenate(
            [
                start + table.blank_rows.positions[table.blank_rows.has_cells | (not with_cells)]
                for table, start in zip(self._tables, self._starts, strict=False)
            ]
        )

    def format_first_blank(self) -> list[str]:
        """Return the location of the first blank row, if there is one."""
        found = ((table.title, table.blank_rows) for table in self._tables)
        return [f"{title}, {b.unit} {n}" for title, b in found for n in b.numbers[:1]][:1]

    def keep_blank_rows(self, leading: bool = True, trailing_count: int = 0) -> None:
        """Read blank rows that have cells as missing values, `trailing_count` at the end."""
        for index, table in enumerate(self._tables):
            blanks = table.blank_rows.select(table.blank_rows.has_cells)
            start = 0 if leading or index else np.searchsorted(blanks.positions, 1)
            stop = np.searchsorted(blanks.positions, table.n_rows)
            stop += trailing_count if table is self._tables[-1] else 0
            if start < stop:
                self._tables[index] = PaddedTable(table, blanks.select(slice(start, stop)))
        self._count_rows()

    def _matches_by_name(self, table: Table) -> bool:
        schema = table.columns
        return self.columns.named and schema.named and schema.names != self.columns.names

    def _check_compatible(self, table: Table) -> None:
        first, schema = self._tables[0], table.columns
        if self._matches_by_name(table):
            measured = (n for c, n in enumerate(schema.names) if c not in schema.labels)
            if extra := [name for name in measured if self.index.find(name) is None]:
                self.notes.append(
                    f"{table.title}: not in {first.title}, so unused: {format_names(extra)}"
                )
        elif len(schema.names) != len(self.columns.names):
            raise InputError(
                f"{table.title} has {len(schema.names):,} columns, but {first.title} has "
                f"{len(self.columns.names):,}: several files must be blocks of rows of one table"
            )

    def _map_columns(self, table: Table, columns: Sequence[int]) -> Sequence[int]:
        if not self._matches_by_name(table):
            return columns
        names = [self.columns.names[column] for column in columns]
        return NameIndex(table.columns.names, table.title).require_all(names, self._tables[0].title)

    def all_have_column(self, column: int) -> bool:
        name = self.columns.names[column]
        return all(name in t.columns.names for t in self._tables if self._matches_by_name(t))

    def get_origins(self, columns: Sequence[int]) -> set[Origin]:
        """Return the sheets and arrays that hold `columns`, in files that have several."""
        tables = (table for table in self._tables if table.origin)
        origins = (t.get_origin(c) for t in tables for c in self._map_columns(t, columns))
        return set(filter(None, origins))

    def find(self, name: str) -> Sequence[int]:
        """Return the columns that `name` matches. Without a header, a number is a position."""
        if (column := self.index.find(name)) is not None:
            if self.index.is_repeated(column):
                raise InputError(f"{self.title} has several columns named {name!r}: rename them")
            return [column]
        arrays = list(self.columns.arrays)
        if (array := NameIndex(arrays, self.title, "array").find(name)) is not None:
            return self.columns.arrays[arrays[array]]
        if not self.columns.named and name.isdecimal() and 0 < int(name) <= len(self.index.names):
            return [int(name) - 1]
        return []

    def require(self, name: str, option: str) -> Sequence[int]:
        if columns := self.find(name):
            return columns
        if not self.columns.named and len(self.columns.arrays) < 2:
            raise InputError(
                f"{self.title} has no column names, so {option} takes a number from 1 to "
                f"{len(self.columns.names)}, not {name!r}" + self._suggest_for_names([name])
            )
        raise self.index.create_missing_error(name, option)

    def format_location(self, row: int, column: int | None) -> str:
        [(index, within)] = iterate_overlaps(slice(row, row + 1), self._starts)
        table = self._tables[index]
        local = None if column is None else self._map_columns(table, [column])[0]
        return table.format_location(within.start, local)

    def read(self, rows: slice, selection: ColumnSelection) -> TableSlice:
        segments = [(self._tables[i], within) for i, within in iterate_overlaps(rows, self._starts)]
        if not segments:
            empty = np.empty((0, len(selection.predictors))), np.empty((0, len(selection.numbers)))
            return TableSlice(*empty, [to_labels([]) for _ in selection.labels])
        row_size = len(selection.predictors) * max(table.item_size for table, _ in segments)
        in_memory = fits_in_memory(2 * (rows.stop - rows.start) * row_size, self._context)
        keep_open = len(segments) <= MAX_OPEN_FILES
        context = replace(self._context, in_memory=in_memory, keep_files_open=keep_open)
        parts = []
        for table, within in segments:
            roles = selection.predictors, selection.numbers, selection.labels
            local = ColumnSelection(*(self._map_columns(table, columns) for columns in roles))
            parts.append(table.read(within, local, context))
        if len(parts) == 1:
            return parts[0]
        return TableSlice(
            stack_rows([part.predictors for part in parts]),
            np.concatenate([part.numbers for part in parts]),
            list(map(np.concatenate, zip(*(part.labels for part in parts), strict=True))),
        )
