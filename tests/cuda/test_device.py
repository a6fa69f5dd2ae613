"""Choosing a GPU, moving arrays, memory, and cuBLAS."""

import numpy as np
import pytest

from gpu_ppls.backends.cuda import (
    CudaDevice,
    as_device_array,
    get_gpu_count,
    get_unavailable_reason,
)
from gpu_ppls.backends.cuda import kernels as kernels_module
from gpu_ppls.errors import CapacityError, InputError, SetupError
from tests.conftest import REAL_GPU
from tests.cuda.cases import assert_close, check_sweep, matrix
from tests.launching import python

REPORT = "from gpu_ppls.backends.cuda import *; print(get_gpu_count(), get_unavailable_reason())"


def test_a_gpu_is_found(device):
    assert get_gpu_count() >= 1
    assert get_unavailable_reason() == ""
    assert device.name == "cuda:0" and device.description and device.gpu_id
    assert 1e10 < device.rates.flops < 1e15 and 1e10 < device.rates.memory_bytes < 1e14


@pytest.mark.parametrize(
    ("before", "env", "remedy"),
    [
        ("import sys; sys.modules['cupy'] = None", {}, "pip install '.[cuda13]'"),
        ("import sys; sys.modules['cupy.cublas'] = None", {}, "no cuBLAS: run pip install"),
        ("", {"CUDA_VISIBLE_DEVICES": ""}, "check CUDA_VISIBLE_DEVICES"),
    ],
)
def test_no_gpu_gives_one_line_with_a_remedy(cupy, before, env, remedy):
    (line,) = python("-c", f"{before}\n{REPORT}", env=env).stdout.splitlines()
    assert line.startswith("0 ") and remedy in line


@pytest.mark.skipif(REAL_GPU, reason="there is a driver")
def test_real_cupy_without_a_driver():
    (line,) = python("-c", REPORT, env={"PYTHONPATH": ""}).stdout.splitlines()
    assert line.startswith(("0 no NVIDIA driver", "0 CuPy is not installed"))


def test_importing_the_device_does_not_import_cupy():
    code = "import sys, gpu_ppls.backends.cuda; print('cupy' in sys.modules)"
    assert python("-c", code).stdout.strip() == "False"


def test_a_gpu_that_is_not_there(cupy):
    with pytest.raises(SetupError, match="there is no GPU 99"):
        CudaDevice(99)


def test_active_restores_the_gpu_and_pin_keeps_it(cupy, two_gpus):
    second = CudaDevice(1)
    with pytest.raises(KeyError), second.activate():
        assert cupy.zeros(1).device.id == 1
        raise KeyError
    assert cupy.cuda.runtime.getDevice() == 0
    second.pin()
    pinned = cupy.cuda.runtime.getDevice()
    CudaDevice(0).pin()
    assert pinned == 1
    assert second.gpu_id != CudaDevice(0).gpu_id


def test_large_shared_memory_works_on_each_gpu(cupy, two_gpus):
    X = matrix(5, 4096)
    for device in map(CudaDevice, (0, 1)):
        with device.activate():
            check_sweep(device, X, cupy.asarray(X))


def test_exhausted_memory_is_a_capacity_error(cupy, memory_limit):
    memory_limit(1 << 20)
    with pytest.raises(CapacityError, match="cuda:0 ran out of memory"), CudaDevice(0).activate():
        cupy.empty(1 << 27)


def test_free_memory_honours_the_limit_and_counts_free_blocks(cupy, memory_limit):
    roomy = CudaDevice(0)
    memory_limit(32 << 20)
    device = CudaDevice(0)
    free = device.get_free_memory()
    taken = cupy.empty(1 << 20)
    assert device.get_free_memory() == free - taken.nbytes
    del taken
    assert device.get_free_memory() == free
    assert 6 * 8 * device.tile_elements < free / 8
    assert device.tile_elements < roomy.tile_elements
    assert device.feed.block_bytes < roomy.feed.block_bytes


def test_ranks_on_one_gpu_share_its_memory(cupy, standin):
    cupy.get_default_memory_pool().free_all_blocks()
    device = CudaDevice(0)
    assert device.get_free_memory(4) == device.get_free_memory() // 4


@pytest.mark.parametrize("dtype", ["f4", ">f8", "i2", "?", "g"])
def test_upload_and_download(device, dtype):
    host = np.asfortranarray(matrix(5, 3)).astype(dtype)
    uploaded = device.upload(host)
    assert uploaded.flags.c_contiguous
    assert device.upload(uploaded) is uploaded
    np.testing.assert_array_equal(device.download(uploaded), host)


@pytest.mark.parametrize("size", [0, 1, 1000])
def test_download_into_pinned_memory(device, cupy, size):
    pinned = device.allocate_pinned(size)
    device.download(cupy.arange(float(size)), out=pinned)
    np.testing.assert_array_equal(pinned, np.arange(size))


def test_upload_waits_for_the_other_gpu(device, cupy, two_gpus):
    with cupy.cuda.Device(1):
        far = (cupy.asarray(matrix(6, 4)) * 2)[:, ::2]
    near = device.upload(far)
    with cupy.cuda.Device(1):
        far[...] = 0
    assert near.device.id == 0
    np.testing.assert_array_equal(near.get(), 2 * matrix(6, 4)[:, ::2])


class WithDlpack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


class WithInterface:
    def __init__(self, array):
        self.array, self.__cuda_array_interface__ = array, array.__cuda_array_interface__


@pytest.mark.parametrize("foreign", [WithDlpack, WithInterface, lambda array: array])
def test_foreign_arrays_are_viewed_on_their_own_gpu(cupy, foreign):
    with cupy.cuda.Device(get_gpu_count() - 1):
        array = cupy.asarray(matrix(4, 6))[:, 1:]
        wrapped = foreign(array)
    view = as_device_array(wrapped)
    assert isinstance(view, cupy.ndarray)
    assert (view.data.ptr, view.strides, view.device) == (array.data.ptr, (48, 8), array.device)


def test_a_host_array_is_not_a_device_array(cupy):
    with pytest.raises(InputError, match="cannot use this ndarray as a GPU array"):
        as_device_array(np.ones(3))


@pytest.mark.parametrize(("n", "m"), [(1, 1), (1, 7), (9, 1), (0, 3), (50, 33)])
def test_gram_by_syrk(device, cupy, monkeypatch, n, m):
    monkeypatch.setattr(kernels_module, "_MAX_CUBLAS_ELEMENTS", 500)
    kernels = kernels_module.CudaKernels(cupy, 200, 0, device.kernels.gpu)
    Z, G = matrix(n, m), cupy.zeros((2, m, m))[1]
    for _ in range(2):
        kernels._add_outer_products(G, cupy.asarray(Z))
    kernels.symmetrize(G)
    assert_close(G.get(), 2 * Z.T @ Z)


def test_gram_refuses_what_syrk_would_misread(device, cupy):
    with pytest.raises(ValueError, match="C-ordered"):
        device.kernels._add_outer_products(cupy.zeros((2, 2)), cupy.ones((5, 4))[:, :2])


def test_local_work_neither_waits_nor_copies_x(device, cupy, standin):
    n, m = 12_000, 40
    X, v, f, t = cupy.asarray(matrix(n, m)), cupy.ones(m), cupy.ones(n), cupy.empty(n)
    sums, G, shift = cupy.zeros((2, m)), cupy.zeros((m + 2, m + 2)), cupy.ones(m + 1)
    with standin.counting() as counts:
        device.upload(np.ones(3))
        device.kernels.sweep(X, v, v, t, f)
        device.kernels.add_column_sums(X, v, f[:, None], sums)
        device.kernels.add_gram(G, X, f[:, None], shift, None)
        device.kernels.project(X, v, v[None], t[:, None])
    assert (counts.synchronizations, counts.launches, counts.raw_launches) == (0, 7, 7)
    assert counts.allocated_bytes < X.nbytes / 20
