"""The memory pool's accounts, and the check that accesses to each allocation are ordered."""

import os
from collections import Counter

from cupy.cuda import runtime
from cupy.cuda.stream import get_current_stream, host_clock, late_errors
from cupy.standin import OrderingError, counts, settings


class OutOfMemoryError(MemoryError):
    def __init__(self, size, total, limit=0):
        super().__init__(size, total, limit)

    def __str__(self):
        return "Out of memory allocating {:,} bytes (allocated so far: {:,} bytes).".format(
            *self.args
        )


def _limit_from_environment():
    limit = os.environ.get("CUPY_GPU_MEMORY_LIMIT", "0")
    return int(float(limit[:-1]) / 100 * settings.memory) if "%" in limit else int(limit)


class MemoryPool:
    """Freed blocks stay in the pool, where the driver counts them as taken."""

    def __init__(self):
        self._used, self._total, self._limits = Counter(), Counter(), {}

    def _take(self, device, size):
        needed, limit = self._used[device] + size, self.get_limit()
        if needed > min(limit or settings.memory, settings.memory):
            raise OutOfMemoryError(size, self._used[device], limit)
        self._used[device] = needed
        self._total[device] = max(self._total[device], needed)

    def used_bytes(self):
        return self._used[runtime.getDevice()]

    def total_bytes(self):
        return self._total[runtime.getDevice()]

    def free_bytes(self):
        return self.total_bytes() - self.used_bytes()

    def free_all_blocks(self):
        self._total[runtime.getDevice()] = self.used_bytes()

    def get_limit(self):
        device = runtime.getDevice()
        if device not in self._limits:
            self._limits[device] = _limit_from_environment()
        return self._limits[device]

    def set_limit(self, size=None):
        self._limits[runtime.getDevice()] = size or 0


pool = MemoryPool()


class Allocation:
    """One block of device memory, with each stream's last write to it and last use of it."""

    size = 0

    def __init__(self, size):
        self.device = runtime.getDevice()
        self._stream = get_current_stream()
        size = -(-size // 512) * 512
        pool._take(self.device, size)
        self.size = size
        counts.allocated_bytes += size
        # The pool hands out blocks that work queued on this stream may still be using.
        self._writes = {self._stream: self._stream._step()}
        self._uses = dict(self._writes)

    def _unordered(self, clock, writing):
        earlier = self._uses if writing else self._writes
        return self.size and any(
            step > max(clock.get(stream, 0), host_clock.get(stream, 0))
            for stream, step in earlier.items()
        )

    def access(self, stream, step, writing):
        if self._unordered(stream._clock, writing):
            raise OrderingError("a stream uses memory without waiting for another that does")
        self._uses[stream] = step
        if writing:
            self._writes[stream] = step

    def access_from_host(self):
        if self._unordered({}, writing=True):
            raise OrderingError("MPI was given device memory that queued work still uses")

    def __del__(self):
        if self.size:
            pool._used[self.device] -= self.size
            if self._unordered(self._stream._clock, writing=True):
                late_errors.append("memory went back to the pool while another stream used it")


class MemoryPointer:
    def __init__(self, ptr, allocation):
        self.ptr, self.device_id = ptr, allocation.device
