"""A wheel and a git install each work in a clean environment, away from the checkout."""

import json
import shutil
import subprocess
import sys

import pytest

from tests.launching import ROOT

PACKAGE = ROOT / "gpu_ppls"


def run(*command, cwd):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stderr
    return done.stdout


def wheel(directory):
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", ".", ROOT, cwd=directory)
    return next(directory.glob("*.whl"))


def git_address(directory):
    if not (shutil.which("git") and (ROOT / ".git").exists()):
        pytest.skip("not a git checkout")
    return f"git+{ROOT.as_uri()}"


@pytest.mark.parametrize("source", [wheel, git_address])
def test_the_plain_install_runs_the_demo(tmp_path, monkeypatch, source):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    environment = tmp_path / "environment"
    run(sys.executable, "-m", "venv", "--without-pip", environment, cwd=tmp_path)
    pip = [sys.executable, "-m", "pip", "--python", environment / "bin" / "python"]
    run(*pip, "install", "--no-compile", source(tmp_path), cwd=tmp_path)

    command = environment / "bin" / "gpu-ppls"
    summary = json.loads(run(command, "fit", "--demo", "--cpu", "--json", cwd=tmp_path))
    assert (summary["n_samples"], summary["n_features"]) == (5040, 300)
    run(command, "show", "demo.model.npz", "--report", "report.html", cwd=tmp_path)
    installed = next(environment.glob("lib/*/site-packages/gpu_ppls/backends/cuda/source"))
    kernels = {path.name for path in (PACKAGE / "backends" / "cuda" / "source").iterdir()}
    assert {path.name for path in installed.iterdir()} == kernels != set()
    shutil.rmtree(environment)
