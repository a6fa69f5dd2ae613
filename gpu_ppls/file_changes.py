"""Detect that a file has changed while it was read in place."""

import os
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from gpu_ppls.errors import InputError


def _get_version(path: Path) -> tuple[int, ...] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    # A writer can restore the modification time, but not the change time.
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


class FileWatcher:
    """Compares files with their state at its creation."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self.versions = {path: version for path in paths if (version := _get_version(path))}

    def check_unchanged(self) -> None:
        for path, version in self.versions.items():
            if _get_version(path) != version:
                raise InputError(
                    f"{path} changed while it was being read: run again once it is complete, "
                    "or use a copy"
                )


def watch_memory_map(array: object) -> FileWatcher:
    """Watch the file behind a read-only memory map. The owner of a writable one may change it."""
    if isinstance(array, np.memmap) and array.mode == "r" and array.filename:
        return FileWatcher([Path(array.filename)])
    return FileWatcher([])
