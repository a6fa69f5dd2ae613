"""Whether `auto` picks the faster method, and whether time grows in step with the rows."""

from functools import partial

import gpu_ppls
from bench.problems import create_mixtures
from bench.timing import time_interleaved

SHAPES = [
    (200, 100),
    (150, 8000),
    (600, 5000),
    (2000, 300),
    (1500, 1500),
    (20_000, 1000),
    (50_000, 100),
    (100_000, 300),
    (1_000_000, 20),
]


def grid(options):
    """`deflate` is left out: it does all that `stream` does, and writes X too."""
    for n, m in SHAPES:
        X, y = create_mixtures(n, m)
        for k, folds in ((3, 0), (12, 0), (40, 0), (12, 10)):
            call = partial(gpu_ppls.cross_validate, folds=folds) if folds else gpu_ppls.fit
            methods = ("auto", "stream", "gram") if m <= 2000 else ("auto", "stream")
            runners = {name: partial(call, X, y, k, method=name, device="cpu") for name in methods}
            times, result = time_interleaved(runners, options.rounds), runners["auto"]()
            auto = times.pop("auto")
            yield {
                "n×m, k": f"{n:,}×{m:,}, {k}",
                "folds": folds,
                "gram s": times.get("gram"),
                "stream s": times["stream"],
                "auto s": auto,
                "auto": (result.model if folds else result).run.method,
                "over the best": auto / min(times.values()),
            }


def growth(options):
    X, y = create_mixtures(1_000_000, 200)
    for method in ("gram", "stream", "deflate"):
        runners = {
            n: partial(gpu_ppls.fit, X[:n], y[:n], 10, method=method, device="cpu")
            for n in (100_000, 1_000_000)
        }
        few, many = time_interleaved(runners, options.rounds).values()
        yield {
            "method": method,
            "100,000 rows s": few,
            "1,000,000 rows s": many,
            "ratio": many / few,
        }
