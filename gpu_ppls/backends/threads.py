"""CPU threads: ours, and the BLAS library's, which must not both run at once."""

from __future__ import annotations

import functools
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from gpu_ppls.progress import ProgressCallback

if TYPE_CHECKING:
    from concurrent.futures import Future, ThreadPoolExecutor

_lock = threading.Lock()
_limits: list[int] = []  # one entry for each `limit_blas_threads` block that is open, in any thread
_unlimited: dict[str, int] = {}  # by path, what each library was set to before the first of them
_is_worker = ContextVar("is_worker", default=False)


class _Cancelled(Exception):
    """Stops a worker once another has failed."""


@functools.lru_cache(1)
def _find_blas_libraries(module_count: int) -> list[Any]:
    from threadpoolctl import ThreadpoolController

    return list(ThreadpoolController().select(user_api="blas").lib_controllers)


def get_blas_libraries() -> list[Any]:
    """Controllers of the BLAS libraries that are loaded. Any import may have added one."""
    return _find_blas_libraries(len(sys.modules))


def get_thread_limit(cores: int) -> int:
    """As many threads as cores, within what the user allows BLAS, as by OMP_NUM_THREADS."""
    with _lock:
        libraries = get_blas_libraries()
        return min([cores, *(_unlimited.get(lib.filepath) or lib.num_threads for lib in libraries)])


def limit_new_blas_libraries() -> None:
    """Extend the open `limit_blas_threads` block to libraries that were loaded inside it."""
    with _lock:
        if _limits and len(get_blas_libraries()) != len(_unlimited):
            _apply_limits()


@contextmanager
def limit_blas_threads(threads: int) -> Iterator[None]:
    """Limit BLAS's threads. That is global, so the newest open block decides, in any thread."""
    with _lock:
        changes = _limits[-1:] != [threads]
        _limits.append(threads)
        if changes:
            _apply_limits()
    try:
        yield
    finally:
        with _lock:
            before = _limits[-1:]
            if threads in _limits:  # not so in a child forked inside this block
                del _limits[len(_limits) - 1 - _limits[::-1].index(threads)]
            if _limits[-1:] != before:
                _apply_limits()


def is_blas_threaded() -> bool:
    """Whether the innermost `limit_blas_threads` block leaves BLAS more than one thread."""
    return any(threads > 1 for threads in _limits[-1:])


def _apply_limits() -> None:
    for library in get_blas_libraries():
        unlimited = _unlimited.setdefault(library.filepath, library.num_threads)
        library.set_num_threads(min([unlimited, *_limits[-1:]]))
    if not _limits:
        _unlimited.clear()


def _after_fork() -> None:
    """Another thread may have been in the middle of a fit, and will never finish it here."""
    global _lock
    _lock = threading.Lock()
    _get_pool.cache_clear()
    if _limits:
        _limits.clear()
        _apply_limits()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


@functools.cache
def _get_pool() -> ThreadPoolExecutor:
    from concurrent.futures import ThreadPoolExecutor

    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="gpu-ppls")


def submit_task[T](function: Callable[..., T], *arguments: object) -> Future[T] | None:
    """Start a call on a pool thread. None once the main thread has ended, and the pool with it."""
    try:
        return _get_pool().submit(function, *arguments)
    except RuntimeError as error:
        if "shutdown" not in str(error):  # a task for which no thread started is still queued
            raise
        return None


@contextmanager
def defer_interrupts() -> Iterator[None]:
    """Hold Ctrl-C until the block ends, for libraries that an interruption leaves unusable."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    received: list[int] = []
    signal.signal(signal.SIGINT, lambda number, _: received.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if received:
            signal.raise_signal(signal.SIGINT)


def run_in_threads[T](
    function: Callable[[int, ProgressCallback], T], count: int, report_progress: ProgressCallback
) -> list[T]:
    """Call `function(worker, report)` for `count` workers. Worker 0 runs here, and reports."""
    if count == 1 or _is_worker.get():  # a worker that waited for the pool could deadlock it
        return [function(worker, report_progress) for worker in range(count)]
    failures: list[BaseException] = []

    def run_worker(worker: int) -> Any:
        def report(fraction: float) -> None:
            if failures:
                raise _Cancelled
            if not worker:
                report_progress(fraction)

        token = _is_worker.set(True)
        try:
            return function(worker, report)
        except BaseException as error:
            failures.append(error)
            return None
        finally:
            _is_worker.reset(token)

    with limit_blas_threads(1):
        tasks = [None, *(submit_task(run_worker, worker) for worker in range(1, count))]
        results = [task.result() if task else run_worker(i) for i, task in enumerate(tasks)]
    if failures:
        raise failures[0]
    return results
