"""Run many cases in one launch. Each is a function that every rank calls, in the same order."""

import io
import json
import resource
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from unittest import mock

import numpy as np

from tests.launching import python

RANKS = 3


def table(n, m=12, seed=0):
    """X and y, with columns of such unequal size that no factor is the last one needed."""
    random = np.random.default_rng(seed)
    X = random.normal(size=(n, m)) * np.geomspace(1, 30, m)
    return X, (X / X.std(axis=0)).sum(axis=1) + random.normal(size=n)


def launch(module, directory, **options):
    """For each of the module's cases, what it gave on each rank."""
    done = python("-m", module, ranks=RANKS, cwd=directory, timeout=240, **options)
    assert (done.returncode, done.stderr) == (0, "")
    return json.loads((directory / "outcomes.json").read_text())


def run_all(cases):
    """The ranks' side of `launch`."""
    from mpi4py import MPI

    outcomes = {name: MPI.COMM_WORLD.gather(_get_outcome(case)) for name, case in cases.items()}
    if MPI.COMM_WORLD.rank == 0:
        Path("outcomes.json").write_text(json.dumps(outcomes))


def _get_outcome(case):
    try:
        return case()
    except Exception as error:
        notes = getattr(error, "__notes__", [])
        return {"raised": type(error).__name__, "message": str(error), "notes": notes}


def command(line):
    """Run a command line in this process, and give its status and all that it printed."""
    from gpu_ppls.cli import main

    out, err = io.TextIOWrapper(io.BytesIO(), write_through=True), io.StringIO()
    with redirect_stdout(out), redirect_stderr(err):
        status = main(line.split())
    lines = [line for line in err.getvalue().splitlines() if not line[:5].strip().isdecimal()]
    return {"status": status, "out": out.buffer.getvalue().decode(), "err": lines}


def exhaust_memory():
    np.empty(1 << 56)


@contextmanager
def inject_fault(is_enabled, owner, name, fault=exhaust_memory, call=1):
    """Where `here` is true, `fault` comes before that call of the owner's function."""
    original, calls = getattr(owner, name), []

    def faulty(*args, **keywords):
        calls.append(None)
        if is_enabled and len(calls) == call:
            fault()
        return original(*args, **keywords)

    with mock.patch.object(owner, name, faulty):
        yield


@contextmanager
def limit_memory(is_enabled, size):
    """Where `here` is true, the process may take only `size` more bytes."""
    import psutil

    before = resource.getrlimit(resource.RLIMIT_DATA)
    if is_enabled:
        limit = psutil.Process().memory_info().data + size
        resource.setrlimit(resource.RLIMIT_DATA, (limit, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)
