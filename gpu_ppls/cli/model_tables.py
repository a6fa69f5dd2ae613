"""The CSV tables that `show` writes, with a row for each predictor."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from gpu_ppls.io import write_csv
from gpu_ppls.model import Model
from gpu_ppls.model.inference import JackknifeResult
from gpu_ppls.output import open_atomic_writer
from gpu_ppls.rows import Array

_NORMAL_QUANTILE = 1.959963984540054  # at 97.5%


class PredictorTable(NamedTuple):
    column_names: list[str]
    row_names: list[str]
    values: Array

    def write_csv(self, path: Path) -> None:
        with open_atomic_writer(path) as stream:
            write_csv(stream, ["predictor", *self.column_names], self.values, self.row_names)


def tabulate_coefficients(model: Model, has_selectivity_ratio: bool) -> PredictorTable:
    """The intercept is the first row. Optional columns follow VIP, and are empty in that row."""
    B, responses = model.coefficients(), model.response_names
    optional: dict[str, Array] = {}
    if (errors := model.standard_errors) is not None:
        with np.errstate(divide="ignore", invalid="ignore"):
            optional = {"se": errors, "t": np.where(B != 0, B / errors, 0)}
        if degrees := model.jackknife_degrees:
            optional["p"] = JackknifeResult(model, errors, degrees).p_values
        if model.standard_error_method == "bootstrap":
            margins = _NORMAL_QUANTILE * errors
            optional |= {"low": B - margins, "high": B + margins}
    if has_selectivity_ratio:
        optional["selectivity_ratio"] = model.compute_selectivity_ratio()
    names = [*responses, "VIP", *(f"{name}_{key}" for key in optional for name in responses)]
    intercept = np.append(model.intercept(), np.full(len(names) - len(responses), np.nan))
    values = np.vstack([intercept, np.column_stack([B, model.vip(), *optional.values()])])
    return PredictorTable(names, ["(intercept)", *model.predictor_names], values)


def generate_opls_names(stem: str, k: int) -> list[str]:
    return [f"{stem}_predictive", *(f"{stem}_orthogonal{number}" for number in range(1, k))]


def tabulate_opls(model: Model) -> PredictorTable:
    opls, k = model.compute_opls(), model.n_components
    names = [*generate_opls_names("weight", k), *generate_opls_names("loading", k)]
    parts = [opls.weights, opls.orthogonal_weights, opls.loadings, opls.orthogonal_loadings]
    return PredictorTable(names, model.predictor_names, np.column_stack(parts))
