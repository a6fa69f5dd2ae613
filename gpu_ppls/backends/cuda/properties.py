"""What a GPU reports about itself."""

import functools
from typing import Any

from gpu_ppls.backends.cuda.launches import GpuProperties
from gpu_ppls.backends.device import Rates

# float64 multiply-adds per multiprocessor and cycle, with tensor cores, by compute capability.
# GPUs that are not listed are made for graphics, and have 2.
_MULTIPLY_ADDS = {60: 32, 70: 32, 80: 64, 90: 128, 100: 64}
_ATTAINED_FRACTION = 0.8  # of a data sheet's rate
_FEED_BYTES = 15e9  # set by the host's copy into pinned memory, more than by the bus
_CALL_SECONDS = 12e-6


@functools.cache
def query_gpu(cupy: Any, index: int) -> tuple[str, str, bool, GpuProperties, Rates]:
    """The name, id, whether it uses host memory, properties and rates.

    Cached, since the driver takes milliseconds.
    """
    device, facts = cupy.cuda.Device(index), cupy.cuda.runtime.getDeviceProperties(index)
    processors, capability = facts["multiProcessorCount"], 10 * facts["major"] + facts["minor"]
    # CUDA 13 has the clocks, in kHz, only as attributes, and some GPUs report none.
    attributes = device.attributes
    clock = 1e3 * (attributes.get("ClockRate") or 1.4e6)
    memory_clock = 1e3 * attributes.get("MemoryClockRate", 0)
    bandwidth = 2 * memory_clock * attributes.get("GlobalMemoryBusWidth", 0) / 8 or 500e9
    flops = 2 * _MULTIPLY_ADDS.get(capability, 2) * processors * clock
    # A sweep does about one float64 operation per byte, which is what limits a graphics GPU.
    attained = (_ATTAINED_FRACTION * flops, _ATTAINED_FRACTION * min(bandwidth, flops))
    gpu = GpuProperties(
        processors, facts["l2CacheSize"], facts["sharedMemPerBlockOptin"], capability
    )
    name = facts["name"].decode(errors="replace")
    # MIG slices share a PCI id, and differ in their UUID.
    gpu_id = f"{device.pci_bus_id}/{facts.get('uuid', b'')[:16].hex()}"
    is_integrated = bool(facts.get("integrated"))
    return name, gpu_id, is_integrated, gpu, Rates(*attained, _FEED_BYTES, _CALL_SECONDS)
