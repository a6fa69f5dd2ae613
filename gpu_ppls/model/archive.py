"""Checked reading of the `.npz` archives that hold models and surveys."""

import os
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from gpu_ppls.errors import InputError
from gpu_ppls.rows import Array

# Files are written without compression, so one that unpacks to far more was not written here.
_MAX_UNPACKED_RATIO = 100
_SMALL_BYTES = 1 << 26


@contextmanager
def open_archive(path: str | os.PathLike[str]) -> Iterator[Any]:
    """Open a model or survey file. Errors in reading or parsing it become an `InputError`."""
    try:
        with open(path, "rb") as stream, np.lib.npyio.NpzFile(stream) as file:
            assert file.zip is not None
            unpacked = sum(member.file_size for member in file.zip.infolist())
            if unpacked > max(_MAX_UNPACKED_RATIO * os.path.getsize(path), _SMALL_BYTES):
                raise ValueError(f"it unpacks to over {_MAX_UNPACKED_RATIO} times its size")
            yield file
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from None
    except (
        ArithmeticError,
        AttributeError,
        EOFError,
        LookupError,
        MemoryError,
        RuntimeError,
        TypeError,
        ValueError,
        zipfile.BadZipFile,
        zlib.error,
    ) as error:
        raise InputError(f"{path} is damaged, or is not a gpu-ppls model: {error}") from None


class ArrayReader:
    """Reads float arrays, and raises `ValueError` if their shapes disagree.

    A shape has one letter per axis. Axes with the same letter have the same size, and ? is any.
    """

    def __init__(self, arrays: Mapping[str, Array]) -> None:
        self._arrays = arrays
        self.sizes: dict[str, int] = {"2": 2}

    def read(self, name: str, shape: str, allow_nan: bool = False) -> Array:
        array = self._arrays[name]
        is_float = array.dtype.kind == "f" and array.ndim == len(shape)
        if not (is_float and (np.isfinite(array) | (allow_nan & np.isnan(array))).all()):
            raise ValueError(f"{name} does not hold the expected numbers")
        for letter, size in zip(shape, array.shape, strict=True):
            if letter != "?" and self.sizes.setdefault(letter, size) != size:
                raise ValueError(f"the shape of {name} does not match the other arrays")
        return array

    def read_optional(self, name: str, shape: str, allow_nan: bool = False) -> Array | None:
        return self.read(name, shape, allow_nan) if name in self._arrays else None

    def check_names(self, names: Any, letter: str) -> None:
        """Require one string for each index of the axis `letter`."""
        if len(names) != self.sizes[letter] or not all(isinstance(name, str) for name in names):
            raise ValueError("its names do not match its arrays")
