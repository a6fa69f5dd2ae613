"""gpu_check's timings of whole `gpu-ppls fit` processes, and the constants of `device="auto"`."""

import json
import tempfile
import time
from pathlib import Path

import cupy
import numpy as np

import gpu_ppls
from bench.gpu_common import (
    SKIPPED,
    create_problem,
    expect_close,
    find_mpiexec,
    limit_row_count,
    log_message,
    report_failure,
    run_cli,
    time_on_gpu,
)
from gpu_ppls.backends.cuda import CudaDevice
from gpu_ppls.model import placement
from gpu_ppls.progress import ignore_progress

_CASES = [(1_000_000, 500, ("-k", 30)), (100_000, 4000, ("-k", 30, "--cv", 10))]


def _write_problem(directory, n, m):
    X, Y = create_problem(cupy, limit_row_count(cupy, n, m, copies=3), m)
    np.save(directory / "x.npy", X.get())
    np.save(directory / "y.npy", Y.get())
    del X, Y
    cupy.get_default_memory_pool().free_all_blocks()


def _time_command(directory, name, arguments, warm_count, launcher=()):
    """The seconds with an empty kernel cache, the least with a filled one, and the coefficients."""
    output, times = directory / "model.npz", []
    files = (directory / "x.npy", "--y-file", directory / "y.npy", "-o", output, "--json")
    with tempfile.TemporaryDirectory() as cache:
        variables = {"CUPY_CACHE_DIR": cache, "CUDA_CACHE_PATH": cache}
        for _ in range(1 + warm_count):
            output.unlink(missing_ok=True)
            start = time.perf_counter()
            text = run_cli("fit", *files, *arguments, launcher=launcher, variables=variables)
            times.append(time.perf_counter() - start)
    summary, cold, warm = json.loads(text), times[0], min(times[1:])
    phases = ", ".join(f"{phase} {value:.2f}" for phase, value in summary["seconds"].items())
    log_message(
        f"  {name:18} cold {cold:6.2f} s, warm {warm:6.2f} s on {summary['devices'][0]} ({phases})"
    )
    return cold, warm, gpu_ppls.load(output).coefficients()


def _measure_upload_rate(X):
    device = CudaDevice(0)
    with device.activate():
        return X.nbytes / time_on_gpu(cupy, lambda: device.cache_matrix(X, ignore_progress))


def constants(tiny):
    """The start-up time is what a GPU adds to a fit that is too small to take any time itself."""
    with tempfile.TemporaryDirectory() as name:
        _write_problem(directory := Path(name), 200, 12)
        (_, cpu, _), (cold, warm, _) = (
            _time_command(directory, option, ("-k", 3, *option.split()), 1 if tiny else 3)
            for option in ("--cpu", "--device 0")
        )
        log_message(
            f"_GPU_START_SECONDS = {warm - cpu:.2f}  # now {placement._GPU_START_SECONDS:g}; "
            f"{cold - cpu:.2f} with an empty kernel cache"
        )
        _write_problem(directory, *((200, 12) if tiny else (500_000, 500)))
        mapped, loaded = (
            _measure_upload_rate(np.load(directory / "x.npy", mode)) for mode in ("r", None)
        )
        log_message(
            f"_UPLOAD_BYTES_PER_SECOND = {mapped / 1e9:.3g}e9  # now "
            f"{placement._UPLOAD_BYTES_PER_SECOND / 1e9:g}e9; from a mapped file in the page "
            f"cache, and {loaded / 1e9:.3g}e9 from an array"
        )


def fits(tiny):
    """Each device option from a .npy in the page cache. Every model must equal the first."""
    variants = {"--cpu": (["--cpu"], ()), "--device 0": (["--device", 0], ()), "default": ([], ())}
    if mpiexec := find_mpiexec():
        variants["--device-per-rank"] = (["--device-per-rank"], (mpiexec, "-n", 2 if tiny else 4))
    else:
        log_message(f"{SKIPPED} --device-per-rank: no mpiexec, or no mpi4py")
    for n, m, arguments in [(60, 8, ("-k", 2))] if tiny else _CASES:
        log_message(f"gpu-ppls fit {' '.join(map(str, arguments))} on {n:,}×{m:,}")
        with tempfile.TemporaryDirectory() as scratch:
            _write_problem(directory := Path(scratch), n, m)
            models = []
            for name, (options, launcher) in variants.items():
                with report_failure(f"{name} on {n}×{m}"):
                    command = (*arguments, *options)
                    models.append(_time_command(directory, name, command, 1, launcher)[2])
                    if len(models) > 1:
                        expect_close(f"{name} on {n}×{m}", models[-1], models[0])
