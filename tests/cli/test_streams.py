"""Standard streams that are redirected, closed or full."""

import os
import subprocess
import sys

import pytest

import gpu_ppls
from tests.launching import ROOT

PREDICT = "gpu_ppls predict data.model.npz data.csv"


@pytest.fixture
def run_shell(run, table, tmp_path):
    run("fit data.csv -y fat -k 2")

    def run_script(script, unbuffered=""):
        command = ["bash", "-c", f'gpu_ppls() {{ "$0" -m gpu_ppls "$@"; }}; {script}']
        env = os.environ | {"PYTHONPATH": str(ROOT), "PYTHONUNBUFFERED": unbuffered}
        return subprocess.run(
            [*command, sys.executable], env=env, capture_output=True, text=True, timeout=60
        )

    return run_script


@pytest.mark.parametrize("unbuffered", ["", "1"])
@pytest.mark.parametrize("command", [f"{PREDICT} --diagnostics", "gpu_ppls fit --help"])
def test_a_short_write_is_an_error(run_shell, command, unbuffered):
    done = run_shell(f"ulimit -f 1; {command} > out", unbuffered)
    assert done.returncode == 1
    assert done.stderr == "gpu-ppls: error: cannot write standard output: File too large\n"


@pytest.mark.parametrize(
    ("suffix", "status", "message"),
    [
        (">&-", 1, "cannot write standard output: it is closed"),
        ("-o /dev/stdout >&-", 2, "cannot write /dev/stdout: Bad file descriptor"),
        ("-o out.csv >&-", 0, "wrote 40 rows"),
        ("-o /dev/full", 1, "cannot write /dev/full: No space left"),
        ("-o /dev/stdout >> data.csv", 2, "would replace the input"),
    ],
)
def test_an_unusable_stream_gives_one_line(run_shell, suffix, status, message):
    done = run_shell(f"{PREDICT} {suffix}")
    [line] = done.stderr.splitlines()
    assert done.returncode == status and message in line


@pytest.mark.parametrize("redirection", ["2>&-", "2>/dev/full"])
def test_unusable_stderr_leaves_the_results_intact(run, run_shell, redirection):
    done = run_shell(f"{PREDICT} -o /dev/stdout {redirection}")
    assert (done.returncode, done.stdout) == (0, run("predict data.model.npz data.csv").out)


@pytest.mark.parametrize(
    "script",
    [
        "echo before > log; {} -o /dev/stdout >> log; echo after >> log",
        "ln -s /dev/fd/3 link; echo before > log; {} -o link 3>> log; echo after >> log",
        "(echo before; {} -o /proc/self/fd/1; echo after) > log",
    ],
)
def test_a_descriptor_keeps_earlier_content(run, run_shell, tmp_path, script):
    run_shell(script.format(PREDICT))
    expected = run("predict data.model.npz data.csv").out
    assert (tmp_path / "log").read_text() == f"before\n{expected}after\n"


def test_a_model_is_whole_in_append_mode(run_shell, tmp_path):
    assert run_shell("gpu_ppls fit data.csv -y fat -k 3 -o /dev/fd/3 3>> m").returncode == 0
    assert gpu_ppls.load(tmp_path / "m").n_components == 3
