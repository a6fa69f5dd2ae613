"""Small folds in the coordinates where X'X is diagonal, against plain refits."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from gpu_ppls.backends.cpu import CpuDevice
from gpu_ppls.distributed import Communicator
from gpu_ppls.matrix.data_matrix import DataMatrix
from gpu_ppls.matrix.shard import Shard
from gpu_ppls.operators import (
    DowndatedOperator,
    EigenbasisOperator,
    GramOperator,
    StreamingOperator,
    Workload,
)
from gpu_ppls.operators.eigenbasis import Eigenbasis
from gpu_ppls.resampling.folds import FoldSpec
from gpu_ppls.training.planner import create_plan
from tests.engine.plans import LEAVE_ONE_OUT, fit_with_plan
from tests.reference import hard_validations, refit_press, regression

HARD = {name: case for name, case in hard_validations().items() if "4 folds" not in name}
GRAM = (EigenbasisOperator, DowndatedOperator, GramOperator)
AUTO = (*GRAM, StreamingOperator)


def validate(steps, X, Y, k, folds=LEAVE_ONE_OUT, **options):
    return fit_with_plan(steps, X, Y, k, folds=folds, **options).validation


@pytest.fixture
def acceptances(monkeypatch):
    """Whether each fold that was tried in the eigenbasis stood clear of its error."""
    outcomes, resolves = [], Eigenbasis.check_factors

    def watched(*arguments):
        flags = resolves(*arguments)
        outcomes.extend(flags)
        return flags

    monkeypatch.setattr(Eigenbasis, "check_factors", watched)
    return outcomes


@pytest.fixture
def forced_acceptances(monkeypatch, acceptances):
    monkeypatch.setattr(EigenbasisOperator, "is_promising", lambda *_: True)
    return acceptances


@pytest.mark.parametrize("case", HARD)
def test_hard_cases_match_refits(device, forced_acceptances, case):
    X, Y, k, labels = HARD[case]
    cv = validate(AUTO, X, Y, k, FoldSpec(None, labels), device=device)
    assert_allclose(cv.press, refit_press(X, Y, len(cv.press) - 1, labels), rtol=1e-7)


@pytest.mark.parametrize(("l", "dpls"), [(1, False), (3, False), (3, True)])
def test_weights_and_a_constant_column(device, forced_acceptances, l, dpls):
    (X, Y), weights = regression(0, n=36, m=7, l=l), np.resize([2, 0, 1, 3], 36)
    X[:, 4] = 0.1
    options = {"dpls": dpls, "device": device}
    cv = validate(GRAM, X, Y, 4, sample_weight=weights, **options)
    rows = np.arange(36).repeat(weights)
    assert len(forced_acceptances) > 20 and all(forced_acceptances)
    assert_allclose(cv.press, refit_press(X[rows], Y[rows], 4, rows, dpls=dpls), rtol=1e-10)


def test_small_columns_beside_large_ones_stay_exact(device, forced_acceptances):
    X, y = regression(1, n=40, m=6)
    X *= np.resize([1, 2e-4], 6)
    cv = validate(GRAM, X, y, 5, device=device)
    assert len(forced_acceptances) == 40 and not any(forced_acceptances)
    assert_allclose(cv.press, refit_press(X, y, 5, np.arange(40)), rtol=1e-10)


def test_a_fold_that_loses_a_direction_goes_on_alone(device, forced_acceptances):
    X, y = regression(2, n=40, m=5)
    X[:, 4] = X[:, 3] + 1e-4 * X[:, 4]
    X[17, 4] += 1
    cv = validate(AUTO, X, y, 5, device=device)
    assert np.flatnonzero(~np.array(forced_acceptances)).tolist() == [17]
    assert_allclose(cv.press, refit_press(X, y, 5, np.arange(40)), rtol=1e-7)


@pytest.mark.parametrize(
    ("units", "scale", "tried"), [(1, "none", 40), (1, "x", 0), (1e-4, "none", 0)]
)
def test_it_is_tried_only_where_it_can_be_exact(acceptances, units, scale, tried):
    X, y = regression(3, n=40, m=8)
    X[:, 2:] *= units
    cv = validate(GRAM, X, y, 4, scale=scale, device="cpu")
    assert acceptances == [True] * tried
    assert_allclose(cv.press, refit_press(X, y, 4, np.arange(40), scale=scale), rtol=1e-9)


def test_it_suits_many_folds_of_fewer_rows_than_factors_if_there_is_room(monkeypatch):
    cpu = CpuDevice(1)

    def is_planned(fold_count, fold_rows, m):
        n = fold_count * fold_rows
        X = DataMatrix(np.broadcast_to(1.0, (n, m)), cpu, None)
        shard = Shard(X, np.empty((n, 1)), None, 0, n, None, Communicator(), None)
        plan = create_plan("gram", Workload(n, m, 1, 20, 8, fold_count, n), shard, 1)
        return plan.steps[0].operator is EigenbasisOperator

    assert is_planned(5000, 1, 300)
    assert not is_planned(50, 1, 300)
    assert not is_planned(5000, 20, 300)
    assert is_planned(5000, 1, 1000)
    monkeypatch.setattr(cpu, "get_free_memory", lambda _: 55 * 10**6)
    assert not is_planned(5000, 1, 1000)
