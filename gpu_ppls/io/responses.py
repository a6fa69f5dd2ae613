"""Read each row's responses, weight, group and id, from the data or the response files."""

from __future__ import annotations

import re
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from gpu_ppls.errors import InputError
from gpu_ppls.io.columns import INDEX
from gpu_ppls.io.files import FileSet
from gpu_ppls.io.options import ReadOptions
from gpu_ppls.io.partition import RowPartition
from gpu_ppls.io.roles import ColumnRoles
from gpu_ppls.io.sentinels import replace_sentinels
from gpu_ppls.io.spectra import TEXT_SUFFIXES
from gpu_ppls.io.spectrum_formats import SPECTRUM_READERS
from gpu_ppls.io.table import ColumnSelection
from gpu_ppls.names import format_names, normalize_name
from gpu_ppls.rows import Array, RowSource

_HINT = "name the id columns with --id and --y-id, or pair the rows in order with --by-position"
_MIDNIGHT = re.compile(r"(?<=\d{4}-\d\d-\d\d)[ T]00:00(:00)?$")
_SPECTRUM_SUFFIXES = {*TEXT_SUFFIXES, *SPECTRUM_READERS}
_MAX_UNIT_COLUMNS = 100
_ABSENT, _REPEATED = -1, -2


@dataclass
class RowFields:
    """One entry per row of this rank, from the data files or from the response files."""

    roles: ColumnRoles
    rows: range | Array  # each entry's row index in those files
    numbers: Array
    labels: dict[int, Array]

    def reject_cells(self, mask: Array, columns: Sequence[int], problem: str, hint: str) -> None:
        """As `RowPartition.reject_rows`, for a `mask` with one column for each of `columns`."""

        def format_row(row: int) -> str:
            column = columns[int(mask[row].argmax())]
            return self.roles.files.format_location(int(self.rows[row]), column)

        self.roles.files.partition.reject_rows(np.any(mask, axis=1), format_row, problem, hint)

    def take_rows(self, rows: slice | Array) -> RowFields:
        labels = {column: cells[rows] for column, cells in self.labels.items()}
        locations = self.rows[rows] if isinstance(rows, slice) else self.rows[0] + rows
        return RowFields(self.roles, locations, self.numbers[rows], labels)

    def get_labels(self, column: int | None) -> Array | None:
        return None if column is None else self.labels[column]


def read_fields(
    roles: ColumnRoles, rows: slice, options: ReadOptions, extra_labels: Sequence[int] = ()
) -> tuple[RowSource, RowFields]:
    """Read the predictors and the other fields. `extra_labels` are more columns to read as text."""
    classes = roles.responses if roles.has_classes else ()
    labels = [c for c in {roles.id, roles.groups, *classes, *extra_labels} if c is not None]
    selection = ColumnSelection(roles.predictors, roles.numbers[len(classes) :], labels)
    part = roles.files.read(rows, selection)
    cells = dict(zip(labels, part.labels, strict=True))
    numbers = replace_sentinels(part.numbers, options)[:]
    fields = RowFields(roles, range(rows.start, rows.stop), numbers, cells)
    return replace_sentinels(part.predictors, options), fields


def _look_up_ids(ids: list[str], known: list[str]) -> Array:
    rows: dict[str, int] = {}
    for row, key in enumerate(known):
        rows[key] = _REPEATED if key in rows else row
    rows.pop("", None)
    return np.array([rows.get(key, _ABSENT) for key in ids], dtype=np.intp)


def normalize_id(key: str) -> str:
    """Remove an id's case, leading zeros and file suffix. Separators stay: 1_12 is not 11_2."""
    stem, dot, suffix = key.rpartition(".")
    key = stem if dot + suffix.lower() in _SPECTRUM_SUFFIXES else key
    key = _MIDNIGHT.sub("", key)  # a workbook gives that hour as a bare date
    is_integer = key.removesuffix(".0").isdecimal()
    return normalize_name(key) if is_integer else " ".join(key.casefold().split())


def _match_ids(
    data: RowFields, ids: list[str], known: list[str], title: str, drop_missing: bool
) -> Array:
    """Return the index in `known` of each of this rank's `ids`, or with `drop_missing` _ABSENT."""
    rows = _look_up_ids(ids, known)
    absent = np.flatnonzero(rows == _ABSENT)
    if len(absent):
        keys = [normalize_id(ids[row]) for row in absent]
        rows[absent] = _look_up_ids(keys, list(map(normalize_id, known)))
    files = data.roles.files
    has_matches = any(files.partition.gather_values(bool((rows >= 0).any())))
    for problem, phrase in ((_ABSENT, "not in"), (_REPEATED, "more than once in")):
        count, first = files.partition.gather_examples(rows == problem, ids.__getitem__)
        can_drop = has_matches and problem == _ABSENT
        if count and not (can_drop and drop_missing):
            remedy = "correct them, " + "leave their rows out with --drop-missing, " * can_drop
            is_transposed = 2 * len(set(known) & set(files.columns.names)) > len(known)
            raise InputError(
                f"{count:,} id(s) of {files.title} are {phrase} {title}, first "
                + format_names(first)
                + (files.transpose_hint if is_transposed else f": {remedy}{_HINT}")
            )
    return rows


def _is_permuted(first: Iterable[str], second: Iterable[str], partition: RowPartition) -> bool:
    """Whether two columns have the same values over all ranks, in different orders."""
    first_hashes, second_hashes = (
        np.array([zlib.crc32(normalize_id(key).encode()) for key in keys], np.int64)
        for keys in (first, second)
    )
    local = (first_hashes - second_hashes).sum(), (first_hashes != second_hashes).sum()
    difference, moved = partition.sum_counts(local)
    return bool(moved and not difference)


def _check_default_index(files: FileSet, other: FileSet, rows: slice) -> None:
    """Reject pairing by position if `other`'s index permutes pandas' default index in `files`."""
    indexes = [column for column, kind in other.columns.labels.items() if kind == INDEX]
    if files.columns.has_default_index and indexes and other.all_have_column(indexes[0]):
        [keys] = other.read(rows, ColumnSelection(labels=indexes[:1])).labels
        if _is_permuted(map(str, range(rows.start, rows.stop)), keys.tolist(), files.partition):
            raise InputError(
                f"the indexes of {files.title} and {other.title} hold the same values in another "
                "order: save both with index=True, or pair the rows in order with --by-position"
            )


def _check_same_order(data: RowFields, roles: ColumnRoles, rows: slice) -> None:
    """Reject pairing by position if the files have a column with the same values, permuted."""
    x_files, y_files = data.roles.files, roles.files
    _check_default_index(x_files, y_files, rows)
    _check_default_index(y_files, x_files, rows)
    candidates = sorted(set(range(len(y_files.columns.names))).difference(roles.responses))[:3]
    pairs = [(data.roles.id, c) for c in candidates if data.roles.id is not None]
    if x_files.columns.named and y_files.columns.named:
        matches = zip(map(x_files.index.find, roles.get_names(candidates)), candidates, strict=True)
        pairs += [(match, c) for match, c in matches if match is not None]
    if not pairs:
        return
    x_columns = sorted({column for column, _ in pairs})
    x_cells = x_files.read(rows, ColumnSelection(labels=x_columns)).labels
    y_cells = y_files.read(rows, ColumnSelection(labels=candidates)).labels
    for x_column, y_column in pairs:
        x_keys, y_keys = x_cells[x_columns.index(x_column)], y_cells[candidates.index(y_column)]
        if _is_permuted(x_keys.tolist(), y_keys.tolist(), x_files.partition):
            raise InputError(
                f"{x_files.columns.names[x_column]!r} of {x_files.title} and "
                f"{y_files.columns.names[y_column]!r} of {y_files.title} hold the same values in "
                f"another order: {_HINT}"
            )


def align_blank_rows(all_roles: Sequence[ColumnRoles], options: ReadOptions) -> None:
    """Before pairing by position, decide from the row counts whether blank rows are samples."""
    if len(all_roles) == 1 or not (options.by_position or any(r.id is None for r in all_roles)):
        return
    x_files, y_files = pair = [roles.files for roles in all_roles]

    def get_row_counts(files: FileSet, with_cells: bool) -> tuple[Array, range]:
        """Return the blank rows before the last data row, and the row counts with them."""
        positions = files.find_blank_rows(with_cells)
        inner = positions[positions < files.n_rows]
        maximum = files.n_rows + len(positions if with_cells else inner)
        return inner, range(files.n_rows + len(inner), maximum + 1)

    for with_cells in (True, False):
        (x_blanks, x_counts), (y_blanks, y_counts) = (get_row_counts(f, with_cells) for f in pair)
        count = max(x_counts.start, y_counts.start)
        counts_match = count in x_counts and count in y_counts
        if x_files.n_rows != y_files.n_rows and counts_match and with_cells:
            x_files.keep_blank_rows(trailing_count=count - x_counts.start)
            y_files.keep_blank_rows(trailing_count=count - y_counts.start)
            return
        limit = options.rows or count
        is_shifted = not np.array_equal(x_blanks[x_blanks < limit], y_blanks[y_blanks < limit])
        # With --rows, unequal row counts are allowed, and so they decide nothing.
        if is_shifted and (counts_match if x_files.n_rows == y_files.n_rows else options.rows):
            locations = "; ".join(text for files in pair for text in files.format_first_blank())
            raise InputError(
                f"{x_files.title} and {y_files.title} are paired by position, but their blank "
                f"rows differ, first at {locations}: delete the spacers, and write NA in the "
                "cells of a missing sample"
            )


def _suggest_for_count(x_files: FileSet, y_files: FileSet) -> str:
    """Return the end of the error for unequal row counts."""
    if x_files.n_rows == y_files.n_rows + 1 and not x_files.columns.named:
        return ": if its first line holds names, add --header"
    if y_files.n_rows == x_files.n_rows + 1 and y_files.columns.named and y_files.is_parsed:
        selection = ColumnSelection(labels=range(len(y_files.columns.names))[:_MAX_UNIT_COLUMNS])
        if all(cells[0] == "-" for cells in y_files.read(slice(0, 1), selection).labels):
            return (
                f": {y_files.format_location(0, None)} holds only '-', which is read as a missing "
                "value. If it is a line of units, delete it"
            )
    # One of the columns may hold the names of the predictors.
    if 0 <= len(x_files.columns.names) - y_files.n_rows <= (0 if x_files.columns.arrays else 1):
        return x_files.transpose_hint
    return ""


def read_responses(
    data: RowFields, roles: ColumnRoles, rows: slice, options: ReadOptions
) -> tuple[RowFields, list[str]]:
    """Return the response rows that pair with `data`, and notes on the pairing."""
    files, partition, ids = roles.files, roles.files.partition, data.get_labels(data.roles.id)
    same_length = files.get_row_count(options.rows) == data.roles.files.get_row_count(options.rows)
    if ids is None or roles.id is None or options.by_position:
        if not same_length:
            raise InputError(
                f"{data.roles.files.title} has {data.roles.files.n_rows:,} rows, "
                f"but {files.title} has {files.n_rows:,}"
                + _suggest_for_count(data.roles.files, files)
            )
        if options.by_position:
            return read_fields(roles, rows, options)[1], []
        _check_same_order(data, roles, rows)
        is_parsed = files.is_parsed and data.roles.files.is_parsed
        is_one_sided = (ids is None) != (roles.id is None) and is_parsed
        note = f"rows are paired with {files.title} in order, since only one file has ids"
        return read_fields(roles, rows, options)[1], [note] * is_one_sided
    if same_length:
        fields = read_fields(roles, rows, options)[1]
        if all(partition.gather_values(np.array_equal(fields.labels[roles.id], ids))):
            return fields, []
    all_fields = read_fields(roles, slice(0, files.n_rows), options)[1]
    known = all_fields.labels[roles.id]
    found = _match_ids(data, ids.tolist(), known.tolist(), files.title, options.drop_missing)
    unused = np.setdiff1d(np.arange(files.n_rows), np.concatenate(partition.gather_values(found)))
    if len(unused) and not (options.rows or options.drop_missing):
        raise InputError(
            f"{len(unused):,} id(s) of {files.title} are not in {data.roles.files.title}, first "
            f"{format_names(known[unused[:3]].tolist())}: correct them, or leave "
            "their rows out with --drop-missing"
        )
    note = f"{files.title}: {len(unused):,} row(s) have an id that is not in the data"
    paired = all_fields.take_rows(found)
    paired.numbers[found == _ABSENT] = np.nan
    for cells in paired.labels.values():
        cells[found == _ABSENT] = ""
    return paired, [note] if len(unused) else []
