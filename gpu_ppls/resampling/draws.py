"""Bootstrap resamples and permutations of the global rows.

Each depends only on the seed and its own number, and so not on the batches, device or ranks.
"""

import zlib
from collections.abc import Callable
from typing import Any

import numpy as np

from gpu_ppls.backends.selection import to_host
from gpu_ppls.distributed import Communicator
from gpu_ppls.errors import InputError
from gpu_ppls.matrix.batch import Batch, WeightedBatch
from gpu_ppls.matrix.shard import Shard
from gpu_ppls.resampling.folds import Folds
from gpu_ppls.resampling.splits import Splits, restrict_rows
from gpu_ppls.rows import Array, iterate_slices

_CHUNK_ELEMENTS = 1 << 14  # drawn by one generator, which takes as long to seed as 2000 draws
_MIN_ARRANGEMENTS = 10_000  # of the labels within strata: fewer would limit the smallest p-value
_MAX_RETENTION_RATIO = 1.25  # of labels that stay in their class, to that of free permutations

# From the numbers of B draws: a (B, n) array over the global rows.
type DrawFunction = Callable[[Array], Array]


def _draw_in_chunks(
    draw_chunk: Callable[[np.random.Generator, int], Array], width: int, seed: int
) -> DrawFunction:
    size = max(_CHUNK_ELEMENTS // width, 1)

    def draw(numbers: Array) -> Array:
        chunks, index = np.unique(numbers // size, return_inverse=True)
        drawn = [draw_chunk(np.random.default_rng([seed, c]), size) for c in chunks.tolist()]
        selected: Array = np.concatenate(drawn)[index * size + numbers % size]
        return selected

    return draw


def _count_draws(drawn: Array, unit_count: int) -> Array:
    """(B, unit_count): how often each row of `drawn` holds each value."""
    offsets = np.arange(len(drawn))[:, None] * unit_count
    counts = np.bincount((drawn + offsets).reshape(-1), minlength=len(drawn) * unit_count)
    return counts.reshape(len(drawn), unit_count)


def _number_units(groups: Array | None, is_used: Array) -> tuple[Array, Array, int]:
    """The used rows, the group of each, numbered from 0, and the number of groups."""
    rows = np.flatnonzero(is_used)
    if groups is None:
        return rows, np.arange(len(rows)), len(rows)
    units, index = np.unique(groups[rows], return_inverse=True)
    if len(units) < 2:
        raise InputError(f"resampling needs at least 2 groups, and there is {len(units)}")
    return rows, index, len(units)


def draw_bootstrap_counts(groups: Array | None, is_used: Array, seed: int) -> DrawFunction:
    """Each row's count, when as many rows or groups as there are get drawn with replacement."""
    rows, unit_of_used, count = _number_units(groups, is_used)
    units = np.zeros(len(is_used), np.intp)  # an unused row has weight 0, whatever its count
    units[rows] = unit_of_used
    draw = _draw_in_chunks(lambda rng, size: rng.integers(count, size=(size, count)), count, seed)
    if count == len(units):
        return lambda numbers: _count_draws(draw(numbers), count)
    return lambda numbers: _count_draws(draw(numbers), count)[:, units]


def find_strata(folds: Folds, groups: Array | None, is_used: Array, Y: Array) -> Array | None:
    """Each row's fold, if permutations within the folds mix the classes well enough.

    `folds` and the indicators Y cover all ranks' rows.
    """
    from scipy.special import gammaln

    rows, units, count = _number_units(groups, is_used)
    representatives = np.empty(count, np.intp)
    representatives[units] = rows
    if (Y[rows] != Y[representatives[units]]).any():
        return None
    strata, class_counts = folds.find_folds(np.arange(len(Y))), np.zeros((len(folds), Y.shape[1]))
    if (strata[rows] != strata[representatives[units]]).any():  # a splitter may ignore the groups
        return None
    np.add.at(class_counts, strata[representatives], Y[representatives])
    class_counts = class_counts[class_counts.any(axis=1)][:, class_counts.any(axis=0)]
    sizes = class_counts.sum(axis=1, keepdims=True)
    retention_ratio = (class_counts**2 / sizes / class_counts.sum(axis=0)).sum()
    log_arrangements = gammaln(sizes + 1).sum() - gammaln(class_counts + 1).sum()
    is_mixed = log_arrangements >= np.log(_MIN_ARRANGEMENTS)
    return strata if is_mixed and retention_ratio <= _MAX_RETENTION_RATIO else None


def draw_permutations(
    groups: Array | None, is_used: Array, Y: Array, seed: int, strata: Array | None = None
) -> DrawFunction:
    """The row whose response each row gets. Groups exchange their responses as wholes.

    With `strata`, from `find_strata`, responses are exchanged only within each stratum.
    """
    rows, units, count = _number_units(groups, is_used)
    order, sizes = np.argsort(units, kind="stable"), np.bincount(units)
    members, units, starts = rows[order], units[order], np.cumsum(sizes) - sizes
    offsets = np.arange(len(rows)) - starts[units]
    # Replicates share one response, which any other group can take. Otherwise the sizes must match.
    if groups is None or (Y[members] == Y[members[starts[units]]]).all():
        keys = np.zeros(count) if strata is None else strata[members[starts]]
        pools, offsets = _split_by_key(keys), np.zeros_like(offsets)
    else:
        pools = _split_by_key(sizes)
        if 2 * sum(sizes[pool[0]] for pool in pools if len(pool) == 1) > len(rows):
            raise InputError(
                "groups whose responses vary can exchange them only with groups of the same size, "
                "and most rows are in groups of a unique size: pass your own permutations"
            )
        first_units = np.empty(count, np.intp)
        for pool in pools:
            first_units[pool] = pool[0]
        if (Y[members] == Y[members[starts[first_units[units]] + offsets]]).all():
            raise InputError(
                "all groups of the same size have the same responses in the same order, so "
                "exchanging them changes nothing: pass your own permutations, such as within groups"
            )

    def draw_chunk(rng: np.random.Generator, size: int) -> Array:
        if count == len(is_used) and strata is None:
            return rng.permuted(np.broadcast_to(rows, (size, count)), axis=1)
        targets = np.empty((size, count), np.intp)
        for pool in pools:
            targets[:, pool] = rng.permuted(np.broadcast_to(pool, (size, len(pool))), axis=1)
        permutations = np.tile(np.arange(len(is_used)), (size, 1))
        permutations[:, members] = members[starts[targets[:, units]] + offsets]
        return permutations

    return _draw_in_chunks(draw_chunk, len(is_used), seed)


def _split_by_key(keys: Array) -> list[Array]:
    """The indexes of each distinct key."""
    order = np.argsort(keys, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(keys[order])) + 1)


def parse_indexes(given: Any, name: str, row_count: int, comm: Communicator) -> Array:
    """Collective: the caller's `resamples` or `permutations`, checked."""
    expected = f"{name} must be an array of row indexes with shape (count, {row_count})"
    try:
        indexes = np.asarray(to_host(given))
    except ValueError:
        raise InputError(f"{expected}, but its rows differ in length") from None
    has_width = indexes.ndim == 2 and (name == "resamples" or indexes.shape[1] == row_count)
    if not (has_width and indexes.size and indexes.dtype.kind in "iu"):
        raise InputError(f"{expected}, got {indexes.dtype} of shape {indexes.shape}")
    checksum = 0
    for part in iterate_slices(0, len(indexes), (1 << 20) // indexes.shape[1]):
        block = np.ascontiguousarray(indexes[part], np.intp)
        if (is_outside := (block < 0) | (block >= row_count)).any():
            number, column = np.argwhere(is_outside)[0].tolist()
            raise InputError(
                f"{name}[{part.start + number}, {column}] is {block[number, column]}, "
                f"but the rows are numbered from 0 to {row_count - 1}"
            )
        if name == "permutations" and not (counts := _count_draws(block, row_count)).all():
            number, row = np.argwhere(counts == 0)[0].tolist()
            raise InputError(f"permutations[{part.start + number}] lacks row {row}")
        checksum = zlib.crc32(block, checksum)
    if len(set(comm.allgather(checksum))) > 1:
        raise InputError(f"the ranks disagree on {name}: each must pass all of them, for all rows")
    return indexes


def count_given_resamples(resamples: Array, row_count: int) -> DrawFunction:
    """Each row's count in the caller's resamples."""
    return lambda numbers: _count_draws(resamples[numbers].astype(np.intp), row_count)


class Bootstrap:
    """A `Resampler` whose models have their own counts of the rows."""

    family_size = 1

    def __init__(self, count: int, draw: DrawFunction) -> None:
        self._count, self._draw = count, draw

    def __len__(self) -> int:
        return self._count

    def create_batch(self, models: Array, shard: Shard) -> Batch:
        counts = np.ascontiguousarray(self._draw(models)[:, shard.rows].T, np.float64)
        return WeightedBatch(tuple(models.tolist()), counts=counts)


class Permutations:
    """A `Resampler` with a family of models for each fold: first Y itself, then its permutations.

    `Y` and `folds` cover all ranks' rows.
    """

    def __init__(self, count: int, draw: DrawFunction, Y: Array, folds: Folds | Splits) -> None:
        self.family_size, self._draw, self._Y, self._folds = count + 1, draw, Y, folds
        self._family: tuple[int, Shard, WeightedBatch, Array] | None = None
        self._responses: tuple[Shard, Array, Array] | None = None

    def __len__(self) -> int:
        return self.family_size * len(self._folds)

    def create_batch(self, models: Array, shard: Shard) -> Batch:
        """`models` are of one family."""
        folds, numbers = np.divmod(models, self.family_size)
        family, Y = self._get_family(int(folds[0]), shard)
        # The folds share the permutations, which on a GPU are usually one batch.
        last = self._responses
        if not (last and last[0] is shard and np.array_equal(last[1], numbers)):
            index = np.ascontiguousarray(self._draw_rows(numbers, shard.rows).T)
            self._responses = last = (shard, numbers, Y.take(shard.device.upload(index), axis=0))
        return WeightedBatch(
            tuple(models.tolist()),
            list(family.held_out) * len(models),
            counts=family.counts,
            responses=last[2],
            family=family,
        )

    def _draw_rows(self, numbers: Array, rows: slice) -> Array:
        """(B, rows): the row whose response each of these global rows gets."""
        index = self._draw(np.maximum(numbers - 1, 0))[:, rows].astype(np.intp, copy=False)
        index[numbers == 0] = np.r_[rows]
        return index

    def permute_responses(self, number: int, rows: slice) -> Array:
        """The responses of these global rows in one model of a family, on the host."""
        responses: Array = self._Y[self._draw_rows(np.array([number]), rows)[0]]
        return responses

    def _get_family(self, fold: int, shard: Shard) -> tuple[WeightedBatch, Array]:
        cached = self._family  # other threads may replace it
        if not (cached and cached[0] == fold and cached[1] is shard):
            split = self._folds.create_batch(np.array([fold]))
            counts = split.get_counts(0, len(self._Y))
            assert counts is not None
            held_out = [restrict_rows(split.held_out[0], shard.rows)]
            family = WeightedBatch((fold,), held_out, counts=counts[shard.rows, None])
            self._family = cached = (fold, shard, family, shard.device.upload(self._Y))
        return cached[2], cached[3]
