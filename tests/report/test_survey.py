"""The optional parts of a survey."""

from dataclasses import asdict, replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_equal

import gpu_ppls
from gpu_ppls.model import Classifier, load_model
from gpu_ppls.model.evaluation import attach_test_rows
from gpu_ppls.model.survey import create_survey
from tests.launching import python
from tests.report.models import (
    create_classifier,
    create_shard,
    create_validated_model,
    evaluate_rows,
    fit_with_survey,
    generate_data,
)


def test_many_responses_keep_the_first_that_vary():
    X, Y = generate_data(l=40)
    Y[:, :20] = 3
    model = fit_with_survey(X, Y)
    assert_equal(model.survey.response_indexes, np.arange(20, 36))
    assert_equal(model.survey.measured, Y[:, 20:36])
    assert_allclose(model.survey.fitted, model.predict(X)[:, 20:36])


def test_wide_spectra_are_bounded_and_keep_their_peaks():
    X, Y = generate_data(n=8, m=30_000)
    raw = 2 * X
    raw[3, 12_345], raw[3, 12_346], raw[4, :5000] = 99, np.nan, np.nan
    solution, shard = gpu_ppls.fit(X, Y, 2).solution, create_shard(X, Y)
    survey = create_survey(shard, solution, None, False, raw=create_shard(raw, Y).X)
    for spectra, source in ((survey.raw_spectra, raw), (survey.preprocessed_spectra, X)):
        assert spectra.values.shape == (8, 512)
        assert_equal(spectra.values, np.take_along_axis(source, spectra.columns, 1))
        assert_equal(np.nanmax(spectra.values, axis=1), np.nanmax(source, axis=1))
        assert_equal(np.nanmin(spectra.values, axis=1), np.nanmin(source, axis=1))
    assert create_survey(shard, solution, None, False).raw_spectra is None


def test_rows_with_missing_cells_are_scored_from_the_observed_ones():
    X, Y = generate_data(n=3000)
    solution = gpu_ppls.fit(X, Y, 1).solution
    X[:, 3], X[2345, 9] = np.nan, 500
    survey = create_survey(create_shard(X, Y), solution, None, True, has_missing=True)
    rows = [int(label.split()[1]) for label in survey.labels]
    Z, w = np.delete(X[rows] - solution.x_mean, 3, axis=1), np.delete(solution.W[0], 3)
    assert 2345 in rows
    assert_allclose(survey.scores[:, 0], Z @ w / (w @ w))


def test_a_validation_set_gives_the_held_out_rows():
    X, Y = generate_data(l=2)
    model, validation_set = gpu_ppls.fit(X[:50], Y[:50], 3), (create_shard(X[50:], Y[50:]), None)
    shard = create_shard(X[:50], Y[:50])
    survey = create_survey(shard, model.solution, None, True, validation_set=validation_set)
    assert_equal(survey.held_out.measured, Y[50:])
    assert_allclose(survey.held_out.predicted, model.predict(X[50:]))


@pytest.mark.parametrize("kind", ["regression", "classes"])
def test_every_part_survives_the_file(tmp_path, kind):
    if kind == "classes":
        model, X, labels = create_classifier()
        evaluation = evaluate_rows(model, X, metrics=Classifier(model).compute_metrics(X, labels))
    else:
        X, Y = generate_data(l=20)
        model = create_validated_model(X, Y, np.where(X > 3, np.nan, X))
        Y[5, 1] = np.nan
        evaluation = evaluate_rows(model, X, Y)
        evaluation.accuracy.metrics["rpd"][:2] = np.inf, np.nan
    model = attach_test_rows(model, evaluation)
    model.save(tmp_path / "m.npz")
    assert_equal(asdict(load_model(tmp_path / "m.npz").survey), asdict(model.survey))
    assert attach_test_rows(replace(model, survey=None), evaluation).survey is None


def test_surveys_and_evaluations_do_not_depend_on_the_ranks_or_the_device():
    process = python("-m", "mpi4py", "-m", "tests.report.program", ranks=3)
    assert process.stdout.count("equal") == 3, process.stderr
