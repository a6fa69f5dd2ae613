"""The columns of `predict`'s CSV, other than the id."""

from argparse import Namespace

import numpy as np

from gpu_ppls.cli.datasets import get_class_names, get_response_columns
from gpu_ppls.cli.model_tables import generate_opls_names
from gpu_ppls.cli.scoring import RowScorer, ScoredBlock
from gpu_ppls.errors import InputError
from gpu_ppls.model.intervals import compute_half_widths
from gpu_ppls.rows import Array

_DIAGNOSTICS = ("T2", "Q", "T2_limit_95", "T2_limit_99", "Q_limit_95", "Q_limit_99")


class PredictionColumns:
    """The responses, or a class and probabilities; then the columns that options add."""

    def __init__(self, scorer: RowScorer, args: Namespace) -> None:
        model, k = scorer.model, scorer.solution.k
        self._has_scores, self._has_diagnostics = args.scores, args.diagnostics
        self._classes = get_class_names(model)
        self._half_widths = self._opls = None
        self.names = [*get_response_columns(model)]
        self.names += [f"probability_{name}" for name in self._classes or ()]
        if args.interval and self._classes:
            raise InputError("--interval applies to a regression model, not to a classifier")
        if args.interval:
            self._half_widths = compute_half_widths(
                model.validation, scorer.solution, args.interval
            )
            self.names += [f"{n}_{end}" for end in ("low", "high") for n in model.response_names]
        if args.scores:
            self.names += [f"t{factor + 1}" for factor in range(k)]
        if args.opls:
            self._opls = model.compute_opls(args.k)
            self.names += generate_opls_names("t", k)
        if args.diagnostics:
            self.names += [*_DIAGNOSTICS, "alarm"]

    def compute_blocks(self, block: ScoredBlock) -> list[Array]:
        """The argument of `write_csv_blocks`."""
        predicted, is_scored = block.predicted, block.is_scored
        blocks = [predicted]
        if self._classes:
            labels = np.array(self._classes, object)[predicted.argmax(axis=1)]
            blocks.insert(0, np.where(is_scored, labels, ""))
        if self._half_widths is not None:
            blocks += [predicted - self._half_widths, predicted + self._half_widths]
        if self._has_scores:
            blocks.append(block.scores)
        if self._opls:
            blocks.append(block.scores @ self._opls.rotation)
        if self._has_diagnostics:
            blocks += [np.where(is_scored, v, np.nan) for v in vars(block.diagnostics).values()]
            blocks.append(np.where(is_scored, np.where(block.diagnostics.outliers, "1", "0"), ""))
        return blocks
