"""The exchanges that a job needs, as they are when there is one rank."""

import os
import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol

import numpy as np

from gpu_ppls.memory import get_cpu_quotas
from gpu_ppls.rows import Array


class DeviceMemory(Protocol):
    """What the exchanges need of a `Device`."""

    xp: Any
    gpu_id: str | None

    def upload(self, array: Array) -> Array: ...
    def download(self, array: Array, out: Array | None = None) -> Array: ...
    def allocate_pinned(self, size: int) -> Array: ...
    def synchronize(self) -> None: ...


class PeerFailed(BaseException):
    """Unwinds a rank to `propagate_errors`. Not an Exception, so no other handler catches it."""


def abort_at_exit(status: int) -> None:
    """Have this process end the job as it exits, where MPI would have it wait for the others."""
    if "mpi4py.MPI" in sys.modules:
        from mpi4py.run import set_abort_status

        set_abort_status(status)


def get_usable_cores() -> frozenset[int]:
    """The cores on which this process may run."""
    if hasattr(os, "sched_getaffinity"):
        return frozenset(os.sched_getaffinity(0))
    return frozenset(range(os.cpu_count() or 1))


class Communicator:
    """One rank on its own. `MpiCommunicator` does the same among many.

    Every method but `poll` and `abort` is collective. Rank 0 is the coordinator.
    """

    rank = 0
    size = 1
    node_rank = 0
    node_size = 1
    library = "none"
    device_buffers = False

    @property
    def cores(self) -> int:
        """This rank's share of its node's cores."""
        return min([len(get_usable_cores()), *get_cpu_quotas().values()])

    def propagate_errors(self) -> AbstractContextManager[None]:
        """If any rank raises inside this block, wherever it does so, all raise that error."""
        return nullcontext()

    def poll(self) -> None:
        """Cut long work short, by raising, if another rank has failed."""

    def abort(self, status: int) -> None:
        """End all other ranks, and this one if there are others."""

    def close(self) -> None:
        """Give back what the communicator holds."""

    def attach(self, device: DeviceMemory) -> None:
        """Name the device whose arrays `allreduce_sum` and `Coordinator` carry."""

    def allgather[T](self, value: T) -> list[T]:
        """Every rank's small value, in rank order, on every rank."""
        return [value]

    def concatenate(self, array: Array) -> Array:
        """Every rank's host rows, in rank order, on every rank."""
        if self.size == 1:
            return array
        parts = self.allgather(array)
        # The array of a rank without rows may have any dtype.
        return np.concatenate([part for part in parts if len(part)] or parts[:1])

    def alltoall[T](self, values: list[T]) -> list[T]:
        """Send value i to rank i, and return the values for this rank, in rank order."""
        return values

    def gather[T](self, value: T) -> list[T]:
        """Every rank's value, in rank order, on rank 0. The others get an empty list."""
        return [value]

    def broadcast_object[T](self, value: T | None) -> T:
        """Rank 0's value on every rank."""
        assert value is not None
        return value

    def broadcast_arrays(self, arrays: Sequence[Array], device: DeviceMemory) -> Sequence[Array]:
        """Rank 0's arrays on every rank's `device`."""
        return arrays

    def allreduce_sum(self, array: Array) -> None:
        """Replace a C-ordered float64 device array by its sum over the ranks, the same on all."""
