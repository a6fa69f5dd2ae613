"""Input files that another process changes during a command."""

import os

import numpy as np
import pytest

import gpu_ppls
from gpu_ppls.model import job
from tests.launching import python

SCRIPT = """
import os, sys
from gpu_ppls.cli import fit, main
from gpu_ppls.cli.scoring import RowScorer
from gpu_ppls.distributed.launch import get_launched_rank

def overwrite(path, content):
    status = os.stat(path)
    with open(path, "r+b") as file:
        file.seek(-800, os.SEEK_END)
        file.write(content * 800)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))

def change_before(function):
    def run(*args):
        if get_launched_rank() == 0:
            {change}
        return function(*args)
    return run

fit.fit_and_validate = change_before(fit.fit_and_validate)
RowScorer._score_rows = change_before(RowScorer._score_rows)
sys.exit(main(sys.argv[1:]))
"""
FIT = "fit x.npy --y-file y.npy -k 2 --cpu -o out"


@pytest.fixture
def run_with_change(run, tmp_path):
    X = np.random.default_rng(0).normal(size=(6000, 60))
    np.save("x.npy", X)
    np.save("y.npy", X[:, 0])

    def run_script(change, line, ranks=None):
        return python("-c", SCRIPT.format(change=change), *line.split(), ranks=ranks, cwd=tmp_path)

    return run_script


@pytest.mark.parametrize("ranks", [None, 3])
@pytest.mark.parametrize(
    "change",
    ["overwrite('x.npy', b'0')", r"overwrite('x.npy', b'\xff')", "os.truncate('x.npy', 200)"],
    ids=["other values", "NaN", "truncated"],
)
def test_a_changed_file_gives_no_model(run_with_change, tmp_path, change, ranks):
    done = run_with_change(change, FIT, ranks)
    assert done.returncode != 0 if ranks else done.returncode == 2
    assert "x.npy changed while it was being read" in done.stderr.splitlines()[0]
    assert "Traceback" not in done.stderr and not (tmp_path / "out").exists()


def test_a_changed_file_gives_no_predictions(run, run_with_change):
    run(FIT)
    done = run_with_change("overwrite('x.npy', b'0')", "predict out x.npy")
    assert (done.returncode, done.stdout) == (2, "") and "x.npy changed" in done.stderr


def test_text_may_change_once_it_is_parsed(run_with_change, table):
    assert run_with_change("os.remove('data.csv')", "fit data.csv -y fat -k 2").returncode == 0


def test_the_api_checks_a_memory_map(table, tmp_path, monkeypatch):
    np.save(path := tmp_path / "x.npy", table.X)
    os.utime(path, (0, 0))  # both writes may fall within one clock tick
    create_plan = job.create_plan
    monkeypatch.setattr(
        job, "create_plan", lambda *args: np.save(path, -table.X) or create_plan(*args)
    )
    X = np.load(path, mmap_mode="r")
    with pytest.raises(gpu_ppls.InputError, match=r"x\.npy changed"):
        gpu_ppls.fit(X, table.Y, 2)
