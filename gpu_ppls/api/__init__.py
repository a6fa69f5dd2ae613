"""The Python functions that fit models."""

from gpu_ppls.api.fitting import CrossValidation, cross_validate, fit, fit_batches, fit_classifier
from gpu_ppls.api.resampling import run_bootstrap, run_jackknife, run_permutation_test

__all__ = [
    "CrossValidation",
    "cross_validate",
    "fit",
    "fit_batches",
    "fit_classifier",
    "run_bootstrap",
    "run_jackknife",
    "run_permutation_test",
]
