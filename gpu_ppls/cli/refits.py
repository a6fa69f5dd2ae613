"""What `fit` adds to a model by refitting it: a permutation test and standard errors."""

from argparse import Namespace
from dataclasses import replace

import numpy as np

from gpu_ppls.distributed import Communicator
from gpu_ppls.matrix.inputs import Samples
from gpu_ppls.model import Model
from gpu_ppls.model.inference import (
    DrawSpec,
    compute_bootstrap,
    compute_jackknife,
    compute_permutation_test,
)
from gpu_ppls.model.records import PermutationScores
from gpu_ppls.progress import Monitor
from gpu_ppls.training.options import FitOptions


def add_inference(
    model: Model,
    samples: Samples,
    options: FitOptions,
    args: Namespace,
    comm: Communicator,
    monitor: Monitor,
) -> Model:
    """Collective. `options` are the model's, and must have folds."""
    k, folds = model.n_components, options.folds
    assert folds
    options = replace(options, n_components=k, survey=False, keep_predictions=False)
    if args.permutations and not k:
        model = replace(model, permutation_test=_create_null_test(model, args.permutations))
    elif args.permutations:
        draws = DrawSpec("permutations", args.permutations, None, folds.labels, args.seed)
        with monitor.enclose("permutations"):
            test = compute_permutation_test(samples, options, draws, comm, monitor)
        model = test.attach_to(model)
    if not (args.bootstrap or args.jackknife):
        return model
    method = "bootstrap" if args.bootstrap else "jackknife"
    with monitor.enclose(method):
        if not k:
            errors = np.zeros((model.n_features, model.n_responses))
        elif args.bootstrap:
            draws = DrawSpec("resamples", args.bootstrap, None, folds.labels, args.seed)
            errors = compute_bootstrap(samples, options, draws, comm, monitor).standard_errors
        else:
            if folds.order == "forward":  # the default of a series; the jackknife needs a partition
                options = replace(options, folds=replace(folds, order="consecutive"))
            jackknife = compute_jackknife(samples, options, comm, monitor)
            errors = jackknife.standard_errors
            model = replace(model, jackknife_degrees=jackknife.degrees_of_freedom)
    return replace(model, standard_errors=errors, standard_error_method=method)


def _create_null_test(model: Model, count: int) -> PermutationScores:
    """Without factors a model ignores X, so every pairing of X and Y has the same score."""
    score = 0.0
    if validation := model.validation:
        errors = validation.balanced_error
        score = float(validation.q2[0].mean() if errors is None else 1 - errors[0])
    return PermutationScores(score, np.full(count, score), 1.0)
