"""Compile kernels for real gpus, which needs no gpu, and read what comes out."""

import functools
import itertools
import re
import shutil
import subprocess
import sysconfig
from pathlib import Path

import pytest

from gpu_ppls.backends.cuda import launches

A100 = launches.GpuProperties(108, 40 << 20, 163 << 10, capability=80)
H100 = launches.GpuProperties(132, 50 << 20, 227 << 10, capability=90)
CARDS = {"sm_80": A100, "sm_90": H100}

_CUPY_ADDS = ("-ftz=true", "--device-as-default-execution-space")
_FROM_PIP = next(Path(sysconfig.get_path("platlib")).glob("nvidia/*/bin/nvdisasm"), None)
NVDISASM = _FROM_PIP or shutil.which("nvdisasm")


def all_plans(gpu, n=10**6):
    """A plan of every kind that the launcher can make on this gpu, with its matrix."""
    tuning, room = launches.Tuning(), 1 << 24
    widths = [*(2**power for power in range(2, 12)), *range(4096, 36_000, 2048)]
    for itemsize, aligned in [(4, True), (4, False), (8, True), (8, False)]:
        for m in widths:
            X = launches.MatrixLayout(n, m, itemsize, aligned)
            yield X, launches.plan_sweep(X, gpu, tuning, room)
            for count in range(1, launches.MAX_VECTORS + 1, 8):
                yield X, launches.plan_back_project(X, count, gpu, tuning, room)
                yield X, launches.plan_project("project", X, count, gpu)[0]
            yield X, launches.plan_project("sum_residuals", X, 1, gpu)[0]
            for flags in itertools.product([False, True], repeat=2) if m <= 4096 else ():
                yield X, launches.plan_gram(X, m + 2, *flags, gpu, tuning, room)[0]


def list_small_launches():
    """One launch for each file whose kernels do not read X."""
    return [launches.plan_add_partials(50, 100), launches.plan_vectors("normalize", 1)]


@functools.cache
def compile_for(architecture, variant):
    """The compiler's report, the PTX and the cubin."""
    nvrtc = pytest.importorskip("cuda.bindings.nvrtc")
    _, program = nvrtc.nvrtcCreateProgram(variant.source.encode(), b"kernel.cu", 0, [], [])
    # NVRTC's own cache would skip the assembler, and its report with it.
    flags = (*variant.options, *_CUPY_ADDS, f"-arch={architecture}", "-Xptxas=-v", "--no-cache")
    (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), [flag.encode() for flag in flags])

    def output(kind):
        buffer = bytearray(getattr(nvrtc, f"nvrtcGet{kind}Size")(program)[1])
        getattr(nvrtc, f"nvrtcGet{kind}")(program, buffer)
        return bytes(buffer)

    report = output("ProgramLog").decode()
    assert status == nvrtc.nvrtcResult.NVRTC_SUCCESS, report
    compiled = report, output("PTX").decode(), output("CUBIN")
    nvrtc.nvrtcDestroyProgram(program)
    return compiled


def instructions(cubin, directory):
    """The opcodes of the machine code, in order."""
    if not NVDISASM:
        pytest.skip("no nvdisasm: pip install nvidia-cuda-nvdisasm")
    (path := directory / "kernel.cubin").write_bytes(cubin)
    listing = subprocess.run([NVDISASM, "-c", path], capture_output=True, text=True, check=True)
    return re.findall(r"/\*[0-9a-f]{4,}\*/\s+(?:@!?U?P\d+\s+)?([A-Z][\w.]*)", listing.stdout)
