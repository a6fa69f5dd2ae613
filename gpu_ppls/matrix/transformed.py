"""A `DataMatrix` whose rows are preprocessed as they are read, and learning MSC's references."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from gpu_ppls.backends.cpu import CpuDevice
from gpu_ppls.backends.device import Block, BlockFunction
from gpu_ppls.backends.kernels import MIN_GRAM_ROWS, Kernels
from gpu_ppls.backends.row_kernels import create_row_transform
from gpu_ppls.backends.row_operations import (
    MIN_DIVISOR_RATIO,
    MIN_SPREAD,
    Kind,
    RowTransform,
    fold_linear_operation,
)
from gpu_ppls.distributed import Communicator
from gpu_ppls.errors import InputError
from gpu_ppls.matrix.data_matrix import DataMatrix
from gpu_ppls.matrix.inputs import LocationFormatter, check_finite
from gpu_ppls.matrix.preprocessing import Preprocessing
from gpu_ppls.rows import Array, RowSource, iterate_slices, shift_slice, sum_in_place

_MAX_TILE_ELEMENTS = 1 << 20  # for an enlarged tile, which then fits the last-level cache
_MIN_TILE_ROWS = 64
_MAX_MAGNITUDE = 1e150  # above it, a row's sum of squares may overflow

_FAILURES = {
    Kind.NORMALIZE: "its norm is 0",
    Kind.SNV: "it is flat (its standard deviation is 0)",
    Kind.MSC: "its slope against the reference is 0",
}


class _TransformedRows:
    """A matrix's rows as a `RowSource`, so that no code can read the raw values by mistake."""

    def __init__(self, raw: DataMatrix, preprocessing: Preprocessing, allow_missing: bool) -> None:
        self._raw, self.shape, self.dtype = raw, raw.shape, np.dtype(np.float64)
        self.operations = preprocessing.create_operations(raw.shape[1])
        self.bounds, self._allow_missing = preprocessing.get_bounds(raw.shape[1]), allow_missing
        self._transforms: dict[Kernels, RowTransform] = {}  # the CPU may load fused kernels later

    def apply(self, X: Array, out: Array) -> None:
        device = self._raw.device
        if not (transform := self._transforms.get(device.kernels)):
            transform = create_row_transform(self.operations, self.bounds, device)
            self._transforms = {device.kernels: transform}
        (transform.apply_observed if self._allow_missing else transform.apply)(X, out)

    def take(self, rows: Array) -> Array:
        X = self._raw.take_rows(rows)
        out: Array = self._raw.device.xp.empty(X.shape)
        self.apply(X, out)
        return out

    def __getitem__(self, rows: slice, /) -> Array:
        return self.take(np.arange(*rows.indices(self.shape[0])))


class TransformedMatrix(DataMatrix):
    """`raw` after `preprocessing`. A row that a step cannot handle is reported by `check_finite`.

    With `allow_missing`, a NaN is a missing cell, and each step uses the observed ones.
    """

    def __init__(self, raw: DataMatrix, preprocessing: Preprocessing, allow_missing: bool) -> None:
        self.raw, self.preprocessing, self.allow_missing = raw, preprocessing, allow_missing
        self._rows = _TransformedRows(raw, preprocessing, allow_missing)
        super().__init__(self._rows, raw.device, raw._format_location, raw._poll, raw._advance)

    @property
    def cache_bytes(self) -> int:
        return self.raw.cache_bytes

    def cache(self) -> None:
        """Keep the raw values in the device's memory."""
        self.raw.cache()

    def replace_source(self, source: RowSource) -> DataMatrix:  # type: ignore[override]
        """Other values on the same device, which are not transformed."""
        return self.raw.replace_source(source)

    def take_rows(self, rows: Array) -> Array:
        return self._rows.take(rows)

    def materialize(self) -> DataMatrix:
        """A plain matrix over a transformed float64 copy, of 8 n m bytes on the device."""
        xp = self.device.xp
        out: Array = xp.empty(self.shape)

        def fill(blocks: Iterable[Block]) -> bool:
            invalid_count = 0
            for rows, X in self._split_blocks(blocks, self.device.tile_elements // self.shape[1]):
                self._rows.apply(X, out[rows])
                invalid_count += _find_invalid_rows(out[rows], self.allow_missing, xp).sum()
            return not invalid_count

        if not all(self.raw._map_blocks(fill)):
            self.check_finite()
        return self.replace_source(out)

    def check_finite(self) -> None:
        """Raise an error that names the first bad raw value, or row that a step cannot handle."""
        device = self.device

        def find_first(blocks: Iterable[Block]) -> list[int]:
            for rows, Z in blocks:
                is_invalid = device.download(_find_invalid_rows(Z, self.allow_missing, device.xp))
                if is_invalid.any():
                    return [rows.start + int(row) for row in np.flatnonzero(is_invalid)]
            return []

        for rows in filter(None, self._map_blocks(find_first)):
            # A filter may have spread non-finite values from the adjacent rows.
            for row in rows:
                x = device.download(self.raw.take_rows(np.array([row])))
                _check_row(x, row, self.preprocessing, self.allow_missing, self._format_location)
            raise InputError(  # the host's rounding differs, and left it just above the limit
                "preprocessing cannot be applied to the row that starts at "
                f"{self._format_location(rows[0], 0)}: it is flat within rounding error"
            )

    def compute_row_gram(self, shift: Array, gain: Array) -> Array:
        return self.materialize().compute_row_gram(shift, gain)

    def project(self, shift: Array, R: Array, offset: Array | None = None) -> Array:
        """Z R' + offset. Trailing linear steps are applied to R, and not to each row."""
        if self.allow_missing:  # a row with a missing cell has no such product
            return TransformedMatrix(self.raw, self.preprocessing, False).project(shift, R, offset)
        device, (n, m), operations = self.device, self.shape, self._rows.operations
        count = len(operations)
        while count and operations[count - 1].kind in (Kind.FILTER, Kind.DETREND):
            count -= 1
        if count == len(operations) or n <= len(R):
            return super().project(shift, R, offset)
        folded = device.download(R)
        for operation in reversed(operations[count:]):
            folded = fold_linear_operation(operation, self._rows.bounds, folded)
        prefix = replace(self.preprocessing, steps=self.preprocessing.steps[:count])
        constant = (0 if offset is None else offset) - R.dot(shift)
        matrix = transform_matrix(self.raw, prefix)
        return matrix.project(device.xp.zeros(m), device.upload(folded), constant)

    def _map_blocks[T](self, function: BlockFunction[T], scratch_bytes: int = 0) -> list[T]:
        # Tiles are larger than the sums that they are added to, or adding would dominate.
        m = self.shape[1]
        enlarged = min(scratch_bytes // (2 * m), max(_MAX_TILE_ELEMENTS // m, MIN_GRAM_ROWS))
        return self.raw._map_blocks(
            lambda blocks: function(self._iterate_tiles(blocks, enlarged)), scratch_bytes
        )

    def _sum_round(self, function: BlockFunction[Array]) -> Array:
        return self.raw._sum_round(lambda blocks: function(self._iterate_tiles(blocks)))

    def _iterate_tiles(self, blocks: Iterable[Block], min_rows: int = 1) -> Iterator[Block]:
        """The transformed rows of raw blocks, in one reused buffer."""
        xp, m = self.device.xp, self.shape[1]
        min_rows = max(min_rows, min(_MIN_TILE_ROWS, _MAX_TILE_ELEMENTS // m))
        buffer = xp.empty((0, m))
        for rows, X in self._split_blocks(blocks, max(self.device.tile_elements // m, min_rows)):
            if len(buffer) < len(X):
                buffer = xp.empty(X.shape)
            self._rows.apply(X, tile := buffer[: len(X)])
            yield rows, tile

    @staticmethod
    def _split_blocks(blocks: Iterable[Block], height: int) -> Iterator[Block]:
        for rows, X in blocks:
            for part in iterate_slices(0, len(X), height):
                yield shift_slice(part, rows.start), X[part]


def transform_matrix(
    raw: DataMatrix, preprocessing: Preprocessing, allow_missing: bool = False
) -> DataMatrix:
    """A matrix whose every product sees the preprocessed rows. Nothing is read until a pass.

    Parameters
    ----------
    raw : DataMatrix, (n, m)
        It is never modified.
    preprocessing : Preprocessing
        With its references, if it has an "msc" step.
    allow_missing : bool
        Whether a NaN is a missing cell rather than an error.

    Returns
    -------
    DataMatrix, (n, m)
        A `TransformedMatrix`, or `raw` itself if there are no steps.
    """
    return TransformedMatrix(raw, preprocessing, allow_missing) if preprocessing.steps else raw


def learn_references(
    raw: DataMatrix,
    preprocessing: Preprocessing,
    weights: Array | None,
    comm: Communicator,
    allow_missing: bool = False,
) -> Preprocessing:
    """Collective: set each "msc" step's reference to the mean of its input rows, in one pass each.

    Parameters
    ----------
    raw : DataMatrix, (n, m)
        This rank's rows.
    preprocessing : Preprocessing
        Any references that it already has are replaced.
    weights : ndarray, (n,), or None
        On the host or the device. A row of weight 0 has no influence.
    comm : Communicator
    allow_missing : bool
        Whether to average each column over its observed cells.

    Returns
    -------
    Preprocessing
    """
    preprocessing.check_columns(raw.shape[1])
    references: tuple[Array, ...] = ()
    for index, step in enumerate(preprocessing.steps):
        if step == "msc":
            prefix = Preprocessing(preprocessing.steps[:index], preprocessing.segment_starts)
            matrix = transform_matrix(raw, replace(prefix, references=references), allow_missing)
            references += (_compute_reference(matrix, weights, comm, allow_missing),)
    return replace(preprocessing, references=references)


def check_observed(matrix: DataMatrix) -> None:
    """As `check_finite`, where a NaN is a missing cell and no error."""
    is_transformed = isinstance(matrix, TransformedMatrix)
    checked = matrix if is_transformed else TransformedMatrix(matrix, Preprocessing(()), True)
    allow_missing_cells(checked).check_finite()


def allow_missing_cells(matrix: DataMatrix) -> DataMatrix:
    """The same matrix, in which the preprocessing, if there is any, uses the observed cells."""
    if isinstance(matrix, TransformedMatrix) and not matrix.allow_missing:
        return TransformedMatrix(matrix.raw, matrix.preprocessing, True)
    return matrix


def _find_invalid_rows(Z: Array, allow_missing: bool, xp: Any) -> Array:
    is_invalid: Array = xp.isinf(Z).any(axis=1) if allow_missing else ~xp.isfinite(Z).all(axis=1)
    return is_invalid


def _compute_reference(
    matrix: DataMatrix, weights: Array | None, comm: Communicator, allow_missing: bool
) -> Array:
    device, xp, (n, m) = matrix.device, matrix.device.xp, matrix.shape
    U, origin = xp.empty((n, 2)), xp.zeros(m)  # the fused loop takes two columns
    U[...] = 1 if weights is None else device.upload(weights)[:, None]

    def sum_blocks(blocks: Iterable[Block]) -> Array:
        sums: Array = xp.zeros((4, m))  # the sums twice, the squares, and the weights
        for rows, X in blocks:
            if not allow_missing:
                device.kernels.add_column_sums(X, origin, U[rows], sums[:3])
                sums[3] += U[rows, 0].sum()
                continue
            for part in iterate_slices(0, len(X), device.tile_elements // m):
                is_missing, own = xp.isnan(X[part]), U[rows][part]
                Z = xp.where(is_missing, 0, X[part])
                device.kernels.add_column_sums(Z, origin, own, sums[:3])
                sums[3] += own[:, 0].dot((~is_missing).astype(np.float64))
        return sums

    sums = sum_in_place(matrix._map_blocks(sum_blocks))
    if not xp.isfinite(sums).all():
        (check_observed if allow_missing else type(matrix).check_finite)(matrix)
        raise InputError("the weighted squares of X overflow (above 1e300): rescale the values")
    comm.allreduce_sum(sums)
    totals, _, squares, weight = device.download(sums)
    if not (is_observed := weight > 0).any():
        raise InputError("preprocessing step 'msc' has no training rows with a positive weight")
    means = totals[is_observed] / weight[is_observed]
    if not means.std() > MIN_DIVISOR_RATIO * np.sqrt(squares.sum() / weight.sum()):
        raise InputError(
            "preprocessing step 'msc' needs a reference that varies, but the mean of the "
            "training rows is flat: pass X without centring it, or use 'snv'"
        )
    # A fold's training rows may have no cell in a column, which its held-out rows do have.
    return np.asarray(np.interp(np.arange(m), np.flatnonzero(is_observed), means))


def _check_row(
    x: Array,
    row: int,
    preprocessing: Preprocessing,
    allow_missing: bool,
    format_location: LocationFormatter,
) -> None:
    """Raise an error if a raw host row, (1, m), has a bad value or a step cannot handle it."""
    check_finite(np.where(np.isnan(x), 0, x) if allow_missing else x, format_location, row)
    m, device, before = x.shape[1], CpuDevice(1), x
    operations, bounds = preprocessing.create_operations(m), preprocessing.get_bounds(m)
    for index, step in enumerate(preprocessing.steps):
        transform, after = RowTransform(operations[: index + 1], bounds, device), np.empty((1, m))
        transform.apply_observed(x, after)
        if not np.isinf(after).any():
            before = after
            continue
        kind, values, column = operations[index].kind, before[0], 0
        if kind is Kind.ABSORBANCE and (values <= 0).any():
            column = int(np.argmax(values <= 0))
            stage = f" after {preprocessing.steps[index - 1]!r}" if index else ""
            raise InputError(
                f"{format_location(row, column)} is {values[column]:g}{stage}, but preprocessing "
                "step 'absorbance' takes the logarithm, which needs values above 0"
            )
        if (count := np.count_nonzero(~np.isnan(values))) < 2:
            cause = f"it has {count} observed cells"
        elif np.nanmax(abs(x)) > _MAX_MAGNITUDE or kind not in _FAILURES:
            cause = "its values overflow"
        elif 0 < np.nanmax(abs(x)) < MIN_SPREAD / MIN_DIVISOR_RATIO:
            cause = "its values are too small to square"
        else:
            cause = _FAILURES[kind]
        raise InputError(
            f"preprocessing step {step!r} cannot be applied to the row that starts at "
            f"{format_location(row, column)}: {cause}"
        )
