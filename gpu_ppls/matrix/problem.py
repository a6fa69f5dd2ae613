"""From moments to what the factor loop starts with: the scaling and the columns' norms."""

from dataclasses import dataclass

import numpy as np

from gpu_ppls.backends.device import Device
from gpu_ppls.errors import InputError
from gpu_ppls.matrix.moments import Moments
from gpu_ppls.rows import Array

# By scale: the powers of the standard deviation that divide X and Y. "y" is for the row space.
SCALE_POWERS = {"none": (0, 0), "x": (1, 0), "xy": (1, 1), "pareto": (0.5, 0), "y": (0, 1)}
SCALES = tuple(scale for scale in SCALE_POWERS if scale != "y")

_NEAR_ZERO_DEVIATIONS = 8


@dataclass
class Problem:
    """B regressions. Scaled X is (X - mean) * x_gain, and likewise Y."""

    device: Device  # holds these arrays and runs the factor loop
    moments: Moments
    mean: Array  # (B, m + l)
    deviation: Array  # (B, m + l): each column's divisor, 1 if it is not scaled
    x_gain: Array  # (B, 1, m), and 0 for a constant column
    q_gain: Array  # (B, 1, m): for Q, which counts a constant column only where X is not scaled
    y_gain: Array  # (B, l, 1), and 0 for a constant response
    y_unit: Array  # (B, l, 1): undoes y_gain
    x_norm: Array  # (B, 1, m), after scaling
    largest_x_norm: Array  # (B, 1, 1)
    y_norm: Array  # (B, l, 1), after scaling

    def scale_products(self) -> Array:
        """The initial S, (B, l, m)."""
        S: Array = self.moments.YX * self.x_gain
        S *= self.y_gain
        return S

    def is_near_zero(self) -> bool:
        """Whether products with the first model's X lose less than a digit if it is not shifted."""
        x_norm = self.x_norm[0, 0]
        level = abs(self.mean[0, : len(x_norm)]) * self.x_gain[0, 0]
        return bool(
            (level * (self.moments.weight[0] ** 0.5 / _NEAR_ZERO_DEVIATIONS) <= x_norm).all()
        )


def is_x_scaled(scale: str) -> bool:
    """Whether each set of training rows has its own divisors for X."""
    return SCALE_POWERS[scale][0] > 0


def get_effective_rows(weight: Array | float, count: Array | float) -> Array:
    """The n of n - 1. Weights count as repeats, unless they average below 1, as fractions do."""
    return np.maximum(weight, count)


def get_degrees_of_freedom(weight: Array | float, count: Array | float) -> Array:
    """The divisor of a variance: n - 1, in the units of the weights."""
    n = get_effective_rows(weight, count)
    return weight * np.where(n > 1, 1 - 1 / n, 1)


def standardize_moments(moments: Moments, scale: str, device: Device) -> Problem:
    """Centre and scale each set of rows on its own moments. `scale` may also be "y"."""
    xp, m = device.xp, moments.products.shape[2]
    if not moments.count.all():
        raise InputError("a fold or resample leaves no training rows whose weight is above 0")
    norm = xp.sqrt(moments.squares)
    is_varying = norm > 0
    deviation = xp.ones(norm.shape)
    if scale != "none":
        degrees_of_freedom = get_degrees_of_freedom(moments.weight, moments.count)
        x_power, y_power = SCALE_POWERS[scale]  # they are equal, or one is 0
        scaled, power = slice(0 if x_power else m, None if y_power else m), x_power or y_power
        spread = norm[:, scaled] / device.upload(np.sqrt(degrees_of_freedom)[:, None])
        deviation[:, scaled] = xp.where(
            is_varying[:, scaled], spread if power == 1 else spread**power, 1
        )
    gain = is_varying / deviation
    norm *= gain
    # One more gain for all responses keeps S near 1, so that its squares cannot overflow.
    largest = norm[:, :m].max(axis=1, keepdims=True)
    size = largest * norm[:, m:].max(axis=1, keepdims=True)
    size = xp.where(size > 0, size, 1)
    return Problem(
        device,
        moments,
        mean=moments.shift + moments.offset,
        deviation=deviation,
        x_gain=gain[:, None, :m],
        q_gain=(gain if is_x_scaled(scale) else deviation)[:, None, :m],
        y_gain=(gain[:, m:] / size)[:, :, None],
        y_unit=(deviation[:, m:] * size)[:, :, None],
        x_norm=norm[:, None, :m],
        largest_x_norm=largest[:, None],
        y_norm=(norm[:, m:] / size)[:, :, None],
    )
