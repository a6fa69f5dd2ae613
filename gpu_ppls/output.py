"""Write a file so that an earlier one stays whole until the new one is."""

import io
import os
import re
import stat
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from gpu_ppls.errors import InputError, PplsError

_FORMATS = {".csv", ".gz", ".h5", ".html", ".mat", ".npy", ".npz", ".parquet", ".pdf", ".xlsx"}
_DESCRIPTOR_PATH = re.compile(r"/(?:dev|proc/(\d+)(?:/task/\d+)?)/fd/(\d+)")
_MAX_SYMLINKS = 40


@contextmanager
def translate_write_errors(title: object) -> Iterator[None]:
    """Name the output in the error. A broken pipe is not a failure to report."""
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise PplsError(f"cannot write {title}: {error.strerror or error}") from error


class _SequentialFile(io.FileIO):
    title: object

    def seekable(self) -> bool:
        """In append mode, zipfile's second write of a header would land at the end."""
        return False

    def write(self, data: Any) -> int:
        with translate_write_errors(self.title):
            return super().write(data)


def open_stream(target: int | Path, title: object) -> io.BufferedWriter:
    """Write to a descriptor, or append to a path. Unlike a raw stream, it retries short writes."""
    is_path = isinstance(target, Path)
    with translate_write_errors(title):
        raw = _SequentialFile(target, "a" if is_path else "w", closefd=is_path)
    raw.title = title
    return io.BufferedWriter(raw)


def _find_stream(path: Path) -> int | Path | None:
    """The descriptor, device or pipe that `path` names, which must never be replaced."""
    link = path
    for _ in range(_MAX_SYMLINKS):
        if match := _DESCRIPTOR_PATH.fullmatch(f"{link.parent.resolve()}/{link.name}"):
            return int(match[2]) if match[1] in (None, str(os.getpid())) else path
        if not link.is_symlink():
            break
        link = link.parent / link.readlink()
    return path if path.exists() and not path.is_file() and not path.is_dir() else None


def _draft_of(target: Path) -> Path:
    return target.with_name(f".{target.name[:100]}.{os.urandom(4).hex()}.part")


def _is_directory_input(path: Path, directory: Path) -> bool:
    """Whether `path` is a file of the type that most files in `directory` have."""
    if not (path.is_file() and path.resolve().parent.samefile(directory)):
        return False
    counts = Counter(member.suffix.lower() for member in directory.iterdir())
    return path.suffix != ".npz" and counts[path.suffix.lower()] == max(counts.values())


def check_output(path: Path, inputs: Iterable[Path] = (), suffix: str | None = None) -> None:
    """Refuse, before any work is done, a path that cannot be written or that names an input.

    `suffix` is that of the format to be written, which the path must not contradict.
    """
    try:
        if path.is_dir():
            raise InputError(f"cannot write {path}: it is a directory")
        for source in inputs:
            if path.is_file() and source.exists() and path.samefile(source):
                raise InputError(f"the output {path} would replace the input {source}")
            if source.is_dir() and _is_directory_input(path, source):
                raise InputError(f"the output {path} would replace an input in {source}")
        if (stream := _find_stream(path)) is not None:
            if isinstance(stream, int):
                os.fstat(stream)  # if it is closed, a file opened later would get its number
            return
        if suffix and path.suffix.lower() in _FORMATS - {suffix}:
            raise InputError(f"{path} would hold another format than it says: end it in {suffix}")
        if path.exists() and not os.access(path, os.W_OK):
            raise InputError(f"cannot write {path}: it is read-only")
        probe = _draft_of(path.resolve())
        probe.touch(exist_ok=False)
        probe.unlink()
    except FileNotFoundError:
        raise InputError(f"cannot write {path}: there is no directory {path.parent}") from None
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None


@contextmanager
def open_atomic_writer(path: Path) -> Iterator[BinaryIO]:
    """A stream whose bytes become the file at `path` once the block has ended without an error."""
    check_output(path)
    if (existing := _find_stream(path)) is not None:
        with open_stream(existing, path) as stream:
            yield stream
        return
    target = path.resolve()
    draft = _draft_of(target)
    try:
        with translate_write_errors(path):
            with draft.open("xb") as stream:
                yield stream
                stream.flush()
                os.fsync(stream.fileno())
            if target.exists():
                draft.chmod(stat.S_IMODE(target.stat().st_mode))
            draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
