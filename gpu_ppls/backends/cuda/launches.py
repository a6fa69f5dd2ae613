"""Which kernel variant suits a matrix, and in what shape to launch it. Nothing here needs a GPU."""

import functools
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from gpu_ppls.rows import Array

_SOURCE_DIRECTORY = Path(__file__).parent / "source"

# These mirror the kernels' source.
_COLUMNS = 8  # for each thread of a team
_SMALL_BLOCK, _MAX_TEAM, _MAX_CLUSTER = 128, 512, 8
_PANEL_WARPS, _SEGMENT = 8, 1024

_PROJECT_WAVES = 8

MAX_VECTORS = 32
MAX_ROWS = 1 << 30  # in one launch, so that row numbers take one register


@dataclass(frozen=True)
class Tuning:
    """The launch settings. `bench/gpu_check.py` tries others."""

    waves: int = 1  # the grid, as a multiple of the blocks that the GPU runs at once
    cluster_waves: int = 12  # more, since how many clusters fit at once is not known
    min_iterations: int = 4  # of a block's loop, to repay writing its partial sums
    small_team_rows: int = 0  # rows in flight for each team; 0 for as many as registers hold
    large_team_rows: int = 0
    max_cluster: int = _MAX_CLUSTER  # blocks on one row, where the GPU has clusters
    prefetch_from: int = 2  # rows spread over this many blocks also get a prefetch into L2
    panel_fraction: float = 0.25  # of L2, for one panel. Two are in use at a time
    product_waves: int = 4
    gram_waves: int = 8  # where the pairs of tiles are too many to balance in one wave
    gram_overhead: float = 3  # a block's cost of moving data, in subtiles


class GpuProperties(NamedTuple):
    """What launches depend on."""

    processors: int
    l2_bytes: int
    shared_bytes: int  # the most for one block
    capability: int  # 90 for sm_90


class MatrixLayout(NamedTuple):
    """A matrix as the kernels see it."""

    n: int
    m: int
    itemsize: int
    is_aligned: bool  # whether every row starts and ends on a 16-byte boundary

    @property
    def pack(self) -> int:
        """Elements in one load."""
        return 16 // self.itemsize if self.is_aligned else 1


class Variant(NamedTuple):
    """One compilation of a kernel."""

    name: str
    file: str
    options: tuple[str, ...]

    @property
    def source(self) -> str:
        """The whole CUDA source."""
        files = ("common.cuh", "tensor_cores.cuh", f"{self.file}.cu")
        return "".join((_SOURCE_DIRECTORY / file).read_text(encoding="utf-8") for file in files)


class LaunchConfig(NamedTuple):
    """A launch that leaves `groups` rows of partial sums."""

    variant: Variant
    blocks: int
    threads: int
    shared_bytes: int
    groups: int = 1
    group_rows: int = 0  # panels only: each group's rows in one panel


_DOUBLES = MatrixLayout(0, 0, 8, is_aligned=False)


@functools.lru_cache(256)
def _get_variant(name: str, X: MatrixLayout, file: str = "", **macros: int) -> Variant:
    defined = {"REAL": "float" if X.itemsize == 4 else "double", "PACK": X.pack, **macros}
    options = (f"-D{key}={value}" for key, value in defined.items())
    return Variant(name, file or name, ("--std=c++17", *options))


def divide_up(total: int, part: int) -> int:
    """How many parts cover the total."""
    return -(-total // part)


def _round_up_to_power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


@functools.lru_cache(256)
def plan_sweep(
    X: MatrixLayout, gpu: GpuProperties, tuning: Tuning, max_elements: int
) -> LaunchConfig:
    """The sweep, with partial sums of about `max_elements` numbers at most."""
    max_groups = max(max_elements // (2 * X.m), 1)
    teams = _plan_teams(X, gpu, tuning, max_groups)
    return teams or _plan_panels(X, gpu, tuning, max_groups)


def _plan_teams(
    X: MatrixLayout, gpu: GpuProperties, tuning: Tuning, max_groups: int
) -> LaunchConfig | None:
    """None if a row is too long for the registers of one block or cluster."""
    team = min(_round_up_to_power_of_two(divide_up(X.m, _COLUMNS)), _MAX_TEAM)
    if team * _COLUMNS < X.m <= team // 2 * _COLUMNS * _MAX_CLUSTER:
        team //= 2  # fewer threads are idle, and one block works while its neighbour waits
    cluster = divide_up(X.m, team * _COLUMNS)
    # Rows in flight fill the registers: 168 a thread in three small blocks, else 128.
    if team <= _SMALL_BLOCK:
        threads, resident = _SMALL_BLOCK, 3
        rows = tuning.small_team_rows or (2 if X.itemsize == 8 or team == 1 else 3)
    else:
        threads, resident = team, _MAX_TEAM // team
        rows = tuning.large_team_rows or (1 if X.itemsize == 8 else 2)
    shared_bytes = 16 * (_COLUMNS * threads + rows * threads // 32 * cluster)
    max_cluster = tuning.max_cluster if gpu.capability >= 90 else 1
    if cluster > max_cluster or shared_bytes > gpu.shared_bytes:
        return None
    resident_count = max(gpu.processors * resident // cluster, 1)
    waves = tuning.waves if cluster == 1 else tuning.cluster_waves
    iterations = divide_up(X.n, threads // team * rows)
    # Later waves only even out the load, so they must repay their partial sums many times over.
    waves = max(min(waves, iterations // (resident_count * 32 * tuning.min_iterations)), 1)
    groups = min(resident_count * waves, divide_up(iterations, tuning.min_iterations), max_groups)
    macros = {"THREADS": threads, "RESIDENT": resident, "ROWS": rows, "CLUSTER": cluster}
    prefetch = int(cluster >= tuning.prefetch_from)
    variant = _get_variant(
        "sweep_teams", X, TEAM=team, COLUMNS=_COLUMNS, PREFETCH=prefetch, **macros
    )
    return LaunchConfig(variant, groups * cluster, threads, shared_bytes, groups)


def _plan_panels(
    X: MatrixLayout, gpu: GpuProperties, tuning: Tuning, max_groups: int
) -> LaunchConfig:
    segments = divide_up(X.m, _SEGMENT)
    panel_rows = int(gpu.l2_bytes * tuning.panel_fraction) // (X.m * X.itemsize)
    panel_rows = min(max(panel_rows, _PANEL_WARPS), X.n)
    resident_count = 2 * gpu.processors * tuning.waves
    groups = max(min(resident_count // segments, panel_rows // _PANEL_WARPS, max_groups), 1)
    group_rows = divide_up(panel_rows, groups)
    if panel_rows < X.n:  # a warp takes a row, so whole rounds leave none idle
        group_rows -= group_rows % _PANEL_WARPS
    threads, shared_bytes = 32 * _PANEL_WARPS, 8 * (2 * _SEGMENT + 4 * _PANEL_WARPS)
    variant = _get_variant("sweep_panels", X)
    return LaunchConfig(variant, groups * segments, threads, shared_bytes, groups, group_rows)


def _get_product_variant(name: str, X: MatrixLayout, vector_count: int) -> tuple[Variant, int]:
    """The variant, and how many of its blocks a multiprocessor runs at once."""
    groups = divide_up(vector_count, 8)
    resident = 3 if groups <= 2 and name != "sum_residuals" else 2
    return _get_variant(name, X, GROUPS=groups, RESIDENT=resident), resident


def plan_project(
    name: str, X: MatrixLayout, vector_count: int, gpu: GpuProperties
) -> tuple[LaunchConfig, int]:
    """`project` or `sum_residuals`, and the columns per block: all, unless rows are few."""
    variant, resident = _get_product_variant(name, X, vector_count)
    row_blocks = divide_up(X.n, 128 if name == "project" else 64)
    splits = min(divide_up(_PROJECT_WAVES * resident * gpu.processors, row_blocks), X.m // 512)
    span = 64 * divide_up(X.m, 64 * max(splits, 1))
    splits = divide_up(X.m, span)
    return LaunchConfig(variant, row_blocks * splits, 128, 0, splits), span


def plan_back_project(
    X: MatrixLayout, vector_count: int, gpu: GpuProperties, tuning: Tuning, max_elements: int
) -> LaunchConfig:
    """`back_project`, with about `max_elements` partial sums at most."""
    variant, resident = _get_product_variant("back_project", X, vector_count)
    strips = divide_up(X.m, 32)
    splits = 4 * resident * gpu.processors * tuning.product_waves // strips
    splits = max(min(splits, X.n // 256, max_elements // ((vector_count + 1) * X.m)), 1)
    return LaunchConfig(variant, divide_up(strips * splits, 4), 128, 0, splits)


@functools.lru_cache(256)
def plan_gram(
    X: MatrixLayout,
    width: int,
    is_indexed: bool,
    is_weighted: bool,
    gpu: GpuProperties,
    tuning: Tuning,
    max_elements: int,
) -> tuple[LaunchConfig, LaunchConfig, Array]:
    """`gram`, `add_gram_partials`, and the table of tasks that the two read, in that order."""
    tile, stage_rows, resident = (64, 32, 2) if width <= 64 else (128, 16, 1)
    I, J = (tile * index for index in np.triu_indices(divide_up(width, tile)))
    # A pair of tiles gets blocks in proportion to the subtiles of its busiest scheduler.
    row, column = np.indices((tile // 16, tile // 16)).reshape(2, -1)
    scheduler = np.where(row % 2, 3 - column % 4, column % 4)
    first_row, first_column = I[:, None] + 16 * row, J[:, None] + 16 * column
    is_active = (first_row <= first_column) & (first_column < width)
    costs = tuning.gram_overhead + (is_active @ np.eye(4)[scheduler]).max(axis=1)
    block_count = gpu.processors * resident
    if 4 * len(costs) > block_count:  # one wave cannot be balanced
        block_count *= tuning.gram_waves
    block_count = min(block_count, max_elements // tile**2)
    # Pairs of equal cost get equal splits, so that they keep in step and share rows in L2.
    shares = np.arange(1, max(block_count, 1) + 1)[:, None] * costs / costs.max()
    options = np.maximum(np.round(shares), 1).astype(np.int64)
    splits = options[max(int((options.sum(axis=1) <= block_count).sum()) - 1, 0)]
    splits = np.minimum(splits, divide_up(X.n, 4 * stage_rows))
    starts = np.cumsum(splits) - splits
    pairs = np.column_stack([I, J, starts, splits])
    tasks = pairs.repeat(splits, axis=0)
    tasks[:, 2] = np.arange(len(tasks)) - tasks[:, 2]
    macros = {"TILE": tile, "STAGE_ROWS": stage_rows, "RESIDENT": resident}
    macros |= {"GATHER": int(is_indexed), "WEIGHTED": int(is_weighted)}
    variant = _get_variant("gram", X._replace(is_aligned=False), **macros)
    shared_bytes = 16 * (tile // 64) * stage_rows * (tile + 4)
    reduction = _get_variant("add_gram_partials", _DOUBLES, "add_partials")
    return (
        LaunchConfig(variant, len(tasks), 256, shared_bytes),
        LaunchConfig(reduction, len(pairs) * tile, tile, 0),
        np.concatenate([tasks, pairs]).astype(np.int32),
    )


def plan_add_partials(count: int, size: int) -> LaunchConfig:
    """The sum of `count` rows of `size` partial sums."""
    threads = 32 * min(divide_up(count, 8), 16)
    variant = _get_variant("add_partials", _DOUBLES)
    return LaunchConfig(variant, divide_up(size, 32), threads, 8 * threads)


@functools.lru_cache(4096)
def plan_vectors(name: str, block_count: int, shared_elements: int = 8) -> LaunchConfig:
    """A kernel of vectors.cu."""
    variant = _get_variant(name, _DOUBLES, "vectors")
    return LaunchConfig(variant, block_count, 256, 8 * shared_elements)


def plan_transform_rows(X: MatrixLayout, gpu: GpuProperties) -> LaunchConfig | None:
    """None if two copies of a row exceed a block's shared memory."""
    threads = min(32 * divide_up(X.m, 128), 256)
    shared_bytes = 8 * (2 * X.m + threads // 32)
    if shared_bytes > gpu.shared_bytes:
        return None
    variant = _get_variant("transform_rows", X._replace(n=0, m=0, is_aligned=False))
    return LaunchConfig(variant, min(X.n, 128 * gpu.processors), threads, shared_bytes)
