"""Read a text file in blocks of whole lines, for random access to ranges of rows."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import BinaryIO, cast

import numpy as np

from gpu_ppls.errors import InputError
from gpu_ppls.io import limits
from gpu_ppls.io.errors import translate_read_errors
from gpu_ppls.io.text_blocks import TextBlock
from gpu_ppls.memory import format_bytes

BLOCK_BYTES = 1 << 19


class TextFile:
    """A file with one encoding: the one given, or else ftfy's for its first non-ASCII block."""

    def __init__(self, path: Path, encoding: str | None) -> None:
        self.path, self._encoding, self._is_explicit = path, encoding, encoding is not None
        with self._open_decompressed() as stream:
            start = stream.read(2)
        if not encoding and start in (b"\xff\xfe", b"\xfe\xff"):
            self._encoding = "utf-16"
        # Blocks are split as bytes, which needs single-byte separators and digits.
        self._is_transcoded = b"0,".decode(self._encoding or "ascii", "replace") != "0,"

    @property
    def codec(self) -> str:
        """The encoding of the bytes that `open_bytes` gives."""
        return "utf-8" if not self._encoding or self._is_transcoded else self._encoding

    def describe_encoding(self) -> list[str]:
        """Return a note if the encoding is a guess that could be wrong."""
        if self._is_explicit or self.codec.startswith("utf"):
            return []
        name = self.codec.removeprefix("sloppy-")
        return [f"{self.path} was read as {name}: if its text looks wrong, give --encoding"]

    @contextmanager
    def _open_decompressed(self) -> Iterator[BinaryIO]:
        opener = import_module("isal.igzip").open if self.path.suffix.lower() == ".gz" else open
        with translate_read_errors(str(self.path), "text"), opener(self.path, "rb") as stream:
            yield cast(BinaryIO, stream)

    @contextmanager
    def open_bytes(self) -> Iterator[BinaryIO]:
        # glibc keeps twice as much spare heap as the largest array it has freed. Without this one,
        # it would release the pages of each block's arrays, and fault them in again for the next.
        np.empty(16 * BLOCK_BYTES, np.uint8)
        if self.codec.startswith("sloppy-"):
            import_module("ftfy.bad_codecs")  # registers it on the ranks that did not guess it
        with self._open_decompressed() as stream:
            if self._encoding and self._is_transcoded:
                raw = stream.read(limits.MAX_IN_MEMORY_BYTES + 1)
                limits.check_in_memory_size(str(self.path), len(raw), f"{self._encoding} text")
                stream = io.BytesIO(raw.decode(self._encoding).encode())
            yield stream

    def _check_block(self, raw: bytes, line: int) -> TextBlock:
        """Return the block that starts at `line`, once it is known to decode."""
        if not raw.isascii():
            if not self._encoding:
                from ftfy import guess_bytes

                self._encoding = guess_bytes(raw)[1].removesuffix("-variants")
            try:
                raw.decode(self.codec)
            except UnicodeDecodeError as error:
                line += raw.count(b"\n", 0, error.start)
                raise InputError(
                    f"{self.path}, line {line} is not {self.codec} text: name the file's encoding "
                    "with --encoding, such as cp1252, cp1251 or shift_jis"
                ) from None
        return TextBlock(raw, self.codec)

    def iterate_blocks(self) -> Iterator[TextBlock]:
        """Yield the file's blocks in order."""
        path = self.path
        compressed, decompressed, line = path.stat().st_size, 0, 1
        with self.open_bytes() as stream:
            while raw := stream.read(BLOCK_BYTES):
                raw += stream.readline(limits.MAX_LINE_BYTES)
                if (zero := raw.find(0)) >= 0:
                    line += raw.count(b"\n", 0, zero)
                    raise InputError(
                        f"{path}, line {line} has a NUL byte, so it is not text: save it as CSV, "
                        "give it its format's extension (.xlsx, .npy, .npz, .parquet, .h5, .mat, "
                        ".gz), or name its encoding with --encoding"
                    )
                while (
                    len(raw) <= limits.MAX_LINE_BYTES
                    and (block := self._check_block(raw, line)).ends_in_quotes
                ):
                    more = stream.read(len(raw)) + stream.readline(limits.MAX_LINE_BYTES)
                    if not more:
                        opening = raw.count(b"\n", 0, raw.rfind(b'"'))
                        raise InputError(f"{path}, line {line + opening}: a quote is never closed")
                    raw += more
                if len(raw) > limits.MAX_LINE_BYTES:
                    raise InputError(
                        f"{path} has a line or a quoted cell past the limit of "
                        f"{format_bytes(limits.MAX_LINE_BYTES)}, from line {line} on"
                    )
                decompressed += len(raw)
                if path.suffix.lower() == ".gz":
                    limits.check_decompressed_size(str(path), compressed, decompressed)
                line += block.line_count
                yield block
