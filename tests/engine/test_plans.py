"""The model does not depend on the plan, and the planner's rates come from measurement."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import gpu_ppls
from gpu_ppls.backends.cpu import CpuDevice
from gpu_ppls.matrix.data_matrix import DataMatrix
from gpu_ppls.operators import (
    DeflatingOperator,
    DowndatedOperator,
    EigenbasisOperator,
    GramOperator,
    RowSpaceOperator,
    StreamingOperator,
    Workload,
    row_space,
)
from gpu_ppls.operators.passes import Sweeper
from gpu_ppls.training import rates
from gpu_ppls.training.planner import Step
from tests.engine.plans import LEAVE_ONE_OUT, fit_with_plan
from tests.launching import python
from tests.reference import Textbook, least_squares, refit_press, regression, relative_error

OPERATORS = [GramOperator, StreamingOperator, DeflatingOperator, RowSpaceOperator]


@pytest.mark.parametrize("operator", [*OPERATORS, DowndatedOperator, EigenbasisOperator])
def test_each_operator_alone_gives_the_same_press(device, operator):
    X, Y = regression(0, n=18, m=36, l=2)
    model = fit_with_plan([operator], X, Y, 3, folds=LEAVE_ONE_OUT, device=device)
    assert model.run.method == operator.method
    assert_allclose(model.validation.press, refit_press(X, Y, 3, np.arange(18)), rtol=1e-9)


@pytest.mark.parametrize("has_host_loop", [False, True])
@pytest.mark.parametrize(("l", "dpls"), [(1, False), (3, False), (6, True), (50, False)])
@pytest.mark.parametrize("operator", OPERATORS)
def test_the_loop_runs_on_the_host_or_on_cuda(operator, l, dpls, has_host_loop):
    X, Y = regression(1, n=20, m=40, l=l)
    steps = [Step(operator, has_host_loop=has_host_loop)]
    model = fit_with_plan(steps, X, Y, 12, dpls=dpls, scale="xy", device="cuda")
    assert (
        relative_error(model.coefficients(), Textbook(X, Y, 12, "xy", dpls).coefficients(12)) < 1e-8
    )


@pytest.mark.parametrize("l", [1, 3, 6])
@pytest.mark.parametrize("operator", [StreamingOperator, DeflatingOperator])
def test_factors_that_cuda_made_ahead_from_a_stale_s_are_made_again(monkeypatch, operator, l):
    restarts, restart = [], Sweeper.restart
    monkeypatch.setattr(Sweeper, "restart", lambda *a: restarts.append(1) or restart(*a))
    X, Y = regression(5, l=l)
    X[7] *= 1e6
    Y[7] *= 1e6
    model = fit_with_plan([operator], X, Y, 5, device="cuda")
    assert restarts
    assert relative_error(model.coefficients(), Textbook(X, Y, 5).coefficients(5)) < 1e-8


@pytest.mark.parametrize("operator", OPERATORS[:3])
def test_factors_that_cuda_made_beyond_the_rank_are_dropped(operator):
    rng = np.random.default_rng(0)
    X, Y = rng.standard_normal((40, 2)) @ rng.standard_normal((2, 12)), rng.standard_normal((40, 2))
    model = fit_with_plan([operator], X, Y, 12, device="cuda")
    assert model.n_components == 2
    assert relative_error(model.coefficients(), least_squares(X, Y)) < 1e-9


@pytest.fixture
def pass_seconds(monkeypatch):
    """The times that the measurements will report, by the name of the pass."""
    seconds = {}
    monkeypatch.setattr(rates, "_records", {})
    monkeypatch.setenv("GPU_PPLS_KERNELS", "arrays")  # the fused kernels time themselves too
    monkeypatch.setattr(rates.timeit, "timeit", lambda call, number: seconds[call.func.__name__])
    return seconds


@pytest.mark.parametrize(("sweep", "gram", "method"), [(1e-4, 1, "stream"), (1e-2, 1e-3, "gram")])
def test_a_close_call_follows_the_measured_rates(monkeypatch, pass_seconds, sweep, gram, method):
    monkeypatch.setattr(rates, "_MIN_SECONDS", 0)
    pass_seconds.update(sweep=sweep, compute_gram=gram)
    assert gpu_ppls.fit(*regression(0, n=3000, m=300), 12, device="cpu").run.method == method


def test_rates_are_measured_once_and_only_after_enough_work(pass_seconds):
    X, workload = DataMatrix(np.ones((50, 9)), CpuDevice(1), None), Workload(50, 9, 1, 3)
    assert rates.get_rates(X, workload, 0.2) == X.device.rates
    pass_seconds.update(sweep=0.5, compute_gram=2)
    measured = rates.get_rates(X, workload, 0.2)
    assert workload.estimate_sweep_seconds(measured) == pytest.approx(0.5)
    pass_seconds.clear()
    assert rates.get_rates(X, workload, 0.2) == measured


def test_measuring_leaves_a_bad_value_for_the_fit_to_name(monkeypatch):
    monkeypatch.setattr(rates, "_MIN_SECONDS", 0)
    monkeypatch.setattr(rates, "_records", {})
    X, y = regression(0, n=3000, m=300)
    X[5, 7] = np.inf
    with pytest.raises(gpu_ppls.InputError, match="row 5, column 7 is infinite"):
        gpu_ppls.fit(X, y, 12, device="cpu")


@pytest.mark.parametrize("operator", [*OPERATORS, DowndatedOperator, EigenbasisOperator])
def test_each_operator_gives_the_held_out_distances_of_refits(device, operator):
    (X, Y), repeats = regression(0, n=20, m=40, l=2), np.resize([1, 2, 0, 3, 1, 1, 1], 20)
    model = fit_with_plan([operator], X, Y, 3, repeats, folds=LEAVE_ONE_OUT, device=device)
    rows, distances = np.arange(20).repeat(repeats), []
    for row in rows:
        train = rows[rows != row]
        refit = Textbook(X[train], Y[train], 2)
        _, T, E = refit.apply(X[[row]], 2)
        distances.append(
            [(E**2).sum(), (T**2 / refit.apply(X[train], 2)[1].var(axis=0, ddof=1)).sum()]
        )
    mean, variance = np.mean(distances, axis=0), np.var(distances, axis=0)
    assert_allclose(
        model.validation.distances[:, :, 2], np.column_stack([mean, variance / mean**2])
    )


@pytest.mark.parametrize("first_call", ["", "fit()"], ids=["no pool yet", "pool shut down"])
def test_a_fit_runs_after_the_main_thread_has_ended(first_call):
    program = f"""
import threading, numpy as np, gpu_ppls
X = np.random.default_rng(0).normal(size=(20_000, 30))
def fit():
    return gpu_ppls.fit(X, X[:, 0], 30, device="cpu").coefficients()[0, 0]
{first_call}
threading.Thread(target=lambda: threading.main_thread().join() or print(fit())).start()
"""
    done = python("-c", program)
    assert float(done.stdout) == pytest.approx(1), done.stderr


def test_many_responses_of_a_small_wide_matrix_use_the_row_space(monkeypatch):
    bases, create_row_space = [], row_space.create_row_space
    monkeypatch.setattr(
        row_space, "create_row_space", lambda *a: bases.append(create_row_space(*a)) or bases[-1]
    )
    X, Y = regression(5, n=60, m=900, l=700)
    gpu_ppls.fit(X, Y, 5, device="cpu")
    assert len(bases) == 1 and bases[0]
