"""cuBLAS's symmetric update, with the traps of CuPy's wrapper."""

import numpy as np

from cupy._array import compute
from cupy._creation import asarray


def syrk(trans, a, out=None, alpha=1.0, beta=0.0, lower=False):
    if a.dtype.char not in "fd" or trans not in ("N", "T"):
        raise TypeError("invalid dtype or trans")
    if not (a.flags.c_contiguous or a.flags.f_contiguous):
        raise AssertionError("CuPy's syrk is silently wrong on a non-contiguous matrix")
    if a.size == 0:
        raise RuntimeError("CUBLAS_STATUS_INVALID_VALUE: a leading dimension may be 0")
    if a.size >= 2**31:
        raise OverflowError("cuBLAS sizes are 32-bit")
    n = a.shape[trans == "T"]
    if out is None:
        out, beta = asarray(np.zeros((n, n), a.dtype, order="F")), 0.0
    assert out.shape == (n, n) and out.dtype == a.dtype
    a = a.astype(a.dtype, "C" if out.flags.c_contiguous else "F", copy=False)

    def update(A, C):
        product = alpha * (A.T @ A if trans == "T" else A @ A.T)
        triangle = np.tri(n, dtype=bool)
        np.copyto(
            C, product + beta * C if beta else product, where=triangle if lower else triangle.T
        )

    compute(update, (a, out), {}, writes=[out])
    return out
