"""Resolve the NAME or FIRST:LAST of -x and --drop to columns."""

import math
from collections.abc import Sequence

from gpu_ppls.errors import InputError
from gpu_ppls.io.axis import parse_axis
from gpu_ppls.io.cells import parse_any_number, parse_grouped_integer
from gpu_ppls.io.columns import EMPTY, TEXT
from gpu_ppls.io.files import FileSet
from gpu_ppls.io.options import ReadOptions


def _parse_bounds(text: str) -> list[float] | None:
    """Return the bounds of a range of two numbers."""
    values = [parse_any_number(end) for end in text.split(":")]
    bounds = [value for value in values if value is not None and not math.isnan(value)]
    return bounds if len(bounds) == len(values) == 2 else None


def _get_axis(files: FileSet, options: ReadOptions) -> dict[int, float]:
    """Return each axis column's value: the number in its name, or its 1-based position."""
    schema = files.columns
    columns = {c for c in range(len(schema.names)) if schema.labels.get(c, EMPTY) in (EMPTY, TEXT)}
    if not schema.named:
        return {column: column + 1 for column in sorted(columns)}
    responses = [column for name in options.responses for column in files.find(name)]
    return parse_axis(schema.names, columns.difference(responses))[1]


def find_range(files: FileSet, text: str, options: ReadOptions) -> Sequence[int] | None:
    """Return the columns of an inclusive range, or None if `text` is not a range."""
    if ":" not in text or files.index.has_exact(text):
        return None
    if bounds := _parse_bounds(text):
        axis = _get_axis(files, options)
        if min(axis.values(), default=0) >= 100:  # so a bound such as 1,000 is one thousand
            grouped = map(parse_grouped_integer, text.split(":"))
            bounds = [y if y and x < 100 else x for x, y in zip(bounds, grouped, strict=True)]
        low, high = sorted(bounds)
        return [column for column, value in axis.items() if low <= value <= high]
    # A name may itself hold a colon.
    for index in (index for index in range(1, len(text) - 1) if text[index] == ":"):
        first, last = files.find(text[:index]), files.find(text[index + 1 :])
        if first and last:
            return range(min(first[0], last[0]), max(first[-1], last[-1]) + 1)
    return None


def find_columns(files: FileSet, text: str, options: ReadOptions) -> Sequence[int]:
    """Return the columns of a name or a range."""
    columns = find_range(files, text, options)
    return files.find(text) if columns is None else columns


def require_columns(files: FileSet, text: str, option: str, options: ReadOptions) -> Sequence[int]:
    """As `find_columns`, but raise an error that names `option` if there are none."""
    if columns := find_columns(files, text, options):
        return columns
    if _parse_bounds(text):
        names = [files.columns.names[column] for column in _get_axis(files, options)]
        hint = "its column names hold no numbers, so give two names, as FIRST:LAST"
        if names:
            hint = f"its axis runs from {names[0]!r} to {names[-1]!r}"
        raise InputError(f"{files.title} has no column in the range {text} of {option}: {hint}")
    ends = text.split(":")
    if len(ends) == 2 and any(map(files.find, ends)):
        for end in ends:
            files.require(end, f"{option} {text}")
    return files.require(text, option)
