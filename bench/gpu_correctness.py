"""gpu_check's stages that compare whole fits on the GPU with the CPU's, at sizes that fill it."""

import cupy
import numpy as np

import gpu_ppls
from bench.gpu_common import SKIPPED, create_problem, expect_close, log_message, report_failure

METHODS = ("gram", "stream", "deflate")
K = 5


def _compare_fit(name, X, Y, is_on_gpu=False, **options):
    with report_failure(name):
        expected = gpu_ppls.fit(X, Y, K, device="cpu", **{**options, "method": "stream"})
        found = gpu_ppls.fit(cupy.asarray(X) if is_on_gpu else X, Y, K, device="cuda", **options)
        expect_close(name, found.coefficients(), expected.coefficients())


def _compare_press(name, X, Y, **options):
    with report_failure(name):
        found, expected = (
            gpu_ppls.cross_validate(X, Y, K, device=device, **options).press
            for device in ("cuda", "cpu")
        )
        expect_close(name, found, expected)


def fits(tiny):
    """Every method and storage type through each kernel, then DPLS, weights and folds."""
    shapes = [(60, 12)] if tiny else [(200_003, 51), (20_001, 500), (2001, 4100), (301, 40_001)]
    for n, m in shapes:
        for dtype in (np.float64, np.float32):
            X, Y = create_problem(np, n, m, dtype=dtype)
            for method in METHODS[m > 10_000 :]:
                name = f"{method} {n}×{m} {X.dtype}"
                _compare_fit(name, X, Y, is_on_gpu=dtype == np.float32, method=method)

    n, m = (40, 12) if tiny else (5040, 300)
    X, Y = create_problem(np, n, m, l=6)
    weights = np.random.default_rng(0).integers(0, 4, n).astype(float)
    for method in METHODS:
        _compare_fit(f"{method} with DPLS", X, Y, method=method, dpls=True, scale="xy")
        _compare_fit(f"{method} with weights", X, Y, method=method, sample_weight=weights)
        _compare_press(f"{method} in 10 folds", X, Y, method=method, scale="x")
    _compare_press("weighted interleaved folds", X, Y, order="interleaved", sample_weight=weights)
    _compare_press("leave-one-out", X, Y[:, 0], folds="loo")


def streaming(tiny):
    """An X four times the memory that the pool may take."""
    n, m = (6000, 100) if tiny else (500_000, 250)
    X, Y = create_problem(np, n, m)
    expected = gpu_ppls.fit(X, Y, K, device="cpu").coefficients()
    cupy.get_default_memory_pool().set_limit(size=X.nbytes // (2 if tiny else 4))
    for method in ("gram", "stream"):
        with report_failure(name := f"{method} under a memory limit"):
            model = gpu_ppls.fit(X, Y, K, method=method, device="cuda")
            expect_close(name, model.coefficients(), expected)
            log_message(
                f"    {X.nbytes / 1e9:.1f} GB, seconds: {_round_seconds(model.run.seconds)}"
            )
    _compare_press("10 folds under a memory limit", X, Y)
    with report_failure(name := "deflate under a memory limit"):
        try:
            gpu_ppls.fit(X, Y, K, method="deflate", device="cuda")
        except gpu_ppls.CapacityError as error:
            log_message(f"ok  {name} is refused: {error}")
        else:
            raise AssertionError("its copy cannot fit, yet it was not refused")


def _round_seconds(phases):
    return ", ".join(f"{phase} {value:.2f}" for phase, value in phases.items())


def huge(tiny):
    """Above 2^31 elements. A few rows repeated give the same model as those rows with weights."""
    elements = 5000 if tiny else 2**31
    for rows, m, methods in [(20, 12, METHODS)] if tiny else _HUGE_SHAPES:
        copies = elements // (rows * m) + 1
        cupy.get_default_memory_pool().free_all_blocks()
        if cupy.cuda.Device().mem_info[0] < 15 * elements:
            log_message(f"{SKIPPED} X above 2^31 elements: it needs 32 GB on the GPU")
            return
        # The last rows differ, so an offset that wraps round changes the model.
        few, Y = create_problem(np, 2 * rows, m, dtype=np.float32)
        X = cupy.empty((copies + 1, rows, m), np.float32)
        X[:-1], X[-1] = cupy.asarray(few[:rows]), cupy.asarray(few[rows:])
        all_Y = np.concatenate([np.tile(Y[:rows], (copies, 1)), Y[rows:]])
        weights = np.repeat([copies, 1], rows)
        expected = gpu_ppls.fit(few, Y, K, sample_weight=weights, device="cpu").coefficients()
        for method in methods:
            with report_failure(name := f"{method} on {X.size:,} elements in {m} columns"):
                model = gpu_ppls.fit(X.reshape(-1, m), all_Y, K, method=method)
                expect_close(name, model.coefficients(), expected)
        del X


_HUGE_SHAPES = [(1000, 500, METHODS), (100, 20_000, METHODS[1:]), (100, 50_000, METHODS[1:])]


def ranks(tiny):
    """Under mpiexec: uneven shards on ranks that may share one GPU."""
    from gpu_ppls.backends.cuda import CudaDevice

    CudaDevice(0).pin()
    from mpi4py import MPI

    comm = MPI.COMM_WORLD
    assert comm.size > 1, "mpiexec does not match mpi4py's MPI library"
    n, m = (60, 12) if tiny else (50_000, 300)
    X, Y = create_problem(np, n, m, l=2)
    own = slice(n * comm.rank**2 // comm.size**2, n * (comm.rank + 1) ** 2 // comm.size**2)
    for method in METHODS:
        with report_failure(name := f"{method} in 5 folds on {comm.size} ranks"):
            options = {"folds": 5, "method": method}
            found = gpu_ppls.cross_validate(X[own], Y[own], K, device="cuda", comm=comm, **options)
            if comm.rank == 0:
                expected = gpu_ppls.cross_validate(X, Y, K, device="cpu", **options)
                buffers = "device" if found.model.run.device_buffers else "pinned"
                expect_close(f"{name}, {buffers} buffers", found.press, expected.press)
                coefficients = (cv.model.coefficients() for cv in (found, expected))
                expect_close(f"{name}, coefficients", *coefficients)
