"""Fits beside pls4all and fastpls, where they are installed, with each one's error."""

from functools import partial
from importlib.util import find_spec

import gpu_ppls
from bench.problems import (
    compute_exact_coefficients,
    create_mixtures,
    load_paper_windows,
    relative_error,
)
from bench.timing import time_interleaved

# name: (the data, k)
CASES = {
    "small": (partial(create_mixtures, 60, 401), 10),
    "lab": (partial(create_mixtures, 500, 1000), 15),
    "paper-sized": (partial(load_paper_windows, 6100, 270), 120),
    "tall": (partial(create_mixtures, 100_000, 300), 20),
    "wide": (partial(create_mixtures, 500, 20_000), 15),
    "many responses": (partial(create_mixtures, 600, 2000, 168), 15),
}


def list_peers(X, Y, k):
    """Each peer's fit, by its name and setting."""
    peers = {}
    if find_spec("pls4all"):
        from pls4all.sklearn import PLSRegression

        # For several responses SIMPLS is another model.
        solvers = ["simpls", "nipals"] if Y.ndim == 1 else ["svd"]
        for solver in solvers + ["kernel"] * (X.shape[1] < 500):
            peers["pls4all", solver] = partial(
                PLSRegression(k, solver=solver, scale_x=False).fit, X, Y
            )
    if find_spec("fastpls"):
        from fastpls import PLS

        peers["fastpls", "simpls"] = partial(PLS(n_components=k, method="simpls").fit, X, Y)
    return peers


def run(options):
    for name, (make, k) in CASES.items():
        if options.only not in name:
            continue
        X, Y = make()
        fits = {("ours", ""): partial(gpu_ppls.fit, X, Y, k, device="cpu"), **list_peers(X, Y, k)}
        times, rows = time_interleaved(fits, options.rounds), X[:500]
        expected = (rows - X.mean(axis=0)) @ compute_exact_coefficients(X, Y, k)
        record = {"case": name, "n×m, k": f"{len(X):,}×{X.shape[1]:,}, {k}"}
        for library in dict.fromkeys(library for library, _ in fits):
            best = min((key for key in fits if key[0] == library), key=times.get)
            predictions = fits[best]().predict(rows).reshape(expected.shape) - Y.mean(axis=0)
            record[f"{library} s"] = times[best]
            record[f"{library} error"] = relative_error(predictions, expected)
        yield record
