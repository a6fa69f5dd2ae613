"""Phase timing, progress reports and NVTX ranges."""

import functools
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

try:
    import nvtx
except ImportError:  # it has no wheel for some platforms
    nvtx = None

# Called on the caller's thread during a pass, with the fraction done. It may raise.
type ProgressCallback = Callable[[float], None]


def ignore_progress(fraction: float) -> None:
    """A `ProgressCallback` that does nothing."""


@functools.cache
def annotate(name: str) -> AbstractContextManager[object]:
    """An NVTX range in the domain `gpu-ppls`."""
    return nvtx.annotate(name, domain="gpu-ppls") if nvtx else nullcontext()


class Monitor:
    """Records the seconds spent in each phase. The terminal's subclass also displays them."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}
        self._is_enclosed = False

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Time a phase, which is also an NVTX range. Phases do not nest, but may recur."""
        if self._is_enclosed:
            yield
            return
        self.begin(name)
        started = time.perf_counter()
        with annotate(name):
            yield
        self.seconds[name] = self.seconds.get(name, 0) + time.perf_counter() - started

    @contextmanager
    def enclose(self, name: str) -> Iterator[None]:
        """One phase for many fits, whose own phases and `report_pass` calls are ignored."""
        with self.phase(name):
            self._is_enclosed = True
            try:
                yield
            finally:
                self._is_enclosed = False

    def report_pass(self, fraction: float) -> None:
        """This fraction of a pass over X, or of a factor loop, is done."""
        if not self._is_enclosed:
            self.advance(fraction)

    def begin(self, name: str) -> None:
        """A phase starts."""

    def advance(self, fraction: float) -> None:
        """This fraction of the current phase is done."""
