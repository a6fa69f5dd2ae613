"""gpu_check's stages that compare resampling, calibration and applications with the CPU."""

import tempfile
from pathlib import Path

import numpy as np

import gpu_ppls
from bench.gpu_common import create_latent_problem, expect_close, report_failure, run_cli

K = 4
STEPS = ["absorbance", "savgol:5:2", "detrend:2", "snv", "msc", "normalize"]


def _compare_devices(name, compute):
    """`compute` takes the device as a keyword, and returns the arrays to compare by name."""
    with report_failure(name):
        found, expected = compute(device="cuda"), compute(device="cpu")
        for key in expected:
            expect_close(f"{name}, {key}", found[key], expected[key])


def _check_resampling(X, Y, draw_count, **options):
    n, rng = len(X), np.random.default_rng(0)
    suffix = f"of {n}×{X.shape[1]}, l={Y.shape[1]}" + "".join(f", {key}" for key in options)
    pairs = [np.split(rng.permutation(n), [n * 4 // 5]) for _ in range(3)]

    for name, folds in {"splits": {"folds": pairs}, "forward folds": {"order": "forward"}}.items():

        def validate(device, folds=folds):
            keywords = {"folds": 3, "keep_predictions": True, **folds, **options}
            cv = gpu_ppls.cross_validate(X, Y, K, device=device, **keywords)
            return {"PRESS": cv.press, "predictions": np.nan_to_num(cv.get_predictions(K))}

        _compare_devices(f"{name} {suffix}", validate)

    def run_jackknife(device):
        result = gpu_ppls.run_jackknife(X, Y, K, 4, device=device, **options)
        return {"standard errors": result.standard_errors}

    def run_permutations(device):
        test = gpu_ppls.run_permutation_test(X, Y, K, draw_count, folds=2, device=device, **options)
        return {"scores": np.append(test.permutation_scores, test.score)}

    def run_bootstrap(device):
        result = gpu_ppls.run_bootstrap(
            X, Y, K, draw_count, keep_factors=True, device=device, **options
        )
        return {"standard errors": result.standard_errors, "weights": result.weights.to_array()}

    _compare_devices(f"jackknife {suffix}", run_jackknife)
    _compare_devices(f"permutations {suffix}", run_permutations)
    _compare_devices(f"bootstrap {suffix}", run_bootstrap)


def resampling(tiny):
    """Splits, forward folds, the jackknife, permutations and the bootstrap, then batches."""
    shapes = [(40, 8, 2)] if tiny else [(20_001, 101, 1), (201, 5001, 3), (301, 500, 100)]
    for n, m, l in shapes:
        X, Y = create_latent_problem(n, m, l)
        if not tiny:
            _check_resampling(X, Y, 100)
        weights = np.random.default_rng(1).integers(0, 4, n).astype(float)
        _check_resampling(X, Y, 3 if tiny else 20, scale="xy", sample_weight=weights)

    # The first batch has enough rows for its moments to be computed on the GPU.
    X, Y = create_latent_problem(*((2100, 6, 2) if tiny else (100_000, 300, 2)))
    edges = [len(X) - 40, len(X) - 39]
    batches = list(zip(np.split(X, edges), np.split(Y, edges), strict=True))
    with report_failure(name := "fit_batches"):
        found = gpu_ppls.fit_batches(batches, K, device="cuda").coefficients()
        expect_close(name, found, gpu_ppls.fit(X, Y, K, device="cpu").coefficients())


def _check_model(name, X, Y, **options):
    def compute(device):
        model = gpu_ppls.fit(X, Y, K, device=device, **options)
        return {
            "coefficients": model.coefficients(),
            "predictions": model.predict(X, device=device),
            "PRESS": gpu_ppls.cross_validate(X, Y, K, folds=2, device=device, **options).press,
        }

    _compare_devices(f"{name} of {len(X)}×{X.shape[1]} {X.dtype}", compute)


def _check_classes(X, labels, permutation_count):
    def compute(device):
        classifier = gpu_ppls.fit_classifier(X, labels, K, folds=3, device=device)
        test = gpu_ppls.run_permutation_test(
            X, labels, K, permutation_count, folds=2, device=device
        )
        return {
            "probabilities": classifier.predict_proba(X, device=device),
            "permutation scores": test.permutation_scores,
        }

    _compare_devices(f"classes of {len(X)}×{X.shape[1]}", compute)


def calibration(tiny):
    """Preprocessing, missing cells and classes. The longest rows exceed shared memory."""
    shapes = [(30, 12, np.float32)] if tiny else _CALIBRATION_SHAPES
    for n, m, dtype in shapes:
        X, Y = create_latent_problem(n, m, 2)
        X = np.exp(X / abs(X).max()).astype(dtype)  # positive, for absorbance
        _check_model("preprocessing", X, Y, preprocess=STEPS)
        labels = np.array(["a", "b", "c"])[Y[:, 0].argsort().argsort() * 3 // n]
        _check_classes(X, labels, 3 if tiny else 50)
        X[np.random.default_rng(0).random(X.shape) < 0.02] = np.nan
        _check_model("missing cells", X, Y[:, 0], missing="nipals", scale="x")
        if not tiny:
            _check_model("preprocessed missing cells", X, Y, missing="nipals", preprocess=STEPS)


_CALIBRATION_SHAPES = [(5001, 301, np.float32), (301, 4100, np.float64), (90, 20_001, np.float64)]


def _check_map(directory, side, band_count):
    X, Y = create_latent_problem(side * side, band_count, 2)
    X = X.astype("<f4")
    model = gpu_ppls.fit(X[:2000], Y[:2000], K, preprocess="snv", device="cpu")
    model.save(directory / "model.npz")
    expected = model.predict(X, device="cpu")
    X[1], expected[1] = np.nan, 0
    X.T.tofile(directory / "cube.img")
    (directory / "cube.hdr").write_text(
        f"ENVI\nlines = {side}\nsamples = {side}\nbands = {band_count}\n"
        "interleave = bsq\nbyte order = 0\ndata type = 4\n"
    )
    output = directory / "map.npy"
    run_cli("predict", directory / "model.npz", directory / "cube.hdr", "-o", output, "--device", 0)
    found = np.load(output).reshape(expected.shape)
    assert np.isnan(found[1]).all(), "the pixel with no data has a prediction"
    expect_close("prediction map", np.nan_to_num(found), expected, 1e-6)  # a map holds float32


def applications(tiny):
    """Lagged predictors, which are overlapping views of one series, and a prediction map."""
    n, width, lag_count = (50, 3, 2) if tiny else (100_000, 21, 10)
    series, Y = create_latent_problem(n, width, 1)
    windows = np.lib.stride_tricks.sliding_window_view(series.ravel(), width * (lag_count + 1))
    for method in ("gram", "stream"):
        _check_model(f"lags by {method}", windows[::width], Y[lag_count:], method=method)
    with report_failure("prediction map"), tempfile.TemporaryDirectory() as directory:
        _check_map(Path(directory), *((6, 8) if tiny else (400, 125)))
