"""The manual's examples run as printed."""

import doctest
import re
import shlex
from importlib import import_module
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import gpu_ppls
from docs.generate_api_reference import render_reference
from gpu_ppls.cli.arguments import parse_command_line
from tests.launching import ROOT, cli, python
from tests.reference import regression

PAGES = {page.name: page for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}
COMMAND = re.compile(r"(?:mpiexec -n (\d+) )?gpu-ppls (.*)")


def blocks(name, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[name].read_text("utf-8"), re.S | re.M)


def commands(name):
    lines = (line for block in blocks(name, "sh") for line in block.splitlines())
    matches = filter(None, map(COMMAND.fullmatch, lines))
    return [(match[1], shlex.split(match[2], comments=True)) for match in matches]


@pytest.fixture
def directory(tmp_path):
    """The files that the examples name."""
    X, y = regression(0, n=90, m=20)
    table = pd.DataFrame(X).add_prefix("nm").assign(octane=y)
    table[:60].to_csv(tmp_path / "spectra.csv", index=False)
    table[60:].to_csv(tmp_path / "new.csv", index=False)
    np.save(tmp_path / "x.npy", X)
    np.save(tmp_path / "y.npy", y)
    np.savetxt(tmp_path / "series.txt", np.random.default_rng(0).standard_normal(6000))
    return tmp_path


@pytest.mark.parametrize("name", [name for name in PAGES if blocks(name, "python")])
def test_python_examples(directory, name):
    over_ranks = [block for block in blocks(name, "python") if "mpi4py" in block]
    alone = "\n".join(block for block in blocks(name, "python") if block not in over_ranks)
    for program, ranks in [(alone, None), *((block, 2) for block in over_ranks)]:
        done = python("-c", program, ranks=ranks, cwd=directory)
        assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("name", ["README.md", "command-line.md"])
def test_command_examples(directory, name):
    assert commands(name)
    for ranks, arguments in commands(name):
        done = cli(*arguments, ranks=ranks, cwd=directory)
        assert done.returncode == 0, (arguments, done.stderr)


@pytest.mark.parametrize("name", ["clusters.md", "gpu.md"])
def test_commands_for_other_machines_are_well_formed(name):
    assert "fit" in {parse_command_line(arguments).command for _, arguments in commands(name)}


def test_api_reference_is_current():
    page = PAGES["api.md"].read_text("utf-8")
    assert page == render_reference(), "docs/api.md is out of date: run `make docs`"
    expected_names = {*gpu_ppls.__all__, *gpu_ppls.sklearn.__all__}
    assert set(re.findall(r"^### (.*)", page, re.M)) == expected_names


def test_readme_links_to_every_page():
    linked_pages = set(re.findall(r"\(docs/([\w-]+\.md)", PAGES["README.md"].read_text("utf-8")))
    assert linked_pages == set(PAGES) - {"README.md"}


@pytest.mark.parametrize("name", PAGES)
def test_links_lead_somewhere(name):
    for target, anchor in re.findall(
        r"\]\(([^)#:]*)(?:#([^)]+))?\)", PAGES[name].read_text("utf-8")
    ):
        path = PAGES[name].parent / Path(target or name)
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.M)
            assert anchor in {heading.lower().replace(" ", "-") for heading in headings}, anchor


@pytest.mark.parametrize(
    "module",
    [
        "api.fitting",
        "api.resampling",
        "model.model",
        "sklearn.regression",
        "sklearn.classification",
    ],
)
def test_docstring_examples(module):
    failed, attempted = doctest.testmod(import_module(f"gpu_ppls.{module}"), extraglobs={"np": np})
    assert attempted and not failed
