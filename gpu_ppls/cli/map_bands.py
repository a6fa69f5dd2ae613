"""Compute the bands of a prediction map for a tile of pixels."""

from argparse import Namespace
from contextlib import suppress

import numpy as np

from gpu_ppls.backends.cpu import CpuDevice
from gpu_ppls.backends.device import Device
from gpu_ppls.backends.row_operations import RowTransform
from gpu_ppls.errors import InputError
from gpu_ppls.model import Model
from gpu_ppls.model.classifier import Classifier
from gpu_ppls.rows import Array

_LIMIT_FIELDS = ("t2 limit 95", "t2 limit 99", "q limit 95", "q limit 99")
_MAX_LINEAR_BANDS = 8


class MapBands:
    """The responses, or a class index and probabilities; then the bands that options add."""

    def __init__(self, model: Model, args: Namespace) -> None:
        self.model, self._k, self._has_diagnostics = model, args.k, args.diagnostics
        self._has_scores, self._level = vars(args).get("scores"), vars(args).get("interval")
        factor_count = len(model.solution.tt[: args.k])
        model.intercept(args.k)  # a wrong -k is refused before the data is read
        self.class_names = [] if model.classes is None else list(map(str, model.classes))
        self.names, self.header_fields = list(model.response_names), {}
        if self.class_names:
            self.names = ["class", *(f"probability_{name}" for name in self.class_names)]
        if self._level and self.class_names:
            raise InputError("--interval applies to a regression model, not to a classifier")
        if self._level:
            self.names += [f"{n}_{end}" for end in ("low", "high") for n in model.response_names]
        if self._has_scores:
            self.names += [f"t{factor + 1}" for factor in range(factor_count)]
        if self._has_diagnostics:
            self.names += ["T2", "Q"]
            self.header_fields = dict(zip(_LIMIT_FIELDS, model.limits(args.k), strict=True))

    def create_linear_map(self) -> tuple[Array, Array] | None:
        """Return B and b if the bands are X B + b, and that product costs no more than scores."""
        model = self.model
        is_linear = not (model.preprocessing or self.class_names) and model.missing != "nipals"
        if not is_linear or not len(self.names) == model.n_responses <= _MAX_LINEAR_BANDS:
            return None
        return model.coefficients(self._k), model.intercept(self._k)

    def compute_tile(self, X: Array, no_data: Array | None, device: Device) -> Array:
        """Return (pixels, bands), with NaN for unusable pixels, whose rows of X are overwritten."""
        if self.model.missing != "nipals":
            with suppress(InputError):  # the model finds bad values without a pass of its own
                return self._compute_masked(X, no_data, device)
        is_unusable = self._find_unusable_rows(X) | (False if no_data is None else no_data)
        with suppress(InputError):
            return self._compute_masked(X, is_unusable, device)
        return self._compute_masked(X, is_unusable | self._find_preprocessing_failures(X), device)

    def _compute_masked(self, X: Array, mask: Array | None, device: Device) -> Array:
        if mask is None:
            return self._compute_rows(X, device)
        if mask.all():
            return np.full((len(X), len(self.names)), np.nan)
        X[mask] = X[mask.argmin()]  # cheaper than gathering the other rows
        values = self._compute_rows(X, device)
        values[mask] = np.nan
        return values

    def _compute_rows(self, X: Array, device: Device) -> Array:
        model, k = self.model, self._k
        if self.class_names:
            probabilities = Classifier(model).predict_proba(X, k, device=device)
            columns = [probabilities.argmax(axis=1), probabilities]
        else:
            columns = [model.predict(X, k, device=device)]
        if self._level:
            columns += model.predict_interval(X, self._level, k, device=device)
        if self._has_scores:
            columns.append(model.transform(X, k, device=device))
        if self._has_diagnostics:
            diagnostics = model.diagnostics(X, k, device=device)
            columns += [diagnostics.t2, diagnostics.q]
        return np.column_stack(columns)

    def _find_preprocessing_failures(self, X: Array) -> Array:
        """Images have saturated and dark pixels, which a step such as SNV cannot handle."""
        if not (preprocessing := self.model.preprocessing):
            return np.full(len(X), False)
        m, transformed = X.shape[1], np.empty(X.shape)
        steps = preprocessing.create_operations(m), preprocessing.get_bounds(m)
        with np.errstate(all="ignore"):
            RowTransform(*steps, CpuDevice(1)).apply_observed(X.astype(np.float64), transformed)
        return self._find_unusable_rows(transformed)

    def _find_unusable_rows(self, X: Array) -> Array:
        if self.model.missing == "nipals":
            return np.asarray(np.isinf(X).any(axis=1) | np.isnan(X).all(axis=1))
        return np.asarray(~np.isfinite(X).all(axis=1))
