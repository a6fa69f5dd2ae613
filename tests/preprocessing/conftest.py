import pytest

from gpu_ppls.backends.selection import open_device
from tests.engine.conftest import device as device


@pytest.fixture
def backend(device):
    """An active `Device` with each kind of kernels, and tiles of a few rows."""
    opened = open_device(device, 0, 2)
    with opened.activate(1):
        opened.kernels.tile_elements = 1 << 11
        yield opened
