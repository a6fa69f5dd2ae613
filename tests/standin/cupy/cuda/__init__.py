from cupy.cuda import memory, runtime
from cupy.cuda.device import Device
from cupy.cuda.memory import MemoryPool
from cupy.cuda.pinned_memory import alloc_pinned_memory
from cupy.cuda.stream import Event, Stream, get_current_stream, get_elapsed_time

__all__ = [
    "Device",
    "Event",
    "MemoryPool",
    "Stream",
    "alloc_pinned_memory",
    "get_current_stream",
    "get_elapsed_time",
    "memory",
    "runtime",
]
