import numpy as np

from cupy._array import ndarray


def as_strided(x, shape=None, strides=None):
    return ndarray(np.lib.stride_tricks.as_strided(x._values, shape, strides), x._memory)
