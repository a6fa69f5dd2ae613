"""Any number of ranks, with uneven or empty shards, gives the one right model."""

import json

import pytest

from tests.conftest import REAL_GPU
from tests.launching import python


def compute_errors(part, device, ranks, env=None):
    done = python(
        "-m", "mpi4py", "-m", "tests.ranks.program", part, device, ranks=ranks, env=env, timeout=240
    )
    assert done.returncode == 0, done.stderr
    errors = json.loads(done.stdout)
    assert len(errors) > 10
    return errors


@pytest.mark.parametrize(
    ("device", "ranks"),
    [*(("cpu", ranks) for ranks in range(1, 6)), ("cuda", 2), ("cuda", 4)],
)
def test_fits(device, ranks):
    errors = compute_errors("fits", "per-rank" if device == "cuda" else device, ranks)
    assert {name: error for name, error in errors.items() if not error < 1e-8} == {}


@pytest.mark.parametrize(("device", "ranks"), [("cpu", 3), ("cuda", 2)])
def test_validations(device, ranks):
    errors = compute_errors("validations", device, ranks)
    assert {name: error for name, error in errors.items() if not error < 1e-6} == {}


@pytest.mark.parametrize(("device", "ranks"), [("cpu", 3), ("cuda", 2)])
def test_resamplings(device, ranks):
    errors = compute_errors("resamplings", device, ranks)
    assert {name: error for name, error in errors.items() if not error < 1e-7} == {}


@pytest.mark.skipif(REAL_GPU, reason="only the stand-in's memory is safe to hand to any MPI")
@pytest.mark.parametrize("part", ["fits", "validations"])
def test_cuda_buffers_go_straight_to_mpi(part):
    env = {"STANDIN_CUDA_AWARE_MPI": "1", "GPU_PPLS_CUDA_AWARE": "1"}
    assert max(compute_errors(part, "per-rank", 2, env).values()) < 1e-6
