"""End a command with one message if an input file changes while it is in use."""

import ctypes
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from gpu_ppls.api.display import notice
from gpu_ppls.distributed import Communicator
from gpu_ppls.errors import InputError
from gpu_ppls.file_changes import FileWatcher
from gpu_ppls.io.files import LAZY_SUFFIXES

_SIGACTION_BYTES = 512  # at least the size of `struct sigaction` on any platform


@contextmanager
def guard_inputs(paths: Iterable[Path], comm: Communicator) -> Iterator[Callable[[], None]]:
    """Yield a collective check. Call it after loading, and again before writing results."""
    watcher = FileWatcher(paths)

    def check_inputs() -> None:
        watcher.check_unchanged()
        comm.allgather(None)  # rank 0 must not write before every rank has checked
        for path in list(watcher.versions):
            if path.suffix.lower() not in LAZY_SUFFIXES:  # it is never read again
                del watcher.versions[path]

    try:
        with _report_bus_errors(watcher):
            yield check_inputs
    except Exception:
        watcher.check_unchanged()  # a change is the cause of whatever else failed
        raise


@contextmanager
def _report_bus_errors(watcher: FileWatcher) -> Iterator[None]:
    """Reading a memory map beyond the end of its truncated file raises SIGBUS."""
    if sys.platform == "win32":  # which refuses to truncate a mapped file
        yield
        return
    lock = threading.Lock()

    # A handler from the `signal` module would never run, because the instruction faults again.
    def report_and_exit(_: int) -> None:
        lock.acquire()  # several threads may fault
        status = 1
        try:
            watcher.check_unchanged()
            notice("gpu-ppls: error: SIGBUS in a memory map: check the disks of inputs and TMPDIR")
        except InputError as error:
            notice(f"gpu-ppls: error: {error}")
            status = 2
        finally:
            os._exit(status)

    libc, previous = ctypes.CDLL(None), ctypes.create_string_buffer(_SIGACTION_BYTES)
    libc.sigaction(signal.SIGBUS, None, previous)
    handler = ctypes.CFUNCTYPE(None, ctypes.c_int)(report_and_exit)
    libc.signal(signal.SIGBUS, handler)
    try:
        yield
    finally:
        libc.sigaction(signal.SIGBUS, previous, None)
