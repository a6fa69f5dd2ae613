"""Means and centred sums of products, for sets of rows, from one read of X.

Products are taken about a shift near the mean, and a mean is kept as that shift plus an offset:
rounding it to one number would lose the gain when it is far larger than the spread.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpu_ppls.backends.device import Device
from gpu_ppls.errors import InputError
from gpu_ppls.matrix.batch import Batch, PrefixBatch, WeightedBatch
from gpu_ppls.matrix.data_matrix import Rows
from gpu_ppls.matrix.shard import Shard
from gpu_ppls.rows import Array, iterate_slices

MAX_FEW_RESPONSES = 32

_MIN_CENTRED_FRACTION = 1e-2  # of the squares about a shared shift: with less, digits cancel
_MIN_MAGNITUDE = 1e-140
_QUANTILES = np.array([1 / 6, 1 / 2, 5 / 6])


@dataclass
class Moments:
    """Of B sets of rows. Vectors run over the m columns of X and then the l of Y."""

    weight: Array  # (B,) on the host: the sum of the row weights
    count: Array  # (B,) on the host: the rows whose weight is not zero
    shift: Array  # (B, m + l)
    offset: Array  # (B, m + l): the mean less the shift
    squares: Array  # (B, m + l)
    products: Array  # (B, m + l, m): X'X above Y'X; or (B, l, m), Y'X alone
    held_out: "Moments | None" = None  # with X'X: of the rows that each set excludes, and the rest

    @property
    def arrays(self) -> tuple[Array, Array, Array, Array]:
        """The fields that lie on a device."""
        return self.shift, self.offset, self.squares, self.products

    def download(self, device: Device) -> "Moments":
        """On the host, without `held_out`."""
        shift, offset, squares, products = device.download_all(*self.arrays)
        return Moments(self.weight, self.count, shift, offset, squares, products)

    def copy_last(self) -> "Moments":
        """The last set alone."""
        shift, offset, squares, products = (array[-1:].copy() for array in self.arrays)
        return Moments(self.weight[-1:], self.count[-1:], shift, offset, squares, products)

    @property
    def XX(self) -> Array:
        return self.products[:, : self.products.shape[2]]

    @property
    def YX(self) -> Array:
        return self.products[:, self.products.shape[2] - self.shift.shape[1] :]


def compute_moments(shard: Shard, batch: Batch, with_gram: bool) -> Moments:
    """The moments of each model's training rows over all ranks, on every rank's device."""
    if isinstance(batch, WeightedBatch):
        return _compute_weighted_moments(shard, batch, with_gram)
    if isinstance(batch, PrefixBatch):
        return compute_prefix_moments(shard, batch, with_gram, None)
    if batch.remainder is None:
        return _compute_group_moments(shard, [slice(0, shard.shape[0])], with_gram)
    groups = _compute_group_moments(shard, [*batch.held_out, batch.remainder], with_gram)
    return replace(_exclude_each(groups, shard.device), held_out=groups if with_gram else None)


def compute_prefix_moments(
    shard: Shard, batch: PrefixBatch, with_gram: bool, earlier: tuple[int, Moments] | None
) -> Moments:
    """`earlier` is a number of local rows that all models train on, and those rows' moments."""
    ends = batch.ends.tolist()
    segments = list(map(slice, [earlier[0] if earlier else 0, *ends[:-1]], ends))
    groups = _compute_group_moments(shard, segments, with_gram)
    if earlier:
        groups = _concatenate_sets(earlier[1], groups, shard.device)
    # All the unions hold the first rows, so their mean is near enough to each union's.
    first = int(np.argmax(groups.weight > 0))
    is_member, shift = (
        np.tri(len(groups.weight))[-len(ends) :],
        groups.shift[first] + groups.offset[first],
    )
    return _merge_groups(groups, is_member, shift, shard.device)


def _compute_group_moments(shard: Shard, groups: Sequence[Rows], with_gram: bool) -> Moments:
    (_, m, l), xp = shard.shape, shard.device.xp
    weight, count, shift = _compute_shifts(shard, groups)
    arguments = (shard.Y, shard.weights, shift, groups)
    is_joint = with_gram and l <= MAX_FEW_RESPONSES  # Y'Y is then a small waste
    with _locate_bad_values(shard):
        raw = (
            [shard.X.compute_gram(*arguments)]
            if is_joint
            else shard.X.compute_column_sums(*arguments, with_gram)
        )
    for array in raw:
        shard.comm.allreduce_sum(array)
    if is_joint:
        G = raw[0]
        sums = (G[:, -1, :-1], G.diagonal(axis1=1, axis2=2)[:, :-1], G[:, :-1, :m])
    else:
        ends = (xp.concatenate([part[:, row] for part in raw[:2]], axis=1) for row in (0, -1))
        YX = raw[0][:, 1:-1]
        products = xp.concatenate([raw[2][:, :m, :m], YX], axis=1) if with_gram else YX
        sums = (next(ends), next(ends), products)
    return _centre_sums(weight, count, shift, *sums, shard.device)


@contextmanager
def _locate_bad_values(shard: Shard) -> Iterator[None]:
    try:
        yield
    except FloatingPointError:
        shard.raise_value_error()


def _compute_weighted_moments(shard: Shard, batch: WeightedBatch, with_gram: bool) -> Moments:
    """All models' sums are matrix products with their weights, about one shift."""
    (n, m, l), device, xp, B = shard.shape, shard.device, shard.device.xp, len(batch.models)

    def compute_alone(index: int) -> Moments:
        return _compute_group_moments(batch.select_model(shard, index), [slice(0, n)], with_gram)

    if B == 1:
        return compute_alone(0)
    shift = _compute_shifts(shard, [slice(0, n)])[2][0]
    if not shard.X.needs_shift:
        shift[:m] = 0
    weights = (
        batch.counts if shard.host_weights is None else batch.counts * shard.host_weights[:, None]
    )
    W, A = device.upload(weights), weights.shape[1]
    F = batch.get_responses(shard) - shift[m:]

    def get_vectors(rows: slice) -> Array:
        U: Array = xp.empty((rows.stop - rows.start, A + B * l))
        U[:, :A], U[:, A:] = W[rows], (W[rows, :, None] * F[rows]).reshape(len(U), B * l)
        return U

    with _locate_bad_values(shard):
        shape = (A, m, m) if with_gram else (A, m)
        products, XX = shard.X.compute_weighted_sums(shift[:m], W, get_vectors, shape)
    columns = F.reshape(n, F.shape[1] * l)
    y_sums = xp.stack([W.T @ columns, W.T @ (columns * columns)]).reshape(2, B, l)
    if not xp.isfinite(y_sums).all():
        shard.raise_value_error()
    for array in (products, XX, y_sums):
        shard.comm.allreduce_sum(array)
    tallies = shard.comm.allgather((weights.sum(axis=0), np.count_nonzero(weights, axis=0)))
    weight, count = np.broadcast_to(np.sum(tallies, axis=0), (2, B)).copy()

    shifts, sums, squares = xp.empty((3, B, m + l))
    shifts[:], sums[:, :m], sums[:, m:], squares[:, m:] = shift, products[:A], y_sums[0], y_sums[1]
    squares[:, :m] = XX.diagonal(0, 1, 2) if with_gram else XX
    YX = products[A:].reshape(B, l, m)
    products = xp.concatenate([xp.broadcast_to(XX, (B, m, m)), YX], axis=1) if with_gram else YX
    moments = _centre_sums(weight, count, shifts, sums, squares, products, device)
    # As when a model lacks the only rows in which some column varies.
    is_cancelled = xp.any(moments.squares < _MIN_CENTRED_FRACTION * squares, axis=1)
    for index in np.flatnonzero(device.download(is_cancelled)).tolist():
        for array, own in zip(moments.arrays, compute_alone(index).arrays, strict=True):
            array[index] = own[0]
    return moments


def _centre_sums(
    weight: Array,
    count: Array,
    shift: Array,
    sums: Array,
    squares: Array,
    products: Array,
    device: Device,
) -> Moments:
    """From sums about `shift`."""
    xp, (_, height, m) = device.xp, products.shape
    offset = sums / device.upload(np.where(weight > 0, weight, 1)[:, None])
    centred = xp.empty(products.shape)

    def centre(sets: slice) -> None:
        xp.multiply(offset[sets, -height:, None], sums[sets, None, :m], out=centred[sets])
        xp.subtract(products[sets], centred[sets], out=centred[sets])

    device.map_ranges(centre, len(products), height * m)
    return Moments(weight, count, shift, offset, xp.maximum(squares - offset * sums, 0), centred)


def _exclude_each(groups: Moments, device: Device) -> Moments:
    """For each group but the last, the union of all the others.

    The unions share the median of three groups' shifts, which no one group can move. A group
    so heavy that it is two of the three needs another shift for the union that excludes it.
    """
    is_member = 1 - np.eye(len(groups.weight))[:-1]

    def merge(members: Array, picks: Array) -> Moments:
        a, b, c = (groups.shift[pick] for pick in picks.tolist())
        return _merge_groups(groups, members, _compute_median(a, b, c, device.xp), device)

    moments = merge(is_member, picks := _pick_three(groups.weight))
    heavy = int(picks[1])
    if np.count_nonzero(picks == heavy) > 1 and heavy < len(is_member):
        own = merge(is_member[heavy : heavy + 1], _pick_three(groups.weight * is_member[heavy]))
        for array, replacement in zip(moments.arrays, own.arrays, strict=True):
            array[heavy] = replacement[0]
    return moments


def _merge_groups(groups: Moments, is_member: Array, shift: Array, device: Device) -> Moments:
    """The unions of the groups that each row of `is_member` marks. `shift` is near their means."""
    xp, (group_count, height, m) = device.xp, groups.products.shape
    distance = (groups.shift - shift) + groups.offset
    weight, count = is_member @ groups.weight, is_member @ groups.count
    mask, member_weights = device.upload(is_member), device.upload(is_member * groups.weight)
    sums = member_weights @ distance
    offset = sums / device.upload(np.where(weight > 0, weight, 1)[:, None])
    scatter = xp.maximum(member_weights @ (distance * distance) - sums * offset, 0)
    squares, products = mask @ groups.squares + scatter, xp.empty((len(mask), height, m))

    def sum_groups(part: slice) -> None:
        flat = groups.products.reshape(group_count, -1)
        xp.matmul(mask, flat[:, part], out=products.reshape(len(mask), -1)[:, part])

    def add_scatter(part: slice) -> None:
        """Of the groups' means about each union's. Centring one side of the product is enough."""
        step = device.tile_elements // (height * max(group_count, m))
        for unions in iterate_slices(part.start, part.stop, step):
            deviations = distance[:, -height:].T - offset[unions, -height:, None]
            weighted = (deviations * member_weights[unions, None]).reshape(-1, group_count)
            products[unions] += (weighted @ distance[:, :m]).reshape(-1, height, m)

    device.map_ranges(sum_groups, height * m, len(mask))
    device.map_ranges(add_scatter, len(mask), height * m)
    return Moments(
        weight, count, xp.broadcast_to(shift, squares.shape).copy(), offset, squares, products
    )


def _concatenate_sets(first: Moments, second: Moments, device: Device) -> Moments:
    shift, offset, squares, products = map(
        device.xp.concatenate, zip(first.arrays, second.arrays, strict=True)
    )
    weight, count = np.append(first.weight, second.weight), np.append(first.count, second.count)
    return Moments(weight, count, shift, offset, squares, products)


def merge_moments(first: Moments, second: Moments, device: Device) -> Moments:
    """The union of two single sets of rows, about the mean of the heavier."""
    groups = _concatenate_sets(first, second, device)
    mean = (groups.shift + groups.offset)[int(groups.weight.argmax())]
    return _merge_groups(groups, np.ones((1, 2)), mean, device)


def merge_over_ranks(own: Moments | None, shard: Shard) -> Moments:
    """Collective: the union of each rank's set of rows, if it has one. All are on the host."""
    comm, (_, m, l) = shard.comm, shard.shape
    if own and comm.size == 1:
        return own
    if not own:
        shift, offset, squares = np.zeros((3, 1, m + l))
        own = Moments(np.zeros(1), np.zeros(1), shift, offset, squares, np.zeros((1, m + l, m)))
    weights, counts, shifts = zip(*comm.allgather((own.weight, own.count, own.shift)), strict=True)
    shift = shifts[np.argmax(weights)]
    distance = (own.shift - shift) + own.offset
    sums = distance * own.weight
    raw = (
        sums,
        own.squares + sums * distance,
        own.products + sums[:, :, None] * distance[:, None, :m],
    )
    for array in raw:
        comm.allreduce_sum(array)
    return _centre_sums(np.sum(weights, 0), np.sum(counts, 0), shift, *raw, shard.device)


def _pick_three(weights: Array) -> Array:
    """Three indexes that are spread evenly over the weight."""
    cumulative = np.cumsum(weights)
    return np.asarray(np.searchsorted(cumulative, _QUANTILES * cumulative[-1]))


def _compute_median(a: Array, b: Array, c: Array, xp: Any) -> Array:
    median: Array = xp.maximum(xp.minimum(a, b), xp.minimum(xp.maximum(a, b), c))
    return median


def _compute_shifts(shard: Shard, groups: Sequence[Rows]) -> tuple[Array, Array, Array]:
    """Each group's weight, row count and shift.

    The shift is the median of three of its rows, on the rank that holds most of it. One outlying
    row cannot move that, and a constant column becomes exact zeros.
    """
    (_, m, l), device, comm, xp = shard.shape, shard.device, shard.comm, shard.device.xp
    weight, count, picks = zip(*(_tally(rows, shard.host_weights) for rows in groups), strict=True)
    tallies = np.array(comm.allgather((weight, count)))
    totals, is_own = tallies.sum(axis=0), tallies[comm.rank, 0] > 0
    if comm.size > 1:
        is_own &= tallies[:, 0].argmax(axis=0) == comm.rank
    own = is_own.nonzero()[0]
    picked = shard.take_rows(np.array(picks)[own].T.reshape(-1))
    _check_magnitudes(shard, picked, totals.sum(axis=1).tolist())
    a, b, c = picked.reshape(3, len(own), m + l)
    shift = medians = _compute_median(a, b, c, xp)
    if len(own) < len(groups):
        shift = xp.zeros((len(groups), m + l))
        shift[device.upload(own)] = medians
    comm.allreduce_sum(shift)
    return totals[0], totals[1], shift


def _check_magnitudes(shard: Shard, picked: Array, totals: list[float]) -> None:
    """Refuse values whose weighted squares would vanish. A few rows usually settle it."""
    (n, m, _), (weight, count) = shard.shape, totals

    def find_largest(rows: Array) -> list[float]:
        if not len(rows):
            return [0, 0]
        magnitudes = shard.device.download(abs(rows).max(axis=0))
        largest: list[float] = np.maximum.reduceat(magnitudes, [0, m]).tolist()
        if not (largest[0] < np.inf and largest[1] < np.inf):
            shard.raise_value_error()
        return largest

    floor = _MIN_MAGNITUDE / min(weight / count if count else 1, 1) ** 0.5
    if min(map(max, zip(*shard.comm.allgather(find_largest(picked)), strict=True))) >= floor:
        return
    parts = (shard.take_rows(np.arange(part.start, part.stop)) for part in shard.split_rows(n, 64))
    own = np.max([[0.0, 0.0], *map(find_largest, parts)], axis=0)
    for name, largest in zip("Xy", np.max(shard.comm.allgather(own), axis=0), strict=True):
        if 0 < largest < floor:
            remedy = "rescale it, or sample_weight" if floor > _MIN_MAGNITUDE else "rescale it"
            raise InputError(f"{name} is too small to square (all below {floor:.0e}): {remedy}")


def _tally(rows: Rows, weights: Array | None) -> tuple[float, int, Array]:
    """The weight and number of these rows, and three of them spread over the weight."""
    if weights is None and isinstance(rows, slice):
        count = rows.stop - rows.start
        return float(count), count, rows.start + (_QUANTILES * count).astype(np.intp)
    index = np.arange(rows.start, rows.stop) if isinstance(rows, slice) else rows
    own = np.ones(len(index)) if weights is None else weights[rows]
    picks = index[_pick_three(own)] if len(index) else np.zeros(3, np.intp)
    return float(own.sum()), int(np.count_nonzero(own)), picks
