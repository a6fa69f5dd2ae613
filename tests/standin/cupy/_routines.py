"""CuPy's functions, made from NumPy's with CuPy's restrictions."""

from operator import attrgetter
from pathlib import Path

import numpy as np

from cupy._array import compute, ndarray
from cupy.cuda import get_current_stream
from cupy.cuda.memory import Allocation
from cupy.standin import counts

_HERE = Path(__file__).parent

UFUNCS = (_HERE / "ufuncs.txt").read_text().split()
KEYWORDS = {
    name: keywords
    for name, *keywords in map(str.split, (_HERE / "functions.txt").read_text().splitlines()[1:])
}

# fmt: off
_NEED_NO_ARRAY = {
    "arange", "diag_indices", "eye", "full", "identity", "indices", "linspace", "logspace", "ones",
    "tri", "tril_indices", "triu_indices", "zeros",
}
# The host needs a value from the device, mostly the size of the result.
_WAIT = {
    "argwhere", "bincount", "compress", "delete", "extract", "flatnonzero", "histogram",
    "intersect1d", "nonzero", "place", "setdiff1d", "setxor1d", "tril_indices", "trim_zeros",
    "triu_indices", "union1d", "unique", "unique_values", "linalg.lstsq",
}
_WRITE_FIRST = {"copyto", "fill_diagonal", "place", "put", "put_along_axis", "putmask"}
_KEEP_LAYOUT = {
    "astype", "copy", "einsum", "full", "full_like", "ones", "ones_like", "zeros", "zeros_like",
}
# fmt: on
_NOT_SOLVERS = {"linalg.norm", "linalg.cross", "linalg.matrix_transpose", "linalg.tensordot"}


def _check_keywords(name, keywords, allowed):
    for keyword in keywords.keys() - allowed:
        raise TypeError(f"{name}() got an unexpected keyword argument {keyword!r}")


def function(name):
    original = attrgetter(name)(np)

    def routine(*args, **keywords):
        _check_keywords(name, keywords, KEYWORDS[name])
        if name in _WAIT or (name == "where" and len(args) == 1):
            get_current_stream().synchronize()
        if name.startswith("linalg.") and name not in _NOT_SOLVERS:
            counts.solver_calls += 1
        return compute(
            original,
            args,
            keywords,
            writes=args[:1] if name in _WRITE_FIRST else (),
            keep_layout=name in _KEEP_LAYOUT,
            creates=name in _NEED_NO_ARRAY,
        )

    return routine


def ufunc(name):
    original = getattr(np, name)

    def routine(*args, **keywords):
        _check_keywords(name, keywords, ("out", "dtype", "casting"))
        for argument in args:
            if not (isinstance(argument, ndarray) or np.isscalar(argument)):
                raise TypeError(f"Unsupported type {type(argument)}")
        if len(args) > original.nin:
            args, keywords["out"] = args[: original.nin], args[original.nin :]
        return compute(original, args, keywords, creates=True)

    return routine


def matmul(a, b, out=None):
    """It takes memory, as CuPy's does, for a copy of each operand that gemm cannot read as is."""
    if not (isinstance(a, ndarray) and isinstance(b, ndarray)):
        raise TypeError(f"Unsupported types {type(a)} and {type(b)}")
    dtype = np.promote_types(a.dtype, b.dtype)
    batched = max(a.ndim, b.ndim) > 2
    copies = [
        Allocation(x.size * dtype.itemsize)
        for x in (a, b)
        if x.dtype != dtype or not (x.flags.c_contiguous or (x.flags.f_contiguous and not batched))
    ]
    counts.launches += len(copies)
    return compute(np.matmul, (a, b), {} if out is None else {"out": out})


def dot(a, b, out=None):
    """On vectors and matrices it is `matmul`, copies and all."""
    if out is not None and not out.flags.c_contiguous:
        raise ValueError("Output array must be C-contiguous")
    if out is not None and out.dtype != np.result_type(a.dtype, b.dtype):
        raise ValueError("Not supported dtype combination.")
    plain = all(isinstance(x, ndarray) and x.ndim in (1, 2) for x in (a, b))
    return matmul(a, b, out) if plain else function("dot")(a, b, out=out)


def delegate_to_numpy(name):
    """A question about types or addresses, which the host answers."""

    def routine(*args):
        return getattr(np, name)(*(a._values if isinstance(a, ndarray) else a for a in args))

    return routine
