"""The factor loop: one for every operator, device and batch of models."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from gpu_ppls.operators import CovarianceOperator
from gpu_ppls.pls.covariance import CrossCovariance, create_cross_covariance
from gpu_ppls.pls.factors import Factors
from gpu_ppls.pls.fused_block import bind_fused_block
from gpu_ppls.pls.stopping import StoppingCriterion
from gpu_ppls.progress import ProgressCallback, annotate


@dataclass(frozen=True)
class LoopSettings:
    k: int
    dpls: bool
    has_fallback: bool = False  # whether another operator takes the models that X'X leaves in doubt


@np.errstate(all="ignore")  # a model that has ended goes on computing, and is cut off afterwards
def extract_factors(
    operator: CovarianceOperator, settings: LoopSettings, report_progress: ProgressCallback
) -> Factors:
    """Find up to k factors for each model."""
    problem = operator.problem
    criterion = StoppingCriterion(operator, settings.k, settings.has_fallback)
    factors = Factors(problem, settings.k, criterion.projection_count)
    make_block = bind_fused_block(operator, factors, criterion, settings.dpls)
    if not make_block:
        S = create_cross_covariance(operator, factors, criterion, settings.dpls)
        make_block = partial(_make_block, operator, factors, criterion, S)
    while criterion.should_continue:
        make_block()
        criterion.review(factors.R[:, criterion.count : factors.count])
        report_progress(criterion.count / settings.k)
    factors.finish(criterion)
    return factors


def _make_block(
    operator: CovarianceOperator, factors: Factors, criterion: StoppingCriterion, S: CrossCovariance
) -> None:
    """Make the factors that the criterion reviews together."""
    xp = operator.problem.device.xp
    for _ in range(S.prepare_block()):
        with annotate("factor"):
            w, r, p, q = factors.append()
            S.compute_weights(out=w)
            factors.rotate(w, S.is_bidiagonal, out=r)  # so that t = X r
            Xt, tt = operator.multiply(r)
            tF = S.multiply(r)
            xp.divide(Xt, tt, out=p)
            xp.divide(tF, tt, out=q)
            operator.deflate(p, q)  # X -= t p' and Y -= t q'
            criterion.record(tt, tF, S.deflate(r, p, tF))
