"""Matrix products with X that subtract the shift as they read it.

Each keeps a tile of the result in registers: four rows by one strip of three vectors. BLAS would
need a shifted copy of X, and is slow to pack it when the other side of the product is this thin.
X comes as in `sweeps`. Its shift is v along each line or u for each line, so that in Fortran order
`project` and `accumulate` can do each other's work.
"""

from typing import Any

import numpy as np

from gpu_ppls.backends.fused.simd import (
    LANES,
    LINE,
    complete,
    inline,
    kernel,
    load,
    prefetch,
    prefetch_stream,
    splat,
    splat_from,
    store,
    sum_lanes,
)
from gpu_ppls.backends.fused.sweeps import get_four_starts
from gpu_ppls.rows import Array

STRIP = 3 * LANES

_PACKED_ROWS = 128  # enough to repay adding each tile to G, and few enough to stay in cache
_CACHED = 24_576  # numbers that stay in the second-level cache while X streams past
_ROWS_AT_ONCE = 16
_COLUMNS_AT_ONCE = 384  # four lines of so many stay in the first-level cache


@inline
def _create_zero_strip() -> Any:
    return splat(0.0), splat(0.0), splat(0.0)


@inline
def _load_strip(array: Array, offset: int) -> Any:
    return load(array, offset), load(array, offset + LANES), load(array, offset + 2 * LANES)


@inline
def _load_shifted(x: Array, offset: int, u: Array | None, i: int, v: Array | None, j: int) -> Any:
    z = load(x, offset)
    if u is not None:
        z = z - splat_from(u, i)
    if v is not None:
        z = z - load(v, j)
    return z


@inline
def _load_shifted_strip(
    x: Array, offset: int, u: Array | None, i: int, v: Array | None, j: int
) -> Any:
    return (
        _load_shifted(x, offset, u, i, v, j),
        _load_shifted(x, offset + LANES, u, i, v, j + LANES),
        _load_shifted(x, offset + 2 * LANES, u, i, v, j + 2 * LANES),
    )


@inline
def _multiply_add(c: Any, a: Any, b: Any, vectors: int = 3) -> Any:
    """c + a b, in the first so many vectors of strips c and b."""
    return (
        complete(c[0] + a * b[0]),
        complete(c[1] + a * b[1]) if vectors > 1 else c[1],
        complete(c[2] + a * b[2]) if vectors > 2 else c[2],
    )


@inline
def _store_strip(array: Array, offset: int, c: Any) -> None:
    store(array, offset, c[0])
    store(array, offset + LANES, c[1])
    store(array, offset + 2 * LANES, c[2])


@inline
def _add_strip(C: Array, i: int, j: int, c: Any, first: int, scratch: Array) -> None:
    """Add a strip to C at row i and column j: from lane `first` on, and as far as C goes."""
    rows, columns = C.shape
    if i >= rows:
        return
    if first == 0 and j + STRIP <= columns:
        _store_strip(
            C, i * columns + j, _multiply_add(_load_strip(C, i * columns + j), splat(1.0), c)
        )
        return
    _store_strip(scratch, 0, c)
    for position in range(first, min(STRIP, columns - j)):
        C[i, j + position] += scratch[position]


@inline
def _add_tile(C: Array, i: int, j: int, tile: Any, first: int, scratch: Array) -> None:
    _add_strip(C, i, j, tile[0], first, scratch)
    _add_strip(C, i + 1, j, tile[1], first, scratch)
    _add_strip(C, i + 2, j, tile[2], first, scratch)
    _add_strip(C, i + 3, j, tile[3], first, scratch)


@inline
def _create_zero_tile() -> Any:
    return _create_zero_strip(), _create_zero_strip(), _create_zero_strip(), _create_zero_strip()


@inline
def _add_outer_product(tile: Any, A: Array, a: int, down: int, strip: Any, vectors: int) -> Any:
    """tile + four numbers of A, `down` apart from offset a on, times a strip."""
    return (
        _multiply_add(tile[0], splat_from(A, a), strip, vectors),
        _multiply_add(tile[1], splat_from(A, a + down), strip, vectors),
        _multiply_add(tile[2], splat_from(A, a + 2 * down), strip, vectors),
        _multiply_add(tile[3], splat_from(A, a + 3 * down), strip, vectors),
    )


@inline
def _multiply(tile: Any, A: Any, B: Array, b: int, count: int, vectors: int) -> Any:
    """tile + the product of 4×count from A and `count` packed strips from B.

    A is an array, an offset, and the steps down and across.
    """
    array, a, down, across = A
    for k in range(count):
        strip = _load_strip(B, b + k * STRIP)
        tile = _add_outer_product(tile, array, a + k * across, down, strip, vectors)
    return tile


@inline
def _multiply_columns(tile: Any, A: Any, B: Array, b: int, count: int, columns: int) -> Any:
    """The same where only so many columns matter. Each branch compiles to a loop of its own."""
    one = int(np.intp(1))  # Numba would compile `_multiply` afresh for each literal
    if columns <= LANES:
        return _multiply(tile, A, B, b, count, one)
    if columns <= 2 * LANES:
        return _multiply(tile, A, B, b, count, 2 * one)
    return _multiply(tile, A, B, b, count, 3 * one)


@inline
def _add_strip_sums(T: Array, i: int, j: int, c: Any) -> None:
    """Add the sum of each vector of a strip to T at row i and column j, as far as T goes."""
    if i < len(T):
        T[i, j] += sum_lanes(c[0])
        if j + 1 < T.shape[1]:
            T[i, j + 1] += sum_lanes(c[1])
        if j + 2 < T.shape[1]:
            T[i, j + 2] += sum_lanes(c[2])


@inline
def _add_lane_sums(T: Array, i: int, j: int, tile: Any) -> None:
    _add_strip_sums(T, i, j, tile[0])
    _add_strip_sums(T, i + 1, j, tile[1])
    _add_strip_sums(T, i + 2, j, tile[2])
    _add_strip_sums(T, i + 3, j, tile[3])


@inline
def _pack_vectors(R: Array, left: int, count: int, packed: Array) -> None:
    """`count` vectors of each row of R from column `left` on, as strips of three rows."""
    m = R.shape[1]
    for b in range(len(R)):
        start = b // 3 * packed[0].size + b % 3 * LANES
        for k in range(count):
            store(packed, start + k * STRIP, load(R, b * m + min(left + k * LANES, m - LANES)))
        for lane in range(left + count * LANES - m):  # the last vector overlaps the one before it
            packed[b // 3, count - 1, b % 3 * LANES + lane] = 0


@inline
def _create_aligned(shape: tuple[int, int, int]) -> Array:
    """Zeros that start at a cache line."""
    size = shape[0] * shape[1] * shape[2]
    buffer = np.zeros(size + LINE)
    start = -(np.intp(buffer.ctypes.data) // 8) % LINE
    return buffer[start : start + size].reshape(shape)


@inline
def _add_line(c: Any, strip: Any, z: Any, Z: Array, position: int) -> Any:
    """c + z strip. z is kept in Z for the later groups."""
    store(Z, position, z)
    return _multiply_add(c, z, strip)


@kernel
def project(x: Array, step: int, u: Array | None, v: Array | None, R: Array, T: Array) -> None:
    """T += Z R', where Z is X shifted, for lines at least a vector long.

    A tile is four lines by a group of three rows of R, and its vectors run along the lines. Each
    of the first four groups prefetches one of the next four lines.
    """
    n, m, groups = len(T), R.shape[1], -(-len(R) // 3)
    size = -(-m // (-(-m // _COLUMNS_AT_ONCE) * LANES))  # the vectors of a line in one chunk
    packed, Z = _create_aligned((groups, size, STRIP)), _create_aligned((size, 4, LANES))
    for left in range(0, m, size * LANES):
        count = min(size, -((left - m) // LANES))
        _pack_vectors(R, left, count, packed)
        for i in range(0, n, 4):
            x0, x1, x2, x3 = get_four_starts(step, i, n)
            i0, i1, i2, i3 = get_four_starts(1, i, n)
            c0, c1, c2, c3 = _create_zero_tile()
            for k in range(count):
                j, at = min(left + k * LANES, m - LANES), 4 * k * LANES
                prefetch_stream(x, x0 + 4 * step + j)
                if groups < 4:
                    for line in range(1, 4):
                        if line >= groups:
                            prefetch_stream(x, x0 + (4 + line) * step + j)
                strip = _load_strip(packed, k * STRIP)
                c0 = _add_line(c0, strip, _load_shifted(x, x0 + j, u, i0, v, j), Z, at)
                c1 = _add_line(c1, strip, _load_shifted(x, x1 + j, u, i1, v, j), Z, at + LANES)
                c2 = _add_line(c2, strip, _load_shifted(x, x2 + j, u, i2, v, j), Z, at + 2 * LANES)
                c3 = _add_line(c3, strip, _load_shifted(x, x3 + j, u, i3, v, j), Z, at + 3 * LANES)
            _add_lane_sums(T, i, 0, (c0, c1, c2, c3))
            for group in range(1, groups):
                c0, c1, c2, c3 = _create_zero_tile()
                ahead = x0 + (4 + min(group, 3)) * step + left
                for k in range(count):
                    prefetch_stream(x, ahead + k * LANES)
                    strip, at = _load_strip(packed, (group * size + k) * STRIP), 4 * k * LANES
                    c0 = _multiply_add(c0, load(Z, at), strip)
                    c1 = _multiply_add(c1, load(Z, at + LANES), strip)
                    c2 = _multiply_add(c2, load(Z, at + 2 * LANES), strip)
                    c3 = _multiply_add(c3, load(Z, at + 3 * LANES), strip)
                _add_lane_sums(T, i, 3 * group, (c0, c1, c2, c3))


@kernel
def accumulate(
    x: Array, step: int, u: Array | None, v: Array | None, U: Array, sums: Array
) -> None:
    """sums += U'Z, for lines at least a strip long. U is padded to a multiple of 4."""
    (n, width), m = U.shape, sums.shape[1]
    Z, scratch = _create_aligned((1, _ROWS_AT_ONCE, STRIP)), np.empty(STRIP)
    chunk = max(_CACHED // width // STRIP, 1) * STRIP
    for left in range(0, m, chunk):
        right = min(left + chunk, m)
        for top in range(0, n, _ROWS_AT_ONCE):
            height = min(_ROWS_AT_ONCE, n - top)
            for start in range(left, right, STRIP):
                j = min(start, m - STRIP)  # the last strip overlaps the one before it
                ahead = 3 * STRIP
                if j + ahead >= right:
                    ahead += _ROWS_AT_ONCE * step - (right - left)
                tile = _create_zero_tile()  # the first is computed while Z is packed
                for i in range(height):
                    position = (top + i) * step + j
                    for further in range(0, STRIP, LINE):
                        prefetch_stream(x, position + ahead + further)
                    strip = _load_shifted_strip(x, position, u, top + i, v, j)
                    _store_strip(Z, i * STRIP, strip)
                    tile = _add_outer_product(tile, U, (top + i) * width, 1, strip, 3)
                _add_tile(sums, 0, j, tile, start - j, scratch)
                for b in range(4, width, 4):
                    tile = _multiply(
                        _create_zero_tile(), (U, top * width + b, 1, width), Z, 0, height, 3
                    )
                    _add_tile(sums, b, j, tile, start - j, scratch)


@kernel
def add_gram(
    x: Array, step: int, by_columns: bool, Y: Array, shift: Array, roots: Array, G: Array
) -> None:
    """The upper triangle of `Kernels.add_gram`, given the roots of the weights.

    Z is packed once, strip by strip, and serves as both sides of the product.
    """
    (n, l), width = Y.shape, len(G)
    m, strips = width - l - 1, -(-width // STRIP)
    # One row more, so that the strips do not all fall into the same sets of the cache.
    packed, scratch = np.zeros((strips, _PACKED_ROWS + 1, STRIP)), np.empty(STRIP)
    size = packed[0].size
    down, across, whole_strips = (1, step, 0) if by_columns else (step, 1, m // STRIP)
    for top in range(0, n, _PACKED_ROWS):
        height = min(_PACKED_ROWS, n - top)
        for i in range(height):
            for s in range(whole_strips):
                z = _load_shifted_strip(x, (top + i) * step + s * STRIP, None, 0, shift, s * STRIP)
                _store_strip(
                    packed,
                    s * size + i * STRIP,
                    _multiply_add(_create_zero_strip(), splat(roots[top + i]), z),
                )
        for j in range(whole_strips * STRIP, width):
            s, position = divmod(j, STRIP)
            for i in range(height):
                if j < m:
                    z_ij = x[(top + i) * down + j * across] - shift[j]
                else:
                    z_ij = Y[top + i, j - m] - shift[j] if j < m + l else 1.0
                packed[s, i, position] = z_ij * roots[top + i]

        for row_strip in range(strips):
            for s in range(row_strip, strips):
                for row in range(row_strip * STRIP, min((row_strip + 1) * STRIP, width), 4):
                    for line in range(4):
                        prefetch(G, (row + line) * width + s * STRIP)
                        prefetch(G, (row + line) * width + (s + 1) * STRIP - 1)
                    left = max(s * STRIP, row // LANES * LANES)  # no vector below the diagonal
                    A = packed, row_strip * (size - STRIP) + row, 1, STRIP
                    b, columns = s * (size - STRIP) + left, min((s + 1) * STRIP, width) - left
                    tile = _multiply_columns(_create_zero_tile(), A, packed, b, height, columns)
                    _add_tile(G, row, left, tile, 0, scratch)


@kernel
def mirror_triangle(G: Array) -> None:
    """Copy the upper triangle onto the lower, in squares that fit the cache."""
    for top in range(0, len(G), 32):
        for left in range(0, top + 1, 32):
            for i in range(top, min(top + 32, len(G))):
                for j in range(left, min(left + 32, i)):
                    G[i, j] = G[j, i]
