"""Generated data, and an exact answer that shares no code with what is timed."""

from pathlib import Path

import numpy as np

from gpu_ppls.cli.demo import particle_series

SHARED = Path(__file__).resolve().parents[2] / "shared" / "data"
SOURCES = 40


def create_mixtures(n, m, l=1, noise=0.1, seed=0):
    """Mixtures of 40 sources of falling strength, with noise and a mean that is not zero.

    Plain random data would converge in a few factors, and an exact method would stop early.
    """
    rng = np.random.default_rng(seed)
    T = rng.standard_normal((n, SOURCES)) * np.logspace(0, -1.5, SOURCES)
    P = rng.standard_normal((SOURCES, m))
    X = np.empty((n, m))
    for start in range(0, n, step := max(2**22 // m, 1)):
        rows = slice(start, start + step)
        X[rows] = T[rows] @ P + noise * rng.standard_normal(X[rows].shape) + 3
    Y = T @ (rng.standard_normal((SOURCES, l)) * np.logspace(0, 1, SOURCES)[:, None])
    Y += rng.standard_normal((n, l))
    return X, Y[:, 0] if l == 1 else Y


def create_smooth_spectra(n, m, seed=0):
    """Overlapping bands with very little noise: X'X loses too many digits here."""
    rng = np.random.default_rng(seed)
    bands = np.exp(-(((np.linspace(0, 1, m) - rng.random((SOURCES, 1))) / 0.15) ** 2))
    amounts = rng.random((n, SOURCES))
    X = amounts @ bands
    X += 1e-6 * rng.standard_normal((n, m))
    return X, amounts[:, 0] + 0.01 * rng.standard_normal(n)


def load_paper_windows(n=5040, m=300):
    """The paper's matrix, stored row by row. Without its series, the demo's stands in."""
    path = SHARED / "santafe_d.txt"
    series = np.loadtxt(path)[: n + m] if path.exists() else particle_series(n + m)
    return np.lib.stride_tricks.sliding_window_view(series[:-1], m).copy(), series[m:]


def compute_exact_coefficients(X, Y, k, scaled=False):
    """Least squares if k is m; else PLS with every new w and t made orthogonal to the old ones."""
    Z, F = X - X.mean(axis=0, dtype=float), (Y - Y.mean(axis=0)).reshape(len(X), -1)
    x_scale, y_scale = (np.sqrt(np.einsum("ij,ij->j", A, A)) ** scaled for A in (Z, F))
    Z /= x_scale
    F = F / y_scale
    if k >= X.shape[1]:
        return np.linalg.lstsq(Z, F, rcond=None)[0] * y_scale / x_scale[:, None]
    W, T, scores = np.zeros((k, Z.shape[1])), np.zeros((k, len(Z))), np.zeros((k, len(Z)))
    residual = F.copy()
    for a in range(k):
        w = np.linalg.svd(residual.T @ Z, full_matrices=False)[2][0]
        for _ in range(2):
            w -= (W @ w) @ W
        W[a] = w / np.linalg.norm(w)
        scores[a] = t = Z @ W[a]
        for _ in range(2):
            t = t - (T @ t) @ T
        T[a] = t / np.linalg.norm(t)
        residual -= np.outer(T[a], T[a] @ residual)
    return W.T @ np.linalg.solve(T @ scores.T, T @ F) * y_scale / x_scale[:, None]


def relative_error(found, expected):
    return float(np.abs(found - expected).max() / np.abs(expected).max())
