"""Making device arrays from nothing, from host data and from other libraries' arrays."""

import numpy as np

from cupy._array import CUDA_IN_DLPACK, compute, ndarray, own, queue
from cupy.cuda import get_current_stream, runtime
from cupy.cuda.pinned_memory import watch_if_pinned
from cupy.standin import counts


def _create_poisoned(values):
    kind = values.dtype.kind
    values.fill(np.nan if kind in "fc" else kind == "b" or np.iinfo(values.dtype).max)
    return values


def empty(shape, dtype=float, order="C"):
    # It is filled last, so that a size that the pool refuses costs no host memory.
    array = own(np.empty(shape, dtype, order))
    _create_poisoned(array._values)
    return array


def empty_like(prototype, dtype=None, order="K", *, shape=None):
    return own(_create_poisoned(np.empty_like(prototype._values, dtype, order, shape=shape)))


def array(obj, dtype=None, copy=True, order="K"):
    if not isinstance(obj, ndarray) and hasattr(obj, "__cuda_array_interface__"):
        obj = obj.__cuda_array_interface__["data"][0].array[...]
    if isinstance(obj, ndarray):
        if obj.device.id != runtime.getDevice():
            obj, copy = obj.copy(order), False
        return obj.astype(dtype or obj.dtype, order, copy=bool(copy))
    if isinstance(obj, list | tuple) and obj and all(isinstance(item, ndarray) for item in obj):
        return compute(np.array, (obj, dtype), {})
    host = np.asarray(obj, dtype, order)
    result = own(host.astype(host.dtype.newbyteorder("="), "F" if host.flags.fnc else "C"))
    counts.uploads += 1
    counts.uploaded_bytes += result.nbytes
    # Pageable memory is staged at once, but pinned memory is read in place, later.
    step = queue(writes=[result])
    if host.flags.forc:
        watch_if_pinned(host, get_current_stream(), step, keep_alive=True)
    return result


def asarray(a, dtype=None, order=None):
    return array(a, dtype, None, order or "K")


def ascontiguousarray(a, dtype=None):
    return compute(np.ascontiguousarray, (a, dtype), {})


def asfortranarray(a, dtype=None):
    return compute(np.asfortranarray, (a, dtype), {}, keep_layout=True)


def asnumpy(a, stream=None, order="C", out=None):
    return a.get(stream, order, out) if isinstance(a, ndarray) else np.asarray(a, order=order)


def from_dlpack(array):
    if array.__dlpack_device__()[0] != CUDA_IN_DLPACK:
        raise TypeError("CPU arrays cannot be directly imported to CuPy")
    return array.__dlpack__(stream=1).array[...]
