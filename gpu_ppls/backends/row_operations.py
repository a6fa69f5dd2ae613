"""Operations that transform each row on its own, as array expressions for NumPy and CuPy.

A row that an operation cannot handle becomes non-finite, so that the sums of a pass detect it and
a GPU need not synchronize.
"""

from collections.abc import Sequence
from enum import IntEnum
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from gpu_ppls.backends.device import Device
from gpu_ppls.rows import Array, iterate_slices

# A divisor below this fraction of the magnitude of the row's raw values is their rounding error.
MIN_DIVISOR_RATIO = 1e-12
MIN_SPREAD = 1e-150  # of a row's values: below it their squares underflow

_MIN_BAND_WIDTH = 16  # BLAS is slow on narrower blocks


class Kind(IntEnum):
    ABSORBANCE = 0
    NORMALIZE = 1
    SNV = 2
    MSC = 3
    DETREND = 4
    FILTER = 5


DIVIDING_KINDS = (Kind.NORMALIZE, Kind.SNV, Kind.MSC)


class RowOperation(NamedTuple):
    """One step. `constants` is a float64 host matrix, whose content depends on `kind`.

    MSC: (1, m), the centred reference. DETREND: (order + 1, m), orthonormal within each segment.
    FILTER: (2h + 1, 2h + 1), whose row h gives an interior output from its 2h + 1 neighbours, and
    whose other rows give the first and last h outputs of a segment from its first and last inputs.

    `parameter` is MSC's mean of the reference, FILTER's gain on rounding errors, and ABSORBANCE's
    factor on the natural logarithm.
    """

    kind: Kind
    constants: Array = np.zeros((0, 0))
    parameter: float = 0.0


class RowTransform:
    """A sequence of operations on one device. `bounds` are 0, the segment starts, and m."""

    def __init__(
        self, operations: Sequence[RowOperation], bounds: Sequence[int], device: Device
    ) -> None:
        self.operations, self.bounds, self.device = operations, bounds, device
        self.has_division = any(operation.kind in DIVIDING_KINDS for operation in operations)
        self._segments = [slice(start, stop) for start, stop in pairwise(bounds)]
        self._constants = [device.upload(operation.constants) for operation in operations]
        self._bands = {
            index: device.upload(_create_band(operation.constants))
            for index, operation in enumerate(operations)
            if operation.kind is Kind.FILTER
        }

    def encode(self) -> tuple[Array, Array, Array]:
        """The operations as host arrays for a fused kernel: a program, its values, and `bounds`.

        A row of the program is a kind, the offset of its values, and the height of its constants.
        An operation's values are its parameter and then its constants.
        """
        values = [np.append(each.parameter, each.constants) for each in self.operations]
        offsets = np.cumsum([0, *map(len, values)])
        program = [
            (operation.kind, offset, len(operation.constants))
            for operation, offset in zip(self.operations, offsets, strict=False)
        ]
        return np.array(program, np.int64), np.concatenate(values), np.array(self.bounds, np.int64)

    def apply(self, X: Array, out: Array) -> None:
        """Write the transformed rows of X, of any dtype and layout, to C-ordered float64 `out`."""
        for rows in iterate_slices(0, len(X), self.device.tile_elements // X.shape[1]):
            out[rows] = X[rows]
            self._apply_in_place(out[rows], None)

    def apply_observed(self, X: Array, out: Array) -> None:
        """As `apply`, where a NaN is a missing cell. A row that fails becomes infinite."""
        xp = self.device.xp
        for rows in iterate_slices(0, len(X), self.device.tile_elements // X.shape[1]):
            out[rows] = X[rows]
            is_missing = xp.isnan(Z := out[rows])
            xp.copyto(Z, 0, where=is_missing)
            self._apply_in_place(Z, mask := (~is_missing).astype(np.float64))
            has_failed = ~xp.isfinite(Z).all(axis=1)
            xp.copyto(Z, np.nan, where=mask == 0)
            Z[has_failed] = np.inf

    @np.errstate(all="ignore")
    def _apply_in_place(self, Z: Array, mask: Array | None) -> None:
        """`mask` is 1 in observed cells and 0 in the others, where Z is 0."""
        xp, sum_squares, m = self.device.xp, self.device.kernels.sum_squares, Z.shape[1]
        count = m if mask is None else mask.sum(axis=1)
        magnitude = xp.sqrt(sum_squares(Z) / count) if self.has_division else 0.0
        for index, (kind, _, parameter) in enumerate(self.operations):
            if kind is Kind.ABSORBANCE:
                xp.log(Z if mask is None else Z + (1 - mask), out=Z)  # twice as fast as log10
                Z *= parameter
                magnitude = 1 + xp.sqrt(sum_squares(Z) / count) if self.has_division else 0.0
            elif kind is Kind.DETREND:
                self._detrend(Z, self._constants[index], mask)
            elif kind is Kind.FILTER:
                self._filter(Z, index, mask)
                count = m if mask is None else mask.sum(axis=1)
                magnitude = magnitude * parameter
            else:
                magnitude = self._standardize(Z, index, mask, count, magnitude)

    def _standardize(
        self, Z: Array, index: int, mask: Array | None, count: Array | int, magnitude: Array | float
    ) -> Array:
        """Apply a dividing operation, and return the rows' new magnitudes."""
        xp, sum_squares = self.device.xp, self.device.kernels.sum_squares
        kind, _, offset = self.operations[index]
        if kind is not Kind.NORMALIZE:
            mean = (Z.dot(xp.ones(Z.shape[1])) / count)[:, None]
            Z -= mean if mask is None else mean * mask
        if kind is Kind.MSC:
            reference = self._constants[index]
            if mask is not None:
                own_mean = (mask.dot(reference[0]) / count)[:, None]
                reference, offset = (reference - own_mean) * mask, (offset + own_mean) * mask
            squares = sum_squares(reference)
            divisor = Z.dot(self._constants[index][0]) / squares
            spread = abs(divisor) * xp.sqrt(squares / count)
        else:
            squares = sum_squares(Z)
            spread = xp.sqrt(squares / count)
            # The norm of a row with missing cells is extrapolated to all m.
            divisor = spread * Z.shape[1] ** 0.5
            divisor = xp.sqrt(squares / (count - 1)) if kind is Kind.SNV else divisor
        gain = xp.where(spread > MIN_DIVISOR_RATIO * magnitude + MIN_SPREAD, 1 / divisor, np.nan)
        Z *= gain[:, None]
        if kind is Kind.MSC:
            Z += offset
        scaled: Array = magnitude * abs(gain) + abs(self.operations[index].parameter)
        return scaled

    def _detrend(self, Z: Array, basis: Array, mask: Array | None) -> None:
        xp, size = self.device.xp, len(basis)
        for segment in self._segments:
            part, B = Z[:, segment], basis[:, segment]
            if mask is None:
                part -= part.dot(B.T).dot(B)
                continue
            M = mask[:, segment]
            # A polynomial through so few cells leaves no residual, so they become missing too.
            is_determined = (M.sum(axis=1) > size)[:, None]
            M *= is_determined
            part *= M
            # QR for each row, by Gram-Schmidt: the normal equations are too ill-conditioned.
            directions: list[Array] = []
            for vector in B:
                V = M * vector
                for D in directions * 2:
                    V -= (V * D).sum(axis=1, keepdims=True) * D
                V /= xp.where(is_determined, xp.sqrt((V * V).sum(axis=1, keepdims=True)), 1)
                part -= (part * V).sum(axis=1, keepdims=True) * V
                directions.append(V)

    def _filter(self, Z: Array, index: int, mask: Array | None) -> None:
        xp, matrix, band = self.device.xp, self._constants[index], self._bands[index]
        if mask is None:
            self._convolve(Z, matrix, band)
            return
        # The banded product would spread a failed row's infinities to its neighbours.
        has_failed = ~xp.isfinite(Z).all(axis=1)
        Z[has_failed] = 0
        unknown = self._interpolate_gaps(Z, mask, len(matrix) // 2)
        self._convolve(Z, matrix, band)
        if len(unknown):  # an output is missing if its window has such a cell
            counts, window = xp.zeros(Z.shape), np.ones(matrix.shape)
            counts.reshape(-1)[unknown] = 1
            self._convolve(counts, *map(self.device.upload, (window, _create_band(window))))
            mask *= counts == 0
        Z *= mask
        Z[has_failed] = np.inf

    def _interpolate_gaps(self, Z: Array, mask: Array, max_length: int) -> Array:
        """Fill short runs of missing cells inside a segment. Return the others' flat indexes."""
        xp, values, m = self.device.xp, Z.reshape(-1), Z.shape[1]
        missing, bounds = xp.flatnonzero(mask == 0), self.device.upload(np.array(self.bounds))
        # Within a run, every cell has the same number of observed cells before it.
        run = missing - xp.arange(len(missing))
        left = run + xp.searchsorted(run, run) - 1
        right = run + xp.searchsorted(run, run, side="right")
        segment, row_start = xp.searchsorted(bounds, missing % m, side="right"), missing // m * m
        is_inside = (left >= row_start + bounds[segment - 1]) & (
            right < row_start + bounds[segment]
        )
        is_filled = is_inside & (right - left - 1 <= max_length)
        cells, left, right = missing[is_filled], left[is_filled], right[is_filled]
        slopes = (values[right] - values[left]) / (right - left)
        values[cells] = values[left] + slopes * (cells - left)
        unknown: Array = missing[~is_filled]
        return unknown

    def _convolve(self, Z: Array, matrix: Array, band: Array) -> None:
        """Filter all rows as one long vector, and then replace the outputs at segment ends."""
        xp, half, width = self.device.xp, len(matrix) // 2, band.shape[1]
        padded = xp.empty((-(-Z.size // width) + 1) * width)
        padded[:half], padded[half + Z.size :] = 0, 0
        source = padded[half : half + Z.size].reshape(Z.shape)
        source[...] = Z
        blocks = padded.reshape(-1, width)
        parts = (blocks[:-1].dot(band[:width]), blocks[1:].dot(band[width:]))
        xp.add(*(part.reshape(-1)[: Z.size].reshape(Z.shape) for part in parts), out=Z)
        for start, stop in pairwise(self.bounds):
            # An even window is one shorter than `matrix`, and a segment may be as short.
            size = min(len(matrix), stop - start)
            first, last = matrix[:half, :size], matrix[half + 1 :, len(matrix) - size :]
            Z[:, start : start + half] = source[:, start : start + size].dot(first.T)
            Z[:, stop - half : stop] = source[:, stop - size : stop].dot(last.T)


def _create_band(matrix: Array) -> Array:
    """(2b, b): the Toeplitz matrix that gives b interior outputs of a filter from 2b inputs."""
    width = max(len(matrix) - 1, _MIN_BAND_WIDTH)
    band, columns = np.zeros((2 * width, width)), np.arange(width)
    band[np.arange(len(matrix))[:, None] + columns, columns] = matrix[len(matrix) // 2, :, None]
    return band


def fold_linear_operation(operation: RowOperation, bounds: Sequence[int], R: Array) -> Array:
    """R F, on the host, where F is a filter or a detrending: (R F) x equals R (F x)."""
    folded, matrix = np.zeros(R.shape), operation.constants
    for start, stop in pairwise(bounds):
        part, out = R[:, start:stop], folded[:, start:stop]
        if operation.kind is Kind.DETREND:
            out[...] = part - part @ matrix[:, start:stop].T @ matrix[:, start:stop]
            continue
        half, length = len(matrix) // 2, stop - start
        size = min(len(matrix), length)
        if length > 2 * half:
            for vector, target in zip(part, out, strict=True):
                target[:] = np.convolve(vector[half : length - half], matrix[half])
        out[:, :size] += part[:, :half] @ matrix[:half, :size]
        out[:, -size:] += part[:, length - half :] @ matrix[half + 1 :, -size:]
    return folded
