"""Ends that the ranks cannot agree on: each must still end the whole job."""

import os
import signal
import time

import numpy as np
import psutil
import pytest

from tests.cluster.batch import table
from tests.launching import finish, start

FIT = "fit x.npy --y-file y.npy --cpu -k 5 --method stream -o model.npz"


@pytest.fixture
def job(tmp_path):
    """Runs a job to its end, which must be non-zero and leave the files as they were."""
    X, y = table(60, 3000)  # so wide that MPI cannot send a message before it is asked for
    np.save(tmp_path / "x.npy", X)
    np.save(tmp_path / "y.npy", y)
    (tmp_path / "model.npz").write_text("earlier")

    def run(failing_rank, step, line=FIT, send=None):
        arguments = ("-m", "tests.cluster.stalling", failing_rank, step, *line.split())
        process = start(*arguments, ranks=2, cwd=tmp_path, preexec_fn=_enable_interrupts)
        ranks = []
        if send and (stalled := _wait_for_pid(tmp_path / "pid", process)):
            ranks = psutil.Process(process.pid).children(recursive=True)
            send(process.pid, stalled)
        done = finish(process, timeout=60)
        assert done.returncode != 0
        assert not [rank for rank in ranks if _is_running(rank)]
        assert (tmp_path / "model.npz").read_text() == "earlier"
        assert {path.name for path in tmp_path.iterdir()} == {"x.npy", "y.npy", "model.npz"}
        return done

    return run


def _enable_interrupts():
    """A shell starts its background jobs with Ctrl-C ignored."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def _wait_for_pid(path, process):
    for _ in range(2400):
        if path.exists():
            pid = int(path.read_text())
            path.unlink()
            return pid
        if process.poll() is not None:
            break
        time.sleep(0.05)
    pytest.fail(f"the rank never came to its step: {finish(process, timeout=1)}")


def _is_running(process):
    try:
        for _ in range(200):
            if process.status() == psutil.STATUS_ZOMBIE:
                return False
            time.sleep(0.05)
        process.kill()
    except psutil.NoSuchProcess:
        return False
    return True


def send_interrupt(launcher, stalled):
    os.kill(launcher, signal.SIGINT)


@pytest.mark.parametrize("failing_rank", [0, 1])
def test_a_killed_rank_ends_the_job(job, failing_rank):
    done = job(failing_rank, "round", send=lambda _, stalled: os.kill(stalled, signal.SIGKILL))
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize(("failing_rank", "step"), [(0, "round"), (1, "round"), (0, "save")])
def test_control_c_ends_the_job(job, failing_rank, step):
    done = job(failing_rank, step, send=send_interrupt)
    assert done.stderr.count("gpu-ppls: interrupted") == 1
    assert "Traceback" not in done.stderr


def test_control_c_ends_a_script(job):
    assert "KeyboardInterrupt" in job(1, "round", "api", send=send_interrupt).stderr


def test_a_failure_inside_an_exchange_ends_the_job(job):
    assert job(1, "exchange").stderr.count("rank 1: an exchange failed") == 1


def test_a_bug_is_shown_with_its_rank(job):
    assert "RuntimeError: the GPU fell off the bus\non rank 1\n" in job(1, "bug").stderr
