"""Each kind of resampling beside plain refits, for one process or for a rank's share of rows."""

from typing import NamedTuple

import numpy as np

import gpu_ppls
from tests.reference import Textbook, as_matrix, consecutive, regression, relative_error

K, COUNT = 3, 5


class Case(NamedTuple):
    n: int
    m: int
    l: int = 1
    scale: str = "none"
    has_weights: bool = False
    method: str = "auto"

    def create_data(self):
        X, Y = regression(self.n + self.m, self.n, self.m, self.l)
        X[5] = X[2]
        weights = np.resize([1, 2, 0, 0.5, 3, 1, 1], self.n) if self.has_weights else None
        return X + 1e3, Y, weights


ALL = [
    Case(30, 6),
    Case(30, 6, 2, "xy", True, "gram"),
    Case(30, 6, 2, "x", True, "stream"),
    Case(24, 5, 1, "pareto", method="deflate"),
    Case(18, 1500),
    Case(18, 1500, 40, has_weights=True),
    Case(18, 1500, 2, "x", True),
    Case(40, 60, 55, "xy"),
    Case(16, 300, 34, has_weights=True),
]
QUICK = [*ALL[1:4], ALL[-1]]  # for the stand-in, which emulates each kernel's threads


def compute_coefficients(model):
    W, P, Q = (np.array(vectors, float) for vectors in zip(*model.factors, strict=True))
    scaled = W.T @ np.linalg.solve(P @ W.T, Q)
    return (scaled * model.y_scale / model.x_scale[:, None]).astype(float)


def compute_q2(Y, predictions, weights):
    mean = weights @ Y / weights.sum()
    return np.mean(1 - weights @ (Y - predictions) ** 2 / (weights @ (Y - mean) ** 2), dtype=float)


def compare_all(case, select_rows=lambda n: slice(0, n), **options):
    """Yield the name and relative error of every result."""
    X, y, given_weights = case.create_data()
    n, rng, own = case.n, np.random.default_rng(0), select_rows(case.n)
    Y, weights = as_matrix(y), np.ones(n) if given_weights is None else given_weights
    options |= {"scale": case.scale, "method": case.method}
    options["sample_weight"] = None if given_weights is None else given_weights[own]
    data = (X[own], y[own], K)

    def refit(rows, responses=Y):
        return Textbook(X[rows], responses[rows], K, case.scale, weights=weights[rows])

    overlapping = [(rng.integers(n, size=n), rng.permutation(n)[:6]) for _ in range(COUNT)]
    edges = n - n // 3 * np.arange(2, -1, -1)
    forward = [(np.arange(edges[i]), np.arange(edges[i], edges[i + 1])) for i in range(2)]
    for name, splits, folds in (
        ("splits", overlapping, {"folds": overlapping}),
        ("forward", forward, {"folds": 2, "order": "forward"}),
    ):
        cv = gpu_ppls.cross_validate(*data, keep_predictions=True, **folds, **options)
        press, sums, counts = 0, np.zeros(Y.shape), np.zeros((n, 1))
        for train, test in splits:
            predictions = refit(train).apply(X[test], K)[0].astype(float)
            press += weights[test] @ (predictions - Y[test]) ** 2
            sums[test], counts[test] = sums[test] + predictions[2], counts[test] + 1
        yield f"{case} {name}", relative_error(cv.press, press)
        tested = weights * counts[:, 0]
        squares = tested @ (Y - tested @ Y / tested.sum()) ** 2
        yield f"{case} {name} Q²", relative_error(cv.q2, 1 - press / squares)
        expected, found = (sums / np.where(counts, counts, np.nan))[own], cv.get_predictions(2)
        assert found.shape == y[own].shape
        assert np.array_equal(np.isnan(found), np.isnan(expected).reshape(found.shape))
        errors = np.nan_to_num(found.ravel() - expected.ravel())
        yield f"{case} {name} predictions", np.abs(errors).max(initial=0)

    permutations, labels = np.array([rng.permutation(n) for _ in range(COUNT)]), consecutive(n, 3)
    for folds in (None, 3):
        test = gpu_ppls.run_permutation_test(
            *data, permutations=permutations, folds=folds, **options
        )
        expected = []
        for permuted in (Y, *Y[permutations]):
            predictions = np.empty(Y.shape)
            for is_out in [labels >= 0] if folds is None else labels == np.arange(3)[:, None]:
                model = refit(is_out if folds is None else ~is_out, permuted)
                predictions[is_out] = model.predict(X[is_out], K)
            expected.append(compute_q2(permuted, predictions, weights))
        found = np.append(test.score, test.permutation_scores)
        yield f"{case} permutations, folds={folds}", relative_error(found, np.array(expected))

    resamples = rng.integers(n, size=(COUNT, n))
    boot = gpu_ppls.run_bootstrap(*data, resamples=resamples, keep_factors=True, **options)
    models = [refit(rows) for rows in resamples]
    B = np.array([compute_coefficients(model) for model in models])
    yield f"{case} bootstrap", relative_error(boot.standard_errors, B.std(axis=0, ddof=1))
    interval = np.array(boot.get_confidence_interval(0.8))
    yield f"{case} interval", relative_error(interval, np.quantile(B, [0.1, 0.9], axis=0))
    W = np.array([[w for w, _, _ in model.factors] for model in models], float).mT
    W *= np.sign((W * boot.model.weights).sum(axis=1, keepdims=True))
    yield f"{case} bootstrap weights", relative_error(boot.weights.to_array(), W)

    for count in (4, n) if case.m < 10 else (4,):
        jack = gpu_ppls.run_jackknife(*data, folds=count, **options)
        B = np.array(
            [compute_coefficients(refit(consecutive(n, count) != f)) for f in range(count)]
        )
        B = B[np.bincount(consecutive(n, count), weights) > 0]
        expected = B.std(axis=0) * (len(B) - 1) ** 0.5
        yield f"{case} jackknife {count}", relative_error(jack.standard_errors, expected)

    # A seed gives the draws that one process gives on the CPU.
    alone = options | {"sample_weight": given_weights, "device": "cpu", "comm": None}
    groups = np.arange(n) * 2 // 3
    for run, name in (
        (gpu_ppls.run_permutation_test, "permutation_scores"),
        (gpu_ppls.run_bootstrap, "standard_errors"),
    )[case.method == "deflate" or case.scale == "x" :]:
        results = (
            run(*data, 20, groups=groups[own], seed=4, **options),
            run(X, y, K, 20, groups=groups, seed=4, **alone),
        )
        yield f"{case} seeded {name}", relative_error(*(getattr(r, name) for r in results))

    if case.m < 100 and case.method in ("auto", "gram"):
        parts = np.array_split(np.arange(n)[own], 3)
        batches = ((X[rows], y[rows], weights[rows]) for rows in parts)
        model = gpu_ppls.fit_batches(batches, K, **options | {"sample_weight": None})
        expected = compute_coefficients(refit(slice(None)))
        yield f"{case} batches", relative_error(model.coefficients(), expected)
