"""Launchers and libraries that are absent or do not belong together."""

import json
import os
import subprocess
import sys

import pytest

from gpu_ppls.distributed import launch
from tests.launching import MPIEXEC, ROOT, cli, python

FIT = ("fit", "--demo", "--cpu", "-k", "2")
SHELL = {  # from `srun -n4 --pty bash`
    "SLURM_PTY_PORT": "40405",
    "SLURM_STEP_NUM_TASKS": "4",
    "SLURM_PROCID": "0",
    "SLURM_LOCALID": "0",
}


@pytest.mark.parametrize(
    "variables",
    [{"OMPI_COMM_WORLD_SIZE": "4"}, {"SLURM_STEP_NUM_TASKS": "4"}],
    ids=["Open MPI", "srun"],
)
def test_a_foreign_launcher_is_an_error(tmp_path, variables):
    done = cli(*FIT, env=variables, cwd=tmp_path)
    assert done.returncode == 1
    (line,) = done.stderr.splitlines()
    assert "the launcher started 4 ranks" in line
    assert "use that library's own mpiexec" in line
    assert not list(tmp_path.iterdir())


def test_ranks_that_each_believe_they_are_alone_fit_nothing(tmp_path):
    deaf = (
        "import os, runpy;"
        "[os.environ.pop(name, None) for name in ('PMI_FD', 'PMI_PORT')];"
        "runpy.run_module('gpu_ppls')"
    )
    done = python("-c", deaf, *FIT, ranks=2, cwd=tmp_path, timeout=60)
    assert done.returncode != 0
    assert done.stderr.count("the launcher started 2 ranks") == 1
    assert not list(tmp_path.iterdir())


def test_the_api_refuses_a_foreign_launcher_and_a_null_communicator():
    script = """
import gpu_ppls
from mpi4py import MPI
for comm in (MPI.COMM_WORLD, MPI.COMM_NULL):
    try:
        gpu_ppls.fit([[1], [2]], [1, 2], 1, comm=comm)
    except gpu_ppls.PplsError as error:
        print(type(error).__name__)
"""
    done = python("-c", script, env={"OMPI_COMM_WORLD_SIZE": "2"})
    assert done.stdout.split() == ["SetupError", "InputError"]


@pytest.mark.parametrize("lacking", ["01", "0", "1"])
def test_ranks_without_a_library_end_the_job(tmp_path, lacking):
    script = f"""
import os, runpy
if os.environ["PMI_RANK"] in "{lacking}":
    os.environ["MPI4PY_LIBMPI"] = "absent.so"
runpy.run_module("gpu_ppls")
"""
    done = python("-c", script, *FIT, ranks=2, cwd=tmp_path, timeout=60)
    assert done.returncode != 0
    assert 1 <= done.stderr.count("no MPI library could be loaded") <= len(lacking)
    assert "Traceback" not in done.stderr


def test_without_a_launcher_mpi_is_not_imported(tmp_path):
    script = (
        "import sys; from gpu_ppls.cli import main;"
        "sys.exit(main(sys.argv[1:]) or 'mpi4py' in sys.modules)"
    )
    done = python("-c", script, *FIT, cwd=tmp_path)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, (False, 0, None)),
        ({"SLURM_PROCID": "0", "SLURM_LOCALID": "0", "SLURM_NTASKS": "8"}, (False, 0, 0)),
        ({"SLURM_STEP_NUM_TASKS": "8", "SLURM_PROCID": "5", "SLURM_LOCALID": "1"}, (True, 5, 1)),
        ({"SLURM_STEP_NUM_TASKS": "1", "PMI_SIZE": "4", "PMI_RANK": "3"}, (True, 3, None)),
        ({"PMIX_RANK": "2"}, (True, 2, None)),
        ({"PMI_ID": "3", "MPI_LOCALRANKID": "1", "SLURM_STEP_NUM_TASKS": "1"}, (True, 3, 1)),
        ({"PALS_RANKID": "5", "PALS_LOCAL_RANKID": "1"}, (True, 5, 1)),
        (
            SHELL | {"FLUX_TASK_RANK": "6", "FLUX_JOB_SIZE": "8", "FLUX_TASK_LOCAL_ID": "2"},
            (True, 6, 2),
        ),
        ({"FLUX_TASK_RANK": "0", "FLUX_JOB_SIZE": "1"}, (False, 0, None)),
        (SHELL, (False, 0, 0)),
        (SHELL | {"PMIX_RANK": "0"}, (False, 0, 0)),
        (SHELL | {"PMI_RANK": "0", "PMI_SIZE": "4"}, (False, 0, 0)),
        (SHELL | {"PMI_RANK": "0", "PMI_SIZE": "4", "MPI_LOCALRANKID": "0"}, (True, 0, 0)),
        (SHELL | {"SLURM_PROCID": "2"}, (True, 2, 0)),
    ],
)
def test_the_launcher_is_read_from_the_environment(monkeypatch, variables, expected):
    monkeypatch.setattr("os.environ", variables)
    found = launch.is_under_launcher(), launch.get_launched_rank(), launch.get_launched_local_rank()
    assert found == expected


@pytest.mark.parametrize("ranks", [None, 3])
def test_a_slurm_shell_is_one_rank_unless_it_runs_mpiexec(tmp_path, ranks):
    done = cli(*FIT, "--json", env=SHELL, ranks=ranks, cwd=tmp_path)
    assert json.loads(done.stdout)["ranks"] == (ranks or 1)


@pytest.mark.parametrize("has_terminal", [True, False])
def test_srun_inside_a_slurm_shell_is_a_launcher(monkeypatch, has_terminal):
    descriptors = os.openpty() if has_terminal else os.pipe()
    with subprocess.Popen(["sleep", "60"], stdin=descriptors[1]) as task:
        monkeypatch.setattr("os.environ", SHELL | {"SLURM_TASK_PID": str(task.pid)})
        is_launched = launch.is_under_launcher()
        task.kill()
    for descriptor in descriptors:
        os.close(descriptor)
    assert is_launched != has_terminal


@pytest.mark.skipif(MPIEXEC is None, reason="no mpiexec")
def test_hydra_with_a_pmi_port_is_one_job(tmp_path):
    command = [MPIEXEC, "-pmi-port", "-n", "3", sys.executable, "-m", "gpu_ppls", *FIT, "--json"]
    env = os.environ | {"PYTHONPATH": str(ROOT)}
    output = subprocess.check_output(command, cwd=tmp_path, env=env, timeout=60)
    assert json.loads(output)["ranks"] == 3


@pytest.mark.parametrize(
    ("version", "loaded", "expected"),
    [
        ("CRAY MPICH version 8.1.28", "libmpi_cray.so", "0"),
        ("CRAY MPICH version 8.1.28", "libmpi_gtl_cuda.so", "1"),
        ("MPICH Version: 5.0.2", "libmpi.so", "1"),
    ],
)
def test_cray_needs_its_gtl_library(monkeypatch, tmp_path, version, loaded, expected):
    (tmp_path / "maps").write_text(loaded)
    monkeypatch.setattr(launch, "_MEMORY_MAPS", tmp_path / "maps")
    monkeypatch.setenv("MPICH_GPU_SUPPORT_ENABLED", "1")
    launch._disable_unlinked_gpu_support(version)
    assert os.environ["MPICH_GPU_SUPPORT_ENABLED"] == expected
