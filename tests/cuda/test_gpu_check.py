"""bench/gpu_check.py from end to end, on the stand-in."""

import pytest

from tests.launching import ROOT, python

SCRIPT = ROOT / "bench" / "gpu_check.py"

pytestmark = pytest.mark.usefixtures("standin")


def test_every_engine_stage_runs(tmp_path):
    ran = python(SCRIPT, "--tiny", cwd=tmp_path, timeout=300)
    assert ran.returncode == 0, ran.stdout + ran.stderr
    for expected in (
        " passed",
        "ok  deflate with DPLS",
        "ok  leave-one-out",
        "ok  stream under a memory limit",
        "ok  gram in 5 folds on 4 ranks",
        "elements in 12 columns",
        "times its floor",
        "gram             fused",
        "small_team_rows=1",
        "ikpls",
    ):
        assert expected in ran.stdout


EXPECTED_BY_GROUP = {
    "features": [
        *("splits", "forward folds", "jackknife", "permutations", "bootstrap", "fit_batches"),
        *("preprocessing", "classes", "missing cells", "lags", "prediction map", "transform_rows"),
    ],
    "jobs": ["fit of", "2 splits", "4 permutations (R²)", "4 permutations (Q²", "4 bootstraps"],
    "commands": ["--device 0", "default", "--device-per-rank"],
}


@pytest.mark.parametrize("group", EXPECTED_BY_GROUP)
def test_every_stage_of_a_group_runs(group, tmp_path):
    ran = python(SCRIPT, "--tiny", "--only", group, cwd=tmp_path, timeout=300)
    assert ran.returncode == 0, ran.stdout + ran.stderr
    for name in EXPECTED_BY_GROUP[group]:
        assert f"ok  {name}" in ran.stdout
    for constant in ("_GPU_START_SECONDS = ", "_UPLOAD_BYTES_PER_SECOND = "):
        assert (constant in ran.stdout) == (group == "commands")
    assert "SKIPPED group engine" in ran.stdout


def test_it_goes_on_after_failures_and_lists_them():
    only = ("--only", "correctness.fits", "kernels.sweeps")
    ran = python(SCRIPT, "--tiny", *only, env={"STANDIN_MEMORY": "20000"})
    summary = ran.stdout.partition("== summary")[2]
    assert ran.returncode == 1
    assert "FAILED gram 60×12 float64" in summary and "FAILED leave-one-out" in summary
    assert "FAILED kernels.sweeps" in summary


@pytest.mark.parametrize("env", [{"CUDA_VISIBLE_DEVICES": ""}, {}], ids=["no GPU", "stand-in"])
def test_no_gpu_is_a_failure(env):
    ran = python(SCRIPT, env=env)
    assert ran.returncode == 1 and ran.stderr.startswith("no GPU: ")
