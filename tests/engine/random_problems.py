"""Seeded problems that combine shapes, types, scalings, weights, folds and degeneracies."""

from dataclasses import dataclass

import numpy as np

from tests.reference import Textbook, refit_press


@dataclass
class Case:
    X: np.ndarray
    Y: np.ndarray
    k: int
    weights: np.ndarray | None
    labels: np.ndarray | None  # of the folds
    options: dict
    traits: list


def draw_case(seed):
    rng = np.random.default_rng(seed)
    n, m = (
        int(rng.integers(*rng.choice([(4, 20), (20, 90)], p=p))) for p in ([0.2, 0.8], [0.8, 0.2])
    )
    l = int(rng.choice([1, 1, 2, 3, 9, 30]))
    X = rng.standard_normal((n, m)) @ (np.eye(m) + rng.standard_normal((m, m)) / m**0.5 / 2)
    Y = X @ rng.standard_normal((m, l)) + rng.choice([1, 1e-2]) * rng.standard_normal((n, l))
    names = [
        "constant columns",
        "large unit",
        "large mean",
        "duplicate column",
        "constant response",
        "float32",
    ]
    traits = [name for name in names if rng.random() < 0.25]
    if "large unit" in traits:
        X[:, rng.integers(m)] *= 1e6
    if "large mean" in traits:
        X += 1e3
    if "constant columns" in traits:
        X[:, rng.choice(m, rng.integers(1, m // 2 + 1), replace=False)] = rng.choice([0, 1, 0.1])
    if "duplicate column" in traits:
        X[:, -1] = X[:, 0]
    if "constant response" in traits and l > 1:
        Y[:, rng.integers(l)] = 0.3
    X = X.astype(np.float32 if "float32" in traits else float, order=rng.choice(["C", "F"]))
    repeats = np.append([1, 2, 1, 1], rng.integers(0, 4, n - 4)) if rng.random() < 0.3 else None
    labels = np.arange(n) % rng.choice([2, 3, 5, n]) if rng.random() < 0.4 else None
    options = {"scale": str(rng.choice(["none", "x", "xy"])), "dpls": bool(rng.random() < 0.2)}
    k = m if rng.random() < 0.5 else int(rng.integers(1, m + 1))
    weights = np.exp(rng.uniform(0, np.log(1e12), n)) if rng.random() < 0.15 else repeats
    return Case(X, Y, k, weights, labels, options, traits)


def compute_error(case, run_fit, run_validation):
    """The worst relative error of the fitted values and Q, or of PRESS, against the textbook's."""
    rows = slice(None) if case.weights is None else case.weights > 0
    X, Y, k = case.X[rows], case.Y[rows], case.k
    options = case.options | {"sample_weight": case.weights}
    reference = case.options | {"weights": None if case.weights is None else case.weights[rows]}
    if case.labels is not None:
        found = run_validation(case.X, case.Y, k, folds=case.labels, **options).press
        expected = refit_press(X, Y, k, case.labels[rows], **reference)
        return (np.abs(found - expected) / expected.max(axis=1, keepdims=True)).max()
    model, textbook = run_fit(case.X, case.Y, k, **options), Textbook(X, Y, k, **reference)
    half = min(model.n_components, len(textbook.factors)) // 2
    q = (textbook.apply(X, half)[2] ** 2).sum(axis=1)
    q_error = np.abs(model.diagnostics(X, half).q - q).max() / q.max()
    return max(np.abs(model.predict(X) - textbook.predict(X, k)).max() / Y.std(), q_error)
