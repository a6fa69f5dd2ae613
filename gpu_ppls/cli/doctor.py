"""`gpu-ppls doctor`: each rank's resources, a self-test, and the problems found."""

import json
import os
import platform
import socket
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from gpu_ppls import __version__
from gpu_ppls.api.display import notice, printable
from gpu_ppls.backends.cpu import CpuDevice
from gpu_ppls.backends.cuda import get_unavailable_reason
from gpu_ppls.backends.device import Device
from gpu_ppls.backends.selection import get_gpu_count, open_device
from gpu_ppls.distributed import Communicator, installation, launch
from gpu_ppls.distributed.communicator import get_usable_cores
from gpu_ppls.errors import PplsError
from gpu_ppls.matrix.inputs import create_samples
from gpu_ppls.memory import format_bytes, get_free_host_memory
from gpu_ppls.model.fitting import fit_model
from gpu_ppls.model.placement import describe_shared_gpus
from gpu_ppls.progress import Monitor
from gpu_ppls.rows import get_partition
from gpu_ppls.training.options import FitOptions

_DEVICE_FILES = Path("/dev")
_TEST_ROWS, _TEST_COLUMNS, _TOLERANCE = 240, 6, 1e-9
_KERNELS_REMEDY = (
    'CuPy needs NVRTC and cuBLAS: in the clone, pip install ".[cuda13]" (".[cuda12]" for a V100, '
    "a P100 or a driver before 580), or load a CUDA module; and check `nvidia-smi`"
)


@dataclass(frozen=True)
class Finding:
    """An error makes a fit fail or be wrong. A warning slows it, or concerns only MPI jobs."""

    severity: str
    cause: str
    remedy: str


@dataclass(frozen=True)
class RankInfo:
    """One rank's resources. Memory is its fraction of the node's, in bytes."""

    rank: int
    host: str
    device: str
    description: str
    card: str | None
    free_memory: int
    free_device_memory: int | None
    threads: int
    mpi: str | None
    device_buffers: bool
    versions: dict[str, str]


@dataclass(frozen=True)
class SelfTest:
    """With as many factors as columns, PLS must give the least-squares coefficients."""

    passed: bool
    error: float | None = None
    failure: str = ""


def run(args: Namespace, comm: Communicator) -> int:
    """Examine every rank. The status is 1 if there is an error, and 0 if only warnings."""
    device, problems = _select_working_device(args.device, comm)
    with device.activate():
        comm.attach(device)
    local = _describe_rank(device, comm)
    ranks = comm.allgather(local)
    if comm.device_buffers and comm.rank == 0:
        notice("note: MPI is now given GPU memory; if that crashes, set GPU_PPLS_CUDA_AWARE=0")
    test = _run_self_test(device, comm)
    problems += [*_check_resources(local, comm), *_check_versions(ranks), *_check_self_test(test)]
    for cause in describe_shared_gpus([(rank.host, rank.card) for rank in ranks]):
        problems.append(
            Finding("warning", cause, "start one rank for each GPU, with --device-per-rank")
        )
    if not launch.is_under_launcher():
        problems += _check_installation(local.mpi)

    ranks_by_finding: dict[Finding, list[int]] = {}
    for rank, rank_values in enumerate(comm.allgather(problems)):
        for problem in rank_values:
            ranks_by_finding.setdefault(problem, []).append(rank)
    is_healthy = all(problem.severity != "error" for problem in ranks_by_finding)
    if comm.rank == 0 and args.json:
        report = {
            "ok": is_healthy,
            "ranks": [asdict(rank) for rank in ranks],
            "self_test": {"passed": test.passed, "error": test.error},
            "problems": [asdict(p) | {"ranks": indexes} for p, indexes in ranks_by_finding.items()],
        }
        print(json.dumps(report))
    elif comm.rank == 0:
        print(*map(printable, _format_lines(ranks, test, ranks_by_finding)), sep="\n")
    return int(not is_healthy)


def _select_working_device(name: str, comm: Communicator) -> tuple[Device, list[Finding]]:
    """The device that a large job would get, or the CPU and the reason if that does not work."""
    cpu = CpuDevice(comm.cores)
    if name == "cpu":
        return cpu, []
    if not get_gpu_count():
        if name != "auto":
            return cpu, [Finding("error", "a GPU was asked for", get_unavailable_reason())]
        if not any(_DEVICE_FILES.glob("nvidia[0-9]*")):
            return cpu, []
        hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
        cause = "there is an NVIDIA GPU, but it cannot be used"
        return cpu, [Finding("warning" if hidden else "error", cause, get_unavailable_reason())]
    try:
        device = open_device("per-rank" if name == "auto" else name, comm.node_rank, comm.cores)
    except PplsError as error:
        return cpu, [Finding("error", str(error), "choose another --device, or --device-per-rank")]
    local_test = _run_self_test(device, Communicator())
    if local_test.passed:
        return device, []
    return cpu, [
        Finding("error", f"a fit on the GPU failed: {local_test.failure}", _KERNELS_REMEDY)
    ]


def _describe_rank(device: Device, comm: Communicator) -> RankInfo:
    return RankInfo(
        comm.rank,
        socket.gethostname(),
        device.name,
        device.description,
        device.gpu_id,
        get_free_host_memory(comm.node_size),
        device.get_free_memory() if device.gpu_id else None,
        CpuDevice(comm.cores).threads,
        comm.library if comm.size > 1 else installation.get_installed_library(),
        comm.device_buffers,
        {"gpu-ppls": __version__, "Python": platform.python_version(), "NumPy": np.__version__},
    )


def _run_self_test(device: Device, comm: Communicator) -> SelfTest:
    """`gram` goes through BLAS and one large sum, `stream` through the kernels and the rounds."""
    table = np.random.default_rng(0).normal(3, 1, (_TEST_ROWS, _TEST_COLUMNS + 1))
    X, y = table[:, 1:], table.sum(axis=1)
    expected = np.linalg.lstsq(X - X.mean(axis=0), y - y.mean())[0]
    rows = get_partition(_TEST_ROWS, comm.rank, comm.size)
    samples = create_samples(X[rows], y[rows], None)
    option_sets = [
        FitOptions(_TEST_COLUMNS, method=m, device=device.name) for m in ("gram", "stream")
    ]
    try:
        with comm.propagate_errors():
            models = [fit_model(samples, options, comm, Monitor()) for options in option_sets]
    except Exception as error:  # each CUDA library has errors of its own
        return SelfTest(False, failure=" ".join(f"{type(error).__name__}: {error}".split())[:300])
    max_error = float(np.abs([model.coefficients()[:, 0] - expected for model in models]).max())
    if max_error < _TOLERANCE:
        return SelfTest(True, max_error)
    return SelfTest(False, failure=f"its coefficients are off by {max_error:.1e}")


def _check_self_test(test: SelfTest) -> Iterator[Finding]:
    if not test.passed:
        remedy = "try --cpu, GPU_PPLS_CUDA_AWARE=0 and one rank, to find the part that is at fault"
        yield Finding("error", f"the self-test failed: {test.failure}", remedy)


def _check_resources(local: RankInfo, comm: Communicator) -> Iterator[Finding]:
    rank_resources = comm.allgather((local.host, get_usable_cores(), bool(local.card)))
    cores = frozenset().union(
        *(rank_values for host, rank_values, _ in rank_resources if host == local.host)
    )
    if comm.node_size > len(cores):
        cause = f"{local.host} has {comm.node_size} ranks on {len(cores)} core(s)"
        yield Finding("warning", cause, "start no more ranks than cores, or ask for more cores")
    elif not local.card and local.threads < comm.cores:
        cause = f"BLAS is limited to {local.threads} thread(s) on {comm.cores} cores"
        yield Finding("warning", cause, "unset OMP_NUM_THREADS and the BLAS library's own limit")
    if local.card and not all(on_gpu for *_, on_gpu in rank_resources):
        cause = "some ranks have a GPU, and will wait for those that have none"
        yield Finding("warning", cause, "start ranks only where there is a GPU")
    if local.card and comm.size > 1 and not comm.device_buffers:
        yield Finding(
            "warning",
            "MPI is not CUDA-aware, or not switched to it, so messages go through pinned memory",
            "results are the same; to save two small copies per factor, use a CUDA-aware MPI "
            "(conda-forge's Open MPI with OMPI_MCA_opal_cuda_support=1, Cray's with "
            "MPICH_GPU_SUPPORT_ENABLED=1 and its GTL library, libmpi_gtl_cuda.so, in LD_PRELOAD)",
        )


def _check_versions(ranks: list[RankInfo]) -> Iterator[Finding]:
    versions = [rank.versions | {"MPI": str(rank.mpi)} for rank in ranks]
    for name, first in versions[0].items():
        if other := next(
            (r for r, rank_values in enumerate(versions) if rank_values[name] != first), 0
        ):
            yield Finding(
                "error" if name in ("gpu-ppls", "MPI") else "warning",
                f"{name} is {first} on rank 0 and {versions[other][name]} on rank {other}",
                "run all ranks from one environment on a shared disk, or from one container",
            )


def _check_installation(library: str | None) -> Iterator[Finding]:
    launcher = installation.find_launcher()
    if launcher and not library:
        cause = f"there is {launcher}, but mpi4py finds no MPI library"
        yield Finding("warning", cause, launch.GET_A_LIBRARY)
    elif launcher and library and not installation.belong_together(launcher, library):
        cause = f"{launcher} does not belong to the MPI library ({library})"
        yield Finding("warning", cause, launch.MATCH_THE_LAUNCHER)


def _format_lines(
    ranks: list[RankInfo], test: SelfTest, ranks_by_finding: dict[Finding, list[int]]
) -> Iterator[str]:
    table = [("rank", "host", "device", "free memory", "threads", "MPI", "device buffers")]
    for rank in ranks:
        device, memory = rank.device, format_bytes(rank.free_memory)
        if rank.free_device_memory is not None:
            device += f" ({rank.description})"
            memory += f", GPU {format_bytes(rank.free_device_memory)}"
        buffers = "yes" if rank.device_buffers else "no"
        cells = (rank.host, device, memory, str(rank.threads), rank.mpi or "none", buffers)
        table.append((str(rank.rank), *cells))
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    yield ", ".join(f"{name} {version}" for name, version in ranks[0].versions.items())
    yield ""
    for row in table:
        yield "  ".join(map(str.ljust, row, widths)).rstrip()
    yield ""
    if test.passed:
        yield f"Self-test passed: gram and stream are within {test.error:.0e} of least squares."
    for problem, indexes in ranks_by_finding.items():
        rank_prefix = "" if len(indexes) == len(ranks) else f"rank {', '.join(map(str, indexes))}: "
        yield f"{problem.severity}: {rank_prefix}{problem.cause}"
        yield f"  remedy: {problem.remedy}"
    if not ranks_by_finding:
        yield "No problems found."
