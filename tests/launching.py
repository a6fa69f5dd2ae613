"""Start Python under a real mpiexec, always with a timeout."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
MPIEXEC = shutil.which(
    "mpiexec", path=os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
)


def start(*arguments, ranks=None, env=None, **options):
    """Start `python ARGUMENTS`, under `mpiexec -n RANKS` if that is given."""
    command = [sys.executable, *map(str, arguments)]
    if ranks:
        if MPIEXEC is None:
            pytest.skip("no mpiexec")
        command = [MPIEXEC, "-n", str(ranks), *command]
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    return subprocess.Popen(
        command,
        env={**os.environ, "PYTHONPATH": path, **(env or {})},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        **options,
    )


def finish(process, timeout=120):
    """Wait for a started process. A hang fails the test and leaves nothing running."""
    try:
        stdout, stderr = process.communicate(timeout=timeout)
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGKILL)
        pytest.fail(f"still running after {timeout} s: {process.communicate()}")
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


def python(*arguments, timeout=120, **options):
    return finish(start(*arguments, **options), timeout)


def cli(*arguments, **options):
    """Run `gpu-ppls ARGUMENTS` in a process of its own."""
    return python("-m", "gpu_ppls", *arguments, **options)
