"""Turn the failures of the libraries that read files into one-line errors."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

from gpu_ppls.errors import InputError, PplsError, install_hint


@contextmanager
def translate_read_errors(title: str, format_name: str) -> Iterator[None]:
    try:
        yield
    except (PplsError, MemoryError):
        raise
    except Exception as error:
        reason = " ".join(str(getattr(error, "strerror", None) or error).split())[:200]
        raise InputError(f"{title} cannot be read as {format_name}: {reason}") from error


def check_regular_file(path: Path) -> None:
    if not path.is_file():
        kind = "a directory: name the files in it" if path.is_dir() else "a pipe or a device"
        raise InputError(f"{path} is {kind}" if path.exists() else f"{path} does not exist")


def import_optional(module: str, extra: str, title: str) -> Any:
    try:
        return import_module(module)
    except ImportError as error:
        raise InputError(f"to read {title}, {install_hint(extra)}") from error
