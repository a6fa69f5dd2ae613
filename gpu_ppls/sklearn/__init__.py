"""Estimators with scikit-learn's interface. docs/scikit-learn.md lists the differences."""

from gpu_ppls.errors import install_hint

try:
    from sklearn.utils.validation import validate_data  # noqa: F401
except ImportError as error:
    raise ImportError(
        f"gpu_ppls.sklearn needs scikit-learn 1.6 or later: {install_hint('sklearn')}"
    ) from error

from gpu_ppls.sklearn.classification import PLSClassifier
from gpu_ppls.sklearn.regression import PLSRegression, PLSRegressionCV

__all__ = ["PLSClassifier", "PLSRegression", "PLSRegressionCV"]
