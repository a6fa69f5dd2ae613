"""Whether CuPy can be used here, and how other libraries' device arrays become its own."""

import atexit
import functools
import os
import shutil
import tempfile
from contextlib import suppress
from typing import Any, cast

from gpu_ppls.backends.device import DLPACK_GPU_TYPES
from gpu_ppls.distributed.installation import get_command_output
from gpu_ppls.errors import InputError, SetupError, install_hint
from gpu_ppls.rows import Array

_MIN_CUDA13_CAPABILITY = 75
_MIN_CUDA13_DRIVER = 580
OLD_GPU_REASON = (
    "CUDA 13 does not compile for a GPU below compute capability 7.5, such as a V100 or P100: "
    f"uninstall cupy-cuda13x, and {install_hint('cuda12')}"
)


@functools.cache
def _ensure_cache_directory() -> None:
    """CuPy fails on import, or on compiling, unless it can write to its kernel cache."""
    directory = os.environ.get("CUPY_CACHE_DIR", os.path.expanduser("~/.cupy/kernel_cache"))
    try:
        os.makedirs(directory, exist_ok=True)
        with tempfile.TemporaryFile(dir=directory, buffering=0) as probe:
            probe.write(b"0")  # which fails beyond a disk quota
    except OSError:
        os.environ["CUPY_CACHE_DIR"] = directory = tempfile.mkdtemp(prefix="gpu-ppls-")
        atexit.register(shutil.rmtree, directory, ignore_errors=True)


@functools.cache
def _get_install_advice() -> str:
    """The extra that suits the GPUs and the driver, found without CuPy."""
    query = ("--query-gpu=compute_cap,driver_version", "--format=csv,noheader")
    with suppress(ValueError):
        gpus = [line.split(",") for line in get_command_output("nvidia-smi", *query).splitlines()]
        if any(
            10 * float(capability) < _MIN_CUDA13_CAPABILITY
            or int(driver.partition(".")[0]) < _MIN_CUDA13_DRIVER
            for capability, driver in gpus
        ):
            return install_hint("cuda12")
    return f"{install_hint('cuda13')}, or [cuda12] for a V100, a P100 or a driver before 580"


def list_supported_gpus(cupy: Any) -> list[int]:
    """The indices of the visible GPUs for which this CuPy's NVRTC compiles."""
    runtime = cupy.cuda.runtime
    minimum = _MIN_CUDA13_CAPABILITY if runtime.runtimeGetVersion() >= 13000 else 0
    indices = range(runtime.getDeviceCount())
    return [i for i in indices if int(cupy.cuda.Device(i).compute_capability) >= minimum]


def _probe_gpus() -> tuple[int, str]:
    """How many GPUs there are, and what to do if there are none."""
    try:
        _ensure_cache_directory()
        import cupy
    except ImportError as error:
        absent = isinstance(error, ModuleNotFoundError) and error.name == "cupy"
        problem = "is not installed" if absent else f"does not load ({_get_first_line(error)})"
        return 0, f"CuPy {problem}: {_get_install_advice()}"
    except OSError as error:
        remedy = "check that CUPY_CACHE_DIR names a writable directory"
        return 0, f"CuPy does not load ({_get_first_line(error)}): {remedy}"
    runtime = cupy.cuda.runtime
    try:
        driver = runtime.driverGetVersion() // 1000
        if not driver:
            return (
                0,
                "no NVIDIA driver is loaded: install one, or start the container with its GPUs",
            )
        count = runtime.getDeviceCount()
        if count and not list_supported_gpus(cupy):
            return 0, OLD_GPU_REASON
    except runtime.CUDARuntimeError as error:
        if "InsufficientDriver" in str(error):
            return 0, "the NVIDIA driver is too old for this CuPy: update it, or use [cuda12]"
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        check = "`nvidia-smi`" if visible is None else f"CUDA_VISIBLE_DEVICES, now {visible!r}"
        return 0, f"CUDA finds no usable GPU ({_get_first_line(error)}): check {check}"
    try:
        from cupy import cublas  # noqa: F401
    except ImportError:
        extra = f"cuda{runtime.runtimeGetVersion() // 1000}"
        return 0, f"CuPy finds no cuBLAS: {install_hint(extra)}, or load a CUDA module"
    return count, "the driver reports no GPU: check `nvidia-smi`"


def _get_first_line(error: Exception) -> str:
    lines = [line.strip() for line in str(error).splitlines() if line.strip(" =")]
    return lines[0] if lines else type(error).__name__


def get_gpu_count() -> int:
    """How many GPUs this process can use: 0 without CuPy or a driver."""
    return _probe_gpus()[0]


def get_unavailable_reason() -> str:
    """Why there is no GPU, in one line with the remedy. Empty if there is one."""
    count, reason = _probe_gpus()
    return "" if count else reason


def load_cupy() -> Any:
    """The `cupy` module, which has at least one GPU to work with."""
    if reason := get_unavailable_reason():
        raise SetupError(reason)
    import cupy

    return cupy


def as_device_array(obj: Any) -> Array:
    """A CuPy view of any library's GPU array, on the GPU where it lies."""
    cupy = load_cupy()
    try:
        kind, index = obj.__dlpack_device__() if hasattr(obj, "__dlpack_device__") else (0, 0)
        if isinstance(obj, cupy.ndarray):
            view = obj
        elif kind in DLPACK_GPU_TYPES:
            with cupy.cuda.Device(index):  # the owner orders its work before this GPU's stream
                view = cupy.from_dlpack(obj)
        elif hasattr(obj, "__cuda_array_interface__"):
            with cupy.cuda.Device(_get_gpu_index(obj.__cuda_array_interface__["data"][0], cupy)):
                view = cupy.asarray(obj)
        else:
            raise TypeError("it is not in an NVIDIA GPU's memory")
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(
            f"cannot use this {type(obj).__name__} as a GPU array: {_get_first_line(error)}"
        ) from error
    return cast(Array, view)


def _get_gpu_index(address: int, cupy: Any) -> int:
    """`asarray` would copy an array that is not on the current GPU."""
    runtime = cupy.cuda.runtime
    return int(runtime.pointerGetAttributes(address).device if address else runtime.getDevice())
