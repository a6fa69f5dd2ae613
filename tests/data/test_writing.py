import csv
import io

import numpy as np

from gpu_ppls.io import csv_rows, write_csv


def written(*arguments):
    stream = io.BytesIO()
    write_csv(stream, *arguments)
    return list(csv.reader(io.StringIO(stream.getvalue().decode(), newline="")))


def test_numbers_read_back_exactly_across_blocks():
    values = np.random.default_rng(0).normal(size=(30_000, 3)) * [1e-200, 1, 1e200]
    ids = [f"s{row}" for row in range(len(values))]
    header, *rows = written(["id", "a", "b", "c"], values, ids)
    assert header == ["id", "a", "b", "c"]
    assert [row[0] for row in rows] == ids
    assert np.array_equal(np.array([row[1:] for row in rows], dtype=float), values)


def test_digits_are_shortest_and_missing_values_empty():
    assert csv_rows(np.array([[0.1, np.nan], [-2, 1e-7]])) == b"0.1,\n-2.0,1e-07\n"
    assert written(None, np.array([1, np.nan])) == [["1.0"], [""]]
    assert written(["a"], np.empty((0, 1))) == [["a"]]


def test_text_stays_text():
    formulas = ["=1+1", "+A1", "-2+3", "@SUM(A1)", " =A1", "\t=A1"]
    plain = ["a,b", 'say "a"', "two\nlines", "a;=b", "µ", "-5"]
    header, *rows = written(["=id", "y"], np.zeros(12), formulas + plain)
    assert header == ["'=id", "y"]
    assert [row[0] for row in rows] == [f"'{text}" for text in formulas] + plain
