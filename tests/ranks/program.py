"""Run under mpiexec: fit each case on this rank's rows, and compare with independent answers."""

import json
import os
import sys
from functools import partial

import numpy as np
from mpi4py import MPI

import gpu_ppls
from tests.reference import Textbook, hard_validations, refit_press, regression, relative_error
from tests.resampling import cases

comm, device = MPI.COMM_WORLD, sys.argv[2]


def own_rows(n, layout):
    """Uneven shares. "gaps" also leaves the coordinator, and every second rank, without rows."""
    sizes = np.arange(1.0, comm.size + 1)
    if layout == "gaps" and comm.size > 1:
        sizes[::2] = 0
    edges = np.round(np.append(0, sizes.cumsum()) / sizes.sum() * n).astype(int)
    return slice(edges[comm.rank], edges[comm.rank + 1])


def check_rank_agreement(model):
    """The model's numbers, which must be the same to the last bit on every rank."""
    numbers = np.concatenate([model.coefficients().ravel(), model.intercept(), model.limits()])
    assert all(np.array_equal(numbers, other, equal_nan=True) for other in comm.allgather(numbers))
    assert model.run.device_buffers or os.environ.get("GPU_PPLS_CUDA_AWARE") != "1"
    return numbers


def fits():
    X, Y = regression(0, n=53, m=9, l=2)
    X = X + 1e6 + np.linspace(0, 30, 53)[:, None]  # so that the ranks' means differ
    repeats = np.arange(53) % 3
    for method in ("gram", "stream", "deflate"):
        for layout, scale, counts in (("uneven", "none", None), ("gaps", "xy", repeats)):
            rows, options = own_rows(53, layout), {"scale": scale, "method": method}
            weights = None if counts is None else counts[rows]
            model = gpu_ppls.fit(
                X[rows],
                Y[rows],
                5,
                sample_weight=weights,
                device=device,
                comm=comm,
                survey=True,
                **options,
            )
            plain = (A if counts is None else A.repeat(counts, 0) for A in (X, Y))
            expected = Textbook(*plain, 5, scale).coefficients(5)
            yield f"{method}, {layout}", relative_error(model.coefficients(), expected)

            alone = gpu_ppls.fit(
                X, Y, 5, sample_weight=counts, device="cpu", survey=True, **options
            )
            yield (
                f"{method}, {layout}, limits",
                relative_error(check_rank_agreement(model)[-4:], alone.limits()),
            )
            assert model.survey.labels == alone.survey.labels
            yield f"{method}, {layout}, survey", relative_error(model.survey.t2, alone.survey.t2)

    given = (X, Y) if comm.rank == comm.size - 1 else (None, None)
    model = gpu_ppls.fit(*given, 5, device=device, comm=comm)
    yield "None for no rows", relative_error(model.predict(X), Textbook(X, Y, 5).predict(X, 5))


def validations():
    for name, (X, Y, k, labels) in hard_validations().items():
        rows = own_rows(len(X), "uneven")
        cv = gpu_ppls.cross_validate(
            X[rows], Y[rows], k, folds=labels[rows], scale="x", device=device, comm=comm
        )
        check_rank_agreement(cv.model)
        yield name, np.abs(cv.press / refit_press(X, Y, k, labels, scale="x") - 1).max()

    X, y = regression(1)
    rows = own_rows(60, "gaps")
    groups = np.arange(60) % 7
    own_groups = groups[rows] if len(y[rows]) else None
    cv = gpu_ppls.cross_validate(X[rows], y[rows], 2, folds="loo", groups=own_groups, comm=comm)
    yield "no groups for no rows", relative_error(cv.press, refit_press(X, y, 2, groups))
    for method in ("gram", "stream", "deflate"):
        for folds, order in ((4, "random"), (3, "interleaved"), (20, "consecutive")):
            options = {"folds": folds, "order": order, "method": method}
            cv = gpu_ppls.cross_validate(X[rows], y[rows], 2, device=device, comm=comm, **options)
            alone = gpu_ppls.cross_validate(X, y, 2, device="cpu", **options)
            yield f"{method}, {folds} {order}", relative_error(cv.press, alone.press)
            distances = (each.model.validation.distances for each in (cv, alone))
            yield f"{method}, {folds} {order}, distances", relative_error(*distances)


def resamplings():
    for number, case in enumerate(cases.ALL if device == "cpu" else cases.QUICK[1::2]):
        rows = partial(own_rows, layout="gaps" if number % 3 == 2 else "uneven")
        yield from cases.compare_all(case, rows, device=device, comm=comm)
    (X, y), rows = regression(0), own_rows(60, "gaps")
    labels = np.where(y > 5, "1", "x")
    given = (X[rows], labels[rows]) if len(y[rows]) else (None, None)
    test = gpu_ppls.run_permutation_test(*given, 2, 4, folds="loo", device=device, comm=comm)
    alone = gpu_ppls.run_permutation_test(X, labels, 2, 4, folds="loo", device="cpu")
    yield "classes", relative_error(test.permutation_scores, alone.permutation_scores)


parts = {"fits": fits, "validations": validations, "resamplings": resamplings}
errors = dict(parts[sys.argv[1]]())
if comm.rank == 0:
    print(json.dumps(errors))
