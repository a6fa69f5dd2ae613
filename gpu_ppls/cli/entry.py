"""Start a command on all ranks, and turn each way it can end into one line and an exit status."""

import sys
import time
import traceback
from argparse import Namespace
from collections.abc import Sequence
from contextlib import redirect_stdout, suppress
from importlib import import_module

from gpu_ppls.api.display import notice
from gpu_ppls.backends.selection import pin_gpu
from gpu_ppls.cli.arguments import parse_command_line
from gpu_ppls.cli.terminal import check_stdout_writes
from gpu_ppls.distributed import Communicator, launch
from gpu_ppls.distributed.communicator import abort_at_exit
from gpu_ppls.errors import InputError, PplsError
from gpu_ppls.memory import out_of_memory

_INTERRUPTED = 130
_GRACE_SECONDS = 2


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line. The result is the exit status."""
    comm: Communicator | None = None
    try:
        with check_stdout_writes():
            args = _prepare(argv)
            comm = launch.join_world()
            with comm.propagate_errors():
                if isinstance(args, InputError):
                    raise args
                status: int = import_module(f"gpu_ppls.cli.{args.command}").run(args, comm)
                print(end="", flush=True)  # unlike sys.stdout.flush(), this allows a closed one
        return status
    except (PplsError, MemoryError, OSError) as error:
        _report(error, comm)
        if comm is None:
            launch.leave_unjoined()
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        _let_rank_0_go_first()
        if not launch.get_launched_rank():
            notice("gpu-ppls: interrupted")
        return _end_all(comm, _INTERRUPTED)
    except Exception:
        # Not an expected failure, so the ranks may be in any state.
        _let_rank_0_go_first()
        traceback.print_exc()
        return _end_all(comm, 1)


def _prepare(argv: Sequence[str] | None) -> Namespace | InputError:
    """What comes before MPI starts. A rank that left now would keep the others waiting for it."""
    try:
        with redirect_stdout(
            None if launch.get_launched_rank() else sys.stdout
        ):  # --help prints once
            args = parse_command_line(argv)
    except InputError as error:
        return error
    if launch.is_under_launcher() and (node_rank := launch.get_launched_local_rank()) is not None:
        # A CUDA-aware MPI binds to the current GPU as it starts. A GPU that is missing or
        # unusable is reported when the job asks for it, by all ranks together.
        with suppress(Exception):
            pin_gpu(args.device, node_rank)
    return args


def _let_rank_0_go_first() -> None:
    """The first rank to leave has the rest killed, and rank 0 must first speak and tidy up."""
    if launch.get_launched_rank():
        with suppress(KeyboardInterrupt):
            time.sleep(_GRACE_SECONDS)


def _end_all(comm: Communicator | None, status: int) -> int:
    if comm:
        comm.abort(status)
    elif launch.is_under_launcher():
        launch.leave_unjoined()
        abort_at_exit(status)
    return status


def _speaks_without_mpi() -> bool:
    """One rank on each node does, since nodes may differ."""
    if not launch.get_launched_rank() or launch.get_launched_local_rank() == 0:
        return True
    _let_rank_0_go_first()
    return launch.is_under_hydra()  # which would have killed this rank, had another one spoken


def _report(error: Exception, comm: Communicator | None) -> None:
    if isinstance(error, BrokenPipeError):  # the reader has what it wanted, as with `| head`
        return
    if comm.rank == 0 if comm else _speaks_without_mpi():
        cause = str(error)
        if isinstance(error, MemoryError) and not isinstance(error, PplsError):
            cause = out_of_memory(error)
        notice(" ".join(["gpu-ppls: error:", cause, *getattr(error, "__notes__", ())]))
