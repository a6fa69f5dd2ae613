"""SNV and a derivative beside SciPy: with 10 folds, in prediction, and beyond the memory limit."""

import resource
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
from scipy.signal import savgol_filter

import gpu_ppls
from bench.problems import create_mixtures, relative_error
from bench.timing import find_fastest, time_interleaved
from bench.validation import list_ikpls_settings

SHAPE, K, FOLD_COUNT = (100_000, 1000), 20, 10
STEPS = ["snv", "savgol:15:2:1"]
MEMORY_LIMIT = 700 * 10**6  # bytes of data segment; X has 800 MB


def preprocess_with_scipy(X):
    Z = X - X.mean(axis=1, keepdims=True)
    Z /= Z.std(axis=1, ddof=1, keepdims=True)
    return savgol_filter(Z, 15, 2, 1)


def create_record(case, shape, times, target, difference):
    return {
        "case": case,
        "n×m, k": f"{shape[0]:,}×{shape[1]:,}, {K}",
        "ours s": times["ours"],
        "peer s": times.get("peer"),
        "times faster": times["peer"] / times["ours"] if "peer" in times else None,
        "target": target,
        "difference": difference,
    }


def cross_validate(X, y):
    return gpu_ppls.cross_validate(X, y, K, folds=FOLD_COUNT, preprocess=STEPS, device="cpu")


def time_validation(X, y, rounds):
    """The peer is SciPy, and then ikpls's fast cross-validation in its fastest setting."""
    labels = np.arange(len(X)) * FOLD_COUNT // len(X)
    setting = find_fastest(list_ikpls_settings(preprocess_with_scipy(X), y, K, labels))

    def run_peer():
        return list_ikpls_settings(preprocess_with_scipy(X), y, K, labels)[setting]()

    times = time_interleaved({"ours": partial(cross_validate, X, y), "peer": run_peer}, rounds)
    difference = relative_error(cross_validate(X, y).press[1:], run_peer())
    return create_record(f"{FOLD_COUNT} folds", X.shape, times, 4, difference)


def time_prediction(X, y, rounds):
    model = gpu_ppls.fit(X, y, K, preprocess=STEPS, device="cpu")

    def run_peer():
        return (preprocess_with_scipy(X) @ model.coefficients() + model.intercept()).reshape(-1)

    times = time_interleaved({"ours": partial(model.predict, X), "peer": run_peer}, rounds)
    return create_record("predict", X.shape, times, 2, relative_error(model.predict(X), run_peer()))


def time_file(X, y, rounds):
    """One whole command, on a file that is larger than the process's memory limit."""
    with tempfile.TemporaryDirectory() as directory:
        np.save(Path(directory, "X.npy"), X)
        np.save(Path(directory, "y.npy"), y)
        command = [sys.executable, "-m", "gpu_ppls", "fit", "X.npy", "--y-file", "y.npy"]
        command += ["-k", str(K), "--cv", str(FOLD_COUNT), "--cpu", "-o", "model.npz"]
        command += [f"--preprocess={step}" for step in STEPS]
        set_limit = partial(resource.setrlimit, resource.RLIMIT_DATA, (MEMORY_LIMIT, MEMORY_LIMIT))
        started = time.perf_counter()
        subprocess.run(
            command, cwd=directory, preexec_fn=set_limit, check=True, stdout=subprocess.DEVNULL
        )
        times = {"ours": time.perf_counter() - started}
        press = gpu_ppls.load(Path(directory, "model.npz")).validation.press
    difference = relative_error(press, cross_validate(X, y).model.validation.press)
    return create_record(
        f"file, {MEMORY_LIMIT / 1e6:.0f} MB limit", X.shape, times, None, difference
    )


CASES = {"folds": time_validation, "predict": time_prediction, "file": time_file}


def run(options):
    cases = [function for name, function in CASES.items() if options.only in name]
    X, y = create_mixtures(*SHAPE) if cases else (None, None)
    for function in cases:
        yield function(X, y, options.rounds)
