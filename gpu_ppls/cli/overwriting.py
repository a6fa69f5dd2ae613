"""Keep `fit` from replacing another response's model under the default output name."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

import numpy as np

from gpu_ppls.cli.datasets import get_response_columns
from gpu_ppls.distributed import Communicator
from gpu_ppls.errors import InputError
from gpu_ppls.io import Dataset
from gpu_ppls.model.loading import load_model
from gpu_ppls.names import format_names, generate_names


@contextmanager
def lock_default_output(path: Path, comm: Communicator) -> Iterator[None]:
    """Keep other fits from this name. Hold it from before `check_is_refit` until after saving."""
    with _hold_lock(path) if comm.rank == 0 else nullcontext():
        yield


@contextmanager
def _hold_lock(path: Path) -> Iterator[None]:
    target = path.resolve()
    lock_path = target.with_name(f".{target.name[:100]}.lock")
    try:
        descriptor = _acquire_lock(lock_path)
    except (BlockingIOError, FileExistsError):
        raise InputError(
            f"another running fit will write {path}: name another file with -o"
        ) from None
    try:
        yield
    finally:
        with suppress(OSError):
            lock_path.unlink()  # while it is held, so that no other process can lock it first
        os.close(descriptor)


def _acquire_lock(lock_path: Path) -> int:
    """Return a descriptor that holds the lock. The system releases it if the process dies."""
    if sys.platform == "win32":
        return os.open(lock_path, os.O_CREAT | os.O_EXCL | os.O_TEMPORARY)
    import fcntl

    while True:
        descriptor = os.open(lock_path, os.O_CREAT | os.O_RDWR, 0o666)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(descriptor)
            raise
        except OSError:  # the file system has no locks
            return descriptor
        with suppress(FileNotFoundError):  # the previous holder may just have removed the file
            if os.path.samestat(os.fstat(descriptor), lock_path.stat()):
                return descriptor
        os.close(descriptor)


def check_is_refit(path: Path, data: Dataset, comm: Communicator) -> None:
    """Raise unless `path` is absent or holds a model of the same responses. Collective."""
    if not comm.allgather(comm.rank == 0 and path.is_file())[0]:
        return
    names = list(data.y_names)
    # Generated names are the same for any response, so the values must identify it.
    moments = _compute_moments(data, comm) if names == generate_names("y", len(names)) else None
    if comm.rank:
        return
    remedy = "name another file with -o, or replace it with --force"
    try:
        previous = load_model(path)
    except InputError as error:
        raise InputError(f"{error}: {remedy}") from None
    previous_names = get_response_columns(previous)
    if sorted(previous_names) != sorted(names):
        found = format_names(previous_names)
        raise InputError(f"{path} holds a model of {found}, not {format_names(names)}: {remedy}")
    if moments is not None:
        solution = previous.solution
        expected = np.array([solution.y_mean, np.sqrt(solution.y_squares / solution.weight)])
        tolerance = 1e-9 * abs(expected).sum(axis=0)
        if moments.shape != expected.shape or (abs(moments - expected) > tolerance).any():
            raise InputError(f"{path} holds a model of other response values: {remedy}")


def _compute_moments(data: Dataset, comm: Communicator) -> np.ndarray:
    """Return each response's weighted mean and standard deviation over all ranks."""
    assert data.Y is not None
    weights = np.ones(len(data.Y)) if data.weights is None else data.weights
    total = sum(comm.allgather(weights.sum())) or 1
    mean = sum(comm.allgather(weights @ data.Y)) / total
    variance = sum(comm.allgather(weights @ (data.Y - mean) ** 2)) / total
    return np.array([mean, np.sqrt(variance)])
