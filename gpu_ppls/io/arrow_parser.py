"""Parse a regular block of text in a few array operations, which release the GIL.

Arrow converts all the cells as one column, so a wide table is as fast as a tall one. That column
is a view of the text: every second entry is the separator between two cells, and is null.
"""

import re
from collections.abc import Sequence
from functools import cache
from itertools import accumulate
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpu_ppls.io.cells import NumberFormat
from gpu_ppls.io.separators import SPACES, split_line
from gpu_ppls.io.text_blocks import find_byte_offsets
from gpu_ppls.rows import Array

# Arrow's own allocator reserves a gigabyte, which counts against a limit on the data segment.
_POOL = pa.system_memory_pool()
_PROBE_ENTRIES = 200
_PLAIN_LABELS = re.compile(r'(?:"[^"\n\t]*+"\n|[^"\n]*+\n)*+')  # bare, or in one pair of quotes


def _create_strings(data: Any, bounds: Array, valid: Array | None = None) -> Any:
    bitmap = None if valid is None else pa.py_buffer(np.packbits(valid, bitorder="little"))
    buffers = [bitmap, pa.py_buffer(bounds), pa.py_buffer(data)]
    return pa.Array.from_buffers(pa.string(), len(bounds) - 1, buffers)


@cache
def _create_missing_tokens(number_format: NumberFormat) -> Any:
    """Return the missing-value tokens as they appear after the decimal marks are swapped."""
    tokens = number_format.missing_tokens
    variants = [
        word.encode() for word in {*tokens, *map(str.upper, tokens), *map(str.title, tokens)}
    ]
    text = b"".join(variants)
    bounds = np.array([0, *accumulate(map(len, variants))], np.int32)
    return _create_strings(
        _swap_decimal_marks(text) if number_format.decimal == "," else text, bounds
    )


def _filter_unquoted(positions: Array, data: bytes) -> Array:
    """Return the `positions` that follow an even number of quotes."""
    quotes = find_byte_offsets(data, b'"')
    before = np.searchsorted(positions, quotes, side="right")
    if np.array_equal(before[::2], before[1::2]):
        return positions
    return np.extract(np.searchsorted(quotes, positions) % 2 == 0, positions)


def _find_cell_bounds(data: bytes, line_ends: Array, separator: str) -> Array | None:
    """Return each cell's start and stop, then len(data); None if the lines differ in cell count."""
    codes = np.frombuffer(data, np.uint8)
    if separator == SPACES:
        edges = np.diff(codes > ord(" "), prepend=False)
    else:
        edges = codes == ord(separator)
        edges[line_ends - 1] = True
    positions = np.flatnonzero(edges)
    if b'"' in data:
        positions = _filter_unquoted(positions, data)
    per_line, remainder = divmod(len(positions), len(line_ends))
    if remainder or not per_line:
        return None
    if separator == SPACES:
        within = (positions[per_line - 1 :: per_line] < line_ends).all()
        if per_line % 2 or not within or (positions[per_line::per_line] < line_ends[:-1]).any():
            return None
        return np.append(positions, len(data)).astype(np.int32)
    if not np.array_equal(positions[per_line - 1 :: per_line], line_ends - 1):
        return None
    bounds = np.empty(2 * len(positions) + 1, np.int32)
    bounds[0], bounds[1::2] = 0, positions
    np.add(bounds[1::2], 1, out=bounds[2::2])
    return bounds


def _swap_decimal_marks(data: bytes) -> Array:
    codes = np.frombuffer(data, np.uint8)
    # The codes of ',' and '.' differ in one bit.
    swapped: Array = codes ^ (((codes | 2) == ord(".")).view(np.uint8) * np.uint8(2))
    return swapped


def _cast_to_float(cells: Any) -> Array | None:
    try:
        numbers = pc.cast(cells, pa.float64(), memory_pool=_POOL)
    except pa.ArrowInvalid:
        return None
    return np.frombuffer(numbers.buffers()[1], np.float64, len(numbers))


def _parse_numbers(text: Any, bounds: Array, valid: Array, tokens: Any) -> Array | None:
    """Parse the `valid` entries. Missing-value tokens are cleared in `valid`."""
    cells = _create_strings(text, bounds, valid)
    # Arrow continues slowly after a failed cast, so a few cells are probed first.
    is_plain = _cast_to_float(cells[:_PROBE_ENTRIES]) is not None
    if is_plain and (plain := _cast_to_float(cells)) is not None:
        return plain
    cells = pc.ascii_trim(cells, ' \t"', memory_pool=_POOL)
    if (trimmed := _cast_to_float(cells)) is not None:
        return trimmed
    missing = np.frombuffer(pc.is_in(cells, tokens, memory_pool=_POOL).buffers()[1], np.uint8)
    valid &= np.unpackbits(missing, count=len(valid), bitorder="little") == 0
    _, offsets, text = cells.buffers()
    bounds = np.frombuffer(offsets, np.int32, len(bounds))
    return _cast_to_float(_create_strings(text, bounds, valid))


def parse_block(
    data: bytes,
    line_ends: Array,
    separator: str,
    number_format: NumberFormat,
    numeric: Array,
    labels: Sequence[int],
    codec: str = "utf-8",
) -> tuple[Array, list[list[str]]] | None:
    """Return all columns' values, set where `numeric` is true, and the cells of `labels`.

    Returns None for an irregular block, which the caller then parses cell by cell.
    """
    bounds = _find_cell_bounds(data, line_ends, separator)
    if bounds is None:
        return None
    rows, width = len(line_ends), len(numeric)
    filled = (bounds[1:] > bounds[:-1]).reshape(rows, -1)
    entries = filled.shape[1]
    if entries < 2 * width or filled[:, 2 * width :: 2].any():
        return None
    selected = np.zeros(entries, dtype=bool)
    selected[: 2 * width : 2] = numeric
    valid = filled & selected
    text = _swap_decimal_marks(data) if number_format.decimal == "," else data
    numbers = _parse_numbers(text, bounds, valid.ravel(), _create_missing_tokens(number_format))
    if numbers is None:
        return None
    values = numbers.reshape(rows, entries)[:, : 2 * width : 2]
    if np.count_nonzero(valid) < rows * np.count_nonzero(numeric):
        values = np.where(valid[:, : 2 * width : 2], values, np.nan)

    def extract_labels(column: int) -> list[str]:
        starts, stops = (bounds[2 * column + end : -1 : entries].tolist() for end in (0, 1))
        raw = b"\n".join([data[start:stop] for start, stop in zip(starts, stops, strict=True)])
        text = raw.decode(codec).replace("\ufeff", "")
        if _PLAIN_LABELS.fullmatch(text + "\n"):
            return text.replace('"', "").split("\n")
        return [split_line(cell, separator)[0] for cell in text.split("\n")]

    return values, [extract_labels(column) for column in labels]
