"""Collect the coefficients of refits, for the jackknife and the bootstrap."""

from typing import NamedTuple

import numpy as np

from gpu_ppls.operators import Basis, RowSpace
from gpu_ppls.pls.solution import Solution
from gpu_ppls.resampling.fitted import FittedBatch
from gpu_ppls.resampling.samples import ResampledArray, RunningMoments, SampleStore
from gpu_ppls.rows import Array, iterate_slices

_MAX_RESTORED_ELEMENTS = 1 << 22


class Vectors(NamedTuple):
    """Of B models, on the host and in the coordinates of their basis."""

    numbers: Array  # (B,)
    coefficients: Array  # (B, l, d)
    factors: Array  # (B, 2, k, d): W and P, where k may be 0


def _download_vectors(fitted: FittedBatch, k: int) -> Vectors:
    """With k factors, of which the absent ones are zero."""
    device, is_counted = fitted.shard.device, fitted.totals.is_counted
    assert fitted.W is not None
    C, W, P = device.download_all(
        fitted.compute_coefficients(), fitted.W[:, :k], fitted.arrays.P[:, :k]
    )
    factors, is_present = np.zeros((len(C), 2, k, C.shape[2])), fitted.totals.tt[:, :k, None] > 0
    factors[:, 0, : W.shape[1]], factors[:, 1, : W.shape[1]] = np.where(is_present, W, 0), P
    return Vectors(np.array(fitted.batch.models)[is_counted], C[is_counted], factors[is_counted])


def _gather_vectors(results: list[Vectors], basis: Basis) -> list[Vectors]:
    """Collective: all ranks' vectors as one part, since each part costs a read of X; or none."""
    parts = [
        each for own in basis.shard.comm.allgather(results) for each in own if len(each.numbers)
    ]
    return [Vectors(*map(np.concatenate, zip(*parts, strict=True)))] if parts else []


def _restore(vectors: Array, basis: Basis) -> Array:
    """Collective: (..., d) to (..., m), on the host."""
    if not vectors.size:
        return vectors
    restored = basis.restore_vectors(vectors.reshape(-1, vectors.shape[-1]))
    return restored.reshape(*vectors.shape[:-1], restored.shape[1])


class JackknifeCollector:
    """Keeps only the coefficients' mean and squares."""

    reads_rows = False

    def __init__(self, shape: tuple[int, int], is_used: Array) -> None:
        """`is_used` marks the folds that count."""
        self.moments, self._step = RunningMoments(), _MAX_RESTORED_ELEMENTS // (shape[0] * shape[1])
        self._is_used = is_used

    def measure(self, fitted: FittedBatch) -> Vectors:
        vectors = _download_vectors(fitted, 0)
        return Vectors(*(array[self._is_used[vectors.numbers]] for array in vectors))

    def collect(self, results: list[Vectors], basis: Basis, whole: Solution | None) -> None:
        for _, coefficients, _ in _gather_vectors(results, basis):
            for part in iterate_slices(0, len(coefficients), self._step):
                self.moments.add(_restore(coefficients[part], basis) * basis.get_gain())


class BootstrapCollector:
    """Keeps each resample's coefficients and, with `k` above 0, its weights and loadings."""

    reads_rows = False

    def __init__(self, count: int, shape: tuple[int, int], k: int) -> None:
        self._count, self._shape, self._k = count, shape, k
        # For the coefficients, weights and loadings. In the row space they take n numbers, not m.
        self._stores: dict[Basis | None, list[SampleStore]] = {}

    def measure(self, fitted: FittedBatch) -> Vectors:
        return _download_vectors(fitted, self._k)

    def collect(self, results: list[Vectors], basis: Basis, whole: Solution | None) -> None:
        for numbers, C, factors in _gather_vectors(results, basis):
            assert whole is not None
            # Its matrix costs as much as restoring d vectors, and only a shared basis repays that.
            vector_count = self._count * (C.shape[1] + 2 * self._k)
            is_shared = isinstance(basis, RowSpace) and len(numbers) > 1
            key = basis if is_shared and vector_count > C.shape[2] else None
            if key not in self._stores:
                self._stores[key] = self._create_stores(key)
            stores, W = self._stores[key], whole.W[: self._k]
            if stores[1].basis is None:
                C, factors = _restore(C, basis) * basis.get_gain(), _restore(factors, basis)
            else:
                W = W @ stores[1].basis.T
            stores[0].append(numbers, C)
            if self._k:
                factors = factors[:, :, : whole.k]
                factors *= np.where(np.vecdot(factors[:, 0], W) < 0, -1, 1)[:, None, :, None]
                stores[1].append(numbers, factors[:, 0])
                stores[2].append(numbers, factors[:, 1])

    def _create_stores(self, basis: Basis | None) -> list[SampleStore]:
        if basis is None:
            return [SampleStore(None) for _ in range(3)]
        matrix, gain = basis.restore_vectors(np.eye(basis.shard.shape[1])), basis.get_gain()
        unscaled = matrix if np.isin(gain, (0, 1)).all() else matrix * gain
        return [SampleStore(unscaled), SampleStore(matrix), SampleStore(matrix)]

    def finish(self, whole: Solution) -> list[ResampledArray]:
        """The coefficients, and then the weights and loadings if they were kept."""
        shapes = [self._shape, *[(self._shape[0], whole.k)] * (2 if self._k else 0)]
        return [
            ResampledArray([stores[index] for stores in self._stores.values()], shape)
            for index, shape in enumerate(shapes)
        ]
