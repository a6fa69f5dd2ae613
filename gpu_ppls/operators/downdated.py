"""Many small folds, as in leave-one-out: all share one X'X, and each subtracts its own rows."""

import numpy as np

from gpu_ppls.backends.device import Device, Rates
from gpu_ppls.backends.kernels import FactorKernel
from gpu_ppls.matrix.batch import Batch
from gpu_ppls.matrix.moments import Moments
from gpu_ppls.matrix.problem import Problem, standardize_moments
from gpu_ppls.operators.base import Basis, CovarianceOperator
from gpu_ppls.operators.gram import GramOperator
from gpu_ppls.operators.workload import Workload
from gpu_ppls.rows import Array

_MAX_FRACTION = 0.75  # subtracting more of any column's squares would cancel digits
_ROW_BYTES, _FACTOR_BYTES = 400, 16  # moved for each element of X


class SharedGram(Basis):
    """The moments of all rows, which every fold starts from."""

    diagonal: Array | None = None  # of X'X, in coordinates where that is all of it

    def __init__(self, columns: Basis, whole: Batch) -> None:
        super().__init__(columns.shard, columns.scale)
        self.total = total = columns.get_moments(whole, with_gram=True)
        self._shift, self._offset, self._XX = total.shift, total.offset, total.XX[0]

    def take_rows(self, rows: Array) -> Array:
        """These local rows of X and Y, centred."""
        Z: Array = (self.shard.take_rows(rows) - self._shift) - self._offset
        return Z

    def multiply(self, r: Array) -> Array:
        """(B, 1, m) times X'X."""
        product: Array = (r[:, 0] @ self._XX)[:, None]
        return product

    def check_factors(self, R: Array, tt: Array, k: int) -> Array:
        """Which models these coordinates resolve."""
        return np.ones(len(R), bool)


class DowndatedOperator(CovarianceOperator):
    """A batch's folds are equally long, and lie on this rank: `held_out` is (B, h)."""

    method = "gram"
    uses_gram = True
    look_ahead = GramOperator.look_ahead

    def _create_problem(self, basis: Basis, batch: Batch, loop_device: Device) -> Problem:
        assert isinstance(basis, SharedGram) and isinstance(batch.held_out, np.ndarray)
        shard, total, rows = basis.shard, basis.total, batch.held_out
        device, xp, (_, m, l), (B, h) = shard.device, shard.device.xp, shard.shape, rows.shape
        Z = basis.take_rows(rows.reshape(-1)).reshape(B, h, m + l)
        weights = np.ones((B, h)) if shard.host_weights is None else shard.host_weights[rows]
        is_light = weights.sum(axis=1) <= _MAX_FRACTION * total.weight
        self.weights = weights = weights * is_light[:, None]  # on the host
        weight, row_weights = total.weight - weights.sum(axis=1), device.upload(weights)

        # A'A is what a fold adds to the total: its own squares, and the move of the mean.
        moved = (row_weights[:, None] @ Z) / device.upload(weight[:, None, None])
        stretch = 1 / (1 + np.sqrt(total.weight / weight))
        A = (Z + moved * device.upload(stretch[:, None, None])) * xp.sqrt(row_weights)[:, :, None]
        removed = device.kernels.sum_squares(A.mT)
        is_small: Array = xp.all(removed <= _MAX_FRACTION * total.squares, axis=1)
        A *= is_small[:, None, None]
        self._basis, self._A = basis, xp.ascontiguousarray(A[:, :, :m])
        self._is_valid = is_light & device.download(is_small)
        self.take_rows = basis.take_rows
        self.moved = moved  # (B, 1, m + l): all rows' mean less each model's
        self.held_out = Z + moved  # (B, h, m + l), centred on each model's training rows
        count = total.count - np.count_nonzero(weights, axis=1)
        offset, squares = total.offset - moved[:, 0], total.squares - removed * is_small[:, None]
        YX = total.YX - A[:, :, m:].mT @ self._A
        moments = Moments(weight, count, total.shift, offset, squares, YX)
        problem = standardize_moments(moments, basis.scale, device)
        self._gain = problem.x_gain if (problem.x_gain != 1).any() else None
        return problem

    @classmethod
    def supports(cls, workload: Workload) -> bool:
        return workload.has_small_folds

    @classmethod
    def is_promising(cls, tt: Array, P: Array, R: Array, k: int) -> bool:
        """Whether folds that resemble this model on all rows are worth trying."""
        return True

    @classmethod
    def create_basis(cls, columns: Basis, batch: Batch) -> Basis | None:
        return SharedGram(columns, batch)

    @classmethod
    def estimate_seconds(cls, workload: Workload, rates: Rates) -> float:
        n, m, k = workload.n, workload.m, workload.k
        whole = workload._replace(fold_count=0)
        rows = n * m * (_ROW_BYTES + _FACTOR_BYTES * k) / rates.memory_bytes
        products = cls._estimate_product_seconds(workload, rates)
        loop = workload.estimate_loop_seconds(rates) * workload.n / workload.total_rows
        return GramOperator.estimate_seconds(whole, rates) + rows + products + loop

    @classmethod
    def _estimate_product_seconds(cls, workload: Workload, rates: Rates) -> float:
        local_fold_count = workload.fold_count * workload.n / workload.total_rows
        return local_fold_count * workload.k * 3 * workload.m**2 / rates.flops

    @classmethod
    def estimate_sweeps(cls, workload: Workload, batch_size: int) -> float:
        return 0

    def check_factors(self, R: Array, tt: Array, k: int) -> Array:
        """Which models are exact. `tt` is on the host, and 0 for absent factors."""
        is_exact: Array = self._is_valid & self._basis.check_factors(R, tt, k)
        return is_exact

    def bind_factor_kernel(self) -> FactorKernel | None:
        if self._basis.diagonal is None or self._gain is not None:
            return None
        return self.problem.device.kernels.bind_gram_factors(
            self._basis.diagonal[None, None], self._A
        )

    def multiply(self, r: Array) -> tuple[Array, Array]:
        kernels, gain = self.problem.device.kernels, self._gain
        unscaled = r if gain is None else r * gain
        Xt, overlap = self._basis.multiply(unscaled), kernels.compute_inner(self._A, unscaled)
        Xt -= overlap * self._A if overlap.shape[1] == 1 else overlap.mT @ self._A
        if gain is not None:
            Xt *= gain
        return Xt, kernels.compute_inner(Xt, r)
