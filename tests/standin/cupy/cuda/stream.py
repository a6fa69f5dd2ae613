"""Streams and events. Work is done at once; vector clocks record what a GPU would have ordered."""

import threading
import time

from cupy.cuda import runtime
from cupy.standin import OrderingError, counts

host_clock = {}  # for each stream, the last step that the host has waited for
unfinished = []  # (stream, step, check): copies from pinned memory, checked once they are over
late_errors = []  # found in destructors, which cannot raise

_default_streams = {}
_all_streams, _blocking_streams = [], []
_entered = threading.local()


def _merge(clock, other):
    for stream, step in other.items():
        if clock.get(stream, 0) < step:
            clock[stream] = step


def _host_waits(clock):
    counts.synchronizations += 1
    _merge(host_clock, clock)
    over = [entry for entry in unfinished if entry[1] <= host_clock.get(entry[0], 0)]
    unfinished[:] = [entry for entry in unfinished if entry[1] > host_clock.get(entry[0], 0)]
    for _, _, check in over:
        check()


class Stream:
    def __init__(self, null=False, non_blocking=False):
        self.device_id = runtime.getDevice()
        self.ptr = 0 if null else id(self)
        self._clock = {self: 0}
        _all_streams.append(self)
        self._blocking = not non_blocking
        if self._blocking:
            _blocking_streams.append(self)

    def _step(self):
        """Queue one operation, and give its number."""
        if late_errors:
            raise OrderingError(late_errors.pop())
        if self.device_id != runtime.getDevice():
            raise runtime.CUDARuntimeError("the stream belongs to another device")
        _merge(self._clock, host_clock)
        if self._blocking:
            for other in _blocking_streams:
                if other.device_id == self.device_id and bool(other.ptr) != bool(self.ptr):
                    _merge(self._clock, other._clock)
        self._clock[self] += 1
        return self._clock[self]

    def __enter__(self):
        vars(_entered).setdefault("streams", []).append(self)
        return self

    def __exit__(self, *error):
        _entered.streams.pop()

    def synchronize(self):
        _host_waits(self._clock)

    def record(self, event=None):
        event = event or Event(disable_timing=True)
        event.record(self)
        return event

    def wait_event(self, event):
        _merge(self._clock, event._clock)


class Event:
    def __init__(self, block=False, disable_timing=False):
        self._device = runtime.getDevice()
        self._timed = not disable_timing
        self._clock = {}

    def record(self, stream=None):
        stream = stream or get_current_stream()
        if stream.device_id != self._device:
            raise runtime.CUDARuntimeError("cudaErrorInvalidResourceHandle: another GPU's event")
        stream._step()
        self._clock = dict(stream._clock)
        self._time = time.perf_counter()

    def synchronize(self):
        _host_waits(self._clock)


def get_elapsed_time(start_event, end_event):
    if not (start_event._timed and end_event._timed):
        raise runtime.CUDARuntimeError("cudaErrorInvalidResourceHandle: timing is disabled")
    if any(host_clock.get(stream, 0) < step for stream, step in end_event._clock.items()):
        raise runtime.CUDARuntimeError("cudaErrorNotReady: device not ready")
    return (end_event._time - start_event._time) * 1000


def get_current_stream():
    device = runtime.getDevice()
    for stream in reversed(getattr(_entered, "streams", ())):
        if stream.device_id == device:
            return stream
    if device not in _default_streams:
        runtime.getDeviceCount()
        _default_streams[device] = Stream(null=True)
    return _default_streams[device]


def synchronize_device(device):
    _host_waits({s: s._clock[s] for s in _all_streams if s.device_id == device})
