"""`gpu-ppls show`."""

from argparse import Namespace

from gpu_ppls.api.display import notice
from gpu_ppls.cli.model_tables import tabulate_coefficients, tabulate_opls
from gpu_ppls.cli.outputs import check_outputs, write_report
from gpu_ppls.cli.summary import create_summary
from gpu_ppls.cli.summary_text import print_summary
from gpu_ppls.distributed import Communicator
from gpu_ppls.errors import InputError
from gpu_ppls.model.loading import load_model
from gpu_ppls.model.serialization import get_survey_path


def run(args: Namespace, comm: Communicator) -> int:
    """Print a model's summary, and write the files that were asked for."""
    if comm.rank:
        return 0
    if args.selectivity_ratio and not args.coefficients:
        raise InputError("--selectivity-ratio adds columns to a table: give --coefficients FILE")
    outputs = {
        "--coefficients": (args.coefficients, ".csv"),
        "--opls": (args.opls, ".csv"),
        "--report": (args.report, ".html"),
    }
    check_outputs(outputs, [args.model])
    model, tables = load_model(args.model), {}
    if args.coefficients:
        tables[args.coefficients] = tabulate_coefficients(model, args.selectivity_ratio)
    if args.opls:
        tables[args.opls] = tabulate_opls(model)
    for path, table in tables.items():
        table.write_csv(path)
    if args.report:
        write_report(args.report, model, args.model.name)
        if not model.survey and (survey_path := get_survey_path(args.model)):
            cause = "is damaged or from another fit" if survey_path.exists() else "does not exist"
            notice(f"note: the report has no charts of rows, since {survey_path} {cause}")
    print_summary(create_summary(model), args.json)
    for path in filter(None, (*tables, args.report)):
        notice(f"wrote {path}")
    return 0
