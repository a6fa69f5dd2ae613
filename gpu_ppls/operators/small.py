"""`stream` for one model of a small X on the CPU, where calls cost as much as the arithmetic."""

from contextlib import nullcontext
from functools import cached_property

import numpy as np

from gpu_ppls.backends.cpu import CpuDevice
from gpu_ppls.backends.device import Device, Rates
from gpu_ppls.backends.kernels import FactorKernel
from gpu_ppls.matrix.batch import Batch
from gpu_ppls.operators.base import Basis, CovarianceOperator
from gpu_ppls.operators.gram import GramOperator
from gpu_ppls.operators.workload import Workload
from gpu_ppls.rows import Array

_MAX_SIZE_RATIO = 8  # to `small_elements`: for a larger X, calls are a small part of a pass
_MIN_THREADED_ELEMENTS = 1 << 18


class SmallStreamingOperator(CovarianceOperator):
    """It applies X'X as two products with X, and keeps no residual.

    So its factors can be judged in blocks, under the guard that `gram` has.
    """

    method = "stream"
    uses_gram = True
    max_batch_size = 1
    look_ahead = GramOperator.look_ahead

    def __init__(self, basis: Basis, batch: Batch, loop_device: Device) -> None:
        super().__init__(basis, batch, loop_device)
        shard, self._gain = basis.shard, self.problem.x_gain[0, 0]
        (n, m, _), X, self._weights = shard.shape, shard.X, shard.weights
        self._X = X.get_array() if X.layout else X.take_rows(np.arange(n))
        self._mean = self.problem.mean[0, :m]

    @classmethod
    def _has_own_gram(cls, batch: Batch) -> bool:
        return False

    @classmethod
    def supports(cls, workload: Workload) -> bool:
        is_single = not workload.fold_count and workload.rank_count == 1
        return is_single and workload.n * workload.m <= _MAX_SIZE_RATIO * CpuDevice.small_elements

    @classmethod
    def estimate_seconds(cls, workload: Workload, rates: Rates) -> float:
        passes = (workload.k + 1.5) * workload.estimate_sweep_seconds(rates, wakes_threads=False)
        products = 3 * workload.n * workload.m * workload.l / rates.flops
        return passes + products + workload.estimate_loop_seconds(rates)

    @classmethod
    def estimate_sweeps(cls, workload: Workload, batch_size: int) -> float:
        return workload.k + 1

    @classmethod
    def estimate_bytes(cls, workload: Workload, batch_size: int, runs_loop: bool) -> int:
        return 16 * workload.n * workload.m + super().estimate_bytes(
            workload, batch_size, runs_loop
        )

    def bind_factor_kernel(self) -> FactorKernel | None:
        device = self.problem.device
        arguments = (self._X, self._mean, self._gain, self._weights, device.threads)
        return device.kernels.bind_row_factors(*arguments)

    @cached_property
    def _blas_rows(self) -> tuple[Array, Array]:
        """X as BLAS can read it, and the mean that is left in it."""
        X = self._X
        if X.dtype == np.float64 and X.flags.forc and self.problem.is_near_zero():
            return X, self._mean
        return np.subtract(X, self._mean, dtype=np.float64), np.zeros(len(self._mean))

    def multiply(self, r: Array) -> tuple[Array, Array]:
        (X, mean), r, device = self._blas_rows, r[0, 0] * self._gain, self.problem.device
        with device.use_blas_threads() if X.size > _MIN_THREADED_ELEMENTS else nullcontext():
            t = X.dot(r) - mean.dot(r)
            weighted = t if self._weights is None else t * self._weights
            Xt = weighted.dot(X) - weighted.sum() * mean
        return Xt * self.problem.x_gain, weighted.dot(t)[None, None, None]
