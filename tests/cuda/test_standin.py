"""The stand-in offers nothing that CuPy lacks, and refuses what CuPy or a GPU would."""

import itertools
import json

import numpy as np
import pytest

from tests.launching import python

DOUBLE = """extern "C" __global__ void twice(const float* x, int n, double* y) {
  if (threadIdx.x < n) y[threadIdx.x] = 2 * x[threadIdx.x];
}"""


@pytest.fixture(autouse=True)
def only_on_the_standin(standin):
    pass


@pytest.fixture(scope="module")
def real():
    listed = python("-m", "tests.cuda.api_listing", env={"PYTHONPATH": ""})
    if "No module named 'cupy'" in listed.stderr:
        pytest.skip("real CuPy is not installed")
    assert listed.returncode == 0, listed.stderr
    return json.loads(listed.stdout)


def test_names_and_signatures_are_cupys(cupy, real):
    from tests.cuda.api_listing import listing

    offered = listing()
    for name, keywords in cupy._routines.KEYWORDS.items():
        offered[name if "." in name else f"cupy.{name}"] = ["*", *keywords]
    # The stand-in's modules import each other's helpers, which are not on offer.
    helpers = ("compute", "asarray", "ndarray", "settings", "SimpleNamespace", "SHARED_LIMIT")
    for name in list(offered):
        if not name.startswith("cupy.") and name.partition(".")[2] in helpers:
            del offered[name]
    assert len(offered) > 400
    assert offered.keys() - real.keys() == set()
    for name, ours in offered.items():
        theirs = real[name]
        if ours is None or theirs is None or name == "cupy.ndarray":
            continue
        named = [parameter for parameter in ours if not parameter.startswith("*")]
        positional = list(itertools.takewhile(named.__contains__, ours))
        assert "*args" in theirs or positional == theirs[: len(positional)], name
        assert set(named) <= set(theirs) or {"*args", "**kwargs"} & set(theirs), name


SYRK = """
import json
from unittest.mock import MagicMock
from tests.cuda.api_listing import cublas, cupy
from gpu_ppls.backends.cuda.kernels import CudaKernels

def at(address, *shape):
    memory = cupy.cuda.UnownedMemory(address, 1 << 12, None, device_id=0)
    return cupy.ndarray(shape, float, cupy.cuda.MemoryPointer(memory, 0))

cublas.device = MagicMock()
CudaKernels._add_outer_products(None, at(1 << 20, 3, 3), at(1 << 30, 10, 3))
_, fill, transpose, n, k, _, a, lda, _, c, ldc = cublas.cublas.dsyrk.call_args.args
print(json.dumps([fill, transpose, n, k, a, lda, c, ldc]))
"""


def test_what_real_cupy_asks_of_cublas_for_a_gram(real):
    """To cuBLAS, Z is 3×10 and G's upper triangle is the lower one. Neither is a copy."""
    ran = python("-c", SYRK, env={"PYTHONPATH": ""})
    lower, plain = 0, 0
    assert json.loads(ran.stdout or "0") == [lower, plain, 3, 10, 1 << 30, 3, 1 << 20, 3], (
        ran.stderr
    )


COMPILE = """
from cupy.cuda import compiler
from tests.cuda.machine_code import H100, all_plans

compiler._get_arch_for_options_for_nvrtc = lambda arch: ("-arch=sm_90", "cubin")  # asks the GPU
for variant in {plan.variant.name: plan.variant for _, plan in all_plans(H100)}.values():
    cubin, _ = compiler.compile_using_nvrtc(variant.source, variant.options)
    print(variant.name, variant.name.encode() in cubin)
"""


def test_real_cupy_compiles_each_kernel_as_it_is_given(real):
    ran = python("-c", COMPILE, env={"PYTHONPATH": ""})
    assert ran.stdout.split()[1::2] == ["True"] * 6, ran.stderr


@pytest.mark.parametrize(
    "misuse",
    [
        lambda xp, a: a + np.ones(3),
        lambda xp, a: np.ones(3) * a,
        lambda xp, a: a + [1, 2, 3],  # noqa: RUF005
        lambda xp, a: np.ones(3) @ a,
        lambda xp, a: np.asarray(a),
        lambda xp, a: np.ones(3)[a > 0],
        lambda xp, a: np.ones(3).__setitem__(slice(None), a),
        lambda xp, a: a.__setitem__(slice(None), np.ones(3)),
        lambda xp, a: xp.concatenate([a, np.ones(3)]),
        lambda xp, a: xp.sum([1, 2]),
        lambda xp, a: a.max(initial=0),
        lambda xp, a: xp.divide(a, a, where=a > 0),
        lambda xp, a: xp.einsum("i,i->i", a, a, out=a),
        lambda xp, a: xp.asarray(["text"]),
        lambda xp, a: a.get(out=np.ones(3, np.float32)),
        lambda xp, a: memoryview(a),
        lambda xp, a: range(a.argmax()),
    ],
)
def test_refusals(cupy, misuse):
    with pytest.raises((TypeError, ValueError)):
        misuse(cupy, cupy.ones(3))


@pytest.mark.parametrize(
    "read",
    [
        lambda a: float(a[0]),
        lambda a: bool(a.any()),
        lambda a: a.sum().item(),
        lambda a: a.get(),
        lambda a: a.nonzero(),
        lambda a: a[a > 0],
        lambda a: a[: a.argmax()],
        lambda a: f"{a[0]:.1f}",
    ],
)
def test_reading_a_value_counts_as_a_wait(cupy, standin, read):
    with standin.counting() as counts:
        read(cupy.ones(3))
    assert counts.synchronizations == 1


def test_views_are_free_and_operations_are_launches(cupy, standin):
    a = cupy.ones((4, 6))
    with standin.counting() as views:
        a.T[1:, None].swapaxes(0, 1), a.reshape(-1), a[1, 2], a.astype(float, copy=False)
    with standin.counting() as operations:
        a[0] += (np.float64(2) * a @ a.T).sum()
        a[np.array([0, 2])]
    assert views == standin.Counts()
    assert (operations.launches, operations.uploads, operations.synchronizations) == (6, 1, 0)


def test_new_memory_is_poisoned(cupy):
    assert np.isnan(cupy.empty(3).get()).all()
    assert np.isnan(np.frombuffer(cupy.cuda.alloc_pinned_memory(8), float)).all()


def test_another_gpus_array_is_refused(cupy):
    a = cupy.ones(3)
    with cupy.cuda.Device(1), pytest.raises(ValueError, match="current device"):
        a + 1


def test_syrk_fills_one_triangle_and_copies_for_a_fortran_result(cupy, standin):
    from cupy import cublas

    Z = cupy.ones((100, 2))
    with standin.counting() as counts:
        assert cublas.syrk("T", Z).tolist() == [[100, 100], [0, 100]]
    assert counts.allocated_bytes > Z.nbytes
    with pytest.raises(AssertionError, match="silently wrong"):
        cublas.syrk("T", Z[::2])


def test_kernel_arguments_are_checked(cupy):
    kernel, x, y = cupy.RawKernel(DOUBLE, "twice"), cupy.ones(3, np.float32), cupy.empty(3)
    three = np.int32(3)
    kernel((1,), (32,), (x, three, y))
    assert y.tolist() == [2, 2, 2]
    for wrong in [(x, 3, y), (y, three, y), (x.get(), three, y), (x, three), (x, three, 1)]:
        with pytest.raises(TypeError):
            kernel((1,), (32,), wrong)
    with pytest.raises(AssertionError, match="limit was not raised"):
        kernel((1,), (32,), (x, three, y), shared_mem=50_000)


SEND = """
import cupy, numpy
from mpi4py import MPI
a, b = cupy.ones(3), numpy.zeros(3)
{}
MPI.COMM_SELF.Allreduce([a, MPI.DOUBLE], b)
print(b)
"""


@pytest.mark.parametrize(
    ("aware", "wait", "outcome"),
    [
        ("0", "cupy.cuda.Device().synchronize()", "not CUDA-aware"),
        ("1", "", "queued work still uses"),
        ("1", "cupy.cuda.Device().synchronize()", "[1. 1. 1.]"),
    ],
)
def test_device_arrays_in_mpi(aware, wait, outcome):
    ran = python("-c", SEND.format(wait), env={"STANDIN_CUDA_AWARE_MPI": aware})
    assert outcome in ran.stdout + ran.stderr


def test_equal_kernels_share_their_shared_memory_limit(cupy):
    first, second = (cupy.RawKernel(DOUBLE, "twice", ("-DSHARED_LIMIT=1",)) for _ in range(2))
    first.max_dynamic_shared_size_bytes = 60_000
    second.max_dynamic_shared_size_bytes = 50_000
    assert first.max_dynamic_shared_size_bytes == 50_000


def test_dot_rejects_a_strided_output(cupy):
    A = cupy.ones((2, 2))
    with pytest.raises(ValueError, match="C-contiguous"):
        A.dot(A, out=cupy.empty((2, 3))[:, :2])
