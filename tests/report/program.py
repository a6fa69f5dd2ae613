"""Run by test_survey.py under mpiexec: uneven and empty shards give the result of one rank."""

from dataclasses import asdict

import numpy as np

from gpu_ppls.api import fit
from gpu_ppls.backends.selection import open_device
from gpu_ppls.distributed import Communicator
from gpu_ppls.distributed.mpi import MpiCommunicator
from gpu_ppls.model.survey import create_survey
from tests.report.models import create_shard, evaluate_rows, generate_data


def assert_close(actual, expected):
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        for key in expected:
            assert_close(actual[key], expected[key])
    elif isinstance(expected, np.ndarray):
        np.testing.assert_allclose(actual, expected, rtol=1e-8, atol=1e-10)
    else:
        assert actual == expected


def compute_results(model, X, Y, comm, device_name):
    device = open_device(device_name, 0, 1)
    with device.activate():
        comm.attach(device)
        shard, raw = create_shard(X, Y, device, comm), create_shard(X + 1, Y, device, comm).X
        rows = np.flatnonzero(X[:, 0] > 1)[::-1]
        surveys = [
            create_survey(shard, model.solution, None, True, **options)
            for options in (
                {"raw": raw, "held_out": (rows, Y[rows, :16] + 1)},
                {"validation_set": (shard, None), "has_missing": True},
            )
        ]
    return dict(enumerate(map(asdict, [*surveys, evaluate_rows(model, X, Y, None, 300, comm)])))


def main():
    from mpi4py import MPI

    comm, (X, Y) = MpiCommunicator(MPI.COMM_WORLD), generate_data(n=1300, m=520, l=18)
    model, bounds = fit(X, Y, 3, device="cpu"), (0, 401, 401, 1300)
    rows = slice(*bounds[comm.rank : comm.rank + 2])
    expected = compute_results(model, X, Y, Communicator(), "cpu")
    for device_name in ("cpu", "cuda"):
        assert_close(compute_results(model, X[rows], Y[rows], comm, device_name), expected)
    print("equal")


if __name__ == "__main__":
    main()
