"""The tensor-core products and the loop's small kernels, against their array expressions."""

import numpy as np
import pytest

from gpu_ppls.backends.cuda import CudaDevice, gpu
from gpu_ppls.backends.cuda.kernels import CudaKernels
from gpu_ppls.backends.cuda.tensor_kernels import TensorCoreKernels, check_tensor_cores
from gpu_ppls.rows import IndexedRows
from tests.conftest import STAND_IN
from tests.cuda.cases import (
    REFERENCE,
    Fenced,
    assert_close,
    check_column_sums,
    check_gram,
    check_operation,
    check_products,
    check_project,
    check_residuals,
    draw,
    matrix,
)
from tests.launching import python

TYPES = pytest.mark.parametrize("dtype", [np.float32, np.float64])


@TYPES
@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize(
    ("n", "m", "l"),
    [(1, 1, 1), (700, 5, 2), (131, 62, 1), (67, 63, 1), (45, 120, 20), (150, 127, 1), (33, 400, 3)],
)
def test_gram(device, cupy, thread_order, n, m, l, is_weighted, dtype):
    X = matrix(n, m, dtype)
    check_gram(device, X, Fenced(cupy, X, padding=3).array, l, is_weighted)


@TYPES
@pytest.mark.parametrize(
    ("n", "m", "count"),
    [(1, 1, 1), (300, 37, 8), (129, 132, 9), (75, 64, 24), (9, 1030, 3), (20, 1100, 41)],
)
@pytest.mark.parametrize("check", [check_project, check_residuals])
def test_scores_and_residuals(device, cupy, thread_order, check, n, m, count, dtype):
    X = matrix(n, m, dtype)
    check(device, X, Fenced(cupy, X).array, count)


@TYPES
def test_indexed_rows_are_read_in_place(device, cupy, dtype):
    X, index = matrix(90, 72, dtype), np.flatnonzero(np.arange(90) % 3)
    X[::3] = np.nan
    rows = IndexedRows(cupy.asarray(X), cupy.asarray(index))
    check_gram(device, X[index], rows, 2, is_weighted=True)
    check_project(device, X[index], rows, 5)
    check_column_sums(device, X[index], rows, 5)


def test_the_shift_is_subtracted_before_the_product(device):
    X, shift = matrix(50, 20) + 1e12, np.full(20, 1e12)
    check_operation(device, "project", [X, shift, *draw((3, 20), (50, 3))])


def test_the_array_expressions_can_be_selected(cupy, monkeypatch):
    monkeypatch.setenv("GPU_PPLS_KERNELS", "arrays")
    device, X = CudaDevice(0), matrix(70, 24)
    assert type(device.kernels) is CudaKernels
    check_products(device, X, cupy.asarray(X))


@pytest.mark.parametrize(("B", "l", "m", "count"), [(1, 1, 1, 1), (3, 1, 500, 7), (2, 5, 33, 300)])
def test_loop_operations(device, thread_order, B, l, m, count):
    V, A, other, b, out = draw((B, l, m), (B, count, m), (B, count, m), (B, 1, m), (B, 1, m))
    check_operation(device, "subtract_projection", [V, A, other])
    check_operation(device, "compute_inner", [V, b])
    b[0] = 0
    check_operation(device, "normalize", [b, out])


@pytest.mark.parametrize("l", [1, 2, 7, 32, 33])
@pytest.mark.parametrize("gap", [1, 1e-6])
def test_leading_eigenvectors(device, cupy, thread_order, l, gap):
    vectors, scales = np.linalg.qr(draw((3, l, l))[0])[0], np.array([1, 1e-200, 1e100])
    values = np.append(np.linspace(0, 1, l - 1), 1 + gap) * scales[:, None, None]
    C = (vectors * values) @ vectors.mT
    found = device.kernels.compute_leading_eigenvectors(cupy.asarray(C + C.mT)).get()
    expected = vectors[:, None, :, -1]
    np.testing.assert_allclose(found * np.sign(found @ expected.mT), expected, atol=1e-13 / gap)


def test_a_matrix_of_zeros_has_a_finite_eigenvector(device, cupy):
    vectors = device.kernels.compute_leading_eigenvectors(cupy.zeros((1, 3, 3)))
    assert np.isfinite(vectors.get()).all()


@pytest.mark.parametrize(("n", "count", "l"), [(1, 1, 1), (300, 6, 1), (129, 3, 11), (5, 0, 2)])
@pytest.mark.parametrize("is_weighted", [False, True])
def test_errors(device, cupy, thread_order, n, count, l, is_weighted):
    arrays = draw((2, count + 1, l), (n, count), (count, l), (n, l), l, n)
    arrays[-1] = np.maximum(arrays[-1], 0) if is_weighted else None
    if is_weighted:
        arrays[3][arrays[-1] == 0] = 1e200  # a removed row may hold anything
    on_device = [array if array is None else cupy.asarray(array) for array in arrays]
    device.kernels.add_errors(*on_device)
    REFERENCE.add_errors(*arrays)
    assert_close(on_device[0].get(), arrays[0])


def test_a_gpu_whose_tensor_cores_fail_the_check_gets_the_array_expressions(cupy, monkeypatch):
    assert type(CudaDevice(0).kernels) is TensorCoreKernels
    monkeypatch.setattr(gpu, "check_tensor_cores", check_tensor_cores.__wrapped__)
    monkeypatch.setattr(TensorCoreKernels, "project", lambda self, X, v, R, T: T.fill(1))
    assert type(CudaDevice(0).kernels) is CudaKernels


def test_gpus_before_ampere_get_the_array_expressions():
    code = (
        "from gpu_ppls.backends.cuda import CudaDevice; print(type(CudaDevice(0).kernels).__name__)"
    )
    ran = python("-c", code, env={"PYTHONPATH": str(STAND_IN), "STANDIN_CAPABILITY": "70"})
    assert ran.stdout.strip() == "CudaKernels", ran.stderr
