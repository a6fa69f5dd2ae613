"""The steps by SciPy and NIPALS by its textbook loop, and the objects that the engine takes."""

from itertools import pairwise

import numpy as np
from numpy.polynomial import Polynomial

from gpu_ppls.distributed import Communicator
from gpu_ppls.matrix.data_matrix import DataMatrix
from gpu_ppls.matrix.inputs import create_formatter
from gpu_ppls.matrix.preprocessing import Preprocessing, parse_steps
from gpu_ppls.matrix.shard import Shard
from gpu_ppls.matrix.transformed import learn_references, transform_matrix
from gpu_ppls.progress import Monitor


def create_spectra(n=24, m=70, l=1, missing=0.0, seed=0):
    rng = np.random.default_rng(seed)
    amounts = rng.random((n, 6))
    bands = np.exp(-(((np.linspace(0, 1, m) - rng.random((6, 1))) / 0.2) ** 2))
    X = (amounts @ bands + 1) * rng.uniform(0.5, 2, (n, 1)) + 0.1 * rng.random((n, m))
    X[rng.random((n, m)) < missing] = np.nan
    return X, amounts @ rng.standard_normal((6, l)) + 0.05 * rng.standard_normal((n, l))


def create_matrix(X, device):
    return DataMatrix(X, device, create_formatter("X"))


def create_transformed(X, device, steps, starts=(), allow_missing=False):
    raw, preprocessing = create_matrix(X, device), Preprocessing(parse_steps(steps), starts)
    learned = learn_references(raw, preprocessing, None, Communicator(), allow_missing)
    return transform_matrix(raw, learned, allow_missing)


def create_shard(matrix, Y, weights=None, first_row=0, total=None, comm=None):
    Y, total = matrix.device.upload(Y), total or len(Y)
    comm = comm or Communicator()
    return Shard(matrix, Y, weights, first_row, total, create_formatter("y"), comm, Monitor())


def read_rows(matrix):
    return matrix.device.download(matrix.take_rows(np.arange(matrix.shape[0])))


def _detrend(x, order):
    index, is_observed = np.arange(len(x)), ~np.isnan(x)
    return x - Polynomial.fit(index[is_observed], x[is_observed], order)(index)


def _filter(x, window, order, derivative):
    from scipy.signal import savgol_filter  # slow to import on each rank

    observed, filled = np.flatnonzero(~np.isnan(x)), x.copy()
    for left, right in pairwise(observed):
        if right - left - 1 <= window // 2:
            filled[left : right + 1] = np.linspace(x[left], x[right], right - left + 1)
    starts = np.clip(np.arange(len(x)) - window // 2, 0, len(x) - window)
    is_missing = np.isnan(x) | [np.isnan(filled[start : start + window]).any() for start in starts]
    filtered = savgol_filter(np.nan_to_num(filled), window, order, derivative)
    return np.where(is_missing, np.nan, filtered)


def _correct_scatter(x, reference):
    slope, intercept = np.polyfit(reference[~np.isnan(x)], x[~np.isnan(x)], 1)
    return (x - intercept) / slope


def apply_steps(X, steps, starts=()):
    X = np.array(X, float)
    for step in parse_steps(steps):
        name, *parameters = step.split(":")
        if name == "snv":
            X = ((X.T - np.nanmean(X, axis=1)) / np.nanstd(X, axis=1, ddof=1)).T
        elif name == "normalize":
            X = (X.T / np.sqrt(np.nanmean(X * X, axis=1) * X.shape[1])).T
        elif name == "absorbance":
            X = -np.log10(X)
        elif name == "msc":
            X = np.apply_along_axis(_correct_scatter, 1, X, np.nanmean(X, axis=0))
        else:
            function = _detrend if name == "detrend" else _filter
            for start, stop in pairwise([0, *starts, X.shape[1]]):
                part = X[:, start:stop]
                part[...] = np.apply_along_axis(function, 1, part, *map(int, parameters))
    return X


def run_nipals(X, Y, k, x_power=0, y_power=0):
    """The coefficients in the original units, and the fitted values."""
    x_scale, y_scale = np.nanstd(X, axis=0, ddof=1) ** x_power, Y.std(axis=0, ddof=1) ** y_power
    M, F = ~np.isnan(X), (Y - Y.mean(axis=0)) / y_scale
    E, factors = np.nan_to_num((X - np.nanmean(X, axis=0)) / x_scale), []
    for _ in range(k):
        u = F @ np.linalg.svd(F.T @ E)[0][:, 0]
        for _ in range(1 if Y.shape[1] == 1 else 1000):
            w = u @ E / (u**2 @ M)
            w /= np.linalg.norm(w)
            t = E @ w / (M @ w**2)
            q = t @ F / (t @ t)
            u = F @ q / (q @ q)
        p = t @ E / (t**2 @ M)
        E, F = E - np.outer(t, p) * M, F - np.outer(t, q)
        factors.append((w, p, q))
    W, P, Q = map(np.array, zip(*factors, strict=True))
    return W.T @ np.linalg.solve(P @ W.T, Q) * y_scale / x_scale[:, None], Y - F * y_scale


def get_coefficients(solution):
    return (solution.R / solution.x_scale).T @ solution.Q


def assert_close(found, expected, tolerance=1e-10):
    atol = tolerance * np.nanmax(np.abs(expected))
    np.testing.assert_allclose(found, expected, rtol=0, atol=atol)
