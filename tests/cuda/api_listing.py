"""Print, as JSON, the public names of whichever `cupy` is found, with their parameters."""

import inspect
import json
import re
from unittest.mock import MagicMock

import cupy

if not hasattr(cupy, "standin"):  # CuPy's wrappers are wanted, but cuBLAS may not be installed
    import cupy_backends.cuda.libs

    cupy_backends.cuda.libs.cublas = MagicMock(
        CUBLAS_OP_N=0, CUBLAS_OP_T=1, CUBLAS_FILL_MODE_LOWER=0, CUBLAS_FILL_MODE_UPPER=1
    )

from cupy import cublas

NAMESPACES = {
    "cupy": cupy,
    "cublas": cublas,
    "linalg": cupy.linalg,
    "random": cupy.random,
    "stride_tricks": cupy.lib.stride_tricks,
    "cuda": cupy.cuda,
    "runtime": cupy.cuda.runtime,
    "ndarray": cupy.ndarray,
    "RawKernel": cupy.RawKernel,
    **{name: getattr(cupy.cuda, name) for name in ("Device", "Event", "MemoryPool", "Stream")},
}


def parameters(function):
    """Names in order, with * before the variable ones; None where they cannot be known."""
    try:
        text = str(inspect.signature(function))
    except (TypeError, ValueError):  # Cython puts the signature in the docstring
        text = (function.__doc__ or "").partition("\n")[0]
    listed = re.match(r"[\w.]*\((.*)\)", text)
    if not (callable(function) and listed):
        return None
    names = re.findall(r"(?:^|, )(?:[\w.]+ )?(\*+\w*|\w+)", listed[1])
    return [name for name in names if name != "self"]


def listing():
    found = {}
    for title, namespace in NAMESPACES.items():
        for name in dir(namespace):
            value = None if name.startswith("_") else getattr(namespace, name, None)
            if value is not None and not inspect.ismodule(value):
                found[f"{title}.{name}"] = parameters(value)
    return found


if __name__ == "__main__":
    print(json.dumps(listing()))
