"""The fitted model: how it is made, applied and stored."""

from gpu_ppls.model.classifier import Classifier
from gpu_ppls.model.diagnostics import Contributions, Diagnostics
from gpu_ppls.model.interpretation import Opls
from gpu_ppls.model.loading import load, load_model
from gpu_ppls.model.metrics import ClassMetrics, Metrics
from gpu_ppls.model.model import Model

__all__ = [
    "ClassMetrics",
    "Classifier",
    "Contributions",
    "Diagnostics",
    "Metrics",
    "Model",
    "Opls",
    "load",
    "load_model",
]
