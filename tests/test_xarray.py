"""xarray coordinates are matched as pandas labels are."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from gpu_ppls import InputError, cross_validate, fit
from tests.reference import regression

xr = pytest.importorskip("xarray")

X, Y = regression(0, n=30, m=4, l=2)
IDS = [f"s{row}" for row in range(30)]
SPECTRA = xr.DataArray(X, {"sample": IDS, "nm": [900.0, 902.5, 905.0, 907.5]}, name="absorbance")
RESPONSES = xr.DataArray(Y, {"sample": IDS, "analyte": ["fat", "water"]})
EXPECTED = fit(X, Y, 2).predict(X)


def test_columns_are_matched_by_coordinate():
    model = fit(SPECTRA, RESPONSES, 2)
    assert (model.x_names[1], model.y_names) == ("902.5", ["fat", "water"])
    for table in (SPECTRA[:, ::-1], SPECTRA[:, ::-1].to_pandas(), xr.DataArray(X), X):
        assert_allclose(model.predict(table), EXPECTED)
    image = xr.DataArray(X.reshape(5, 6, 4), {"nm": SPECTRA.nm}, ("line", "sample", "nm"))
    assert_allclose(model.predict(image[..., ::-1]), EXPECTED.reshape(5, 6, 2))
    assert_allclose(model.compute_metrics(SPECTRA, RESPONSES[:, ::-1]).rmse, model.rmse())
    for table in (SPECTRA.assign_coords(nm=SPECTRA.nm + 1), SPECTRA[:4].T):
        with pytest.raises(InputError, match=r"X lacks the columns '900\.0'"):
            model.predict(table)


def test_rows_in_another_order_are_refused():
    reversed_ids = xr.DataArray(np.arange(30) % 5 + 1, {"sample": IDS[::-1]})
    for y, options in [
        (RESPONSES[::-1], {}),
        (pd.Series(Y[:, 0], IDS[::-1]), {}),
        (RESPONSES, {"sample_weight": reversed_ids}),
        (RESPONSES, {"groups": reversed_ids}),
    ]:
        with pytest.raises(InputError, match=r"indexes of X and \w+ differ, first at row 0"):
            cross_validate(SPECTRA, y, 2, folds=3, **options)


def test_rows_without_a_coordinate_are_paired_by_position():
    for y in (xr.DataArray(Y), pd.DataFrame(Y), Y):
        assert_allclose(fit(SPECTRA, y, 2).predict(X), EXPECTED)
