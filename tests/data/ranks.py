"""Read many inputs in one launch: `python -m tests.data.ranks DIRECTORY`, under mpiexec or not."""

import pickle
import sys
from pathlib import Path

import numpy as np

from gpu_ppls.distributed.communicator import Communicator
from gpu_ppls.distributed.launch import join_world
from gpu_ppls.errors import InputError
from gpu_ppls.io import ReadOptions, read_test, read_training

PER_ROW = ("X", "Y", "ids", "groups", "weights", "row_numbers", "last_values")
AGREED = ("x_names", "y_names", "named", "id_name", "total_rows", "set_aside", "left_out", "notes")
AGREED += ("segment_starts", "classes")


def read_outcome(paths, options, comm=None):
    """The fields of the data set (the test set, if any) of all ranks, or the error's text."""
    comm = comm or Communicator()
    try:
        with comm.propagate_errors():
            data = read_training(paths, ReadOptions(**options), comm)
            if options.get("test"):
                data = read_test(data, ReadOptions(**options), comm)
    except InputError as error:
        assert len(set(comm.allgather(str(error)))) == 1
        return str(error)
    fields = {"X": data.X[:], "row_numbers": data.row_number(np.arange(data.X.shape[0]))}
    shares = comm.allgather({name: fields.get(name, getattr(data, name, None)) for name in PER_ROW})
    result = {"shares": [len(share["X"]) for share in shares]}
    for name in PER_ROW:
        parts = [share[name] for share in shares]
        result[name] = None if parts[0] is None else np.concatenate(parts)
    for name in AGREED:
        result[name] = getattr(data, name)
        assert all(value == result[name] for value in comm.allgather(result[name])), name
    return result


def read_on_ranks(jobs, directory, ranks):
    """The outcome of each named (paths, options)."""
    from tests.launching import python

    (directory / "jobs").write_bytes(pickle.dumps(jobs))
    run = python("-m", "tests.data.ranks", directory, ranks=ranks)
    assert run.returncode == 0, run.stderr
    return pickle.loads((directory / "outcomes").read_bytes())


if __name__ == "__main__":
    directory, world = Path(sys.argv[1]), join_world()
    jobs = pickle.loads((directory / "jobs").read_bytes())
    outcomes = {name: read_outcome(*job, world) for name, job in jobs.items()}
    if world.rank == 0:
        (directory / "outcomes").write_bytes(pickle.dumps(outcomes))
