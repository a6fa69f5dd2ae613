"""From a model file to the object that it holds."""

import os
from typing import Any

from gpu_ppls.model.classifier import Classifier
from gpu_ppls.model.model import Model
from gpu_ppls.model.serialization import read_model


def load_model(path: str | os.PathLike[str]) -> Model:
    """As `load`, but return a classifier's `Model`, whose `classes` are set."""
    return Model(**vars(read_model(path)))


# With Any for Classifier, a type checker lets callers use a Model without narrowing.
def load(path: str | os.PathLike[str]) -> Model | Any:
    """Read a model file. Nothing in it is executed or unpickled.

    Parameters
    ----------
    path : str or path-like
        A file from `save` or `gpu-ppls fit`, of this or any earlier release.

    Returns
    -------
    Model, or Classifier if the file holds one
    """
    model = load_model(path)
    return model if model.classes is None else Classifier(model)
