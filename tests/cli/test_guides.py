"""docs/tutorial.md and docs/time-series.md run as printed, and give the stated results."""

import re
import shutil
import subprocess

import numpy as np
import pandas as pd

from tests.test_docs import blocks


def run_page(name, run):
    """Return the standard output of each `gpu-ppls` command."""
    outputs = []
    for line in "".join(blocks(name, "sh")).splitlines():
        if line.startswith("gpu-ppls "):
            outputs.append(" ".join(run(line.removeprefix("gpu-ppls ")).out.split()))
        else:
            subprocess.run(line, shell=True, check=True, timeout=30)
    return outputs


def find_value(name, output):
    return float(re.search(rf"{name} ([\d.]+)", output)[1])


def test_the_tutorial(run, shared):
    shutil.copy(shared / "tecator.csv", ".")
    assert len("".join(blocks("tutorial.md", "sh")).splitlines()) < 10
    raw, preprocessed, _, final, _, evaluated = run_page("tutorial.md", run)
    assert (find_value("Factors", raw), round(find_value("RMSECV", raw), 2)) == (14, 2.58)
    assert find_value("Factors", preprocessed) == 11
    assert round(find_value("RMSECV", preprocessed), 2) == 0.84
    ratios = pd.read_csv("diagnostics.csv").eval("Q / Q_limit_99")
    assert (ratios.idxmax() + 1, round(ratios.max(), 1)) == (44, 1.4)
    assert "171 (left out: 1 excluded)" in final
    errors = pd.read_csv("predictions.csv").fat - pd.read_csv("test.csv").fat
    rmse = np.sqrt(np.mean(errors**2))
    assert 0.8 < rmse < 1.2
    assert f"RMSEP {rmse:.5g}" in final and f"RMSEP {rmse:.5g}" in evaluated


def test_the_time_series_page(run):
    rng, steps = np.random.default_rng(0), np.arange(300)
    dates = pd.date_range("2024-01-01", periods=300)
    pd.DataFrame({"date": dates, "level": np.sin(steps / 3)}).to_csv("level.csv", index=False)
    sensors = rng.normal(size=(300, 2)) @ rng.normal(size=(2, 4)) + rng.normal(0, 0.1, (300, 4))
    plant = pd.DataFrame(sensors, pd.Index(dates, name="time"), ["AT", "AP", "AH", "TIT"])
    plant["NOX"] = plant.AT + np.roll(plant.AP, 2)
    plant[:250].to_csv("plant.csv")
    plant[250:].to_csv("today.csv")
    outputs = run_page("time-series.md", run)
    assert "forward folds" in outputs[0] and "same as the last value" in outputs[0]
    assert outputs[1].startswith("date,level 2024-10-27,")
    assert len(pd.read_csv("alarms.csv")) == len(pd.read_csv("contributions.csv")) == 50
