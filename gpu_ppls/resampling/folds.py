"""Which fold each row lies in. Folds follow global row numbers, whatever the number of ranks."""

from dataclasses import dataclass
from itertools import pairwise
from numbers import Integral
from typing import Any

import numpy as np

from gpu_ppls.backends.selection import to_host
from gpu_ppls.distributed import Communicator
from gpu_ppls.errors import InputError
from gpu_ppls.matrix.batch import NO_ROWS, Batch
from gpu_ppls.matrix.data_matrix import Rows
from gpu_ppls.matrix.inputs import Samples
from gpu_ppls.matrix.shard import Shard
from gpu_ppls.resampling.splits import (
    Split,
    Splits,
    compress_rows,
    compute_checksum,
    create_splits,
    find_partition,
    parse_splits,
)
from gpu_ppls.rows import Array

ORDERS = ("consecutive", "interleaved", "random", "forward")


@dataclass(frozen=True)
class FoldSpec:
    """How to make folds: `count` of them, from the rows or, if there are `labels`, their groups.

    With no count, each row or group is a fold. `option` is the user's name for the count.
    """

    count: int | None
    labels: Array | None = None
    order: str = "consecutive"
    seed: int = 0
    option: str = "folds"
    at_most: bool = False  # make fewer folds if there are fewer rows or groups
    splits: Any = None  # in place of a count: a scikit-learn splitter, or (train, test) pairs
    is_stratified: bool = False  # Y holds class indicators, and each fold gets a share of each

    def check(self) -> None:
        """Refuse what could not work on any data."""
        if self.count is not None and self.count < 2:
            raise InputError(f"{self.option} must be at least 2, not {self.count}")
        if self.order not in ORDERS:
            raise InputError(f"order must be one of {', '.join(ORDERS)}, not {self.order!r}")
        check_seed(self.seed)


def check_seed(seed: object) -> None:
    if not isinstance(seed, Integral) or seed < 0:
        raise InputError(f"seed must be a whole number, 0 or more, not {seed!r}")


@dataclass(frozen=True)
class Folds:
    """Folds numbered from 0. The number after the last is the model that holds out no rows."""

    sizes: Array  # over all ranks
    order: Array | None  # this rank's rows sorted by fold, or None if they already are
    bounds: Array  # fold f's part of that order runs from bounds[f] to bounds[f + 1]
    numbers: Array | None = None  # with `order`: each local row's fold

    def __len__(self) -> int:
        return len(self.sizes)

    def get_local_sizes(self, folds: Array) -> Array:
        sizes: Array = self.bounds[folds + 1] - self.bounds[folds]
        return sizes

    def count_local_folds(self) -> int:
        """The folds that this rank holds whole."""
        return int(np.count_nonzero(np.diff(self.bounds) == self.sizes))

    def stack_rows(self, folds: Array) -> Array:
        """The local rows of equally long folds, (B, h)."""
        positions: Array = self.bounds[folds, None] + np.arange(self.get_local_sizes(folds[:1])[0])
        return positions if self.order is None else self.order[positions]

    def find_folds(self, rows: Array) -> Array:
        """The fold of each of these local rows."""
        if self.numbers is not None:
            return self.numbers[rows].astype(np.intp)
        return np.searchsorted(self.bounds, rows, side="right") - 1

    def create_batch(self, models: Array, shard: Shard | None = None) -> Batch:
        held_out = [self._get_rows(fold) for fold in models.tolist()]
        n = int(self.bounds[-1])
        if self.get_local_sizes(models[models < len(self)]).sum() == n:
            return Batch(tuple(models.tolist()), held_out, NO_ROWS)
        is_remaining = np.ones(n, bool)
        for rows in held_out:
            is_remaining[rows] = False
        return Batch(tuple(models.tolist()), held_out, compress_rows(np.flatnonzero(is_remaining)))

    def _get_rows(self, fold: int) -> Rows:
        part = slice(*self.bounds[fold : fold + 2].tolist()) if fold < len(self) else NO_ROWS
        return part if self.order is None else compress_rows(self.order[part])


def create_folds(
    spec: FoldSpec, samples: Samples, rows: slice, total_rows: int, comm: Communicator
) -> Folds | Splits:
    """Collective: the part of each fold that lies in these global `rows`."""
    classes = None
    if spec.is_stratified:
        classes = comm.concatenate(to_host(samples.Y).argmax(axis=1))
    if spec.splits is not None:
        pairs = _list_splits(spec, samples, classes, total_rows, comm)
        numbers = find_partition(pairs, total_rows)
        if numbers is None:
            return create_splits(pairs, rows)
        return _sort_rows(numbers[rows], np.bincount(numbers))

    groups, units, noun = None, total_rows, "rows"
    if spec.labels is not None:
        groups = number_groups(spec.labels, comm)
        units, noun = int(groups.max()) + 1, "groups"
    if units < 2:
        raise InputError(f"cross-validation needs at least 2 {noun}, and there is {units}")
    max_count = units - (spec.order == "forward")
    count = min(spec.count or units, max_count) if spec.at_most or not spec.count else spec.count
    if count > max_count:
        raise InputError(f"{spec.option} is {count}, but there are only {units} {noun}")
    if spec.order == "forward":
        return create_splits(_split_forward(count, units, groups), rows)

    size, longer = divmod(units, count)
    sizes = size + (np.arange(count) < longer)
    if groups is None and classes is None and spec.order == "consecutive":
        bounds = np.clip(np.append(0, np.cumsum(sizes)), rows.start, rows.stop) - rows.start
        return Folds(sizes, None, bounds)
    # Small integers sort in linear time.
    numbers = np.arange(count, dtype=np.min_scalar_type(count))
    is_dealt = spec.order == "interleaved" or classes is not None
    fold_of_unit = np.tile(numbers, size + 1)[:units] if is_dealt else numbers.repeat(sizes)
    if classes is not None:
        first_rows = slice(None) if groups is None else np.unique(groups, return_index=True)[1]
        fold_of_unit = _stratify(fold_of_unit, classes[first_rows], spec)
    elif spec.order == "random":
        np.random.default_rng(spec.seed).shuffle(fold_of_unit)
    fold_of_row = fold_of_unit if groups is None else fold_of_unit[groups]
    return _sort_rows(fold_of_row[rows], sizes if groups is None else np.bincount(fold_of_row))


def _sort_rows(numbers: Array, sizes: Array) -> Folds:
    bounds = np.append(0, np.cumsum(np.bincount(numbers, minlength=len(sizes))))
    return Folds(sizes, np.argsort(numbers, kind="stable"), bounds, numbers)


def _stratify(dealt: Array, classes: Array, spec: FoldSpec) -> Array:
    """Each unit's fold. The classes take consecutive runs of the cyclic numbers `dealt`."""
    order = np.argsort(classes, kind="stable")
    if spec.order != "interleaved":
        is_random = spec.order == "random"
        keys = np.random.default_rng(spec.seed).random(len(dealt)) if is_random else dealt
        dealt = dealt[np.lexsort((keys, classes[order]))]
    folds = np.empty_like(dealt)
    folds[order] = dealt
    return folds


def _split_forward(count: int, units: int, groups: Array | None) -> list[Split]:
    """Equal blocks at the end, as in scikit-learn's TimeSeriesSplit, after their training rows."""
    size = units // (count + 1)
    edges = list(range(units - count * size, units + 1, size))
    if groups is None:
        return [(slice(0, start), slice(start, stop)) for start, stop in pairwise(edges)]
    order = np.argsort(groups, kind="stable")
    tests = map(np.sort, np.split(order, np.searchsorted(groups[order], edges[:-1]))[1:])
    return [(slice(0, int(test[0])), compress_rows(test)) for test in tests]


def _list_splits(
    spec: FoldSpec, samples: Samples, classes: Array | None, total_rows: int, comm: Communicator
) -> list[Split]:
    """Collective. Only rank 0 runs a splitter, since it may have no seed."""
    given = spec.splits
    if hasattr(given, "split"):
        y = classes
        if y is None:
            y = comm.concatenate(to_host(samples.Y))
            y = y[:, 0] if samples.single_response else y
        groups = None if spec.labels is None else comm.concatenate(spec.labels)
        has_rows = comm.size == 1 and isinstance(samples.X, np.ndarray)
        X = samples.X if has_rows else np.zeros((total_rows, 1))
    is_splitter = hasattr(given, "split")
    if comm.rank and is_splitter:
        return comm.broadcast_object(None)
    try:
        pairs = parse_splits(given.split(X, y, groups) if is_splitter else given, total_rows)
    except InputError:
        raise
    except ValueError as error:
        raise InputError(f"{type(given).__name__} cannot split these rows: {error}") from None
    if is_splitter:
        return comm.broadcast_object(pairs)
    if comm.size > 1 and len(set(comm.allgather(compute_checksum(pairs)))) > 1:
        raise InputError(
            "the ranks disagree on the splits: each must pass all of them, for all rows"
        )
    return pairs


def number_groups(labels: Array, comm: Communicator) -> Array:
    """Collective: the group of each of all ranks' rows, numbered by first appearance."""
    local: dict[Any, int] = {}
    try:
        local_number = np.array([local.setdefault(x, len(local)) for x in labels.tolist()], np.intp)
    except TypeError as error:
        raise InputError(f"fold labels must be numbers or text: {error}") from None
    for label, number in local.items():
        if is_missing_label(label):
            row = np.argmax(local_number == number)
            raise InputError(f"the group or fold label of row {row} is missing")
    numbers: dict[Any, int] = {}
    for names in comm.allgather(list(local)):
        for label in names:
            numbers.setdefault(label, len(numbers))
    renumber = np.array([numbers[label] for label in local], np.min_scalar_type(len(numbers)))
    return comm.concatenate(renumber[local_number])


def is_missing_label(label: Any) -> bool:
    try:
        return label is None or bool(label != label)
    except TypeError:  # pandas' NA is neither equal nor unequal
        return True
