"""The default output name is the same for every response of a file."""

import numpy as np
import pytest

import gpu_ppls
from gpu_ppls.cli.overwriting import lock_default_output
from gpu_ppls.distributed import Communicator
from gpu_ppls.errors import InputError


def test_another_response_needs_force_or_a_name(run_on_ranks, run, table, tmp_path):
    path = tmp_path / "data.model.npz"
    run("fit data.csv -y fat -k 2")
    before = path.read_bytes()
    [line] = run_on_ranks("fit data.csv -y water -k 2", 2).err.splitlines()
    assert all(word in line for word in ("data.model.npz", "fat", "water", "-o", "--force"))
    assert path.read_bytes() == before
    run_on_ranks("fit data.csv -y fat -k 3 --rows 30")
    assert gpu_ppls.load(path).n_components == 3
    run("fit data.csv -y water -k 2 --force")
    assert gpu_ppls.load(path).y_names == ["water"]
    run("fit data.csv -y fat -k 2 -o data.model.npz")
    assert gpu_ppls.load(path).y_names == ["fat"]


def test_unnamed_responses_are_compared_by_value(run_on_ranks, run, table):
    centred = table.Y - table.Y.mean(axis=0)
    for name, array in (("x", table.X), ("fat", centred[:, 0]), ("water", centred[:, 1])):
        np.save(name, array)
    run("fit x.npy --y-file fat.npy -k 2 --scale xy")
    assert "other response values" in run_on_ranks("fit x.npy --y-file water.npy -k 2", 2).err
    run_on_ranks("fit x.npy --y-file fat.npy -k 3")
    assert gpu_ppls.load("x.model.npz").n_components == 3


def test_a_file_that_is_not_a_model_is_kept(run, table, tmp_path):
    (tmp_path / "data.model.npz").write_text("notes")
    assert "--force" in run("fit data.csv -y fat -k 2", 2).err
    assert (tmp_path / "data.model.npz").read_text() == "notes"


def test_the_default_name_is_locked_by_one_fit(tmp_path):
    path = tmp_path / "data.model.npz"
    (tmp_path / ".data.model.npz.lock").touch()  # as a killed process leaves it
    for _ in range(2):
        with lock_default_output(path, Communicator()):
            for _ in range(2):
                with pytest.raises(InputError, match="another running fit"):
                    lock_default_output(path, Communicator()).__enter__()
        assert not list(tmp_path.iterdir())


def test_fit_takes_the_lock_only_for_the_default_name(run, table, tmp_path):
    with lock_default_output(tmp_path / "data.model.npz", Communicator()):
        assert "another running fit" in run("fit data.csv -y fat -k 2", 2).err
        assert not (tmp_path / "data.model.npz").exists()
        run("fit data.csv -y fat -k 2 -o other.npz")


def test_the_current_directory_names_its_model(run, table, tmp_path, monkeypatch):
    (tmp_path / "spectra").mkdir()
    table.frame[["id", "fat"]].to_csv("fat.csv", index=False)
    monkeypatch.chdir("spectra")
    for name, row in zip(table.frame["id"], table.X, strict=True):
        np.savetxt(f"{name}.csv", np.column_stack([np.arange(900, 906), row]), delimiter=",")
    run("fit . --y-file ../fat.csv -k 2")
    assert gpu_ppls.load("spectra.model.npz").n_samples == 40
