import pickle
from dataclasses import asdict, replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_equal

import gpu_ppls
from gpu_ppls.distributed import Communicator
from gpu_ppls.model import Classifier
from gpu_ppls.model.evaluation import EvaluationCollector
from gpu_ppls.model.metrics import compare_responses
from gpu_ppls.report import render_evaluation
from gpu_ppls.report.style import RED
from tests.report.models import create_classifier, evaluate_rows, generate_data
from tests.report.pages import Page


def parse_evaluation(model, evaluation):
    return Page(render_evaluation(model, evaluation, "new rows"))


def collect_results(model, X, diagnostics, Y, predicted, block_height):
    comm = Communicator()
    collector = EvaluationCollector(model, len(X), lambda rows: list(map(str, rows)), comm)
    for start in range(0, len(X), block_height):
        rows = slice(start, start + block_height)
        block = replace(diagnostics, t2=diagnostics.t2[rows], q=diagnostics.q[rows])
        collector.add_block(start, X[rows], block, Y[rows], predicted[rows])
    return collector.merge_ranks(compare_responses(Y, predicted, comm))


def test_a_short_series_shows_every_row_its_metrics_and_its_fault():
    X, Y = generate_data(n=300, m=8)
    model = gpu_ppls.fit(X[:200], Y[:200], 4)
    X, Y = X[200:], Y[200:]
    X[60, 5] += 1
    page, diagnostics = (
        parse_evaluation(model, evaluate_rows(model, X, Y, k=3)),
        model.diagnostics(X, 3),
    )
    values = page.charts["T² control chart"].read_values()
    expected = np.column_stack([np.arange(1, 101), diagnostics.t2])
    assert_allclose([values[f"s{i}"] for i in range(100)], expected, atol=0.05)
    alarms = {text.split(":")[0] for text in page.charts["Q control chart"].get_points(RED)}
    assert alarms == {f"s{i}" for i in np.flatnonzero(diagnostics.q > diagnostics.q_limit_99)}
    assert f"Alarms\n{diagnostics.outliers.sum()}\n" in page.text
    rmsep = np.sqrt(np.mean((Y.ravel() - model.predict(X, 3).ravel()) ** 2))
    assert page.tables["Metrics of the evaluated rows"][1][1] == f"{rmsep:#.4g}"
    worst = page.tables["The most unusual rows"][1]
    assert (worst[0], worst[-1]) == ("s60", "x6")
    bars = [
        float(text.split(": ")[1]) for text in page.charts["Contributions to Q of s60"].tooltips
    ]
    assert sum(bars) == pytest.approx(diagnostics.q[60], rel=1e-3)
    assert len(page.charts["Predicted y"].get_points()) == 100


def test_a_long_series_is_bounded_and_hides_no_alarm():
    X, Y = generate_data(n=200_000, m=6)
    model = gpu_ppls.fit(X, Y, 3)
    diagnostics = model.diagnostics(X)
    q = np.minimum(diagnostics.q, diagnostics.q_limit_99)
    alarm_rows = [0, 77_777, *range(120_000, 120_400), 199_999]
    q[alarm_rows] = 1.001 * diagnostics.q_limit_99
    Y[123_456] += 50
    evaluation = collect_results(model, X, replace(diagnostics, q=q), Y, model.predict(X), 30_011)
    assert len(pickle.dumps(evaluation)) < 150_000
    assert_equal(evaluation.t2.maxima, diagnostics.t2.reshape(500, -1).max(axis=1))
    assert_equal(evaluation.t2.minima, diagnostics.t2.reshape(500, -1).min(axis=1))
    page = parse_evaluation(model, evaluation)
    alarms = page.charts["Q control chart"].get_points(RED)
    counts = {text.split(":")[0]: int(text.split(": ")[-1]) for text in alarms}
    assert counts == {"0": 1, "77777": 1, "120000": 400, "199999": 1}
    assert "100" in page.charts["Alarm rate"].texts
    assert "123456" in page.charts["Residuals of y"].texts


@pytest.mark.parametrize("n", [7, 1500])
def test_blocks_and_absent_values_do_not_change_the_result(n):
    X, Y = generate_data(n=n, m=6, l=2)
    model = gpu_ppls.fit(X, Y, 2)
    diagnostics, predicted = model.diagnostics(X), model.predict(X)
    for array in (X, diagnostics.t2, diagnostics.q, predicted):
        array[2:6] = np.nan
    Y[1:, 1] = np.nan
    whole, split = (
        collect_results(model, X, diagnostics, Y, predicted, h) for h in (n, n // 40 + 2)
    )
    assert_equal(asdict(split), asdict(whole))
    ratios = np.fmax(
        diagnostics.t2 / diagnostics.t2_limit_99, diagnostics.q / diagnostics.q_limit_99
    )
    expected = np.argsort(-ratios)[: min(n - 4, 10)]
    assert whole.worst.labels == list(map(str, expected))
    assert_equal(whole.worst.X, X[expected])
    assert len(parse_evaluation(model, whole).charts["Predicted y2"].get_points()) <= 1


@pytest.mark.parametrize(("k", "expected"), [(0, ["Q"]), (2, ["T²", "Q"]), (4, ["T²"])])
def test_without_responses_the_defined_distances_are_drawn(k, expected):
    X, Y = generate_data(m=4)
    model = gpu_ppls.fit(X, Y, 4)
    page = parse_evaluation(model, evaluate_rows(model, X[:1], k=k))
    headings = [f"{name} control chart" for name in expected]
    assert list(page.charts) == [
        *headings,
        *(f"Contributions to {name} of s0" for name in expected),
    ]
    assert "no measured responses" in page.text


def test_no_rows_give_a_page_without_charts():
    X, Y = generate_data()
    model = gpu_ppls.fit(X, Y, 2)
    assert not parse_evaluation(model, evaluate_rows(model, X[:0])).charts


def test_a_classifier_gets_its_confusion_matrix():
    model, X, labels = create_classifier()
    predicted = Classifier(model).predict(X, 2)
    metrics = Classifier(model).compute_metrics(X, labels, 2)
    page = parse_evaluation(model, evaluate_rows(model, X, metrics=metrics, k=2))
    header, *rows = page.tables["Confusion matrix of the evaluated rows"]
    for actual, *cells, _ in rows:
        expected = [np.sum((labels == actual) & (predicted == name)) for name in header[1:-1]]
        assert list(map(int, cells)) == expected
