"""Select the fused preprocessing and missing-value kernels where a device has loaded its own."""

from collections.abc import Sequence

from gpu_ppls.backends.device import Device
from gpu_ppls.backends.kernels import NumpyKernels, get_kernel_mode
from gpu_ppls.backends.observed import ObservedKernels
from gpu_ppls.backends.row_operations import RowOperation, RowTransform


def _has_numba(device: Device) -> bool:
    """Whether the CPU has switched to `FusedKernels`. Naming that class would import Numba."""
    return isinstance(device.kernels, NumpyKernels) and type(device.kernels) is not NumpyKernels


def create_row_transform(
    operations: Sequence[RowOperation], bounds: Sequence[int], device: Device
) -> RowTransform:
    """The fastest transform among the kernels that `device` uses now."""
    if operations and _has_numba(device):
        from gpu_ppls.backends.fused.row_transform import FusedRowTransform

        return FusedRowTransform(operations, bounds, device)
    if operations and device.gpu_id and get_kernel_mode() != "arrays":
        from gpu_ppls.backends.cuda.row_transform import CudaRowTransform

        return CudaRowTransform(operations, bounds, device)
    return RowTransform(operations, bounds, device)


def create_observed_kernels(device: Device) -> ObservedKernels:
    """The fastest operations on observed cells among the kernels that `device` uses now."""
    if _has_numba(device):
        from gpu_ppls.backends.fused.missing_cells import FusedObservedKernels

        return FusedObservedKernels(device)
    return ObservedKernels(device)
