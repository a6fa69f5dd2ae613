"""Independent answers: textbook PLS in extended precision, least squares and plain refits."""

import json

import numpy as np


def relative_error(found, expected):
    return float(np.abs(found - expected).max() / np.abs(expected).max())


def as_matrix(Y):
    return Y.reshape(len(Y), -1)


def regression(seed, n=60, m=8, l=1, noise=0.5):
    """Correlated predictors with unlike means and spreads, and responses that follow them."""
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((n, m)) @ (np.eye(m) + rng.standard_normal((m, m)) / m**0.5 / 2)
    Y = X @ rng.standard_normal((m, l)) + noise * rng.standard_normal((n, l))
    X = X * rng.uniform(0.5, 2, m) + rng.uniform(-3, 3, m)
    Y = Y * rng.uniform(0.5, 2, l) + 5
    return X, Y[:, 0] if l == 1 else Y


def least_squares(X, Y):
    """The coefficients of least norm."""
    X, Y = np.asarray(X, float), as_matrix(np.asarray(Y, float))
    return np.linalg.lstsq(X - X.mean(0), Y - Y.mean(0), rcond=1e-11)[0]


class Textbook:
    """The paper's algorithm, with p divided by t't, by explicit deflation in long double."""

    def __init__(self, X, Y, k, scale="none", dpls=False, weights=None):
        X, Y = np.array(X, np.longdouble), as_matrix(np.array(Y, np.longdouble))
        weights = np.array(np.ones(len(X)) if weights is None else weights, np.longdouble)
        # About a row first, so that a constant column comes out as zeros.
        first, total = weights.argmax(), weights.sum()
        self.x_mean, self.y_mean = (A[first] + weights @ (A - A[first]) / total for A in (X, Y))
        E, F = (np.sqrt(weights)[:, None] * A for A in (X - self.x_mean, Y - self.y_mean))
        self.x_scale, self.y_scale = (
            np.where(scaled & A.any(0), np.sqrt((A * A).sum(0) / max(total - 1, 1)), 1)
            for A, scaled in ((E, scale != "none"), (F, scale == "xy"))
        )
        self.x_scale = np.sqrt(self.x_scale) if scale == "pareto" else self.x_scale
        E, F = E / self.x_scale, F / self.y_scale
        self.factors = []
        x_size, y_size = np.abs(E).max(), np.abs(F).max()
        while len(self.factors) < min(k, X.shape[1], len(X) - 1):
            if np.abs(E).max() <= 1e-13 * x_size or np.abs(F).max() <= 1e-17 * y_size:
                break
            w = self._weights(E.T @ F, dpls)
            t = E @ w
            p, q = E.T @ t / (t @ t), F.T @ t / (t @ t)
            E, F = E - np.outer(t, p), F - np.outer(t, q)
            self.factors.append((w, p, q))

    @staticmethod
    def _weights(S, dpls):
        if dpls:
            w = S @ (S.T @ S[:, (S * S).sum(0).argmax()])
        else:
            w = S @ np.linalg.svd(S.astype(float), full_matrices=False)[2][0]
        return w / np.sqrt(w @ w) * np.sign(w[np.abs(w).argmax()])

    def apply(self, X, k):
        """The predictions with 0 to k factors, the scores, and what is left of X."""
        E = (np.array(X, np.longdouble) - self.x_mean) / self.x_scale
        predictions, scores = [np.tile(self.y_mean, (len(E), 1))], []
        for w, p, q in self.factors[:k]:
            scores.append(E @ w)
            E = E - np.outer(scores[-1], p)
            predictions.append(predictions[-1] + np.outer(scores[-1], q * self.y_scale))
        predictions += predictions[-1:] * (k + 1 - len(predictions))
        return np.array(predictions), np.array(scores, float).T, E.astype(float)

    def predict(self, X, k):
        return self.apply(X, k)[0][-1].astype(float)

    def coefficients(self, k):
        m = len(self.x_mean)
        steps = self.x_mean + np.eye(m) * self.x_scale
        change = self.apply(steps, k)[0][-1] - self.y_mean
        return (change / self.x_scale[:, None]).astype(float)


def refit_press(X, Y, k, labels, weights=None, **options):
    """PRESS for 0 to k factors, from one plain fit per fold."""
    Y, labels = as_matrix(Y), np.asarray(labels)
    weights, press = np.ones(len(Y)) if weights is None else weights, 0
    for label in np.unique(labels):
        out = labels == label
        model = Textbook(X[~out], Y[~out], k, weights=weights[~out], **options)
        press = press + weights[out] @ (model.apply(X[out], k)[0] - Y[out]) ** 2
    return press.astype(float)


def consecutive(n, count):
    return np.concatenate(
        [[fold] * len(part) for fold, part in enumerate(np.array_split(range(n), count))]
    )


def hard_validations():
    """name: (X, Y, k, fold labels), each a case that shortcuts to cross-validation get wrong."""
    X, Y = regression(1, n=48, m=6, l=2)
    spiked = X.copy()
    spiked[:, 2] = 0
    spiked[13, 2] = 3
    wild_x, wild_y = X.copy(), Y.copy()
    wild_x[20] *= 1e6
    wild_y[20] *= 1e6
    wide_x, wide_y = regression(2, n=9, m=20)
    text = np.array([f"batch {i * 7 % 5}" for i in range(48)])
    pairs = np.arange(48) % 24
    cases = {
        "mean a million times the spread": (X + 1e6, Y + 1e6, 5),
        "one huge row of X": (wild_x, Y, 5),
        "one huge row of X and Y": (wild_x, wild_y, 5),
        "a column in one fold only": (spiked, Y, 6),
        "k above the rank of a fold": (wide_x, wide_y, 9),
    }
    return {
        **{
            f"{name}, 4 folds": (*case, consecutive(len(case[0]), 4))
            for name, case in cases.items()
        },
        **{f"{name}, each row": (*case, np.arange(len(case[0]))) for name, case in cases.items()},
        "text groups that span ranks": (X, Y, 4, text),
        "many pairs that span ranks": (X, Y, 4, pairs),
        "many small groups of unlike size": (X, Y, 4, (np.arange(48) ** 0.8).astype(int)),
    }


def r_results(shared, name, scaling):
    """X, Y and what R's pls package made of them."""
    results = json.loads((shared / "r-pls" / f"{name}_{scaling}.json").read_text())
    table = np.loadtxt(shared / results["data_file"], delimiter=",", skiprows=1)
    return table[:, : results["p"]], table[:, results["p"] :], results
