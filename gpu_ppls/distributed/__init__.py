"""The ranks of a job and what passes between them. Only this package imports mpi4py."""

from gpu_ppls.distributed.communicator import Communicator
from gpu_ppls.distributed.launch import (
    get_launched_local_rank,
    get_launched_size,
    join_world,
    wrap_communicator,
)

__all__ = [
    "Communicator",
    "get_launched_local_rank",
    "get_launched_size",
    "join_world",
    "wrap_communicator",
]
