"""Recognize and read a spectrum in two columns of text, between an instrument's metadata."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import groupby
from pathlib import Path

import numpy as np

from gpu_ppls.errors import InputError
from gpu_ppls.io import limits
from gpu_ppls.io.axis import is_monotonic
from gpu_ppls.io.columns import EMPTY
from gpu_ppls.io.grid import Grid, GridColumn, GridTable
from gpu_ppls.io.header import count_cells
from gpu_ppls.io.partition import RowPartition
from gpu_ppls.io.separators import detect_separator, split_line
from gpu_ppls.io.spectrum_formats import Spectrum
from gpu_ppls.io.table import ColumnSelection, OpenRequest, ReadContext, Table
from gpu_ppls.io.text import TextTable, open_text
from gpu_ppls.io.text_file import TextFile
from gpu_ppls.io.wavelengths import parse_wavelengths
from gpu_ppls.names import NameIndex
from gpu_ppls.rows import Array

MIN_TEXT_POINTS = 3
_MAX_CROPPED_BYTES = 1 << 25  # a larger file is read as a plain table
_POINT_LINE = re.compile(r'\s*"?[-+]?\.?\d[\d.]*+(?:[eE][-+]?\d+)?"?(?:\s*[,;|\t]|\s+[-+.\dNn"])')


class _CroppedTable(GridTable):
    """The lines of points alone."""


def _read_lines(path: Path, encoding: str | None) -> list[tuple[int, str]]:
    """Return the numbers and the text of the non-blank lines, or none if the file is too large."""
    lines: list[tuple[int, str]] = []
    size, first_number = 0, 1
    for block in TextFile(path, encoding).iterate_blocks():
        if (size := size + block.size) > _MAX_CROPPED_BYTES:
            return []
        numbers = (first_number + block.count_lines_before(i) for i in range(len(block)))
        lines += zip(numbers, block.get_lines(), strict=True)
        first_number += block.line_count
    return lines


def _open_points(path: Path, request: OpenRequest, context: ReadContext) -> Table:
    """Open the lines from the first run of points to the last. A bad line among them fails."""
    options = request.options
    lines = [] if options.header else _read_lines(path, options.encoding)
    groups = groupby(range(len(lines)), lambda index: bool(_POINT_LINE.match(lines[index][1])))
    runs = [
        run for is_point, group in groups if is_point and len(run := list(group)) >= MIN_TEXT_POINTS
    ]
    if not runs:
        return open_text(path, OpenRequest(replace(options, rows=None)), context)
    numbers, texts = zip(*lines[runs[0][0] : runs[-1][-1] + 1], strict=True)
    separator = detect_separator(str(path), texts, options)
    rows = [split_line(text, separator) for text in texts]
    _check_column_count(str(path), max(map(count_cells, rows)))
    columns = [GridColumn.from_cells([*row, "", ""][index] for row in rows) for index in range(2)]
    grid = Grid(str(path), columns, ("line", numbers), ("column", (1, 2)))
    headerless = OpenRequest(replace(options, header=False))
    return _CroppedTable(grid, headerless, None if separator == ";" else ".")


def _check_column_count(title: str, count: int) -> None:
    if count != 2:
        raise InputError(
            f"{title} has {count:,} column(s), but a spectrum has two: the axis "
            "and the values. If its directory holds other tables, name the files in it"
        )


def _get_filled_columns(table: Table) -> list[int]:
    labels = table.columns.labels
    return [column for column in range(len(table.columns.names)) if labels.get(column) != EMPTY]


def _read_columns(table: Table, columns: Sequence[int], context: ReadContext) -> Array:
    return table.read(slice(0, table.n_rows), ColumnSelection(numbers=columns), context).numbers


def read_text_spectrum(path: Path, request: OpenRequest, context: ReadContext) -> Spectrum:
    """Read the axis and the values."""
    table = _open_points(path, request, context)
    _check_column_count(table.title, len(columns := _get_filled_columns(table)))
    numbers = _read_columns(table, columns, context)
    return Spectrum(numbers[:, 0], numbers[:, 1])


def open_unless_spectra(
    paths: Sequence[Path],
    opener: Callable[[Path], Table],
    request: OpenRequest,
    partition: RowPartition,
) -> list[Table] | None:
    """Collective. Return the tables of the first two `paths`, or None if they hold spectra."""
    context, options = partition.context, request.options
    try:
        tables = partition.open_tables(paths[:2], opener)
    except InputError:  # an instrument's metadata may look like a malformed header
        if options.y_files or not options.responses:
            with suppress(InputError):
                crop = partial(_open_points, request=request, context=context)
                if _are_spectra(partition.open_tables(paths[:2], crop), paths, request, context):
                    return None
        raise
    return None if _are_spectra(tables, paths, request, context) else tables


def _are_spectra(
    tables: Sequence[Table], paths: Sequence[Path], request: OpenRequest, context: ReadContext
) -> bool:
    """Whether these are two-column spectra, and not blocks of rows of a two-column table."""
    first, columns = tables[0], _get_filled_columns(tables[0])
    if request.for_responses or request.options.window or len(columns) != 2:
        return False
    if not all(isinstance(table, TextTable | _CroppedTable) for table in tables[:2]):
        return False
    schema = first.columns
    if not MIN_TEXT_POINTS <= first.n_rows <= limits.MAX_COLUMNS:
        return False
    index = NameIndex([*schema.names, *("" if schema.named else "12")], first.title)
    options = request.options
    names = (*request.expected_names, *options.named_columns)
    if any(
        index.find(n) is not None for n in names if not (options.y_files and n in options.responses)
    ):
        return False
    if np.isfinite(parse_wavelengths(request.expected_names[:3])[0]).sum() == 3:
        return True  # a model's wavelengths, which are too many for two columns
    try:
        return len(tables) > 1 and _have_spectral_axes(
            [_open_points(path, request, context) for path in paths[:2]], context
        )
    except InputError:  # a column of text, or a damaged row that reading the table will report
        return False


def _have_spectral_axes(tables: Sequence[Table], context: ReadContext) -> bool:
    axis, other = (_read_columns(t, _get_filled_columns(t)[:1], context).ravel() for t in tables)
    # Blocks of a sorted table follow one another, where the axes of spectra overlap.
    is_overlapping = (other < axis.max()).any() and (other > axis.min()).any()
    return bool(is_overlapping and is_monotonic(axis))
