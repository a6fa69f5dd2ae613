import gc

import pytest

from gpu_ppls.backends.cuda import CudaDevice
from tests.conftest import REAL_GPU


@pytest.fixture
def standin(cupy):
    """The stand-in's counters and settings, for tests that a real GPU cannot run."""
    if REAL_GPU:
        pytest.skip("needs the stand-in")
    return cupy.standin


@pytest.fixture
def device(cupy):
    device = CudaDevice(0)
    with device.activate():
        yield device
        device.synchronize()


@pytest.fixture
def two_gpus(cupy):
    if cupy.cuda.runtime.getDeviceCount() < 2:
        pytest.skip("needs two GPUs")


@pytest.fixture(params=["forward", "reversed"])
def thread_order(request, cupy, monkeypatch):
    """A race shows in one order or the other. On a real GPU this is only a repeat."""
    if not REAL_GPU:
        monkeypatch.setattr(cupy.standin.settings, "reverse_threads", request.param == "reversed")


@pytest.fixture
def memory_limit(cupy):
    """Call it to leave the pool only so many more bytes."""
    pool = cupy.get_default_memory_pool()
    before = pool.get_limit()

    def lower(size):
        gc.collect()
        pool.free_all_blocks()
        pool.set_limit(size=pool.total_bytes() + size)

    yield lower
    pool.set_limit(size=before)
