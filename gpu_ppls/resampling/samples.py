"""The values that resamples give for one array, and their statistics."""

import tempfile
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from numbers import Real
from typing import IO

import numpy as np

from gpu_ppls.errors import InputError
from gpu_ppls.output import translate_write_errors
from gpu_ppls.rows import Array, iterate_slices

_MAX_MEMORY_BYTES = 1 << 27  # of one store, beyond which it moves to a temporary file
_CHUNK_ELEMENTS = 1 << 20


@dataclass
class RunningMoments:
    """The mean and the sum of squared deviations of arrays that arrive in groups."""

    count: int = 0
    mean: Array | float = 0.0
    squares: Array | float = 0.0

    def add(self, samples: Array) -> None:
        """Add the arrays along the first axis."""
        mean = samples.mean(axis=0)
        deviations = samples - mean
        self.merge(len(samples), mean, np.einsum("i...,i...->...", deviations, deviations))

    def merge(self, count: int, mean: Array, squares: Array) -> None:
        step, total = mean - self.mean, self.count + count
        self.squares = self.squares + squares + step * step * (self.count * count / total)
        self.mean, self.count = self.mean + step * (count / total), total


class SampleStore:
    """Arrays of one shape (c, d), which stand for their products with a (d, m) `basis`, if any."""

    def __init__(self, basis: Array | None) -> None:
        self.basis, self.numbers = basis, np.empty(0, np.intp)
        self._parts: list[Array] = []
        self._file: IO[bytes] | None = None

    def append(self, numbers: Array, samples: Array) -> None:
        self.numbers, self._shape = np.append(self.numbers, numbers), samples.shape[1:]
        self._parts.append(np.ascontiguousarray(samples))
        if self._file or sum(part.nbytes for part in self._parts) > _MAX_MEMORY_BYTES:
            with translate_write_errors("the resamples to a temporary file in TMPDIR"):
                if not self._file:
                    self._file = tempfile.TemporaryFile()  # noqa: SIM115 - it lives as long as self
                    weakref.finalize(self, self._file.close)
                while self._parts:
                    self._file.write(self._parts.pop(0).data)
                self._file.flush()

    @cached_property
    def values(self) -> Array:
        """(count, c, d), once all have been appended."""
        if self._file:
            return np.memmap(self._file, np.float64, "r", shape=(len(self.numbers), *self._shape))
        parts, self._parts = self._parts, []
        return np.concatenate(parts)

    def __getstate__(self) -> dict[str, object]:
        return {"basis": self.basis, "numbers": self.numbers, "values": np.array(self.values)}

    def restore(self, vectors: slice, columns: slice) -> Array:
        """(count, vectors, columns), in X's own columns."""
        if self.basis is None:
            return np.asarray(self.values[:, vectors, columns])
        values = self.values[:, vectors]
        restored: Array = values.reshape(-1, values.shape[2]) @ self.basis[:, columns]
        return restored.reshape(*values.shape[:2], -1)


class ResampledArray:
    """The coefficients (c = l), weights or loadings (c = k) of every resample, each (m, c)."""

    def __init__(self, stores: list[SampleStore], shape: tuple[int, int]) -> None:
        self._stores, self.shape = stores, shape
        self.count = sum(len(store.numbers) for store in stores)

    @cached_property
    def standard_errors(self) -> Array:
        """(m, c): the standard deviation over the resamples, with the divisor count - 1."""
        squares = np.empty(self.shape[::-1])
        only = self._stores[0]
        if len(self._stores) == 1 and only.basis is not None and self.count > 2 * len(only.basis):
            for vector, row in enumerate(squares):
                # The triangle has the deviations' sums of squares along every direction.
                values = only.values[:, vector]
                triangle = np.linalg.qr(values - values.mean(axis=0), mode="r")
                for columns in iterate_slices(0, len(row), _CHUNK_ELEMENTS // len(triangle)):
                    deviations = triangle @ only.basis[:, columns]
                    row[columns] = np.einsum("ij,ij->j", deviations, deviations)
        else:
            for index, samples in self._iterate_chunks():
                (moments := RunningMoments()).add(samples)
                squares[index] = moments.squares
        errors: Array = np.sqrt(squares / (self.count - 1)).T
        return errors

    def get_confidence_interval(self, level: float = 0.95) -> tuple[Array, Array]:
        """The percentiles (1 - level) / 2 and (1 + level) / 2, each (m, c)."""
        if not (isinstance(level, Real) and 0 < level < 1):
            raise InputError(f"level must be between 0 and 1, such as 0.95, got {level!r}")
        positions = np.array([1 - level, 1 + level]) / 2 * (self.count - 1)
        below = np.minimum(positions.astype(np.intp), self.count - 2)
        bounds = np.empty((*self.shape[::-1], 2))
        for index, samples in self._iterate_chunks():
            # Sorting contiguous rows is several times faster than numpy.quantile.
            ordered = np.moveaxis(samples, 0, -1).copy()
            ordered.sort()
            low = ordered[..., below]
            bounds[index] = low + (ordered[..., below + 1] - low) * (positions - below)
        return bounds[..., 0].T, bounds[..., 1].T

    def to_array(self) -> Array:
        """(count, m, c): every resample's array, in the order of the resamples."""
        array = np.empty((self.count, *self.shape[::-1]))
        numbers = np.concatenate([store.numbers for store in self._stores])
        for (vectors, columns), samples in self._iterate_chunks():
            array[numbers, vectors, columns] = samples
        return array.mT

    def _iterate_chunks(self) -> Iterator[tuple[tuple[slice, slice], Array]]:
        (m, c), width = self.shape, max(_CHUNK_ELEMENTS // self.count, 64)
        for vectors in iterate_slices(0, c, width // m):
            for columns in iterate_slices(0, m, width):
                parts = [store.restore(vectors, columns) for store in self._stores]
                yield (vectors, columns), parts[0] if len(parts) == 1 else np.concatenate(parts)
