"""Write CSV block by block, so that a spreadsheet takes no id or name for a formula."""

import re
from collections.abc import Iterable, Sequence
from typing import IO, BinaryIO

import numpy as np

from gpu_ppls.names import deduplicate_names
from gpu_ppls.rows import Array, iterate_slices

_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@]")
_SIGNED_NUMBER = re.compile(r"[+-]\d+(\.\d+)?")
_NEEDS_QUOTES = re.compile(r'[",;\t\r\n]')
_CELLS_PER_BLOCK = 1 << 16


def _format_label(label: object) -> str:
    text = str(label)
    if _FORMULA.match(text) and not _SIGNED_NUMBER.fullmatch(text):
        text = "'" + text
    return '"' + text.replace('"', '""') + '"' if _NEEDS_QUOTES.search(text) else text


def _format_numbers(column: Array) -> list[str]:
    if (column == column[0]).all():  # as limits are; formatting is the slow part
        return [repr(float(column[0]))] * len(column)
    return list(map(repr, column.tolist()))


def csv_header(names: Iterable[str]) -> bytes:
    """One line of distinct names: a response may be named like an added column, such as Q."""
    return (",".join(map(_format_label, deduplicate_names(list(names)))) + "\n").encode()


def csv_rows(values: Array, ids: Sequence[str] | Array | None = None) -> bytes:
    """A line per row: its id, then the shortest digits that read back exactly; NaN is empty."""
    return _format_rows(_combine_blocks(values, ids)) if len(values) else b""


def _combine_blocks(values: Array, ids: Sequence[str] | Array | None) -> list[Array]:
    return [*([] if ids is None else [np.asarray(ids, object)]), np.asarray(values, np.float64)]


def _format_rows(blocks: Sequence[Array]) -> bytes:
    columns: list[list[str]] = []
    for block in blocks:
        if block.dtype.kind != "f":
            columns.append(list(map(_format_label, block.tolist())))
            continue
        matrix, first = block.reshape(len(block), -1), len(columns)
        if matrix.shape[1] > len(matrix):  # a call per row, not per column
            columns.append([",".join(map(repr, row)).replace("nan", "") for row in matrix.tolist()])
            continue
        columns += map(_format_numbers, matrix.T)
        for row, column in np.argwhere(np.isnan(matrix)).tolist():
            columns[first + column][row] = ""
    if len(columns) == 1:  # a line with nothing on it would be skipped as blank by a CSV reader
        columns = [[cell or '""' for cell in columns[0]]]
    return ("\n".join(map(",".join, zip(*columns, strict=True))) + "\n").encode()


def write_csv_blocks(stream: IO[bytes], blocks: Sequence[Array]) -> None:
    """Write rows from adjacent blocks: each is (n,) or (n, any) of floats, or (n,) of labels."""
    width = sum(block[:1].size for block in blocks)
    for rows in iterate_slices(0, len(blocks[0]), _CELLS_PER_BLOCK // max(width, 1)):
        stream.write(_format_rows([block[rows] for block in blocks]))


def write_csv(
    stream: BinaryIO,
    names: Iterable[str] | None,
    values: Array,
    ids: Sequence[str] | Array | None = None,
) -> None:
    """Write the header, unless `names` is None, and the rows. `names` includes the id's."""
    if names is not None:
        stream.write(csv_header(names))
    write_csv_blocks(stream, _combine_blocks(values, ids))
