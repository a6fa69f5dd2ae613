"""`fit_batches` equals one fit on all rows, in memory that does not grow with them."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import gpu_ppls
from tests.reference import Textbook, regression, relative_error


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("l", [1, 40])
def test_batches_of_any_size_with_a_drifting_mean(device, l):
    X, Y = regression(0, n=7000, m=6, l=l)
    X += 1e7 + np.linspace(0, 20, 7000)[:, None]
    batches = [(X[rows], Y[rows]) for rows in np.split(np.arange(7000), [1, 1, 9, 3000, 4900])]
    model = gpu_ppls.fit_batches(batches, 4, scale="xy", device=device)
    assert relative_error(model.coefficients(), Textbook(X, Y, 4, "xy").coefficients(4)) < 1e-8
    assert model.n_samples == 7000
    assert_allclose(model.limits(), gpu_ppls.fit(X, Y, 4, scale="xy").limits(), rtol=0.05)


def test_frames_are_matched_by_name_and_preprocessed():
    X, y = regression(1)
    frame = pd.DataFrame(X, columns=list("abcdefgh"))
    batches = [(frame[:25], y[:25]), (frame.iloc[25:, ::-1], y[25:])]
    model, expected = (
        gpu_ppls.fit_batches(batches, 3, preprocess="snv"),
        gpu_ppls.fit(frame, y, 3, preprocess="snv"),
    )
    assert_allclose(model.predict(frame), expected.predict(frame))
    assert_allclose(model.limits(), expected.limits())


def test_the_first_names_apply_to_later_batches():
    X, Y = regression(1, l=2)
    frame, responses = (
        pd.DataFrame(X, columns=list("abcdefgh")),
        pd.DataFrame(Y, columns=["u", "v"]),
    )
    batches = [(X[:9], Y[:9]), (frame[9:25], responses[9:25])]
    batches.append((frame.iloc[25:, ::-1], responses.iloc[25:, ::-1]))
    assert_allclose(
        gpu_ppls.fit_batches(batches, 3).coefficients(), gpu_ppls.fit(X, Y, 3).coefficients()
    )
    with pytest.raises(gpu_ppls.InputError, match="batch 3: y lacks the columns 'v'"):
        gpu_ppls.fit_batches([*batches, (frame, responses[["u"]])], 3)


def test_memory_does_not_grow_with_the_rows():
    def measure_peak(batch_count):
        rng, buffer = np.random.default_rng(0), np.empty((500, 21))
        batches = ((rng.random(out=buffer)[:, 1:], buffer[:, 0]) for _ in range(batch_count))
        tracemalloc.start()
        gpu_ppls.fit_batches(batches, 3)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak

    assert measure_peak(320) < 1.3 * measure_peak(40)


def test_inexact_factors_are_refused_and_the_exact_ones_kept():
    x = np.linspace(0, 1, 200)
    X, y = x[:, None] ** np.arange(1, 11), np.sin(9 * x)
    with pytest.raises(gpu_ppls.AccuracyError, match=r"only \d of 10 factors exactly") as caught:
        gpu_ppls.fit_batches([(X[:90], y[:90]), (X[90:], y[90:])], 10)
    model = caught.value.model
    expected = Textbook(X, y, 10).coefficients(model.n_components)
    assert relative_error(model.coefficients(), expected) < 1e-7


X, y = regression(2)


@pytest.mark.parametrize(
    ("batches", "options", "message"),
    [
        ([], {}, "X has no rows"),
        ([(X, y, 0 * y)], {}, "every row of every batch has a sample_weight of 0"),
        ([X], {}, r"batch 0 must be \(X, y\)"),
        ([(X, y), (X[:, :3], y)], {}, "batch 1: X and y have 3 and 1 columns"),
        ([(X, y), (X * np.nan, y)], {}, "batch 1: X at row 0, column 0 is NaN"),
        ([(X, y)], {"preprocess": ["msc"]}, "'msc' needs a second read"),
        ([(X, y)], {"method": "stream"}, "needs a second read"),
    ],
)
def test_bad_batches(batches, options, message):
    with pytest.raises(gpu_ppls.InputError, match=message):
        gpu_ppls.fit_batches(batches, 2, **options)
