"""Holding X on the GPU, and passes over an X that is not there."""

import gc
import threading

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from gpu_ppls.backends.cuda import CudaDevice, feed
from gpu_ppls.rows import IndexedRows, get_storage_dtype
from tests.cuda.cases import matrix

SOURCES = {
    "float64": matrix(101, 7),
    "float32": matrix(101, 7, np.float32),
    "big-endian": matrix(101, 7, ">f8"),
    "int16": matrix(101, 7, np.int16),
    "int64": matrix(101, 7, np.int64),
    "fortran": np.asfortranarray(matrix(101, 7)),
    "strided": matrix(202, 21)[::-2, ::3],
    "windows": sliding_window_view(matrix(1, 120)[0], 20)[3:-2],
    "lags": sliding_window_view(matrix(1, 120, np.int16)[0], 12)[::3],
    "rows longer than a block": matrix(3, 500),
    "one row": matrix(1, 7),
    "no rows": matrix(0, 7),
}
EACH_SOURCE = pytest.mark.parametrize("X", SOURCES.values(), ids=SOURCES)


class Reader:
    """A RowSource that is no array, and fails from a given row on."""

    def __init__(self, X, readable_rows=None):
        self.X, self.shape, self.dtype = X, X.shape, X.dtype
        self.readable_rows, self.threads = readable_rows or len(X), set()

    def __getitem__(self, rows):
        self.threads.add(threading.get_ident())
        if rows.stop > self.readable_rows:
            raise OSError("the file is short")
        return self.X[rows]


@pytest.fixture
def device(device):
    device.feed.block_bytes = 512
    return device


def ignore(done):
    pass


def concatenate_blocks(device, X, report_progress=ignore):
    """X put together on the GPU from the blocks of one pass."""

    def work(blocks):
        whole = device.xp.full(X.shape, np.nan)
        for rows, block in blocks:
            whole[rows] = block
        return whole

    (whole,) = device.map_blocks(X, work, report_progress)
    return whole


@EACH_SOURCE
def test_hold(device, cupy, X):
    pool, fractions = cupy.get_default_memory_pool(), []
    gc.collect()
    before = pool.used_bytes()
    held = device.cache_matrix(X, fractions.append)
    assert pool.used_bytes() - before == pytest.approx(device.get_cache_bytes(X), abs=512)
    assert held.dtype == get_storage_dtype(X.dtype)
    np.testing.assert_array_equal(held.get(), X)
    assert fractions == sorted(fractions) and fractions[-1:] == [1][: len(X)]


def test_windows_are_held_as_their_series(device):
    X = SOURCES["windows"]
    assert device.cache_matrix(X, ignore).strides == (8, 8)
    assert device.get_cache_bytes(X) == 8 * (sum(X.shape) - 1)


def test_lags_around_a_gap_are_cached_as_their_series(device):
    X = IndexedRows(SOURCES["lags"], np.r_[0:9, 15:37])
    assert device.get_cache_bytes(X) == 4 * 120 + X.index.nbytes
    cached = device.cache_matrix(X, ignore)
    assert (cached.matrix.strides, device.get_cache_bytes(cached)) == ((12, 4), 0)
    np.testing.assert_array_equal(concatenate_blocks(device, cached).get(), X[:])


@EACH_SOURCE
def test_streamed_passes_see_every_row(device, X):
    passes = [concatenate_blocks(device, source) for source in (X, Reader(X), X)]
    for whole in passes:
        np.testing.assert_array_equal(whole.get(), X)


def test_an_array_on_the_gpu_is_one_block_in_place(device, cupy):
    X = cupy.asfortranarray(cupy.asarray(matrix(101, 7, np.int64)))
    assert device.get_cache_bytes(X) == 0
    assert device.cache_matrix(X, ignore) is X
    [[(rows, block)]] = device.map_blocks(X, list, ignore)
    assert (rows, block.data.ptr) == (slice(0, 101), X.data.ptr)


def test_an_array_on_another_gpu(device, cupy, two_gpus):
    X = SOURCES["int16"]
    with cupy.cuda.Device(1):
        far = cupy.asarray(X, order="F")
    held = device.cache_matrix(far, ignore)
    assert (held.device.id, held.nbytes) == (0, device.get_cache_bytes(far))
    np.testing.assert_array_equal(held.get(), X)
    np.testing.assert_array_equal(concatenate_blocks(device, far).get(), X)


def test_on_the_callers_own_stream(device, cupy):
    X = SOURCES["float64"]
    with cupy.cuda.Stream(non_blocking=True):
        np.testing.assert_array_equal(
            (device.cache_matrix(X, ignore) - concatenate_blocks(device, X)).get(), 0
        )


def test_x_larger_than_the_memory(cupy, memory_limit):
    memory_limit(4 << 20)
    device, X = CudaDevice(0), matrix(20_000, 100)

    def work(blocks):
        return sum(block.sum(axis=0) for _, block in blocks)

    with device.activate():
        assert device.get_cache_bytes(X) > device.get_free_memory()
        (sums,) = device.map_blocks(X, work, ignore)
    np.testing.assert_allclose(sums.get(), X.sum(axis=0))


def test_threads_share_the_filling(device, monkeypatch):
    monkeypatch.setattr(feed, "_MIN_THREAD_BYTES", 64)
    monkeypatch.setattr(feed, "get_thread_limit", lambda cores: 3)
    source = Reader(SOURCES["float64"])
    np.testing.assert_array_equal(concatenate_blocks(device, source).get(), source.X)
    assert len(source.threads) > 1


def test_a_pass_that_ends_early_leaves_the_next_one_right(device):
    X = SOURCES["float64"]

    def interrupt(done):
        if done > 0.5:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        concatenate_blocks(device, X, interrupt)
    with pytest.raises(OSError, match="short"):
        device.cache_matrix(Reader(X, readable_rows=50), ignore)
    device.map_blocks(X, lambda blocks: next(iter(blocks))[1].sum(), ignore)
    np.testing.assert_array_equal(concatenate_blocks(device, 2 * X).get(), 2 * X)


def test_a_pass_inside_a_pass(device):
    X, other = SOURCES["float64"], SOURCES["strided"]
    concatenate_blocks(device, X)

    def work(blocks):
        for rows, block in blocks:
            np.testing.assert_array_equal(concatenate_blocks(device, other).get(), other)
            np.testing.assert_array_equal(block.get(), X[rows])

    device.map_blocks(X, work, ignore)


def test_buffers_are_reused_and_then_given_back(cupy, standin):
    device, X, pool = CudaDevice(0), SOURCES["float64"], cupy.get_default_memory_pool()
    gc.collect()
    before = pool.used_bytes()
    with device.activate():
        device.map_blocks(X, list, ignore)
        with standin.counting() as counts:
            device.map_blocks(X, list, ignore)
    assert (counts.pinned_bytes, counts.allocated_bytes, counts.uploaded_bytes) == (0, 0, X.nbytes)
    assert pool.used_bytes() == before


def test_the_host_runs_ahead_of_the_work(device, cupy, standin):
    """A copy may overlap the work on the block before, and the host never waits for that work."""
    worker, last_work = cupy.cuda.get_current_stream(), 0

    def work(blocks):
        nonlocal last_work
        for _, block in blocks:
            assert not last_work or device.feed._copier._clock[worker] < last_work
            assert not last_work or cupy.cuda.stream.host_clock.get(worker, 0) < last_work
            block.sum()
            last_work = worker._clock[worker]

    device.map_blocks(SOURCES["float64"], work, ignore)
    assert last_work


def test_a_pass_over_a_held_x_never_waits(device, standin):
    held = device.cache_matrix(SOURCES["float64"], ignore)
    with standin.counting() as counts:
        concatenate_blocks(device, held)
    assert counts.synchronizations == counts.uploads == 0
