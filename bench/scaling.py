"""The paper's Table I on as many ranks as there are cores, and a projection to many GPUs."""

import json
import math
import os
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

import gpu_ppls
from bench.machine import CORES
from bench.problems import create_mixtures, load_paper_windows
from gpu_ppls.rows import get_partition

# name: (n, m, k, method)
CASES = {
    "the paper": (5040, 300, 300, "deflate"),
    "tall": (400_000, 500, 30, "auto"),
    "broad": (20_000, 5000, 20, "auto"),
}
PAPER_EFFICIENCY = {1: 1.0, 2: 0.923, 3: 0.834, 4: 0.748, 5: 0.669, 6: 0.6, 7: 0.536, 8: 0.475}

# Assumptions of the projection, from data sheets and not from measurement: 80% of an H100's
# memory rate, and a link whose hops are no better than these.
GPU_BYTES_PER_SECOND = 0.8 * 3.35e12
HOP_SECONDS, LINK_BYTES_PER_SECOND = 15e-6, 12e9
COORDINATOR_SECONDS = 400e-6  # about 40 small CuPy calls per factor
PROJECTED = [(1_000_000, 500), (100_000, 20_000), (60_000_000, 1000)]


def launch(ranks, threads, *arguments):
    """The number that `on_each_rank` prints."""
    directories = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    program = [sys.executable, "-m", "mpi4py", "-m", "bench.scaling", *map(str, arguments)]
    done = subprocess.run(
        [shutil.which("mpiexec", path=directories), "-n", str(ranks), *program],
        env=os.environ | {"OMP_NUM_THREADS": str(threads), "OPENBLAS_NUM_THREADS": str(threads)},
        cwd=Path(__file__).resolve().parents[1],
        check=True,
        stdout=subprocess.PIPE,
    )
    return json.loads(done.stdout)


def run(options):
    records = []
    for name, (n, m, k, method) in CASES.items():
        threaded = launch(1, CORES, name, options.rounds)
        times = {ranks: launch(ranks, 1, name, options.rounds) for ranks in range(1, CORES + 1)}
        for ranks, seconds in times.items():
            records.append(
                {
                    "case": f"{name}: {n:,}×{m:,}, {k}, {method}",
                    "ranks": ranks,
                    "s": seconds,
                    "speedup": times[1] / seconds,
                    "efficiency": times[1] / seconds / ranks,
                    "paper's efficiency": PAPER_EFFICIENCY.get(ranks) if n == 5040 else None,
                    "over one threaded process": seconds / threaded if ranks == CORES else None,
                }
            )
    plot(records, options.out / "scaling.png")
    return records


def plot(records, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.2), layout="constrained")
    axes = dict(zip(("s", "speedup", "efficiency"), figure.subplots(1, 3), strict=True))
    for case in dict.fromkeys(record["case"] for record in records):
        own = [record for record in records if record["case"] == case]
        for column, panel in axes.items():
            panel.plot([r["ranks"] for r in own], [r[column] for r in own], "o-", label=case)
    ranks = [count for count in PAPER_EFFICIENCY if count <= CORES]
    reported = np.array([PAPER_EFFICIENCY[count] for count in ranks])
    axes["speedup"].plot(ranks, reported * ranks, "k--")
    axes["efficiency"].plot(ranks, reported, "k--", label="as the paper reports")
    for column, panel in axes.items():
        panel.set(xlabel="ranks", ylabel=column.replace("s", "seconds", column == "s"), ylim=0)
        panel.set_xticks(range(1, CORES + 1, math.ceil(CORES / 8)))
    figure.legend(
        *axes["efficiency"].get_legend_handles_labels(), loc="outside lower center", ncols=2
    )
    figure.savefig(path, dpi=80)


def projection(options):
    """One factor of `stream` on many GPUs. Only the round trip between two ranks is measured."""
    for n, m in PROJECTED:
        measured = launch(2, 1, "round trip", m)
        trip = measured + 2 * HOP_SECONDS + 24 * m / LINK_BYTES_PER_SECOND
        local = 8 * n * m / GPU_BYTES_PER_SECOND

        def shared(gpus, trip=trip):
            return COORDINATOR_SECONDS + math.log2(gpus) * trip

        yield {
            "n×m": f"{n:,}×{m:,}",
            "measured round trip µs": measured * 1e6,
            **{
                f"projected speedup on {gpus}": (local + shared(1)) / (local / gpus + shared(gpus))
                for gpus in (8, 64)
            },
            "coordinator takes half from": next(
                g for g in range(1, 10**6) if shared(g) > local / g
            ),
        }


def run_rank(name, count):
    from mpi4py import MPI

    comm = MPI.COMM_WORLD
    if name == "round trip":
        order, reply, total, rounds = np.ones(count), np.ones(2 * count), np.ones(2 * count), 2000

        def work():
            comm.Bcast(order)
            comm.Reduce(reply, total)
    else:
        (n, m, k, method), rounds = CASES[name], count
        X, y = load_paper_windows() if n == 5040 else create_mixtures(n, m)
        rows = get_partition(n, comm.rank, comm.size)

        def work():
            gpu_ppls.fit(X[rows], y[rows], k, method=method, device="cpu", comm=comm)

    times = []
    for _ in range(rounds + 3):
        comm.Barrier()
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    if comm.rank == 0:
        print(statistics.median(times[3:]))


if __name__ == "__main__":
    run_rank(sys.argv[1], int(sys.argv[2]))
