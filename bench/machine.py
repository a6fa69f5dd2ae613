"""What this machine is, and the most that it can do."""

import functools
import os
import platform
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version

import numpy as np
from threadpoolctl import threadpool_info, threadpool_limits

from bench.timing import measure_seconds
from gpu_ppls.distributed import Communicator

CORES = Communicator().cores


def measure_peak_rate(amount, work):
    """With one single-threaded copy of the work on each core."""
    with threadpool_limits(1), ThreadPoolExecutor(CORES) as pool:
        seconds = min(measure_seconds(lambda: list(pool.map(work, range(CORES)))) for _ in range(7))
    return CORES * amount / seconds


@functools.cache
def measure_rates():
    """The float64 matrix rate in flop/s, and the rate of reading memory in byte/s."""
    A, tall, v = np.ones((1500, 1500)), np.ones((CORES, 200_000 // CORES, 500)), np.ones(500)
    return measure_peak_rate(2 * 1500**3, lambda _: A @ (A + 0)), measure_peak_rate(
        tall[0].nbytes, lambda i: tall[i] @ v
    )


def describe_machine():
    flops, memory = measure_rates()
    blas = next(pool for pool in threadpool_info() if pool["user_api"] == "blas")
    return {
        "processor": platform.machine(),
        "cores": CORES,
        "BLAS": f"{blas['internal_api']} {blas['version']} {blas.get('architecture', '')}",
        "OPENBLAS_CORETYPE": os.environ.get("OPENBLAS_CORETYPE", "unset"),
        "GFLOP/s": flops / 1e9,
        "GB/s": memory / 1e9,
        **{name: version(name) for name in ("numpy", "numba", "ikpls", "scikit-learn")},
    }
