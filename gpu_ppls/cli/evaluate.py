"""`gpu-ppls evaluate`."""

from argparse import Namespace

from gpu_ppls.api.display import ProgressDisplay, notice
from gpu_ppls.cli.accuracy import evaluate_dataset
from gpu_ppls.cli.datasets import create_model_read_options, get_class_names, get_response_columns
from gpu_ppls.cli.input_guard import guard_inputs
from gpu_ppls.cli.outputs import check_outputs, write_report
from gpu_ppls.cli.scoring import RowScorer
from gpu_ppls.cli.summary_text import print_evaluation
from gpu_ppls.distributed import Communicator
from gpu_ppls.io import read_evaluation, read_matching
from gpu_ppls.io.roles import AbsentResponsesError
from gpu_ppls.model.loading import load_model


def run(args: Namespace, comm: Communicator) -> int:
    """Print a saved model's metrics. The control charts of --report need no responses."""
    inputs = [*args.data, *args.y_files]
    if comm.rank == 0:
        check_outputs({"--report": (args.report, ".html")}, [args.model, *inputs])
    model = load_model(args.model)
    scorer = RowScorer(model, args.k, args.device, comm)
    responses, classes = get_response_columns(model), get_class_names(model)
    with ProgressDisplay(visible=comm.rank == 0) as monitor, guard_inputs(inputs, comm) as check:
        monitor.begin("load")
        columns = (model.predictor_names, bool(model.x_names), responses, classes)
        options = create_model_read_options(args, model)
        try:
            data = read_evaluation(args.data, *columns, options, comm)
        except AbsentResponsesError as error:  # on all ranks
            if not args.report or args.y_files or args.y_sheet or args.responses or args.exclude:
                raise
            data = read_matching(args.data, *columns[:2], None, options, comm)
            data.notes.append(f"there are control charts but no metrics, since {error}")
        check()
        monitor.begin("predict")
        evaluation, metrics = evaluate_dataset(scorer, data, comm, monitor, args.drop_missing)
        check()
    if comm.rank:
        return 0
    for note in data.notes:
        notice(f"note: {note}")
    if args.report:
        write_report(args.report, model, f"{args.model.name} on {args.data[0].name}", evaluation)
        notice(f"wrote {args.report}")
    description = {"n_components": evaluation.k, "responses": responses, "classes": classes}
    print_evaluation(description | metrics, args.json)
    return 0
