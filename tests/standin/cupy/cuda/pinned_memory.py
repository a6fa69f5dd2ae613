"""Pinned host memory, which the GPU reads some time after a copy has been queued."""

import ctypes
import weakref
import zlib

from cupy.cuda.stream import unfinished
from cupy.standin import OrderingError, counts

_live = weakref.WeakValueDictionary()


def alloc_pinned_memory(size):
    """Like the real pool, it rounds up to a power of two. The bytes read as NaN."""
    size = max(512, 1 << (size - 1).bit_length()) if size else 0
    memory = (ctypes.c_ubyte * size)()
    ctypes.memset(memory, 0xFF, size)
    _live[ctypes.addressof(memory)] = memory
    counts.pinned_bytes += size
    return memory


def watch_if_pinned(array, stream, step, keep_alive):
    """If the array is pinned, see that it is left alone until the host has waited for `step`."""
    address, size = array.ctypes.data, array.nbytes
    for start, memory in list(_live.items()):
        if start <= address < start + len(memory):
            break
    else:
        return False
    owner = (lambda: memory) if keep_alive else weakref.ref(memory)
    before = zlib.crc32(ctypes.string_at(address, size))

    def check():
        if owner() is None:
            raise OrderingError("pinned memory was freed while a copy from it was queued")
        if zlib.crc32(ctypes.string_at(address, size)) != before:
            raise OrderingError("pinned memory was rewritten while a copy from it was queued")

    unfinished.append((stream, step, check))
    return True
