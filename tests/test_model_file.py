"""Saving and loading."""

import dataclasses
import io
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_equal
from scipy import signal

import gpu_ppls
from gpu_ppls.matrix.preprocessing import Preprocessing
from gpu_ppls.model.intervals import compute_residual_quantiles
from gpu_ppls.model.records import PermutationScores
from tests.reference import Textbook

RELEASED = sorted(Path(__file__).with_name("models").glob("format?.npz"))

# Made by formula, so that it is the same under any NumPy: the files in models/ were fitted to it.
GRID = np.arange(30.0)[:, None] * np.arange(1, 6)
X = np.sin(GRID) + np.cos(GRID**2 / 7)
Y = X @ np.cos(np.arange(10.0)).reshape(5, 2) + np.sin(GRID[:, :2] ** 3) / 10


def full_model():
    tables = (
        pd.DataFrame(X, columns=["a", "b", "µ", "=d", "e"]),
        pd.DataFrame(Y, columns=["u", "v"]),
    )
    return gpu_ppls.cross_validate(*tables, 3, folds=5, scale="xy", survey=True).model


def filter_segments(X):
    return np.hstack([signal.savgol_filter(part, 2, 0) for part in np.hsplit(X, [3])])


def correct_scatter(X, reference):
    slope, intercept = np.polyfit(reference, X.T, 1)
    return (X - intercept[:, None]) / slope[:, None]


def create_format2_model():
    """A model with every field that format 2 added, some of them placeholders."""
    reference = np.arange(5.0) ** 2
    model = gpu_ppls.cross_validate(
        filter_segments(correct_scatter(X + reference, reference)), Y, 3, folds=5, survey=True
    ).model
    residuals = np.sin(np.arange(240.0)).reshape(30, 4, 2)
    validation = dataclasses.replace(
        model.validation,
        residual_quantiles=compute_residual_quantiles(residuals, np.ones(30)),
        confusion=np.arange(16.0).reshape(4, 2, 2),
        baseline_rmse=np.array([1.5, 2.5]),
    )
    return dataclasses.replace(
        model,
        validation=validation,
        preprocessing=Preprocessing(("msc", "savgol:2:0:0"), (3,), (reference,)),
        missing="nipals",
        lags=0,
        standard_errors=np.arange(10.0).reshape(5, 2),
        standard_error_method="jackknife",
        permutation_test=PermutationScores(0.9, np.array([0.1, -0.2, 0.3]), 0.25),
    )


@pytest.fixture
def path(tmp_path):
    full_model().save(tmp_path / "saved.model")
    return tmp_path / "saved.model"


def rewritten(path, **changes):
    with np.load(path) as file:
        arrays = {
            name: array for name, array in (dict(file) | changes).items() if array is not None
        }
    with path.open("wb") as stream:
        np.savez(stream, **arrays)
    return path


@pytest.mark.parametrize(
    "make", [full_model, create_format2_model, lambda: gpu_ppls.fit(X, np.ones(30), 2)]
)
def test_a_model_comes_back_whole(tmp_path, make):
    model = make()
    model.save(tmp_path / "m.npz")
    assert_equal(dataclasses.asdict(gpu_ppls.load(tmp_path / "m.npz")), dataclasses.asdict(model))
    expected = {"m.npz", "m.survey.npz"} if model.survey else {"m.npz"}
    assert {file.name for file in tmp_path.iterdir()} == expected


def test_numpy_alone_can_predict_from_the_file(path):
    with np.load(path, allow_pickle=False) as f:
        predicted = (X - f["x_mean"]) / f["x_scale"] @ f["R"].T @ f["Q"] + f["y_mean"]
        assert json.loads(f["about"].item())["y_names"] == ["u", "v"]
    assert_allclose(predicted, gpu_ppls.load(path).predict(X))


def test_each_format_has_a_sample():
    versions = [int(np.load(file)["format_version"]) for file in RELEASED]
    assert versions == list(range(1, gpu_ppls.model.serialization.FORMAT_VERSION + 1))


def test_a_format_1_file_opens_whole():
    model, fresh = gpu_ppls.load(RELEASED[0]), full_model()
    assert_allclose(model.predict(X), Textbook(X, Y, 3, "xy").predict(X, 3))
    assert (model.x_names, model.y_names) == (fresh.x_names, fresh.y_names)
    assert_allclose(model.validation.press, fresh.validation.press)
    assert_allclose(model.survey.t2, model.diagnostics(X).t2)
    assert_allclose(model.vip(), fresh.vip())
    assert_allclose(model.compute_selectivity_ratio(), fresh.compute_selectivity_ratio())
    assert (np.diff(model.predict_interval(X), axis=0) > 0).all()


def test_a_format_2_file_opens_whole():
    model, fresh, raw = gpu_ppls.load(RELEASED[1]), create_format2_model(), X + np.arange(5) ** 2
    Z, k = filter_segments(correct_scatter(raw, np.arange(5) ** 2)), model.n_components
    assert k > 0
    assert_allclose(model.predict(raw), Textbook(Z, Y, k).predict(Z, k))
    assert_allclose(model.predict_interval(raw), fresh.predict_interval(raw))
    assert_allclose(model.compute_selectivity_ratio(), fresh.compute_selectivity_ratio())
    assert_allclose(model.survey.t2, model.diagnostics(raw).t2)
    for name in ("missing", "lags", "standard_errors", "standard_error_method"):
        assert_equal(getattr(model, name), getattr(fresh, name))
    for name in ("confusion", "balanced_error", "baseline_rmse"):
        assert_equal(getattr(model.validation, name), getattr(fresh.validation, name))
    assert_equal(vars(model.permutation_test), vars(fresh.permutation_test))


@pytest.mark.parametrize(
    "changes",
    [
        {"msc_references": None},
        {"msc_references": np.ones((1, 4))},
        {"validation_residual_quantiles": np.ones((0, 4, 2))},
        {"classes": np.arange(3)},
        {"permutation_scores": None},
    ],
    ids=["no reference", "short reference", "no quantiles", "three classes", "no scores"],
)
def test_inconsistent_format_2_arrays_are_refused(tmp_path, changes):
    create_format2_model().save(path := tmp_path / "m.npz")
    with pytest.raises(gpu_ppls.InputError, match="damaged"):
        gpu_ppls.load(rewritten(path, **changes))


def test_saving_a_released_file_moves_its_survey(tmp_path):
    model = gpu_ppls.load(RELEASED[0])
    model.save(path := tmp_path / "m.npz")
    assert_equal(vars(gpu_ppls.load(path).survey), vars(model.survey))
    (tmp_path / "m.survey.npz").unlink()
    assert gpu_ppls.load(path).survey is None


def test_a_failed_save_leaves_the_earlier_file(path, monkeypatch):
    def fill_the_disk(stream, **arrays):
        stream.write(b"PK")
        raise OSError(28, "No space left on device")

    before = {file: file.read_bytes() for file in path.parent.iterdir()}
    monkeypatch.setattr(np, "savez", fill_the_disk)
    with pytest.raises(gpu_ppls.PplsError, match="No space left"):
        full_model().save(path)
    assert {file: file.read_bytes() for file in path.parent.iterdir()} == before


def test_a_newer_format_asks_for_an_upgrade(path):
    with pytest.raises(gpu_ppls.InputError, match=r"format 99.*upgrade"):
        gpu_ppls.load(rewritten(path, format_version=99))


@pytest.mark.parametrize(
    "changes",
    [
        {"R": None},
        {"Q": np.ones((1, 1))},
        {"tt": np.full(3, np.nan)},
        {"about": b"{"},
        {"W": np.array([{}])},
    ],
    ids=["missing", "wrong shape", "NaN", "broken JSON", "pickle"],
)
def test_wrong_contents_are_refused(path, changes):
    with pytest.raises(gpu_ppls.InputError, match="damaged"):
        gpu_ppls.load(rewritten(path, **changes))


def test_damaged_bytes_never_give_another_model(path):
    whole, expected = path.read_bytes(), gpu_ppls.load(path).predict(X)
    other = io.BytesIO()
    np.save(other, X)
    for content in (b"", b"a,b\n1,2\n", other.getvalue(), whole[:-30]):
        path.write_bytes(content)
        with pytest.raises(gpu_ppls.InputError, match="damaged"):
            gpu_ppls.load(path)
    for place in np.random.default_rng(0).integers(len(whole), size=300):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 0x55]) + whole[place + 1 :])
        try:
            model = gpu_ppls.load(path)
        except gpu_ppls.InputError:
            continue
        assert_equal(model.predict(X), expected)
