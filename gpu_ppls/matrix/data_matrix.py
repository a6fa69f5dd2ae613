"""`DataMatrix`: X on a device, and every product that fitting and prediction take with it."""

import copy
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Self

import numpy as np

from gpu_ppls.backends.device import Block, BlockFunction, Device
from gpu_ppls.backends.kernels import ScoreFunction, get_min_rows, get_slices
from gpu_ppls.matrix.inputs import LocationFormatter, check_finite
from gpu_ppls.progress import ProgressCallback, annotate, ignore_progress
from gpu_ppls.rows import Array, IndexedRows, RowSource, iterate_slices, shift_slice, sum_in_place

PANEL_WIDTH = 4  # times n: with fewer columns at a time, adding up Z Z' costs too much

_CHECK_INTERVAL = 16  # blocks between checks for NaN, each of which synchronizes a GPU
_MAX_DIRECT_ELEMENTS = 1 << 17

# Local rows: a range, or an ascending index on the host.
type Rows = slice | Array


class DataMatrix:
    """The n×m predictors of one rank. Z is X less a shift, and is never stored whole.

    Vectors are float64 on `device`. A pass calls `poll`, which may raise, between blocks.
    """

    needs_shift = True  # false if the products that take a batch expect X's shift to be zero

    def __init__(
        self,
        source: RowSource,
        device: Device,
        format_location: LocationFormatter,
        poll: Callable[[], None] = lambda: None,
        advance: ProgressCallback = ignore_progress,
    ) -> None:
        self._source, self.device, self._format_location = source, device, format_location
        self._poll, self._advance = poll, advance
        self._small_copy: tuple[Array, Array] | None = None  # a shift, and X less it

    @property
    def shape(self) -> tuple[int, ...]:
        return self._source.shape

    @property
    def cache_bytes(self) -> int:
        """The device memory that `cache` would take."""
        return self.device.get_cache_bytes(self._source)

    @property
    def layout(self) -> tuple[np.dtype[Any], bool] | None:
        """The dtype and whether rows are contiguous, if X is an array of the device's type."""
        X = self._source
        return (
            (X.dtype, X.strides[1] == X.itemsize) if isinstance(X, self.device.xp.ndarray) else None
        )

    def report_progress(self, fraction: float) -> None:
        self._poll()
        self._advance(fraction)

    def cache(self) -> None:
        """Keep X in the device's memory."""
        self._source = self.device.cache_matrix(self._source, self.report_progress)

    def replace_source(self, source: RowSource) -> Self:
        """Other values on the same device."""
        other = copy.copy(self)
        other._source, other._small_copy = source, None
        return other

    @classmethod
    def wrap(cls, other: "DataMatrix") -> Self:
        """An instance of this class over the same values."""
        return cls(other._source, other.device, other._format_location, other._poll, other._advance)

    def renumber_rows(self, rows: Array) -> Self:
        """The same values, which error messages take to be these local rows."""
        other, format_location = copy.copy(self), self._format_location
        other._format_location = lambda row, column: format_location(int(rows[row]), column)
        return other

    def detach(self) -> Self:
        """The same values for one of several threads, which reports no progress."""
        other = copy.copy(self)
        other.device, other._poll = self.device.get_worker(), lambda: None
        other._advance = ignore_progress
        return other

    def get_array(self) -> Array:
        """The values themselves, if they are an array."""
        return self._source[:]

    def download_columns(self, columns: slice) -> Array:
        """Some columns of an array, on the host and in their own dtype."""
        return self.device.download(self.get_array()[:, columns])

    def get_view(self, rows: slice, column_count: int) -> Self:
        """Some rows and the first columns of an array."""
        return self.replace_source(self._source[rows][:, :column_count])

    def take_rows(self, rows: Array) -> Array:
        """A float64 copy of a few rows, on the device."""
        X, device = self._source, self.device
        if isinstance(X, np.ndarray):
            return device.upload(np.asarray(X[rows], dtype=np.float64))
        if isinstance(X, device.xp.ndarray) and not self.cache_bytes:
            taken: Array = X.take(device.upload(rows), axis=0) if X.flags.c_contiguous else X[rows]
            return taken.astype(np.float64, copy=False)
        unique, inverse = np.unique(rows, return_inverse=True)
        edges = [0, *(np.flatnonzero(np.diff(unique) > 1) + 1), len(unique)]
        runs = [
            device.upload(X[int(unique[start]) : int(unique[stop - 1]) + 1])
            for start, stop in itertools.pairwise(edges)
            if stop > start
        ]
        joined: Array = device.xp.concatenate([device.xp.empty((0, X.shape[1])), *runs])
        return joined[device.upload(inverse)]

    def check_finite(self) -> None:
        """Raise an error that names the first NaN or infinity, if there is one."""
        device, m = self.device, self.shape[1]

        def find_first(blocks: Iterable[Block]) -> tuple[int, Array] | None:
            for rows, X in blocks:
                for part in iterate_slices(0, len(X), device.tile_elements // m):
                    if not device.xp.isfinite(X[part]).all():
                        return rows.start + part.start, device.download(X[part])
            return None

        for first_row, tile in filter(None, self._map_blocks(find_first)):
            check_finite(tile, self._format_location, first_row)

    def compute_gram(
        self, Y: Array, weights: Array | None, shifts: Array, groups: Sequence[Rows]
    ) -> Array:
        """For each group, the weighted Z'Z, where a row of Z is (x - shift, y - shift, 1).

        Raises FloatingPointError if a sum is not finite.
        """
        width = shifts.shape[1] + 1
        add_block = functools.partial(self._add_gram, Y, weights, shifts, groups)
        (G,) = self._accumulate(add_block, (len(groups), width, width))
        self._symmetrize(G)
        return G

    def compute_column_sums(
        self,
        Y: Array,
        weights: Array | None,
        shifts: Array,
        groups: Sequence[Rows],
        with_gram: bool = False,
    ) -> list[Array]:
        """As `compute_gram`: Z's sums, products with Y and squares; then Y's sums and squares.

        `with_gram` adds, from the same read, `compute_gram`'s result for the first response.
        """
        device, xp, m, l = self.device, self.device.xp, self.shape[1], Y.shape[1]
        height = max(device.tile_elements // (1 + l), get_min_rows(1 + l))
        shapes = [(len(groups), l + 2, m), (len(groups), 2, l)]
        if with_gram:
            shapes.append((len(groups), m + 2, m + 2))
            first = (xp.ascontiguousarray(Y[:, :1]), weights, shifts[:, : m + 1].copy(), groups)

        def add_block(block: Block, x_sums: Array, y_sums: Array, G: Array | None = None) -> Array:
            if G is not None:
                self._add_gram(*first, block, G)
            for group, rows, X in self._split_block(block, groups, height):
                U = xp.empty((X.shape[0], 1 + l))
                U[:, 0] = 1 if weights is None else weights[rows]
                F = xp.subtract(Y[rows], shifts[group, m:], out=U[:, 1:])
                y_sums[group, 0] += U[:, 0] @ F
                y_sums[group, 1] += U[:, 0] @ (F * F)
                if weights is not None:
                    F *= weights[rows][:, None]
                device.kernels.add_column_sums(X, shifts[group, :m], U, x_sums[group])
            squares: Array = xp.concatenate([x_sums[:, -1], y_sums[:, 1]], axis=1)
            return squares

        sums = self._accumulate(add_block, *shapes)
        if with_gram:
            self._symmetrize(sums[2])
        return sums

    def compute_weighted_sums(
        self, shift: Array, W: Array, get_vectors: Callable[[slice], Array], shape: tuple[int, ...]
    ) -> list[Array]:
        """U'Z, where `get_vectors` gives a range of U's rows; then the squares of Z under each of
        W's columns, as `Kernels.add_weighted_squares` makes them in this `shape`.
        """
        device, count = self.device, get_vectors(slice(0, 0)).shape[1]
        height = max(device.tile_elements // count, get_min_rows(count))

        def add_block(block: Block, products: Array, squares: Array) -> Array:
            rows, X = block
            for part in iterate_slices(0, len(X), height):
                own = shift_slice(part, rows.start)
                device.kernels.add_products(X[part], shift, get_vectors(own), products)
                device.kernels.add_weighted_squares(X[part], shift, W[own], squares)
            return squares

        return self._accumulate(add_block, (count, self.shape[1]), shape)

    def compute_row_gram(self, shift: Array, gain: Array) -> Array:
        """Z Z', with Z scaled by `gain`, from one pass over the columns of an array."""
        xp, (n, m), is_scaled = self.device.xp, self.shape, bool((gain != 1).any())
        width = max(self.device.tile_elements // n, PANEL_WIDTH * n)

        def sum_blocks(blocks: Iterable[Block]) -> Array:
            K: Array = xp.zeros((n, n))
            buffer = xp.empty(n * min(width, m))
            for columns, transposed in blocks:
                for part in iterate_slices(0, len(transposed), width):
                    X = transposed[part].T
                    Z = xp.subtract(X, shift[columns][part], out=buffer[: X.size].reshape(X.shape))
                    if is_scaled:
                        Z *= gain[columns][part]
                    K += Z @ Z.T
            return K

        transposed = self.replace_source(self._source[:].T)
        return sum_in_place(transposed._map_blocks(sum_blocks, 8 * n * (2 * n + width)))

    def project(self, shift: Array, R: Array, offset: Array | None = None) -> Array:
        """Z R' + offset. A NaN or infinity in X is an error."""
        xp = self.device.xp
        T: Array = xp.empty((self.shape[0], len(R)))

        def fill(blocks: Iterable[Block]) -> bool:
            is_finite = len(R) > 0
            for rows, X in blocks if len(R) else ():
                self.device.kernels.project(X, shift, R, scores := T[rows])
                if offset is not None:
                    scores += offset
                is_finite = is_finite and bool(xp.isfinite(scores[:, -1]).all())
            return is_finite

        if not all(self._map_blocks(fill)):
            self.check_finite()
        return T

    def back_project(self, shift: Array, U: Array) -> Array:
        """U'Z."""

        def sum_blocks(blocks: Iterable[Block]) -> Array:
            sums: Array = self.device.xp.zeros((U.shape[1], self.shape[1]))
            for rows, X in blocks if U.shape[1] else ():
                self.device.kernels.add_products(X, shift, U[rows], sums)
            return sums

        return sum_in_place(self._map_blocks(sum_blocks, 8 * U.shape[1] * self.shape[1]))

    def map_scores[T](
        self,
        groups: Sequence[Rows],
        shifts: Array,
        R: Array,
        gains: Array,
        row_elements: int,
        function: Callable[[Iterator[tuple[int, Rows, Array]]], T],
    ) -> list[T]:
        """Call `function` once per worker with pieces of the groups: the index, rows and Z R'.

        Each group has its own shift, R and gain of Z. `function` needs `row_elements` of memory
        for each row.
        """
        device, height = self.device, max(self.device.tile_elements // row_elements, 16)

        def iterate_scores(blocks: Iterable[Block]) -> Iterator[tuple[int, Rows, Array]]:
            scaled_R, last_group = device.xp.empty(R.shape[1:]), None
            for block in blocks:
                for group, rows, X in self._split_block(block, groups, height):
                    if group != last_group:
                        device.xp.multiply(R[last_group := group], gains[group], out=scaled_R)
                    T = device.xp.empty((X.shape[0], R.shape[1]))
                    device.kernels.project(X, shifts[group], scaled_R, T)
                    yield group, rows, T

        return self._map_blocks(lambda blocks: function(iterate_scores(blocks)))

    def map_residuals[T](
        self, model: Sequence[Array], function: Callable[[Iterator[tuple[slice, Array, Array]]], T]
    ) -> list[T]:
        """Call `function` once per worker with ranges of rows, their scores and their Q residuals.

        `model` is the shift, gain, R and P of `Kernels.compute_residuals`.
        """
        device, (shift, gain, R, P) = self.device, model

        def iterate_parts(blocks: Iterable[Block]) -> Iterator[tuple[slice, Array, Array]]:
            for rows, X in blocks:
                for part in iterate_slices(0, len(X), device.tile_elements // (len(R) + 1)):
                    T = device.xp.empty((part.stop - part.start, len(R)))
                    squares = device.kernels.compute_residuals(X[part], shift, gain, R, P, T)
                    yield shift_slice(part, rows.start), T, squares

        return self._map_blocks(lambda blocks: function(iterate_parts(blocks)))

    def sweep(
        self,
        shift: Array,
        r: Array,
        t: Array,
        f: Array | None = None,
        weights: Array | None = None,
        u: Array | None = None,
        out: "DataMatrix | None" = None,
        is_near_zero: bool = False,
    ) -> Array:
        """`Kernels.sweep` over all rows, or `sweep_near_zero` where `is_near_zero` allows it."""
        device, kernels, (n, m) = self.device, self.device.kernels, self.shape
        if not n or (out is None and n * m <= device.small_elements and self.layout):
            if not self._small_copy or self._small_copy[0] is not shift:  # once, not in each pass
                X = device.upload(self._source[0:n])
                self._small_copy = shift, device.xp.subtract(X, shift, dtype=np.float64)
            sums: Array = device.xp.zeros(2 * m + 1)
            t[:] = kernels.sweep_tile(self._small_copy[1], r, sums, f, weights)
            return sums

        def sweep_block(rows: slice, X: Array) -> Array:
            if is_near_zero and f is None and out is None:
                return kernels.sweep_near_zero(X, shift, r, t[rows], *get_slices(rows, weights))
            own_f, own_weights, own_u = get_slices(rows, f, weights, u)
            own_out = None if out is None else out._source[rows]
            return kernels.sweep(X, shift, r, t[rows], own_f, own_weights, own_u, own_out)

        return self._sum_round(lambda blocks: sum_in_place(itertools.starmap(sweep_block, blocks)))

    def sweep_batch(
        self, shift: Array, R: Array, weigh: Callable[[slice, Array, Array], Array]
    ) -> Array:
        """U'Z, flattened, where U = weigh(rows, Z R', totals); then the (2, len(R)) totals."""

        def sum_blocks(blocks: Iterable[Block]) -> Array:
            sums: Array = self.device.xp.zeros(R.size + 2 * len(R))
            products, totals = sums[: R.size].reshape(R.shape), sums[R.size :].reshape(2, -1)

            def bind_block(start: int) -> ScoreFunction:
                return lambda rows, T: weigh(shift_slice(rows, start), T, totals)

            for rows, X in blocks:
                self.device.kernels.sweep_batch(X, shift, R, bind_block(rows.start), products)
            return sums

        return self._sum_round(sum_blocks)

    def _map_blocks[T](self, function: BlockFunction[T], scratch_bytes: int = 0) -> list[T]:
        return self.device.map_blocks(self._source, function, self.report_progress, scratch_bytes)

    def _sum_round(self, function: BlockFunction[Array]) -> Array:
        """One pass among many, which is not the phase's progress."""
        with annotate("local work"):
            return sum_in_place(
                self.device.map_blocks(self._source, function, lambda _: self._poll())
            )

    def _add_gram(
        self,
        Y: Array,
        weights: Array | None,
        shifts: Array,
        groups: Sequence[Rows],
        block: Block,
        G: Array,
    ) -> Array:
        add_gram = self.device.kernels.add_gram
        for group, rows, X in self._split_block(block, groups, len(block[1])):
            add_gram(G[group], X, Y[rows], shifts[group], *get_slices(rows, weights))
        return G.diagonal(axis1=1, axis2=2)

    def _symmetrize(self, G: Array) -> None:
        symmetrize = self.device.kernels.symmetrize
        self.device.map_ranges(lambda groups: list(map(symmetrize, G[groups])), len(G), G[0].size)

    def _accumulate(self, add_block: Callable[..., Array], *shapes: tuple[int, ...]) -> list[Array]:
        """Sums of these shapes over all blocks. `add_block` returns the sums of squares so far."""
        xp = self.device.xp

        def sum_blocks(blocks: Iterable[Block]) -> list[Array]:
            sums, squares = [xp.zeros(shape) for shape in shapes], None
            for number, block in enumerate(blocks, 1):
                squares = add_block(block, *sums)
                if number % _CHECK_INTERVAL == 0 and not xp.isfinite(squares).all():
                    break
            if squares is not None and not xp.isfinite(squares).all():
                raise FloatingPointError
            return sums

        by_worker = self._map_blocks(sum_blocks, 8 * sum(map(math.prod, shapes)))
        return [self._sum_workers(parts) for parts in zip(*by_worker, strict=True)]

    def _sum_workers(self, parts: Sequence[Array]) -> Array:
        """The sum of the workers' arrays, in the first."""
        if len(parts) > 1:
            flat, size = [part.reshape(-1) for part in parts], parts[0].size
            self.device.map_ranges(lambda own: sum_in_place(A[own] for A in flat), size, len(parts))
        return parts[0]

    def _split_block(
        self, block: Block, groups: Sequence[Rows], height: int
    ) -> Iterator[tuple[int, Rows, RowSource]]:
        """The block in pieces of one group each: the group's index, local rows, and those of X."""
        rows, X = block
        for index, group in enumerate(groups):
            if isinstance(group, slice):
                start, stop = max(group.start, rows.start), min(group.stop, rows.stop)
                for part in iterate_slices(start, stop, height):
                    yield index, part, X[shift_slice(part, -rows.start)]
                continue
            start, stop = np.searchsorted(group, (rows.start, rows.stop)).tolist()
            for part in iterate_slices(start, stop, height):
                members = self.device.upload(group[part])
                yield (
                    index,
                    members,
                    IndexedRows(X, members - rows.start if rows.start else members),
                )


def project_directly(X: Any, shift: Array, R: Array) -> Array | None:
    """Z R' if X is a finite host matrix so small that setting up a pass would take longer."""
    is_plain = type(X) is np.ndarray and X.shape[1:] == shift.shape and X.dtype.char in "fd"
    if not (is_plain and X.size <= _MAX_DIRECT_ELEMENTS and len(R)):
        return None
    with np.errstate(invalid="ignore", over="ignore"):
        T: Array = (X - shift).dot(R.T)
        return T if math.isfinite(np.add.reduce(T, axis=None)) else None
