"""The exchanges of a job among MPI ranks.

All that can fail, such as pickling or allocating, comes before an exchange's status check or after
its last message.
"""

import pickle
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from itertools import chain
from typing import Any

import numpy as np
from mpi4py import MPI

from gpu_ppls.distributed.buffers import Buffer, is_cuda_aware
from gpu_ppls.distributed.communicator import Communicator, DeviceMemory, get_usable_cores
from gpu_ppls.distributed.error_propagation import ErrorPropagator
from gpu_ppls.memory import get_cpu_quotas
from gpu_ppls.progress import annotate
from gpu_ppls.rows import Array, iterate_slices

# Numbers per message of `allreduce_sum`, to bound its buffer and MPI's own.
_MAX_PIECE_ELEMENTS = 1 << 22
_MESSAGE_BYTES = 1 << 30  # many libraries count in 32 bits


def get_library_name() -> str:
    """The MPI library's name and version."""
    name, version = MPI.get_vendor()
    return f"{name} {'.'.join(map(str, version))}"


class MpiCommunicator(Communicator):
    """Several ranks, on a clone of the caller's communicator so that no messages mix."""

    def __init__(self, comm: MPI.Intracomm) -> None:
        self._comm = comm.Dup()
        self.errors = ErrorPropagator(self._comm)
        self.rank, self.size = self._comm.Get_rank(), self._comm.Get_size()
        self.library = get_library_name()
        node = self._comm.Split_type(MPI.COMM_TYPE_SHARED, key=self.rank)
        self.node_rank, self.node_size = node.Get_rank(), node.Get_size()
        own_cores = get_usable_cores()
        overlap_count = sum(1 for theirs in node.allgather(own_cores) if theirs & own_cores)
        quotas = get_cpu_quotas()
        member_counts = Counter(chain.from_iterable(node.allgather(quotas)))
        limits = [quota // member_counts[cgroup] for cgroup, quota in quotas.items()]
        self._cores = max(min([len(own_cores) // overlap_count, *limits]), 1)
        node.Free()

    @property
    def cores(self) -> int:
        return self._cores

    def propagate_errors(self) -> AbstractContextManager[None]:
        return self.errors.propagate_errors()

    def poll(self) -> None:
        self.errors.poll()

    def abort(self, status: int) -> None:
        self.errors.abort(status)

    def close(self) -> None:
        self._comm.Free()

    def attach(self, device: DeviceMemory) -> None:
        self._device = device
        on_gpu = device.gpu_id is not None
        self.device_buffers = all(self.allgather(not on_gpu or is_cuda_aware())) and on_gpu

    def allgather[T](self, value: T) -> list[T]:
        return self._allgather(value, "allgather")

    def _allgather[T](self, value: T, exchange: str) -> list[T]:
        own = pickle.dumps(value)
        with self.errors.check_before(exchange):
            everyone = self._comm.allgather(own)
        return [pickle.loads(theirs) for theirs in everyone]

    def alltoall[T](self, values: list[T]) -> list[T]:
        outgoing = [pickle.dumps(value) for value in values]
        with self.errors.check_before("alltoall"), annotate("exchange"):
            incoming = self._comm.alltoall(outgoing)
        return [pickle.loads(value) for value in incoming]

    def gather[T](self, value: T) -> list[T]:
        parts = _pack_object(value) if self.rank else []
        sizes = self._allgather([part.size for part in parts], "gather")
        buffers = [] if self.rank else [_allocate_parts(theirs) for theirs in sizes[1:]]
        with self.errors.check_before("gather's data"):
            for message in _split_messages(parts):
                self._comm.Send(message, 0)
            for rank, received in enumerate(buffers, 1):
                for message in _split_messages(received):
                    self._comm.Recv(message, rank, 0)
        return [] if self.rank else [value, *map(_unpack_object, buffers)]

    def broadcast_object[T](self, value: T | None) -> T:
        parts = [] if self.rank else _pack_object(value)
        sizes = self._allgather([part.size for part in parts], "broadcast")[0]
        parts = parts or _allocate_parts(sizes)
        with self.errors.check_before("broadcast's data"), annotate("exchange"):
            for message in _split_messages(parts):
                self._comm.Bcast(message)
        shared: T = _unpack_object(parts)
        return shared

    def broadcast_arrays(self, arrays: Sequence[Array], device: DeviceMemory) -> Sequence[Array]:
        shared = self.broadcast_object(None if self.rank else list(map(device.download, arrays)))
        return list(map(device.upload, shared)) if self.rank else arrays

    def allreduce_sum(self, array: Array) -> None:
        flat = array.reshape(-1)
        buffer = self.create_buffer(min(flat.size, _MAX_PIECE_ELEMENTS))
        for piece in iterate_slices(0, flat.size, _MAX_PIECE_ELEMENTS):
            size = piece.stop - piece.start
            buffer.write(flat[piece])
            # MPI does not promise that Allreduce gives all ranks the same bits.
            with self.errors.check_before(f"sum of {flat.size}"):
                self.reduce_buffer(buffer.memory[:size])
                self.broadcast_buffer(buffer.memory[:size])
            flat[piece] = buffer.read(size)

    def create_buffer(self, size: int) -> Buffer:
        return Buffer(self._device, size, self.device_buffers)

    def broadcast_buffer(self, memory: Array) -> None:
        with annotate("exchange"):
            self._comm.Bcast([memory, MPI.DOUBLE])

    def reduce_buffer(self, memory: Array) -> None:
        with annotate("exchange"):
            if self.rank == 0:
                self._comm.Reduce(MPI.IN_PLACE, [memory, MPI.DOUBLE])
            else:
                self._comm.Reduce([memory, MPI.DOUBLE], None)


def _pack_object(value: object) -> list[Array]:
    """A pickle and then the bytes of its arrays, which are not copied."""
    arrays: list[pickle.PickleBuffer] = []
    frame = pickle.dumps(value, protocol=5, buffer_callback=arrays.append)
    parts = [memoryview(frame), *(array.raw() for array in arrays)]
    return [np.frombuffer(part, np.uint8) for part in parts]


def _allocate_parts(sizes: list[int]) -> list[Array]:
    return [np.empty(size, np.uint8) for size in sizes]


def _split_messages(parts: list[Array]) -> Iterator[Array]:
    return (part[piece] for part in parts for piece in iterate_slices(0, part.size, _MESSAGE_BYTES))


def _unpack_object(parts: list[Array]) -> Any:
    return pickle.loads(parts[0].data, buffers=parts[1:])
