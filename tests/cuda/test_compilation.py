"""Every variant that the launcher can pick, compiled for Ampere and Hopper."""

import re

import pytest

from gpu_ppls.backends.cuda import launches
from tests.cuda.machine_code import (
    CARDS,
    H100,
    all_plans,
    compile_for,
    instructions,
    list_small_launches,
)

LAUNCHES = {
    (architecture, plan.variant): plan
    for architecture, gpu in CARDS.items()
    for plan in (*(plan for _, plan in all_plans(gpu)), *list_small_launches())
} | {
    (architecture, plan.variant): plan
    for architecture, gpu in CARDS.items()
    for itemsize in (4, 8)
    for plan in [launches.plan_transform_rows(launches.MatrixLayout(99, 999, itemsize, True), gpu)]
}


def macros(variant):
    return dict(option[2:].split("=") for option in variant.options if option.startswith("-D"))


def label(value):
    return value if isinstance(value, str) else "-".join([value.name, *macros(value).values()])


@pytest.mark.parametrize(("architecture", "variant"), LAUNCHES, ids=label)
def test_compiles_without_spills_or_atomics(architecture, variant):
    report, ptx, _ = compile_for(architecture, variant)
    assert set(re.findall(r"(\d+) bytes (?:stack frame|spill \w+)", report)) == {"0"}, report
    assert "warning" not in report
    assert not re.search(r"\b(atom|red)\.", ptx)
    registers = int(re.search(r"Used (\d+) registers", report)[1])
    plan, resident = LAUNCHES[architecture, variant], int(macros(variant).get("RESIDENT", 2))
    assert registers * plan.threads * resident <= 1 << 16
    assert (plan.shared_bytes + 1024) * resident <= CARDS[architecture].shared_bytes + 1024
    if macros(variant)["PACK"] != "1":
        assert re.search(r"ld\.global[.\w]*\.(v4\.[fbu]32|v2\.[fbu]64)", ptx)


@pytest.mark.parametrize("itemsize", [4, 8])
@pytest.mark.parametrize("m", [48, 500, 4096, 20_000, 50_000])
@pytest.mark.parametrize("architecture", CARDS)
def test_sweep_moves_16_bytes_at_a_time(architecture, m, itemsize, tmp_path):
    X = launches.MatrixLayout(10**6, m, itemsize, is_aligned=True)
    variant = launches.plan_sweep(X, CARDS[architecture], launches.Tuning(), 1 << 24).variant
    code = instructions(compile_for(architecture, variant)[2], tmp_path)
    loads = [opcode for opcode in code if opcode.startswith("LDG")]
    # A thread of a team fetches its rows before the loop and in it; a panel's takes 32 + 8 × 4.
    elements = 2 * 8 * int(macros(variant)["ROWS"]) if variant.name == "sweep_teams" else 64
    # The compiler may write a loop out several times, but never with fewer wide accesses.
    assert sum(".128" in opcode for opcode in loads) >= elements // X.pack
    assert sum(opcode.startswith("STG.E.128") for opcode in code) >= elements // 4
    assert all(".64" in opcode or ".128" in opcode for opcode in loads)
    assert not [opcode for opcode in code if opcode.startswith(("LDL", "STL", "FFMA"))]


@pytest.mark.parametrize("itemsize", [4, 8])
def test_column_sums_read_16_bytes_at_a_time(itemsize, tmp_path):
    X = launches.MatrixLayout(10**6, 500, itemsize, is_aligned=True)
    variant = launches.plan_back_project(X, 2, H100, launches.Tuning(), 1 << 24).variant
    code = instructions(compile_for("sm_90", variant)[2], tmp_path)
    assert sum(opcode.startswith("LDG.E.128") for opcode in code) >= 8


@pytest.mark.parametrize("architecture", CARDS)
def test_the_list_of_variants_is_complete(architecture):
    for m in [*range(1, 5000, 7), *range(5000, 70_000, 501), 10**7]:
        for n in (1, 1000, launches.MAX_ROWS):
            X = launches.MatrixLayout(n, m, 8, is_aligned=m % 2 == 0)
            plan = launches.plan_sweep(X, CARDS[architecture], launches.Tuning(), 1 << 24)
            assert (architecture, plan.variant) in LAUNCHES
            assert 0 < plan.groups * 2 * m <= max(1 << 24, 2 * m)


@pytest.mark.parametrize("architecture", CARDS)
def test_large_matrices_fill_the_gpu(architecture):
    gpu = CARDS[architecture]
    for X, plan in all_plans(gpu, n=10**7):
        assert plan.blocks >= gpu.processors * (0.9 if plan.variant.name == "gram" else 1), (
            X,
            plan,
        )
