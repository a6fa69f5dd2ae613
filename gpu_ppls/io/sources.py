"""Stack and slice matrices of any size: by copying if they are small, else lazily."""

import tempfile
import threading
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, TypeGuard

import numpy as np

from gpu_ppls.errors import CapacityError
from gpu_ppls.io.table import ReadContext
from gpu_ppls.memory import format_bytes
from gpu_ppls.rows import Array, RowSource, iterate_slices, shift_slice

MAX_UNCHECKED_BYTES = 8 << 20  # below this, querying free memory is not worth the time
MAX_COPY_BYTES = 64 << 20
_BLOCK_CELLS = 1 << 19


@dataclass(frozen=True)
class LazyRows:
    """A matrix whose rows are fetched on demand."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    fetch: Callable[[slice], Array]  # takes a range that is within bounds and not empty

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice, /) -> Array:
        start, stop, _ = rows.indices(self.shape[0])
        if stop <= start:
            return np.empty((0, self.shape[1]), self.dtype)
        return np.require(self.fetch(slice(start, stop)), self.dtype, "A")


def fits_in_memory(size: float, context: ReadContext) -> bool:
    return size <= MAX_UNCHECKED_BYTES or size <= context.get_free_memory()


def iterate_row_blocks(source: RowSource) -> Iterator[slice]:
    return iterate_slices(0, source.shape[0], _BLOCK_CELLS // max(source.shape[1], 1))


def iterate_overlaps(rows: slice, starts: Sequence[int]) -> Iterator[tuple[int, slice]]:
    """Yield each segment that overlaps `rows`, with its local rows. `starts` ends in the total."""
    for segment in range(max(bisect_right(starts, rows.start) - 1, 0), len(starts) - 1):
        start, stop = max(rows.start, starts[segment]), min(rows.stop, starts[segment + 1])
        if starts[segment] >= rows.stop:
            return
        if start < stop:
            yield segment, shift_slice(slice(start, stop), -starts[segment])


def to_index(columns: Sequence[int]) -> slice | Array:
    """Convert consecutive columns to a slice, which NumPy indexes without a copy."""
    index = np.asarray(columns, dtype=np.intp)
    if len(index) and (np.diff(index) == 1).all():
        return slice(int(index[0]), int(index[-1]) + 1)
    return index


def allocate_matrix(rows: int, columns: int, context: ReadContext) -> Array:
    """Allocate a float64 matrix in memory if it fits, else as a map of a temporary file."""
    if context.in_memory or not rows * columns:
        return np.empty((rows, columns))
    size, directory = 8 * rows * columns, tempfile.gettempdir()
    # A memory map that exceeds the free disk space raises SIGBUS.
    if size > context.get_free_disk(directory):
        raise CapacityError(
            f"the table needs {format_bytes(size)} per rank, more than there is in memory or in "
            f"{directory}: set TMPDIR to a larger disk, or save the table as .npy"
        )
    with tempfile.TemporaryFile() as file:
        return np.memmap(file, np.float64, "w+", shape=(rows, columns))


def load_rows(source: RowSource, context: ReadContext) -> Array:
    array = np.empty(source.shape, source.dtype.newbyteorder("="))
    for rows in iterate_row_blocks(source):
        context.check_cancelled()
        array[rows] = source[rows]
    return array


def cache_chunks(source: LazyRows, step: int, offset: int) -> LazyRows:
    """Fetch `source` in chunks of `step` rows, which begin `offset` rows before its first row.

    Each thread caches its last chunk, so that a chunk is decompressed once.
    """
    cache = threading.local()

    def get_chunk(start: int) -> Array:
        if getattr(cache, "start", None) != start:
            cache.rows, cache.start = source[max(start, 0) : start + step], start
        rows: Array = cache.rows
        return rows

    def fetch(rows: slice) -> Array:
        starts = range(rows.start - (rows.start + offset) % step, rows.stop, step)
        within = [(start, shift_slice(rows, -max(start, 0))) for start in starts]
        return np.concatenate([get_chunk(i)[max(span.start, 0) : span.stop] for i, span in within])

    return LazyRows(source.shape, source.dtype, fetch)


def load_if_small(source: RowSource, context: ReadContext) -> RowSource:
    """Load a lazy source into an array if it is small."""
    size = source.shape[0] * source.shape[1] * source.dtype.itemsize
    is_small = isinstance(source, LazyRows) and size <= MAX_COPY_BYTES
    return load_rows(source, context) if is_small and fits_in_memory(4 * size, context) else source


def stack_rows(parts: Sequence[RowSource]) -> RowSource:
    if len(parts) == 1:
        return parts[0]
    starts = [0, *accumulate(part.shape[0] for part in parts)]

    def fetch(rows: slice) -> Array:
        segments = list(iterate_overlaps(rows, starts))
        if len(segments) == 1:
            return parts[segments[0][0]][segments[0][1]]
        # One segment at a time, since each may hold a file open.
        block = np.empty((rows.stop - rows.start, parts[0].shape[1]), dtype)
        for part, within in segments:
            block[shift_slice(within, starts[part] - rows.start)] = parts[part][within]
        return block

    dtype = np.result_type(*{part.dtype for part in parts})
    return LazyRows((starts[-1], parts[0].shape[1]), dtype, fetch)


def is_native_array(source: RowSource) -> TypeGuard[Array]:
    """Whether this is an aligned array in native byte order, which compiled code can read."""
    return isinstance(source, np.ndarray) and source.dtype.isnative and source.flags.aligned


def select_columns(source: RowSource, columns: Sequence[int]) -> RowSource:
    index = to_index(columns)
    if is_native_array(source) and isinstance(index, slice):
        return source[:, index]
    shape, dtype = (source.shape[0], len(columns)), source.dtype.newbyteorder("=")
    return LazyRows(shape, dtype, lambda rows: source[rows][:, index])


def append_columns(source: RowSource, columns: Array) -> RowSource:
    shape = source.shape[0], source.shape[1] + columns.shape[1]
    return LazyRows(shape, columns.dtype, lambda rows: np.hstack([source[rows], columns[rows]]))


def select_rows(source: RowSource, kept: Array) -> RowSource:
    """Select the rows at the ascending indices `kept`. A writable array is compacted in place."""
    step = _BLOCK_CELLS // max(source.shape[1], 1)

    def fetch(rows: slice) -> Array:
        indices = kept[rows]
        # Long runs of dropped rows must not be read in one call.
        runs = np.split(indices, np.flatnonzero(np.diff(indices // max(step, 1))) + 1)
        return np.concatenate([source[run[0] : run[-1] + 1][run - run[0]] for run in runs])

    lazy = LazyRows((len(kept), source.shape[1]), source.dtype, fetch)
    if not (isinstance(source, np.ndarray) and source.flags.writeable):
        return lazy
    for rows in iterate_row_blocks(lazy):
        source[rows] = lazy[rows]
    return source[: len(kept)]
