"""Each feature through the Python API and as a whole command, on a small and a large input."""

import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

import gpu_ppls
from bench.problems import create_mixtures
from bench.timing import time_interleaved

SHAPES = {"small": (90, 350), "large": (30_000, 700)}
K = 12
STEPS = ["snv", "savgol:11:2:1"]
FIT = f"fit X.npy --y-file y.npy -k {K} -o out.npz"


def list_features(X, y, incomplete, labels, model):
    """name: (the call, the command)"""
    fit, validate = partial(gpu_ppls.fit, X, y, K), partial(gpu_ppls.cross_validate, X, y, K)
    return {
        "fit": (fit, FIT),
        "10 folds": (validate, f"{FIT} --cv 10"),
        "forward folds": (partial(validate, order="forward"), f"{FIT} --cv 10 --cv-order forward"),
        "held-out predictions": (
            lambda: validate(keep_predictions=True).get_predictions(),
            f"{FIT} --cv 10 --cv-predictions out.csv",
        ),
        "SNV, derivative, 10 folds": (
            partial(validate, preprocess=STEPS),
            f"{FIT} --cv 10 --preprocess {' --preprocess '.join(STEPS)}",
        ),
        "MSC, 10 folds": (partial(validate, preprocess="msc"), f"{FIT} --cv 10 --preprocess msc"),
        "2% missing": (
            partial(gpu_ppls.fit, incomplete, y, K, missing="nipals"),
            f"{FIT.replace('X.npy', 'incomplete.npy')} --missing nipals",
        ),
        "3 classes, 10 folds": (
            partial(gpu_ppls.fit_classifier, X, labels, K, folds=10),
            f"{FIT.replace('y.npy', 'labels.npy')} --classify --cv 10",
        ),
        "200 permutations, 10 folds": (
            partial(gpu_ppls.run_permutation_test, X, y, K, 200),
            f"{FIT} --permutations 200",
        ),
        "100 bootstraps": (
            lambda: gpu_ppls.run_bootstrap(X, y, K, 100).standard_errors,
            f"{FIT} --bootstrap 100",
        ),
        "jackknife": (partial(gpu_ppls.run_jackknife, X, y, K), f"{FIT} --jackknife"),
        "batches": (
            lambda: gpu_ppls.fit_batches(zip(*(np.split(A, 10) for A in (X, y)), strict=True), K),
            f"{FIT} --method gram",
        ),
        "predict": (partial(model.predict, X), "predict model.npz X.npy -o out.csv"),
        "metrics": (
            partial(model.compute_metrics, X, y),
            "evaluate model.npz X.npy --y-file y.npy",
        ),
        "contributions": (
            partial(model.compute_contributions, X[:1000]),
            "predict model.npz X.npy --rows 1000 -o out.csv --contributions parts.csv",
        ),
        "fit with a report": (None, f"{FIT} --cv 10 --report out.html"),
    }


def prepare_runners(shape, directory):
    X, y = create_mixtures(*shape)
    incomplete = np.where(np.random.default_rng(0).random(shape) < 0.02, np.nan, X)
    labels = np.searchsorted(np.quantile(y, [1 / 3, 2 / 3]), y)
    for name, array in {"X": X, "y": y, "incomplete": incomplete, "labels": labels}.items():
        np.save(directory / name, array)
    (model := gpu_ppls.fit(X, y, K)).save(directory / "model.npz")
    start = partial(subprocess.run, cwd=directory, check=True, capture_output=True)
    return {
        name: {
            "Python": call,
            "command": partial(start, [sys.executable, "-m", "gpu_ppls", *command.split()]),
        }
        for name, (call, command) in list_features(X, y, incomplete, labels, model).items()
    }


def run(options):
    with tempfile.TemporaryDirectory() as small, tempfile.TemporaryDirectory() as large:
        by_size = {
            size: prepare_runners(shape, Path(directory))
            for (size, shape), directory in zip(SHAPES.items(), (small, large), strict=True)
        }
        for name in filter(lambda name: options.only in name, by_size["small"]):
            record = {"feature": name}
            for size, features in by_size.items():
                times = time_interleaved(
                    {key: run for key, run in features[name].items() if run}, options.rounds
                )
                record |= {f"{size}, {key} s": times.get(key) for key in features[name]}
            yield record
