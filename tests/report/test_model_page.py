import re
from dataclasses import replace

import matplotlib
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.signal import savgol_filter

import gpu_ppls
from gpu_ppls.matrix.preprocessing import Preprocessing
from gpu_ppls.model import Classifier
from gpu_ppls.model.evaluation import attach_test_rows
from gpu_ppls.model.records import PermutationScores
from gpu_ppls.report import render
from gpu_ppls.report.axes import create_linear_axis
from gpu_ppls.report.predictor_axis import parse_positions
from gpu_ppls.report.rows import SurveyedRows
from gpu_ppls.report.style import BLUE, ORANGE, SERIES_COLORS
from tests.launching import cli
from tests.report.models import (
    create_classifier,
    create_validated_model,
    evaluate_rows,
    fit_with_survey,
    generate_data,
    predict_held_out,
)
from tests.report.pages import Page, parse_report

VIP = "Variable importance in the projection"


def test_a_validated_model_gets_every_chart():
    X, Y = generate_data()
    X[11] += np.cos(np.arange(40))
    frame = pd.DataFrame(X, columns=[f"nm{900 + 20 * j}" for j in range(40)])
    result = gpu_ppls.cross_validate(frame, pd.Series(Y[:, 0], name="fat"), 8, survey=True)
    page = parse_report(result.model)
    assert [heading for heading in page.charts if "spectra" not in heading] == [
        "Validation error",
        "Explained variance",
        "Predicted fat",
        "Residuals of fat",
        "Coefficients for fat",
        "Loadings",
        VIP,
        "Scores",
        "T² against Q",
    ]
    assert f"chosen: {result.best}" in page.charts["Validation error"].texts
    assert f"RMSECV, k = 8: {result.rmsecv[8, 0]:.4g}" in page.charts["Validation error"].tooltips
    assert {"Wavelength (nm)", "1200"} <= set(page.charts["Coefficients for fat"].texts)
    loadings = ", ".join(f"{value:.4g}" for value in result.model.loadings[5, :3])
    assert f"nm1000: {loadings}" in page.charts["Loadings"].tooltips
    assert "row 11" in page.charts["T² against Q"].texts
    assert page.tables["The most unusual rows"][1][0] == "row 11"


def test_training_rows_are_labeled_and_lie_where_the_ticks_say():
    X, Y = generate_data()
    model = fit_with_survey(X, Y)
    page = parse_report(model)
    values = page.charts["Predicted y"].read_values()
    drawn = [values[f"row {i}"] for i in range(80)]
    assert_allclose(drawn, np.column_stack([Y, model.predict(X)]), atol=1e-3 * np.ptp(Y))
    assert "On the training rows: RMSE" in page.text


def test_held_out_and_test_rows_replace_the_training_rows():
    X, Y = generate_data(n=60)
    model = create_validated_model(X[:40], Y[:40])
    page = parse_report(attach_test_rows(model, evaluate_rows(model, X[40:], Y[40:])))
    held_out, test = predict_held_out(X[:40], Y[:40], model.n_components), model.predict(X[40:])
    chart = page.charts["Residuals of y"]
    for color, prefix, measured, predicted in (
        (BLUE, "row ", Y[:40], held_out),
        (ORANGE, "s", Y[40:], test),
    ):
        values = chart.read_values(color)
        drawn = np.array([values[f"{prefix}{i}"] for i in range(len(values))])
        assert_allclose(drawn[:, 0], predicted.ravel(), atol=1e-3 * np.ptp(Y))
        assert_allclose(drawn[:, 1], measured.ravel() - predicted.ravel(), atol=1e-3)
    assert {"held-out", "test"} <= set(chart.texts) and "training" not in chart.texts
    rmsep = np.sqrt(np.mean((Y[40:].ravel() - test.ravel()) ** 2))
    assert page.tables["Metrics of the test rows"][1][:2] == ["y", f"{rmsep:#.4g}"]


def test_spectra_intervals_and_permutations():
    raw, Y = generate_data()
    model = create_validated_model(savgol_filter(raw, 5, 2, 1), Y, raw)
    B, scores = model.coefficients(), np.append(np.linspace(-0.4, 0.1, 98), [0.995, -1e9, np.nan])
    errors = abs(B) * np.where(np.arange(40)[:, None] < 7, 0.45, 0.55)
    model = replace(
        model,
        preprocessing=Preprocessing(("savgol:5:2:1",)),
        standard_errors=errors,
        standard_error_method="jackknife",
        permutation_test=PermutationScores(0.99, scores, 0.02),
    )
    page = parse_report(model)
    for heading in ("Raw spectra", "Preprocessed spectra"):
        assert page.charts[heading].tooltips == model.survey.raw_spectra.labels
    assert "after savgol:5:2:1" in page.text and "7 of the 40 exclude 0" in page.text
    tooltip = f"x3: {B[2, 0]:.4g} ± {2 * errors[2, 0]:.2g}"
    assert tooltip in page.charts["Coefficients for y"].tooltips
    bars = [text for text in page.charts["Permutation test"].tooltips if " to " in text]
    assert sum(int(text.split(": ")[1]) for text in bars) == 100
    assert "1 reach this model's: p = 0.02" in page.text


@pytest.mark.parametrize("class_count", [3, 30])
def test_a_classifier_gets_colored_scores_and_confusion_matrices(class_count):
    model, X, labels = create_classifier(class_count)
    metrics = Classifier(model).compute_metrics(X[:50], labels[:50])
    model = attach_test_rows(model, evaluate_rows(model, X[:50], metrics=metrics))
    page, confusion = parse_report(Classifier(model)), model.validation.confusion
    for index, color in enumerate(SERIES_COLORS[:class_count]):
        expected = {f"row {i} (class {index})" for i in range(index, 90, class_count)}
        assert set(page.charts["Scores"].read_values(color)) == expected
    assert ("other classes" in page.charts["Scores"].texts) == (class_count == 30)
    error = 100 - 100 * np.mean(confusion[2].diagonal() / confusion[2].sum(axis=1))
    assert f"balanced error, k = 2: {error:.4g}" in page.charts["Validation error"].tooltips
    for kind, counts in (
        ("held-out", confusion[model.n_components]),
        ("test", metrics.confusion_matrix),
    ):
        header, *rows = page.tables[f"Confusion matrix of the {kind} rows"]
        shown = [int(name.split()[1]) for name in header[1:-1]]
        assert len(shown) == min(class_count, 20)
        assert_allclose(np.array([row[1:-1] for row in rows], float), counts[shown][:, shown])
    assert not [heading for heading in page.charts if heading.startswith("Predicted")]


def test_without_a_survey_the_page_says_how_to_get_one():
    page = parse_report(gpu_ppls.fit(*generate_data(), 2))
    assert "survey=True" in page.text and "not validated" in page.text
    assert "Scores" not in page.charts and "Coefficients for y" in page.charts


def test_one_factor_and_none():
    X, Y = generate_data()
    page = parse_report(fit_with_survey(X, Y, 1))
    assert "Rows drawn, in their order" in page.charts["Scores"].texts
    noise = np.random.default_rng(5).normal(size=80)
    page = parse_report(gpu_ppls.cross_validate(X, noise, 4, select="one-sigma", survey=True).model)
    assert [h for h in page.charts if "spectra" not in h] == ["Validation error", "Q residuals"]
    assert "chosen: 0" in page.charts["Validation error"].texts and "no factors" in page.text


@pytest.mark.parametrize(
    "X, Y",
    [
        generate_data(n=2, m=1),
        generate_data(n=4, m=30),
        (np.ones((80, 30)), generate_data()[1]),
        (generate_data()[0], np.ones(80)),
        (generate_data()[0] * 1e-30, generate_data()[1] * 1e30),
        (generate_data()[0], generate_data()[1] + 1e9),
    ],
)
def test_degenerate_data_still_gets_a_page(X, Y):
    assert "The most unusual rows" in parse_report(fit_with_survey(X, Y)).tables


def test_many_rows_and_responses_stay_bounded_and_keep_the_worst():
    X, Y = generate_data(n=20_000, m=10, l=300)
    X[12_345, 4] += 3
    Y[:, 0] = 7
    model = fit_with_survey(X, Y)
    page = parse_report(model)
    drawn = [heading for heading in page.charts if heading.startswith("Predicted")]
    assert drawn == [f"Predicted y{c}" for c in (2, 3, 4, 5)]
    assert "y1 (constant)" in page.text and "284 more responses" in page.text
    assert "row 12345" in page.charts["T² against Q"].texts and "the worst of all rows" in page.text
    unsearched = SurveyedRows(model, replace(model.survey, searched=False))
    assert "worse outliers may exist" in unsearched.describe_coverage()


def test_the_coefficients_of_all_responses_are_never_formed():
    model, count = gpu_ppls.fit(*generate_data(), 2), 100_000
    solution = model.solution
    wide = {name: np.tile(getattr(solution, name), count // 40) for name in ("W", "P", "R")}
    wide |= {name: np.tile(getattr(solution, name), count // 40) for name in ("x_mean", "x_scale")}
    for name in ("Q", "y_mean", "y_scale", "y_squares"):
        wide[name] = np.tile(getattr(solution, name), count)
    html = render(replace(model, solution=replace(solution, **wide)), "model")  # B would be 80 GB
    assert len(html) < 400_000 and "Coefficients for y4" in Page(html).charts


def test_an_extreme_row_does_not_compress_the_others():
    X, Y = generate_data()
    X[5] *= 1e4
    Y[5] *= 1e4
    page = parse_report(fit_with_survey(X, Y, 4))
    for heading in ("Predicted y", "Scores"):
        points = page.charts[heading].get_points()
        x = [x for tooltip, (x, _) in points.items() if not tooltip.startswith("row 5:")]
        assert len(x) == 79 and np.ptp(x) > 100
    assert "Diamonds" in page.text and "row 5" in page.charts["T² against Q"].texts


def test_a_far_outlier_gets_a_log_scale():
    X, Y = generate_data(n=3000)
    X[9] += 5 * np.cos(np.arange(40))
    texts = parse_report(fit_with_survey(X, Y)).charts["T² against Q"].texts
    assert {"Q residual (log scale)", "1", "10", "100", "row 9"} <= set(texts)


def test_50_000_columns_keep_their_extremes():
    X, Y = generate_data(n=12, m=50_000)
    X[:, 31_337], X[:, 777] = 90 * Y[:, 0], -60 * Y[:, 0]
    page = parse_report(fit_with_survey(X, Y, 1))
    assert {"x31338", "x778"} <= set(page.charts[VIP].texts)
    paths = [path.get("d") for path in page.charts["Coefficients for y"].svg.iter("path")]
    heights = np.array(re.findall(r" ([\d.]+)", max(paths, key=len)), float)
    assert len(heights) <= 1400
    up, down = np.median(heights) - heights.min(), heights.max() - np.median(heights)
    assert up / down == pytest.approx(1.5, abs=0.1)


def test_a_line_breaks_where_a_band_is_cut_out():
    names = [f"{nm} nm" for nm in (*range(1000, 1020), 1300, *range(1600, 1619))]
    page = parse_report(replace(gpu_ppls.fit(*generate_data(), 2), x_names=names))
    groups = page.charts["Coefficients for y"].svg.findall("g")
    line, isolated_point = (group[0] for group in groups if BLUE in group.get("style"))
    assert line.get("d").count("M") == 3 and isolated_point.tag == "use"


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("text", "m"),
    [
        ("<b onclick='f()'>\"&{{ 7 }}", 5),
        ("</title></svg>\ud800\0", 40),
        ("</title></svg>\ud800\0", 5),
        (r"_$\frac$ $x", 5),
        ("長い名前" * 5000, 40),
    ],
    ids=["markup", "control characters in lines", "control characters in bars", "math", "long"],
)
def test_all_text_is_escaped_and_bounded(text, m):
    X, Y = generate_data(m=m, l=2)
    X[7] += 3 * np.cos(np.arange(m))
    model = gpu_ppls.cross_validate(X, Y, 4, survey=True).model
    short = text[:30]
    model = replace(
        model,
        x_names=[f"{text}{j}" for j in range(m)],
        y_names=[f"{text}a", f"{text}b"],
        scale=short,
        window=short,
        run=replace(model.run, method=short, devices=[short], notes=[text]),
        validation=replace(model.validation, plan=short, rule=short),
        survey=replace(model.survey, labels=[text] * 80),
    )
    page = Page(render(model, text))
    assert len([h for h in page.charts if "spectra" not in h]) == 12 and text[:14] in page.text
    legend = page.charts["Explained variance"].texts[-2:]
    assert all(name.startswith(text[:8]) for name in legend)


def test_the_users_matplotlib_settings_change_nothing():
    model = gpu_ppls.fit(*generate_data(), 2)
    expected = render(model, "model")
    with matplotlib.rc_context({"text.usetex": True, "font.size": 30, "savefig.bbox": "tight"}):
        assert render(model, "model") == expected
        assert matplotlib.rcParams["font.size"] == 30


@pytest.mark.parametrize(
    ("names", "numbers", "title"),
    [
        (["nm1100", "nm1110"], [1100, 1110], "Wavelength (nm)"),
        (["4000.5 cm-1", "3990.5 cm-1"], [4000.5, 3990.5], "Wavenumber (cm⁻¹)"),
        (["900,25", "900,75"], [900.25, 900.75], "Wavelength, or"),
        (["run2_1.0", "run2_10.0"], [1, 10], "Predictor (run2_1.0 to run2_10.0)"),
        (["-1", "0", "1e3"], [-1, 0, 1000], "Wavelength, or"),
    ],
)
def test_numbers_in_names(names, numbers, title):
    positions, axis_title = parse_positions(names)
    assert positions.tolist() == numbers and axis_title.startswith(title)


@pytest.mark.parametrize("names", [["a1", "b2"], ["1", "1.0"], ["900", "pH"], ["nan", "1"], ["7"]])
def test_other_names_are_not_numbers(names):
    assert parse_positions(names) is None


@pytest.mark.parametrize(
    ("low", "high"), [(0, 1), (-3e-9, 8e-9), (1e9, 1e9 + 3), (0.1001, 0.1002), (5, 5), (-2e7, 0)]
)
def test_ticks_say_their_values(low, high):
    axis = create_linear_axis("", low, high)
    labels = [label.replace("−", "-") for label in axis.tick_labels]
    assert axis.start <= low <= high <= axis.end and 3 <= len(set(labels)) == len(labels) <= 9
    multiplier = float(axis.title.strip(" (×)").replace("−", "-") or 1)
    assert_allclose(np.array(labels, float) * multiplier, axis.ticks, rtol=1e-13)


def test_show_writes_the_report(tmp_path):
    fit_with_survey(*generate_data()).save(tmp_path / "a&b.npz")
    assert cli("show", "a&b.npz", "--report", "out.html", cwd=tmp_path).returncode == 0
    page = Page((tmp_path / "out.html").read_text("utf-8"))
    assert "a&b.npz" in page.text and {"Predicted y", "Scores"} <= set(page.charts)
