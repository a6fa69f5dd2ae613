"""Partition rows over ranks and combine their results. No other module of `io` communicates."""

import shutil
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from gpu_ppls.distributed.communicator import Communicator
from gpu_ppls.errors import InputError
from gpu_ppls.io.table import ReadContext, RowFormatter, Table
from gpu_ppls.memory import get_free_host_memory
from gpu_ppls.rows import Array, get_partition

__all__ = ["Communicator", "RowPartition"]

MAX_EXAMPLES = 3  # of an error's locations or ids


class RowPartition:
    """This rank's part in reading a table. Every method but `get_local_rows` is collective."""

    def __init__(self, comm: Communicator) -> None:
        self._comm = comm
        self.is_first = comm.rank == 0
        self.context = ReadContext(
            thread_count=comm.cores,
            get_free_memory=partial(get_free_host_memory, comm.node_size),
            get_free_disk=lambda directory: shutil.disk_usage(directory).free // comm.node_size,
            check_cancelled=comm.poll,
        )

    def get_local_rows(self, row_count: int) -> slice:
        return get_partition(row_count, self._comm.rank, self._comm.size)

    def open_tables(self, paths: Sequence[Path], opener: Callable[[Path], Table]) -> list[Table]:
        """Open the files round-robin. Every rank gets all tables, or raises the first error."""
        rank, size = self._comm.rank, self._comm.size
        local: list[Table | InputError] = []
        try:
            for path in paths[rank::size]:
                local.append(opener(Path(path)))
        except InputError as error:
            local.append(error)
        results, tables = self._comm.allgather(local), []
        for index in range(len(paths)):
            if isinstance(result := results[index % size][index // size], InputError):
                raise result
            tables.append(result)
        return tables

    def reject_rows(self, mask: Array, locate: RowFormatter, problem: str, hint: str) -> None:
        """If any rank has set a row in `mask`, raise on all with the count and first locations."""
        count, locations = self.gather_examples(mask, locate)
        if count:
            first, shown = "first " * (count > len(locations)), "; ".join(locations)
            raise InputError(f"{problem} in {count:,} row(s), {first}at {shown}: {hint}")

    def sum_counts(self, counts: ArrayLike) -> Array:
        return np.asarray(np.sum(self._comm.allgather(counts), axis=0))

    def gather_values[T](self, value: T) -> list[T]:
        return self._comm.allgather(value)

    def prepend_preceding(self, values: Array, count: int) -> Array:
        """Return this rank's `values` after the last `count` entries of the ranks before it."""
        tails = self._comm.allgather(values[max(len(values) - count, 0) :])
        preceding = np.concatenate([values[:0], *tails[: self._comm.rank]])
        return np.concatenate([preceding[max(len(preceding) - count, 0) :], values])

    def gather_examples(self, mask: Array, describe: RowFormatter) -> tuple[int, list[str]]:
        """Count the rows set in `mask` on all ranks, and describe the first few."""
        rows = np.flatnonzero(mask)
        local = len(rows), list(map(describe, rows[:MAX_EXAMPLES].tolist()))
        counts, examples = zip(*self._comm.allgather(local), strict=True)
        return sum(counts), [text for texts in examples for text in texts][:MAX_EXAMPLES]
