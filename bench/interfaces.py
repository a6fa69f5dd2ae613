"""Everything around the fit: prediction, the estimator class and the whole command."""

import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from ikpls.numpy import PLS
from ikpls.sklearn import PLS as IkplsEstimator
from sklearn.cross_decomposition import PLSRegression

import gpu_ppls.sklearn
from bench.problems import SHARED, create_mixtures
from bench.timing import time_interleaved

# One fit per fold serves every k, which is the quickest way to do this with scikit-learn.
SCRIPT = """
import sys
import numpy as np, pandas as pd
from sklearn.cross_decomposition import PLSRegression
from sklearn.model_selection import KFold
table = pd.read_csv(sys.argv[1])
y = table.pop("octane").to_numpy()
X, press = table.to_numpy(), 0
for train, test in KFold(10).split(X):
    pls = PLSRegression(20, scale=False).fit(X[train], y[train])
    steps = pls.transform(X[test]) * pls.y_loadings_
    press += ((y[train].mean() + steps.cumsum(axis=1) - y[test, None]) ** 2).sum(axis=0)
print(PLSRegression(press.argmin() + 1, scale=False).fit(X, y).n_components)
"""


def create_record(case, runners, rounds):
    times = time_interleaved(runners, rounds)
    return {
        "case": case,
        "ours s": times["ours"],
        "ikpls s": times.get("ikpls"),
        "scikit-learn s": times["scikit-learn"],
        "times faster than the best": min(t for n, t in times.items() if n != "ours")
        / times["ours"],
    }


def time_library_calls(n, m, k, rounds):
    X, y = create_mixtures(n, m)
    models = {
        "ours": gpu_ppls.fit(X, y, k, device="cpu"),
        "ikpls": PLS(scale_X=False, scale_Y=False).fit(X, y, k),
        "scikit-learn": PLSRegression(k, scale=False).fit(X, y),
    }
    shape = f"{n:,}×{m:,}, {k}"
    for call in ("predict", "transform"):
        runners = {name: partial(getattr(model, call), X) for name, model in models.items()}
        runners["ikpls"] = partial(runners["ikpls"], n_components=k)
        yield create_record(f"{call}, {shape}", runners, rounds)
    estimators = {
        "ours": gpu_ppls.sklearn.PLSRegression(k, device="cpu"),
        "ikpls": IkplsEstimator(k, algorithm=1 if m > 20 * k else 2),
        "scikit-learn": PLSRegression(k),
    }
    runners = {name: partial(estimator.fit, X, y) for name, estimator in estimators.items()}
    yield create_record(f"estimator's fit, {shape}", runners, rounds)


def time_command(rounds):
    with tempfile.TemporaryDirectory() as directory:
        path = SHARED / "gasoline.csv"
        if not path.exists():
            path, names = (
                Path(directory, "generated.csv"),
                [*(f"x{j}" for j in range(401)), "octane"],
            )
            table = np.column_stack(create_mixtures(60, 401))
            np.savetxt(path, table, "%.6f", ",", header=",".join(names), comments="")
        start = partial(subprocess.run, cwd=directory, check=True, capture_output=True)
        runners = {
            "ours": partial(start, [sys.executable, "-m", "gpu_ppls", "fit", path, "-y", "octane"]),
            "scikit-learn": partial(start, [sys.executable, "-c", SCRIPT, path]),
        }
        return create_record(f"`fit {path.name} -y octane`, whole process", runners, rounds)


def run(options):
    for shape in ((60, 401, 10), (100_000, 500, 20), (1000, 50_000, 15)):
        yield from time_library_calls(*shape, options.rounds)
    yield time_command(options.rounds)
