"""Data beyond memory, and what a fit adds to data within it."""

import json
import resource
import tracemalloc
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from scipy.signal import savgol_filter

import gpu_ppls
from gpu_ppls import memory
from gpu_ppls.distributed import Communicator
from gpu_ppls.io.sources import LazyRows
from gpu_ppls.matrix.inputs import create_samples
from gpu_ppls.model.fitting import fit_model
from gpu_ppls.progress import Monitor
from gpu_ppls.training.options import FitOptions
from tests.cluster.batch import limit_memory, table
from tests.launching import cli

# Each thread has buffers of its own, which a machine with many cores has the memory for.
TWO_THREADS = {"OMP_NUM_THREADS": "2", "OPENBLAS_NUM_THREADS": "2"}


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """A directory with 2.4 GB of float32, no two rows alike, and their in-memory model."""
    directory, random = tmp_path_factory.mktemp("large"), np.random.default_rng(0)
    block = table(3000, 200)[0].astype(np.float32)
    X = (block + random.normal(size=(1000, 1, 200)).astype(np.float32)).reshape(-1, 200)
    y = X @ random.normal(size=200).astype(np.float32) + random.normal(size=len(X))
    assert X.nbytes == 2_400_000_000
    np.save(directory / "x.npy", X)
    np.save(directory / "y.npy", y)
    coefficients = gpu_ppls.fit(X, y, 3, device="cpu").coefficients()
    del X
    yield directory, coefficients
    (directory / "x.npy").unlink()


def fit_under_the_cap(directory, method):
    line = f"fit x.npy --y-file y.npy -k 3 --cpu --json --method {method} -o {method}.npz"
    cap = partial(resource.setrlimit, resource.RLIMIT_DATA, (10**9, 10**9))
    return cli(*line.split(), cwd=directory, env=TWO_THREADS, preexec_fn=cap, timeout=400)


@pytest.mark.parametrize("method", ["gram", "stream"])
def test_a_file_beyond_memory_gives_the_same_model(large, method):
    directory, expected = large
    done = fit_under_the_cap(directory, method)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["notes"] == [
        "X does not fit in memory, so each pass streamed it"
    ]
    found = gpu_ppls.load(directory / f"{method}.npz").coefficients()
    np.testing.assert_allclose(found, expected, atol=1e-10 * np.abs(expected).max())


def test_preprocessing_and_folds_beyond_memory(tmp_path):
    """Each fold holds whole copies of one block, so every model is that block's."""
    block, y = table(2000, 200)
    block, copy_count, cap_bytes = block.astype(np.float32), 400, 600_000_000
    np.save(tmp_path / "x.npy", np.broadcast_to(block, (copy_count, *block.shape)).reshape(-1, 200))
    np.save(tmp_path / "y.npy", np.tile(y, copy_count))
    assert (tmp_path / "x.npy").stat().st_size > cap_bytes
    line = "fit x.npy --y-file y.npy -k 3 --cv 10 --preprocess snv --preprocess savgol:11:2:1 --cpu"
    cap = partial(resource.setrlimit, resource.RLIMIT_DATA, (cap_bytes, cap_bytes))
    done = cli(*line.split(), cwd=tmp_path, env=TWO_THREADS, preexec_fn=cap)
    (tmp_path / "x.npy").unlink()
    assert done.returncode == 0, done.stderr
    Z = block.astype(float)
    Z = savgol_filter((Z - Z.mean(1, keepdims=True)) / Z.std(1, ddof=1, keepdims=True), 11, 2, 1)
    expected, model = gpu_ppls.fit(Z, y, 3), gpu_ppls.load(tmp_path / "x.model.npz")
    np.testing.assert_allclose(model.validation.rmsecv[3], expected.rmse())
    np.testing.assert_allclose(model.predict(block), expected.predict(Z), atol=1e-8)


def test_deflate_is_refused_beyond_memory(large):
    done = fit_under_the_cap(large[0], "deflate")
    assert done.returncode == 1
    assert "gpu-ppls: error: method deflate needs " in done.stderr
    assert " GB for a float64 working copy of X" in done.stderr


def test_gram_reads_the_data_once():
    X, y = table(200_000, 10)
    reads = np.zeros(len(X), int)

    def fetch(rows):
        reads[rows] += 1
        return X[rows]

    samples = replace(create_samples(X, y, None), X=LazyRows(X.shape, X.dtype, fetch))
    fit_model(samples, FitOptions(8, method="gram", device="cpu"), Communicator(), Monitor())
    assert reads.min() == 1
    assert reads.mean() < 1.05  # a few rows are sampled, for the shift and the limits of Q


@pytest.mark.parametrize("method", ["gram", "stream"])
@pytest.mark.parametrize("order", "CF")
def test_a_fit_adds_a_tenth_of_x_at_most(monkeypatch, method, order):
    monkeypatch.setattr(Communicator, "cores", 2)
    X = np.random.default_rng(0).random((100_000, 400), np.float32)
    X = X if order == "C" else X.reshape(400, -1).T
    fit = partial(gpu_ppls.fit, X, X[:, 0] * X[:, 1], 3, method=method, device="cpu")
    fit()  # loads the libraries
    tracemalloc.start()
    try:
        fit()
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    square_and_per_row = 8 * (3 * X.shape[1] ** 2 + 8 * len(X))
    assert peak - square_and_per_row < X.nbytes / 10


def test_free_memory_heeds_the_limit_on_the_data_segment():
    with limit_memory(True, 300_000_000):
        assert 250_000_000 < memory.get_free_host_memory() <= 310_000_000


def test_free_memory_is_a_share_of_the_tightest_cgroup(monkeypatch, tmp_path):
    for directory, limit in (("job", "9000"), ("job/step", "max")):
        (tmp_path / directory).mkdir()
        (tmp_path / directory / "memory.max").write_text(limit)
        (tmp_path / directory / "memory.stat").write_text("anon 700\nfile 5000\nshmem 300\n")
    (tmp_path / "cgroup").write_text("0::/job/step\n")
    monkeypatch.setattr(memory, "_MEMBERSHIPS", tmp_path / "cgroup")
    monkeypatch.setitem(memory._CGROUPS, "", (tmp_path, *memory._CGROUPS[""][1:]))
    assert memory.get_free_host_memory(ranks_on_node=4) == 2000


@pytest.mark.parametrize(
    ("size", "text"), [(999, "999 bytes"), (999_600, "1 MB"), (2.4e9, "2.4 GB"), (5e12, "5.0 TB")]
)
def test_sizes_read_as_people_say_them(size, text):
    assert memory.format_bytes(size) == text
