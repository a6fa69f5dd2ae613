"""Fits beside ikpls and scikit-learn, with the same centring and scaling."""

import os
from functools import partial
from unittest import mock

import numpy as np
from ikpls.numpy import PLS
from sklearn.cross_decomposition import PLSRegression

import gpu_ppls
from bench import machine
from bench.problems import (
    compute_exact_coefficients,
    create_mixtures,
    create_smooth_spectra,
    load_paper_windows,
    relative_error,
)
from bench.timing import find_fastest, measure_peak_bytes, measure_seconds, time_interleaved
from gpu_ppls.backends.cpu import CpuDevice

TALL, BROAD = (400_000, 500), (20_000, 5000)


def create_converted(convert, *shape):
    X, y = create_mixtures(*shape)
    return convert(X), y


# name: (the data, k, whether it is scaled)
MAIN = {
    "the paper": (load_paper_windows, 300, False),
    "paper-sized": (partial(load_paper_windows, 6100, 270), 120, False),
    "tall": (partial(create_mixtures, *TALL), 30, False),
    "tall, odd width": (partial(create_mixtures, 310_000, 431), 25, False),
    "narrow": (partial(create_mixtures, 2_000_000, 50), 10, False),
    "broad": (partial(create_mixtures, *BROAD), 20, False),
    "wide": (partial(create_mixtures, 1000, 50_000), 15, False),
    "tall, scaled, 10 responses": (partial(create_mixtures, *TALL, 10), 30, True),
    "broad, scaled, 10 responses": (partial(create_mixtures, *BROAD, 10), 20, True),
}
OTHER = {
    "tall, float32": (partial(create_converted, np.float32, *TALL), 30, False),
    "tall, odd width, float32": (partial(create_converted, np.float32, 310_000, 431), 25, False),
    "broad, float32": (partial(create_converted, np.float32, *BROAD), 20, False),
    "tall, Fortran": (partial(create_converted, np.asfortranarray, *TALL), 30, False),
    "broad, Fortran": (partial(create_converted, np.asfortranarray, *BROAD), 20, False),
    "small": (partial(create_mixtures, 60, 401), 10, False),
    "lab": (partial(create_mixtures, 500, 1000), 15, False),
    "small, 4 responses": (partial(create_mixtures, 80, 700, 4), 10, False),
    "lab, larger": (partial(create_mixtures, 800, 1400), 15, False),
    "lab, scaled, 3 responses": (partial(create_mixtures, 500, 1000, 3), 15, True),
    "middling": (partial(create_mixtures, 3000, 1200), 12, False),
    "ill-conditioned": (partial(create_smooth_spectra, 200_000, 200), 25, False),
}

# A process takes NumPy's path until it has had enough work to repay loading Numba.
BEFORE_NUMBA = {
    "small": OTHER["small"],
    "paper-sized": MAIN["paper-sized"],
    "lab": OTHER["lab"],
    "middling": OTHER["middling"],
    "middling, large means": (partial(create_converted, lambda X: X + 100, 3000, 1200), 12, False),
    "larger": (partial(create_mixtures, 5000, 3000), 10, False),
}


def list_ikpls_settings(X, Y, k, scaled):
    def fit(algorithm):
        options = {"scale_X": scaled, "scale_Y": scaled, "ddof": 1, "dtype": X.dtype.type}
        return PLS(algorithm, **options).fit(X, Y, k)

    # Algorithm 2 builds an m×m matrix, which is hopeless once m is far above k.
    return {f"algorithm {a}": partial(fit, a) for a in ((1, 2) if X.shape[1] <= 2000 else (1,))}


def get_ikpls_coefficients(model, k, scaled):
    B = model.B[k - 1]
    return B * model.Y_std / model.X_std.T if scaled else B


def compute_peak_fraction(model, X, seconds):
    """`gram` against the matrix rate, the others against one read of X per factor."""
    flops, memory = machine.measure_rates()
    if model.run.method == "gram":
        return X.size * X.shape[1] / flops / seconds
    return X.nbytes * (model.n_components + 1) / memory / seconds


def compare(name, make, k, scaled, rounds, with_sklearn):
    X, Y = make()
    ours = partial(gpu_ppls.fit, X, Y, k, scale="xy" if scaled else "none", device="cpu")
    settings = list_ikpls_settings(X, Y, k, scaled)
    setting = find_fastest(settings)
    times = time_interleaved({"ours": ours, "ikpls": settings[setting]}, rounds)
    model, exact = ours(), compute_exact_coefficients(X, Y, k, scaled)
    record = {
        "case": name,
        "n×m, k": f"{len(X):,}×{X.shape[1]:,}, {k}",
        "method": model.run.method,
        "ours s": times["ours"],
        "ikpls s": times["ikpls"],
        "ikpls setting": setting,
        "times faster": times["ikpls"] / times["ours"],
        "share of limit": f"{compute_peak_fraction(model, X, times['ours']):.0%}",
        "ours MB": measure_peak_bytes(ours) / 1e6,
        "ikpls MB": measure_peak_bytes(settings[setting]) / 1e6,
        "ours error": relative_error(model.coefficients(), exact),
        "ikpls error": relative_error(
            get_ikpls_coefficients(settings[setting](), k, scaled), exact
        ),
    }
    if with_sklearn:
        peer = PLSRegression(k, scale=scaled)
        record["scikit-learn s"] = measure_seconds(lambda: peer.fit(X, Y))
        record["scikit-learn error"] = relative_error(peer.coef_.T, exact)
    return record


def run(cases, options):
    with CpuDevice(1).activate(1e12):  # as in a process whose work has repaid loading Numba
        pass
    for name, case in cases.items():
        if options.only in name:
            yield compare(name, *case, options.rounds, not options.no_sklearn)


def run_before_numba(options):
    with mock.patch.dict(os.environ, GPU_PPLS_KERNELS="arrays"):
        yield from run(BEFORE_NUMBA, options)
