"""`gpu-ppls doctor` on one rank. test_commands.py has it on several."""

import json
import os
from unittest import mock

import pytest

from gpu_ppls import Model
from gpu_ppls.cli import doctor
from gpu_ppls.distributed import Communicator, installation
from tests.cluster.batch import command
from tests.launching import cli


@pytest.fixture
def run_doctor(monkeypatch, tmp_path):
    """Runs the command on a machine with MPICH and no GPU, and gives its status and problems."""
    monkeypatch.setattr(doctor, "_DEVICE_FILES", tmp_path)
    monkeypatch.setattr(doctor, "get_gpu_count", lambda: 0)
    monkeypatch.setattr(doctor, "get_unavailable_reason", lambda: "CuPy is not installed")
    monkeypatch.setattr(Communicator, "cores", 1)
    monkeypatch.setattr(installation, "get_installed_library", lambda: "MPICH 4.3")
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    def run(options=""):
        outcome = command(f"doctor --json {options}")
        problems = json.loads(outcome["out"])["problems"]
        return outcome["status"], [f"{p['cause']}: {p['remedy']}" for p in problems]

    return run


def test_a_machine_with_no_gpu_and_no_mpi_passes():
    done = cli("doctor", env={"CUDA_VISIBLE_DEVICES": "", "MPI4PY_LIBMPI": "absent.so"})
    assert (done.returncode, done.stderr) == (0, "")
    assert "Self-test passed" in done.stdout
    assert " none " in done.stdout


def test_the_installed_library_is_found():
    assert "MPI" in installation.get_installed_library()


def test_a_healthy_machine_has_no_problems(run_doctor):
    assert run_doctor() == (0, [])


def test_a_gpu_without_cupy_is_an_error_unless_it_is_not_wanted(run_doctor, tmp_path):
    (tmp_path / "nvidia0").touch()
    problem = "there is an NVIDIA GPU, but it cannot be used: CuPy is not installed"
    assert run_doctor() == (1, [problem])
    assert run_doctor("--cpu") == (0, [])
    with mock.patch.dict(os.environ, CUDA_VISIBLE_DEVICES=""):
        assert run_doctor() == (0, [problem])


def test_a_gpu_that_is_asked_for_must_be_there(run_doctor):
    assert run_doctor("--device 0") == (1, ["a GPU was asked for: CuPy is not installed"])


@pytest.mark.parametrize(
    ("version", "library", "expected"),
    [
        ("HYDRA build details:", "MPICH 4.3", None),
        ("mpiexec (Open MPI) 5.0.8", "Open MPI 5.0.8", None),
        ("mpiexec (OpenRTE) 4.1.4", "MPICH 4.3", "does not belong to the MPI library"),
        ("HYDRA build details:", "Open MPI 5.0.8", "does not belong to the MPI library"),
        ("HYDRA build details:", None, "finds no MPI library"),
    ],
)
def test_mpiexec_must_match_the_library(
    run_doctor, monkeypatch, tmp_path, version, library, expected
):
    (tmp_path / "mpiexec").write_text(f"#!/bin/sh\necho '{version}'\n")
    (tmp_path / "mpiexec").chmod(0o700)
    monkeypatch.setattr(installation, "get_installed_library", lambda: library)
    status, problems = run_doctor()
    assert status == 0
    assert [expected in problem for problem in problems] == [True] * bool(expected)


def test_more_ranks_than_cores_is_a_warning(run_doctor, monkeypatch):
    monkeypatch.setattr(Communicator, "node_size", 100_000)
    monkeypatch.setattr("gpu_ppls.backends.cpu.get_free_host_memory", lambda ranks: 1 << 30)
    status, (problem,) = run_doctor()
    assert status == 0
    assert "100000 ranks on" in problem


def test_a_wrong_fit_fails_the_self_test(run_doctor, monkeypatch):
    right = Model.coefficients
    monkeypatch.setattr(Model, "coefficients", lambda model: right(model) + 1e-6)
    status, (problem,) = run_doctor()
    assert status == 1
    assert "coefficients are off by 1.0e-06" in problem
