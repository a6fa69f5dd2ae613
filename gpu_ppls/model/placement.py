"""Choose each rank's device, and put its rows there."""

import socket

import numpy as np

from gpu_ppls.backends.cpu import CpuDevice
from gpu_ppls.backends.device import Device
from gpu_ppls.backends.selection import get_device_name, get_gpu_count, open_device, to_host
from gpu_ppls.distributed import Communicator
from gpu_ppls.matrix.data_matrix import DataMatrix
from gpu_ppls.matrix.inputs import Samples, create_formatter
from gpu_ppls.matrix.shard import Shard
from gpu_ppls.operators import GramOperator, RowSpaceOperator, StreamingOperator, Workload
from gpu_ppls.progress import Monitor
from gpu_ppls.training.planner import estimate_seconds

_GPU_START_SECONDS = 1.5  # to import CuPy, create a context and load cuBLAS
_UPLOAD_BYTES_PER_SECOND = 10e9


def select_device(name: str, samples: Samples, workload: Workload, comm: Communicator) -> Device:
    """For "auto": X's device, or else a GPU if there is one and the job repays starting it."""
    x_device = get_device_name(samples.X)
    if name in ("auto", "cuda") and x_device != "cpu":
        name = x_device
    elif name == "auto":
        cpu, x_bytes = CpuDevice(comm.cores), workload.n * workload.m * workload.item_bytes
        overhead = _GPU_START_SECONDS + x_bytes / _UPLOAD_BYTES_PER_SECOND
        candidates = (GramOperator, StreamingOperator, RowSpaceOperator)
        operators = (each for each in candidates if each.supports(workload))
        if any(
            estimate_seconds(operator, workload, cpu.rates) < overhead for operator in operators
        ):
            return cpu
        name = "per-rank" if get_gpu_count() else "cpu"
    return open_device(name, comm.node_rank, comm.cores)


def locate_ranks(device: Device, comm: Communicator) -> tuple[list[str], int, list[str]]:
    """Every rank's device, how many ranks share this one's memory, and notes on shared GPUs."""
    location = (socket.gethostname(), device.gpu_id)
    locations, names = zip(*comm.allgather((location, device.name)), strict=True)
    rank_count = locations.count(location) if device.gpu_id else comm.node_size
    return list(names), rank_count, describe_shared_gpus(list(locations))


def describe_shared_gpus(locations: list[tuple[str, str | None]]) -> list[str]:
    """From each rank's host and GPU id: one line for each GPU that several ranks use."""
    users: dict[tuple[str, str | None], list[str]] = {}
    for rank, location in enumerate(locations):
        users.setdefault(location, []).append(str(rank))
    return [
        f"ranks {', '.join(ranks)} share the GPU {gpu_id} on {host}"
        for (host, gpu_id), ranks in users.items()
        if gpu_id and len(ranks) > 1
    ]


def create_shard(
    samples: Samples,
    first_row: int,
    total: int,
    device: Device,
    comm: Communicator,
    monitor: Monitor,
) -> Shard:
    X, Y = (samples.X, samples.Y) if device.gpu_id else (to_host(samples.X), to_host(samples.Y))
    matrix = DataMatrix(X, device, samples.format_location, comm.poll, monitor.report_pass)
    Y = device.xp.ascontiguousarray(device.upload(Y), np.float64)
    format_y_location = create_formatter("y", samples.y_names, samples.single_response)
    return Shard(matrix, Y, samples.weights, first_row, total, format_y_location, comm, monitor)
