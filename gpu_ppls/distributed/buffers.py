"""Bring a device's arrays within the MPI library's reach."""

import ctypes
import os

from mpi4py import MPI

from gpu_ppls.distributed.communicator import DeviceMemory
from gpu_ppls.errors import InputError
from gpu_ppls.rows import Array

# Cray MPICH and MVAPICH have no query, only these switches.
_SWITCHES = {
    "CRAY MPICH": ("MPICH_GPU_SUPPORT_ENABLED",),
    "MVAPICH": ("MV2_USE_CUDA", "MVP_ENABLE_GPU"),
}


def is_cuda_aware() -> bool:
    """Whether MPI takes device pointers. It must be asked: a library that does not, crashes."""
    override = os.environ.get("GPU_PPLS_CUDA_AWARE", "")
    if override not in ("", "0", "1"):
        raise InputError(f"GPU_PPLS_CUDA_AWARE must be 0 or 1, not {override!r}")
    if override:
        return override == "1"
    version = MPI.Get_library_version().upper()
    for library, switches in _SWITCHES.items():
        if library in version:
            return any(os.environ.get(switch) == "1" for switch in switches)
    try:
        return bool(ctypes.CDLL(MPI.__file__).MPIX_Query_cuda_support())
    except (AttributeError, OSError):
        return False


class Buffer:
    """A float64 vector for MPI: in device memory if `direct`, else in pinned host memory."""

    def __init__(self, device: DeviceMemory, size: int, direct: bool) -> None:
        self._device = device
        self._direct = direct
        self.memory: Array = device.xp.empty(size) if direct else device.allocate_pinned(size)

    def write(self, array: Array) -> None:
        """Fill the start of the buffer from the device, and wait: MPI knows nothing of streams."""
        if self._direct:
            self.memory[: array.size] = array
            self._device.synchronize()
        else:
            self._device.download(array, out=self.memory[: array.size])

    def read(self, size: int) -> Array:
        """The start of the buffer, as a device array that later messages leave alone."""
        part = self.memory[:size]
        return part.copy() if self._direct else self._device.upload(part.copy())

    def fill(self, value: float, start: int = 0) -> None:
        """Set everything from `start` on, and wait."""
        self.memory[start:] = value
        if self._direct:
            self._device.synchronize()

    def read_last(self) -> float:
        """The last number."""
        tail = self.memory[-1:]
        return float((self._device.download(tail) if self._direct else tail)[0])
