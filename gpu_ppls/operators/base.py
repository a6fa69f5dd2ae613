"""The interface of all operators, and the coordinates that they work in."""

from abc import ABC, abstractmethod
from typing import ClassVar

from gpu_ppls.backends.device import Device, Rates
from gpu_ppls.backends.kernels import FactorKernel
from gpu_ppls.distributed.coordinator import Coordinator
from gpu_ppls.matrix.batch import Batch, PrefixBatch, WeightedBatch
from gpu_ppls.matrix.moments import Moments, compute_moments, compute_prefix_moments
from gpu_ppls.matrix.problem import Problem, standardize_moments
from gpu_ppls.matrix.shard import Shard
from gpu_ppls.operators.workload import MAX_DRAW_BATCH_SIZE, Workload
from gpu_ppls.rows import Array

GRAM_TOLERANCE = 1e-7  # the largest relative error accepted from X'X or X X'


class Basis:
    """X in its own columns, for all batches of a job. Subclasses change the coordinates."""

    def __init__(self, shard: Shard, scale: str) -> None:
        self.shard, self.scale = shard, scale
        self._last: tuple[tuple[int, ...], Moments] | None = None
        self._prefix: tuple[int, Moments] | None = None  # of the last forward fold: rows, moments
        self._prefix_model = 0
        self._replica: Basis | None = None

    def get_moments(self, batch: Batch, with_gram: bool) -> Moments:
        """Collective. The last result is kept, since a search for k repeats its batches."""
        if isinstance(batch, WeightedBatch):
            if (self, with_gram) not in batch.moments:
                with self.shard.monitor.phase("moments"):
                    batch.moments[self, with_gram] = compute_moments(self.shard, batch, with_gram)
            moments: Moments = batch.moments[self, with_gram]
            return moments
        key, last = (with_gram, *batch.models), self._last  # which another thread may replace
        if last and last[0] == key:
            return last[1]
        last = self._last = None  # frees its memory
        with self.shard.monitor.phase("moments"):
            if with_gram and isinstance(batch, PrefixBatch):
                moments = self._extend_prefix(batch)
            else:
                moments = compute_moments(self.shard, batch, with_gram)
        self._last = key, moments
        return moments

    def _extend_prefix(self, batch: PrefixBatch) -> Moments:
        """Forward folds continue from the batch before, so that each row is read once."""
        earlier = self._prefix if self._prefix_model < batch.models[0] else None
        moments = compute_prefix_moments(self.shard, batch, True, earlier)
        self._prefix, self._prefix_model = (
            (int(batch.ends[-1]), moments.copy_last()),
            batch.models[-1],
        )
        return moments

    def create_problem(self, batch: Batch, with_gram: bool, loop_device: Device) -> Problem:
        moments, device = self.get_moments(batch, with_gram), self.shard.device
        if loop_device is not device:
            moments = moments.download(device)
        return standardize_moments(moments, self.scale, loop_device)

    def restore_vectors(self, vectors: Array) -> Array:
        """Collective: host rows in these coordinates, as rows over X's scaled columns."""
        return vectors

    def get_gain(self) -> Array | float:
        """On the host: the scaling of X's columns that these coordinates already include."""
        return 1.0

    def get_replica(self) -> "Basis":
        """Collective: all ranks' rows, for batches that one thread fits alone."""
        self._replica = self._replica or self._replicate()
        return self._replica

    def _replicate(self) -> "Basis":
        return Basis(self.shard.replicate(), self.scale)


class CovarianceOperator(ABC):
    """Products with the centred and scaled X of a batch of models.

    Except for a `DowndatedOperator`, all ranks construct it together, and rank 0 uses it inside
    `coordinator.run`. Vectors are (B, 1, m) and lie on `problem.device`.
    """

    method: ClassVar[str]  # the name that users see
    memory_advice: ClassVar[str] = ""  # completes "method M needs N bytes"
    uses_gram: ClassVar[bool] = False  # whether it works from X'X, and so may be inexact
    uses_row_space: ClassVar[bool] = False
    max_batch_size: ClassVar[int] = MAX_DRAW_BATCH_SIZE

    look_ahead = 1  # the factors that may be made before the first of them is judged
    can_refresh = False  # whether `multiply` can also recompute part of S, at no further read
    is_refreshing = False
    recomputes_after_drift = False  # whether each factor then takes a `recompute` in its place

    def __init__(self, basis: Basis, batch: Batch, loop_device: Device) -> None:
        self.problem = self._create_problem(basis, batch, loop_device)
        self.coordinator = Coordinator(basis.shard.comm, basis.shard.device)

    def _create_problem(self, basis: Basis, batch: Batch, loop_device: Device) -> Problem:
        return basis.create_problem(batch, self._has_own_gram(batch), loop_device)

    @classmethod
    def _has_own_gram(cls, batch: Batch) -> bool:
        return cls.uses_gram and not (isinstance(batch, WeightedBatch) and batch.family)

    @classmethod
    def prepare_moments(cls, basis: Basis, batch: Batch) -> None:
        """Collective: read X for the moments that the constructor needs."""
        basis.get_moments(batch, cls._has_own_gram(batch))

    @classmethod
    def supports(cls, workload: Workload) -> bool:
        """Whether it can give this job's models at all."""
        return True

    @classmethod
    def create_basis(cls, columns: Basis, batch: Batch) -> Basis | None:
        """Its coordinates, or None if they would be inexact. `batch`'s model sets X's scale."""
        return columns

    @classmethod
    @abstractmethod
    def estimate_seconds(cls, workload: Workload, rates: Rates) -> float:
        """One rank's time for all models, without the work that all operators share."""

    @classmethod
    def estimate_bytes(cls, workload: Workload, batch_size: int, runs_loop: bool) -> int:
        """One rank's device memory for a batch, beyond X and its tiles."""
        n, m, l, k = workload.n, workload.m, workload.l, workload.k
        vector_count = 4 * k + (8 if runs_loop else 4) * l + 16 + 32 * (batch_size > 1)
        by_row = l + 1 + batch_size * (4 + 2 * l * (workload.family_size > 1)) * workload.has_counts
        return 8 * (n * by_row + batch_size * m * vector_count)

    @classmethod
    @abstractmethod
    def estimate_sweeps(cls, workload: Workload, batch_size: int) -> float:
        """A batch's gain from fused CPU kernels, as a multiple of one sweep's."""

    @abstractmethod
    def multiply(self, r: Array) -> tuple[Array, Array]:
        """With t = X r: X't, (B, 1, m), and t't, (B, 1, 1)."""

    def bind_factor_kernel(self) -> FactorKernel | None:
        """A kernel that makes whole factors, if the device has one for this."""
        return None

    def deflate(self, p: Array, q: Array) -> None:  # noqa: B027 - X r needs no deflated X
        """Subtract the last factor from whatever copy of X or Y is kept."""

    def refresh(self, S: Array) -> Array:
        """S, with the part that the last `multiply` recomputed."""
        return S

    def recompute(self, coefficients: Array, restart: bool) -> tuple[Array, Array]:
        """S and each response's |F|², from the data. `restart` drops all later factors."""
        raise TypeError(f"{type(self).__name__} keeps no access to the rows")
