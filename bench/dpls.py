"""The DPLS paper's claim: errors like those of iterative PLS2, in 40% less time."""

import warnings
from functools import partial

import numpy as np
from sklearn.cross_decomposition import PLSRegression
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import KFold

import gpu_ppls
from bench.problems import SHARED, create_mixtures
from bench.timing import time_interleaved

# name: (responses, the most factors)
SETS = {"oliveoil": (6, 5), "wheat": (2, 20), "tecator": (3, 20), "gas_turbine": (2, 9)}


def load_datasets():
    for name, (l, k) in SETS.items():
        if (path := SHARED / f"{name}.csv").exists():
            table = np.loadtxt(path, delimiter=",", skiprows=1)
            yield name, table[:, :-l].copy(), table[:, -l:].copy(), k
    yield "generated", *create_mixtures(2000, 600, 500), 20


def compute_nipals_press(X, Y, k):
    """One fit per fold gives every k."""
    press = np.zeros(k + 1)
    for train, test in KFold(10).split(X):
        with warnings.catch_warnings(category=ConvergenceWarning, action="ignore"):
            peer = PLSRegression(k, scale=False).fit(X[train], Y[train])
        error, T = Y[test] - Y[train].mean(axis=0), peer.transform(X[test])
        press[0] += (error**2).sum()
        for a in range(k):
            error -= np.outer(T[:, a], peer.y_loadings_[:, a])
            press[a + 1] += (error**2).sum()
    return press


def compute_press(X, Y, k, dpls):
    return gpu_ppls.cross_validate(X, Y, k, dpls=dpls, device="cpu").press.sum(axis=1)


def run(options):
    for name, X, Y, k in load_datasets():
        runners = {
            "DPLS": partial(compute_press, X, Y, k, True),
            "PLS2": partial(compute_press, X, Y, k, False),
            "NIPALS": partial(compute_nipals_press, X, Y, k),
        }
        times = time_interleaved(runners, min(options.rounds, 3))
        record = {"data": f"{name}, {len(X):,}×{X.shape[1]}×{Y.shape[1]}"}
        for method, runner in runners.items():
            press = runner()[1:]
            record |= {
                f"{method} PRESS": f"{press.min():.6g}",
                f"{method} k": int(press.argmin()) + 1,
                f"{method} s": times[method],
            }
        yield record
