"""Check gpu-ppls on a real GPU, then time it: `python bench/gpu_check.py [--only GROUP...]`.

Each group of stages stops within five minutes.
Each stage is a process of its own, since a CUDA fault spoils all later calls in its process.
The exit status is 1 if anything failed or there is no GPU. A missed speed target is only reported.
"""

import argparse
import importlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path[0] = str(ROOT)

from bench.gpu_common import FAILED, SKIPPED, SLOW, find_mpiexec, log_message, report_failure  # noqa: E402

TOTAL_SECONDS = 290
CHECK_SECONDS = 150  # for the stages that run side by side
# For each group: the stages that run side by side, and then the timed ones, which run alone.
GROUPS = {
    "engine": (
        ("tests", "correctness.fits", "correctness.streaming", "correctness.ranks"),
        ("correctness.huge", "speed.methods", "kernels.sweeps", "kernels.products", "peer.ikpls"),
    ),
    "features": (
        ("features.resampling", "features.calibration", "features.applications"),
        ("kernels.transforms",),
    ),
    "jobs": ((), ("jobs.responses", "jobs.permutations", "jobs.bootstraps", "jobs.splits")),
    "commands": ((), ("commands.constants", "commands.fits")),
}
STAGES = [stage for concurrent, timed in GROUPS.values() for stage in (*concurrent, *timed)]


class Stage:
    """A process and its log."""

    def __init__(self, name, command, log_directory):
        self.name, self.started = name, time.monotonic()
        self.log = log_directory / f"{name.replace(' ', '-').replace('/', '-')}.log"
        path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        settings = {"PYTHONPATH": path, "PYTHONUTF8": "1", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                command,
                cwd=ROOT,
                env={**os.environ, **settings},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

    def stop(self):
        if self.process.poll() is None:
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)

    def finish(self, deadline):
        """Print the log, and give the lines that belong in the summary."""
        try:
            status = self.process.wait(max(deadline - time.monotonic(), 0))
            trouble = f"exit status {status}" if status else None
        except subprocess.TimeoutExpired:
            self.stop()
            trouble = f"out of time: try --only with --seconds {2 * TOTAL_SECONDS}"
        output = self.log.read_text(encoding="utf-8", errors="replace")
        log_message(
            f"\n== {self.name} (done by {time.monotonic() - self.started:.0f} s)\n{output.rstrip()}"
        )
        marked = (FAILED, SKIPPED, "ERROR")
        lines = [line for line in output.splitlines() if line.startswith(marked)]
        if slow := output.count(SLOW):
            lines.append(f"{self.name}: {slow} figures {SLOW}")
        return [*lines, f"{FAILED} {self.name}: {trouble}"] if trouble else lines


def get_stage_command(name, tiny):
    return [sys.executable, "-m", "bench.gpu_check", "--stage", name, *["--tiny"] * tiny]


def list_test_commands(tiny, summary):
    if not find_spec("pytest"):
        summary.append(f"{FAILED} tests: pytest is not installed")
        return {}
    pytest = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-rfE", "-p", "no:cacheprovider"]
    if tiny:
        return {"tests": [*pytest, "tests/cuda/test_device.py", "-k", "gram"]}
    if find_spec("xdist"):
        pytest += ["-n", str(min(max((os.cpu_count() or 1) // 3, 1), 6))]
    return {
        "kernel tests": [*pytest, "tests/cuda"],
        "engine tests": [*pytest, "tests/engine", "tests/ranks", "-k", "cuda"],
    }


def list_rank_commands(tiny, summary):
    if not (mpiexec := find_mpiexec()):
        summary.append(f"{SKIPPED} 2 and 4 ranks: no mpiexec, or no mpi4py")
        return {}
    command = get_stage_command("correctness.ranks", tiny)
    return {f"{size} ranks": [mpiexec, "-n", str(size), *command] for size in (2, 4)}


def describe_gpu(tiny):
    """Say which GPU it is, or why there is none."""
    from gpu_ppls.backends.cuda import CudaDevice, get_unavailable_reason
    from gpu_ppls.memory import format_bytes

    if reason := get_unavailable_reason():
        sys.exit(f"no GPU: {reason}")
    device = CudaDevice(0)
    if hasattr(device.xp, "standin") and not tiny:
        sys.exit("no GPU: the tests' stand-in for CuPy is on the path")
    free = format_bytes(device.get_free_memory())
    log_message(f"{device.description}, {free} free, CuPy {device.xp.__version__}")
    log_message(f"{device.kernels.gpu}, {type(device.kernels).__name__}")


def run_stage(name, tiny):
    module, function = name.split(".")
    with report_failure(name):
        getattr(importlib.import_module(f"bench.gpu_{module}"), function)(tiny)


def run_group(concurrent, alone, tiny, log_directory, limit):
    start, stages, summary, commands = time.monotonic(), [], [], {}
    for name in concurrent:
        if name == "tests":
            commands |= list_test_commands(tiny, summary)
        elif name == "correctness.ranks":
            commands |= list_rank_commands(tiny, summary)
        else:
            commands[name] = get_stage_command(name, tiny)
    try:
        stages += [Stage(name, command, log_directory) for name, command in commands.items()]
        for stage in stages:
            summary += stage.finish(start + limit * (CHECK_SECONDS / TOTAL_SECONDS if alone else 1))
        for later, name in reversed(list(enumerate(reversed(alone)))):
            stages.append(Stage(name, get_stage_command(name, tiny), log_directory))
            summary += stages[-1].finish(start + limit * (1 - 0.4 * later / len(alone)))
    finally:
        for stage in stages:
            stage.stop()
    return summary


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="small sizes, to try this script out")
    parser.add_argument(
        "--only",
        nargs="+",
        choices=["all", *GROUPS, *STAGES],
        default=["engine"],
        help="these groups or stages (default: engine)",
    )
    parser.add_argument("--seconds", type=float, default=TOTAL_SECONDS, help="each group's timeout")
    parser.add_argument("--logs", type=Path, help="keep each stage's output in this directory")
    parser.add_argument("--stage", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.stage:
        return run_stage(options.stage, options.tiny)
    describe_gpu(options.tiny)
    summary = [f"{SKIPPED} NVTX ranges: no nvtx"] * (not find_spec("nvtx"))
    with tempfile.TemporaryDirectory() as scratch:
        log_directory = options.logs or Path(scratch)
        log_directory.mkdir(parents=True, exist_ok=True)
        for group, parts in GROUPS.items():
            concurrent, timed = (
                [name for name in part if {"all", group, name} & set(options.only)]
                for part in parts
            )
            if concurrent or timed:
                summary += run_group(
                    concurrent, timed, options.tiny, log_directory, options.seconds
                )
            else:
                summary.append(f"{SKIPPED} group {group}: select it with --only")
    failures = sum(line.startswith((FAILED, "ERROR")) for line in summary)
    log_message("\n".join(["\n== summary", *summary, f"{failures} failures"]))
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
