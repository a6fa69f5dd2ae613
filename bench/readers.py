"""Time each input format beside the library that people would otherwise use for it.

Every reading is a process of its own. `seconds` leaves the imports out and `process_seconds` does
not; the memory is the peak beyond what the process held after them.
Run as `python -m bench.readers [--scale 0.1] [FILE...]`.
"""

import argparse
import gzip
import json
import shutil
import subprocess
import sys
import tempfile
import time
from functools import partial
from importlib import import_module
from pathlib import Path

import numpy as np

ROOT = Path(__file__).resolve().parents[1]
REPEATS = 3

# file: rows, columns with the response, and the peer's module, function and keywords
CASES = {
    "tall.csv": (190_000, 100, "pandas", "read_csv", {}),
    "wide.csv": (280, 20_000, "pandas", "read_csv", {}),
    "narrow.csv": (1_000_000, 6, "pandas", "read_csv", {}),
    "semicolons.csv": (50_000, 100, "pandas", "read_csv", {"sep": ";", "decimal": ","}),
    "labelled.csv": (50_000, 100, "pandas", "read_csv", {"index_col": 0}),
    "spaces.txt": (50_000, 100, "pandas", "read_csv", {"sep": r"\s+"}),
    "table.csv.gz": (50_000, 100, "pandas", "read_csv", {}),
    "table.xlsx": (2_000, 100, "pandas", "read_excel", {"engine": "calamine"}),
    "table.parquet": (190_000, 100, "pandas", "read_parquet", {}),
    "table.npy": (190_000, 100, "numpy", "load", {}),
    "table.h5": (190_000, 100, "bench.readers", "read_hdf5", {}),
    "table.mat": (190_000, 100, "scipy.io", "loadmat", {}),
}
LIBRARIES = {
    ".xlsx": ("python_calamine",),
    ".parquet": ("pyarrow.parquet", "pandas"),
    ".h5": ("h5py",),
    ".mat": ("scipy.io",),
    ".npy": (),
}


def read_hdf5(path):
    with import_module("h5py").File(path) as file:
        return file["X"][...]


def write_text(path, table, names):
    separator = {"semicolons": ";", "spaces": " "}.get(path.stem, ",")
    label = '"s%d",' if path.stem == "labelled" else ""
    line = separator.join(["%.6f"] * len(names)) + "\n"
    with gzip.open(path, "wt", 1) if path.suffix == ".gz" else path.open("w") as file:
        file.write('"",' * bool(label) + separator.join(names) + "\n")
        for number, row in enumerate(table):
            text = (label and label % number) + line % tuple(row.tolist())
            file.write(text.replace(".", ",") if separator == ";" else text)


def write(path, rows, columns):
    table = np.random.default_rng(0).normal(size=(rows, columns))
    names = [f"x{column + 1}" for column in range(columns)]
    if path.suffix == ".npy":
        np.save(path, table)
    elif path.suffix == ".h5":
        with import_module("h5py").File(path, "w") as file:
            file["X"] = table
    elif path.suffix == ".mat":
        import_module("scipy.io").savemat(path, {"X": table})
    elif path.suffix in (".xlsx", ".parquet"):
        frame = import_module("pandas").DataFrame(table, columns=names)
        (frame.to_excel if path.suffix == ".xlsx" else frame.to_parquet)(path, index=False)
    else:
        write_text(path, table, names)


def get_memory_bytes(field):
    """A size from /proc, which unlike getrusage does not inherit the parent's peak."""
    status = Path("/proc/self/status").read_text().split()
    return 1024 * int(status[status.index(f"{field}:") + 1])


def measure(path, reader):
    """Read the file once in this process."""
    _, columns, module, function, keywords = CASES[path.name]
    for library in LIBRARIES.get(path.suffix, ("pyarrow.compute",) if reader == "ours" else ()):
        import_module(library)
    if reader == "ours":
        from gpu_ppls.distributed.communicator import Communicator
        from gpu_ppls.io import ReadOptions, read_training

        read = partial(read_training, [path], ReadOptions((f"x{columns}",)), Communicator())
    else:
        read = partial(getattr(import_module(module), function), str(path), **keywords)
    before, start = get_memory_bytes("VmRSS"), time.perf_counter()
    read()
    return {"seconds": time.perf_counter() - start, "peak": get_memory_bytes("VmHWM") - before}


def measure_in_subprocess(path, reader):
    command = [sys.executable, "-m", "bench.readers", "--measure", str(path), reader]
    start = time.perf_counter()
    output = subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE).stdout
    return json.loads(output) | {"process_seconds": time.perf_counter() - start}


def run(scale: float = 1.0, only: tuple[str, ...] = ()) -> list[dict]:
    """One record per format: the least time and the highest peak of a few alternating runs."""
    records = []
    for name in only or CASES:
        rows, columns, module, function, _ = CASES[name]
        rows = max(int(rows * scale), 20)
        path = Path(tempfile.mkdtemp()) / name
        try:
            write(path, rows, columns)
            record = {"file": name, "rows": rows, "columns": columns}
            record |= {"file_mb": path.stat().st_size / 1e6, "array_mb": 8 * rows * columns / 1e6}
            record["peer"] = "h5py" if function == "read_hdf5" else f"{module}.{function}"
            runs = [
                [measure_in_subprocess(path, reader) for reader in ("ours", "peer")]
                for _ in range(REPEATS)
            ]
        finally:
            shutil.rmtree(path.parent)
        for prefix, results in zip(("", "peer_"), zip(*runs, strict=True), strict=True):
            for key in ("seconds", "process_seconds"):
                record[prefix + key] = min(result[key] for result in results)
            record[f"{prefix}peak_mb"] = max(result["peak"] for result in results) / 1e6
        records.append(record)
    return records


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", help=f"some of: {', '.join(CASES)}")
    parser.add_argument("--scale", type=float, default=1.0, help="share of the rows to use")
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.measure:
        print(json.dumps(measure(Path(arguments.measure[0]), arguments.measure[1])))
        return
    figures = "read s | process s | peak MB"
    print(f"| file | shape | file MB | array MB | {figures} | peer | {figures} |")
    print("|---|---|--:|--:|--:|--:|--:|---|--:|--:|--:|")
    row = (
        "| {file} | {rows}×{columns} | {file_mb:.0f} | {array_mb:.0f} | {seconds:.3f} "
        "| {process_seconds:.2f} | {peak_mb:.0f} | {peer} | {peer_seconds:.3f} "
        "| {peer_process_seconds:.2f} | {peer_peak_mb:.0f} |"
    )
    for record in run(arguments.scale, tuple(arguments.files)):
        print(row.format(**record))


if __name__ == "__main__":
    main()
