"""The kernels' results, on a GPU or on the fiber build of the same source."""

import mmap
from dataclasses import replace

import numpy as np
import pytest

from gpu_ppls.backends.cuda.launches import MAX_VECTORS
from tests.conftest import REAL_GPU
from tests.cuda.cases import (
    Fenced,
    assert_close,
    check_column_sums,
    check_products,
    check_sweep,
    matrix,
)

TYPES = pytest.mark.parametrize("dtype", [np.float32, np.float64])


def use_small_panels(device, m):
    """Take the path of GPUs without clusters, with panels of about 35 float64 rows."""
    kernels = device.kernels
    share = 35 * 8 * m / kernels.gpu.l2_bytes
    kernels.gpu = kernels.gpu._replace(shared_bytes=0, processors=8)
    kernels.tuning = replace(kernels.tuning, panel_fraction=share)


@TYPES
@pytest.mark.parametrize(
    ("n", "m"),
    [
        *[(1, 1), (5000, 1), (1300, 3), (1100, 8), (700, 9), (300, 32), (211, 50), (97, 128)],
        *[(131, 255), (67, 256), (61, 257), (53, 300), (1, 512), (47, 513), (2, 1000), (41, 1024)],
        *[(23, 1025), (29, 2048), (11, 2049), (19, 4096), (11, 4097), (3, 8192), (9, 20_000)],
        *[(5, 9000), (3, 16_384), (3, 32_768), (3, 32_769), (11, 40_000)],
    ],
)
def test_sweep_of_any_shape(device, cupy, thread_order, n, m, dtype):
    X = matrix(n, m, dtype)
    check_sweep(device, X, Fenced(cupy, X).array)


@TYPES
@pytest.mark.parametrize(("n", "m"), [(1, 5), (150, 1024), (149, 1027), (71, 2052), (9, 5000)])
def test_sweep_by_panels(device, cupy, thread_order, n, m, dtype):
    use_small_panels(device, m)
    X = matrix(n, m, dtype)
    check_sweep(device, X, Fenced(cupy, X, padding=4).array)


@pytest.mark.parametrize("panels", [False, True])
@pytest.mark.parametrize("options", [(), ("weights",), ("u",), ("out",)])
def test_sweep_with_optional_arguments_left_out(device, cupy, options, panels):
    if panels:
        use_small_panels(device, 300)
    X = matrix(83, 300)
    check_sweep(device, X, Fenced(cupy, X).array, options=options)


@TYPES
@pytest.mark.parametrize(
    ("padding", "offset", "out_offset"), [(4, 0, 0), (1, 0, 0), (0, 1, 0), (2, 2, 0), (0, 0, 1)]
)
def test_any_stride_and_alignment(device, cupy, dtype, padding, offset, out_offset):
    X = matrix(45, 64, dtype)
    fenced = Fenced(cupy, X, padding, offset)
    check_sweep(device, X, fenced.array, out_offset=out_offset)
    check_products(device, X, fenced.array)
    np.testing.assert_array_equal(fenced.get(), X)


@pytest.mark.parametrize(
    "view",
    [
        pytest.param(lambda xp, X: xp.asfortranarray(X), id="fortran"),
        pytest.param(lambda xp, X: X[:, ::2], id="every second column"),
        pytest.param(lambda xp, X: X[::-1], id="rows reversed"),
        pytest.param(lambda xp, X: X[:, ::-1], id="columns reversed"),
        pytest.param(lambda xp, X: X[:, 3:4], id="one column"),
        pytest.param(lambda xp, X: X[:0], id="no rows"),
        pytest.param(lambda xp, X: xp.broadcast_to(X[0], X.shape), id="one row repeated"),
        pytest.param(
            lambda xp, X: xp.lib.stride_tricks.as_strided(X, X.shape, (8, 8)), id="windows"
        ),
        pytest.param(lambda xp, X: (X * 1e8).astype(np.int64), id="int64"),
        pytest.param(lambda xp, X: X.astype(np.float16), id="float16"),
        pytest.param(lambda xp, X: X > 3, id="bool"),
    ],
)
def test_any_layout_and_type(device, cupy, view):
    device.kernels.tile_elements = 500
    X = matrix(70, 24)
    on_device = view(cupy, cupy.asarray(X))
    check_sweep(device, on_device.get(), on_device)
    check_products(device, on_device.get(), on_device)


@pytest.mark.parametrize(("m", "panels"), [(20, False), (600, False), (5000, False), (2052, True)])
def test_deflation_in_place(device, cupy, thread_order, m, panels):
    if panels:
        use_small_panels(device, m)
    X, (v, r), (f, u) = matrix(41, m), matrix(2, m), matrix(2, 41)
    on_device, scores, *vectors = map(cupy.asarray, (X, u, v, r, f))
    sums = device.kernels.sweep(
        on_device, *vectors[:2], scores, vectors[2], u=scores, out=on_device
    )
    Z = X - np.outer(u, v)
    assert_close(on_device.get(), Z)
    assert_close(scores.get(), Z @ r)
    assert_close(sums[:-1].get(), np.append(Z @ r @ Z, f @ Z))


@pytest.mark.parametrize("m", [50, 1000])
def test_sweep_repeats_bit_for_bit(device, cupy, monkeypatch, m):
    X = matrix(300, m)
    first = check_sweep(device, X, cupy.asarray(X))
    if not REAL_GPU:
        monkeypatch.setattr(cupy.standin.settings, "reverse_threads", True)
    second = check_sweep(device, X, cupy.asarray(X))
    for name in first:
        np.testing.assert_array_equal(first[name], second[name])


def test_a_full_sized_grid(device, cupy, thread_order):
    device.kernels.gpu = device.kernels.gpu._replace(processors=132)
    X = matrix(2500, 300)
    check_sweep(device, X, cupy.asarray(X))
    check_products(device, X, cupy.asarray(X))


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_bad_value_reaches_only_its_own_sums(device, cupy, bad):
    X = matrix(50, 21)
    X[49, 20] = bad
    sums = cupy.zeros((2, 21))
    device.kernels.add_column_sums(cupy.asarray(X), cupy.zeros(21), cupy.ones((50, 1)), sums)
    assert np.isfinite(sums.get()).tolist() == [[True] * 20 + [False]] * 2


@TYPES
@pytest.mark.parametrize(
    ("n", "m", "vectors"),
    [
        *[(1, 1, 1), (9000, 1, 2), (1001, 4, 2), (333, 51, 3), (129, 300, 4), (75, 257, 1)],
        *[(37, 1028, MAX_VECTORS), (19, 5001, 2), (40, 30, MAX_VECTORS + 1)],
    ],
)
def test_column_sums_of_any_shape(device, cupy, thread_order, n, m, vectors, dtype):
    X = matrix(n, m, dtype)
    check_column_sums(device, X, Fenced(cupy, X).array, vectors)


def create_strided_copy(cupy, X):
    """X with rows 2^27 elements apart, in memory of which nothing else is touched."""
    shape = (len(X), 2**27)
    if REAL_GPU:
        if cupy.cuda.Device().mem_info[0] < 2 * X.itemsize * np.prod(shape):
            pytest.skip("the GPU is too small")
        view = cupy.empty(shape, X.dtype)[:, : X.shape[1]]
    else:
        flags = mmap.MAP_PRIVATE | getattr(mmap, "MAP_NORESERVE", 0x4000)
        mapping = mmap.mmap(-1, X.itemsize * int(np.prod(shape)), flags)
        values = np.frombuffer(mapping, X.dtype).reshape(shape)[:, : X.shape[1]]
        view = cupy.ndarray(values, cupy.cuda.memory.Allocation(X.nbytes))
    view[...] = cupy.asarray(X)
    return view


@pytest.mark.parametrize(("m", "panels"), [(40, False), (4096, False), (2052, True)])
def test_offsets_beyond_2_to_the_31(device, cupy, m, panels):
    if panels:
        use_small_panels(device, m)
    X = matrix(18 if REAL_GPU else 34, m, np.float32)
    view = create_strided_copy(cupy, X)
    assert view[-1].data.ptr - view.data.ptr > X.itemsize * 2**31
    check_sweep(device, X, view)
    check_products(device, X, view)
    del view
    cupy.get_default_memory_pool().free_all_blocks()


@pytest.mark.parametrize("wrong", [slice(None, None, 2), slice(0, 5)])
def test_a_vector_that_a_kernel_would_misread_is_refused(device, cupy, wrong):
    X, v, f = cupy.ones((4, 6)), cupy.ones(12)[wrong], cupy.ones(4)
    with pytest.raises(ValueError, match="C-ordered float64"):
        device.kernels.sweep(X, v, cupy.ones(6), cupy.empty(4), f)
