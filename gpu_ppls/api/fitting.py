"""`fit` and its variants: cross-validated, for classes, and from batches."""

from collections.abc import Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any, Unpack

import numpy as np

from gpu_ppls.api.arguments import (
    FitKeywords,
    check_has_components,
    create_options,
    parse_arguments,
    parse_folds,
)
from gpu_ppls.distributed import wrap_communicator
from gpu_ppls.errors import InputError
from gpu_ppls.model import Classifier, Model
from gpu_ppls.model.batches import BatchAccumulator
from gpu_ppls.model.fitting import fit_and_validate, fit_model
from gpu_ppls.progress import Monitor
from gpu_ppls.resampling.predictions import HeldOutPredictions
from gpu_ppls.rows import Array
from gpu_ppls.training.options import is_integer

_MAX_COMPONENTS = 10**7


@dataclass(frozen=True)
class CrossValidation:
    """The result of `cross_validate`. Row k of each curve is for k factors.

    Attributes
    ----------
    press, rmsecv, q2 : ndarray of shape (n_components + 1, l)
        Held-out errors, in Y's own units. With no factors a model predicts its training mean.
    best : int
        The selected number of factors.
    model : Model
        Fitted to all rows, with `best` factors.
    """

    press: Array
    rmsecv: Array
    q2: Array
    best: int
    model: Model
    _predictions: HeldOutPredictions | None = field(default=None, repr=False)

    def get_predictions(self, k: int | None = None) -> Array:
        """Get each row's prediction by the models that held it out.

        Parameters
        ----------
        k : int, optional
            The number of factors, up to the most that were tried. None is `best`.

        Returns
        -------
        ndarray of shape (n,) if y was a vector, else (n, l)
            For this rank's rows, in host memory. A row that was held out several times gets the
            mean, and one that never was gets NaN.
        """
        if self._predictions is None:
            raise InputError("get_predictions needs cross_validate(..., keep_predictions=True)")
        max_k = len(self.press) - 1
        if not (k is None or (is_integer(k) and 0 <= k <= max_k)):
            raise InputError(f"k must be a whole number from 0 to {max_k}, not {k!r}")
        values = self._predictions.compute(self.best if k is None else k)
        return values[:, 0] if self.model.single_response else values


def fit(
    X: Any,
    y: Any,
    n_components: int,
    *,
    scale: str = "none",
    method: str = "auto",
    dpls: bool = False,
    preprocess: str | Sequence[str] | None = None,
    segment_starts: Sequence[int] = (),
    missing: str = "error",
    sample_weight: Any = None,
    device: str = "auto",
    comm: Any = None,
    survey: bool = False,
) -> Model:
    """Fit a PLS model. X and y are never modified.

    Parameters
    ----------
    X : array-like of shape (n, m)
        The predictors: an array on the host or a GPU, a memory map or a data frame.
    y : array-like of shape (n,) or (n, l)
        The responses. Rows are paired in order, so pandas indexes must agree.
    n_components : int
        The number of factors. The model has fewer if X or y is exhausted first.
    scale : {"none", "x", "xy", "pareto"}
        Which of X and y are divided by their standard deviations; "pareto" divides X by the
        square root of its standard deviations. X and y are always centred.
    method : {"auto", "gram", "stream", "deflate"}
        How X is read. All give the same model.
    dpls : bool
        With several responses, take one power step in place of each eigenproblem.
    preprocess : list of str, optional
        Steps that the model applies to each row, in order: "snv", "msc", "detrend:ORDER",
        "normalize", "absorbance" and "savgol:WINDOW:ORDER:DERIVATIVE".
    segment_starts : list of int
        Indexes of the columns that follow a gap in the spectral axis. Filters do not cross gaps.
    missing : {"error", "nipals"}
        "nipals" takes a NaN in X as a missing cell, and fits the observed ones.
    sample_weight : array-like of shape (n,), optional
        Row weights: 2 equals a repeated row, and 0 a removed one.
    device : {"auto", "cpu", "cuda", "cuda:N", "per-rank"}
        "auto" is X's device, or else a GPU if the time saved exceeds its start-up time.
    comm : mpi4py.MPI.Intracomm, optional
        Each rank passes its own rows, and all get the same model.
    survey : bool
        Read X once more to keep a sample of rows, with the worst outliers, for the report.

    Returns
    -------
    Model

    Examples
    --------
    >>> X = np.random.default_rng(0).normal(size=(100, 3))
    >>> fit(X, X @ [1, -2, 3], n_components=3).coefficients().round(6).T
    array([[ 1., -2.,  3.]])
    """
    keywords = FitKeywords(scale=scale, method=method, dpls=dpls, device=device, survey=survey)
    keywords |= FitKeywords(preprocess=preprocess, segment_starts=segment_starts, missing=missing)
    keywords |= FitKeywords(sample_weight=sample_weight, comm=comm)
    with parse_arguments(X, y, n_components, keywords) as arguments:
        check_has_components(n_components)
        return fit_model(*arguments, Monitor())


def cross_validate(
    X: Any,
    y: Any,
    n_components: int | None = None,
    *,
    folds: Any = 10,
    groups: Any = None,
    order: str = "consecutive",
    seed: int = 0,
    select: str = "min",
    keep_predictions: bool = False,
    **keywords: Unpack[FitKeywords],
) -> CrossValidation:
    """Select the number of factors by PRESS. The parameters not listed here are `fit`'s.

    Parameters
    ----------
    n_components : int, optional
        The maximum number of factors. None raises the maximum while PRESS keeps falling.
    folds : int, "loo", array-like of shape (n,), splitter or iterable of (train, test)
        The number of folds, leave-one-out, each row's fold label, a scikit-learn splitter, or
        pairs of row indexes, which count over all ranks' rows.
    groups : array-like of shape (n,), optional
        Rows with the same label share a fold. A splitter is given them.
    order : {"consecutive", "interleaved", "random", "forward"}
        How rows or groups are assigned to folds. "forward" trains on earlier rows only.
    seed : int
        The random seed for `order="random"`.
    select : {"min", "one-sigma"}
        The least PRESS, or the fewest factors within one standard error of it.
    keep_predictions : bool
        Whether to keep what `CrossValidation.get_predictions` needs: k numbers for each row.

    Returns
    -------
    CrossValidation

    Examples
    --------
    >>> X = np.random.default_rng(0).normal(size=(100, 3))
    >>> cv = cross_validate(X, X @ [1, -2, 3], n_components=3, folds=5)
    >>> cv.best, cv.rmsecv.shape
    (3, (4, 1))
    """
    with parse_arguments(X, y, n_components, keywords, folds=folds, groups=groups) as arguments:
        if is_integer(n_components) and int(n_components or 0) > _MAX_COMPONENTS:
            raise InputError(
                f"n_components must be at most {_MAX_COMPONENTS:,}, got {n_components:,}. "
                "Pass None to select it by cross-validation."
            )
        samples, options, comm = arguments
        spec = parse_folds(folds, groups, order, seed, arguments)
        options = replace(options, folds=spec, select=select, keep_predictions=keep_predictions)
        model, predictions = fit_and_validate(samples, options, comm, Monitor())
    curves = model.validation
    assert curves is not None
    # Past the rank of X nothing changes.
    max_k = len(curves.press) - 1
    rows = np.minimum(np.arange(int(n_components or max_k) + 1), max_k)
    errors = (curves.press[rows], curves.rmsecv[rows], curves.q2[rows])
    return CrossValidation(*errors, model.n_components, model, predictions)


def fit_classifier(
    X: Any,
    labels: Any,
    k: int | None = None,
    *,
    folds: Any = None,
    groups: Any = None,
    order: str = "consecutive",
    seed: int = 0,
    select: str = "min",
    **keywords: Unpack[FitKeywords],
) -> Classifier:
    """Fit PLS-DA. The parameters not listed here are `cross_validate`'s.

    Parameters
    ----------
    labels : array-like of shape (n,)
        Each row's class, as numbers or text.
    k : int, optional
        The number of factors. None selects it by the held-out balanced error. With `folds` or
        `groups`, it is the maximum number to try.
    folds : optional
        A count gives stratified folds. The default is 10, or fewer if there are fewer rows.

    Returns
    -------
    Classifier

    Examples
    --------
    >>> X = np.random.default_rng(0).normal(size=(100, 3))
    >>> fit_classifier(X, np.where(X[:, 0] > 0, "high", "low"), 2).predict([[2, 0, 0]]).tolist()
    ['high']
    """
    with parse_arguments(X, labels, k, keywords, True, folds=folds, groups=groups) as arguments:
        samples, options, comm = arguments
        if k is None or folds is not None or groups is not None:
            spec = parse_folds(10 if folds is None else folds, groups, order, seed, arguments)
            options = replace(options, folds=replace(spec, at_most=folds is None), select=select)
        return Classifier(fit_model(samples, options, comm, Monitor()))


def fit_batches(batches: Iterable[Any], k: int, **keywords: Unpack[FitKeywords]) -> Model:
    """Fit a model to rows that arrive in batches, reading each once. The keywords are `fit`'s.

    The model equals `fit` on all rows. Memory grows with m², and not with the rows.

    Parameters
    ----------
    batches : iterable of (X, y) or (X, y, sample_weight)
        With `comm`, each rank passes its own, and their numbers may differ.
    k : int
        The number of factors.

    Returns
    -------
    Model

    Raises
    ------
    AccuracyError
        If X'X cannot give k factors exactly. Its `model` has the factors that are exact.

    Examples
    --------
    >>> X = np.random.default_rng(0).normal(size=(100, 3))
    >>> batches = ((part, part @ [1, -2, 3]) for part in np.split(X, 4))
    >>> fit_batches(batches, 3).coefficients().round(6).T
    array([[ 1., -2.,  3.]])
    """
    with closing(wrap_communicator(keywords.get("comm"))) as comm, comm.propagate_errors():
        check_has_components(k)
        if keywords.get("sample_weight") is not None:
            raise InputError("fit_batches takes the weights in each batch: (X, y, sample_weight)")
        if not isinstance(batches, Iterable):
            raise InputError(f"batches must be an iterable of (X, y), got {type(batches).__name__}")
        accumulator = BatchAccumulator(create_options(k, keywords))
        for number, batch in enumerate(batches):
            if not (isinstance(batch, tuple | list) and len(batch) in (2, 3)):
                raise InputError(f"batch {number} must be (X, y) or (X, y, sample_weight)")
            try:
                accumulator.add_batch(comm, *batch)
            except InputError as error:
                raise InputError(f"batch {number}: {error}") from None
            comm.poll()
        return accumulator.fit_model(comm)
