"""How much host memory and CPU time this process may take."""

import functools
import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_MEMBERSHIPS = Path("/proc/self/cgroup")
# Where each version of cgroups keeps its tree, the limits and the memory that cannot be reclaimed.
_CGROUPS = {
    "": (Path("/sys/fs/cgroup"), ("memory.max", "memory.high"), ("anon", "shmem")),
    "memory": (
        Path("/sys/fs/cgroup/memory"),
        ("memory.limit_in_bytes",),
        ("total_rss", "total_shmem"),
    ),
    "cpu": (Path("/sys/fs/cgroup/cpu"), (), ()),
}


def get_free_host_memory(ranks_on_node: int = 1) -> int:
    """Bytes for this rank: its share of the node's or the job's memory, within its own limits."""
    import psutil

    shared = min([psutil.virtual_memory().available, *_cgroup_room()])
    room = [shared // ranks_on_node]
    if hasattr(psutil, "RLIMIT_DATA"):
        process = psutil.Process()
        used = process.memory_info()
        for kind, taken in ((psutil.RLIMIT_DATA, used.data), (psutil.RLIMIT_AS, used.vms)):
            limit = process.rlimit(kind)[0]
            if limit != psutil.RLIM_INFINITY:
                room.append(limit - taken)
    return max(int(min(room)), 0)


def _iterate_cgroups() -> Iterator[tuple[str, Path]]:
    """The controller and directory of this process's cgroups and of their ancestors."""
    try:
        memberships = _MEMBERSHIPS.read_text().splitlines()
    except OSError:
        return
    for membership in memberships:
        _, controllers, path = membership.split(":", 2)
        group = Path(path.lstrip("/"))
        for controller in _CGROUPS.keys() & controllers.split(","):
            for directory in (group, *group.parents):
                yield controller, _CGROUPS[controller][0] / directory


def _cgroup_room() -> Iterator[int]:
    """What is left under each limit that a container or a batch system has set."""
    for controller, directory in _iterate_cgroups():
        _, limit_files, used_keys = _CGROUPS[controller]
        for limit_file in limit_files:
            with suppress(OSError, ValueError):  # no such file, or the limit is "max"
                limit = int((directory / limit_file).read_text())
                statistics = (directory / "memory.stat").read_text().splitlines()
                used = (int(size) for key, size in map(str.split, statistics) if key in used_keys)
                yield limit - sum(used)


@functools.cache
def get_cpu_quotas() -> dict[int, int]:
    """Each cgroup's quota in cores, by its inode, which is the same in every container."""
    quotas = {}
    for controller, directory in _iterate_cgroups():
        names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controller else ("cpu.max",)
        with suppress(OSError, ValueError):  # no such file, or the quota is "max"
            text = " ".join((directory / name).read_text() for name in names)
            quota, period = map(int, text.split())
            if quota > 0:
                quotas[directory.stat().st_ino] = math.ceil(quota / period)
    return quotas


def out_of_memory(error: MemoryError) -> str:
    """The line for an allocation that failed although the plan had room for it."""
    detail = f" ({error})" if str(error) else ""
    return f"out of memory{detail}: ask for more memory, or spread the ranks over more nodes"


def format_bytes(size: float) -> str:
    """A size as people say it, such as '2.4 GB'."""
    for unit in ("bytes", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:,.1f} TB"
