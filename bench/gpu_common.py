"""What the stages of gpu_check share: data, timing and the form of their lines."""

import os
import shutil
import statistics
import subprocess
import sys
import time
import traceback
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

import numpy as np

FAILED, SKIPPED, SLOW = "FAILED", "SKIPPED", "below target"


def log_message(text):
    print(text, flush=True)


@contextmanager
def report_failure(name):
    """Report a failure and go on with the next check."""
    try:
        yield
    except Exception as error:
        traceback.print_exc()
        log_message(
            f"{FAILED} {name}: {type(error).__name__}: {' '.join(str(error).split())[:300]}"
        )


def expect_close(name, found, expected, tolerance=1e-7):
    error = np.linalg.norm(found - expected) / np.linalg.norm(expected)
    if not error <= tolerance:
        raise AssertionError(f"relative error {error:.1e}, above {tolerance:.0e}")
    log_message(f"ok  {name}: error {error:.1e}")


def format_against_target(value, target):
    """A mark if the value is below its target. Negate both for an upper limit."""
    return "" if value >= target else f"  <- {SLOW} {abs(target):g}"


def create_problem(xp, n, m, l=1, dtype=np.float64):
    """Columns of unlike spread, so that no fit runs out of factors early."""
    rng = xp.random.default_rng(n + m)
    X = rng.standard_normal((n, m), dtype=dtype)
    X *= xp.asarray(np.geomspace(1, 0.01, m).astype(dtype))
    Y = X @ rng.standard_normal((m, l), dtype=dtype) + 0.1 * rng.standard_normal((n, l))
    X += 2
    return X, Y


def create_latent_problem(n, m, l):
    """Host data with 30 latent variables, so that a few factors do not fit a wide X exactly."""
    rng = np.random.default_rng(0)
    scores = rng.standard_normal((n, 30)) * np.geomspace(1, 0.05, 30)
    X, Y = (scores @ rng.standard_normal((30, width)) for width in (m, l))
    X += rng.normal(2, 0.1, X.shape)
    return X, Y + rng.normal(0, 0.5, Y.shape)


def find_mpiexec():
    """Its path, or None if it or mpi4py is not installed."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    return shutil.which("mpiexec", path=path) if find_spec("mpi4py") else None


def run_cli(*arguments, launcher=(), variables=None):
    """Run gpu-ppls as a process with these extra environment variables, and return its output."""
    command = [str(word) for word in (*launcher, sys.executable, "-m", "gpu_ppls", *arguments)]
    environment = os.environ | (variables or {})
    result = subprocess.run(command, env=environment, capture_output=True, encoding="utf-8")
    if result.returncode:
        raise RuntimeError(f"exit status {result.returncode}: {result.stderr}")
    return result.stdout


def limit_row_count(cupy, n, m, copies):
    """At most n rows, fewer on a GPU too small for that many float64 copies of them."""
    cupy.get_default_memory_pool().free_all_blocks()
    return min(n, int(cupy.cuda.Device().mem_info[0] / (copies * 8 * m)))


def time_on_gpu(cupy, work, repeats=3, calls=1):
    """The median wall time of a call, after one more that compiles and allocates."""
    times = []
    for round_calls in [1] + [calls] * repeats:
        cupy.cuda.Device().synchronize()
        start = time.perf_counter()
        for _ in range(round_calls):
            work()
        cupy.cuda.Device().synchronize()
        times.append((time.perf_counter() - start) / calls)
    return statistics.median(times[1:])


def measure_limits(cupy, tiny):
    """The bytes read plus written per second by a large copy, and the float64 matrix rate."""
    source = cupy.random.default_rng(0).standard_normal(1 << (12 if tiny else 28))
    target, size = cupy.empty_like(source), 64 if tiny else 6144
    A = source[: size * size].reshape(size, size)
    copy_seconds = time_on_gpu(cupy, lambda: cupy.copyto(target, source), calls=5)
    return 2 * source.nbytes / copy_seconds, 2 * size**3 / time_on_gpu(cupy, lambda: A @ A)
