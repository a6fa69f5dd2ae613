"""The device array: a NumPy array out of NumPy's reach, and the one way to compute with it."""

import operator
from types import SimpleNamespace

import numpy as np

import cupy
from cupy.cuda import Device, get_current_stream, runtime
from cupy.cuda.memory import Allocation, MemoryPointer
from cupy.cuda.pinned_memory import watch_if_pinned
from cupy.standin import counts, settings

CUDA_IN_DLPACK = 2


def own(values):
    """New memory on the current device that holds `values`, which nobody else may keep."""
    if values.dtype.char not in "?bhilqBHILQefdFD" or not values.dtype.isnative:
        raise ValueError(f"Unsupported dtype {values.dtype}")
    return ndarray(values, Allocation(values.nbytes))


def queue(reads=(), writes=(), stream=None, peers=False):
    """Account for one operation on a stream, and give its step."""
    stream = stream or get_current_stream()
    step = stream._step()
    for writing, arrays in ((False, reads), (True, writes)):
        for array in arrays:
            if array._memory.device != stream.device_id and not peers:
                raise ValueError(
                    f"The device where the array resides ({array._memory.device}) is different "
                    f"from the current device ({stream.device_id})"
                )
            array._memory.access(stream, step, writing)
    return step


def unwrap(value, found, host_allowed=False):
    """NumPy's view of an argument. Its device arrays are added to `found`."""
    if isinstance(value, ndarray):
        found.append(value)
        return value._values
    if isinstance(value, np.ndarray) and not host_allowed:
        raise TypeError(f"Unsupported type {type(value)}")
    if type(value) in (list, tuple):
        return type(value)(unwrap(item, found, host_allowed) for item in value)
    return value


def _wrap(value, arguments, fresh, order):
    """A result as one of the arguments, a view of one, or new memory, which joins `fresh`."""
    if isinstance(value, list | tuple):
        items = [_wrap(item, arguments, fresh, order) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if value is None:
        return None
    for array in arguments:
        if value is array._values:
            return array
        if isinstance(value, np.ndarray) and np.may_share_memory(value, array._values):
            return ndarray(value, array._memory)
    fresh.append(own(np.asarray(value, order=order)))
    return fresh[-1]


def compute(function, args, keywords, *, writes=(), keep_layout=False, creates=False):
    """Run a NumPy function as CuPy would: on device arrays only, with no warnings or scalars."""
    reads, outs = [], []
    args = unwrap(tuple(args), reads)
    keywords = {k: unwrap(v, outs if k == "out" else reads) for k, v in keywords.items()}
    if not (reads or creates):
        raise TypeError(f"{function.__name__} needs a device array")
    with np.errstate(all="ignore"):
        result = function(*args, **keywords)
    fresh = []
    result = _wrap(result, outs + reads, fresh, "K" if keep_layout else "C")
    if written := [*fresh, *outs, *writes]:
        counts.launches += 1
        queue(reads, written)
    return result


class _Address(int):
    """The pointer in __cuda_array_interface__, from which `asarray` finds the array again."""


class ndarray:
    __slots__ = ("__weakref__", "_memory", "_values")
    __hash__ = None
    __array_priority__ = 100

    def __init__(self, values, memory):
        self._values, self._memory = values, memory

    @property
    def device(self):
        return Device(self._memory.device)

    @property
    def data(self):
        return MemoryPointer(self._values.ctypes.data if self.size else 0, self._memory)

    @property
    def flags(self):
        flags = self._values.flags
        return SimpleNamespace(c_contiguous=flags.c_contiguous, f_contiguous=flags.f_contiguous)

    @property
    def T(self):
        return ndarray(self._values.T, self._memory)

    @property
    def mT(self):
        return ndarray(self._values.mT, self._memory)

    def __len__(self):
        return len(self._values)

    def __iter__(self):
        return (self[i] for i in range(len(self)))

    def _index(self, key):
        """NumPy's form of an index, and the arrays in it. Host arrays are allowed, as in CuPy."""
        arrays = []
        parts = list(key) if isinstance(key, tuple) else [key]
        for place, part in enumerate(parts):
            if isinstance(part, list | np.ndarray):
                part = cupy.asarray(part, None if np.size(part) else np.int64)
            if isinstance(part, slice):  # CuPy reads bounds with int(), which waits
                bounds = (part.start, part.stop, part.step)
                part = slice(*(int(b) if isinstance(b, ndarray) else b for b in bounds))
            parts[place] = unwrap(part, arrays)
        if not any(part is Ellipsis for part in parts):
            parts.append(Ellipsis)  # a single element is then a view, not a scalar
        masks = sum(array.dtype == bool for array in arrays)
        return tuple(parts), arrays, masks

    def __getitem__(self, key):
        key, arrays, masks = self._index(key)
        if not arrays:
            return ndarray(self._values[key], self._memory)
        if masks:
            get_current_stream().synchronize()
        return compute(lambda values, *_: np.array(values[key]), (self, *arrays), {})

    def __setitem__(self, key, value):
        key, arrays, masks = self._index(key)
        if isinstance(value, list | tuple | np.ndarray):
            raise ValueError("non-scalar numpy.ndarray cannot be used for fill")
        if masks:
            get_current_stream().synchronize()

        def assign(values, source, *_):
            values[key] = source

        compute(assign, (self, value, *arrays), {}, writes=[self])

    def fill(self, value):
        self[...] = value

    def copy(self, order="C"):
        """Onto the current device, without waiting for work on the one that the array is on."""
        if self._memory.device != runtime.getDevice() and not self._values.flags.forc:
            with self.device:
                self = self.copy(order)
        result = own(self._values.copy(order))
        counts.launches += 1
        queue([self], [result], peers=True)
        return result

    def astype(self, dtype, order="K", *, copy=True):
        keywords = {"order": order, "copy": copy}
        return compute(np.ndarray.astype, (self, dtype), keywords, keep_layout=True)

    def sort(self, axis=-1):
        compute(np.ndarray.sort, (self, axis), {}, writes=[self])

    def get(self, stream=None, order="C", out=None):
        if out is None:
            out = np.empty_like(self._values, order=order)
        elif not isinstance(out, np.ndarray):
            raise TypeError("Only numpy.ndarray can be obtained from cupy.ndarray")
        self._check_host_partner(out)
        if not (out.flags.c_contiguous or out.flags.f_contiguous):
            raise RuntimeError("`out` cannot be specified when copying to non-contiguous ndarray")
        with self.device:
            stream = stream or get_current_stream()
            queue([self], stream=stream)
        stream.synchronize()
        counts.downloads += 1
        counts.downloaded_bytes += self.nbytes
        out[...] = self._values
        return out

    def set(self, arr, stream=None):
        if not isinstance(arr, np.ndarray):
            raise TypeError("Only numpy.ndarray can be set to cupy.ndarray")
        self._check_host_partner(arr)
        if not (self.flags.c_contiguous or self.flags.f_contiguous):
            raise RuntimeError("Cannot set to non-contiguous array")
        arr = np.asarray(arr, order="C" if self.flags.c_contiguous else "F")
        with self.device:
            stream = stream or get_current_stream()
            step = queue(writes=[self], stream=stream)
        self._values[...] = arr
        counts.uploads += 1
        counts.uploaded_bytes += self.nbytes
        if not watch_if_pinned(arr, stream, step, keep_alive=False):
            counts.synchronizations += 1  # the driver may wait before it stages pageable memory

    def _check_host_partner(self, host):
        if host.dtype != self.dtype:
            raise TypeError(f"{self.dtype} array cannot be copied to or from {host.dtype} array")
        if host.shape != self.shape:
            raise ValueError(f"Shape mismatch: {self.shape} and {host.shape}")

    def __array__(self, dtype=None, copy=None):
        raise TypeError(
            "Implicit conversion to a NumPy array is not allowed. "
            "Please use `.get()` to construct a NumPy array explicitly."
        )

    def __array_ufunc__(self, ufunc, method, *inputs, **keywords):
        if method != "__call__" or not hasattr(cupy, ufunc.__name__):
            return NotImplemented
        return getattr(cupy, ufunc.__name__)(*inputs, **keywords)

    def __array_function__(self, function, types, args, keywords):
        module = cupy.linalg if "linalg" in function.__module__ else cupy
        if not hasattr(module, function.__name__) or any(t is not ndarray for t in types):
            return NotImplemented
        return getattr(module, function.__name__)(*args, **keywords)

    def __reduce__(self):
        return cupy.array, (self.get(),)

    @property
    def __cuda_array_interface__(self):
        address = _Address(self.data.ptr)
        address.array = self
        interface = self._values.__array_interface__
        shared = {key: interface[key] for key in ("shape", "strides", "typestr", "descr")}
        return {**shared, "data": (address, False), "stream": 1, "version": 3}

    def __dlpack_device__(self):
        return CUDA_IN_DLPACK, self._memory.device

    def __dlpack__(self, *, stream=None, max_version=None, dl_device=None, copy=None):
        if stream != -1:  # mpi4py alone asks for no ordering
            if self._memory.device != runtime.getDevice():
                raise BufferError("an array is exported on the device that it is on")
            return SimpleNamespace(array=self)
        if not settings.cuda_aware_mpi:
            raise BufferError("a device array was handed to an MPI that is not CUDA-aware")
        self._memory.access_from_host()
        return self._values.__dlpack__(max_version=max_version)


def _forward(name):
    return property(operator.attrgetter(f"_values.{name}"))


def _through_host(name):
    return lambda self, *args: getattr(self.get(), name)(*args)


def _like_function(name):
    return lambda self, *args, **keywords: getattr(cupy, name)(self, *args, **keywords)


def _like_numpy_method(name):
    method = getattr(np.ndarray, name)
    return lambda self, *args, **keywords: compute(method, (self, *args), keywords)


def _add_operator(symbol, name):
    setattr(ndarray, f"__{symbol}__", _like_function(name))
    setattr(ndarray, f"__r{symbol}__", lambda self, other: getattr(cupy, name)(other, self))
    setattr(ndarray, f"__i{symbol}__", lambda a, b: getattr(cupy, name)(a, b, out=a))


# fmt: off
for _name in ("shape", "dtype", "ndim", "size", "strides", "itemsize", "nbytes"):
    setattr(ndarray, _name, _forward(_name))
for _name in ("item", "tolist", "tobytes", "__float__", "__int__", "__bool__", "__repr__",
              "__str__", "__format__"):
    setattr(ndarray, _name, _through_host(_name))
for _name in ("all", "any", "argmax", "argmin", "argsort", "clip", "cumprod", "cumsum", "diagonal",
              "dot", "max", "mean", "min", "nonzero", "prod", "ravel", "repeat", "round", "squeeze",
              "std", "sum", "swapaxes", "take", "trace", "var"):
    setattr(ndarray, _name, _like_function(_name))
for _name in ("reshape", "transpose", "flatten", "view"):
    setattr(ndarray, _name, _like_numpy_method(_name))
for _symbol, _name in {
    "neg": "negative", "pos": "positive", "abs": "absolute", "invert": "invert", "eq": "equal",
    "ne": "not_equal", "lt": "less", "le": "less_equal", "gt": "greater", "ge": "greater_equal",
}.items():
    setattr(ndarray, f"__{_symbol}__", _like_function(_name))
for _symbol, _name in {
    "add": "add", "sub": "subtract", "mul": "multiply", "truediv": "divide", "pow": "power",
    "floordiv": "floor_divide", "mod": "remainder", "and": "bitwise_and", "or": "bitwise_or",
    "xor": "bitwise_xor", "lshift": "left_shift", "rshift": "right_shift", "matmul": "matmul",
}.items():
    _add_operator(_symbol, _name)
# fmt: on
