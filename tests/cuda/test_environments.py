"""Old GPUs, MIG slices, unified memory and unwritable home directories, all simulated."""

import os

import pytest

from gpu_ppls import SetupError
from gpu_ppls.backends.cuda import CudaDevice, get_gpu_count, get_unavailable_reason, gpu
from gpu_ppls.backends.cuda.properties import query_gpu
from gpu_ppls.backends.selection import open_device
from tests.conftest import REAL_GPU
from tests.cuda.test_device import REPORT
from tests.launching import python

pytestmark = pytest.mark.skipif(REAL_GPU, reason="it patches the stand-in")


@pytest.fixture
def set_properties(cupy, monkeypatch):
    runtime, original = cupy.cuda.runtime, cupy.cuda.runtime.getDeviceProperties
    query_gpu.cache_clear()
    yield lambda **new: monkeypatch.setattr(
        runtime, "getDeviceProperties", lambda index: original(index) | new
    )
    query_gpu.cache_clear()


def test_cuda_13_leaves_old_gpus_unused(cupy, monkeypatch):
    capabilities = ["70", "90"]
    getter = property(lambda device: capabilities[device.id])
    monkeypatch.setattr(cupy.cuda.Device, "compute_capability", getter)
    assert open_device("per-rank", 0, 1).name == "cuda:1"
    with pytest.raises(SetupError, match=r"GPU 0 .*\[cuda12\]"):
        open_device("cuda:0", 0, 1)
    capabilities[1] = "60"
    assert get_gpu_count() == 0 and "pip install '.[cuda12]'" in get_unavailable_reason()
    monkeypatch.setattr(cupy.cuda.runtime, "runtimeGetVersion", lambda: 12090)
    assert get_gpu_count() == 2


@pytest.mark.parametrize(
    ("listing", "extra"),
    [("7.0, 580.65.06", "cuda12"), ("9.0, 570.1", "cuda12"), ("7.5, 580.65", "cuda13")],
)
def test_the_advice_without_cupy_suits_the_gpu(tmp_path, listing, extra):
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{listing}'\n")
    (tmp_path / "nvidia-smi").chmod(0o700)
    script = f"import sys; sys.modules['cupy'] = None\n{REPORT}"
    assert f"pip install '.[{extra}]'" in python("-c", script, env={"PATH": str(tmp_path)}).stdout


def test_real_cupy_loads_with_an_unwritable_home(tmp_path):
    env = {"PYTHONPATH": "", "HOME": os.devnull, "TMPDIR": str(tmp_path)}
    done = python("-c", REPORT, env=env)
    assert done.stdout.startswith(("0 no NVIDIA driver", "0 CuPy is not installed")), done.stderr
    assert not list(tmp_path.iterdir())


def test_mig_slices_have_distinct_ids(cupy, set_properties, monkeypatch):
    monkeypatch.setattr(cupy.cuda.Device, "pci_bus_id", "0000:01:00.0")
    assert CudaDevice(0).gpu_id != CudaDevice(1).gpu_id


def test_unified_memory_includes_the_page_cache(cupy, set_properties, monkeypatch):
    set_properties(integrated=1)
    monkeypatch.setattr(gpu, "get_free_host_memory", lambda rank_count: 10**11 // rank_count)
    pooled = cupy.get_default_memory_pool().free_bytes
    assert CudaDevice(0).get_free_memory(2) == 5 * 10**10 + pooled()
