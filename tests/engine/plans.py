"""Fits that follow a plan of the test's own, in the place of the planner's."""

from gpu_ppls.distributed import Communicator
from gpu_ppls.matrix.inputs import create_samples
from gpu_ppls.model.fitting import fit_model
from gpu_ppls.progress import Monitor
from gpu_ppls.resampling.folds import FoldSpec
from gpu_ppls.training.options import FitOptions
from gpu_ppls.training.planner import ExecutionPlan, Step

LEAVE_ONE_OUT = FoldSpec(None)


def fit_with_plan(steps, X, Y, k, sample_weight=None, trial_rows=0, **options):
    """`steps` holds operators or `Step`s, and `options` are the fields of `FitOptions`."""
    steps = tuple(step if isinstance(step, Step) else Step(step) for step in steps)
    options = FitOptions(k, plan=ExecutionPlan(steps, trial_rows=trial_rows), **options)
    return fit_model(create_samples(X, Y, sample_weight), options, Communicator(), Monitor())
