"""The paper's experiment, on a series made here as the Santa Fe series D was."""

import math

import numpy as np

from gpu_ppls.rows import Array

VALUES = 5340
WINDOW = 300

_DAMPING, _DRIVE, _FREQUENCY = 0.2, 0.33, 1.0  # a chaotic setting
_STEP, _STEPS_PER_VALUE = 0.125, 4


def particle_series(count: int = VALUES) -> Array:
    """The position of a damped, driven particle in a double well, read to three decimals."""

    def acceleration(time: float, x: float, v: float) -> float:
        return x - x * x * x - _DAMPING * v + _DRIVE * math.cos(_FREQUENCY * time)

    x, v, h = 0.5, 0.0, _STEP
    positions = []
    for step in range(count * _STEPS_PER_VALUE):
        # The classical Runge-Kutta step.
        time = step * h
        a1 = acceleration(time, x, v)
        a2 = acceleration(time + h / 2, x + h / 2 * v, v2 := v + h / 2 * a1)
        a3 = acceleration(time + h / 2, x + h / 2 * v2, v3 := v + h / 2 * a2)
        a4 = acceleration(time + h, x + h * v3, v4 := v + h * a3)
        x += h / 6 * (v + 2 * v2 + 2 * v3 + v4)
        v += h / 6 * (a1 + 2 * a2 + 2 * a3 + a4)
        positions.append(x)
    return np.round(positions[::_STEPS_PER_VALUE], 3)
