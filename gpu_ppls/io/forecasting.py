"""Read the end of a series, and label the rows that follow it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from gpu_ppls.errors import InputError
from gpu_ppls.io.options import ReadOptions
from gpu_ppls.io.partition import Communicator, RowPartition
from gpu_ppls.io.reading import open_data
from gpu_ppls.io.responses import read_fields
from gpu_ppls.io.roles import ColumnRoles, assign_series
from gpu_ppls.io.timeline import Timeline, read_time_labels
from gpu_ppls.io.windows import parse_series_name
from gpu_ppls.rows import Array

MAX_HORIZON = 10_000_000
_COUNTER_SAMPLE_ROWS = 10


@dataclass
class SeriesEnd:
    """The input of a forecast, which is the same on all ranks."""

    values: Array  # (W,), oldest first
    label_name: str  # of the time or index column, or "row"
    labels: list[str]  # of the H rows after the end
    notes: list[str]


def _extrapolate_labels(
    roles: ColumnRoles, timeline: Timeline | None, length: int, horizon: int
) -> tuple[str, list[str]]:
    """Continue the time column, else an id column that counts up, else the row numbers."""
    files, rows = roles.files, slice(max(length - _COUNTER_SAMPLE_ROWS, 0), length)
    if timeline and (times := timeline.extrapolate_times(horizon)) is not None:
        example = read_time_labels(files, rows, timeline.columns)[-1]
        if np.isfinite(timeline.time_format.parse_labels([example])).all():
            try:
                return timeline.name, timeline.time_format.format_times(times, example)
            except OverflowError:
                raise InputError(f"--horizon {horizon} reaches beyond the year 9999") from None
    name, last, step = "row", length, 1
    if roles.id is not None and not timeline:
        ids = read_time_labels(files, rows, [roles.id])
        if all(label.isdecimal() and len(label) < 19 for label in ids):
            steps = np.unique(np.diff(list(map(int, ids)))).tolist()
            if len(steps) == 1 and steps[0] > 0:
                name, last, step = files.columns.names[roles.id], int(ids[-1]), steps[0]
    return name, [str(last + step * number) for number in range(1, horizon + 1)]


def read_series_end(
    paths: Sequence[Path],
    x_names: Sequence[str],
    horizon: int,
    options: ReadOptions,
    comm: Communicator,
) -> SeriesEnd:
    """Read the last values of a window model's series. Collective.

    Parameters
    ----------
    x_names : the model's W predictor names, such as 'level[t-1]'.
    horizon : H, the number of rows to label after the end.
    """
    if not 1 <= horizon <= MAX_HORIZON:
        raise InputError(f"--horizon must be from 1 to {MAX_HORIZON:,}, not {horizon}")
    window, name = len(x_names), parse_series_name(x_names[0])
    options = replace(options, window=window, y_files=(), groups=None, weights=None)
    [files], timeline = open_data(paths, options, [name], RowPartition(comm), "--", [name])
    roles = assign_series(files, name, options, strict=False)
    length = files.get_row_count(options.rows)
    need = f"a forecast needs the last {window:,} values"
    if length < window:
        raise InputError(f"{files.title} gives {length:,} values, and {need}")
    start = length - window
    values = read_fields(roles, slice(start, length), options)[1].numbers[:, 0].copy()
    if len(invalid := np.flatnonzero(~np.isfinite(values))):
        location = files.format_location(start + int(invalid[0]), roles.responses[0])
        raise InputError(f"{location} is missing or infinite, and {need}")
    if timeline and len(gaps := np.flatnonzero(timeline.follows_gap[start + 1 :])):
        row = start + 1 + int(gaps[-1])
        cause = "repeats the previous time" if timeline.is_repeat[row] else "follows a gap in time"
        raise InputError(
            f"{files.format_location(row, timeline.columns[0])} {cause}, and {need} at regular "
            f"steps: --drop {timeline.name!r} ignores the times"
        )
    labels = _extrapolate_labels(roles, timeline, length, horizon)
    return SeriesEnd(values, *labels, files.collect_notes())
