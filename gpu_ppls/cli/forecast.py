"""`gpu-ppls predict --horizon`."""

from argparse import Namespace

import numpy as np

from gpu_ppls.api.display import notice
from gpu_ppls.cli.datasets import create_model_read_options
from gpu_ppls.cli.input_guard import guard_inputs
from gpu_ppls.cli.rank_output import open_spool, spool_rows, write_in_rank_order
from gpu_ppls.distributed import Communicator
from gpu_ppls.errors import InputError
from gpu_ppls.io import csv_header, read_series_end
from gpu_ppls.model import Model
from gpu_ppls.model.forecasting import check_window_model

_ROW_OPTIONS = ("diagnostics", "scores", "opls", "interval", "contributions")


def forecast_series(model: Model, args: Namespace, comm: Communicator) -> int:
    """Write the values after the end of a series. Each needs the last, so one rank computes."""
    check_window_model(model)
    if option := next(filter(vars(args).get, _ROW_OPTIONS), None):
        raise InputError(f"--{option} needs observed windows, so it does not apply to --horizon")
    with guard_inputs(args.data, comm) as check_inputs:
        options = create_model_read_options(args, model)
        end = read_series_end(args.data, model.predictor_names, args.horizon, options, comm)
        check_inputs()
    with open_spool() as spool:
        if comm.rank == 0:
            values = model.forecast(end.values, args.horizon, args.k)
            spool_rows(spool, [np.array(end.labels, object), values])
        header = csv_header([end.label_name, *model.response_names])
        write_in_rank_order(spool, header, args.output, comm)
    if comm.rank == 0:
        for note in end.notes:
            notice(f"note: {note}")
        if args.output:
            notice(f"wrote {args.horizon:,} rows to {args.output}")
    return 0
