"""The preprocessing kernel against its array expression."""

import numpy as np
import pytest

from gpu_ppls.backends.cpu import CpuDevice
from gpu_ppls.backends.cuda.row_transform import CudaRowTransform
from gpu_ppls.backends.row_operations import RowTransform
from gpu_ppls.matrix.preprocessing import Preprocessing, parse_steps
from tests.cuda.cases import Fenced, assert_close, matrix

STEPS = parse_steps(
    ["absorbance", "savgol:4:2", "detrend:2", "snv", "savgol:5:3:1", "msc", "normalize"]
)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("n", "m", "starts"), [(1, 5, ()), (140, 33, (5,)), (3, 300, (7, 201)), (2, 7001, (130,))]
)
@pytest.mark.parametrize("shared_bytes", [0, 160 << 10])
def test_all_steps_match(device, cupy, thread_order, n, m, starts, dtype, shared_bytes):
    device.kernels.gpu = device.kernels.gpu._replace(processors=1, shared_bytes=shared_bytes)
    X, expected = abs(matrix(n, m, dtype)) + dtype(1), np.empty((n, m))
    preprocessing = Preprocessing(STEPS, starts, (matrix(1, m)[0],))
    program = preprocessing.create_operations(m), preprocessing.get_bounds(m)
    RowTransform(*program, CpuDevice(1)).apply(X, expected)
    source, out = Fenced(cupy, X, padding=3, offset=1), Fenced(cupy, np.zeros((n, m)))
    CudaRowTransform(*program, device).apply(source.array, out.array)
    assert_close(out.get(), expected)
    np.testing.assert_array_equal(source.get(), X)


def test_shorter_rows_keep_the_shared_memory_limit(device, cupy):
    for m in (5000, 4000, 5000):
        preprocessing, X = Preprocessing(parse_steps(["normalize"]), ()), matrix(1, m)
        program = preprocessing.create_operations(m), preprocessing.get_bounds(m)
        CudaRowTransform(*program, device).apply(cupy.asarray(X), out := cupy.empty((1, m)))
        assert_close(out.get(), X / np.linalg.norm(X))
