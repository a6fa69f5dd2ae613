"""The dictionaries that `--json` prints."""

from typing import Any

import numpy as np

from gpu_ppls.cli.datasets import get_class_names
from gpu_ppls.model import Model
from gpu_ppls.model.metrics import ClassMetrics, Metrics, summarize_confusion
from gpu_ppls.model.records import Validation


def create_summary(model: Model) -> dict[str, Any]:
    """What `fit` and `show` both report of a model."""
    run, validation = model.run, model.validation
    summary = {
        "n_samples": model.n_samples,
        "n_features": model.n_features,
        "n_responses": model.n_responses,
        "n_components": model.n_components,
        "n_components_asked": run.asked,
        "method": run.method,
        "dpls": model.dpls,
        "scale": model.scale,
        "window": model.window,
        "lags": model.lags,
        "preprocess": list(model.preprocessing.steps) if model.preprocessing else [],
        "missing": model.missing,
        "classes": get_class_names(model),
        "standard_error_method": model.standard_error_method,
        "ranks": run.ranks,
        "devices": run.devices,
        "device_buffers": run.device_buffers,
        "seconds": run.seconds,
        "notes": run.notes,
        "predictors": model.x_names,
        "responses": model.response_names,
        "explained_x_variance": model.explained_x_variance.tolist(),
        "explained_y_variance": model.explained_y_variance.tolist(),
        "rmse": model.rmse().tolist(),
    }
    if validation:
        summary |= {
            "validation": validation.plan,
            "select": validation.rule,
            "error_name": validation.error_name,
            "press": validation.press.tolist(),
            "rmsecv": validation.rmsecv.tolist(),
            "q2": validation.q2.tolist(),
        }
        summary |= summarize_classes(validation, run.asked)
        if validation.balanced_error is not None:
            summary["balanced_error"] = validation.balanced_error.tolist()
        if validation.baseline_rmse is not None:
            summary["baseline_rmse"] = validation.baseline_rmse.tolist()
    if test := model.permutation_test:
        summary |= {
            "permutation_p_value": test.p_value,
            "permutation_score": test.score,
            "n_permutations": len(test.scores),
        }
    return summary


def summarize_metrics(metrics: Metrics | ClassMetrics) -> dict[str, Any]:
    """The attributes as lists. JSON has no NaN or infinity, so those become null."""
    return {
        name: np.where(np.isfinite(value), np.asarray(value, object), np.array(None)).tolist()
        for name, value in vars(metrics).items()
    }


def summarize_classes(validation: Validation, k: int) -> dict[str, Any]:
    """The classification of the held-out rows with k factors, or nothing for a regression."""
    if validation.confusion is None:
        return {}
    confusion = validation.confusion[min(k, len(validation.confusion) - 1)]
    if (confusion == confusion.round()).all() and confusion.max() < 2**53:
        confusion = confusion.astype(np.int64)
    return summarize_metrics(summarize_confusion(confusion))
