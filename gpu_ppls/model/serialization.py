"""The model file: a versioned `.npz` with no pickle. docs/model-format.md describes it."""

import json
import os
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from gpu_ppls.errors import InputError
from gpu_ppls.matrix.preprocessing import Preprocessing, parse_steps
from gpu_ppls.model.archive import ArrayReader, open_archive
from gpu_ppls.model.intervals import QUANTILE_LEVELS
from gpu_ppls.model.records import ModelState, PermutationScores, Run, Validation
from gpu_ppls.model.survey import Survey
from gpu_ppls.model.survey_file import pack_survey, unpack_survey
from gpu_ppls.output import open_atomic_writer
from gpu_ppls.pls.solution import Solution
from gpu_ppls.rows import Array

FORMAT_VERSION = 2

# Each array's shape, in the letters m, l and k, with T for the numbers of factors tried.
_SOLUTION = {
    "x_mean": "m",
    "x_scale": "m",
    "y_mean": "l",
    "y_scale": "l",
    "y_squares": "l",
    "W": "km",
    "P": "km",
    "R": "km",
    "Q": "kl",
    "tt": "k",
}
_TOTALS = {"x_squares": float, "weight": float, "count": int}
_VALIDATION = ("weight", "plan", "rule")
_SETTINGS = ("scale", "dpls", "x_names", "y_names", "single_response", "window", "id_name")
_FORMAT_2_SETTINGS = ("lags", "missing", "standard_error_method", "jackknife_degrees")
# The optional fields of `Validation`, each stored as validation_NAME.
_VALIDATION_ARRAYS = {
    "squares": "l",
    "distances": "22T",
    "residual_quantiles": "?T?",
    "confusion": "Tll",
    "baseline_rmse": "l",
}


def write_model(model: ModelState, path: str | os.PathLike[str]) -> None:
    """Write the model to exactly this path, and its survey to a second file beside it."""
    (metadata, arrays), survey = _pack_model(model), model.survey
    survey_path = get_survey_path(path) if survey else None
    if survey_path:  # a random id pairs the two files, and reveals nothing about the rows
        metadata["survey_id"] = os.urandom(16).hex()
    with open_atomic_writer(Path(path)) as stream:
        _write_archive(stream, metadata, arrays)
        if survey and survey_path:
            _write_survey(survey, metadata["survey_id"], survey_path)


def _pack_model(model: ModelState) -> tuple[dict[str, Any], dict[str, Array]]:
    solution, validation = model.solution, model.validation
    arrays = {name: getattr(solution, name) for name in (*_SOLUTION, "column_squares")}
    arrays |= {
        "q_variation": np.asarray(model.q_variation),
        "standard_errors": model.standard_errors,
    }
    metadata = {name: getattr(model, name) for name in (*_SETTINGS, *_FORMAT_2_SETTINGS)}
    metadata |= {name: getattr(solution, name) for name in _TOTALS}
    metadata |= {"run": asdict(model.run), "validation": None, "survey": None}
    if validation:
        arrays["press"] = validation.press
        arrays |= {f"validation_{name}": getattr(validation, name) for name in _VALIDATION_ARRAYS}
        metadata["validation"] = {name: getattr(validation, name) for name in _VALIDATION}
    if preprocessing := model.preprocessing:
        starts = list(map(int, preprocessing.segment_starts))
        metadata["preprocessing"] = {"steps": preprocessing.steps, "segment_starts": starts}
        if preprocessing.references:
            arrays["msc_references"] = np.array(preprocessing.references, np.float64)
    if test := model.permutation_test:
        arrays["permutation_scores"] = test.scores
        metadata["permutation_test"] = {"score": float(test.score), "p_value": float(test.p_value)}
    if model.classes is not None and model.classes.dtype.kind in "OT":  # NumPy would pickle these
        metadata["classes"] = [_pack_label(label) for label in model.classes]
    else:
        arrays["classes"] = model.classes
    return metadata, {name: array for name, array in arrays.items() if array is not None}


def _pack_label(label: Any) -> Any:
    value = label.item() if isinstance(label, np.generic) else label
    if type(value) not in (str, int, float, bool):
        raise InputError(
            f"cannot save the class label {label!r:.60}, of type {type(label).__name__}: "
            "use strings, numbers or booleans as labels"
        )
    return value


def get_survey_path(model_path: str | os.PathLike[str]) -> Path | None:
    """Return the path of the survey file beside a model file, or None for a device or a pipe."""
    path = Path(model_path)
    if path.exists() and not path.is_file():
        return None
    path = path.resolve() if path.is_symlink() else path
    return path.with_name(f"{path.name.removesuffix('.npz')}.survey.npz")


def _write_survey(survey: Survey, survey_id: str, path: Path) -> None:
    metadata, arrays = pack_survey(survey)
    with open_atomic_writer(path) as stream:
        _write_archive(stream, metadata | {"survey_id": survey_id}, arrays)


def _write_archive(stream: BinaryIO, metadata: dict[str, Any], arrays: dict[str, Any]) -> None:
    np.savez(stream, format_version=FORMAT_VERSION, about=json.dumps(metadata).encode(), **arrays)
    stream.flush()  # a full disk must raise before either file is replaced


def read_model(path: str | os.PathLike[str]) -> ModelState:
    """Read a model file, and its survey file if present. Nothing in them is run or unpickled."""
    with open_archive(path) as file:
        version = int(file["format_version"])
        if version <= FORMAT_VERSION:
            return _parse_model(file, path)
    raise InputError(
        f"{path} has model format {version}, and this gpu-ppls reads up to {FORMAT_VERSION}: "
        "upgrade gpu-ppls"
    )


def _parse_model(file: Any, path: str | os.PathLike[str]) -> ModelState:
    metadata = json.loads(file["about"].item())
    if "labels" in metadata:
        raise ValueError("it is the survey file that accompanies a model")
    reader = ArrayReader(file)
    fields: dict[str, Any] = {name: reader.read(name, shape) for name, shape in _SOLUTION.items()}
    fields |= {name: kind(metadata[name]) for name, kind in _TOTALS.items()}
    solution = Solution(**fields, column_squares=reader.read_optional("column_squares", "m"))
    reader.sizes["K"] = solution.k + 1
    for names, letter in ((metadata["x_names"], "m"), (metadata["y_names"], "l")):
        if names is not None:
            reader.check_names(names, letter)

    # Release 0.1.0 stored the survey in the model file.
    survey = unpack_survey(metadata["survey"], file) if metadata["survey"] else None
    if "survey_id" in metadata and (survey_path := get_survey_path(path)):
        # The model is complete without a survey, so a missing or damaged one is no error.
        with suppress(InputError), open_archive(survey_path) as survey_file:
            about = json.loads(survey_file["about"].item())
            if about["survey_id"] == metadata["survey_id"]:
                survey = unpack_survey(about, survey_file)
    if metadata.get("missing", "error") not in ("error", "nipals"):
        raise ValueError("its method for missing values is unknown")
    if test := metadata.get("permutation_test"):
        scores = reader.read("permutation_scores", "?", allow_nan=True)
        test = PermutationScores(float(test["score"]), scores, float(test["p_value"]))
    return ModelState(
        solution,
        reader.read("q_variation", "K"),
        **{name: metadata[name] for name in _SETTINGS},
        **{name: metadata[name] for name in _FORMAT_2_SETTINGS if name in metadata},
        run=Run(**metadata["run"]),
        validation=_parse_validation(metadata["validation"], reader, solution),
        survey=survey,
        preprocessing=_parse_preprocessing(metadata.get("preprocessing"), reader),
        classes=_parse_classes(metadata, file, len(solution.y_mean)),
        standard_errors=reader.read_optional("standard_errors", "ml", allow_nan=True),
        permutation_test=test,
    )


def _parse_validation(
    metadata: dict[str, Any] | None, reader: ArrayReader, solution: Solution
) -> Validation | None:
    if not metadata:
        return None
    # Only the description marks a validation set, which 0.1.0 called a test set.
    plan = str(metadata["plan"]).replace("a test set", "a validation set")
    is_validation_set = plan.startswith("a validation set")
    press = reader.read("press", "Tl")
    arrays: dict[str, Any] = {
        name: reader.read_optional(f"validation_{name}", shape)
        for name, shape in _VALIDATION_ARRAYS.items()
    }
    if arrays["squares"] is None:
        arrays["squares"] = press[0] if is_validation_set else solution.y_squares
    if (quantiles := arrays["residual_quantiles"]) is not None and not (
        0 < len(quantiles) <= len(QUANTILE_LEVELS) and quantiles.shape[2] <= press.shape[1]
    ):
        raise ValueError("the shape of validation_residual_quantiles is out of range")
    return Validation(
        press, metadata["weight"], plan, metadata["rule"], is_validation_set, **arrays
    )


def _parse_preprocessing(
    metadata: dict[str, Any] | None, reader: ArrayReader
) -> Preprocessing | None:
    if metadata is None:
        return None
    references = reader.read_optional("msc_references", "?m")
    preprocessing = Preprocessing(
        parse_steps(metadata["steps"]),
        tuple(map(int, metadata["segment_starts"])),
        () if references is None else tuple(references),
    )
    preprocessing.check_columns(reader.sizes["m"])
    if len(preprocessing.references) != preprocessing.steps.count("msc"):
        raise ValueError("msc_references does not match its preprocessing steps")
    return preprocessing


def _parse_classes(metadata: dict[str, Any], file: Any, response_count: int) -> Array | None:
    classes = (
        np.array(metadata["classes"], object) if "classes" in metadata else file.get("classes")
    )
    if classes is not None and classes.shape != (response_count,):
        raise ValueError("its classes do not match its responses")
    return classes
