from types import SimpleNamespace

import pandas as pd
import pytest

from gpu_ppls.cli import main
from tests.launching import cli
from tests.reference import regression


@pytest.fixture
def run(tmp_path, monkeypatch, capfd):
    """Run a command line in this process, in an empty directory."""
    monkeypatch.chdir(tmp_path)

    def run(line, status=0):
        found = main(line.split())
        out, err = capfd.readouterr()
        assert found == status, err
        return SimpleNamespace(out=out, err=err)

    return run


@pytest.fixture
def table(tmp_path):
    """data.csv: an id, six predictors and two responses."""
    X, Y = regression(0, n=40, m=6, l=2)
    frame = pd.DataFrame(X, columns=list("abcdef")).assign(fat=Y[:, 0], water=Y[:, 1])
    frame.insert(0, "id", [f"s{row}" for row in range(40)])
    frame.to_csv(tmp_path / "data.csv", index=False)
    return SimpleNamespace(frame=frame, X=X, Y=Y)


@pytest.fixture(params=[1, 3], ids=["1 rank", "3 ranks"])
def run_on_ranks(request, run, tmp_path):
    """As `run`, and again under mpiexec."""

    def run_with_mpi(line, status=0):
        process = cli(*line.split(), ranks=request.param, cwd=tmp_path)
        assert process.returncode == status, process.stderr
        return SimpleNamespace(out=process.stdout, err=process.stderr)

    return run if request.param == 1 else run_with_mpi
