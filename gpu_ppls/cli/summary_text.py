"""Print the dictionaries of `summary.py`, as JSON or for the terminal."""

from __future__ import annotations

import json
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from gpu_ppls.api.display import printable
from gpu_ppls.io import format_left_out

if TYPE_CHECKING:
    from rich.table import Table

_MAX_LISTED_RESPONSES = 6
_MAX_CURVE_RESPONSES = 3
_MAX_CURVE_ROWS = 25
_MAX_LISTED_CLASSES = 12
_NOT_SELECTED = "not selected"
_MAX_BASELINE_RATIO = 0.95  # of a model's error to the baseline's, for a useful model
_SCALINGS = {
    "none": "centred",
    "x": "centred, X scaled",
    "xy": "centred, X and Y scaled",
    "pareto": "centred, X Pareto-scaled",
}
_METRIC_LABELS = {
    "rmse": "RMSEP",
    "bias": "bias",
    "sep": "SEP",
    "slope": "slope",
    "rpd": "RPD",
    "r2": "R²",
}


def print_summary(summary: dict[str, Any], as_json: bool) -> None:
    """Print a model's summary on standard output."""
    if as_json:
        print(json.dumps(summary))
        return
    parts: list[Table | str] = [_create_grid(_iterate_fields(summary))]
    if "press" in summary:
        parts += ["", _create_error_table(summary)]
        omitted_count = summary["n_responses"] - _MAX_CURVE_RESPONSES
        if omitted_count > 0 and not summary["classes"]:
            parts.append(f"The table omits {omitted_count:,} more response(s): see --json")
    parts += _tabulate_confusion(summary, summary["classes"], "held-out")
    parts += _tabulate_confusion(summary.get("test_metrics", {}), summary["classes"], "test")
    _print_parts(parts)


def print_evaluation(summary: dict[str, Any], as_json: bool) -> None:
    """Print the result of `evaluate` on standard output."""
    if as_json:
        print(json.dumps(summary))
        return
    fields = [("Factors", str(summary["n_components"]))]
    fields += _iterate_test_fields("Rows", summary, summary["responses"])
    _print_parts([_create_grid(fields), *_tabulate_confusion(summary, summary["classes"], "all")])


def _print_parts(parts: Iterable[Table | str]) -> None:
    from rich.console import Console

    console = Console(markup=False, highlight=False, emoji=False)
    for part in parts:
        console.print(part)


def _create_grid(fields: Iterable[tuple[str, str]]) -> Table:
    from rich.table import Table

    grid = Table.grid(padding=(0, 2))
    grid.add_column(style="bold", no_wrap=True)
    grid.add_column(overflow="fold")
    for name, text in fields:
        grid.add_row(name, printable(text))
    return grid


def _join_elided(names: Sequence[str], max_count: int = 4) -> str:
    return ", ".join(
        names if len(names) <= max_count else [*names[: max_count - 2], "...", names[-1]]
    )


def _iterate_fields(summary: dict[str, Any]) -> Iterator[tuple[str, str]]:
    yield "Rows", _describe_rows(summary)
    predictor_list = f" ({_join_elided(summary['predictors'])})" if summary["predictors"] else ""
    yield "Columns", f"{summary['n_features']:,}{predictor_list}, {_SCALINGS.get(summary['scale'])}"
    if summary.get("set_aside"):
        reasons = summary["set_aside"]
        excluded = [f"{name} ({text})" for name, text in reasons.items() if text != _NOT_SELECTED]
        if unselected_count := len(reasons) - len(excluded):
            excluded.append(f"{unselected_count:,} not selected by -x")
        yield "Set aside", _join_elided(excluded, 12)
    if summary["preprocess"]:
        yield "Preprocessing", ", ".join(summary["preprocess"])
    yield "Method", summary["method"] + (", DPLS" if summary["dpls"] else "")
    devices = [
        f"{count} x {name}" if count > 1 else name
        for name, count in Counter(summary["devices"]).items()
    ]
    ranks = f" on {summary['ranks']} ranks" if summary["ranks"] > 1 else ""
    yield "Devices", ", ".join(devices) + ranks
    yield "Factors", _describe_factors(summary)
    yield "X explained", f"{sum(summary['explained_x_variance']):.2%}"
    if summary["classes"]:
        yield "Classes", _join_elided(summary["classes"], _MAX_LISTED_CLASSES)
        if "balanced_accuracy" in summary:
            yield "Held out", _describe_accuracy(summary)
    else:
        yield from _iterate_response_fields(summary)
    if "permutation_p_value" in summary:
        score = "balanced accuracy" if summary["classes"] else "Q²"
        text = f"p = {summary['permutation_p_value']:.3g} from {summary['n_permutations']:,}"
        yield "Permutations", f"{text}, for {score} {summary['permutation_score']:.4f}"
    if method := summary["standard_error_method"]:
        yield "Coefficients", f"with standard errors by the {method}: see show --coefficients"
    if "test_metrics" in summary:
        yield from _iterate_test_fields("Test rows", summary["test_metrics"], summary["responses"])
    timings = (f"{name} {seconds:.3f}" for name, seconds in summary["seconds"].items())
    yield "Seconds", ", ".join(timings)
    if "model_file" in summary:
        yield "Saved", summary["model_file"]
    if summary.get("survey_file"):
        yield "", f"{summary['survey_file']} (training ids and responses, for the report)"


def _describe_rows(summary: dict[str, Any]) -> str:
    left_out = ", ".join(format_left_out(summary.get("rows_left_out", {})))
    return f"{summary['n_samples']:,}" + (f" (left out: {left_out})" if left_out else "")


def _describe_accuracy(metrics: dict[str, Any]) -> str:
    return (
        f"balanced accuracy {metrics['balanced_accuracy']:.2%}, accuracy {metrics['accuracy']:.2%}"
    )


def _describe_baseline(error_name: str, baseline: float, error: float) -> str:
    text = f"same as the last value: {error_name} {baseline:.5g}"
    if error > _MAX_BASELINE_RATIO * baseline:
        return f"{text}. The model is {'no' if error >= baseline else 'barely'} better"
    return text + (f". The model's error is {error / baseline:.1%} of that" if baseline else "")


def _iterate_omitted(response_count: int) -> Iterator[tuple[str, str]]:
    if response_count > _MAX_LISTED_RESPONSES:
        yield "", f"and {response_count - _MAX_LISTED_RESPONSES} more: see --json"


def _iterate_response_fields(summary: dict[str, Any]) -> Iterator[tuple[str, str]]:
    for c, name in enumerate(summary["responses"][:_MAX_LISTED_RESPONSES]):
        explained = sum(factor[c] for factor in summary["explained_y_variance"])
        error_name, error = "RMSE", summary["rmse"][c]
        text = f"{name}: {explained:.2%} explained, RMSE {error:.5g}"
        if "press" in summary:
            k = summary["n_components_asked"]
            error_name, error = summary["error_name"], summary["rmsecv"][k][c]
            text += f", {error_name} {error:.5g}, Q² {summary['q2'][k][c]:.4f}"
        yield "Response", text
        if "baseline_rmse" in summary:
            yield "Baseline", _describe_baseline(error_name, summary["baseline_rmse"][c], error)
    yield from _iterate_omitted(summary["n_responses"])


def _iterate_test_fields(
    title: str, metrics: dict[str, Any], responses: Sequence[str]
) -> Iterator[tuple[str, str]]:
    yield title, f"{_describe_rows(metrics)}; {metrics['n_alarms']:,} beyond the 99% limits"
    if "confusion_matrix" in metrics:
        yield "", _describe_accuracy(metrics)
    if "rmse" not in metrics:
        return
    for c, name in enumerate(responses[:_MAX_LISTED_RESPONSES]):
        values = {label: metrics[key][c] for key, label in _METRIC_LABELS.items()}
        texts = (f"{label} {value:.5g}" for label, value in values.items() if value is not None)
        yield "", f"{name}: {', '.join(texts)}"
        if "baseline_rmse" in metrics:
            yield "", _describe_baseline("RMSEP", metrics["baseline_rmse"][c], metrics["rmse"][c])
    yield from _iterate_omitted(len(responses))


def _tabulate_confusion(
    metrics: dict[str, Any], classes: Sequence[str], rows_name: str
) -> list[Table | str]:
    from rich.table import Table

    if "confusion_matrix" not in metrics:
        return []
    if len(classes) > _MAX_LISTED_CLASSES:
        return ["", f"For the confusion matrix of {rows_name} rows, see --json or --report"]
    names = list(map(printable, classes))
    table = Table(box=None, pad_edge=False)
    for index, name in enumerate(["", *names]):
        table.add_column(name, justify="right" if index else "left", overflow="fold")
    for name, counts in zip(names, metrics["confusion_matrix"], strict=True):
        table.add_row(name, *(f"{count:,.10g}" for count in counts))
    return ["", f"Actual (down) and predicted (across) classes of {rows_name} rows", table]


def _describe_factors(summary: dict[str, Any]) -> str:
    found, asked = summary["n_components"], summary["n_components_asked"]
    if "press" in summary:
        constant = "most frequent class" if summary["classes"] else "mean"
        suffix = "" if found else f": it predicts the {constant}"
        return f"{found}, by the {summary['select']} rule on {summary['validation']}{suffix}"
    if found < asked:
        return f"{found} of the {asked} asked for were needed to reach least squares"
    return str(found)


def _create_error_table(summary: dict[str, Any]) -> Table:
    """The errors by k: all rows up to a limit, else evenly spaced ones and the selected k."""
    from rich.table import Table

    responses = range(
        0 if summary["classes"] else min(summary["n_responses"], _MAX_CURVE_RESPONSES)
    )
    table = Table(box=None, pad_edge=False)
    table.add_column("k", justify="right")
    for c in responses:
        name = f"{printable(summary['responses'][c])}\n" if summary["n_responses"] > 1 else ""
        table.add_column(name + summary["error_name"], justify="right", overflow="fold")
        table.add_column("Q²", justify="right")
    if summary["classes"]:
        table.add_column("balanced error", justify="right")
    table.add_column()
    max_k, chosen = len(summary["press"]) - 1, summary["n_components_asked"]
    sampled_k = range(0, max_k + 1, max(math.ceil(max_k / _MAX_CURVE_ROWS), 1))
    for k in sorted({*sampled_k, max_k, *range(max(chosen - 1, 0), min(chosen + 1, max_k) + 1)}):
        cells = [
            text
            for c in responses
            for text in (f"{summary['rmsecv'][k][c]:#.5g}", f"{summary['q2'][k][c]:.4f}")
        ]
        if summary["classes"]:
            cells.append(f"{summary['balanced_error'][k]:.2%}")
        marker, style = ("<- chosen", "bold green") if k == chosen else ("", "")
        table.add_row(str(k), *cells, marker, style=style)
    return table
