"""Turn a name such as "auto" or "cuda:1" into a device. CuPy is imported only if it may be used."""

import re
from importlib.util import find_spec
from typing import Any

import numpy as np

from gpu_ppls.backends.cpu import CpuDevice
from gpu_ppls.backends.device import DLPACK_GPU_TYPES, Device
from gpu_ppls.errors import InputError, SetupError
from gpu_ppls.rows import Array


def check_device_name(name: object) -> None:
    """Refuse anything that does not name a device."""
    if not (isinstance(name, str) and re.fullmatch(r"auto|cpu|per-rank|cuda(:\d+)?", name)):
        raise InputError(f"device must be auto, cpu, cuda, cuda:N or per-rank, not {name!r}")


def get_gpu_count() -> int:
    """How many GPUs this process can use."""
    if find_spec("cupy") is None:
        return 0
    from gpu_ppls.backends import cuda

    return cuda.get_gpu_count()


def is_on_gpu(array: Any) -> bool:
    """Whether this is a CuPy array, or another library's array in GPU memory."""
    if isinstance(array, np.ndarray):
        return False
    if hasattr(array, "__dlpack_device__"):
        try:
            return array.__dlpack_device__()[0] in DLPACK_GPU_TYPES
        except (BufferError, RuntimeError, ValueError) as error:
            raise InputError(
                f"cannot use this {type(array).__name__} ({error}): if it is sharded, move it to "
                "one device, convert it with numpy.asarray, or give each MPI rank its own rows"
            ) from None
    return hasattr(array, "__cuda_array_interface__")


def get_gpu_view(array: Any) -> Array:
    """A CuPy view of an array in GPU memory."""
    from gpu_ppls.backends.cuda import as_device_array

    return as_device_array(array)


def to_host(array: Any) -> Any:
    """A NumPy copy of an array in GPU memory. Anything else is returned as it is."""
    if not is_on_gpu(array):
        return array
    view: Any = get_gpu_view(array)
    return view.get()


def get_device_name(array: Any) -> str:
    """The name of the device where a NumPy or CuPy array lives."""
    return f"cuda:{array.device.id}" if is_on_gpu(array) else "cpu"


def open_device(name: str, node_rank: int, cores: int) -> Device:
    """The device of this name, other than "auto". A GPU that is absent is an error."""
    if name == "cpu":
        return CpuDevice(cores)
    from gpu_ppls.backends.cuda import CudaDevice, get_unavailable_reason
    from gpu_ppls.backends.cuda.library import list_supported_gpus

    count = get_gpu_count()
    if not count:
        raise SetupError(f"a GPU was asked for, but {get_unavailable_reason()}")
    import cupy

    if name == "per-rank":
        # Modulo the count, because Slurm may show each rank only its own GPU.
        supported = list_supported_gpus(cupy)
        index = supported[node_rank % len(supported)]
    elif name == "cuda":
        index = cupy.cuda.runtime.getDevice()
    else:
        index = int(name.removeprefix("cuda:"))
    if index >= count:
        raise SetupError(f"there is no GPU {index}: this process sees {count}, numbered from 0")
    return CudaDevice(index, cores)


def pin_gpu(name: str, node_rank: int) -> None:
    """Make the GPU that this rank may use the current one, with its context made."""
    if name == "cpu" or (name == "auto" and not get_gpu_count()):
        return
    device: Any = open_device("per-rank" if name == "auto" else name, node_rank, 1)
    device.pin()
