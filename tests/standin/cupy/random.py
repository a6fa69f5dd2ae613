"""Random numbers made on the device."""

import numpy as np

from cupy._array import compute


class _Generator:
    def __init__(self, bit_generator):
        self._host = np.random.Generator(bit_generator)

    def standard_normal(self, size=None, dtype=np.float64):
        return compute(self._host.standard_normal, (size, dtype), {}, creates=True)


def default_rng(seed=None):
    return _Generator(np.random.PCG64(seed))
