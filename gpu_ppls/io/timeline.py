"""Find a series' time column, put its rows in time order and find its gaps."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from gpu_ppls.io.column_ranges import find_columns
from gpu_ppls.io.columns import DATES
from gpu_ppls.io.files import FileSet
from gpu_ppls.io.options import ReadOptions
from gpu_ppls.io.sources import LazyRows
from gpu_ppls.io.table import ColumnSelection, TableSlice
from gpu_ppls.io.times import CLOCK, DAY_SECONDS, NUMBER, TimeFormat, find_time_formats
from gpu_ppls.rows import Array

# A capital T is a temperature, and TS is total solids.
_TIME_NAME = re.compile(
    r"(?:(?P<time>ts?|(?i:((elapsed|unix|utc|local|batch|run)[\W_]*)?(time|date)"
    r"([\W_]*(stamp|time|step))?([\W_]*([mµu]?s|sec|min|h|utc|local))?s?))"
    r"|(?i:(epoch|year|month|week|day|hour|minute|second)s?))\s*([(\[/].*)?"
)
_GAP_RATIO = 1.5  # to the usual step
_ONE_DAY, _ONE_MONTH = np.timedelta64(1, "D"), np.timedelta64(1, "M")
_SAMPLE_ROWS = 8
_MAX_CANDIDATES = 4


@dataclass
class Timeline:
    """The times of all rows of a series, in time order."""

    name: str
    time_format: TimeFormat
    times: Array
    order: Array | None  # the input row at each position, if that is not the position itself
    columns: Sequence[int]  # a date and a time of day may be in two
    is_ambiguous: bool = False  # whether day/month and month/day fit equally well

    @cached_property
    def _days(self) -> Array | None:
        """The dates, if no time has a time of day."""
        if self.time_format.pattern == NUMBER or (self.times % DAY_SECONDS).any():
            return None
        return (self.times // DAY_SECONDS).astype(np.int64).astype("datetime64[D]")

    @cached_property
    def _skips_weekends(self) -> bool:
        if self._days is None or _get_usual_step(self.times) != DAY_SECONDS:
            return False
        return bool(np.is_busday(self._days).all() and np.ptp(self.times) > 6 * DAY_SECONDS)

    @cached_property
    def is_coarse(self) -> bool:
        """Whether several rows usually share a time, as hourly rows share a date."""
        return _is_coarse(self.times)

    @cached_property
    def is_repeat(self) -> Array:
        """Whether each row has the time of the row before it, where that is unusual."""
        return np.asarray((np.diff(self.times, prepend=np.nan) == 0) & (not self.is_coarse))

    @cached_property
    def follows_gap(self) -> Array:
        """Whether each row is later than usual after the row before it, or is not later."""
        times = self.times
        if self._skips_weekends and self._days is not None:
            times = np.busday_count(self._days[0], self._days)
        steps = np.diff(times, prepend=times[0])
        return np.asarray(
            (steps < 0) | self.is_repeat | (steps > _GAP_RATIO * _get_usual_step(times))
        )

    def extrapolate_times(self, count: int) -> Array | None:
        """Return the next `count` times, or None if the step is unknown."""
        step, numbers, days = _get_usual_step(self.times), np.arange(1, count + 1), self._days
        if self.is_ambiguous or self.is_coarse:
            return None
        if days is not None and self._skips_weekends:
            return DAY_SECONDS * np.busday_offset(days[-1], numbers).astype(np.float64)
        if days is not None and step >= 28 * DAY_SECONDS:
            months = days.astype("datetime64[M]")
            offsets, is_month_end = (
                days - months,
                (days + _ONE_DAY).astype("datetime64[M]") != months,
            )
            if is_month_end.all() or (offsets == offsets[0]).all():
                month_step = _ONE_MONTH * round(_get_usual_step(months.astype(np.int64)))
                following = months[-1] + numbers * month_step
                ends = (following + _ONE_MONTH).astype("datetime64[D]") - _ONE_DAY
                dates = ends if is_month_end.all() else np.minimum(following + offsets[0], ends)
                return np.asarray(DAY_SECONDS * dates.astype(np.float64))
        if self.time_format.pattern != NUMBER:
            step = round(step, 6 if step < 0.001 else 3)  # less the rounding of seconds since 1970
        return np.asarray(self.times[-1] + step * numbers)


class _ReorderedFiles(FileSet):
    """`files`, whose row i is row `order[i]`. Rows beyond `order` keep their position."""

    def __init__(self, files: FileSet, order: Array) -> None:
        vars(self).update(vars(files))
        self._order = np.concatenate([order, np.arange(len(order), files.n_rows)])

    def format_location(self, row: int, column: int | None) -> str:
        return super().format_location(int(self._order[row]), column)

    def read(self, rows: slice, selection: ColumnSelection) -> TableSlice:
        def find_span(indices: Array) -> tuple[slice, Array]:
            return slice(int(indices.min()), int(indices.max()) + 1), indices - indices.min()

        if rows.start >= rows.stop:
            return super().read(rows, selection)
        span, local = find_span(self._order[rows])
        part = super().read(span, selection)

        def fetch(within: slice) -> Array:
            block_rows, indices = find_span(local[within])
            return np.asarray(part.predictors[block_rows][indices])

        predictors = LazyRows((len(local), len(selection.predictors)), part.predictors.dtype, fetch)
        return TableSlice(predictors, part.numbers[local], [cells[local] for cells in part.labels])


def _get_usual_step(times: Array) -> float:
    """Return the lower median of the positive steps."""
    steps = np.diff(times)
    steps = steps[steps > 0]
    return float(np.quantile(steps, 0.5, method="lower")) if len(steps) else np.inf


def _is_coarse(times: Array) -> bool:
    """Whether at least a third of the rows repeat the time of the row before."""
    return bool(3 * np.count_nonzero(np.diff(times) == 0) >= len(times))


def _sort_times(times: Array) -> Array:
    """Return the time order. With repeated times, as of several batches, runs stay whole."""
    order, steps = np.argsort(times, kind="stable"), np.diff(times)
    if np.diff(times[order]).all():
        return order
    is_backward = np.count_nonzero(steps < 0) > np.count_nonzero(steps > 0)
    order = np.arange(len(times))[:: -1 if is_backward else 1]
    return order[_sort_runs(times[order])]


def _sort_runs(times: Array) -> Array:
    """Return the order of the rows that sorts the ascending runs, if those barely overlap.

    Consecutive exports of one series share a few times, where batches share most of theirs.
    """
    run_indices = np.cumsum(np.diff(times, prepend=times[0]) < 0)
    starts = np.flatnonzero(np.diff(run_indices, prepend=-1))
    first, last = times[starts], times[np.append(starts[1:], len(times)) - 1]
    run_order = np.argsort(first, kind="stable")
    overlaps = last[run_order[:-1]] - first[run_order[1:]]
    durations = (last - first)[run_order]
    if (2 * overlaps > np.minimum(durations[:-1], durations[1:])).any():
        return np.arange(len(times))
    return np.argsort(first[run_indices], kind="stable")


def _is_numeric_time(times: Array, name: str) -> bool:
    """Whether numbers are mostly distinct and monotonic, or evenly spaced in or out of order."""

    def is_even(steps: Array, step: float) -> bool:
        return bool(2 * np.isclose(steps, step).sum() > max(len(steps), 4))

    steps, ordered = np.diff(times), np.sort(times)
    if _is_coarse(times):
        return False
    if (steps >= 0).all() or (steps <= 0).all():
        return True
    step = _get_usual_step(ordered)
    if np.diff(ordered).all():
        return is_even(np.diff(ordered), step)
    # The time restarts with each batch, but an hour or a month restarts within one series.
    match = _TIME_NAME.fullmatch(name)
    return bool(match and match["time"]) and is_even(abs(steps), step) and _is_directed(steps)


def _is_directed(steps: Array) -> bool:
    """Whether at least 4 of 5 steps have one sign, unlike those of a measured duration."""
    return bool(5 * max((steps > 0).sum(), (steps < 0).sum()) >= 4 * len(steps))


def read_time_labels(files: FileSet, rows: slice, columns: Sequence[int]) -> list[str]:
    """Return each row's cells in `columns`, joined by a space."""
    cells = files.read(rows, ColumnSelection(labels=columns)).labels
    return [" ".join(row).strip() for row in zip(*(each.tolist() for each in cells), strict=True)]


def _iterate_candidates(
    files: FileSet, options: ReadOptions, series_names: Sequence[str]
) -> Iterator[tuple[list[int], list[TimeFormat]]]:
    """Yield the columns whose first cells are times, with their possible formats."""
    schema = files.columns
    unused = {
        c for name in (*options.drop, *series_names) for c in find_columns(files, name, options)
    }
    named = [c for c, name in enumerate(schema.names) if _TIME_NAME.fullmatch(name)]
    if not series_names and len(schema.labels) == len(schema.names) - 1:
        named = [column for column in named if column in schema.labels]  # the other is the series
    dates = sorted(column for column, kind in schema.labels.items() if kind == DATES)
    found = dict.fromkeys(
        [*(files.find(options.id) if options.id else ()), *dates, *named, *schema.ids]
    )
    columns = [c for c in found if c not in unused and files.all_have_column(c)][:_MAX_CANDIDATES]
    rows = slice(0, min(files.n_rows, _SAMPLE_ROWS))
    samples = {c: list(filter(None, read_time_labels(files, rows, [c]))) for c in columns}
    formats = {c: find_time_formats(samples[c], c in named) for c in columns}
    clocks = [column for column in columns if formats[column] == [TimeFormat(CLOCK)]]
    for column in sorted(filter(formats.get, columns), key=clocks.__contains__):
        is_day = TimeFormat(NUMBER) not in formats[column] and ":" not in samples[column][0]
        yield [column, *clocks[:is_day]], formats[column]


def _find_timeline(
    files: FileSet, options: ReadOptions, series_names: Sequence[str]
) -> Timeline | None:
    partition, row_count = files.partition, files.get_row_count(options.rows)
    for columns, formats in _iterate_candidates(files, options, series_names):
        labels = read_time_labels(files, partition.get_local_rows(row_count), columns)
        ranked = []
        for time_format in formats:
            times = np.concatenate(partition.gather_values(time_format.parse_labels(labels)))
            known = np.flatnonzero(np.isfinite(times))
            if len(known) < 2:
                continue
            is_number = (
                time_format.pattern == NUMBER and files.columns.labels.get(columns[0]) != DATES
            )
            name = files.columns.names[columns[0]]
            if is_number and not _is_numeric_time(times[known], name):
                continue
            if time_format.pattern == CLOCK and times[known].max() < DAY_SECONDS:
                times[known] = np.unwrap(times[known], period=DAY_SECONDS)
            times = np.interp(np.arange(row_count), known, times[known])
            order = _sort_times(times)
            is_sorted = bool((np.diff(order) == 1).all())
            timeline = Timeline(
                name, time_format, times[order], None if is_sorted else order, columns
            )
            run_count = np.count_nonzero(abs(np.diff(order)) != 1)
            ranked.append(((-len(known), run_count, int(timeline.follows_gap.sum())), timeline))
        if ranked:
            score, best = min(ranked, key=lambda item: item[0])
            ties = {each.time_format.pattern[:2] for other, each in ranked if other == score}
            best.is_ambiguous = ties >= {"%d", "%m"}
            if unknown_count := row_count + score[0]:
                files.notes.append(
                    f"{files.title}: {best.name!r} has no valid time in {unknown_count:,} row(s), "
                    "whose times are interpolated from the rows around them"
                )
            return best
    return None


def order_in_time(
    files: Sequence[FileSet], options: ReadOptions, series_names: Sequence[str]
) -> tuple[list[FileSet], Timeline | None]:
    """Return the data and response files in the order of the data's time column. Collective.

    Columns in `series_names` hold values, and are not taken for the time.
    """
    data = files[0]
    if not (timeline := _find_timeline(data, options, series_names)):
        dates = [data.columns.names[c] for c, kind in data.columns.labels.items() if kind == DATES]
        if dates and not options.drop and data.get_row_count(options.rows) > 1:
            data.notes.append(
                f"{data.title}: the rows stay in file order, since {dates[0]!r} is in no known "
                "time format: write it as 2024-01-31 12:00"
            )
        return list(files), None
    for each in files:
        column = each.index.find(timeline.name)
        if column is not None and each.columns.named:
            each.columns.labels.setdefault(column, DATES)
            each.columns.ids += [column] * (column not in each.columns.ids)
    data.notes += (f"{data.title}: {note}" for note in _describe_timeline(timeline))
    if (order := timeline.order) is None:
        return list(files), timeline
    reordered = [_ReorderedFiles(f, order) if f.n_rows >= len(order) else f for f in files]
    return reordered, timeline


def _describe_timeline(timeline: Timeline) -> Iterator[str]:
    name, repeat_count = repr(timeline.name), np.count_nonzero(timeline.is_repeat)
    counts = {
        "gap(s)": np.count_nonzero(timeline.follows_gap) - repeat_count,
        "repeated time(s)": repeat_count,
    }
    if found := " and ".join(f"{count:,} {noun}" for noun, count in counts.items() if count):
        yield f"{name} has {found}, which no window spans: --drop {name} ignores the times"
    if timeline.is_coarse:
        yield (
            f"{name} has {len(timeline.times):,} rows for {len(np.unique(timeline.times)):,} "
            "times, and rows that share a time are used as consecutive steps: if they are "
            "duplicates or belong to different series, remove them"
        )
    if timeline.order is not None:
        yield f"the rows were put in the order of {name}"
