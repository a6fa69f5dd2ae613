"""K = Z Z' over all ranks' rows, and its Cholesky factor."""

import hashlib
from typing import NamedTuple

import numpy as np

from gpu_ppls.backends.kernels import EPS
from gpu_ppls.matrix.shard import Shard
from gpu_ppls.operators.base import GRAM_TOLERANCE
from gpu_ppls.rows import Array, get_partition, iterate_slices, shift_slice

_MAX_MESSAGE_ELEMENTS = 1 << 23  # that one rank receives at once
_MIN_THREADED_ROWS = 400


class RowFactor(NamedTuple):
    """K = L[positions] L[positions]', on the host."""

    L: Array  # (d, d), for the d distinct rows
    inverse: Array
    distinct: Array  # (d,): the first row with each value
    positions: Array  # (n,): each row's position among those


def compute_row_gram(shard: Shard, shift: Array, gain: Array) -> Array:
    """Collective: K on the host. The ranks exchange rows for columns, a few at a time."""
    comm, device, total = shard.comm, shard.device, shard.total_rows
    if comm.size == 1:
        return device.download(shard.X.compute_row_gram(shift, gain))
    K = device.xp.zeros((total, total))
    for panel in iterate_slices(0, len(shift), comm.size * max(_MAX_MESSAGE_ELEMENTS // total, 1)):
        parts = [
            shift_slice(get_partition(panel.stop - panel.start, rank, comm.size), panel.start)
            for rank in range(comm.size)
        ]
        received = comm.alltoall([shard.X.download_columns(part) for part in parts])
        columns = parts[comm.rank]
        if columns.stop > columns.start:
            X = shard.X.replace_source(device.upload(np.concatenate(received)))
            K += X.compute_row_gram(shift[columns], gain[columns])
    comm.allreduce_sum(K)
    return device.download(K)


def factor_row_gram(K: Array, mean_squares: float, shard: Shard) -> RowFactor | None:
    """Collective. None if it would be inexact. `mean_squares` is |X's scaled mean|²."""
    distinct, index = np.unique(_find_first_copies(K, shard), return_inverse=True)
    factors = None
    if shard.comm.rank == 0:  # alone, since unlike ranks may round differently
        K = K if len(distinct) == len(K) else K[np.ix_(distinct, distinct)]
        if len(K) < _MIN_THREADED_ROWS:
            factors = _factor_exactly(K, mean_squares)
        else:
            with shard.device.use_blas_threads():
                factors = _factor_exactly(K, mean_squares)
    (factors,) = shard.comm.broadcast_object((factors,))
    return factors and RowFactor(*factors, distinct, index)


def _find_first_copies(K: Array, shard: Shard) -> Array:
    """For each row, the first row that equals it. K finds the candidates, and X decides."""
    first, squares = np.arange(len(K)), K.diagonal() * (0.5 - 1e-12)
    is_near = K - squares >= squares[:, None]
    if np.count_nonzero(is_near) == len(K):
        return first
    candidates = np.flatnonzero(np.count_nonzero(is_near, axis=1) > 1)
    own = candidates[(candidates >= shard.rows.start) & (candidates < shard.rows.stop)]
    digests = [
        hashlib.sha256(row + 0.0).digest()  # which turns -0.0 into 0.0
        for part in shard.split_rows(len(own), 16)
        for row in shard.device.download(shard.X.take_rows(own[part] - shard.first_row))
    ]
    rows: dict[bytes, int] = {}
    by_rank = shard.comm.allgather(digests)
    for row, digest in zip(candidates.tolist(), (d for each in by_rank for d in each), strict=True):
        first[row] = rows.setdefault(digest, row)
    return first


def _factor_exactly(K: Array, mean_squares: float) -> tuple[Array, Array] | None:
    """L and its inverse. K is overwritten."""
    # The shift may have made K singular. A constant column corrects that, and changes no model.
    K += np.sort(K.diagonal())[len(K) // 2] / len(K)
    size = np.sqrt(K.diagonal())
    K /= size
    K /= size[:, None]
    try:
        L = np.linalg.cholesky(K)
    except np.linalg.LinAlgError:
        return None
    inverse = np.zeros(L.shape)
    _invert_triangle(L, inverse)
    # Each entry of the scaled K is off by about eps, which the trace of its inverse magnifies.
    if not 4 * EPS * np.vdot(inverse, inverse) < GRAM_TOLERANCE:
        return None
    inverse /= size
    # L has lost sight of X's mean, so it could not tell that mean's rounding from a factor.
    if not EPS**2 * mean_squares * len(K) * np.vdot(inverse, inverse) < GRAM_TOLERANCE:
        return None
    L *= size[:, None]
    return L, inverse


def _invert_triangle(L: Array, out: Array) -> None:
    """Of a lower triangle, by halves. NumPy ignores the zeros, and SciPy is slow to import."""
    if len(L) <= 64:
        out[...] = np.linalg.inv(L.T).T
        return
    half = len(L) // 2
    _invert_triangle(L[:half, :half], top := out[:half, :half])
    _invert_triangle(L[half:, half:], bottom := out[half:, half:])
    np.negative(bottom @ (L[half:, :half] @ top), out=out[half:, :half])
