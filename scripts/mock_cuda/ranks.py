"""Run under Open MPI: exchanges and whole fits on device memory that only the driver can read.

The argument is the route that the library must choose by itself, "direct" or "staged".
"""

import ctypes
import sys
from contextlib import closing
from dataclasses import dataclass
from functools import partial

import cupy
import numpy as np
from mpi4py import MPI

import gpu_ppls
from gpu_ppls.backends.selection import open_device
from gpu_ppls.distributed import wrap_communicator
from gpu_ppls.distributed.coordinator import Coordinator, Message, MessageFormat, Service

driver = ctypes.CDLL("libcuda.so.1")
driver.mock_device_address.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
driver.mock_device_address.restype = ctypes.c_void_p


def unreadable_interface(array):
    array._memory.access_from_host()  # refuses an array that queued work still uses
    address = driver.mock_device_address(array.data.ptr, array.nbytes)
    return {
        "shape": array.shape,
        "typestr": array.dtype.str,
        "data": (address, False),
        "version": 2,
    }


@dataclass
class Vector(Message):
    values: object


def call_twice(coordinator, service, request):
    return coordinator.call(service, coordinator.call(service, request)).values


def check_exchanges(direct):
    with closing(wrap_communicator(MPI.COMM_WORLD)) as comm, comm.propagate_errors():
        comm.attach(device := open_device("cuda:0", 0, 1))
        assert comm.device_buffers == direct
        ranks_sum = comm.size * (comm.size + 1) // 2
        for size in (5, 300_000):  # MPI sends short and long messages in different ways
            values = np.arange(size, dtype=float)
            summed = cupy.asarray(values * (comm.rank + 1))
            comm.allreduce_sum(summed)
            vector = MessageFormat(Vector, values=(size,))
            service = Service(lambda request: request.values * (comm.rank + 1), vector, vector)
            coordinator, request = Coordinator(comm, device, [service]), vector.wrap(values)
            twice = coordinator.run(partial(call_twice, coordinator, service, request))
            if comm.rank == 0:
                np.testing.assert_array_equal(summed.get(), values * ranks_sum)
                np.testing.assert_array_equal(twice.get(), values * ranks_sum**2)
        return comm.library


def check_fits(direct):
    world, table = MPI.COMM_WORLD, np.random.default_rng(0).normal(size=(150, 22))
    X, Y = table[:, 2:], table[:, :2] + table[:, 2:4]
    own = np.array_split(np.arange(len(X)), world.size)[world.rank]
    for method in ("gram", "stream", "deflate"):
        options = {"folds": 3, "method": method}
        one = gpu_ppls.cross_validate(X, Y, 4, device="cpu", **options)
        many = gpu_ppls.cross_validate(X[own], Y[own], 4, device="cuda:0", comm=world, **options)
        assert many.model.run.device_buffers == direct
        np.testing.assert_allclose(many.press, one.press, rtol=1e-10)
        np.testing.assert_allclose(many.model.coefficients(), one.model.coefficients(), atol=1e-12)


def main(route):
    del cupy.ndarray.__dlpack__  # mpi4py would prefer it, and it gives readable memory
    cupy.ndarray.__cuda_array_interface__ = property(unreadable_interface)
    direct = route == "direct"
    library = check_exchanges(direct)
    check_fits(direct)
    copied = ctypes.c_size_t.in_dll(driver, "mock_copied_bytes").value
    assert bool(copied) == direct
    if MPI.COMM_WORLD.rank == 0:
        print(f"{route}: exchanges and fits are right; {library} had {copied:,} bytes copied")


if __name__ == "__main__":
    main(sys.argv[1])
