"""Continue a series, by feeding a window model its own predictions."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from gpu_ppls.backends.selection import to_host
from gpu_ppls.errors import InputError
from gpu_ppls.matrix.inputs import as_real_array, check_finite, create_formatter
from gpu_ppls.matrix.labels import drop_index_columns
from gpu_ppls.model.application import activate_array_device
from gpu_ppls.model.records import ModelState
from gpu_ppls.rows import Array
from gpu_ppls.training.options import is_integer

MAX_HORIZON = 10**7


def check_window_model(model: ModelState) -> None:
    """Refuse a model whose predictors are not known to be the earlier values of its response."""
    response_count = len(model.solution.y_mean)
    if model.lags is not None:
        reason = "has lagged predictors, whose future values are unknown"
    elif response_count != 1:
        reason = f"has {response_count} responses"
    elif model.window is None and model.x_names:
        reason = "was fitted to named columns"
    else:
        return
    raise InputError(
        f"a forecast needs a window model, but this model {reason}: fit with --window, or to an "
        "array of sliding windows (oldest value first) with each window's next value as y"
    )


def forecast_series(
    model: ModelState, series: Any, horizon: int, predict_next: Callable[[Array], float]
) -> Array:
    """(horizon,), on the series' device. `predict_next` takes one window on the host."""
    if not (is_integer(horizon) and 1 <= horizon <= MAX_HORIZON):
        raise InputError(f"horizon must be an integer from 1 to {MAX_HORIZON:,}, got {horizon!r}")
    series, window = as_real_array(drop_index_columns(series), "series"), len(model.solution.x_mean)
    if series.ndim == 0 or series.shape[1:] not in ((), (1,)):
        raise InputError(f"series must be a vector, but its shape is {series.shape}")
    if len(series) < window:
        raise InputError(f"series has {len(series):,} values, but the model's window is {window:,}")

    # Each step depends on the last, so a GPU would spend its time on launches.
    values = np.empty(window + int(horizon))
    values[:window] = to_host(series[-window:]).reshape(window)
    known = values[:window, None]
    if model.missing == "nipals":
        known = np.where(np.isnan(known), 0, known)
    check_finite(known, create_formatter("series", is_vector=True), len(series) - window)
    with np.errstate(over="ignore", invalid="ignore"):
        for step in range(horizon):
            value = values[window + step] = predict_next(values[step : step + window])
            if not math.isfinite(value):
                raise InputError(
                    f"the forecast overflows at step {step + 1:,}, because the model's recurrence "
                    "is unstable: use a shorter horizon"
                )
    with activate_array_device(series) as device:
        return device.upload(values[window:])
