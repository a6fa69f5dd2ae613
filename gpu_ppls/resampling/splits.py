"""Any pairs of training and test rows. They may overlap, repeat rows and leave rows out."""

import zlib
from collections.abc import Iterable, Sized
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, pairwise
from typing import Any

import numpy as np

from gpu_ppls.backends.selection import to_host
from gpu_ppls.errors import InputError
from gpu_ppls.matrix.batch import NO_ROWS, Batch, PrefixBatch, WeightedBatch
from gpu_ppls.matrix.data_matrix import Rows
from gpu_ppls.matrix.shard import Shard
from gpu_ppls.rows import Array, shift_slice

# The training rows, or None for all but the test rows; and the test rows. Both ascend.
type Split = tuple[Rows | None, Rows]


@dataclass(frozen=True)
class Splits:
    """This rank's part of each split. The number after the last is the model on all rows."""

    pairs: list[Split]
    row_count: int
    is_forward: bool  # whether each split trains on the first rows, and on no fewer than the last

    def __len__(self) -> int:
        return len(self.pairs)

    @cached_property
    def test_counts(self) -> Array:
        """How often each local row is held out."""
        counts = np.zeros(self.row_count)
        for _, test in self.pairs:
            _add_counts(counts, test)
        return counts

    def find_folds(self, rows: Array) -> Array:
        """The last split that holds out each of these local rows."""
        numbers = np.zeros(self.row_count, np.min_scalar_type(len(self)))
        for number, (_, test) in enumerate(self.pairs):
            numbers[test] = number
        return numbers[rows].astype(np.intp)

    def create_batch(self, models: Array, shard: Shard | None = None) -> Batch:
        whole = (slice(0, self.row_count), NO_ROWS)
        pairs = [self.pairs[model] if model < len(self) else whole for model in models.tolist()]
        numbers, held_out = tuple(models.tolist()), [test for _, test in pairs]
        if self.is_forward:
            ends = np.array([train.stop for train, _ in pairs if isinstance(train, slice)])
            return PrefixBatch(numbers, held_out, ends=ends)
        counts = np.zeros((self.row_count, len(pairs)))
        for column, (train, test) in zip(counts.T, pairs, strict=True):
            _add_counts(column, slice(None) if train is None else train)
            if train is None:
                column[test] = 0
        return WeightedBatch(numbers, held_out, counts=counts)


def _add_counts(counts: Array, rows: Rows) -> None:
    if isinstance(rows, slice):
        counts[rows] += 1
    else:
        np.add.at(counts, rows, 1.0)


def compress_rows(index: Array) -> Rows:
    """An ascending index as a range, if it is one."""
    if not len(index):
        return NO_ROWS
    first, last = int(index[0]), int(index[-1])
    is_range = last - first + 1 == len(index) and (index[1:] > index[:-1]).all()
    return slice(first, last + 1) if is_range else index


def restrict_rows(rows: Rows, own: slice) -> Rows:
    """The part of these global rows that lies in `own`, as local rows."""
    if isinstance(rows, slice):
        start, stop = (min(max(end, own.start), own.stop) for end in (rows.start, rows.stop))
        return shift_slice(slice(start, stop), -own.start)
    start, stop = np.searchsorted(rows, (own.start, own.stop)).tolist()
    return np.asarray(rows[start:stop] - own.start)


def create_splits(pairs: list[Split], own: slice) -> Splits:
    """The part of these global splits that lies in the rows `own`."""
    ends = [train.stop for train, _ in pairs if isinstance(train, slice) and not train.start]
    is_forward = len(ends) == len(pairs) and all(a <= b for a, b in pairwise(ends))
    local = [
        (None if train is None else restrict_rows(train, own), restrict_rows(test, own))
        for train, test in pairs
    ]
    return Splits(local, own.stop - own.start, is_forward)


def holds_splits(folds: Any) -> bool:
    """Whether this is a splitter or (train, test) pairs, and not one label for each row."""
    if hasattr(folds, "get_n_splits") or (hasattr(folds, "split") and not isinstance(folds, Sized)):
        return True
    if isinstance(folds, list | tuple):
        first: Any = folds[0] if folds else None
        is_pair = isinstance(first, list | tuple) and any(np.ndim(to_host(part)) for part in first)
        return is_pair or np.ndim(first) == 2
    return getattr(folds, "ndim", 0) == 3 or (
        isinstance(folds, Iterable) and not isinstance(folds, Sized)
    )


def parse_splits(given: Iterable[Any], row_count: int) -> list[Split]:
    """Check pairs of indexes or masks."""
    pairs: list[Split] = []
    for number, pair in enumerate(given):
        try:
            train, test = pair
        except (TypeError, ValueError):
            raise InputError(f"split {number} must be a pair of training and test rows") from None
        train = _parse_rows(train, row_count, f"the training rows of split {number}")
        test = _parse_rows(test, row_count, f"the test rows of split {number}")
        uses = np.bincount(np.concatenate([train, test]), minlength=row_count)
        train_rows = compress_rows(train)
        is_prefix = isinstance(train_rows, slice) and not train_rows.start
        is_complement = not is_prefix and (uses == 1).all()
        pairs.append((None if is_complement else train_rows, compress_rows(test)))
    if not pairs:
        raise InputError("folds gives no splits: a generator of them can be used only once")
    return pairs


def _parse_rows(given: Any, row_count: int, name: str) -> Array:
    try:
        rows = np.asarray(to_host(given))
    except ValueError:
        raise InputError(f"{name} must be a vector of row indexes") from None
    if rows.dtype == bool and rows.shape == (row_count,):
        rows = np.flatnonzero(rows)
    if not rows.size:
        raise InputError(f"{name} are empty")
    if rows.ndim != 1 or rows.dtype.kind not in "iu":
        raise InputError(
            f"{name} must be a vector of row indexes or a mask of {row_count} rows, "
            f"got {rows.dtype} of shape {rows.shape}"
        )
    if (is_outside := (rows < -row_count) | (rows >= row_count)).any():
        raise InputError(f"{name} include {rows[is_outside][0]}, but X has {row_count} rows")
    return np.sort(rows.astype(np.intp) % row_count)


def compute_checksum(pairs: list[Split]) -> int:
    checksum = 0
    for rows in chain.from_iterable(pairs):
        content = rows.tobytes() if isinstance(rows, np.ndarray) else repr(rows).encode()
        checksum = zlib.crc32(content, checksum)
    return checksum


def find_partition(pairs: list[Split], row_count: int) -> Array | None:
    """Each row's split, if each is tested once, by a split that trains on all other rows."""
    numbers, counts = np.zeros(row_count, np.intp), np.zeros(row_count)
    for number, (train, test) in enumerate(pairs):
        # The last fold's training rows are kept as a range, since forward splits need that.
        is_last = (
            isinstance(test, slice)
            and isinstance(train, slice)
            and (train, test.stop) == (slice(0, test.start), row_count)
        )
        if train is not None and not is_last:
            return None
        numbers[test] = number
        _add_counts(counts, test)
    return numbers if (counts == 1).all() else None
