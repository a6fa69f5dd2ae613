"""NVIDIA GPUs through CuPy, which is imported only when one is asked for."""

from gpu_ppls.backends.cuda.gpu import CudaDevice
from gpu_ppls.backends.cuda.library import as_device_array, get_gpu_count, get_unavailable_reason

__all__ = ["CudaDevice", "as_device_array", "get_gpu_count", "get_unavailable_reason"]
