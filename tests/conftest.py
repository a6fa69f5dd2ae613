import os
import subprocess
import sys
from pathlib import Path

import pytest

# Idle BLAS threads would spin, and take the cores from the other test process.
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "12")

SHARED_DATA = Path(__file__).resolve().parents[2] / "shared" / "data"
STAND_IN = Path(__file__).resolve().parent / "standin"


def _has_real_gpu():
    """Asked in another process, so that this one can still choose which `cupy` to import."""
    if str(STAND_IN) in os.environ.get("PYTHONPATH", "").split(os.pathsep):
        return False
    probe = "import cupy; from cupy import cublas; assert cupy.cuda.runtime.getDeviceCount()"
    return subprocess.run([sys.executable, "-c", probe], capture_output=True).returncode == 0


REAL_GPU = _has_real_gpu()
if not REAL_GPU:
    sys.path.insert(0, str(STAND_IN))
    os.environ["PYTHONPATH"] = os.pathsep.join(
        filter(None, [str(STAND_IN), os.environ.get("PYTHONPATH")])
    )


@pytest.fixture(scope="session")
def shared():
    """The directory of real data sets and R's results, which is not part of the project."""
    if not SHARED_DATA.is_dir():
        pytest.skip("../shared/data is absent")
    return SHARED_DATA


@pytest.fixture(scope="session")
def cupy():
    """Real CuPy where there is a GPU, else the strict stand-in."""
    import cupy

    return cupy
