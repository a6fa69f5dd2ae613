"""The runtime calls, for mock GPUs that are small enough to emulate quickly."""

import threading
from types import SimpleNamespace

from cupy.standin import settings

SHARED_LIMIT = 160 << 10

_current = threading.local()


class CUDARuntimeError(RuntimeError):
    pass


def driverGetVersion():
    return 13000


def runtimeGetVersion():
    """That of the CuPy build that suits the GPU."""
    return 13000 if settings.capability >= 75 else 12090


def getDeviceCount():
    if not settings.devices:
        raise CUDARuntimeError("cudaErrorNoDevice: no CUDA-capable device is detected")
    return settings.devices


def _check(device):
    if not 0 <= device < getDeviceCount():
        raise CUDARuntimeError("cudaErrorInvalidDevice: invalid device ordinal")


def getDevice():
    return getattr(_current, "device", 0)


def setDevice(device):
    _check(device)
    _current.device = device


def pointerGetAttributes(ptr):
    """Only for the addresses in __cuda_array_interface__, which remember their arrays."""
    return SimpleNamespace(device=ptr.array.device.id)


def free(ptr):
    assert ptr == 0, "only the call that creates a context is offered"


def getDeviceProperties(device):
    _check(device)
    return {
        "name": b"Stand-in GPU",
        "uuid": bytes([device + 1] * 16),
        "integrated": 0,
        "major": settings.capability // 10,
        "minor": settings.capability % 10,
        "multiProcessorCount": 2,
        "l2CacheSize": 4 << 20,
        "sharedMemPerBlockOptin": SHARED_LIMIT,
        "totalGlobalMem": settings.memory,
    }
