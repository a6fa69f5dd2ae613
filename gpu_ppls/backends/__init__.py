"""Devices and their kernels. Only this package imports CuPy or Numba."""
