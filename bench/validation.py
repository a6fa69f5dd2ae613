"""Cross-validation beside ikpls's fastest setting."""

import contextlib
import io
from functools import partial

import numpy as np
from ikpls.fast_cross_validation.numpy import PLS as FastPLS
from ikpls.numpy import PLS

import gpu_ppls
from bench.machine import CORES
from bench.problems import create_mixtures, load_paper_windows, relative_error
from bench.timing import find_fastest, time_interleaved

# name: (the data, k, the number of folds or None for each row, whether X is scaled)
CASES = {
    "tall": (partial(create_mixtures, 200_000, 500), 30, 10, False),
    "leave-one-out": (load_paper_windows, 20, None, False),
    "wide": (partial(create_mixtures, 1000, 50_000), 15, 10, False),
    "wide, each row": (partial(create_mixtures, 150, 20_000), 10, None, False),
    "small": (partial(create_mixtures, 60, 401), 10, 10, False),
    "lab, scaled": (partial(create_mixtures, 700, 800), 20, 5, True),
    "wide, scaled": (partial(create_mixtures, 1000, 50_000), 15, 10, True),
    "leave-one-out, scaled": (load_paper_windows, 20, None, True),
    "wide, each row, scaled": (partial(create_mixtures, 150, 20_000), 10, None, True),
}


def sum_squared_errors(Y, predictions):
    return ((predictions - Y) ** 2).sum(axis=1)


def compute_ikpls_press(kind, algorithm, jobs, X, y, k, labels, is_scaled):
    peer = kind(algorithm, scale_X=is_scaled, scale_Y=False)
    with contextlib.redirect_stdout(io.StringIO()):
        errors = peer.cross_validate(X, y, k, labels, sum_squared_errors, n_jobs=jobs, verbose=0)
    return sum(errors.values())


def list_ikpls_settings(X, y, k, labels, is_scaled=False):
    """Its fast class builds an m×m matrix, so wide data has only the plain one."""
    kinds = {"fast": (FastPLS, 2)} if X.shape[1] <= 2000 else {}
    if len(X) < X.shape[1]:
        kinds["plain"] = (PLS, 1)
    return {
        f"{name}, n_jobs={jobs}": partial(
            compute_ikpls_press, *kind, jobs, X, y, k, labels, is_scaled
        )
        for name, kind in kinds.items()
        for jobs in {1, CORES}
    }


def run(options):
    for name, (make, k, count, is_scaled) in CASES.items():
        if options.only not in name:
            continue
        X, y = make()
        labels = np.arange(len(X)) * (count or len(X)) // len(X)
        ours = partial(
            gpu_ppls.cross_validate,
            X,
            y,
            k,
            folds=count or "loo",
            scale="x" if is_scaled else "none",
            device="cpu",
        )
        settings = list_ikpls_settings(X, y, k, labels, is_scaled)
        setting = find_fastest(settings)
        times, cv = (
            time_interleaved({"ours": ours, "ikpls": settings[setting]}, options.rounds),
            ours(),
        )
        yield {
            "case": name,
            "n×m, k": f"{len(X):,}×{X.shape[1]:,}, {k}",
            "folds": count or len(X),
            "method": cv.model.run.method,
            "ours s": times["ours"],
            "ikpls s": times["ikpls"],
            "ikpls setting": setting,
            "times faster": times["ikpls"] / times["ours"],
            "difference in PRESS": relative_error(cv.press[1:], settings[setting]()),
        }
