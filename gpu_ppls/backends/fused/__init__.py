"""Numba loops for the expressions of `Kernels`. Importing this package loads Numba."""

from gpu_ppls.backends.fused.kernels import FusedKernels

__all__ = ["FusedKernels"]
