"""Find rows that share an id. In different folds, they would make validation optimistic."""

from hashlib import blake2b

import numpy as np

from gpu_ppls.errors import InputError
from gpu_ppls.io.cells import LABEL_DTYPE
from gpu_ppls.io.dataset import Dataset
from gpu_ppls.io.partition import Communicator, RowPartition

MIN_ID_COUNT = 5


def group_replicates(data: Dataset, fold_count: int | None, comm: Communicator) -> None:
    """Make repeated ids the groups of `data`, unless it has groups. This is collective."""
    if data.groups is not None or data.ids is None:
        return
    partition = RowPartition(comm)
    is_blank = data.ids == ""
    # Digests keep the exchange at 8 bytes for each distinct id.
    keys = set(data.ids[~is_blank].tolist())
    digests = b"".join(blake2b(key.encode(), digest_size=8).digest() for key in keys)
    id_count = len(np.unique(np.frombuffer(b"".join(partition.gather_values(digests)), np.int64)))
    group_count = id_count + int(partition.sum_counts(np.count_nonzero(is_blank)))
    if id_count < MIN_ID_COUNT or group_count == data.total_rows:
        return
    if fold_count and fold_count > group_count:
        raise InputError(
            f"--cv is {fold_count}, but rows that share an id share a fold, and {data.id_name!r} "
            f"gives {group_count:,} groups: use fewer folds, or add --no-groups"
        )
    # A row without an id is a group of its own. No id starts with a space.
    data.groups = data.ids.copy()
    numbers = data.row_number(np.flatnonzero(is_blank))
    data.groups[is_blank] = np.strings.add(" ", numbers.astype(LABEL_DTYPE))
    data.notes.append(
        f"rows with the same {data.id_name!r} share a fold ({data.total_rows:,} rows, "
        f"{group_count:,} groups): --no-groups turns that off"
    )
