"""A job in which one rank stops at a given step, and leaves its process id for the test to signal.

The arguments are that rank, the step, and a command line or "api".
"""

import os
import sys
import time
from pathlib import Path

from mpi4py import MPI

import gpu_ppls
from gpu_ppls.cli import main
from gpu_ppls.distributed.buffers import Buffer
from gpu_ppls.operators.passes import Sweeper
from tests.cluster.batch import inject_fault, table


def stall():
    Path("pid.part").write_text(str(os.getpid()))
    Path("pid.part").replace("pid")
    for _ in range(6000):
        time.sleep(0.1)


def raise_device_error():
    raise RuntimeError("the GPU fell off the bus")


STEPS = {
    "round": (Sweeper, "sweep", stall, 3),
    "save": (os, "fsync", stall),
    "exchange": (Buffer, "read_last", raise_device_error, 2),
    "bug": (Sweeper, "sweep", raise_device_error, 2),
}

failing_rank, step, *line = sys.argv[1:]
with inject_fault(MPI.COMM_WORLD.rank == int(failing_rank), *STEPS[step]):
    if line == ["api"]:
        gpu_ppls.fit(*table(50, 3000), 5, method="stream", device="cpu", comm=MPI.COMM_WORLD)
    else:
        sys.exit(main(line))
