"""Parse the labels of a time column as numbers, and format new labels in the same way."""

import math
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import cache

import numpy as np

from gpu_ppls.io.cells import parse_any_number
from gpu_ppls.rows import Array

DAY_SECONDS = 86_400
EPOCH = datetime(1970, 1, 1)
NUMBER, ISO, CLOCK = "number", "iso", ""

_DAY_PATTERNS = (
    *(
        mark.join(f"%{field}" for field in fields)
        for fields in ("Ymd", "dmY", "mdY", "dmy", "mdy", "dbY", "dby", "dBY", "Ym", "bY", "BY")
        for mark in "-/. "
    ),
    "%b %d, %Y",
    "%B %d, %Y",
    "%b %d %Y",
)
_ZONE = r"(?:\s?(?-i:[A-Z]{1,5}))?(?:\s?[-+]\d\d(?::?\d\d)?)?"
_CLOCK = re.compile(
    rf"(?:^|[T_]|,?\s)(\d+):(\d\d)(?::(\d\d(?:[.,]\d+)?))?\s?([ap]m)?{_ZONE}$", re.I
)
# Each rewrites a label as a date followed by a time of day with colons.
_REWRITES = (
    (re.compile(r"^(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? ", re.I), ""),
    (re.compile(r"^([A-Za-z]{3}) +(\d\d?) (\d+:.*) (\d{4})$"), r"\1 \2, \4 \3"),  # C's ctime
    (re.compile(r"[ T_](\d\d?)[-.](\d\d)[-.](\d\d)$"), r" \1:\2:\3"),
)
_COMPACT = re.compile(r"((?:19|20)\d{6})(\d{4}|\d{6})")  # 202401311200
_MAX_LABEL_LENGTH = 60


def _split_clock(label: str) -> tuple[str, float | None]:
    """Return the text before the time of day, and that time in seconds if there is one.

    A time zone is ignored, so that a change of the clocks is a gap.
    """
    if label[:1].isalpha() or ":" not in label:  # the usual labels skip these searches
        for pattern, replacement in _REWRITES:
            label = pattern.sub(replacement, label)
    if not (clock := _CLOCK.search(label)):
        return label, None
    hours = int(clock[1])
    if clock[4]:
        hours = hours % 12 + 12 * (clock[4].lower() == "pm")
    seconds = float((clock[3] or "0").replace(",", "."))
    return label[: clock.start()].strip(), 3600 * hours + 60 * int(clock[2]) + seconds


def _parse_iso(label: str) -> datetime | None:
    """Parse ISO 8601, also with a time of day such as 9:30 PM."""
    if label.isdecimal() and len(label) != 8:
        if not (compact := _COMPACT.fullmatch(label)):
            return None
        label = "T".join(compact.groups())
    with suppress(ValueError):
        return datetime.fromisoformat(label)
    day, seconds = _split_clock(label[:_MAX_LABEL_LENGTH])
    with suppress(ValueError, OverflowError):
        return datetime.fromisoformat(day) + timedelta(seconds=seconds or 0)
    return None


def _parse_iso_seconds(label: str) -> float:
    if (moment := _parse_iso(label)) is None:
        return math.nan
    return (moment - (EPOCH.replace(tzinfo=UTC) if moment.tzinfo else EPOCH)).total_seconds()


@dataclass(frozen=True)
class TimeFormat:
    """NUMBER, ISO, CLOCK for a time of day alone, or the strptime pattern of the date."""

    pattern: str

    def parse_labels(self, labels: Sequence[str]) -> Array:
        """Return seconds since 1970, or the numbers themselves; NaN for an invalid label."""

        @cache
        def parse_day(text: str) -> float:
            try:
                return (datetime.strptime(text, self.pattern) - EPOCH).total_seconds()
            except ValueError:
                return math.nan

        def parse_date(label: str) -> float:
            day, seconds = _split_clock(label[:_MAX_LABEL_LENGTH])
            return parse_day(day) + (seconds or 0) if label else math.nan

        parse = {NUMBER: parse_any_number, ISO: _parse_iso_seconds}.get(self.pattern, parse_date)
        return np.array(list(map(parse, labels)), np.float64)

    def format_times(self, times: Array, example: str) -> list[str]:
        """Format `times` like the label `example`."""
        if self.pattern == NUMBER:
            return [
                f"{time:.0f}" if time.is_integer() else f"{time:.13g}" for time in times.tolist()
            ]
        moments = [EPOCH + timedelta(seconds=time) for time in times.tolist()]
        precision = "milliseconds" if (times % 1).any() else "minutes"
        if precision == "minutes" and ((times % 60).any() or example.count(":") > 1):
            precision = "seconds"
        if any(moment.microsecond % 1000 for moment in moments):
            precision = "microseconds"
        if _COMPACT.fullmatch(example):
            return [moment.strftime("%Y%m%d%H%M%S")[: len(example)] for moment in moments]
        has_clock = _split_clock(example)[1] is not None or bool((times % DAY_SECONDS).any())
        has_clock |= self.pattern == ISO and len(example) > len("2024-01-31")
        if self.pattern == ISO and has_clock:
            if zone := (_parse_iso(example) or EPOCH).tzinfo:
                moments = [moment.replace(tzinfo=UTC).astimezone(zone) for moment in moments]
            separator = "T" if re.search(r"\dT", example) else " "
            return [moment.isoformat(separator, precision) for moment in moments]
        pattern = self.pattern
        if pattern == ISO:
            pattern = "%Y%m%d" if example.isdecimal() else "%Y-%m-%d"
        return [
            f"{moment.strftime(pattern)} {moment.time().isoformat(precision) * has_clock}".strip()
            for moment in moments
        ]


def find_time_formats(sample: Sequence[str], allow_numbers: bool) -> list[TimeFormat]:
    """Return the formats that parse most of the `sample` labels, in order of preference."""

    def select_formats(*patterns: str) -> list[TimeFormat]:
        formats = map(TimeFormat, patterns)
        return [f for f in formats if 2 * np.isfinite(f.parse_labels(sample)).sum() > len(sample)]

    if numbers := select_formats(NUMBER):
        return [*select_formats(ISO), *numbers] if allow_numbers else []
    return select_formats(ISO) or select_formats(CLOCK, *_DAY_PATTERNS)
