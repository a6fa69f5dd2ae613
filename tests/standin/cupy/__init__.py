"""A strict stand-in for CuPy on machines without a GPU. Put `tests/standin` first on the path.

It refuses what CuPy refuses, and also what would be silently wrong or racy on a GPU.
`cupy.standin` holds its settings and counters.
"""

import numpy as _np

from cupy import _routines, cuda, lib, linalg, random, standin  # noqa: F401
from cupy._array import ndarray
from cupy._creation import (  # noqa: F401
    array,
    asarray,
    ascontiguousarray,
    asfortranarray,
    asnumpy,
    empty,
    empty_like,
    from_dlpack,
)
from cupy._raw import RawKernel  # noqa: F401
from cupy._routines import matmul  # noqa: F401

__version__ = "14.0.0+standin"

ndarray.__module__ = "cupy"

# fmt: off
_SHARED_WITH_NUMPY = (
    "bool_", "broadcast_shapes", "dtype", "e", "finfo", "float16", "float32", "float64", "floating",
    "iinfo", "inf", "int8", "int16", "int32", "int64", "integer", "intp", "isscalar", "issubdtype",
    "nan", "newaxis", "pi", "promote_types", "uint8", "uint16", "uint32", "uint64",
)
# fmt: on
_ABOUT_ARRAYS = ("may_share_memory", "ndim", "result_type", "shape", "shares_memory", "size")


def get_default_memory_pool():
    return cuda.memory.pool


def get_array_module(*args):
    import cupy

    return cupy if [a for a in args if isinstance(a, ndarray)] else _np


globals().update({name: getattr(_np, name) for name in _SHARED_WITH_NUMPY})
globals().update({name: _routines.delegate_to_numpy(name) for name in _ABOUT_ARRAYS})
globals().update({name: _routines.ufunc(name) for name in _routines.UFUNCS})
globals().update({name: _routines.function(name) for name in _routines.KEYWORDS if "." not in name})
dot = _routines.dot
