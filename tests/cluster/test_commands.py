"""The command line on three ranks."""

import json

import numpy as np
import pytest

import gpu_ppls
from tests.cluster.batch import RANKS, launch, table
from tests.launching import cli

X, y = table(900)
MODEL = gpu_ppls.fit(X, y, 5, device="cpu")


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("commands")
    spoiled = X.copy()
    spoiled[700, 4] = np.nan
    cuts = np.arange(1, 150) + 700 * (np.arange(1, 150) > 140)  # one shard has most of the rows
    shards = {f"shard{number}": rows for number, rows in enumerate(np.split(X, cuts))}
    for name, array in {"x": X, "y": y, "nan": spoiled, **shards}.items():
        np.save(directory / f"{name}.npy", array)
    (directory / "short.npy").write_bytes((directory / "x.npy").read_bytes()[:-8])
    lines = [f"{a:.4f},{b:.4f},{c:.4f}" for a, b, c in X[:, :3]]
    lines[450] = "1.5,oops,2.5"
    (directory / "bad.csv").write_text("\n".join(["a,b,y", *lines]))
    (directory / "earlier.csv").write_text("earlier")
    MODEL.save(directory / "earlier.npz")
    return directory


@pytest.fixture(scope="module")
def originals(directory):
    return {path: path.read_bytes() for path in directory.iterdir()}


@pytest.fixture(scope="module")
def outcomes(directory, originals):
    return launch("tests.cluster.cli_cases", directory)


def get_root_outcome(outcomes, case, status=0):
    """Rank 0's outcome. All ranks must have this status, and the others must be silent."""
    first, *others = outcomes[case]
    assert first["status"] == status, first
    assert [(o["status"], o["out"], o["err"]) for o in others] == [(status, "", [])] * (RANKS - 1)
    return first


@pytest.mark.parametrize(
    ("case", "status", "words"),
    [
        ("bad value", 2, ["rank 2", "nan.npy", "701"]),
        ("bad text", 2, ["rank 1", "bad.csv", "452", "oops"]),
        ("short file", 2, ["short.npy is cut short"]),
        ("memory", 1, ["rank 1: out of memory"]),
        ("disk", 1, ["Input/output error on rank 2"]),
        ("usage", 2, ["rank 2", "--wrong"]),
        ("no directory", 2, ["there is no directory absent"]),
        ("over the input", 2, ["would replace the input y.npy"]),
        ("predictions over the input", 2, ["would replace the input x.npy"]),
        ("bad value to predict", 2, ["rank 2", "nan.npy", "701"]),
    ],
)
def test_an_expected_error_is_one_line(outcomes, case, status, words):
    outcome = get_root_outcome(outcomes, case, status)
    (line,) = outcome["err"]
    assert line.startswith("gpu-ppls: error: ")
    assert [word for word in words if word not in line] == []
    assert not outcome["out"]


def test_failures_leave_files_as_they_were_and_no_draft(outcomes, originals, directory):
    assert {path: path.read_bytes() for path in originals} == originals
    new = {path.name for path in directory.iterdir() if path not in originals}
    assert new == {
        "outcomes.json",
        "shards.npz",
        "shards.survey.npz",
        "GPU.npz",
        "GPU.survey.npz",
    }


def test_the_launcher_passes_on_the_line_and_the_status(directory):
    done = cli("fit", "nan.npy", "--y-file", "y.npy", "-k", 2, "--cpu", ranks=RANKS, cwd=directory)
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr.count("gpu-ppls: error: rank 2: ") == 1
    assert "Traceback" not in done.stderr


def test_many_files_are_spread_by_row_count(outcomes, directory):
    get_root_outcome(outcomes, "shards")
    assert [outcome["rows"] for outcome in outcomes["shards"]] == [300] * RANKS
    model = gpu_ppls.load(directory / "shards.npz")
    np.testing.assert_allclose(model.coefficients(), MODEL.coefficients(), atol=1e-12)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_predictions_keep_the_order_of_the_rows(outcomes, device):
    _, *lines = get_root_outcome(outcomes, f"predict on {device}")["out"].splitlines()
    np.testing.assert_allclose(np.array(lines, float), MODEL.predict(X), atol=1e-10)


def test_a_shared_cuda_gpu_is_noted_once(outcomes):
    (note,) = get_root_outcome(outcomes, "shared GPU")["err"]
    assert note.startswith("note: ranks 0, 1, 2 share the GPU ")


def test_doctor_describes_each_rank(outcomes):
    report = json.loads(get_root_outcome(outcomes, "doctor")["out"])
    assert report["ok"]
    assert report["self_test"]["error"] < 1e-12
    assert [(rank["rank"], rank["device"]) for rank in report["ranks"]] == [
        (rank, "cpu") for rank in range(RANKS)
    ]
    assert all(rank["free_memory"] and rank["threads"] and rank["mpi"] for rank in report["ranks"])


def test_doctor_warns_of_a_shared_cuda_gpu_and_of_staging(outcomes):
    report = json.loads(get_root_outcome(outcomes, "doctor on one GPU")["out"])
    causes = " ".join(problem["cause"] for problem in report["problems"])
    assert "ranks 0, 1, 2 share the GPU" in causes
    assert ("not CUDA-aware" in causes) != report["ranks"][0]["device_buffers"]


def test_doctor_fails_ranks_of_different_versions(outcomes):
    text = get_root_outcome(outcomes, "doctor with versions", 1)["out"]
    assert "error: gpu-ppls is 0.0 on rank 0 and 0.1 on rank 2\n  remedy: " in text


def test_doctor_names_the_rank_whose_cuda_kernels_fail(outcomes):
    report = json.loads(get_root_outcome(outcomes, "doctor with a broken GPU", 1)["out"])
    (error,) = [problem for problem in report["problems"] if problem["severity"] == "error"]
    assert error["ranks"] == [1]
    assert "NVRTC" in error["remedy"]
