"""PLS-DA on the command line."""

import numpy as np
import pandas as pd
from numpy.testing import assert_allclose

import gpu_ppls
from tests.cli.outputs import parse_csv, parse_json
from tests.cli.spectra import assert_rejected


def test_the_coffees_are_classified(run_on_ranks, run, shared):
    path = shared / "raw" / "FTIR_Spectra_instant_coffee.csv"
    summary = parse_json(run_on_ranks(f"fit {path} --transpose -y Wavenumbers -o m.npz --json"))
    assert summary["classes"] == ["Arabica", "Robusta"]
    assert summary["confusion_matrix"] == [[29, 0], [0, 27]]
    assert summary["balanced_accuracy"] == 1
    found = parse_csv(run(f"predict m.npz {path} --transpose"))
    assert found.Wavenumbers.tolist() == ["Arabica"] * 29 + ["Robusta"] * 27


def test_sorted_numeric_classes(run, table):
    order = np.argsort(table.Y[:, 0])
    X, labels = table.X[order], np.repeat([1, 2, 10], [14, 13, 13])
    pd.DataFrame(X, columns=list("abcdef")).assign(grade=labels).to_csv("data.csv", index=False)
    fit = "fit data.csv -y grade --classify --json"
    summary = parse_json(run(f"{fit} --test data.csv --permutations 9 --report r.html"))
    expected = gpu_ppls.fit_classifier(X, labels)
    k, validation = expected.n_components, expected.model.validation
    assert summary["confusion_matrix"] == validation.confusion[k].tolist()
    assert summary["permutation_p_value"] == 0.1

    found = parse_csv(run("predict data.model.npz data.csv"))
    assert list(found) == ["grade", "probability_1", "probability_2", "probability_10"]
    assert found.grade.tolist() == expected.predict(X).tolist()
    assert_allclose(found.iloc[:, 1:], expected.predict_proba(X), atol=1e-12)
    confusion = expected.compute_metrics(X, labels).confusion_matrix.tolist()
    evaluated = parse_json(run("evaluate data.model.npz data.csv --json"))
    assert evaluated["confusion_matrix"] == summary["test_metrics"]["confusion_matrix"] == confusion
    assert "Actual (down)" in run("show data.model.npz --coefficients b.csv").out
    assert_rejected(run, "predict data.model.npz data.csv --interval 0.9", "classifier")

    summary = parse_json(run(f"{fit} -k 1 --cv-predictions cv.csv"))  # replaces its own model
    assert summary["confusion_matrix"] == validation.confusion[1].tolist()
    assert_allclose(pd.read_csv("cv.csv").filter(like="indicator_").sum(axis=1), 1)


def test_a_label_is_written_as_text(run, table):
    labels = np.where(table.Y[:, 0] > np.median(table.Y[:, 0]), "=high, 1", "low")
    gpu_ppls.fit_classifier(table.X, labels, 2).save("m.npz")
    np.save("x.npy", table.X)
    assert set(parse_csv(run("predict m.npz x.npy")).y) == {"'=high, 1", "low"}


def test_unicode_forms_of_a_label_are_one_class(run, table):
    labels = ["caf\u00e9", "cafe\u0301", "tea", "tea"] * 10
    table.frame.assign(drink=labels).to_csv("drinks.csv", index=False)
    summary = parse_json(run("fit drinks.csv -y drink -k 2 --json"))
    assert summary["classes"] == ["caf\u00e9", "tea"]
    assert [sum(row) for row in summary["confusion_matrix"]] == [20, 20]


def test_a_class_of_one_row_is_named(run, table):
    labels = ["tea.", "tea", *["coffee", "tea"] * 19]
    table.frame.assign(drink=labels).to_csv("drinks.csv", index=False)
    assert "only 1 row of 'tea.'" in run("fit drinks.csv -y drink -k 2").err
