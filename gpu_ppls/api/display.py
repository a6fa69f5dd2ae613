"""Notices and progress on standard error."""

from __future__ import annotations

import sys
import threading
import time
from types import TracebackType
from typing import TYPE_CHECKING, Self

from gpu_ppls.progress import Monitor

if TYPE_CHECKING:
    from rich.progress import Progress

_BAR_AFTER_SECONDS = 0.5
_LINE_EVERY_SECONDS = 5.0


def printable(text: str) -> str:
    """Text from a user's file, with nothing in it that a terminal would obey."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def notice(text: str) -> None:
    """One line on standard error."""
    try:
        if sys.stderr:  # None if it is closed, and `print` would then use standard output
            print(printable(text), file=sys.stderr, flush=True)
    except OSError:
        sys.stderr = None  # or the flush at exit would fail too, and replace the exit status


class ProgressDisplay(Monitor):
    """Shows long work: as a bar on a terminal, or else, as under mpiexec, a line now and then."""

    def __init__(self, visible: bool) -> None:
        super().__init__()
        self._name, self._done = "", 0.0
        self._finished = threading.Event()
        draw = self._draw_bar if sys.stderr and sys.stderr.isatty() else self._print_lines
        self._thread = threading.Thread(target=draw, daemon=True) if visible else None

    def __enter__(self) -> Self:
        if self._thread:
            self._thread.start()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: object, trace: TracebackType | None
    ) -> None:
        self._finished.set()
        if self._thread:
            self._thread.join()

    def begin(self, name: str) -> None:
        self._name, self._done = name, 0.0

    def advance(self, done: float) -> None:
        self._done = done

    def _print_lines(self) -> None:
        started = time.monotonic()
        while not self._finished.wait(_LINE_EVERY_SECONDS):
            done = f" {self._done:.0%}" if self._done else ""
            notice(f"{time.monotonic() - started:5.0f} s  {self._name}{done}")

    def _draw_bar(self) -> None:
        if self._finished.wait(_BAR_AFTER_SECONDS):
            return
        with _create_bar() as bar:
            task = bar.add_task("")
            while not self._finished.is_set():
                bar.update(task, description=self._name, completed=min(100 * self._done, 99.9))
                bar.refresh()
                self._finished.wait(0.1)


def create_monitor(progress: bool | None, rank: int) -> ProgressDisplay:
    """For a `progress` argument, where None means on a terminal."""
    is_wanted = bool(sys.stderr and sys.stderr.isatty()) if progress is None else progress
    return ProgressDisplay(visible=is_wanted and rank == 0)


def _create_bar() -> Progress:
    from rich import progress
    from rich.console import Console

    return progress.Progress(
        progress.SpinnerColumn(),
        "{task.description}",
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeElapsedColumn(),
        console=Console(stderr=True),
        auto_refresh=False,
        transient=True,
        redirect_stdout=False,
    )
