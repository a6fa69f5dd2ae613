"""Which MPI library and launcher a job would get, found without starting MPI in this process."""

import os
import shutil
import subprocess
import sys

_ASK_LIBRARY = "from gpu_ppls.distributed.mpi import get_library_name; print(get_library_name())"
_TIMEOUT_SECONDS = 30


def get_command_output(*command: str) -> str:
    """Empty if the command fails."""
    try:
        return subprocess.run(
            command,
            env={**os.environ, "MPI4PY_RC_INITIALIZE": "0"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            check=True,
            timeout=_TIMEOUT_SECONDS,
        ).stdout.strip()
    except (OSError, subprocess.SubprocessError):
        return ""


def get_installed_library() -> str | None:
    """The name and version of the library that mpi4py loads, if it finds one."""
    return get_command_output(sys.executable, "-c", _ASK_LIBRARY) or None


def find_launcher() -> str | None:
    """The `mpiexec` that a shell would run."""
    return shutil.which("mpiexec")


def belong_together(launcher: str, library: str) -> bool:
    """False if one is Open MPI's and the other of MPICH's family, which has Intel's and MVAPICH."""
    version = get_command_output(launcher, "--version")
    if "Open MPI" in library:
        return not any(mark in version for mark in ("HYDRA", "Intel(R) MPI"))
    return not any(mark in version for mark in ("Open MPI", "OpenRTE"))
