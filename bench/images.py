"""Time `gpu-ppls predict` on a 2 GB ENVI cube under a 1 GB memory cap, beside reading the file.

Both are whole processes. "disk" evicts the file from the page cache before each run, as a cap on a
job's memory does; "cached" leaves it there. Run as `python -m bench.images [--scale 0.1]`.
"""

import argparse
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import gpu_ppls
from bench.timing import print_table

ROOT = Path(__file__).resolve().parents[1]
CUBE_BYTES, MEMORY_CAP_BYTES = 2e9, 10**9
SAMPLE_COUNT, BAND_COUNT = 1000, 224
BYTE_ORDER = int(sys.byteorder == "big")
# dtype: the header fields that such a cube usually has
STORAGE = {
    "float32": "data type = 4\n",
    "int16": "data type = 2\nreflectance scale factor = 10000\ndata ignore value = -9999\n",
}
READ_PROGRAM = """
import sys
buffer = bytearray(1 << 20)
with open(sys.argv[1], "rb", buffering=0) as file:
    while file.readinto(buffer):
        pass
"""


def write_data_file(path, dtype, line_count):
    """Random values are a valid cube in any interleave."""
    line = np.random.default_rng(0).uniform(0, 10_000, SAMPLE_COUNT * BAND_COUNT + line_count)
    line = line.astype(dtype)
    with path.open("wb") as file:
        for index in range(line_count):
            file.write(line[index : index + SAMPLE_COUNT * BAND_COUNT])
        file.flush()
        os.fsync(file.fileno())


def measure_process(arguments, data_path, is_cached):
    """Return the seconds and the peak resident bytes of `python ARGUMENTS` under the cap."""
    if not is_cached:
        with data_path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    start = time.perf_counter()
    process = subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        cwd=ROOT,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_CAP_BYTES,) * 2),
    )
    with process:
        errors = process.stderr.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(errors.decode())
    return time.perf_counter() - start, 1024 * usage.ru_maxrss


def measure_cube(directory, is_cached, rounds):
    data_path = directory / "cube.img"
    read = ["-c", READ_PROGRAM, data_path]
    predict = ["-m", "gpu_ppls", "predict", directory / "model.npz", directory / "cube.hdr"]
    predict += ["-o", directory / "map.hdr"]
    runs = [
        [measure_process(arguments, data_path, is_cached) for arguments in (read, predict)]
        for _ in range(rounds)
    ]
    read_seconds, seconds = (statistics.median(run[side][0] for run in runs) for side in (0, 1))
    return {
        "file": "cached" if is_cached else "disk",
        "GB": data_path.stat().st_size / 1e9,
        "read s": read_seconds,
        "predict s": seconds,
        "speed / read speed": read_seconds / seconds,
        "peak MB": max(run[1][1] for run in runs) / 1e6,
    }


def run(options, scale=1.0):
    X = np.random.default_rng(0).normal(size=(500, BAND_COUNT))
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        gpu_ppls.fit(X, X.sum(axis=1), 10).save(directory / "model.npz")
        for dtype, fields in STORAGE.items():
            line_bytes = SAMPLE_COUNT * BAND_COUNT * np.dtype(dtype).itemsize
            line_count = int(scale * CUBE_BYTES / line_bytes) + 1
            write_data_file(directory / "cube.img", dtype, line_count)
            for interleave in ("bip", "bil", "bsq"):
                (directory / "cube.hdr").write_text(
                    f"ENVI\nlines = {line_count}\nsamples = {SAMPLE_COUNT}\nbands = {BAND_COUNT}\n"
                    f"interleave = {interleave}\nbyte order = {BYTE_ORDER}\n{fields}"
                )
                for is_cached in (False, True):
                    record = {"dtype": dtype, "interleave": interleave}
                    yield record | measure_cube(directory, is_cached, options.rounds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1.0, help="fraction of the cube's size")
    parser.add_argument("--rounds", type=int, default=3, help="timings of which the median counts")
    arguments = parser.parse_args()
    print_table("images", run(arguments, arguments.scale))
