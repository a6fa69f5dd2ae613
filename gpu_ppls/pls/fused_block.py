"""Replacements for `loop._make_block`, on a device that has kernels for the loop's arithmetic."""

from collections.abc import Callable

import numpy as np

from gpu_ppls.backends.device import Device
from gpu_ppls.backends.kernels import FactorKernel
from gpu_ppls.operators import CovarianceOperator
from gpu_ppls.pls.covariance import CrossCovariance
from gpu_ppls.pls.factors import Factors
from gpu_ppls.pls.stopping import StoppingCriterion
from gpu_ppls.progress import annotate
from gpu_ppls.rows import Array

_MIN_BLOCK_SIZE = 24  # blocks then double, so a model that ends early wastes at most half
_MAX_RESPONSES = 16  # with more, BLAS and LAPACK are faster


def bind_fused_block(
    operator: CovarianceOperator, factors: Factors, criterion: StoppingCriterion, dpls: bool
) -> Callable[[], None] | None:
    """A function that makes the next block of factors, or None."""
    if factors.Q.shape[2] > (1 if dpls else _MAX_RESPONSES) or criterion.projection_count > 1:
        return None
    if kernel := operator.bind_factor_kernel():
        return _bind_block_kernel(kernel, operator, factors, criterion)
    if steps := operator.problem.device.kernels.get_factor_steps():
        return _FusedCrossCovariance(operator, factors, criterion, *steps).make_block
    return None


def _run_kernel(
    kernel: FactorKernel, device: Device, S: Array, read_count: int, *arguments: object
) -> None:
    """Divide the models among threads. Each reads about `read_count` vectors for each response."""
    device.map_ranges(
        lambda models: kernel(S, *arguments, models.start, models.stop),
        len(S),
        S[0].size * read_count,
    )


def _bind_block_kernel(
    kernel: FactorKernel,
    operator: CovarianceOperator,
    factors: Factors,
    criterion: StoppingCriterion,
) -> Callable[[], None]:
    """One call makes a whole block, with the operator's products."""
    S, (B, k, l) = np.ascontiguousarray(operator.problem.scale_products()), factors.Q.shape
    products, device = np.empty((B, k, 1 + l)), operator.problem.device

    def make_block() -> None:
        start, first_S = factors.count, S.copy()
        factors.count = stop = start + min(criterion.remaining_count, max(start, _MIN_BLOCK_SIZE))
        read_count = (stop - start) * (stop + S.shape[2] // l)
        _run_kernel(kernel, device, S, read_count, factors.vectors, products, start, stop)
        tt, tF = products[:, start:stop, :1], products[:, start:stop, 1:]
        np.divide(tF, tt, out=factors.Q[:, start:stop])

        def get_S(index: int) -> Array:
            count = start + index + 1
            deflated = first_S - tF[:, : index + 1].mT @ factors.P[:, start:count]
            return factors.orthogonalize(deflated, count)

        criterion.record(tt.mT, tF.mT, get_S)

    return make_block


class _FusedCrossCovariance(CrossCovariance):
    """Two calls make each factor, and the operator's product comes between them."""

    def __init__(
        self,
        operator: CovarianceOperator,
        factors: Factors,
        criterion: StoppingCriterion,
        *steps: FactorKernel,
    ) -> None:
        super().__init__(operator, factors, criterion, dpls=False)
        self._start_kernel, self._finish_kernel = steps

    def make_block(self) -> None:
        for _ in range(self.prepare_block()):
            with annotate("factor"):
                self._make_factor()

    def _make_factor(self) -> None:
        operator, factors, device = self._operator, self._factors, self._device
        a, (B, l, _) = factors.count, self._S.shape
        _, r, p, q = factors.append()
        S = np.ascontiguousarray(self._projected)
        _run_kernel(self._start_kernel, device, S, 4, factors.vectors, a, self.is_bidiagonal)
        Xt, tt = operator.multiply(r)
        S, products = np.ascontiguousarray(operator.refresh(self._S)), np.empty((B, 1 + l, 1))
        products[:, :1], new_S = tt, np.empty(S.shape)
        arguments = (factors.vectors, a, np.ascontiguousarray(Xt), products[:, :, 0], new_S)
        _run_kernel(self._finish_kernel, device, S, a + 4, *arguments)
        self._S = self._projected = new_S
        np.divide(tF := products[:, 1:], tt, out=q)
        operator.deflate(p, q)
        self._criterion.record(products[:, :1], tF, lambda _: new_S)
