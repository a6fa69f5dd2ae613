"""Permutation tests, the bootstrap and the jackknife, from start to end.

Call each `compute_` function inside `comm.propagate_errors()`.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from gpu_ppls.backends.selection import to_host
from gpu_ppls.distributed import Communicator
from gpu_ppls.errors import InputError
from gpu_ppls.matrix.inputs import Samples
from gpu_ppls.model.fitting import fit_model
from gpu_ppls.model.job import Job
from gpu_ppls.model.model import Model
from gpu_ppls.model.records import PermutationScores
from gpu_ppls.operators import Workload
from gpu_ppls.progress import Monitor
from gpu_ppls.resampling import draws
from gpu_ppls.resampling.coefficients import BootstrapCollector, JackknifeCollector
from gpu_ppls.resampling.folds import Folds, FoldSpec, check_seed, create_folds, number_groups
from gpu_ppls.resampling.permutation_scores import AccuracyCollector, ScoreCollector
from gpu_ppls.resampling.press import check_test_weights
from gpu_ppls.resampling.samples import ResampledArray
from gpu_ppls.resampling.splits import Splits
from gpu_ppls.rows import Array
from gpu_ppls.training.options import FitOptions, is_integer

MAX_DRAWS = 10**7

_MAX_FAMILY_COUNT = 500
_MODEL_TOLERANCE = 1e-5  # relative: far above the differences between methods
_TIE_TOLERANCE = 1e-10  # scores that differ by less are equal but for rounding


@dataclass(frozen=True)
class DrawSpec:
    """`count` random draws, unless the caller gave their `indexes`."""

    name: str  # "permutations" or "resamples"
    count: int
    indexes: Any = None
    groups: Array | None = None  # this rank's labels
    seed: int = 0


@dataclass(frozen=True)
class PermutationTest:
    """The result of `run_permutation_test`.

    Attributes
    ----------
    score : float
        Q², or the training R² without folds, averaged over the responses. For classes it is the
        balanced accuracy.
    permutation_scores : ndarray of shape (count,)
    p_value : float
        (1 + the number of permutation scores that reach `score`) / (1 + count).
    """

    score: float
    permutation_scores: Array
    p_value: float

    def attach_to(self, model: Model) -> Model:
        """A copy of `model` with this test, for its file and its report."""
        scores = PermutationScores(self.score, self.permutation_scores, self.p_value)
        return replace(_check_model(model), permutation_test=scores)


@dataclass(frozen=True)
class BootstrapResult:
    """The result of `run_bootstrap`.

    Attributes
    ----------
    model : Model
        Fitted to all rows.
    coefficients : ResampledArray of shape (m, l)
        The coefficients of every resample.
    weights, loadings : ResampledArray of shape (m, k), or None without `keep_factors`
        Each factor has the sign that brings its weights nearest to the model's.
    """

    model: Model
    coefficients: ResampledArray
    weights: ResampledArray | None = None
    loadings: ResampledArray | None = None

    @property
    def standard_errors(self) -> Array:
        """(m, l): the standard errors of the coefficients."""
        return self.coefficients.standard_errors

    def get_confidence_interval(self, level: float = 0.95) -> tuple[Array, Array]:
        """The coefficients' lower and upper percentiles, each (m, l)."""
        return self.coefficients.get_confidence_interval(level)

    def attach_to(self, model: Model) -> Model:
        """A copy of `model` with these standard errors, for its file and its report."""
        return _attach_errors(model, self, "bootstrap", None)


@dataclass(frozen=True)
class JackknifeResult:
    """The result of `run_jackknife`.

    Attributes
    ----------
    model : Model
        Fitted to all rows.
    standard_errors : ndarray of shape (m, l)
        The standard errors of the coefficients.
    degrees_of_freedom : int
        The number of folds minus 1.
    """

    model: Model
    standard_errors: Array
    degrees_of_freedom: int

    @cached_property
    def t_values(self) -> Array:
        """(m, l): the coefficients over their standard errors, and 0 for a constant column."""
        B = self.model.coefficients()
        with np.errstate(divide="ignore", invalid="ignore"):
            return np.where(B != 0, B / self.standard_errors, 0)

    @cached_property
    def p_values(self) -> Array:
        """(m, l): the two-sided p-values of the coefficients, from Student's t distribution."""
        from scipy.special import stdtr

        return np.asarray(2 * stdtr(self.degrees_of_freedom, -abs(self.t_values)))

    def attach_to(self, model: Model) -> Model:
        """A copy of `model` with these standard errors, for its file and its report."""
        return _attach_errors(model, self, "jackknife", self.degrees_of_freedom)


def _check_model(model: Any) -> Model:
    if not isinstance(model, Model):
        raise InputError(
            f"model must be a Model, such as a result's `model`, got {type(model).__name__}"
        )
    return model


def _attach_errors(
    model: Model, result: BootstrapResult | JackknifeResult, method: str, degrees: int | None
) -> Model:
    given, own = _check_model(model).coefficients(), result.model.coefficients()
    if given.shape != own.shape or abs(given - own).max() > _MODEL_TOLERANCE * abs(own).max():
        raise InputError(
            f"model's coefficients are not those of this {method}: run it with the same rows "
            f"and keywords, and k={model.n_components}"
        )
    errors = result.standard_errors
    return replace(
        model, standard_errors=errors, standard_error_method=method, jackknife_degrees=degrees
    )


def _check_draws(spec: DrawSpec, job: Job) -> tuple[int, Array | None, Array | None, Array]:
    """Collective: the count, the given indexes, and the groups and weights of all ranks' rows."""
    comm, count, indexes = job.comm, spec.count, spec.indexes
    min_count = 2 if spec.name == "resamples" else 1
    check_seed(spec.seed)
    if len(set(comm.allgather((repr(count), spec.seed, indexes is None)))) > 1:
        raise InputError(f"the ranks disagree on n_{spec.name}, {spec.name} or seed")
    if indexes is not None:
        indexes = draws.parse_indexes(indexes, spec.name, job.total_rows, comm)
        count = len(indexes)
    if not (is_integer(count) and min_count <= count <= MAX_DRAWS):
        raise InputError(
            f"the number of {spec.name} must be a whole number from {min_count} to "
            f"{MAX_DRAWS:,}, got {count!r}"
        )
    n, groups, weights = len(job.samples.Y), None, job.samples.weights
    has_groups = {given for given, rows in comm.allgather((spec.groups is not None, n)) if rows}
    if len(has_groups) > 1:
        raise InputError("the ranks disagree on whether rows have groups")
    if has_groups.pop():
        groups = number_groups(np.empty(0) if spec.groups is None else spec.groups, comm)
    weights = np.ones(job.total_rows) if weights is None else comm.concatenate(weights)
    return int(count), indexes, groups, weights


def compute_permutation_test(
    samples: Samples, options: FitOptions, spec: DrawSpec, comm: Communicator, monitor: Monitor
) -> PermutationTest:
    """With `options.folds`, the score is held-out. With `options.classes`, it is an accuracy."""
    job = Job(samples, options, comm, monitor)
    count, indexes, groups, weights = _check_draws(spec, job)
    rows, Y = slice(0, job.total_rows), comm.concatenate(to_host(job.samples.Y).astype(float))
    folds: Folds | Splits = Splits([(rows, rows)], job.total_rows, is_forward=True)
    if job.options.folds:
        folds = create_folds(job.options.folds, job.samples, rows, job.total_rows, comm)
    test_weights = weights * folds.test_counts if isinstance(folds, Splits) else weights
    check_test_weights(test_weights, comm, "the test sets")
    # Folds that are balanced only for Y's own order would favour it, and make p too small. So
    # permutations keep each fold's class counts, or else get their own folds.
    strata, own_folds = None, None
    if _is_stratified(job.options.folds):
        if indexes is None and isinstance(folds, Folds) and options.classes is not None:
            strata = draws.find_strata(folds, groups, weights > 0, Y)
        own_folds = job.options.folds if strata is None else None
    if not own_folds and isinstance(folds, Folds) and _prefers_validations(job, len(folds), count):
        own_folds = FoldSpec(None, folds.find_folds(np.r_[job.rows]))
    if indexes is None:
        draw = draws.draw_permutations(groups, weights > 0, Y, spec.seed, strata)
    else:
        draw = indexes.__getitem__
    resampler = draws.Permutations(count, draw, Y, folds)
    if own_folds:
        with monitor.enclose("resampling"):
            all_scores = _validate_each(job, own_folds, resampler, monitor)
    else:
        collector_type = ScoreCollector if options.classes is None else AccuracyCollector
        collector = collector_type(count + 1, len(folds), test_weights)
        with job.open(resampler):
            job.train(job.max_k, collector)
        all_scores = collector.scores
    score, scores = float(all_scores[0]), all_scores[1:]
    scores[abs(scores - score) <= _TIE_TOLERANCE * max(abs(score), 1)] = score
    return PermutationTest(score, scores, (1 + int((scores >= score).sum())) / (1 + count))


def _is_stratified(spec: FoldSpec | None) -> bool:
    """Whether the folds depend on the responses."""
    if spec and spec.splits is not None:
        return "Stratified" in repr(type(spec.splits))
    return bool(spec and spec.is_stratified and spec.order != "forward")


def _prefers_validations(job: Job, fold_count: int, permutation_count: int) -> bool:
    """Whether one cross-validation for each permutation beats one batch for each fold.

    Every model of a batch reads all of Y, whereas small folds only subtract their own rows.
    """
    n, (m, l) = job.total_rows, job.coefficient_shape
    workload = Workload(n, m, l, job.max_k, fold_count=fold_count, total_rows=n)
    is_repaid = fold_count > min(permutation_count, _MAX_FAMILY_COUNT)
    return is_repaid and n > m and workload.has_small_folds


def _validate_each(
    job: Job, folds: FoldSpec, resampler: draws.Permutations, monitor: Monitor
) -> Array:
    """The score of Y itself and then of each permutation."""
    scores = np.empty(resampler.family_size)
    options = replace(job.options, folds=folds, survey=False)
    for number in range(len(scores)):
        samples = replace(job.samples, Y=resampler.permute_responses(number, job.rows))
        validation = fit_model(samples, options, job.comm, Monitor()).validation
        assert validation
        errors = validation.balanced_error
        scores[number] = validation.q2[-1].mean() if errors is None else 1 - errors[-1]
        monitor.advance((number + 1) / len(scores))
    return scores


def compute_bootstrap(
    samples: Samples,
    options: FitOptions,
    spec: DrawSpec,
    comm: Communicator,
    monitor: Monitor,
    keep_factors: bool = False,
) -> BootstrapResult:
    job = Job(samples, replace(options, folds=None), comm, monitor)
    if len(set(comm.allgather(bool(keep_factors)))) > 1:
        raise InputError("the ranks disagree on keep_factors")
    count, indexes, groups, weights = _check_draws(spec, job)
    if indexes is None:
        draw = draws.draw_bootstrap_counts(groups, weights > 0, spec.seed)
    else:
        draw = draws.count_given_resamples(indexes, job.total_rows)
    collector = BootstrapCollector(count, job.coefficient_shape, job.max_k * bool(keep_factors))
    with job.open(draws.Bootstrap(count, draw)):
        model = job.create_model(job.train(job.max_k, collector))
    return BootstrapResult(model, *collector.finish(model.solution))


def compute_jackknife(
    samples: Samples, options: FitOptions, comm: Communicator, monitor: Monitor
) -> JackknifeResult:
    job = Job(samples, options, comm, monitor)
    folds = job.create_folds()
    if not isinstance(folds, Folds):
        raise InputError(
            "the jackknife needs folds that hold out each row once and train on all the others: "
            "for forward folds or other splits, use the bootstrap"
        )
    # A row of weight 0 is a removed row, so a fold of only such rows does not exist.
    numbers, weights = folds.find_folds(np.arange(len(job.samples.Y))), job.samples.weights
    is_used = np.any(comm.allgather(np.bincount(numbers, weights, len(folds)) > 0), axis=0)
    collector, count = JackknifeCollector(job.coefficient_shape, is_used), int(is_used.sum())
    with job.open(folds):
        model = job.create_model(job.train(job.max_k, collector))
    errors = np.sqrt((count - 1) / count * np.asarray(collector.moments.squares)).T
    return JackknifeResult(model, errors, count - 1)
