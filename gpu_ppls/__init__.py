"""Exact Partial Least Squares regression on CPUs, GPUs and MPI ranks."""

from importlib import import_module
from types import ModuleType

from gpu_ppls.api import (
    CrossValidation,
    cross_validate,
    fit,
    fit_batches,
    fit_classifier,
    run_bootstrap,
    run_jackknife,
    run_permutation_test,
)
from gpu_ppls.errors import AccuracyError, CapacityError, InputError, PplsError, SetupError
from gpu_ppls.model import (
    Classifier,
    ClassMetrics,
    Contributions,
    Diagnostics,
    Metrics,
    Model,
    Opls,
    load,
)
from gpu_ppls.model.inference import BootstrapResult, JackknifeResult, PermutationTest
from gpu_ppls.resampling.samples import ResampledArray

__version__ = "0.1.0"

__all__ = [
    "AccuracyError",
    "BootstrapResult",
    "CapacityError",
    "ClassMetrics",
    "Classifier",
    "Contributions",
    "CrossValidation",
    "Diagnostics",
    "InputError",
    "JackknifeResult",
    "Metrics",
    "Model",
    "Opls",
    "PermutationTest",
    "PplsError",
    "ResampledArray",
    "SetupError",
    "cross_validate",
    "fit",
    "fit_batches",
    "fit_classifier",
    "load",
    "run_bootstrap",
    "run_jackknife",
    "run_permutation_test",
]


def __getattr__(name: str) -> ModuleType:
    """`gpu_ppls.sklearn` loads scikit-learn, so it is imported on first use."""
    if name == "sklearn":
        return import_module("gpu_ppls.sklearn")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
