"""Permutation tests, the bootstrap and the jackknife."""

from dataclasses import replace
from typing import Any, Unpack

from gpu_ppls.api.arguments import (
    FitKeywords,
    check_has_components,
    parse_arguments,
    parse_folds,
    parse_labels,
)
from gpu_ppls.api.display import create_monitor
from gpu_ppls.model.inference import (
    BootstrapResult,
    DrawSpec,
    JackknifeResult,
    PermutationTest,
    compute_bootstrap,
    compute_jackknife,
    compute_permutation_test,
)


def run_permutation_test(
    X: Any,
    y: Any,
    k: int,
    n_permutations: int = 1000,
    permutations: Any = None,
    folds: Any = 10,
    groups: Any = None,
    seed: int = 0,
    *,
    order: str = "consecutive",
    classify: bool | None = None,
    progress: bool | None = None,
    **keywords: Unpack[FitKeywords],
) -> PermutationTest:
    """Test whether X predicts y better than it predicts y's rows in a random order.

    The parameters not listed here are `cross_validate`'s.

    Parameters
    ----------
    k : int
        The number of factors of every model.
    n_permutations : int
        The number of random permutations.
    permutations : array-like of shape (count, n), optional
        Explicit permutations: number i fits y[permutations[i]]. Indexes span all ranks' rows.
    folds : optional
        The score is Q² under these folds, or with None the training R².
    groups : array-like of shape (n,), optional
        Each group stays in one fold, and takes the responses of one other group.
    seed : int
        The random seed. Permutations are the same on any device and number of ranks.
    classify : bool, optional
        Whether y holds class labels, so that the score is the balanced accuracy. The default is
        true for text.
    progress : bool, optional
        Whether long work shows its progress on standard error. The default is true on a terminal.

    Returns
    -------
    PermutationTest

    Examples
    --------
    >>> X = np.random.default_rng(0).normal(size=(100, 3))
    >>> run_permutation_test(X, X @ [1, -2, 3], 2, n_permutations=99).p_value
    0.01
    """
    with parse_arguments(X, y, k, keywords, classify, folds=folds, groups=groups) as arguments:
        check_has_components(k)
        samples, options, comm = arguments
        grouping = None if groups is None else parse_labels(groups, "groups", len(samples.Y))
        if folds is not None:
            spec = parse_folds(folds, groups, order, seed, arguments, needs_groups=True)
            options = replace(options, folds=spec)
        draws = DrawSpec("permutations", n_permutations, permutations, grouping, seed)
        with create_monitor(progress, comm.rank) as monitor:
            return compute_permutation_test(samples, options, draws, comm, monitor)


def run_bootstrap(
    X: Any,
    y: Any,
    k: int,
    n_resamples: int = 1000,
    resamples: Any = None,
    groups: Any = None,
    seed: int = 0,
    *,
    keep_factors: bool = False,
    progress: bool | None = None,
    **keywords: Unpack[FitKeywords],
) -> BootstrapResult:
    """Refit on rows drawn with replacement. The parameters not listed here are `fit`'s.

    Parameters
    ----------
    k : int
        The number of factors of every model.
    n_resamples : int
        The number of random resamples.
    resamples : array-like of shape (count, n), optional
        Explicit resamples: number i fits the rows resamples[i]. Indexes span all ranks' rows.
    groups : array-like of shape (n,), optional
        Whole groups are drawn, and not rows.
    seed : int
        The random seed. Resamples are the same on any device and number of ranks.
    keep_factors : bool
        Whether to keep each resample's weights and loadings too.
    progress : bool, optional
        Whether long work shows its progress on standard error. The default is true on a terminal.

    Returns
    -------
    BootstrapResult

    Examples
    --------
    >>> X = np.random.default_rng(0).normal(size=(100, 3))
    >>> low, high = run_bootstrap(X, X @ [1, -2, 3], 3).get_confidence_interval(0.95)
    >>> low.round(6).T
    array([[ 1., -2.,  3.]])
    """
    with parse_arguments(X, y, k, keywords, groups=groups) as (samples, options, comm):
        check_has_components(k)
        grouping = None if groups is None else parse_labels(groups, "groups", len(samples.Y))
        draws = DrawSpec("resamples", n_resamples, resamples, grouping, seed)
        with create_monitor(progress, comm.rank) as monitor:
            return compute_bootstrap(samples, options, draws, comm, monitor, keep_factors)


def run_jackknife(
    X: Any,
    y: Any,
    k: int,
    folds: Any = 10,
    *,
    groups: Any = None,
    order: str = "consecutive",
    seed: int = 0,
    progress: bool | None = None,
    **keywords: Unpack[FitKeywords],
) -> JackknifeResult:
    """Test each coefficient by its variation over the folds, as R's `pls::jack.test` does.

    The parameters are `cross_validate`'s, and `progress` is `run_bootstrap`'s. The folds must
    hold out each row once.

    Returns
    -------
    JackknifeResult

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> X = rng.normal(size=(100, 3))
    >>> (run_jackknife(X, X @ [1, 0, 3] + rng.normal(size=100), 3).p_values < 0.001).T
    array([[ True, False,  True]])
    """
    with parse_arguments(X, y, k, keywords, folds=folds, groups=groups) as arguments:
        check_has_components(k)
        samples, options, comm = arguments
        options = replace(options, folds=parse_folds(folds, groups, order, seed, arguments))
        with create_monitor(progress, comm.rank) as monitor:
            return compute_jackknife(samples, options, comm, monitor)
