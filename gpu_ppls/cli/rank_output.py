"""Write the results of all ranks to one output, in rank order."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import IO

from gpu_ppls.distributed import Communicator
from gpu_ppls.io import write_csv_blocks
from gpu_ppls.output import open_atomic_writer, translate_write_errors
from gpu_ppls.rows import Array, iterate_slices

MESSAGE_BYTES = 1 << 24


@contextmanager
def open_spool() -> Iterator[IO[bytes]]:
    """A buffer for this rank's output, which moves to a temporary file once it is large."""
    with SpooledTemporaryFile(MESSAGE_BYTES) as spool:
        yield spool


def spool_rows(spool: IO[bytes], blocks: Sequence[Array]) -> None:
    """Append CSV rows, from the `blocks` of `write_csv_blocks`."""
    with translate_write_errors("a temporary file in TMPDIR"):
        write_csv_blocks(spool, blocks)
        spool.flush()


def write_in_rank_order(
    spool: IO[bytes], header: bytes, path: Path | None, comm: Communicator
) -> None:
    """Collective: write `header` and each rank's `spool` to `path`, or to standard output."""
    sizes = comm.allgather(spool.tell())
    spool.seek(0)
    with ExitStack() as stack:
        if comm.rank == 0:
            out = stack.enter_context(open_atomic_writer(path)) if path else sys.stdout.buffer
            out.write(header)
        for rank, size in enumerate(sizes):
            for _ in iterate_slices(0, size, MESSAGE_BYTES):
                for part in comm.gather(spool.read(MESSAGE_BYTES) if rank == comm.rank else b""):
                    out.write(part)
