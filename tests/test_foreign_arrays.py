"""Arrays of other libraries. The classes here fail as PyTorch's and JAX's do."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import gpu_ppls
from gpu_ppls.sklearn import PLSRegression

X = np.random.default_rng(0).integers(0, 8, (30, 4)).astype(np.float32)  # exact in every type


class Tensor:
    dtype = "torch.bfloat16"

    def __init__(self, values):
        self.float = lambda: values

    def __array__(self, *args, **keywords):
        raise TypeError("Got unsupported ScalarType BFloat16")


class ShardedArray:
    def __dlpack_device__(self):
        raise BufferError("__dlpack__ only supported for unsharded arrays.")


FITS = pytest.mark.parametrize(
    "fit", [lambda X, y: gpu_ppls.fit(X, y, 2), lambda X, y: PLSRegression().fit(X, y)]
)


@FITS
@pytest.mark.parametrize("dtype", ["torch", "bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_narrow_floats_give_the_model_of_their_values(fit, dtype):
    def convert(values):
        if dtype == "torch":
            return Tensor(values)
        return values.astype(getattr(pytest.importorskip("ml_dtypes"), dtype))

    predicted = fit(convert(X), convert(X[:, 0])).predict(convert(X))
    assert_allclose(predicted, fit(X, X[:, 0]).predict(X), atol=1e-12)


@FITS
def test_a_sharded_array_is_refused(fit):
    for arguments in ((ShardedArray(), X[:, 0]), (X, ShardedArray())):
        with pytest.raises(gpu_ppls.InputError, match=r"ShardedArray.*move it to one device"):
            fit(*arguments)
