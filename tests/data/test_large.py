"""Large input is mapped or read in blocks, and gives the same numbers."""

import mmap
import resource
import shutil
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from gpu_ppls.distributed.communicator import Communicator
from gpu_ppls.errors import CapacityError
from gpu_ppls.io import ReadOptions, arrow_parser, parquet, partition, read_training, sources
from gpu_ppls.io.cells import NumberFormat
from gpu_ppls.io.text_blocks import TextBlock
from tests.data import forms
from tests.data.ranks import read_on_ranks
from tests.launching import python

TABLE = np.random.default_rng(0).normal(size=(500, 6))
NAMES = [f"x{column + 1}" for column in range(6)]


def read(*paths, **options):
    return read_training(paths, ReadOptions(**options), Communicator())


def is_mapped(array):
    return isinstance(array, mmap.mmap) or (array is not None and is_mapped(array.base))


@pytest.fixture
def no_memory(monkeypatch):
    monkeypatch.setattr(sources, "MAX_UNCHECKED_BYTES", 0)
    monkeypatch.setattr(partition, "get_free_host_memory", lambda _: 10_000)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("suffix", [".npy", ".npz"])
def test_arrays_are_mapped_as_they_are(tmp_path, order, suffix):
    stored = np.asarray(TABLE, np.float32, order=order)
    stored[7, 2] = np.nan
    path = tmp_path / f"a{suffix}"
    (np.save if suffix == ".npy" else np.savez)(path, stored)
    data = read(path, responses=("1",))
    assert (data.X.dtype, data.Y.dtype) == (np.float32, np.float64)
    assert np.array_equal(data.X, stored[:, 1:], equal_nan=True)
    assert isinstance(data.X, np.ndarray)
    if suffix == ".npy":
        assert is_mapped(data.X)
        assert (data.X.strides, data.X.flags.writeable) == (stored.strides, False)
    assert data.X.flags.aligned
    assert data.format_location(7, 1) == f"{path}, row 8, column 3"


@pytest.mark.parametrize("suffix", [".parquet", ".h5", ".npy", ".csv"])
def test_what_does_not_fit_is_read_in_any_order_from_threads(
    tmp_path, no_memory, monkeypatch, suffix
):
    monkeypatch.setattr(parquet, "_BATCH_CELLS", 1)
    table, path = TABLE.copy(), tmp_path / f"a{suffix}"
    table[100:130, 2] = np.nan
    if suffix == ".npy":
        np.save(path, table)
    elif suffix == ".h5":
        with pytest.importorskip("h5py").File(path, "w") as file:
            file.create_dataset("X", data=table, chunks=(7, 2))
    elif suffix == ".csv":
        pd.DataFrame(table, columns=NAMES).to_csv(path, index=False)
    else:
        pd.DataFrame(table, columns=NAMES).to_parquet(path, row_group_size=300)
    data = read(path, responses=("x3",))
    expected = np.delete(np.delete(table, 2, axis=1), slice(100, 130), axis=0)
    assert data.X.shape == expected.shape
    assert is_mapped(data.X) if suffix == ".csv" else not isinstance(data.X, np.ndarray)
    ranges = [slice(*pair) for pair in np.random.default_rng(1).integers(0, 480, (60, 2)).tolist()]
    ranges += [slice(start, start + 9) for start in range(0, 470, 9)]
    with ThreadPoolExecutor(3) as pool:
        for rows, block in zip(ranges, pool.map(data.X.__getitem__, ranges), strict=True):
            assert np.array_equal(block, expected[rows])


def test_text_too_large_for_memory_and_disk_is_refused(tmp_path, no_memory, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=0))
    np.savetxt(tmp_path / "a.txt", TABLE)
    with pytest.raises(CapacityError, match=r"20 kB.*TMPDIR"):
        read(tmp_path / "a.txt", responses=("6",))


def test_a_large_csv_on_three_ranks_is_exact(tmp_path):
    table = np.random.default_rng(2).normal(size=(4001, 50)) * np.logspace(-30, 30, 50)
    frame = pd.DataFrame(table).add_prefix("x").rename(index="s,{}".format)
    frame.to_csv(tmp_path / "a.csv", lineterminator="\r\n")
    [result] = read_on_ranks(
        {"": ([tmp_path / "a.csv"], {"responses": ("x49",)})}, tmp_path, 3
    ).values()
    assert np.array_equal(np.hstack([result["X"], result["Y"]]), table)
    assert result["ids"].tolist() == frame.index.tolist()
    assert result["shares"] == [1334, 1334, 1333]


@pytest.mark.parametrize(
    ("content", "separator", "decimal"),
    [
        (b"a b,1.5,,+2e1\nc,-.5,NA,3\n", ",", "."),
        (b'"a b" ;1,5 ; ; 20;\n"c";"-0,5";n/a;3;\n', ";", ","),
        (b' "a b"  1.5\tNaN 20 \nc -0.5 . 3\n', " ", "."),
    ],
)
def test_ordinary_blocks_are_parsed_in_bulk(content, separator, decimal):
    ends, numeric = (
        TextBlock(content).get_line_ends(slice(None)),
        np.array([False, True, True, True]),
    )
    values, [labels] = arrow_parser.parse_block(
        content, ends, separator, NumberFormat(decimal), numeric, [0]
    )
    assert np.array_equal(values[:, 1:], [[1.5, np.nan, 20], [-0.5, np.nan, 3]], equal_nan=True)
    assert [label.strip() for label in labels] == ["a b", "c"]


_READ = """
import sys
from pathlib import Path
from gpu_ppls.distributed.communicator import Communicator
from gpu_ppls.io import ReadOptions, read_training
options = ReadOptions(y_files=(Path(sys.argv[1]),))
data = read_training(list(map(Path, sys.argv[2:])), options, Communicator())
print(data.X.shape, data.X.dtype, data.X[-1:].sum())
print(sorted({"pyarrow", "pandas", "ftfy", "scipy", "psutil"} & set(sys.modules)))
"""


def read_in_subprocess(limit, size, *paths):
    run = python("-c", _READ, *paths, preexec_fn=lambda: resource.setrlimit(limit, (size, size)))
    assert run.returncode == 0, run.stderr
    return run.stdout.splitlines()


def test_a_file_larger_than_the_data_segment(tmp_path):
    np.lib.format.open_memmap(tmp_path / "x.npy", "w+", np.float32, (600_000, 1000))[-1] = 1
    np.save(tmp_path / "y.npy", np.zeros(600_000))
    output = read_in_subprocess(resource.RLIMIT_DATA, 10**9, tmp_path / "y.npy", tmp_path / "x.npy")
    assert output[0] == "(600000, 1000) float32 1000.0"


def test_more_shards_than_may_be_open(tmp_path):
    shards = [tmp_path / f"x{shard}.npy" for shard in range(250)]
    for number, path in enumerate(shards):
        np.save(path, np.full((2, 3), float(number)))
    np.save(tmp_path / "y.npy", np.zeros(500))
    output = read_in_subprocess(resource.RLIMIT_NOFILE, 128, tmp_path / "y.npy", *shards)
    assert output[0] == "(500, 3) float64 747.0"


def test_a_small_csv_imports_no_large_library(tmp_path):
    y = forms.save(tmp_path / "y.csv", [row[9:] for row in forms.CLEAN])
    assert python("-c", _READ, y, forms.save(tmp_path / "x.csv", forms.CLEAN)).stdout.endswith(
        "[]\n"
    )
