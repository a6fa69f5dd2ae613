"""How ranks learn of each other's failures, so that none is left waiting.

Every exchange starts with a status check. A rank that has raised joins the next one with its error,
whichever exchange the others are in. It also notifies them, which they poll for in long work.
"""

import pickle
import sys
import time
import traceback
import zlib
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from mpi4py import MPI

from gpu_ppls.distributed.communicator import PeerFailed, abort_at_exit
from gpu_ppls.errors import CapacityError, PplsError, SetupError
from gpu_ppls.memory import out_of_memory

_FAILURE_TAG = 1  # the tag of the empty message that a failed rank sends to all others
_SPIN_SECONDS = 1e-3
_MAX_SLEEP_SECONDS = 2e-3
_FORWARD_SECONDS = 0.2


class ErrorPropagator:
    """The failure protocol on one communicator."""

    def __init__(self, comm: MPI.Intracomm) -> None:
        self._comm = comm
        self._rank, self._size = comm.Get_rank(), comm.Get_size()
        self._status = np.zeros(3, np.int64)  # outlives a call that Ctrl-C leaves unfinished
        self._notifications: list[MPI.Request] = []
        self._shared_error: Exception | None = None

    @contextmanager
    def propagate_errors(self) -> Iterator[None]:
        """See `Communicator.propagate_errors`."""
        try:
            try:
                yield
                with self.check_before("the end"):
                    return
            except (Exception, PeerFailed) as error:
                own = error if isinstance(error, Exception) else None
                if self._shared_error is None:
                    self.notify_peers(error)
                    self._exchange_status("", failed=True)
                    self._shared_error = self._select_error(own)
                shared_error, self._shared_error = self._shared_error, None
                raise shared_error from own
        except (KeyboardInterrupt, SystemExit) as error:
            # These may occur anywhere, even inside an exchange, so no status check can follow.
            abort_at_exit(130 if isinstance(error, KeyboardInterrupt) else 1)
            raise

    @contextmanager
    def check_before(self, exchange: str) -> Iterator[None]:
        """Run an exchange if no rank has failed and all have reached the same one."""
        failed, is_same_exchange = self._exchange_status(exchange)
        if failed:
            self._shared_error = self._select_error(None)
            raise PeerFailed
        if not is_same_exchange:
            raise SetupError(
                "the ranks are out of step: give them all the same command, files and version"
            )
        with self.abort_on_error():
            yield

    @contextmanager
    def abort_on_error(self) -> Iterator[None]:
        """For steps that others wait on inside MPI, where no notification can reach them."""
        try:
            yield
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"
            sys.stderr.write(f"gpu-ppls: error: rank {self._rank}: an exchange failed: {cause}\n")
            self.abort(1)
            raise

    def abort(self, status: int) -> None:
        """End all ranks, once the launcher has had time to pass on what this one printed."""
        sys.stderr.flush()
        time.sleep(_FORWARD_SECONDS)
        MPI.COMM_WORLD.Abort(status)

    def poll(self) -> None:
        """Raise if another rank has reported a failure."""
        if self._comm.Iprobe(tag=_FAILURE_TAG):
            raise PeerFailed

    def notify_peers(self, error: BaseException) -> None:
        """Notify the other ranks, once. `error` must then reach `propagate_errors`."""
        if not self._notifications and not isinstance(error, PeerFailed):
            others = (rank for rank in range(self._size) if rank != self._rank)
            self._notifications = [self._comm.Isend(b"", rank, _FAILURE_TAG) for rank in others]

    def _exchange_status(self, exchange: str, failed: bool = False) -> tuple[bool, bool]:
        """Whether any rank has failed, and whether all named the same exchange."""
        code = zlib.crc32(exchange.encode())
        self._status[:] = failed, code, -code
        with self.abort_on_error():
            _wait_for(self._comm.Iallreduce(MPI.IN_PLACE, self._status, MPI.MAX))
        any_failed, highest, minus_lowest = self._status.tolist()
        return bool(any_failed), highest == -minus_lowest

    def _select_error(self, own: Exception | None) -> Exception:
        """The lowest failed rank's error, which names that rank unless all have the same."""
        with self.abort_on_error():
            reports = self._comm.allgather(None if own is None else _serialize_error(own))
            errors = {rank: report[0] for rank, report in enumerate(reports) if report}
            for rank in errors.keys() - {self._rank}:
                self._comm.Recv(bytearray(), rank, _FAILURE_TAG)
            MPI.Request.Waitall(self._notifications)
            self._notifications = []
            rank = min(errors)
        first: Exception = errors[rank]
        if len(errors) == self._size and len({str(error) for error in errors.values()}) == 1:
            return first
        if isinstance(first, PplsError):
            first.args = (f"rank {rank}: {first}",)
            return first
        first.add_note(f"on rank {rank}")
        if rank != self._rank and not isinstance(first, OSError):
            first.add_note(reports[rank][1])
        return first


def _wait_for(request: MPI.Request) -> None:
    """Unlike MPI's own wait, this notices Ctrl-C and leaves the core to ranks that have work."""
    started = time.monotonic()
    while not request.Test():
        if (waited := time.monotonic() - started) > _SPIN_SECONDS:
            time.sleep(min(waited / 16, _MAX_SLEEP_SECONDS))


def _serialize_error(error: Exception) -> tuple[Exception, str]:
    """The error in a form that survives the trip to other ranks, and its traceback."""
    copy: Exception
    if isinstance(error, MemoryError) and not isinstance(error, PplsError):
        copy = CapacityError(out_of_memory(error))
    else:
        try:
            copy = pickle.loads(pickle.dumps(error))
        except Exception:
            copy = RuntimeError(f"{type(error).__name__}: {error}")
    return copy, "".join(traceback.format_tb(error.__traceback__)).rstrip()
