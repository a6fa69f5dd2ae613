"""`gpu-ppls predict`."""

import sys
from argparse import Namespace
from pathlib import Path

import numpy as np

from gpu_ppls.api.display import ProgressDisplay, notice
from gpu_ppls.cli.datasets import create_model_read_options, describe_left_out
from gpu_ppls.cli.forecast import forecast_series
from gpu_ppls.cli.input_guard import guard_inputs
from gpu_ppls.cli.outputs import check_outputs
from gpu_ppls.cli.prediction_columns import PredictionColumns
from gpu_ppls.cli.rank_output import open_spool, spool_rows, write_in_rank_order
from gpu_ppls.cli.scoring import RowScorer
from gpu_ppls.distributed import Communicator
from gpu_ppls.errors import PplsError
from gpu_ppls.io import csv_header, read_matching
from gpu_ppls.io.envi import find_header
from gpu_ppls.model import Model
from gpu_ppls.model.loading import load_model


def run(args: Namespace, comm: Communicator) -> int:
    """Predict an image, the future of a series, or the rows of a table."""
    args.output = None if args.output == Path("-") else args.output
    if not args.output and comm.rank == 0 and sys.stdout is None:
        raise PplsError("cannot write standard output: it is closed. Name a file with -o")
    if any(map(find_header, args.data)):
        from gpu_ppls.cli.image import predict_image

        return predict_image(args, comm)
    if comm.rank == 0:
        outputs = {"-o": (args.output, ".csv"), "--contributions": (args.contributions, ".csv")}
        check_outputs(outputs, [args.model, *args.data])
    model = load_model(args.model)
    return (forecast_series if args.horizon else _predict_table)(model, args, comm)


def _predict_table(model: Model, args: Namespace, comm: Communicator) -> int:
    """Each rank predicts its own rows, and the coordinator writes them in order."""
    scorer = RowScorer(model, args.k, args.device, comm)
    columns, names = PredictionColumns(scorer, args), model.predictor_names
    counts = np.zeros(2, np.int64)
    # No line is written until every row is known to be valid.
    with open_spool() as predictions, open_spool() as contributions:
        with (
            ProgressDisplay(visible=comm.rank == 0) as monitor,
            guard_inputs(args.data, comm) as check_inputs,
        ):
            monitor.begin("load")
            options = create_model_read_options(args, model)
            data = read_matching(args.data, names, bool(model.x_names), None, options, comm)
            check_inputs()
            monitor.begin("predict")
            has_contributions = bool(args.contributions)
            for block in scorer.iterate_blocks(data, args.drop_missing, monitor, has_contributions):
                ids = [] if data.ids is None else [data.ids[block.rows]]
                spool_rows(predictions, [*ids, *columns.compute_blocks(block)])
                if has_contributions:
                    spool_rows(contributions, [*ids, *block.contributions])
                counts += block.is_scored.sum(), block.diagnostics.outliers.sum()
            check_inputs()
        id_names = [] if data.ids is None else [data.id_name or "id"]
        if has_contributions:
            header = csv_header([*id_names, *(f"{s}_{n}" for s in ("T2", "Q") for n in names)])
            write_in_rank_order(contributions, header, args.contributions, comm)
        write_in_rank_order(predictions, csv_header(id_names + columns.names), args.output, comm)

    scored_count, alarm_count = np.sum(comm.allgather(counts), axis=0).tolist()
    if comm.rank:
        return 0
    notes = [*data.notes, *describe_left_out(data, args.data[0])]
    if empty_count := data.total_rows - scored_count:
        notes.append(f"{empty_count:,} rows have a missing predictor, and so no prediction")
    if alarm_count:
        hint = "" if args.diagnostics else ": --diagnostics marks them"
        notes.append(
            f"{alarm_count:,} of {scored_count:,} rows lie beyond the model's 99% limit of T² or "
            f"Q{hint}"
        )
    for note in notes:
        notice(f"note: {note}")
    for path in filter(None, (args.output, args.contributions)):
        notice(f"wrote {data.total_rows:,} rows to {path}")
    return 0
