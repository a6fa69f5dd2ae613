"""The preprocessing steps of a model: their syntax, their limits and their coefficients."""

import functools
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from gpu_ppls.backends.row_operations import MIN_DIVISOR_RATIO, Kind, RowOperation
from gpu_ppls.backends.threads import defer_interrupts, limit_new_blas_libraries
from gpu_ppls.errors import InputError
from gpu_ppls.rows import Array

MAX_STEP_COUNT, MAX_WINDOW, MAX_ORDER = 32, 1001, 10

# By name: the kind, the parameters, and the defaults of the last parameters.
_STEPS: dict[str, tuple[Kind, tuple[str, ...], tuple[int, ...]]] = {
    "snv": (Kind.SNV, (), ()),
    "msc": (Kind.MSC, (), ()),
    "savgol": (Kind.FILTER, ("WINDOW", "ORDER", "DERIVATIVE"), (0,)),
    "detrend": (Kind.DETREND, ("ORDER",), (1,)),
    "normalize": (Kind.NORMALIZE, (), ()),
    "absorbance": (Kind.ABSORBANCE, (), ()),
}


@dataclass(frozen=True)
class Preprocessing:
    """Steps that are applied to each row of X, in order.

    Attributes
    ----------
    steps : tuple of str
        As `parse_steps` returns them.
    segment_starts : tuple of int
        The ascending column indexes at which a new contiguous run of the axis begins. Filters and
        detrending never run across one.
    references : tuple of ndarray, each (m,)
        One for each "msc" step, once `learn_references` has run.
    """

    steps: tuple[str, ...]
    segment_starts: tuple[int, ...] = ()
    references: tuple[Array, ...] = ()

    @property
    def is_learned(self) -> bool:
        """Whether any step depends on the training rows, so that each fold must learn it again."""
        return "msc" in self.steps

    def get_bounds(self, m: int) -> tuple[int, ...]:
        """0, the start of each later segment, and m."""
        return (0, *(int(start) for start in self.segment_starts if start), m)

    def check_columns(self, m: int) -> None:
        """Raise an `InputError` unless every step can be applied to rows of m columns."""
        bounds = self.get_bounds(m)
        start, stop = min(pairwise(bounds), key=lambda pair: pair[1] - pair[0])
        if len(bounds) > 2 and stop <= start:
            raise InputError(f"segment_starts must be ascending column indexes below {m}")
        for step in self.steps:
            kind, parameters = _parse_step(step)[1:]
            is_local = kind in (Kind.FILTER, Kind.DETREND)
            if is_local:
                minimum = parameters[0] + (2 if kind is Kind.DETREND else 0)
            else:
                minimum = {Kind.ABSORBANCE: 1, Kind.NORMALIZE: 2, Kind.SNV: 2, Kind.MSC: 3}[kind]
            if m < minimum:
                raise InputError(
                    f"preprocessing step {step!r} needs at least {minimum} predictors, got {m}"
                )
            if is_local and stop - start < minimum:
                raise InputError(
                    f"preprocessing step {step!r} needs at least {minimum} adjacent predictors, "
                    f"but predictors {start + 1} to {stop} form a segment of {stop - start}: "
                    "extend that range or remove it"
                )

    def create_operations(self, m: int) -> list[RowOperation]:
        """The steps with their coefficients, for rows of m columns."""
        self.check_columns(m)
        shapes = [np.shape(reference) for reference in self.references]
        if shapes != [(m,)] * self.steps.count("msc"):
            raise InputError(f"each 'msc' step needs a reference of shape ({m},), got {shapes}")
        references, operations = iter(self.references), []
        for step in self.steps:
            kind, parameters = _parse_step(step)[1:]
            if kind is Kind.FILTER:
                operations.append(_create_filter(*parameters))
            elif kind is Kind.DETREND:
                operations.append(_create_detrending(parameters[0], self.get_bounds(m)))
            elif kind is Kind.MSC:
                mean = float((reference := np.asarray(next(references), float)).mean())
                operations.append(RowOperation(kind, reference[None] - mean, mean))
            elif kind is Kind.ABSORBANCE:
                operations.append(RowOperation(kind, parameter=-1 / math.log(10)))
            else:
                operations.append(RowOperation(kind))
        return operations


def parse_steps(steps: str | Iterable[str] | None) -> tuple[str, ...]:
    """Validate preprocessing steps, and return them in lower case with all their parameters.

    Parameters
    ----------
    steps : str, iterable of str or None
        One step, several in order, or none.

    Returns
    -------
    tuple of str
        For example ``("snv", "savgol:15:2:0")`` from ``["SNV", "savgol:15:2"]``.
    """
    if steps is None:
        return ()
    if isinstance(steps, set | frozenset | dict | bytes) or not isinstance(steps, Iterable):
        raise InputError(f"preprocess must be a list of steps in order, got {steps!r:.60}")
    parsed = [_parse_step(step) for step in ([steps] if isinstance(steps, str) else steps)]
    if len(parsed) > MAX_STEP_COUNT:
        raise InputError(f"preprocess must have at most {MAX_STEP_COUNT} steps, got {len(parsed)}")
    return tuple(":".join([name, *map(str, parameters)]) for name, _, parameters in parsed)


def _format_usage(name: str) -> str:
    return ":".join([name, *_STEPS[name][1]])


def _parse_step(step: object) -> tuple[str, Kind, tuple[int, ...]]:
    name, *fields = [field.strip() for field in str(step).lower().split(":")]
    if not isinstance(step, str) or name not in _STEPS:
        choices = ", ".join(map(_format_usage, _STEPS))
        raise InputError(f"unknown preprocessing step {step!r:.60}: the steps are {choices}")
    kind, names, defaults = _STEPS[name]
    omitted, prefix = len(names) - len(fields), f"preprocessing step {str(step)!r:.60}"
    if not 0 <= omitted <= len(defaults) or not all(re.fullmatch("[0-9]{1,9}", f) for f in fields):
        detail = "with non-negative integers" if names else "without parameters"
        raise InputError(f"{prefix} must be written {_format_usage(name)}, {detail}")
    parameters = (*map(int, fields), *defaults[len(defaults) - omitted :])
    values = dict(zip(names, parameters, strict=True))
    order = values.get("ORDER", 0)
    if order > MAX_ORDER:
        raise InputError(f"{prefix}: ORDER must be at most {MAX_ORDER}, got {order}")
    if not order < (window := values.get("WINDOW", MAX_WINDOW)) <= MAX_WINDOW:
        raise InputError(
            f"{prefix}: WINDOW must be above ORDER ({order}) and at most {MAX_WINDOW}, got {window}"
        )
    if (derivative := values.get("DERIVATIVE", 0)) > order:
        raise InputError(f"{prefix}: DERIVATIVE must be at most ORDER ({order}), got {derivative}")
    return name, kind, parameters


@functools.lru_cache(16)
def _create_filter(window: int, order: int, derivative: int) -> RowOperation:
    """SciPy's filter is linear, so its response to an identity matrix holds every coefficient."""
    with defer_interrupts():
        from scipy.signal import savgol_filter
    limit_new_blas_libraries()  # SciPy has its own
    size = window // 2 * 2 + 1
    matrix = np.ascontiguousarray(savgol_filter(np.eye(size), window, order, derivative, axis=0))
    # The coefficients' own error, which shows on a constant row, may exceed that of the sums.
    error = abs(matrix.sum(axis=1) - (derivative == 0)).max()
    gain = max(abs(matrix[size // 2]).sum(), 4 * error / MIN_DIVISOR_RATIO)
    return RowOperation(Kind.FILTER, matrix, float(gain))


@functools.lru_cache(4)
def _create_detrending(order: int, bounds: tuple[int, ...]) -> RowOperation:
    bases = [
        np.linalg.qr(np.polynomial.legendre.legvander(np.linspace(-1, 1, stop - start), order))[0]
        for start, stop in pairwise(bounds)
    ]
    return RowOperation(Kind.DETREND, np.ascontiguousarray(np.vstack(bases).T))
