"""Replace the numbers that --na-values names, such as -999, with NaN in any file format."""

import numpy as np

from gpu_ppls.io.cells import NumberFormat, is_number
from gpu_ppls.io.options import ReadOptions
from gpu_ppls.io.sources import LazyRows, iterate_row_blocks
from gpu_ppls.rows import Array, RowSource, get_storage_dtype


def parse_sentinels(options: ReadOptions) -> list[float]:
    """Return the numbers in `options.na_values`, with either decimal mark."""
    words = list(filter(is_number, options.na_values))
    values = (NumberFormat(mark).parse_number(word) for word in words for mark in ".,")
    return [value for value in values if value is not None]


def replace_sentinels(source: RowSource, options: ReadOptions) -> RowSource:
    """Return `source` with NaN for each sentinel. A writable float array is changed in place."""
    if not (values := parse_sentinels(options)):
        return source
    dtype = get_storage_dtype(source.dtype)
    with np.errstate(over="ignore"):
        sentinels = np.array(values).astype(dtype)

    def fetch(rows: slice) -> Array:
        block = source[rows].astype(dtype)
        block[np.isin(block, sentinels)] = np.nan
        return block

    if not (isinstance(source, np.ndarray) and source.flags.writeable and source.dtype == dtype):
        return LazyRows(source.shape, dtype, fetch)
    for rows in iterate_row_blocks(source):
        source[rows] = fetch(rows)
    return source
