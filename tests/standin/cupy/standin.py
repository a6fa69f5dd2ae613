"""What real CuPy lacks: the mock GPUs' settings, and a count of all that is asked of them.

STANDIN_DEVICES, STANDIN_MEMORY (bytes a GPU) and STANDIN_CAPABILITY set the GPUs up.
STANDIN_CUDA_AWARE_MPI=1 lets MPI reach device arrays, once the host has waited for them.
"""

import os
from contextlib import contextmanager
from dataclasses import dataclass, field, fields


class OrderingError(AssertionError):
    """Two accesses to the same memory that a real GPU could make in either order."""


class KernelFault(AssertionError):
    """A kernel did something that is undefined on a real GPU."""


@dataclass
class Counts:
    launches: int = 0  # one per array operation, a lower bound on real CuPy's
    raw_launches: int = 0  # those of RawKernels
    solver_calls: int = 0  # cuSOLVER, which may block the host on its own
    synchronizations: int = 0
    uploads: int = 0
    uploaded_bytes: int = 0
    downloads: int = 0
    downloaded_bytes: int = 0
    allocated_bytes: int = 0
    pinned_bytes: int = 0


def _visible_devices():
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return 0
    return int(os.environ.get("STANDIN_DEVICES", 2))


@dataclass
class Settings:
    devices: int = field(default_factory=_visible_devices)
    memory: int = int(os.environ.get("STANDIN_MEMORY", 1 << 30))
    capability: int = int(os.environ.get("STANDIN_CAPABILITY", 90))
    cuda_aware_mpi: bool = os.environ.get("STANDIN_CUDA_AWARE_MPI") == "1"
    reverse_threads: bool = False


counts = Counts()
settings = Settings()


@contextmanager
def counting():
    """Counts that hold, once the block has ended, what happened inside it."""
    before, inside = Counts(**vars(counts)), Counts()
    try:
        yield inside
    finally:
        for name in (entry.name for entry in fields(Counts)):
            setattr(inside, name, getattr(counts, name) - getattr(before, name))
