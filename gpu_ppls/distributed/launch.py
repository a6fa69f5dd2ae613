"""Find out how this process was started, and join its job. No launcher means no MPI library."""

import os
import re
import signal
import warnings
from pathlib import Path
from typing import Any

from gpu_ppls.distributed.communicator import Communicator
from gpu_ppls.errors import InputError, SetupError

# Each launcher's variables for the rank and the size. The first that is set counts, and mpiexec's
# come first: inside a Slurm or Flux job it starts its daemons as tasks of that job.
_LAUNCHERS = (
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("PMI_ID", ""),  # Hydra with -pmi-port
    ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"),
    ("PALS_RANKID", ""),
    ("FLUX_TASK_RANK", "FLUX_JOB_SIZE"),
    ("PMIX_RANK", "SLURM_STEP_NUM_TASKS"),
)
_LOCAL_RANKS = (
    "OMPI_COMM_WORLD_LOCAL_RANK",
    "MPI_LOCALRANKID",
    "MV2_COMM_WORLD_LOCAL_RANK",
    "PALS_LOCAL_RANKID",
    "FLUX_TASK_LOCAL_ID",
    "SLURM_LOCALID",
)
_LOCAL_SIZES = ("MPI_LOCALNRANKS", "PALS_LOCAL_SIZE")
_MEMORY_MAPS = Path("/proc/self/maps")

GET_A_LIBRARY = (
    "load your site's MPI module, set MPI4PY_LIBMPI to its libmpi, or install the `mpich` extra"
)
MATCH_THE_LAUNCHER = (
    "use that library's own mpiexec (with srun, its --mpi= type), or set MPI4PY_LIBMPI to the "
    "launcher's libmpi"
)


def _first_number(*names: str) -> int | None:
    values = (os.environ.get(name, "") for name in names)
    return next((int(value) for value in values if value.isdecimal()), None)


def _is_in_slurm_shell() -> bool:
    """Whether the variables describe the step of an `srun --pty` shell, and not this command."""
    if "SLURM_PTY_PORT" not in os.environ or _first_number("SLURM_PROCID", "PMI_RANK"):
        return False
    if any(name in os.environ for name in _LOCAL_RANKS if name != "SLURM_LOCALID"):
        return False
    step_size = _first_number("SLURM_STEP_NUM_TASKS")
    if _first_number("OMPI_COMM_WORLD_SIZE", "PMI_SIZE") not in (None, step_size):
        return False
    # An srun inside the shell passes SLURM_PTY_PORT on, but its tasks have no terminal.
    task_pid = _first_number("SLURM_TASK_PID")
    try:
        return task_pid != os.getpid() and "/pts/" in os.readlink(f"/proc/{task_pid}/fd/0")
    except OSError:
        return task_pid != os.getpid()


def _get_rank_and_size() -> tuple[int | None, int | None]:
    """What the innermost launcher says. Some give a rank but no size."""
    if not _is_in_slurm_shell():
        for rank_name, size_name in _LAUNCHERS:
            rank, size = _first_number(rank_name), _first_number(size_name)
            if rank is not None or size:
                return _first_number(rank_name, "PMIX_RANK", "SLURM_PROCID"), size
    return None, None


def get_launched_size() -> int | None:
    """How many ranks the launcher says it started."""
    return _get_rank_and_size()[1]


def get_launched_rank() -> int:
    """This process's rank according to the launcher, which is known even if MPI fails to start."""
    return (_get_rank_and_size()[0] or 0) if is_under_launcher() else 0


def get_launched_local_rank() -> int | None:
    """This process's index among the ranks of its node, known before MPI starts."""
    return _first_number(*_LOCAL_RANKS)


def is_under_launcher() -> bool:
    """Whether this process may be one of several."""
    rank, size = _get_rank_and_size()
    return size > 1 if size else rank is not None


def join_world() -> Communicator:
    """All the ranks that the launcher started, or this process alone."""
    if not is_under_launcher():
        return Communicator()
    try:
        import mpi4py

        mpi4py.rc(initialize=False, finalize=True)
        with warnings.catch_warnings():
            # mpi4py would say on every rank what `_mismatch` says once.
            warnings.filterwarnings("ignore", "suspicious MPI execution environment")
            from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise SetupError(
            f"started by an MPI launcher, but no MPI library could be loaded: {GET_A_LIBRARY}"
        ) from error
    if not MPI.Is_initialized():
        # Unless it speaks PMIx, MPICH would abort as it starts, and name no remedy.
        suits_open_mpi = re.search("open mpi|pmix|spectrum", MPI.Get_library_version().lower())
        if "OMPI_COMM_WORLD_SIZE" in os.environ and not suits_open_mpi:
            raise _mismatch("does not suit Open MPI's mpiexec")
        _disable_unlinked_gpu_support(MPI.Get_library_version())
        MPI.Init_thread()
    return wrap_communicator(MPI.COMM_WORLD)


def _disable_unlinked_gpu_support(library_version: str) -> None:
    """Cray MPICH aborts as it starts if GPU support is on and its GTL library is not loaded."""
    switch = "MPICH_GPU_SUPPORT_ENABLED"
    is_requested = "CRAY MPICH" in library_version.upper() and os.environ.get(switch) == "1"
    is_forced = os.environ.get("GPU_PPLS_CUDA_AWARE") == "1"
    if is_requested and not is_forced and b"libmpi_gtl" not in _MEMORY_MAPS.read_bytes():
        os.environ[switch] = "0"


def wrap_communicator(comm: Any) -> Communicator:
    """A private copy of an mpi4py communicator, or one rank for None. Close it after use."""
    if comm is None:
        return Communicator()
    if not hasattr(comm, "Split_type"):
        raise InputError(f"comm must be an mpi4py communicator, not {type(comm).__name__}")
    if not comm or comm.Is_inter():
        raise InputError("comm must be an intracommunicator that this rank belongs to")
    if comm.Get_size() == 1:
        _check_launcher()
        return Communicator()
    from gpu_ppls.distributed.mpi import MpiCommunicator

    return MpiCommunicator(comm)


def _check_launcher() -> None:
    """Under another library's launcher, every process believes that it is alone."""
    from mpi4py import MPI

    min_size = get_launched_size() or _first_number(*_LOCAL_SIZES) or 1
    if MPI.COMM_WORLD.Get_size() == 1 and (min_size > 1 or get_launched_rank()):
        raise _mismatch("sees 1")


def _mismatch(symptom: str) -> SetupError:
    from gpu_ppls.distributed.mpi import get_library_name

    return SetupError(
        f"the launcher started {get_launched_size() or 'several'} ranks, but the MPI library "
        f"({get_library_name()}) {symptom}: {MATCH_THE_LAUNCHER}"
    )


def is_under_hydra() -> bool:
    """Whether MPICH's launcher started this process among others."""
    return "MPI_LOCALRANKID" in os.environ and is_under_launcher()


def leave_unjoined() -> None:
    """Hydra lets the others wait for a rank that never joined, unless that is killed."""
    if is_under_hydra():
        signal.raise_signal(signal.SIGTERM)
