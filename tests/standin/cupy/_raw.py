"""RawKernel: the CUDA source built by g++ against fibers.h, with its arguments checked."""

import ctypes
import fcntl
import hashlib
import os
import re
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import numpy as np

from cupy._array import ndarray, queue
from cupy.cuda import runtime
from cupy.standin import KernelFault, counts, settings

_HEADER = Path(__file__).with_name("fibers.h")
_DEFAULT_SHARED_LIMIT = 48 << 10
# CuPy memoizes each module, so equal RawKernels share one function and its attributes.
_SHARED_LIMITS = {}

# The alignment checks call a handler in fibers.h, so no sanitizer library is linked.
_COMPILER = (
    "g++ -std=c++17 -O1 -shared -fPIC -fvisibility=hidden -fno-exceptions -fno-strict-aliasing "
    "-fcf-protection=none -fsanitize=alignment -nodefaultlibs -x c++ - -lc -lm"
)


@cache
def _build(code, name, options):
    if re.search(r"(?<!extern )__shared__", code):
        raise NotImplementedError("only `extern __shared__ double shared[]` is emulated")
    source = f"{_HEADER.read_text()}\n#line 1\n{code}\nEXPORT_KERNEL({name})\n"
    command = [*_COMPILER.split(), *(option for option in options if option.startswith("-D"))]
    directory = Path(tempfile.gettempdir()) / f"gpu-ppls-standin-{os.getuid()}"
    directory.mkdir(mode=0o700, exist_ok=True)
    if directory.stat().st_uid != os.getuid():
        raise PermissionError(f"{directory} belongs to another user")
    library = directory / f"{hashlib.sha256(repr((source, command)).encode()).hexdigest()[:32]}.so"
    with library.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not library.exists():
            draft = library.with_suffix(".draft")
            built = subprocess.run(
                [*command, "-o", draft], input=source, text=True, capture_output=True
            )
            if built.returncode:
                raise RuntimeError(f"{name} does not compile:\n{built.stderr}")
            draft.replace(library)
    loaded = ctypes.PyDLL(library)  # keeps the GIL, since the fibers are global
    loaded.emulated_signature.restype = loaded.emulated_launch.restype = ctypes.c_char_p
    return loaded


class RawKernel:
    def __init__(self, code, name, options=()):
        if not isinstance(options, tuple):
            raise TypeError("Argument 'options' has incorrect type (expected tuple)")
        self.code, self.name, self.options = code, name, options
        self._shared_limits = _SHARED_LIMITS.setdefault((code, name, options), {})
        macros = dict(option[2:].split("=") for option in options if option.startswith("-D"))
        bounds = re.search(r"__launch_bounds__\((\w+)", code)
        self._thread_limit = int(macros.get(bounds[1], bounds[1])) if bounds else 1024

    @property
    def max_dynamic_shared_size_bytes(self):
        """As on real GPUs, it is set for the current device only."""
        return self._shared_limits.get(runtime.getDevice(), _DEFAULT_SHARED_LIMIT)

    @max_dynamic_shared_size_bytes.setter
    def max_dynamic_shared_size_bytes(self, size):
        if size > runtime.SHARED_LIMIT:
            raise KernelFault("CUDA_ERROR_INVALID_VALUE: more shared memory than the GPU has")
        self._shared_limits[runtime.getDevice()] = size

    def __call__(self, grid, block, args, *, shared_mem=0):
        library = _build(self.code, self.name, self.options)
        (blocks,), (threads,) = grid, block
        cluster = library.emulated_cluster_size()
        if not (0 < blocks < 2**31 and 0 < threads <= self._thread_limit) or blocks % cluster:
            raise KernelFault(f"invalid launch of {blocks} blocks of {threads} threads")
        if cluster > (8 if settings.capability >= 90 else 1):
            raise KernelFault(f"this GPU has no clusters of {cluster} blocks")
        if shared_mem > self.max_dynamic_shared_size_bytes:
            raise KernelFault("CUDA_ERROR_INVALID_VALUE: the shared memory limit was not raised")
        values, reads, writes = self._bind(library.emulated_signature().decode().split(), args)
        counts.launches += 1
        counts.raw_launches += 1
        queue(reads, writes)
        pointers = (ctypes.c_void_p * len(values))(*(value.ctypes.data for value in values))
        fault = library.emulated_launch(
            blocks, threads, shared_mem, int(settings.reverse_threads), pointers
        )
        if fault:
            raise KernelFault(f"{self.name}: {fault.decode()}")

    def _bind(self, parameters, args):
        """Each argument's bytes, as CuPy would pass them, and the arrays read and written."""
        if not isinstance(args, tuple) or len(args) != len(parameters):
            raise TypeError(f"{self.name} takes a tuple of {len(parameters)} arguments")
        values, reads, writes = [], [], []
        for place, (parameter, argument) in enumerate(zip(parameters, args, strict=True)):
            role, dtype = parameter[0], np.dtype(parameter[1:])
            if role == "v":
                fits = np.isscalar(argument) and np.asarray(argument).dtype == dtype
                value = argument
            elif isinstance(argument, ndarray):
                fits, value = argument.dtype == dtype, argument.data.ptr
                (writes if role == "w" else reads).append(argument)
            else:  # a 64-bit zero is a null pointer
                fits, value = type(argument) is int and argument == 0, 0
            if not fits:
                expected = dtype if role == "v" else f"a device array of {dtype}"
                raise TypeError(f"argument {place} of {self.name} must be {expected}")
            values.append(np.array(value, dtype if role == "v" else np.uint64))
        return values, reads, writes
