"""Convert between the readers' `Dataset`, the engine's `Samples` and a model's columns."""

from argparse import Namespace
from dataclasses import replace

import numpy as np

from gpu_ppls.cli.arguments import create_read_options
from gpu_ppls.io import Dataset, ReadOptions, format_left_out
from gpu_ppls.matrix.inputs import Samples
from gpu_ppls.model import Model
from gpu_ppls.rows import Array


def get_row_labels(data: Dataset, rows: Array) -> list[str]:
    """The ids of local rows, or else their numbers in the input."""
    if data.ids is not None:
        return [str(name) for name in data.ids[rows]]
    return [f"row {number}" for number in data.row_number(rows)]


def create_samples(data: Dataset, is_series: bool) -> Samples:
    assert data.Y is not None
    return Samples(
        data.X,
        np.ascontiguousarray(data.Y),
        data.weights,
        data.x_names if data.named or is_series else None,
        data.y_names,
        data.Y.shape[1] == 1,
        data.format_location,
        lambda rows: get_row_labels(data, rows),
        data.last_values,
    )


def describe_left_out(data: Dataset, title: object) -> list[str]:
    """A note for each reason to leave out rows of the input `title`."""
    return [f"{title}: left out {text}" for text in format_left_out(data.left_out)]


def get_class_names(model: Model) -> list[str] | None:
    return None if model.classes is None else [str(label) for label in model.classes]


def get_response_columns(model: Model) -> list[str]:
    """The names of the responses in a file. A classifier's indicators come from one column."""
    if not (classes := get_class_names(model)):
        return model.response_names
    name, suffix = model.response_names[0], f"={classes[0]}"
    return [name.removesuffix(suffix) if name.endswith(suffix) else "y"]


def create_model_read_options(args: Namespace, model: Model) -> ReadOptions:
    """The options that read new rows as the model's training rows were read."""
    return replace(
        create_read_options(args),
        window=model.window,
        lags=model.lags,
        missing=model.missing,
        model_id=model.id_name,
    )
