"""The report's sample of rows is a second file beside the model."""

import json
import os
from pathlib import Path

import numpy as np
import pytest

from gpu_ppls.model.serialization import get_survey_path
from tests.cli.spectra import BASE, assert_rejected

FIT = "fit data.csv -y fat --cv 3 -k 2"


@pytest.fixture(autouse=True)
def write_data(tmp_path):
    BASE.rename(index="patient-{}".format).to_csv(tmp_path / "data.csv")


def test_the_model_file_holds_nothing_per_row(run_on_ranks, run):
    summary = json.loads(run_on_ranks(f"{FIT} --json").out)
    assert summary["survey_file"] == "data.model.survey.npz"
    assert b"patient" not in Path("data.model.npz").read_bytes()
    with np.load("data.model.npz") as file:
        assert not [name for name in file if len(BASE) in file[name].shape]
    assert "note" not in run("show data.model.npz --report r.html").err
    assert "patient-s30" in Path("r.html").read_text("utf-8")


@pytest.mark.parametrize("state", ["does not exist", "damaged", "from another fit"])
def test_the_report_omits_an_unusable_survey(run, state):
    run(f"{FIT} -o m.npz")
    survey = Path("m.survey.npz")
    if state == "from another fit":
        run(f"{FIT} --rows 20 -o other.npz")
        Path("other.survey.npz").replace(survey)
    elif state == "damaged":
        survey.write_bytes(survey.read_bytes()[:-40])
    else:
        survey.unlink()
    assert state in run("show m.npz --report r.html").err
    page = Path("r.html").read_text("utf-8")
    assert "patient" not in page and "VIP" in page
    assert run("predict m.npz data.csv").out.count("patient") == len(BASE)


def test_the_survey_never_replaces_an_input(run):
    np.savez("m.survey.npz", X=BASE.to_numpy())
    assert_rejected(run, "fit m.survey.npz -y 1 -o m.npz", "would replace the input m.survey.npz")


def test_a_survey_is_not_a_model(run):
    run(f"{FIT} -o m.npz")
    assert_rejected(run, "show m.survey.npz", "it is the survey file")


def test_a_pipe_has_no_survey_file(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    assert get_survey_path(tmp_path / "pipe") is None
