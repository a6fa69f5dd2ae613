"""The ways to give the factor loop X't and t't."""

from gpu_ppls.operators.base import Basis, CovarianceOperator
from gpu_ppls.operators.downdated import DowndatedOperator
from gpu_ppls.operators.eigenbasis import EigenbasisOperator
from gpu_ppls.operators.gram import GramOperator
from gpu_ppls.operators.row_space import RowSpace, RowSpaceGramOperator, RowSpaceOperator
from gpu_ppls.operators.small import SmallStreamingOperator
from gpu_ppls.operators.streaming import DeflatingOperator, StreamingOperator
from gpu_ppls.operators.workload import Workload

__all__ = [
    "Basis",
    "CovarianceOperator",
    "DeflatingOperator",
    "DowndatedOperator",
    "EigenbasisOperator",
    "GramOperator",
    "RowSpace",
    "RowSpaceGramOperator",
    "RowSpaceOperator",
    "SmallStreamingOperator",
    "StreamingOperator",
    "Workload",
]
