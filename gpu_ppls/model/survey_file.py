"""The contents of a survey file. docs/model-format.md and docs/report.md describe them."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from gpu_ppls.model.archive import ArrayReader
from gpu_ppls.model.survey import Accuracy, PredictionSample, Spectra, Survey
from gpu_ppls.rows import Array

_SHAPES = {"measured": "sc", "fitted": "sc", "scores": "s?", "t2": "s", "q": "s"}
_SAMPLE_SHAPES = {"measured": "sc", "predicted": "sc", "t2": "s", "q": "s"}
_SPECTRA_SHAPES = {"columns": "sp", "values": "sp"}
_SPECTRA_NAMES = ("raw_spectra", "preprocessed_spectra")


def pack_survey(survey: Survey) -> tuple[dict[str, Any], dict[str, Array]]:
    """Return the JSON metadata and the arrays. The key `labels` marks a survey file."""
    arrays: dict[str, Array] = {}

    def pack_part(name: str, part: Any, shapes: dict[str, str]) -> dict[str, Any] | None:
        if part is None:
            return None
        arrays.update({f"{name}_{key}": np.asarray(getattr(part, key), float) for key in shapes})
        if isinstance(part, Spectra):
            return {"labels": part.labels}
        return {"labels": part.labels, "response_indexes": part.response_indexes.tolist()}

    metadata = pack_part("survey", survey, _SHAPES) or {}
    metadata["searched"] = survey.searched
    metadata["held_out"] = pack_part("held_out", survey.held_out, _SAMPLE_SHAPES)
    for name in _SPECTRA_NAMES:
        metadata[name] = pack_part(name, getattr(survey, name), _SPECTRA_SHAPES)
    if test := survey.test:
        sample = pack_part("test", test.sample, _SAMPLE_SHAPES)
        metadata["test"] = {
            "row_count": test.row_count,
            "sample": sample,
            "metrics": [*test.metrics],
        }
        arrays |= {f"test_metric_{name}": values for name, values in test.metrics.items()}
        if test.confusion is not None:
            arrays["test_confusion"] = np.asarray(test.confusion, float)
    return metadata, arrays


def unpack_survey(metadata: dict[str, Any], arrays: Mapping[str, Array]) -> Survey:
    """Invert `pack_survey` of any release. Damage raises `ValueError` or `LookupError`."""

    def unpack_part(name: str, about: dict[str, Any], shapes: dict[str, str]) -> dict[str, Any]:
        reader, allow_nan = ArrayReader(arrays), name != "survey"
        fields: dict[str, Any] = {
            key: reader.read(f"{name}_{key}", shape, allow_nan) for key, shape in shapes.items()
        }
        reader.check_names(about["labels"], "s")
        if "c" in reader.sizes:  # the first releases stored every response
            indexes = about.get("response_indexes", range(reader.sizes["c"]))
            fields["response_indexes"] = np.array(indexes, np.int64).reshape(reader.sizes["c"])
        else:
            fields["columns"] = fields["columns"].astype(np.int64)
        return {"labels": about["labels"], **fields}

    def unpack_sample(name: str, about: dict[str, Any] | None) -> PredictionSample | None:
        return PredictionSample(**unpack_part(name, about, _SAMPLE_SHAPES)) if about else None

    fields = unpack_part("survey", metadata, _SHAPES)
    fields["held_out"] = unpack_sample("held_out", metadata.get("held_out"))
    for name in _SPECTRA_NAMES:
        if metadata.get(name):
            fields[name] = Spectra(**unpack_part(name, metadata[name], _SPECTRA_SHAPES))
    if test := metadata.get("test"):
        sample = unpack_sample("test", test["sample"])
        shape = sample.response_indexes.shape if sample else ()
        # An exact fit has an infinite RPD, which `ArrayReader` would reject.
        metrics = {
            name: arrays[f"test_metric_{name}"].astype(float).reshape(shape)
            for name in test["metrics"]
        }
        confusion = ArrayReader(arrays).read_optional("test_confusion", "ll")
        fields["test"] = Accuracy(int(test["row_count"]), sample, metrics, confusion)
    return Survey(**fields, searched=metadata["searched"])
