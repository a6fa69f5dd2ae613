"""Small folds in the coordinates where X'X is diagonal, so that a product with it costs m, not m².

PLS is the same in any orthonormal basis, unless each fold scales the columns its own way. The
price is an error of eps times the largest eigenvalue in every direction, however small the columns
that make it up. So a model counts only if each of its factors is well above that.
"""

import numpy as np

from gpu_ppls.backends.device import Rates
from gpu_ppls.matrix.batch import Batch
from gpu_ppls.matrix.moments import Moments
from gpu_ppls.matrix.problem import is_x_scaled
from gpu_ppls.operators.base import Basis
from gpu_ppls.operators.downdated import DowndatedOperator, SharedGram
from gpu_ppls.operators.workload import LAPACK_FLOPS, Workload
from gpu_ppls.rows import Array

_MIN_RAYLEIGH_QUOTIENT = 1e-6  # t't / r'r, as a fraction of the largest eigenvalue


class Eigenbasis(SharedGram):
    """The eigenvectors of X'X."""

    diagonal: Array

    def __init__(self, columns: Basis, whole: Batch) -> None:
        super().__init__(columns, whole)
        device, total, m = self.shard.device, self.total, self.shard.shape[1]
        with device.use_blas_threads():
            values, V = np.linalg.eigh(device.download(self._XX))
        self._largest = float(values[-1])
        self.diagonal, self._V = device.upload(values), device.upload(V)
        # The loop takes a column's size and mean as measures of its rounding, which all now share.
        squares, mean = total.squares.copy(), total.shift + total.offset
        squares[:, :m] = self._largest
        mean[:, :m] = abs(mean[:, :m]).max()
        offset, YX = device.xp.zeros(mean.shape), total.YX @ self._V
        self.total = Moments(total.weight, total.count, mean, offset, squares, YX)

    def take_rows(self, rows: Array) -> Array:
        Z, m = super().take_rows(rows), len(self._V)
        Z[:, :m] = Z[:, :m] @ self._V
        return Z

    def multiply(self, r: Array) -> Array:
        product: Array = r * self.diagonal
        return product

    def restore_vectors(self, vectors: Array) -> Array:
        return self.shard.device.download(self.shard.device.upload(vectors) @ self._V.T)

    def check_factors(self, R: Array, tt: Array, k: int) -> Array:
        device = self.shard.device
        squares = device.download(device.kernels.sum_squares(R))
        is_clear: Array = np.all(tt > _MIN_RAYLEIGH_QUOTIENT * self._largest * squares, axis=1)
        return is_clear if tt.shape[1] == k else np.zeros(len(R), bool)


class EigenbasisOperator(DowndatedOperator):
    """Each row of a fold needs one product with V, in place of its k products with X'X."""

    @classmethod
    def supports(cls, workload: Workload) -> bool:
        return workload.has_small_folds and not is_x_scaled(workload.scale)

    @classmethod
    def is_promising(cls, tt: Array, P: Array, R: Array, k: int) -> bool:
        # A loading's square, times t't, is at most the largest eigenvalue, and is usually near it.
        largest = (tt * (P**2).sum(axis=1)).max(initial=0)
        is_clear = tt > 2 * _MIN_RAYLEIGH_QUOTIENT * largest * (R**2).sum(axis=1)
        return int(is_clear.sum()) == k

    @classmethod
    def create_basis(cls, columns: Basis, batch: Batch) -> Basis | None:
        return Eigenbasis(columns, batch)

    @classmethod
    def _estimate_product_seconds(cls, workload: Workload, rates: Rates) -> float:
        n, m = workload.n, workload.m
        eigh = 6 * m * m * (m + 600) / LAPACK_FLOPS + 200 * rates.call_seconds
        return eigh + 3 * n * m * m / rates.flops

    @classmethod
    def estimate_bytes(cls, workload: Workload, batch_size: int, runs_loop: bool) -> int:
        """LAPACK's copies and workspace, which lie on the host whatever the device."""
        return 8 * 6 * workload.m**2
