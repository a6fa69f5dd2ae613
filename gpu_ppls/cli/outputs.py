"""Check a command's output paths before any work, and write its report."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from gpu_ppls.errors import InputError
from gpu_ppls.model import Model
from gpu_ppls.model.evaluation import Evaluation
from gpu_ppls.output import check_output, open_atomic_writer


def check_outputs(
    outputs: Mapping[str, tuple[Path | None, str | None]], inputs: Sequence[Path]
) -> None:
    """`outputs` maps each option to its path, if given, and to the suffix of its format."""
    options_by_path: dict[Path, str] = {}
    for option, (path, _) in outputs.items():
        if path == Path("-"):
            raise InputError(
                f"{option} needs a file name: '-' is standard output only for predict -o"
            )
        if path and (other := options_by_path.setdefault(path.resolve(), option)) != option:
            raise InputError(f"{other} and {option} name the same file")
    for path, suffix in outputs.values():
        if path:
            check_output(path, inputs, suffix)


def write_report(
    path: Path, model: Model, title: str, evaluation: Evaluation | None = None
) -> None:
    """Write the model's page, or that of its `evaluation`."""
    from gpu_ppls.report import render, render_evaluation

    page = render_evaluation(model, evaluation, title) if evaluation else render(model, title)
    with open_atomic_writer(path) as stream:
        stream.write(page.encode())
