"""Wide X in n columns: with Z Z' = L L', the rows of L are those of Z in other coordinates.

PLS does not depend on the coordinates, so L gives the same scores and PRESS. Its vectors return to
X's columns through L⁻¹ Z.
"""

from dataclasses import replace

import numpy as np

from gpu_ppls.backends.device import Rates
from gpu_ppls.matrix.batch import Batch
from gpu_ppls.matrix.data_matrix import PANEL_WIDTH
from gpu_ppls.matrix.moments import compute_moments
from gpu_ppls.matrix.problem import Problem, is_x_scaled, standardize_moments
from gpu_ppls.matrix.triangular import TriangularMatrix
from gpu_ppls.operators.base import Basis, CovarianceOperator
from gpu_ppls.operators.gram import GramOperator
from gpu_ppls.operators.row_gram import RowFactor, compute_row_gram, factor_row_gram
from gpu_ppls.operators.streaming import StreamingOperator
from gpu_ppls.operators.workload import LAPACK_FLOPS, Workload
from gpu_ppls.rows import Array

_ELEMENT_BYTES, _VECTOR_BYTES, _SETUP_CALLS = 70, 1000, 400  # moved per element of X and of W
_NETWORK_BYTES_PER_SECOND = 1e9


class RowSpace(Basis):
    """L in the place of X. It is already scaled."""

    def __init__(self, columns: Basis, problem: Problem, factor: RowFactor) -> None:
        self.columns, self.problem, self._factor = columns, problem, factor
        shard = replace(columns.shard, X=self._create_matrix(columns.shard.rows))
        super().__init__(shard, "y" if columns.scale == "xy" else "none")

    def _create_matrix(self, rows: slice) -> TriangularMatrix:
        L, index = self._factor.L, self._factor.positions
        own = L[rows] if len(L) == len(index) else L[index[rows]]
        return TriangularMatrix.create(self.columns.shard.X, own, index[rows] + 1)

    def _replicate(self) -> Basis:
        shard = self.shard
        X = self._create_matrix(slice(None)) if shard.comm.size > 1 else shard.X
        return Basis(shard.replicate(X), self.scale)

    def restore_vectors(self, vectors: Array) -> Array:
        shard, factor, m = self.columns.shard, self._factor, self.columns.shard.shape[1]
        U = np.zeros((len(factor.positions), len(vectors)))
        with shard.device.use_blas_threads():
            U[factor.distinct] = factor.inverse.T @ vectors.T
        shift = self.problem.moments.shift[0, :m]
        restored = shard.X.back_project(shift, shard.device.upload(U[shard.rows]))
        shard.comm.allreduce_sum(restored)
        restored *= self.problem.x_gain[0]
        return shard.device.download(restored)

    def get_gain(self) -> Array | float:
        return self.shard.device.download(self.problem.x_gain[0, 0])


def create_row_space(columns: Basis, batch: Batch) -> RowSpace | None:
    """Collective. None if Z Z' is too ill-conditioned to be exact. X is scaled as `batch` is."""
    shard, (n, m, _) = columns.shard, columns.shard.shape
    if not all(shard.comm.allgather(bool(shard.X.layout))):
        return None
    with shard.device.activate(4 * n * m), shard.monitor.phase("moments"):
        # Y's products come cheaper from L.
        x_only = replace(batch.select_model(shard, 0), Y=shard.device.xp.ones((n, 1)))
        moments = compute_moments(x_only, Batch(batch.models), with_gram=False)
        problem = standardize_moments(moments, columns.scale, shard.device)
        with np.errstate(all="ignore"):
            # Less the mean, all rows would lie nearly parallel beside one huge row.
            K = compute_row_gram(shard, moments.shift[0, :m], problem.x_gain[0, 0])
            level = problem.mean[0, :m] * problem.x_gain[0, 0]
            factor = factor_row_gram(K, float(level.dot(level)), shard)
    return RowSpace(columns, problem, factor) if factor else None


class _InRowSpace(CovarianceOperator):
    """Runs another operator on L."""

    uses_row_space = True

    @classmethod
    def supports(cls, workload: Workload) -> bool:
        return workload.is_cached and workload.total_rows <= workload.m

    @classmethod
    def create_basis(cls, columns: Basis, batch: Batch) -> Basis | None:
        return create_row_space(columns, batch)

    @classmethod
    def estimate_seconds(cls, workload: Workload, rates: Rates) -> float:
        n, m, k, total = workload.n, workload.m, workload.k, workload.total_rows
        products = n * m * (1.1 * total + 6 * k) / rates.flops
        moved = m * (n * _ELEMENT_BYTES + k * _VECTOR_BYTES) / rates.memory_bytes
        cholesky = total**2 * (total + 1000) / LAPACK_FLOPS + _SETUP_CALLS * rates.call_seconds
        sent = (n * m * workload.item_bytes + 32 * total**2) * (workload.rank_count > 1)
        setup = products + moved + cholesky + sent / _NETWORK_BYTES_PER_SECOND
        reduced, basis_count = workload._replace(m=total), 1
        if is_x_scaled(workload.scale):
            reduced, basis_count = reduced.split_families()
        seconds: float = super().estimate_seconds(reduced, rates)
        return basis_count * (setup + seconds)

    @classmethod
    def estimate_bytes(cls, workload: Workload, batch_size: int, runs_loop: bool) -> int:
        n, m, k = workload.total_rows, workload.m, workload.k
        own = 8 * ((8 + PANEL_WIDTH) * n * n + 6 * k * m)
        return own + super().estimate_bytes(workload._replace(m=n), batch_size, runs_loop)


class RowSpaceOperator(_InRowSpace, StreamingOperator):
    """`stream` on L."""


class RowSpaceGramOperator(_InRowSpace, GramOperator):
    """`gram` on L, for permutations, which share L'L."""

    @classmethod
    def supports(cls, workload: Workload) -> bool:
        return workload.family_size > 1 and super().supports(workload)
