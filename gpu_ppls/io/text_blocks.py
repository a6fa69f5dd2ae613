"""Find the lines of a block of text, and those among them that are records."""

import re
from bisect import bisect_left
from functools import cached_property

import numpy as np

from gpu_ppls.rows import Array

_ESCAPED_NEWLINE = b"\v"  # replaces a line break inside a quoted cell
_BLANK_BYTES = b' \t,;|"\n'
_IS_BLANK_BYTE = np.isin(np.arange(256), list(_BLANK_BYTES))
_QUOTED_CELL = re.compile(rb'(?<![^\n,;|\t ])"(?:[^"]++|"")*+(?:(")(?=[\n,;|\t ])|\Z)')


def find_byte_offsets(data: bytes, byte: bytes) -> Array:
    """Return the offsets of a rare byte. Scanning eight bytes at a time first is faster."""
    found = np.zeros((len(data) // 8 + 1, 8), dtype=bool)
    np.equal(np.frombuffer(data, np.uint8), ord(byte), out=found.reshape(-1)[: len(data)])
    words = found.view(np.uint64)[:, 0]
    hit = np.flatnonzero(words != 0)
    within = np.flatnonzero(words[hit].view(bool))
    positions: Array = 8 * hit[within >> 3] + (within & 7)
    return positions


class TextBlock:
    """Whole lines, each ending in LF. Its records are the lines that are not blank."""

    def __init__(self, raw: bytes, codec: str = "utf-8") -> None:
        self.size, self._codec = len(raw), codec
        data = raw.removeprefix(b"\xef\xbb\xbf")
        if b"\r" in data:
            data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        self._data = data if data.endswith(b"\n") else data + b"\n"
        self.ends_in_quotes = False
        self._ends = find_byte_offsets(self._data, b"\n") + 1
        self.line_count = len(self._ends)
        quotes = find_byte_offsets(self._data, b'"') if b'"' in data else None
        if quotes is not None and (np.searchsorted(quotes, self._ends) % 2).any():
            self._data = _QUOTED_CELL.sub(self._escape_newlines, self._data)
            self._ends = find_byte_offsets(self._data, b"\n") + 1
        self._starts = np.concatenate([[0], self._ends[:-1]])

    def _escape_newlines(self, cell: re.Match[bytes]) -> bytes:
        self.ends_in_quotes = cell[1] is None
        return cell[0] if self.ends_in_quotes else cell[0].replace(b"\n", _ESCAPED_NEWLINE)

    @cached_property
    def _records(self) -> Array:
        codes = np.frombuffer(self._data, np.uint8)
        last = np.maximum(self._ends - 2, self._starts)
        blank = _IS_BLANK_BYTE[codes[self._starts]] & _IS_BLANK_BYTE[codes[last]]
        for line in np.flatnonzero(blank):
            text = self._data[self._starts[line] : self._ends[line]]
            # A lone "" is how a table of one column writes a missing value.
            blank[line] = text != b'""\n' and not text.strip(_BLANK_BYTES)
        return np.flatnonzero(~blank)

    def __len__(self) -> int:
        return len(self._records)

    def get_bytes(self, records: slice) -> bytes:
        lines = self._records[records]
        if len(lines) and lines[-1] - lines[0] == len(lines) - 1:
            return self._data[self._starts[lines[0]] : self._ends[lines[-1]]]
        return b"".join(self._data[self._starts[line] : self._ends[line]] for line in lines)

    def get_line_ends(self, records: slice) -> Array:
        """Return the offset after each line of `get_bytes(records)`."""
        return np.cumsum((self._ends - self._starts)[self._records[records]])

    def get_lines(self, records: slice = slice(None)) -> list[str]:
        return self.get_bytes(records).decode(self._codec).replace("\ufeff", "").split("\n")[:-1]

    def find_blank_lines(self) -> Array:
        """Return four rows: each blank line's preceding records and lines, length and spaces."""
        if len(self) == len(self._ends):
            return np.empty((4, 0), np.int64)
        lines = np.delete(np.arange(len(self._ends)), self._records)
        starts = self._starts[lines]
        escaped = np.searchsorted(self._escaped_newlines, starts)
        positions = lines - np.arange(len(lines))
        ends, spaces = self._ends[lines], find_byte_offsets(self._data, b" ")
        space_counts = np.searchsorted(spaces, ends) - np.searchsorted(spaces, starts)
        return np.stack([positions, lines + escaped, ends - starts - 1, space_counts])

    @cached_property
    def _escaped_newlines(self) -> Array:
        return find_byte_offsets(self._data, _ESCAPED_NEWLINE)

    def count_lines_before(self, record: int) -> int:
        line = int(self._records[record])
        return line + bisect_left(self._escaped_newlines, self._starts[line])
