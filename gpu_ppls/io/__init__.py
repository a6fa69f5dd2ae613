"""Read data files into each rank's partition of the rows, and write CSV."""

from gpu_ppls.io.dataset import Dataset
from gpu_ppls.io.forecasting import SeriesEnd, read_series_end
from gpu_ppls.io.missing_values import check_finite_predictors
from gpu_ppls.io.options import ReadOptions
from gpu_ppls.io.reading import (
    read_evaluation,
    read_matching,
    read_test,
    read_training,
    read_validation,
)
from gpu_ppls.io.replicates import group_replicates
from gpu_ppls.io.row_selection import format_left_out
from gpu_ppls.io.windows import dataset_from_series
from gpu_ppls.io.writing import csv_header, csv_rows, write_csv, write_csv_blocks

__all__ = [
    "Dataset",
    "ReadOptions",
    "SeriesEnd",
    "check_finite_predictors",
    "csv_header",
    "csv_rows",
    "dataset_from_series",
    "format_left_out",
    "group_replicates",
    "read_evaluation",
    "read_matching",
    "read_series_end",
    "read_test",
    "read_training",
    "read_validation",
    "write_csv",
    "write_csv_blocks",
]
