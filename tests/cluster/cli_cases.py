"""The ranks' side of test_commands.py."""

import errno
from contextlib import nullcontext
from functools import partial
from unittest import mock

from mpi4py import MPI

from gpu_ppls.backends.cuda.kernels import CudaKernels
from gpu_ppls.cli import doctor, fit, rank_output, scoring
from gpu_ppls.io.files import FileSet
from gpu_ppls.operators.passes import Sweeper
from tests.cluster.batch import command, inject_fault, run_all

rank = MPI.COMM_WORLD.rank
FIT = "fit --cpu -k 5 --method stream --y-file y.npy"


def case(line, setting=None):
    def run():
        with setting or nullcontext():
            return command(line)

    return run


def fail_to_read():
    raise OSError(errno.EIO, "Input/output error")


def forbid_reading():
    return mock.patch.object(FileSet, "__init__", side_effect=AssertionError("the data was read"))


def shards():
    names = " ".join(f"shard{number}.npy" for number in range(150))
    with mock.patch.object(fit, "fit_and_validate", wraps=fit.fit_and_validate) as run:
        outcome = command(f"{FIT} {names} -o shards.npz")
    return outcome | {"rows": run.call_args.args[0].X.shape[0]}


def predictions(device):
    with (
        mock.patch.object(scoring, "BLOCK_ELEMENTS", 1000),
        mock.patch.object(rank_output, "MESSAGE_BYTES", 700),
    ):
        return command(f"predict earlier.npz x.npy {device}")


run_all(
    {
        "bad value": case(f"{FIT} nan.npy -o earlier.npz"),
        "bad text": case("fit bad.csv -y y -k 2 --cpu -o earlier.npz"),
        "short file": case(f"{FIT} x.npy short.npy -o earlier.npz"),
        "memory": case(
            f"{FIT} x.npy -o earlier.npz", inject_fault(rank == 1, Sweeper, "sweep", call=3)
        ),
        "disk": case(
            f"{FIT} x.npy -o earlier.npz", inject_fault(rank == 2, FileSet, "read", fail_to_read)
        ),
        "usage": case(f"{FIT} x.npy -o earlier.npz" + " --wrong" * (rank == 2)),
        "no directory": case(f"{FIT} x.npy -o absent/model.npz", forbid_reading()),
        "over the input": case(f"{FIT} x.npy -o ./y.npy", forbid_reading()),
        "predictions over the input": case("predict earlier.npz x.npy -o x.npy"),
        "bad value to predict": case("predict earlier.npz nan.npy -o earlier.csv"),
        "shards": shards,
        "predict on cpu": partial(predictions, "--cpu"),
        "predict on cuda": partial(predictions, "--device-per-rank"),
        "shared GPU": case("fit x.npy --y-file y.npy -k 2 --device 0 -o GPU.npz"),
        "doctor": case("doctor --cpu --json"),
        "doctor on one GPU": case("doctor --device 0 --json"),
        "doctor with versions": case(
            "doctor --cpu", mock.patch.object(doctor, "__version__", f"0.{rank // 2}")
        ),
        "doctor with a broken GPU": case(
            "doctor --json", inject_fault(rank == 1, CudaKernels, "sweep", fail_to_read)
        ),
    }
)
