"""`gram`: every factor from X'X, with no further read or exchange."""

from contextlib import nullcontext

from gpu_ppls.backends.device import Device, Rates
from gpu_ppls.backends.kernels import MIN_GRAM_ROWS, FactorKernel
from gpu_ppls.matrix.batch import Batch, WeightedBatch
from gpu_ppls.matrix.moments import MAX_FEW_RESPONSES
from gpu_ppls.operators.base import Basis, CovarianceOperator
from gpu_ppls.operators.workload import Workload
from gpu_ppls.rows import Array

_MIN_THREADED_ELEMENTS = 1 << 19  # of X'X, from which a product with it repays BLAS's threads
_MAX_SHARED_FUSED_ELEMENTS = 1 << 12  # a larger X'X that models share is better used by BLAS
_COLUMNS_PER_SWEEP = 250
_SETUP_BYTES, _FOLD_BYTES, _PRODUCT_BYTES = 300, 200, 10  # moved for each element of X'X
_PERMUTATION_BYTES, _COUNT_BYTES = 300, 300  # for each row and model
_PAIR_BYTES = 40  # for each product of two columns in a row


class GramOperator(CovarianceOperator):
    """Each model has its own X'X, unless it is one of a family of permutations."""

    method = "gram"
    memory_advice = "for X'X and its working copies, and {free} is free: use method auto or stream"
    uses_gram = True
    look_ahead = 10

    def __init__(self, basis: Basis, batch: Batch, loop_device: Device) -> None:
        super().__init__(basis, batch, loop_device)
        # The rows of Y'X follow each X'X. Leaving them there saves a copy.
        products, gain = self.problem.moments.products, self.problem.x_gain
        if isinstance(batch, WeightedBatch) and batch.family:
            products, gain = basis.get_moments(batch.family, with_gram=True).products, gain[:1]
            if loop_device is not basis.shard.device:
                products = basis.shard.device.download(products)
        m = products.shape[2]
        if loop_device.gpu_id or (gain != 1).any():  # on a GPU the test would cost more
            products = products[:, :m] * gain
            products *= gain.mT
        self._products = loop_device.xp.ascontiguousarray(products)
        self._XX = self._products[:, :m]

    @classmethod
    def estimate_seconds(cls, workload: Workload, rates: Rates) -> float:
        n, m, l, k, B = workload.n, workload.m, workload.l, workload.k, workload.fold_count
        elements, loop = (m + 1) * (m + 1 + l), workload.estimate_loop_seconds(rates)
        if workload.family_size > 1:
            family, family_count = workload.split_families()
            products = B * (2.5 * m * (2 * n * l + k * m * workload.loop_share)) / rates.flops
            by_row = B * n * l * _PERMUTATION_BYTES / rates.memory_bytes
            single = cls.estimate_seconds(family._replace(fold_count=0, family_size=1), rates)
            return family_count * single + products + by_row + loop
        moved = elements * (_SETUP_BYTES + _FOLD_BYTES * B + _PRODUCT_BYTES * k * (B + 1))
        seconds = workload.estimate_gram_seconds(rates)
        if workload.has_counts and B:
            seconds = 2.5 * B * n * elements / rates.flops
            moved += n * (
                B * _COUNT_BYTES + (1 + B // workload.max_batch_size) * m * m * _PAIR_BYTES
            )
        return seconds + moved / rates.memory_bytes + loop

    @classmethod
    def estimate_bytes(cls, workload: Workload, batch_size: int, runs_loop: bool) -> int:
        m, l = workload.m, workload.l
        width = m + min(l, MAX_FEW_RESPONSES) + 1
        is_single = batch_size == 1 or workload.family_size > 1
        copy_count = 3 if is_single else 5 * (batch_size + 1) + 64 * workload.has_counts
        own = 8 * width * (MIN_GRAM_ROWS + (m + l + 1) * copy_count)
        return own + super().estimate_bytes(workload, batch_size, runs_loop)

    @classmethod
    def estimate_sweeps(cls, workload: Workload, batch_size: int) -> float:
        return 0 if workload.has_counts else 1 + workload.m / _COLUMNS_PER_SWEEP

    def bind_factor_kernel(self) -> FactorKernel | None:
        if len(self._XX) < len(self.problem.mean) and self._XX.size > _MAX_SHARED_FUSED_ELEMENTS:
            return None
        return self.problem.device.kernels.bind_gram_factors(self._products)

    def multiply(self, r: Array) -> tuple[Array, Array]:
        device, is_large = self.problem.device, r.shape[2] ** 2 > _MIN_THREADED_ELEMENTS
        with device.use_blas_threads() if is_large else nullcontext():
            Xt = r @ self._XX if len(self._XX) == len(r) else (r[:, 0] @ self._XX[0])[:, None]
        return Xt, device.kernels.compute_inner(Xt, r)
