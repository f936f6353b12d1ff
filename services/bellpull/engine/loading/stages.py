"""A model's stages, and the sharing of threads and CPUs among them."""

from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from bellpull.engine.loading import machine
from bellpull.engine.loading.devices import Cpu, Device, Remote
from bellpull.errors import SetupError


class StageLayout(NamedTuple):
    first: int
    end: int
    threads: int
    cpus: list[int]  # empty when it is not pinned
    device: Device

    @property
    def place(self) -> str:
        if not isinstance(self.device, Cpu):
            return str(self.device)
        pinning = f" on CPUs {','.join(map(str, self.cpus))}" if self.cpus else ""
        return f"{self.device}, threads: {self.threads}{pinning}"


def hops_of(stages: list[StageLayout]) -> list[slice]:
    """Each remote stage, and each run of consecutive stages in this process."""
    is_remote = [isinstance(stage.device, Remote) for stage in stages]
    starts = [n for n in range(len(stages)) if n == 0 or is_remote[n] or is_remote[n - 1]]
    return [slice(*bounds) for bounds in pairwise([*starts, len(stages)])]


def _share(count: int, parts: int, index: int) -> range:
    return range(-(-count * index // parts), -(-count * (index + 1) // parts))


def stage_cpus(stages: int, allowed: set[int], root: Path = machine.ROOT) -> list[list[int]]:
    """Stages are spread over the NUMA nodes, and those on one node divide its cores."""
    if stages == 1:
        return [[]]
    nodes = machine.numa_nodes(allowed, root)
    if len(nodes) > stages:
        nodes = [
            set().union(*(nodes[n] for n in _share(len(nodes), stages, s))) for s in range(stages)
        ]
    result = []
    for index, node in enumerate(nodes):
        cores, sharers = machine.cores(node, root), len(_share(stages, len(nodes), index))
        for sharer in range(sharers):
            has_enough = len(cores) >= sharers
            own = _share(len(cores), sharers, sharer) if has_enough else range(len(cores))
            result.append(sorted(cpu for core in own for cpu in cores[core]))
    return result


def share_threads(threads: int, cpu_counts: list[int]) -> list[int]:
    """In proportion to each stage's CPUs, and at least one each."""
    shares = [1] * len(cpu_counts)
    for _ in range(threads - len(shares)):
        shares[min(range(len(shares)), key=lambda s: (shares[s] + 1) / cpu_counts[s])] += 1
    return shares


def for_each_stage(devices: list[Device], stages: int) -> list[Device]:
    if len(devices) not in (1, stages):
        raise SetupError(
            f"--device names {len(devices)} devices, but --layer-split makes {stages} "
            "stages; name one device for all, or one for each"
        )
    return devices * (stages // len(devices))


def lay_out(
    cuts: list[int], layers: int, threads: int, allowed: set[int], devices: list[Device]
) -> list[StageLayout]:
    """CPU stages divide the threads. A GPU stage gets them all, to load its weights."""
    devices = for_each_stage(devices, len(cuts) + 1)
    on_cpu = sum(isinstance(device, Cpu) for device in devices)
    cpus = stage_cpus(max(on_cpu, 1), allowed)
    teams = zip(share_threads(threads, [len(own) or 1 for own in cpus]), cpus, strict=True)
    stages = []
    for (first, end), device in zip(pairwise([0, *cuts, layers]), devices, strict=True):
        share, own = next(teams) if isinstance(device, Cpu) else (threads, [])
        stages.append(StageLayout(first, end, share, own, device))
    return stages
