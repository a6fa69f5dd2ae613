"""Check the writes to standard output."""

import io
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout

from gpu_ppls.output import open_stream


@contextmanager
def check_stdout_writes() -> Iterator[None]:
    """Raise for each failed write. Python ignores short ones if PYTHONUNBUFFERED is set."""
    original = sys.__stdout__
    if sys.stdout is not original or original is None or original.isatty():
        yield
        return
    original.flush()
    binary = open_stream(original.fileno(), "standard output")
    with (
        io.TextIOWrapper(binary, original.encoding, "backslashreplace") as text,
        redirect_stdout(text),
    ):
        yield
