"""What a model consists of, and what it records about how it was made."""

from dataclasses import KW_ONLY, dataclass

import numpy as np

from gpu_ppls.matrix.preprocessing import Preprocessing
from gpu_ppls.model.diagnostics import DeferredArray
from gpu_ppls.model.survey import Survey
from gpu_ppls.pls.discriminant import compute_balanced_accuracy
from gpu_ppls.pls.solution import Solution
from gpu_ppls.rows import Array

GRAM_FALLBACK_NOTE = "X'X is too ill-conditioned for this many factors, so stream took over"


@dataclass(frozen=True)
class Run:
    """Where and how a fit ran."""

    asked: int  # the factors asked for, or chosen: X or y may have run out before that many
    method: str
    ranks: int
    devices: list[str]  # one for each rank
    device_buffers: bool  # whether MPI was handed GPU memory
    seconds: dict[str, float]  # by phase
    notes: list[str]

    @property
    def actionable_notes(self) -> list[str]:
        """The notes to display. The fallback to stream gives the same model, so it is omitted."""
        return [note for note in self.notes if note != GRAM_FALLBACK_NOTE]


@dataclass(frozen=True)
class Validation:
    """The errors by which the number of factors was chosen. Row k is for k factors."""

    press: Array  # (k + 1, l), in Y's own units
    weight: float  # of the validated rows: their number, unless they have weights
    plan: str
    rule: str
    is_validation_set: bool  # rather than folds
    squares: Array  # (l,): the validated responses' sums of squares about their means
    distances: Array | None  # (2, 2, k + 1): held-out Q and T², from `HeldOutSample`
    residual_quantiles: Array | None = None  # (levels, k + 1, up to l): see `intervals.py`
    confusion: Array | None = None  # (k + 1, l, l): held-out weights by actual and predicted class
    baseline_rmse: Array | None = None  # (l,): of repeating a series' last value, on the same rows

    @property
    def error_name(self) -> str:
        """The name of `rmsecv`. It is never RMSEP, since these rows selected k."""
        return "RMSEV" if self.is_validation_set else "RMSECV"

    @property
    def rmsecv(self) -> Array:
        """The root mean squared error of the validated rows."""
        rmse: Array = np.sqrt(self.press / self.weight)
        return rmse

    @property
    def q2(self) -> Array:
        """1 - PRESS / the total sum of squares. It is 0 for a constant response."""
        is_varying = self.squares > 0
        q2: Array = is_varying * (1 - self.press / np.where(is_varying, self.squares, 1))
        return q2

    @property
    def balanced_error(self) -> Array | None:
        """(k + 1,): the mean over the classes of the misclassified fraction, for a classifier."""
        return None if self.confusion is None else 1 - compute_balanced_accuracy(self.confusion)


@dataclass(frozen=True)
class PermutationScores:
    """The result of a permutation test of the model."""

    score: float
    scores: Array  # (permutations,)
    p_value: float


@dataclass(frozen=True, eq=False, repr=False)
class ModelState:
    """All that a model file and its survey file hold."""

    solution: Solution
    q_variation: Array | DeferredArray
    _: KW_ONLY
    scale: str  # "none", "x", "xy" or "pareto"
    dpls: bool
    x_names: list[str] | None
    y_names: list[str] | None
    single_response: bool
    run: Run
    validation: Validation | None
    survey: Survey | None
    window: int | None = None  # these three tell the command line how to read new files
    id_name: str | None = None
    lags: int | None = None
    preprocessing: Preprocessing | None = None
    missing: str = "error"  # or "nipals", which scores a row from its observed cells
    classes: Array | None = None  # (l,): the label that each response indicates, for PLS-DA
    standard_errors: Array | None = None  # (m, l), of the coefficients
    standard_error_method: str | None = None  # "bootstrap" or "jackknife"
    jackknife_degrees: int | None = None  # of freedom of its t values
    permutation_test: PermutationScores | None = None
