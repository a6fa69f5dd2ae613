"""Many responses and many refits, beside ikpls's fit or a loop of its fits."""

import itertools
from functools import partial

import numpy as np
from sklearn.cross_decomposition import PLSRegression

import gpu_ppls
from bench.fits import list_ikpls_settings
from bench.problems import create_mixtures, relative_error
from bench.timing import find_fastest, measure_peak_bytes, time_interleaved

# name: (n, m, l), k, target
RESPONSES = {
    "more responses than rows": ((1200, 2500, 5000), 10, 20),
    "tall": ((50_000, 1024, 1000), 60, 2.5),
    "wide": ((600, 20_000, 168), 25, 2.5),
}
PEER_SECONDS = 0.5  # of ikpls's fits, from which its time for all resamples is extrapolated


def fit_peer(X, Y, k, setting):
    return list_ikpls_settings(X, Y, k, False)[setting]()


def create_record(name, shape, k, times, target, difference):
    return {
        "case": name,
        "n×m×l, k": "×".join(f"{size:,}" for size in shape) + f", {k}",
        "ours s": times["ours"],
        "ikpls s": times["ikpls"],
        "times faster": times["ikpls"] / times["ours"],
        "target": target,
        "difference": difference,
    }


def run_responses(options):
    for name, (shape, k, target) in RESPONSES.items():
        if options.only in name:
            X, Y = create_mixtures(*shape)
            ours, settings = (
                partial(gpu_ppls.fit, X, Y, k, device="cpu"),
                list_ikpls_settings(X, Y, k, False),
            )
            peer = settings[find_fastest(settings)]
            times = time_interleaved({"ours": ours, "ikpls": peer}, options.rounds)
            difference = relative_error(ours().coefficients(), peer().B[-1])
            yield create_record(name, shape, k, times, target, difference)


# Each gives our whole job, a function that makes ikpls's part i, and one that compares the first.
def prepare_splits(X, Y, k, count, fit):
    rng, size = np.random.default_rng(0), len(X) // 10
    splits = [np.split(rng.permutation(len(X)), [len(X) - size]) for _ in range(count)]

    def run_peer(i):
        train, test = splits[i]
        return ((fit(X[train], Y[train]).predict(X[test]) - Y[test]) ** 2).sum(axis=1)

    validate = partial(gpu_ppls.cross_validate, X, Y, k, device="cpu")
    return partial(validate, folds=splits), run_peer, lambda: validate(folds=splits[:1]).press[1:]


def prepare_permutations(X, y, k, count, fit, folds=None):
    first = np.random.default_rng(0).permutation(len(y))
    labels = np.arange(len(y)) * (folds or 1) // len(y)

    def run_peer(i):
        permuted = y[np.random.default_rng(i).permutation(len(y))]
        if not folds:
            errors = fit(X, permuted).predict(X, k)[:, 0] - permuted
        else:
            errors = [
                fit(X[~out], permuted[~out]).predict(X[out], k)[:, 0] - permuted[out]
                for out in labels == np.arange(folds)[:, None]
            ]
        return 1 - np.mean(np.square(errors)) / y.var()

    test = partial(gpu_ppls.run_permutation_test, X, y, k, count, folds=folds, device="cpu")
    return test, run_peer, lambda: test(permutations=[first] * 50).permutation_scores[0]


def prepare_bootstrap(X, y, k, count, fit):
    def draw_rows(i):
        return np.random.default_rng(i).integers(len(y), size=len(y))

    def run_peer(i):
        return fit(X[rows := draw_rows(i)], y[rows]).B[-1]

    run = partial(gpu_ppls.run_bootstrap, X, y, k, count, device="cpu")
    return (
        lambda: run().standard_errors,
        run_peer,
        lambda: run(resamples=[draw_rows(0)] * 50).coefficients.to_array()[0],
    )


# name: (n, m, l), k, the number of resamples, their preparation, target
RESAMPLES = {
    "ten 90/10 splits": ((2560, 30_000, 168), 25, 10, prepare_splits, 8),
    "2000 permutations": ((300, 20_000, 1), 10, 2000, prepare_permutations, 100),
    "2000 permutations, 10 folds": (
        (300, 20_000, 1),
        10,
        2000,
        partial(prepare_permutations, folds=10),
        100,
    ),
    "2000 bootstraps": ((300, 20_000, 1), 10, 2000, prepare_bootstrap, 50),
    "500 bootstraps": ((1000, 1900, 1), 15, 500, prepare_bootstrap, 10),
    "5000 permutations": ((60, 401, 1), 7, 5000, prepare_permutations, 25),
    "5000 permutations, 10 folds": (
        (60, 401, 1),
        7,
        5000,
        partial(prepare_permutations, folds=10),
        25,
    ),
    "1000 tall permutations": ((20_000, 200, 1), 15, 1000, prepare_permutations, None),
    "200 tall bootstraps": ((20_000, 200, 1), 15, 200, prepare_bootstrap, None),
}


def time_resamples(name, shape, k, count, prepare, target, rounds):
    X, Y = create_mixtures(*shape)
    setting = find_fastest(list_ikpls_settings(X, Y, k, False))
    ours, run_peer, get_first = prepare(X, Y, k, count, partial(fit_peer, k=k, setting=setting))
    indexes = itertools.cycle(range(count))
    runners = {"ours": ours, "ikpls": lambda: run_peer(next(indexes))}
    times = time_interleaved(runners, rounds, min_seconds=PEER_SECONDS)
    times["ikpls"] *= count
    return create_record(name, shape, k, times, target, relative_error(get_first(), run_peer(0)))


def run_resamples(options):
    for name, case in RESAMPLES.items():
        if options.only in name:
            yield time_resamples(name, *case, options.rounds)


def run_growth(options):
    """Jobs whose cost could grow faster than their size, at a size and at ten times that."""

    def prepare_groups(factor):
        X, y = create_mixtures(n := 200_000 * factor, 10)
        return partial(gpu_ppls.cross_validate, X, y, 5, folds="loo", groups=np.arange(n) // 20)

    def prepare_responses(n, m, l, factor, **keywords):
        return partial(gpu_ppls.cross_validate, *create_mixtures(n, m, l * factor), 5, **keywords)

    def prepare_draws(run, factor):
        return partial(run, *create_mixtures(100, 500), 10, 1000 * factor)

    cases = {
        "2,000,000×10 in 100,000 groups": prepare_groups,
        "60×1000, l=1000, scaled folds": partial(prepare_responses, 60, 1000, 100, scale="xy"),
        "200×50, l=5000, leave-one-out": partial(prepare_responses, 200, 50, 500, folds="loo"),
        "10,000 bootstraps of 100×500": partial(prepare_draws, gpu_ppls.run_bootstrap),
        "10,000 permutations of 100×500": partial(prepare_draws, gpu_ppls.run_permutation_test),
    }
    for name, prepare in cases.items():
        if options.only not in name:
            continue
        runners = {"tenth": prepare(1), "whole": prepare(10)}
        if "scaled" in name:
            X, Y = create_mixtures(60, 1000, 1000)
            runners["peer"] = lambda X=X, Y=Y: [
                PLSRegression(5).fit(X[6:], Y[6:]) for _ in range(10)
            ]
        times = time_interleaved(runners, options.rounds)
        yield {
            "case": name,
            "a tenth s": times["tenth"],
            "whole s": times["whole"],
            "ratio": times["whole"] / times["tenth"],
            "MB": measure_peak_bytes(runners["whole"]) / 1e6,
            "scikit-learn s": times.get("peer"),
        }
