"""The preprocessing steps against SciPy and R, through every product of a transformed matrix."""

import json

import numpy as np
import pytest

import gpu_ppls
from gpu_ppls.distributed import Communicator
from gpu_ppls.errors import InputError
from gpu_ppls.matrix.data_matrix import DataMatrix
from gpu_ppls.matrix.preprocessing import Preprocessing, parse_steps
from gpu_ppls.matrix.transformed import learn_references, transform_matrix
from tests.preprocessing.reference import (
    apply_steps,
    assert_close,
    create_matrix,
    create_spectra,
    create_transformed,
    read_rows,
)

PIPELINES = [
    "snv",
    "msc",
    "normalize",
    "absorbance",
    "detrend:0",
    "detrend:3",
    "savgol:1:0",
    "savgol:5:3:2",
    "snv savgol:7:2:1",
    "absorbance msc detrend:2 savgol:5:2 msc normalize",
]


@pytest.mark.parametrize("steps", [*PIPELINES, "savgol:20:3:1", "savgol:19:4 detrend savgol:4:2:1"])
@pytest.mark.parametrize("starts", [(), (20,)])
def test_steps_match_scipy(backend, steps, starts):
    X = create_spectra()[0]
    X.flags.writeable = False
    matrix = create_transformed(X, backend, steps.split(), starts)
    expected = apply_steps(X, steps.split(), starts)
    assert_close(read_rows(matrix), expected)
    shift, R, offset = expected[0], X[:3] - 2, np.arange(3.0)
    scores = matrix.project(*map(backend.upload, (shift, R, offset)))
    assert_close(backend.download(scores), (expected - shift) @ R.T + offset)


@pytest.mark.parametrize("steps", PIPELINES)
def test_steps_use_the_observed_cells(backend, steps):
    X = create_spectra(missing=0.03)[0]
    X[1, 30:32] = X[2, 30:33] = X[3, 30:40] = X[4, 19:21] = X[5, -1] = X[6, 0] = np.nan
    matrix = create_transformed(X, backend, steps.split(), (20,), allow_missing=True)
    assert_close(read_rows(matrix.materialize()), apply_steps(X, steps.split(), (20,)))


@pytest.mark.parametrize(
    "convert",
    [np.asfortranarray, np.float32, lambda X: (100 * X).astype(np.int16), lambda X: X[::-1, ::2]],
)
def test_products_see_transformed_rows_of_any_layout(backend, convert):
    X, Y = create_spectra(80)
    X, steps = convert(X), ["snv", "savgol:7:2:1"]
    matrix, Z, m = create_transformed(X, backend, steps), apply_steps(X, steps), X.shape[1]
    Y, shifts, t = backend.upload(Y), backend.xp.zeros((2, m + 1)), backend.xp.empty(80)
    for _ in range(2):
        groups = [slice(0, 30), np.arange(30, 80, 3)]
        G = backend.download(matrix.compute_gram(Y, None, shifts, groups))
        assert_close(G[:, :m, :m], [Z[rows].T @ Z[rows] for rows in groups])
        sums = matrix.sweep(shifts[0, :m], backend.upload(Z[0].copy()), t)
        assert_close(backend.download(sums)[:m], Z @ Z[0] @ Z)
        K = matrix.compute_row_gram(shifts[0, :m], backend.xp.ones(m))
        assert_close(backend.download(K), Z @ Z.T)
        matrix.cache()
    assert type(matrix.replace_source(Y)) is type(matrix.materialize()) is DataMatrix


def test_msc_inside_folds_matches_r(backend, shared):
    expected = json.loads((shared / "r-more" / "msc_gasoline.json").read_text())
    data = np.loadtxt(shared / "gasoline.csv", delimiter=",", skiprows=1)
    matrix, y = create_transformed(data[:, :-1], backend, "msc"), data[:, -1]
    assert_close(matrix.preprocessing.references[0], expected["reference"])
    assert_close(read_rows(matrix)[:3], expected["corrected_first3"])
    is_training = np.arange(60) >= 6
    learned = learn_references(matrix.raw, matrix.preprocessing, is_training * 1.0, Communicator())
    Z = read_rows(transform_matrix(matrix.raw, learned))
    predictions = gpu_ppls.fit(Z[6:], y[6:], 7, device="cpu").predict(Z[:6])
    assert_close(predictions, np.array(expected["cv_predictions"])[:6, 6], 1e-9)


@pytest.mark.parametrize("allow_missing", [False, True])
@pytest.mark.parametrize(
    ("steps", "columns", "value", "message"),
    [
        ("snv savgol:7:2:1", slice(None), 0.1, "'snv' .* row 17, .* flat"),
        ("savgol:15:4:1 snv", slice(None), 0.1, "'snv' .* row 17, .* flat"),
        ("detrend normalize", slice(None), np.linspace(1, 2, 70), "'normalize' .* row 17, .* norm"),
        ("normalize", slice(None), 0, "'normalize' .* row 17, .* norm is 0"),
        ("msc", slice(None), 0.3, "'msc' .* row 17, .* slope"),
        ("absorbance savgol:5:2", 69, 0, "row 17, column 69 is 0, .*'absorbance'"),
        ("absorbance snv", 9, -2, "row 17, column 9 is -2, .*'absorbance'"),
        ("savgol:5:2 snv", 1, np.inf, "row 17, column 1 is infinite"),
        ("snv", slice(None), np.arange(70) * 1e-160, "'snv' .* row 17, .* too small"),
        ("snv", 5, 1e200, "'snv' .* row 17, .* overflow"),
    ],
)
def test_a_row_that_fails_is_named(backend, steps, columns, value, message, allow_missing):
    X = create_spectra()[0]
    X[17, columns] = value
    matrix = create_transformed(X, backend, steps.split(), allow_missing=allow_missing)
    with pytest.raises(InputError, match=message):
        matrix.materialize()
    with pytest.raises(InputError, match=message):
        matrix.project(backend.xp.zeros(70), backend.xp.ones((2, 70)))


@pytest.mark.parametrize("steps", ["savgol:9:2 snv", "msc", "detrend msc"])
def test_nan_is_named_at_its_raw_cell(backend, steps):
    X = create_spectra()[0]
    X[11, 2] = np.nan
    with pytest.raises(InputError, match="X at row 11, column 2 is NaN"):
        create_transformed(X, backend, steps.split()).materialize()


def test_a_projection_refuses_missing_cells(backend):
    matrix = create_transformed(create_spectra(missing=0.1)[0], backend, "snv", allow_missing=True)
    with pytest.raises(InputError, match="is NaN"):
        matrix.project(backend.xp.zeros(70), backend.xp.ones((2, 70)))


def test_a_large_offset_is_not_mistaken_for_a_flat_row(backend):
    X = create_spectra()[0] + 1e8
    assert_close(
        read_rows(create_transformed(X, backend, "snv")), apply_steps(X - 1e8, "snv"), 1e-6
    )


def test_msc_refuses_a_flat_reference(backend):
    X = create_spectra()[0]
    with pytest.raises(InputError, match="mean of the training rows is flat"):
        create_transformed(X - X.mean(axis=0), backend, "msc")


def test_msc_needs_its_reference(backend):
    with pytest.raises(InputError, match=r"reference of shape \(70,\)"):
        transform_matrix(create_matrix(create_spectra()[0], backend), Preprocessing(("msc",)))


def test_steps_are_normalized():
    assert parse_steps([" SNV", "savgol:015:2", "detrend"]) == ("snv", "savgol:15:2:0", "detrend:1")
    assert (parse_steps("msc"), parse_steps(None)) == (("msc",), ())
    assert [Preprocessing((step,)).is_learned for step in ("msc", "snv")] == [True, False]


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ("smooth", "unknown .* 'smooth': .*savgol:WINDOW:ORDER:DERIVATIVE"),
        ([3], "unknown preprocessing step 3"),
        (True, "list of steps"),
        ({"snv", "msc"}, "in order"),
        ("snv:1", "without parameters"),
        ("savgol:15", "must be written savgol:WINDOW"),
        ("savgol:15:-2", "non-negative integers"),
        ("savgol:3:3", r"WINDOW must be above ORDER \(3\)"),
        ("savgol:100001:3", "at most 1001, got 100001"),
        ("savgol:9:1:2", r"DERIVATIVE must be at most ORDER \(1\), got 2"),
        ("detrend:11", "ORDER must be at most 10"),
        (["snv"] * 33, "at most 32 steps"),
    ],
)
def test_bad_steps_are_refused(steps, message):
    with pytest.raises(InputError, match=message):
        parse_steps(steps)


@pytest.mark.parametrize(
    ("step", "starts", "m", "message"),
    [
        ("snv", (), 1, "at least 2 predictors, got 1"),
        ("savgol:15:2:1", (), 14, "at least 15 predictors, got 14"),
        ("savgol:15:2:1", (20, 30), 50, "predictors 21 to 30 form a segment of 10"),
        ("detrend:2", (47,), 50, "at least 4 adjacent predictors"),
        ("snv", (30, 20), 50, "ascending"),
        ("snv", (50,), 50, "below 50"),
    ],
)
def test_too_few_columns_are_refused(step, starts, m, message):
    with pytest.raises(InputError, match=message):
        Preprocessing((step,), starts).check_columns(m)
