"""Detect the cell separator of a text file, and split lines at it."""

import csv
import re
from collections.abc import Sequence
from itertools import takewhile

from gpu_ppls.errors import InputError
from gpu_ppls.io.cells import is_number
from gpu_ppls.io.columns import is_row_counter
from gpu_ppls.io.header import get_modal_length
from gpu_ppls.io.options import ReadOptions

SPACES = " "  # any run of spaces and tabs

_NAMED_SEPARATORS = {"tab": "\t", "space": SPACES}
_COMMA_NUMBER = re.compile(r"\s*[-+]?\d+(,\d+([eE][-+]?\d+)?)?\s*")
_PROBE_LENGTH = 2000  # characters of a line


def split_line(line: str, separator: str) -> list[str]:
    if '"' not in line:
        return line.split(None if separator == SPACES else separator)
    if separator == SPACES:
        line = line.replace("\t", " ").strip()
    try:
        return next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    except csv.Error as error:
        raise InputError(f"the line that starts {line[:30]!r} cannot be read: {error}") from None


def _is_spaced_numbers(line: str) -> bool:
    cells = split_line(line, SPACES)
    return (
        len(cells) > 1
        and not cells[0].endswith(",")
        and all(map(is_number, cells[1:-1] or cells[1:]))
    )


def detect_separator(title: str, lines: Sequence[str], options: ReadOptions) -> str:
    """Return the first separator that splits the last `lines` into cells that include numbers."""
    if options.separator:
        return _NAMED_SEPARATORS.get(options.separator, options.separator)
    starts = [line[:_PROBE_LENGTH] for line in lines]
    body = starts[len(starts) // 2 :][-10:]

    def is_separator(separator: str) -> bool:
        rows = [split_line(line, separator) for line in body]
        return get_modal_length(rows) > 1 and any(is_number(cell) for row in rows for cell in row)

    for separator in "\t;|":
        if is_separator(separator):
            return separator
    last_numbers = list(takewhile(_COMMA_NUMBER.fullmatch, reversed(starts)))[::-1]
    with_commas = [line for line in last_numbers if "," in line]
    heading = "".join(starts[: len(starts) - len(last_numbers)][-1:])
    if with_commas and "," not in heading and 2 * len(last_numbers) >= len(body):
        under_one_name = heading and len(with_commas) > 2
        row_names = is_row_counter([line.partition(",")[0] for line in with_commas])
        if options.decimal is None and under_one_name and not row_names:
            return ";"
        if options.decimal is None:
            raise InputError(
                f"{title}: {with_commas[-1].strip()!r} may be one number or two: "
                "say which with --decimal , (one) or --decimal . (two)"
            )
        return ";" if options.decimal == "," else ","
    # If spaces split these rows into numbers too, the line above them decides.
    above = next((line for line in reversed(starts) if not _is_spaced_numbers(line)), "")
    if is_separator(",") and ("," in above or not all(map(_is_spaced_numbers, body))):
        return ","
    if is_separator(SPACES):
        return SPACES
    # One column, or no numeric cells.
    return next((mark for mark in "\t;," if all(mark in line for line in body)), ",")
