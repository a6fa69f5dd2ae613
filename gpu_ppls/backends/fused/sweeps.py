"""One-read passes over X for a single model.

Each takes X as a flat vector x and the step between its rows (or, in the `by_columns` loops,
between its columns), so that slices and sliding windows need no copy. Four lines go through a
loop together; where fewer are left, the last is repeated with a weight of zero.
"""

from typing import Any

import numpy as np

from gpu_ppls.backends.fused.simd import (
    AHEAD_BYTES,
    LANES,
    LINE,
    inline,
    kernel,
    load,
    prefetch_stream,
    splat,
    store,
    sum_lanes,
)
from gpu_ppls.rows import Array

_PAIR = 2 * LANES


@inline
def get_four_starts(step: int, i: int, count: int) -> tuple[int, int, int, int]:
    """Where lines i to i + 3 of `count` begin."""
    last = count - 1
    return (
        min(i, last) * step,
        min(i + 1, last) * step,
        min(i + 2, last) * step,
        min(i + 3, last) * step,
    )


@inline
def _get_line(x: Array, step: int, i: int, length: int) -> Array:
    return x[i * step : i * step + length]


@inline
def _get_four_lines(
    x: Array, step: int, i: int, count: int, length: int
) -> tuple[Array, Array, Array, Array]:
    a, b, c, d = get_four_starts(step, i, count)
    return x[a : a + length], x[b : b + length], x[c : c + length], x[d : d + length]


@inline
def _get_four_values(a: Array, i: int) -> tuple[float, float, float, float]:
    n = len(a)
    return (
        a[i],
        a[i + 1] if i + 1 < n else 0.0,
        a[i + 2] if i + 2 < n else 0.0,
        a[i + 3] if i + 3 < n else 0.0,
    )


@inline
def _get_quarter_size(x: Array, step: int, n: int) -> int:
    """A quarter of n lines, or a little more if the quarters would meet in the cache's sets."""
    quarter = -(-n // 4)
    for longer in range(quarter, quarter + min(quarter // 32, 8) + 1):
        if 512 <= longer * step * x.itemsize % 2048 <= 1536:
            return longer
    return quarter


@inline
def _get_quarter_starts(step: int, i: int, quarter: int, n: int) -> tuple[int, int, int, int]:
    """Where line i of each quarter begins. Memory serves four long runs faster than one."""
    last = n - 1
    return (
        min(i, last) * step,
        min(i + quarter, last) * step,
        min(i + 2 * quarter, last) * step,
        min(i + 3 * quarter, last) * step,
    )


@inline
def _get_quarter_values(a: Array, i: int, quarter: int) -> tuple[float, float, float, float]:
    n = len(a)
    return (
        a[i],
        a[i + quarter] if i + quarter < n else 0.0,
        a[i + 2 * quarter] if i + 2 * quarter < n else 0.0,
        a[i + 3 * quarter] if i + 3 * quarter < n else 0.0,
    )


@inline
def splat_four(a: tuple[float, float, float, float]) -> Any:
    return splat(a[0]), splat(a[1]), splat(a[2]), splat(a[3])


@inline
def _load_differences(x: Array, starts: Any, i: int, shifts: Any) -> Any:
    """A vector from each of four lines, less its shift."""
    a, b, c, d = starts
    va, vb, vc, vd = shifts
    return load(x, a + i) - va, load(x, b + i) - vb, load(x, c + i) - vc, load(x, d + i) - vd


@inline
def _load_shifted(x: Array, starts: Any, j: int, vj: Any) -> Any:
    return _load_differences(x, starts, j, (vj, vj, vj, vj))


@inline
def _load_rows(x: Array, starts: Any, j: int, v: Array | None) -> Any:
    if v is None:
        a, b, c, d = starts
        return load(x, a + j), load(x, b + j), load(x, c + j), load(x, d + j)
    return _load_shifted(x, starts, j, load(v, j))


@inline
def _add_combination(start: Any, z: Any, s: Any) -> Any:
    return start + z[0] * s[0] + z[1] * s[1] + z[2] * s[2] + z[3] * s[3]


@inline
def add_four_products(t: Any, z: Any, rj: Any) -> Any:
    return t[0] + z[0] * rj, t[1] + z[1] * rj, t[2] + z[2] * rj, t[3] + z[3] * rj


@kernel
def sweep(
    x: Array,
    step: int,
    v: Array | None,
    r: Array,
    f: Array | None,
    weights: Array,
    t: Array,
    sums: Array,
    centre: float,
) -> None:
    """Score four rows from memory while the four before them, now in cache, are summed.

    Rows must be LANES long at least. Their last vector overlaps the one before it, so it has an r
    and sums of its own. `centre` is subtracted from each score, for use in the place of a shift v.
    """
    n, m = len(t), len(r)
    quarter, last, whole = _get_quarter_size(x, step, n), m - LANES, m // _PAIR * _PAIR
    rest = -(-(m - whole) // LANES) * LANES
    overlap = whole + rest - m
    end_r, end_sums = np.zeros(_PAIR), np.zeros((2, _PAIR))
    for j in range(m - whole):
        end_r[j if j < rest - LANES else j + overlap] = r[whole + j]
    ahead, zeros = AHEAD_BYTES // x.itemsize, splat_four((0.0, 0.0, 0.0, 0.0))
    by_t = by_f = zeros
    for i in range(quarter + 1):
        new = _get_quarter_starts(step, min(i, quarter - 1), quarter, n)
        old = _get_quarter_starts(step, max(i - 1, 0), quarter, n)
        scores = zeros
        for pair in range(0, whole, _PAIR):
            for start in new:
                for position in range(0, _PAIR, LINE):
                    prefetch_stream(x, start + pair + position + ahead)
            for half in range(2):
                j = pair + half * LANES
                scores = add_four_products(scores, _load_rows(x, new, j, v), load(r, j))
                z = _load_rows(x, old, j, v)
                store(sums, j, _add_combination(load(sums, j), z, by_t))
                if f is not None:
                    store(sums, m + j, _add_combination(load(sums, m + j), z, by_f))
        for position in range(0, rest, LANES):
            j = min(whole + position, last)
            for start in new:
                prefetch_stream(x, start + j + ahead)
            scores = add_four_products(scores, _load_rows(x, new, j, v), load(end_r, position))
            z = _load_rows(x, old, j, v)
            store(end_sums, position, _add_combination(load(end_sums, position), z, by_t))
            if f is not None:
                store(
                    end_sums,
                    _PAIR + position,
                    _add_combination(load(end_sums, _PAIR + position), z, by_f),
                )
        if i < quarter:
            a, b, c, d = (
                sum_lanes(scores[0]) - centre,
                sum_lanes(scores[1]) - centre,
                sum_lanes(scores[2]) - centre,
                sum_lanes(scores[3]) - centre,
            )
            for part, score in enumerate((a, b, c, d)):
                if i + part * quarter < n:
                    t[i + part * quarter] = score
            w0, w1, w2, w3 = _get_quarter_values(weights, i, quarter)
            by_t = splat_four((w0 * a, w1 * b, w2 * c, w3 * d))
            if f is not None:
                by_f = splat_four(_get_quarter_values(f, i, quarter))
    for j in range(m - whole):
        for row in range(2):
            sums[row, whole + j] += end_sums[row, j if j < rest - LANES else j + overlap]


@inline
def _prefetch_lines(x: Array, starts: Any, i: int, step: int, length: int) -> None:
    """A little further along four lines, or else into the lines after them."""
    position = i + AHEAD_BYTES // x.itemsize
    for start in starts:
        prefetch_stream(x, start + (position if position < length else position - length + step))


@inline
def _sum_columns(x: Array, step: int, v: Array, s: Array, f: Array | None, sums: Array) -> None:
    """In Fortran order: sums[0] += Z's and sums[1] += Z'f."""
    n, m = len(s), len(v)
    quarter, whole = _get_quarter_size(x, step, m), n // LANES * LANES
    for j in range(quarter):
        starts, shifts = (
            _get_quarter_starts(step, j, quarter, m),
            _get_quarter_values(v, j, quarter),
        )
        vj = splat_four(shifts)
        by_s = by_f = splat_four((0.0, 0.0, 0.0, 0.0))
        for i in range(0, whole, LANES):
            _prefetch_lines(x, starts, i, step, n)
            z = _load_differences(x, starts, i, vj)
            if f is not None:
                by_f = add_four_products(by_f, z, load(f, i))
            by_s = add_four_products(by_s, z, load(s, i))
        for part in range(4):
            column = j + part * quarter
            if column < m:
                Xs, Xf = sum_lanes(by_s[part]), sum_lanes(by_f[part])
                for i in range(whole, n):
                    z_ij = x[starts[part] + i] - shifts[part]
                    Xs += z_ij * s[i]
                    if f is not None:
                        Xf += z_ij * f[i]
                sums[0, column] += Xs
                sums[1, column] += Xf


@kernel
def sweep_by_columns(
    x: Array, step: int, v: Array, r: Array, f: Array | None, weights: Array, t: Array, sums: Array
) -> None:
    """The same for Fortran order, which takes two reads."""
    n, m = len(t), len(v)
    quarter, whole = _get_quarter_size(x, step, m), n // LANES * LANES
    t[:] = 0
    for j in range(quarter):
        starts = _get_quarter_starts(step, j, quarter, m)
        shifts, factors = _get_quarter_values(v, j, quarter), _get_quarter_values(r, j, quarter)
        vj, rj = splat_four(shifts), splat_four(factors)
        for i in range(0, whole, LANES):
            _prefetch_lines(x, starts, i, step, n)
            store(t, i, _add_combination(load(t, i), _load_differences(x, starts, i, vj), rj))
        for i in range(whole, n):
            for part in range(4):
                t[i] += (x[starts[part] + i] - shifts[part]) * factors[part]
    _sum_columns(x, step, v, t * weights, f, sums)


@kernel
def deflate(
    x: Array, u: Array, v: Array, r: Array, f: Array | None, weights: Array, t: Array, sums: Array
) -> None:
    """Deflate and score each row in place, then sum four at a time from cache."""
    n, m = len(t), len(v)
    Xt, Xf = np.zeros(m), np.zeros(m)
    for i in range(0, n, 4):
        for row in range(i, min(i + 4, n)):
            line, ui, score = _get_line(x, m, row, m), u[row], 0.0
            for j in range(m):
                z = line[j] - ui * v[j]
                line[j] = z
                score += z * r[j]
            t[row] = score
        x0, x1, x2, x3 = _get_four_lines(x, m, i, n, m)
        t0, t1, t2, t3 = _get_four_values(t, i)
        w0, w1, w2, w3 = _get_four_values(weights, i)
        s0, s1, s2, s3 = w0 * t0, w1 * t1, w2 * t2, w3 * t3
        for j in range(m):
            Xt[j] += x0[j] * s0 + x1[j] * s1 + x2[j] * s2 + x3[j] * s3
        if f is not None:
            f0, f1, f2, f3 = _get_four_values(f, i)
            for j in range(m):
                Xf[j] += x0[j] * f0 + x1[j] * f1 + x2[j] * f2 + x3[j] * f3
    for j in range(m):
        sums[0, j] += Xt[j]
        sums[1, j] += Xf[j]


@kernel
def add_column_sums(x: Array, step: int, v: Array, Ut: Array, sums: Array) -> None:
    """`Ut` is U transposed. Only its first two rows are summed here."""
    n, m = Ut.shape[1], len(v)
    quarter, whole, last = _get_quarter_size(x, step, n), m // LANES * LANES, (len(sums) - 1) * m
    for i in range(quarter):
        starts = _get_quarter_starts(step, i, quarter, n)
        w, y = _get_quarter_values(Ut[0], i, quarter), _get_quarter_values(Ut[1], i, quarter)
        by_w, by_y = splat_four(w), splat_four(y)
        for j in range(0, whole, LANES):
            for start in starts:
                prefetch_stream(x, start + j + AHEAD_BYTES // x.itemsize)
            z = _load_shifted(x, starts, j, load(v, j))
            a = z[0] * by_w[0], z[1] * by_w[1], z[2] * by_w[2], z[3] * by_w[3]
            store(sums, j, load(sums, j) + a[0] + a[1] + a[2] + a[3])
            store(sums, m + j, _add_combination(load(sums, m + j), z, by_y))
            store(sums, last + j, _add_combination(load(sums, last + j), z, a))
        for j in range(whole, m):
            for part in range(4):
                z_ij = x[starts[part] + j] - v[j]
                sums[0, j] += z_ij * w[part]
                sums[1, j] += z_ij * y[part]
                sums[-1, j] += z_ij * w[part] * z_ij


@kernel
def add_column_sums_by_columns(x: Array, step: int, v: Array, Ut: Array, sums: Array) -> None:
    """The same for Fortran order."""
    n, weights, y = Ut.shape[1], Ut[0], Ut[1]
    for j in range(len(v)):
        column, vj = _get_line(x, step, j, n), v[j]
        X1 = Xy = XX = 0.0
        for i in range(n):
            z = column[i] - vj
            X1 += z * weights[i]
            Xy += z * y[i]
            XX += z * weights[i] * z
        sums[0, j] += X1
        sums[1, j] += Xy
        sums[-1, j] += XX
