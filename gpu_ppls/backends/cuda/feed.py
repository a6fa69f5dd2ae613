"""Move rows from the host to a GPU, through two pinned buffers that take turns.

While host threads fill one buffer, a stream of its own copies the other, and the GPU works on
the block before that.
"""

import itertools
from collections.abc import Generator
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpu_ppls.backends.device import Block
from gpu_ppls.backends.threads import get_thread_limit, run_in_threads
from gpu_ppls.errors import CapacityError
from gpu_ppls.memory import format_bytes
from gpu_ppls.progress import ProgressCallback, ignore_progress
from gpu_ppls.rows import Array, RowSource, get_partition, get_storage_dtype, iterate_slices

_MAX_THREADS = 12  # a few more than it takes to outrun the bus
_MIN_THREAD_BYTES = 2 << 20  # less than this per thread does not repay waking one


def allocate_pinned_bytes(cupy: Any, size: int) -> Array:
    """Host memory that a GPU reads and writes directly."""
    if not size:
        return np.empty(0, np.uint8)
    try:
        memory = cupy.cuda.alloc_pinned_memory(size)
    except cupy.cuda.runtime.CUDARuntimeError as error:
        if "cudaErrorMemoryAllocation" not in str(error):
            raise
        raise CapacityError(f"no host memory left to pin {format_bytes(size)}") from error
    return np.frombuffer(memory, np.uint8, size)


@dataclass
class _Slot:
    """The way for every second block."""

    host: Array
    copied: Any  # events
    consumed: Any
    device: Array | None = None


def _view_rows(buffer: Array, height: int, m: int, dtype: np.dtype[Any]) -> Array:
    return buffer[: height * m * dtype.itemsize].view(dtype).reshape(height, m)


class Feed:
    """One GPU's buffers and copy stream. The buffers are kept from pass to pass."""

    def __init__(self, cupy: Any, block_bytes: int, cores: int) -> None:
        self._cupy, self._cores = cupy, cores
        self.block_bytes = block_bytes
        self._slots: list[_Slot] = []
        self._copier: Any = None

    def release(self) -> None:
        """Give the buffers back to their pools."""
        self._slots = []

    def get_block_rows(self, X: RowSource) -> int:
        """How many rows make a block."""
        row_bytes = max(X.shape[1], 1) * get_storage_dtype(X.dtype).itemsize
        return max(self.block_bytes // row_bytes, 1)

    def iterate_blocks(
        self, X: RowSource, report_progress: ProgressCallback, into: Array | None = None
    ) -> Generator[Block, None, None]:
        """X's rows on the GPU: in their place in `into`, or else in a buffer. Close it after."""
        cupy, (n, m), dtype = self._cupy, X.shape, get_storage_dtype(X.dtype)
        height = min(self.get_block_rows(X), n)
        slots = self._borrow_slots(height * m * dtype.itemsize, on_device=into is None)
        worker = cupy.cuda.get_current_stream()
        copier = self._copier = self._copier or cupy.cuda.Stream(non_blocking=True)
        # New memory from the pool may still be in use by work that is queued.
        copier.wait_event(worker.record())
        try:
            for rows, slot in zip(iterate_slices(0, n, height), itertools.cycle(slots)):
                shape = (rows.stop - rows.start, m, dtype)
                slot.copied.synchronize()
                staged = _view_rows(slot.host, *shape)
                self._fill(staged, X, rows.start)
                if into is None:
                    assert slot.device is not None
                    block: Any = _view_rows(slot.device, *shape)
                    copier.wait_event(slot.consumed)
                else:
                    block = into[rows]
                block.set(staged, stream=copier)
                slot.copied.record(copier)
                worker.wait_event(slot.copied)
                yield rows, block
                slot.consumed.record(worker)
                report_progress(rows.stop / n)
        finally:
            copier.synchronize()  # the pinned buffers may now be freed
            self._slots = slots

    def _borrow_slots(self, size: int, on_device: bool) -> list[_Slot]:
        """A pass takes the buffers away, so that another begun inside it makes its own."""
        cupy, slots, self._slots = self._cupy, self._slots, []
        if not slots or slots[0].host.size < size:
            slots.clear()
            for _ in range(2):
                events = (cupy.cuda.Event(disable_timing=True) for _ in range(2))
                slots.append(_Slot(allocate_pinned_bytes(cupy, size), *events))
        for slot in slots:
            if on_device and slot.device is None:
                slot.device = cupy.empty(slot.host.size, np.uint8)
        return slots

    def _fill(self, staged: Array, X: RowSource, start: int) -> None:
        """One core copies at a fraction of the bus's speed, so several share a block."""
        workers = min(staged.nbytes // _MIN_THREAD_BYTES, len(staged), _MAX_THREADS)
        workers = get_thread_limit(min(self._cores, workers)) if workers > 1 else 1

        def copy(worker: int, _: object) -> None:
            part = get_partition(len(staged), worker, workers)
            staged[part] = X[start + part.start : start + part.stop]

        run_in_threads(copy, workers, ignore_progress)
