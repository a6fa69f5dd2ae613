"""Inputs that expose stray reads and writes, and comparison with the `Kernels` expressions."""

import math

import numpy as np

from gpu_ppls.backends.kernels import Kernels

MARGIN = 8  # elements: a multiple of 16 bytes
REFERENCE = Kernels(np, 1 << 17)


class Fenced:
    """A device array with NaN all round it, which poisons a stray read and shows a stray write."""

    def __init__(self, cupy, values, padding=0, offset=0):
        rows = values.reshape(math.prod(values.shape[:-1]), values.shape[-1])
        n, m = rows.shape
        host = np.full(2 * MARGIN + offset + n * (m + padding), np.nan, values.dtype)
        self._inner = lambda whole: whole[MARGIN + offset : -MARGIN].reshape(n, m + padding)[:, :m]
        self._inner(host)[...] = rows
        self._whole = cupy.asarray(host)
        self.array = self._inner(self._whole).reshape(values.shape)

    def get(self):
        whole = self._whole.get()
        values = self._inner(whole).copy()
        self._inner(whole)[...] = np.nan
        assert np.isnan(whole).all(), "a kernel wrote outside its array"
        return values.reshape(self.array.shape)


def matrix(n, m, dtype=np.float64):
    return (np.random.default_rng(n + m).standard_normal((n, m)) + 3).astype(dtype)


def assert_close(found, expected):
    """So tight that a single operation in float32 would fail it."""
    scale = np.abs(expected).max(initial=0)
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-12 * scale, equal_nan=False)


def check_sweep(device, host_X, X, *, options=("weights", "u", "out"), out_offset=0):
    """Compare the sweep on X with the expression on its host twin, and give the results."""
    (n, m), rng = host_X.shape, np.random.default_rng(1)
    shapes = {"v": m, "r": m, "f": n, "t": n, "weights": n, "u": n, "out": (n, m)}
    names = ("v", "r", "f", "t", *options)
    host = {name: rng.standard_normal(shapes[name]) for name in names}
    if "weights" in host:
        host["weights"] = abs(host["weights"])
    fenced = {
        name: Fenced(device.xp, values, offset=out_offset if name == "out" else 0)
        for name, values in host.items()
    }
    expected = REFERENCE.sweep(host_X, **host)
    sums = device.kernels.sweep(X, **{name: fence.array for name, fence in fenced.items()}).get()
    assert_close(sums[:-1], expected[:-1])
    assert_close(sums[-1], expected[-1])
    found = {name: argument.get() for name, argument in fenced.items()}
    for name in names:
        assert_close(found[name], host[name])
    return found | {"sums": sums}


def check_operation(device, name, host_arguments, X=None, host_X=False):
    """Compare a kernel with its expression: the result, and every array that it was given.

    X takes the place of `host_X` among the arguments.
    """
    fenced = [
        Fenced(device.xp, value) if isinstance(value, np.ndarray) and value is not host_X else None
        for value in host_arguments
    ]
    arguments = [
        fence.array if fence else X if value is host_X else value
        for fence, value in zip(fenced, host_arguments, strict=True)
    ]
    found = getattr(device.kernels, name)(*arguments)
    expected = getattr(REFERENCE, name)(*host_arguments)
    if name == "add_gram":
        device.kernels.symmetrize(arguments[0])
    if expected is not None:
        assert_close(found.get(), expected)
    for fence, value in zip(fenced, host_arguments, strict=True):
        if fence:
            assert_close(fence.get(), value)


def draw(*shapes):
    rng = np.random.default_rng(2)
    return [rng.standard_normal(shape) for shape in shapes]


def check_column_sums(device, host_X, X, count):
    n, m = host_X.shape
    check_operation(
        device, "add_column_sums", [host_X, *draw(m, (n, count), (count + 1, m))], X, host_X
    )


def check_project(device, host_X, X, count):
    n, m = host_X.shape
    check_operation(device, "project", [host_X, *draw(m, (count, m), (n, count))], X, host_X)


def check_residuals(device, host_X, X, count):
    n, m = host_X.shape
    arrays = draw(m, m, (count, m), (count, m), (n, count))
    check_operation(device, "compute_residuals", [host_X, *arrays], X, host_X)


def check_gram(device, host_X, X, l=1, is_weighted=False):
    n, m = host_X.shape
    Y, shift, weights = draw((n, l), m + l, n)
    arguments = [np.ones((m + l + 1,) * 2), host_X, Y, shift, abs(weights) if is_weighted else None]
    check_operation(device, "add_gram", arguments, X, host_X)


def check_products(device, host_X, X):
    check_column_sums(device, host_X, X, 2)
    check_project(device, host_X, X, 3)
    check_residuals(device, host_X, X, 3)
    check_gram(device, host_X[:, :140], X[:, :140])
