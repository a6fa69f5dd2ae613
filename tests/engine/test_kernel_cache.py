"""Faults in the cache of compiled loops, and in loading Numba."""

import shutil

import numpy as np
import pytest

from gpu_ppls.backends.fused import cache, simd
from tests.launching import ROOT, python


def add_one(values):
    return values[0] + 1


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(cache.numba.config, "CACHE_DIR", str(tmp_path))
    return tmp_path


def count_cache_hits(dtype=float):
    loop = simd.kernel(add_one)
    assert loop(np.ones(1, dtype)) == 2
    return loop.stats.cache_hits.total()


@pytest.mark.parametrize("size", [0, 32, 1000])
def test_a_damaged_file_is_replaced(cache_directory, size):
    assert [count_cache_hits(), count_cache_hits()] == [0, 1]
    [path] = cache_directory.rglob("*.nb?")
    path.write_bytes(path.read_bytes()[:size])
    assert [count_cache_hits(), count_cache_hits()] == [0, 1]


def test_a_failed_write_is_ignored(cache_directory):
    loop = simd.kernel(add_one)
    shutil.rmtree(cache_directory)
    assert loop(np.ones(1)) == 2


def test_signatures_share_no_file_to_race_for(cache_directory):
    count_cache_hits(np.float64)
    before = {path: path.read_bytes() for path in cache_directory.rglob("*.nb?")}
    assert count_cache_hits(np.float32) == 0
    assert before and all(path.read_bytes() == content for path, content in before.items())
    assert count_cache_hits(np.float32) == count_cache_hits(np.float64) == 1


def test_an_edit_to_simd_recompiles_other_modules(tmp_path):
    ignore = shutil.ignore_patterns("__pycache__")
    shutil.copytree(ROOT / "gpu_ppls", tmp_path / "gpu_ppls", ignore=ignore)
    fused = tmp_path / "gpu_ppls/backends/fused"
    (fused / "probe.py").write_text(
        "from .simd import LINE, kernel\n@kernel\ndef get_line(): return LINE\nprint(get_line())"
    )
    outputs = []
    for _ in range(2):
        outputs.append(python("-c", "import gpu_ppls.backends.fused.probe", cwd=tmp_path).stdout)
        with (fused / "simd.py").open("a") as file:
            file.write("LINE += 1\n")
    assert outputs == ["8\n", "9\n"]


@pytest.mark.parametrize(
    ("module", "fault", "expected"),
    [
        ("numba.core.dispatcher", "signal.raise_signal(signal.SIGINT)", "interrupted"),
        ("numba.np.linalg", "signal.raise_signal(signal.SIGINT)", "interrupted"),
        ("numba.core.dispatcher", "raise KeyboardInterrupt", "interrupted"),
        ("numba.core.dispatcher", "raise ImportError", "True"),
    ],
)
def test_a_fit_succeeds_after_a_fault_in_loading_numba(module, fault, expected):
    script = f"""
import signal, sys, numpy as np, gpu_ppls
class Finder:
    def find_spec(self, name, *_):
        if name == {module!r}:
            sys.meta_path.remove(self)
            {fault}
sys.meta_path.insert(0, Finder())
X = np.random.default_rng(0).normal(size=(20_000, 30))
for _ in range(2):
    try:
        model = gpu_ppls.fit(X, X[:, 0], 8, method="stream", device="cpu")
        print(np.allclose(model.coefficients()[:, 0], np.eye(30)[0]))
    except KeyboardInterrupt:
        print("interrupted")
"""
    done = python("-c", script, env={"GPU_PPLS_KERNELS": "fused", "OMP_NUM_THREADS": "1"})
    assert done.stdout.split() == [expected, "True"], done.stderr
