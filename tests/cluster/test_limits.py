"""The limits of containers and batch systems."""

import pytest

from gpu_ppls import memory
from gpu_ppls.distributed import Communicator, communicator
from tests.launching import python


@pytest.fixture
def create_cgroup(monkeypatch, tmp_path):
    def create(controllers, files):
        (tmp_path / "job/step").mkdir(parents=True)
        for name, content in files.items():
            (tmp_path / "job" / name).write_text(content)
        (tmp_path / "cgroup").write_text(f"1:{controllers}:/job/step\n")
        memory.get_cpu_quotas.cache_clear()

    monkeypatch.setattr(memory, "_MEMBERSHIPS", tmp_path / "cgroup")
    for controller, (_, *names) in list(memory._CGROUPS.items()):
        monkeypatch.setitem(memory._CGROUPS, controller, (tmp_path, *names))
    yield create
    memory.get_cpu_quotas.cache_clear()


@pytest.mark.parametrize(
    ("controllers", "files", "expected"),
    [
        ("", {"cpu.max": "250000 100000\n"}, 3),
        ("", {"cpu.max": "400000 100000", "step/cpu.max": "10000 100000"}, 1),
        ("", {"cpu.max": "max 100000\n"}, 64),
        ("cpu,cpuacct", {"cpu.cfs_quota_us": "200000\n", "cpu.cfs_period_us": "50000\n"}, 4),
        ("cpu,cpuacct", {"cpu.cfs_quota_us": "-1\n", "cpu.cfs_period_us": "100000\n"}, 64),
    ],
)
def test_a_cpu_quota_limits_the_cores(create_cgroup, monkeypatch, controllers, files, expected):
    create_cgroup(controllers, files)
    monkeypatch.setattr(communicator, "get_usable_cores", lambda: frozenset(range(64)))
    assert Communicator().cores == expected


def test_memory_high_is_a_limit(create_cgroup):
    create_cgroup("", {"memory.max": "max", "memory.high": "5000", "memory.stat": "anon 1000"})
    assert memory.get_free_host_memory() == 4000


def test_ranks_divide_only_a_quota_that_they_share():
    script = """
from gpu_ppls.distributed import mpi
world = mpi.MPI.COMM_WORLD
mpi.get_usable_cores = lambda: frozenset(range(64))
mpi.get_cpu_quotas = lambda: {min(world.rank, 1): 8}
if cores := world.gather(mpi.MpiCommunicator(world).cores):
    print(cores)
"""
    assert python("-c", script, ranks=3).stdout == "[8, 4, 4]\n"


def test_a_blas_that_loads_late_is_limited_and_restored():
    script = """
import numpy as np, threadpoolctl
from gpu_ppls.backends.kernels import NumpyKernels
from gpu_ppls.backends.threads import limit_blas_threads
get_counts = lambda: {library["num_threads"] for library in threadpoolctl.threadpool_info()}
before = get_counts()
with limit_blas_threads(1):
    NumpyKernels().compute_leading_eigenvectors(np.eye(300)[None])
    print(get_counts())
print(get_counts() == before)
"""
    assert python("-c", script).stdout == "{1}\nTrue\n"
