"""What this process may use of the machine, containers' limits included."""

import math
import os
import secrets
import time
from collections.abc import Iterator
from functools import cache, lru_cache
from pathlib import Path

import psutil

ROOT = Path("/")
SPARE_MEMORY = 0.2  # memory is short when less than this share of it is free


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """This process's cgroup and its ancestors, under version 1 and version 2."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            base = root / "sys/fs/cgroup" / controllers
            relative = Path(group.lstrip("/"))
            yield from (base / part for part in (relative, *relative.parents))


def cpu_quota(root: Path = ROOT) -> float:
    quota = math.inf
    for group in _cgroups(root, "cpu"):
        words = _read(group / "cpu.max").split() or [
            _read(group / "cpu.cfs_quota_us"),
            _read(group / "cpu.cfs_period_us"),
        ]
        if all(word.isdigit() for word in words):
            quota = min(quota, int(words[0]) / int(words[1]))
    return quota


def _cpu_list(text: str) -> list[int]:
    bounds = [part.split("-") for part in text.split(",") if part]
    return [cpu for b in bounds for cpu in range(int(b[0]), int(b[-1]) + 1)]


def cores(allowed: set[int], root: Path = ROOT) -> list[list[int]]:
    """The allowed CPUs, with those that share a core together."""
    by_core: dict[str, list[int]] = {}
    for cpu in sorted(allowed):
        siblings = _read(root / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        by_core.setdefault(siblings or str(cpu), []).append(cpu)
    return list(by_core.values())


def numa_nodes(allowed: set[int], root: Path = ROOT) -> list[set[int]]:
    lists = sorted((root / "sys/devices/system/node").glob("node*/cpulist"))
    nodes = [allowed.intersection(_cpu_list(_read(path))) for path in lists]
    return [node for node in nodes if node] or [allowed]


def boot_id(root: Path = ROOT) -> str:
    """The same in every container of a machine, and on no other machine."""
    return _read(root / "proc/sys/kernel/random/boot_id") or secrets.token_hex(16)


def default_threads(root: Path = ROOT) -> int:
    """One for each core: a core's second thread has no arithmetic units of its own."""
    return max(1, int(min(len(cores(os.sched_getaffinity(0), root)), cpu_quota(root))))


def free_memory(root: Path = ROOT) -> int:
    free = psutil.virtual_memory().available
    files = (("memory.max", "memory.current"), ("memory.limit_in_bytes", "memory.usage_in_bytes"))
    for group in _cgroups(root, "memory"):
        stats = dict(line.split() for line in _read(group / "memory.stat").splitlines())
        # The page cache counts as used, and a model that was just downloaded is all there.
        cache = sum(int(stats.get(f"{state}_file", 0)) for state in ("active", "inactive"))
        for limit_file, used_file in files:
            limit, used = _read(group / limit_file), _read(group / used_file)
            if limit.isdigit() and used.isdigit():
                free = min(free, int(limit) - int(used) + cache)
    return free


@cache
def _total_memory() -> int:
    return free_memory() + psutil.Process().memory_info().rss


@lru_cache(maxsize=1)
def _is_memory_short(second: int) -> bool:
    try:
        return free_memory() < SPARE_MEMORY * _total_memory()
    except OSError:  # no descriptor is free; for this second the cache does not grow
        return True


def is_memory_short() -> bool:
    """Called for every new KV page, so the answer is kept for a second."""
    return _is_memory_short(int(time.monotonic()))
