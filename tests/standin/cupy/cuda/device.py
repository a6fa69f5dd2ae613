"""A mock GPU."""

from cupy.cuda import runtime
from cupy.cuda.memory import pool
from cupy.cuda.stream import synchronize_device
from cupy.standin import settings


class Device:
    def __init__(self, device=None):
        self.id = runtime.getDevice() if device is None else int(device)
        self._previous = []

    def __int__(self):
        return self.id

    def __eq__(self, other):
        return isinstance(other, Device) and other.id == self.id

    def __enter__(self):
        previous = runtime.getDevice()
        self.use()
        self._previous.append(previous)
        return self

    def __exit__(self, *error):
        runtime.setDevice(self._previous.pop())

    def use(self):
        runtime.setDevice(self.id)
        return self

    def synchronize(self):
        synchronize_device(self.id)

    @property
    def pci_bus_id(self):
        return f"0000:{self.id + 1:02X}:00.0"

    @property
    def compute_capability(self):
        return str(settings.capability)

    @property
    def attributes(self):
        """An H100's clocks (kHz) and bus (bits)."""
        return {"ClockRate": 1_980_000, "MemoryClockRate": 2_619_000, "GlobalMemoryBusWidth": 5120}

    @property
    def mem_info(self):
        with self:
            return settings.memory - pool.total_bytes(), settings.memory
