"""What each factor and each batch of resamples asks of the GPU, counted on the stand-in."""

from functools import partial

import numpy as np
import pytest

import gpu_ppls
from gpu_ppls.backends.cuda import CudaDevice
from gpu_ppls.operators import (
    GramOperator,
    RowSpaceGramOperator,
    RowSpaceOperator,
    StreamingOperator,
)
from gpu_ppls.training.planner import ExecutionPlan, Step
from gpu_ppls.training.trainer import Trainer
from tests.engine.plans import fit_with_plan

METHODS = pytest.mark.parametrize("method", ["gram", "stream", "deflate"])
FEW, MANY = 3, 9


def data(n, m, l):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((n, m)) * np.geomspace(1, 0.01, m)
    return X, X @ rng.standard_normal((m, l)) + rng.standard_normal((n, l))


def per_factor(standin, run, X, Y, **options):
    """The counts that one more factor adds."""
    totals = []
    CudaDevice(0)  # its check of the tensor cores runs once
    for k in (FEW, MANY):
        with standin.counting() as counts:
            run(X, Y, k, device="cuda", **options)
        totals.append(vars(counts))
    few, many = totals
    return standin.Counts(**{name: (many[name] - few[name]) / (MANY - FEW) for name in few})


@METHODS
@pytest.mark.parametrize(("l", "dpls"), [(1, False), (3, False), (3, True), (20, False)])
def test_one_wait_and_few_launches_a_factor(standin, method, l, dpls):
    counts = per_factor(standin, gpu_ppls.fit, *data(200, 40, l), method=method, dpls=dpls)
    assert counts.synchronizations == (0 if method == "gram" else 1)
    assert counts.solver_calls == 0
    assert counts.raw_launches == (0 if method == "gram" else 2)
    assert counts.launches <= 4


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("run", "max_launches", "max_synchronizations"),
    [(gpu_ppls.fit, 60, 8), (gpu_ppls.cross_validate, 500, 15)],
)
def test_whole_jobs_by_gram(standin, run, max_launches, max_synchronizations, dtype):
    X, Y = data(600, 500, 1)
    with standin.counting() as counts:
        run(X.astype(dtype), Y, 30, method="gram", device="cuda")
    assert counts.launches <= max_launches
    assert counts.synchronizations <= max_synchronizations


def test_a_stream_factor_of_500_columns(standin):
    counts = per_factor(standin, gpu_ppls.fit, *data(600, 500, 1), method="stream")
    assert counts.launches <= 4


@pytest.mark.parametrize("l", [1, 3])
def test_one_model_on_the_gpu_waits_once_in_several_factors(standin, l):
    run = partial(fit_with_plan, [Step(StreamingOperator, has_host_loop=False)])
    assert per_factor(standin, run, *data(200, 40, l)).synchronizations <= 0.5


@METHODS
def test_transfers_and_launches_do_not_grow_with_rows(standin, method):
    short, tall = (
        per_factor(standin, gpu_ppls.fit, *data(n, 40, 1), method=method) for n in (200, 2000)
    )
    for name in ("launches", "uploaded_bytes", "downloaded_bytes"):
        assert getattr(short, name) == getattr(tall, name)


@pytest.mark.parametrize(("l", "dpls"), [(1, False), (3, False), (3, True)])
@pytest.mark.parametrize(("method", "folds"), [("gram", 10), ("gram", "loo"), ("stream", 10)])
def test_a_batch_of_folds_waits_once_in_several_factors(standin, method, folds, l, dpls):
    X, Y = data(120, 40, l)
    counts = per_factor(
        standin, gpu_ppls.cross_validate, X, Y, method=method, folds=folds, dpls=dpls
    )
    assert counts.synchronizations <= 0.5


@METHODS
def test_x_crosses_the_bus_once(standin, method):
    X, Y = data(2000, 100, 1)
    with standin.counting() as counts:
        gpu_ppls.fit(X, Y, MANY, method=method, device="cuda")
    assert X.nbytes < counts.uploaded_bytes < 1.1 * X.nbytes


@pytest.mark.parametrize("method", ["gram", "stream"])
@pytest.mark.parametrize("order", ["C", "F"])
def test_x_on_the_gpu_is_never_copied_whole(cupy, standin, memory_limit, method, order):
    X, Y = data(20_000, 100, 1)
    on_card = cupy.asarray(X, np.float32, order)
    memory_limit(on_card.nbytes // 2)
    with standin.counting() as counts:
        model = gpu_ppls.fit(on_card, Y, FEW, method=method)
    assert model.run.devices == ["cuda:0"]
    assert counts.downloaded_bytes < on_card.nbytes / 20
    np.testing.assert_array_equal(on_card.get(), X.astype(np.float32))


RESAMPLING_RUNS = {
    "permutations": partial(gpu_ppls.run_permutation_test, folds=2),
    "bootstrap": gpu_ppls.run_bootstrap,
}
WIDE, TALL = (16, 60), (60, 8)


def count_resampling(standin, name, shape, resample_count):
    CudaDevice(0)
    with standin.counting() as counts:
        RESAMPLING_RUNS[name](*data(*shape, 1), FEW, resample_count, device="cuda")
    return np.array([counts.launches, counts.synchronizations, counts.uploads])


@pytest.mark.parametrize("shape", [WIDE, TALL])
@pytest.mark.parametrize("name", RESAMPLING_RUNS)
def test_default_plans_launch_nothing_per_resample(standin, name, shape):
    few, many = (count_resampling(standin, name, shape, count) for count in (8, 80))
    # The products launch a kernel for every 32 vectors, up to 128.
    assert many[0] <= 1.15 * few[0]
    assert many[1:].tolist() == few[1:].tolist()


@pytest.mark.parametrize(
    ("name", "shape", "operator"),
    [
        ("permutations", WIDE, RowSpaceGramOperator),
        ("permutations", WIDE, StreamingOperator),
        ("permutations", TALL, GramOperator),
        ("bootstrap", WIDE, RowSpaceOperator),
        ("bootstrap", TALL, StreamingOperator),
        ("bootstrap", TALL, GramOperator),
    ],
)
def test_counts_grow_with_batches_of_resamples(standin, monkeypatch, name, shape, operator):
    fit_models, unpermuted_count = Trainer.fit_models, name == "permutations"

    def count_batches(batch_count, batch_size):
        plan = ExecutionPlan((Step(operator, batch_size),))
        monkeypatch.setattr(
            Trainer, "fit_models", lambda self, _, *others: fit_models(self, plan, *others)
        )
        return count_resampling(standin, name, shape, batch_count * batch_size - unpermuted_count)

    # With fewer resamples than rows, the row space restores each batch's coefficients at once.
    # A single batch of permutations would be uploaded once for all folds.
    two, three, four = (count_batches(batch_count, 18) for batch_count in (2, 3, 4))
    assert (three > two).all()
    assert (four - three).tolist() == (three - two).tolist()
    assert count_batches(2, 30).tolist() == two.tolist()


@pytest.mark.parametrize("has_host_loop", [False, True])
@pytest.mark.parametrize(("m", "l"), [(120, 100), (100, 300)])
def test_many_responses_take_no_full_eigendecomposition(standin, monkeypatch, m, l, has_host_loop):
    import scipy.linalg

    sizes = []

    def record_size(solve, A, *arguments, **keywords):
        sizes.append(A.shape[-1])
        return solve(A, *arguments, **keywords)

    for module in (np.linalg, scipy.linalg):
        for name in ("eigh", "svd"):
            monkeypatch.setattr(module, name, partial(record_size, getattr(module, name)))
    run = partial(fit_with_plan, [Step(GramOperator, has_host_loop=has_host_loop)])
    counts = per_factor(standin, run, *data(150, m, l))
    assert counts.solver_calls == 0
    assert 0 < max(sizes) <= min(m, l) // 2
    assert counts.downloaded_bytes < 8 * min(m, l) ** 2 / 2
    assert counts.synchronizations <= (0 if has_host_loop else 4)
