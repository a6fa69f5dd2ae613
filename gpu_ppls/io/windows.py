"""Sliding windows and lags: overlapping views of consecutive rows of a series."""

from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import as_strided

from gpu_ppls.errors import InputError
from gpu_ppls.io.dataset import Dataset
from gpu_ppls.io.options import ReadOptions
from gpu_ppls.io.partition import Communicator, RowPartition
from gpu_ppls.io.row_selection import EXCLUDED, MISSING_PREDICTOR, TIME_GAP, select_fields
from gpu_ppls.io.sources import LazyRows, fits_in_memory, is_native_array, load_rows
from gpu_ppls.io.table import ReadContext
from gpu_ppls.io.timeline import Timeline
from gpu_ppls.rows import Array, RowSource


def parse_series_name(lag_name: str) -> str:
    """Extract the series name from a predictor name such as 'level[t-1]'."""
    return lag_name.rpartition("[")[0]


def _generate_lag_names(names: Sequence[str], lags: range) -> list[str]:
    return [f"{name}[t-{lag}]" if lag else f"{name}[t]" for lag in lags for name in names]


def get_row_range(length: int, options: ReadOptions, title: str, partition: RowPartition) -> slice:
    """Return this rank's input rows. With windows or lags, they overlap the previous rank's."""
    history = options.history_length
    if history >= length:
        need = f"a window of {history:,}" if options.window else f"--lags {history}"
        raise InputError(f"{title} gives {length:,} values, and {need} needs at least one more")
    local_rows = partition.get_local_rows(length - history)
    return slice(local_rows.start, local_rows.stop + history)


def _view_windows(series: Array, count: int, length: int) -> Array:
    """Return the first `count` runs of `length` rows of `series`, each as one read-only row."""
    values, width = np.ascontiguousarray(series), series.shape[1]
    strides = width * values.itemsize, values.itemsize
    return as_strided(values, (count, length * width), strides, writeable=False)


def _create_windows(series: RowSource, count: int, length: int, context: ReadContext) -> RowSource:
    """As `_view_windows`, but block by block if `series` can be neither viewed nor loaded."""
    if is_native_array(series) and series.flags.c_contiguous:
        return _view_windows(series, count, length)
    if fits_in_memory(2 * series.shape[0] * series.shape[1] * series.dtype.itemsize, context):
        return _view_windows(load_rows(series, context), count, length)

    def fetch(rows: slice) -> Array:
        block = series[rows.start : rows.stop + length - 1]
        return _view_windows(block, rows.stop - rows.start, length)

    return LazyRows((count, length * series.shape[1]), series.dtype, fetch)


def dataset_from_series(series: Array, window: int, comm: Communicator, name: str = "y") -> Dataset:
    """Build this rank's windows over a series that every rank holds."""
    options, partition = ReadOptions(window=window), RowPartition(comm)
    rows = get_row_range(len(series), options, name, partition)
    values = np.ascontiguousarray(series[rows], dtype=np.float64)[:, None]
    return Dataset(
        X=_view_windows(values, len(values) - window, window),
        Y=values[window:],
        x_names=_generate_lag_names([name], range(window, 0, -1)),
        y_names=[name],
        named=False,
        total_rows=len(series) - window,
        location_formatter=lambda row, index: (
            f"{name}, value {1 + (row if index is None else row - window + index)}"
        ),
        first_row=rows.start + window,
        last_values=values[window - 1 : -1],
    )


def _count_in_runs(mask: Array, count: int, length: int) -> Array:
    """Count the set entries in each of the first `count` runs of `length` entries."""
    totals = np.concatenate([[0], np.cumsum(mask)])
    return np.asarray(totals[length : length + count] - totals[:count])


def convert_to_windows(
    data: Dataset,
    series: RowSource,
    reasons: dict[str, Array],
    timeline: Timeline | None,
    options: ReadOptions,
    partition: RowPartition,
) -> dict[str, Array]:
    """Turn the input rows of `data` into windows or lags, and return the masks of those to drop.

    `series` is `data.X` after the rows that it overlaps with the previous rank, and `reasons`
    masks rows of `data`. A window has the fields and the row number of its last row. Collective.
    """
    history, width = options.history_length, series.shape[1]
    lags = range(history, 0 if options.window else -1, -1)
    count = series.shape[0] - history
    targets = slice(data.X.shape[0] - count, None)
    first_target = data.first_row + targets.start
    follows_gap = np.zeros(series.shape[0], dtype=bool)
    if timeline:
        follows_gap = timeline.follows_gap[first_target - history : first_target + count]
        data.row_order = timeline.order
    if data.Y is not None and data.classes is None:
        values = np.where(reasons[EXCLUDED][:, None], np.nan, data.Y)
        first = np.full((int(partition.is_first), values.shape[1]), np.nan)
        data.last_values = partition.prepend_preceding(np.concatenate([first, values]), 1)[:-1]

    masks = {reason: mask[targets] for reason, mask in reasons.items()}
    if reasons:
        excluded = partition.prepend_preceding(reasons[EXCLUDED], history)
        masks[EXCLUDED] = _count_in_runs(excluded, count, history + 1) > 0
    if MISSING_PREDICTOR in reasons:
        missing = partition.prepend_preceding(reasons[MISSING_PREDICTOR], history)
        limit = len(lags) if options.missing == "nipals" else 1
        masks[MISSING_PREDICTOR] = _count_in_runs(missing, count, len(lags)) >= limit
    masks[TIME_GAP] = _count_in_runs(follows_gap[1:], count, history) > 0
    select_fields(data, targets)
    if data.last_values is not None:
        data.last_values[follows_gap[history:]] = np.nan

    format_input_location = data.location_formatter

    def format_location(row: int, index: int | None) -> str:
        if index is None:
            return format_input_location(row, 0 if options.window else None)
        return format_input_location(row - history + index // width, index % width)

    starts = () if options.window else (0, *data.segment_starts)
    data.segment_starts = tuple(i * width + start for i in range(len(lags)) for start in starts)[1:]
    data.X = _create_windows(series, count, len(lags), partition.context)
    data.x_names = _generate_lag_names(data.x_names, lags)
    data.location_formatter, data.first_row = format_location, first_target
    data.total_rows -= history
    return masks
