"""The n×n factor of X X' as a `DataMatrix`, whose products skip the zeros above its diagonal."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Self

import numpy as np

from gpu_ppls.matrix.data_matrix import DataMatrix
from gpu_ppls.rows import Array, RowSource, iterate_slices

_BAND_WIDTH = 128
_MIN_THREADED_FLOPS = 1 << 23


class TriangularMatrix(DataMatrix):
    """Consecutive rows of a lower triangle, some of which may repeat earlier ones.

    Its rows are already centred nearly enough for the means to be subtracted from the products,
    so the products that take a batch require a shift of zero.
    """

    needs_shift = False
    _widths: Array  # (n,), ascending: the columns from here on are zero in this row

    @classmethod
    def create(cls, other: DataMatrix, L: Array, widths: Array) -> Self:
        """`L`, a host array, on the device of `other`."""
        matrix = cls.wrap(other.replace_source(other.device.upload(L)))
        matrix._widths = np.maximum.accumulate(widths)
        return matrix

    def replace_source(self, source: RowSource) -> DataMatrix:  # type: ignore[override]
        return DataMatrix.wrap(self).replace_source(source)

    def _use_threads(self, vector_count: int) -> AbstractContextManager[object]:
        is_large = vector_count * self.shape[0] * self.shape[1] > _MIN_THREADED_FLOPS
        return self.device.use_blas_threads() if is_large else nullcontext()

    def _split_bands(self, size: int) -> list[slice]:
        """A GPU gains less from the zeros than the launches would cost."""
        return list(iterate_slices(0, size, size if self.device.gpu_id else _BAND_WIDTH))

    def _multiply_columns(self, U: Array, L: Array, out: Array) -> None:
        """out = U'L, for a matrix with these zeros."""
        xp = self.device.xp
        for columns in self._split_bands(self.shape[1]):
            first = int(np.searchsorted(self._widths, columns.start, side="right"))
            xp.matmul(U[first:].T, L[first:, columns], out=out[:, columns])

    def compute_weighted_sums(
        self, shift: Array, W: Array, get_vectors: Callable[[slice], Array], shape: tuple[int, ...]
    ) -> list[Array]:
        L, xp, (n, m) = self.get_array(), self.device.xp, self.shape
        if len(shape) > 2 or not n:
            return super().compute_weighted_sums(shift, W, get_vectors, shape)
        U = get_vectors(slice(0, n))
        products, squares = xp.empty((U.shape[1], m)), xp.empty(shape)
        with self._use_threads(len(products)):
            self._multiply_columns(U, L, products)
            self._multiply_columns(W, L * L, squares)
        return [products, squares]

    def sweep_batch(
        self, shift: Array, R: Array, weigh: Callable[[slice, Array, Array], Array]
    ) -> Array:
        L, xp, n = self.get_array(), self.device.xp, self.shape[0]
        if not n:
            return super().sweep_batch(shift, R, weigh)
        self._poll()
        sums: Array = xp.empty(R.size + 2 * len(R))
        products, totals = sums[: R.size].reshape(R.shape), sums[R.size :].reshape(2, -1)
        totals[...], T = 0, xp.empty((n, len(R)))
        with self._use_threads(len(R)):
            for rows in self._split_bands(n):
                width = int(self._widths[rows.stop - 1])
                xp.matmul(L[rows, :width], R[:, :width].T, out=T[rows])
            self._multiply_columns(weigh(slice(0, n), T, totals), L, products)
        return sums
