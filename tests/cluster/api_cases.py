"""The ranks' side of test_api.py."""

import os
import time
from collections import Counter
from contextlib import closing
from functools import partial
from unittest import mock

import cupy
import numpy as np
from mpi4py import MPI

import gpu_ppls
from gpu_ppls.backends.cuda.kernels import CudaKernels
from gpu_ppls.distributed import mpi, wrap_communicator
from gpu_ppls.distributed.buffers import Buffer
from gpu_ppls.matrix.data_matrix import DataMatrix
from gpu_ppls.operators import passes
from gpu_ppls.operators.passes import Sweeper
from gpu_ppls.pls import covariance
from tests.cluster.batch import RANKS, inject_fault, limit_memory, run_all, table

world = MPI.COMM_WORLD
rank = world.rank
X, y = table(90)
own = np.array_split(np.arange(len(X)), RANKS)[rank]
cases = {}
sent = Counter()


def fit(X=X[own], y=y[own], k=5, comm=world, **options):
    return gpu_ppls.fit(X, y, k, comm=comm, **({"device": "cpu", "method": "stream"} | options))


def distance(model):
    alone = gpu_ppls.fit(X, y, 5, device="cpu")
    return float(np.abs(model.coefficients() - alone.coefficients()).max())


def fault(name, case):
    """Each fault is followed by a sound fit on the same communicator."""
    cases[name] = case
    cases[f"after {name}"] = lambda: distance(fit())


def with_bad_value(failing_rank, value, method):
    spoiled = X[own].copy()
    if rank == failing_rank:
        spoiled[7, 3] = value
    fit(spoiled, method=method)


def fit_with_fault(failing_rank, *fault_arguments, device="cpu", **options):
    with inject_fault(rank == failing_rank, *fault_arguments, **options):
        fit(device=device)


def validate_with_fault(failing_rank):
    with inject_fault(rank == failing_rank, passes.BatchSweeper, "multiply_scores", call=2):
        gpu_ppls.cross_validate(X[own], y[own], 5, method="stream", device="cpu", comm=world)


class Unportable(Exception):
    def __init__(self, *, code):
        super().__init__(f"code {code}")


def throw(error):
    raise error


def propagate_errors(work):
    with closing(wrap_communicator(world)) as comm, comm.propagate_errors():
        return work(comm)


def translate_write_error(comm):
    """As a writer does, which blames its own file for any OSError."""
    if rank == 1:
        raise OSError("the disk is gone")
    try:
        comm.allgather(0)
    except Exception as error:
        raise gpu_ppls.PplsError("translated") from error


def count_completed_blocks():
    """How many of its 60,000 blocks this rank went through."""
    done = []

    def endless(device, X, work, tick, scratch=0):
        if rank == 1:
            raise gpu_ppls.InputError("a bad block")
        for block in range(60_000):
            done.append(block)
            time.sleep(0.001)
            tick(0.5)

    with mock.patch("gpu_ppls.backends.cpu.CpuDevice.map_blocks", endless):
        try:
            fit()
        except gpu_ppls.InputError as error:
            return len(done), str(error)


def refused(method, shape):
    data = np.broadcast_to(np.float32(1), shape)
    with (
        limit_memory(rank == 2, 200_000_000),
        mock.patch(
            "gpu_ppls.operators.base.compute_moments", side_effect=AssertionError("X was read")
        ),
    ):
        fit(data, np.arange(shape[0]), method=method)


class Counting(MPI.Intracomm):
    """Its clones are of its own class, so it sees all that the library sends."""


def _count(name, size):
    def call(self, *args):
        sent.update({name: 1, f"{name} bytes": size(*args)})
        return getattr(MPI.Intracomm, name)(self, *args)

    setattr(Counting, name, call)


def _bytes_in(*args):
    arrays = (arg[0] if isinstance(arg, list) else arg for arg in args)
    return sum(len(a) if isinstance(a, bytes) else getattr(a, "nbytes", 0) for a in arrays)


for _name in ("Bcast", "Reduce", "Iallreduce", "Send", "Isend", "allgather"):
    _count(_name, _bytes_in)


def measure_traffic(n, k, method):
    sent.clear()
    assert fit(*table(n, 40, rank), k, Counting(world), method=method).n_components == k
    return dict(sent)


def fit_on_gpus(aware):
    """`aware` says which ranks are told that MPI takes device memory."""
    pinned = []

    def note(self, device, size, direct, original=Buffer.__init__):
        with cupy.standin.counting() as counts:
            original(self, device, size, direct)
        pinned.append(counts.pinned_bytes >= 8 * size)

    told = {"GPU_PPLS_CUDA_AWARE": "1"} if rank in aware else {}
    with (
        mock.patch.dict(os.environ, told),
        mock.patch.object(cupy.standin.settings, "cuda_aware_mpi", len(aware) == RANKS),
        mock.patch.object(Buffer, "__init__", note),
    ):
        models = [fit(device="per-rank", method=method) for method in ("gram", "stream", "deflate")]
    return {
        "distance": max(map(distance, models)),
        "pinned": sorted(set(pinned)),
        **vars(models[0].run),
    }


def exchange_in_chunks(comm):
    values = np.arange(1000.0).reshape(10, 100)
    summed = values.copy()
    comm.attach(gpu_ppls.backends.cpu.CpuDevice(1))
    with mock.patch.multiple(mpi, _MAX_PIECE_ELEMENTS=64, _MESSAGE_BYTES=100):
        comm.allreduce_sum(summed)
        shared, collected = comm.broadcast_object(summed.T), comm.gather((rank, values * rank))
    np.testing.assert_array_equal(shared, RANKS * values.T)
    return [(theirs, bool((part == values * theirs).all())) for theirs, part in collected]


for failing_rank in range(RANKS):
    fault(f"NaN on {failing_rank}", partial(with_bad_value, failing_rank, np.nan, "gram"))
    fault(f"infinity on {failing_rank}", partial(with_bad_value, failing_rank, np.inf, "stream"))
    fault(
        f"memory in moments on {failing_rank}",
        partial(fit_with_fault, failing_rank, DataMatrix, "compute_column_sums"),
    )
    fault(
        f"memory in rounds on {failing_rank}",
        partial(fit_with_fault, failing_rank, Sweeper, "sweep", call=3),
    )
    fault(
        f"memory in the last round on {failing_rank}",
        partial(fit_with_fault, failing_rank, Sweeper, "sweep", call=5),
    )
    fault(f"memory in folds on {failing_rank}", partial(validate_with_fault, failing_rank))
    fault(
        f"memory for a buffer on {failing_rank}",
        partial(fit_with_fault, failing_rank, Buffer, "__init__", call=4),
    )
    fault(
        f"memory to unpack on {failing_rank}",
        partial(fit_with_fault, failing_rank, mpi, "_unpack_object"),
    )
fault("memory in the loop on 0", partial(fit_with_fault, 0, covariance, "compute_weights", call=3))
fault("memory to pack on 0", partial(fit_with_fault, 0, mpi, "_pack_object"))
fault("memory to receive on 2", partial(fit_with_fault, 2, mpi, "_allocate_parts"))
fault("columns", lambda: fit(X[own, : 11 if rank == 2 else 12]))
fault("factors", lambda: fit(k=4 if rank == 1 else 5))
fault("scale", lambda: fit(scale="x" if rank == 2 else "none"))
fault("a short y", lambda: fit(y=y[own][rank == 1 :]))
fault("deflate", partial(refused, "deflate", (100_000, 1000)))
fault("gram", partial(refused, "gram", (20, 5000)))
fault(
    "a bug", partial(fit_with_fault, 2, Sweeper, "sweep", partial(throw, KeyError("bug")), call=2)
)
fault(
    "unportable", partial(fit_with_fault, 1, Sweeper, "sweep", partial(throw, Unportable(code=7)))
)
fault(
    "unpicklable", partial(propagate_errors, lambda comm: comm.allgather(rank == 1 and (lambda: 0)))
)
fault("translated", partial(propagate_errors, translate_write_error))
fault("out of step", partial(propagate_errors, lambda comm: rank == 1 and comm.allgather(0)))
fault("long pass", count_completed_blocks)
cases["pieces"] = partial(propagate_errors, exchange_in_chunks)
for method in ("gram", "stream", "deflate"):
    cases[f"traffic of {method}"] = lambda method=method: [
        [measure_traffic(n, k, method) for k in (2, 6)] for n in (300, 3000)
    ]
if hasattr(cupy, "standin"):
    cases["staged"] = partial(fit_on_gpus, ())
    cases["partly aware"] = partial(fit_on_gpus, (0, 1))
    cases["direct"] = partial(fit_on_gpus, range(RANKS))
    fault(
        "GPU's memory", partial(fit_with_fault, 1, CudaKernels, "sweep", call=3, device="per-rank")
    )

run_all(cases)
