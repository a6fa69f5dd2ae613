"""One suite for every device: NumPy, the Numba loops, and CuPy (real or the stand-in)."""

import pytest

from gpu_ppls.backends import cpu


@pytest.fixture(params=["numpy", "numpy in blocks", "numba", "cuda"])
def device(request, monkeypatch):
    monkeypatch.setenv("GPU_PPLS_KERNELS", "arrays" if "numpy" in request.param else "fused")
    if request.param in ("numba", "numpy in blocks"):  # on threads, in several blocks each
        monkeypatch.setattr(cpu.CpuDevice, "small_elements", 0)
        monkeypatch.setattr(cpu, "MIN_THREAD_ELEMENTS", 100)
        monkeypatch.setattr(cpu, "MAX_VIEW_ELEMENTS", 20_000)
    return "cuda" if request.param == "cuda" else "cpu"


@pytest.fixture(params=["auto", "gram", "stream", "deflate"])
def method(request):
    return request.param


@pytest.fixture(params=["gram", "stream", "deflate"])
def each_method(request):
    return request.param
