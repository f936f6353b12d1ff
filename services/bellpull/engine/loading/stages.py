"""Cuts a model into stages, and shares threads and CPUs out among them."""

import re
from itertools import accumulate, pairwise
from pathlib import Path
from typing import NamedTuple

from bellpull.engine.loading import machine
from bellpull.engine.loading.devices import Cpu, Device
from bellpull.errors import SetupError


class StageLayout(NamedTuple):
    first: int
    end: int
    threads: int
    cpus: list[int]  # empty when it is not pinned
    device: Device


def even_split(layer_bytes: list[int], head_bytes: int, stages: int) -> list[int]:
    """Decoding is bound by reading weights, so even stages are those that read as many bytes."""
    before = [0, *accumulate(layer_bytes)]
    total, cuts = before[-1] + head_bytes, [0]
    for stage in range(1, stages):
        choices = range(cuts[-1] + 1, len(layer_bytes) - (stages - 1 - stage))
        cuts.append(min(choices, key=lambda cut: abs(before[cut] - total * stage / stages)))
    return cuts[1:]


def parse_split(
    text: str | None, layer_bytes: list[int], head_bytes: int, stages: int
) -> list[int]:
    """The first layer of each later stage. `auto` makes that many stages, and at least two."""
    layers = len(layer_bytes)
    words = re.findall(r"[^,\s]+", (text or "").lower())
    if words == ["auto"]:
        return even_split(layer_bytes, head_bytes, min(max(stages, 2), layers))
    cuts = [int(word) if word.isdecimal() else -1 for word in words]
    if any(a >= b for a, b in pairwise([0, *cuts, layers])):
        raise SetupError(
            f"--layer-split is {text!r}, but this model has {layers} layers; give `auto`, or "
            f"rising layer numbers from 1 to {layers - 1}, such as {layers // 2}"
        )
    return cuts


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


def lay_out(
    cuts: list[int], layers: int, threads: int, allowed: set[int], devices: list[Device]
) -> list[StageLayout]:
    """CPU stages divide the threads. A GPU stage gets them all, to load its weights."""
    if len(devices) not in (1, len(cuts) + 1):
        raise SetupError(
            f"--device names {len(devices)} devices, but --layer-split makes {len(cuts) + 1} "
            "stages; name one device for all, or one for each"
        )
    devices = devices * ((len(cuts) + 1) // len(devices))
    on_cpu = sum(isinstance(device, Cpu) for device in devices)
    cpus = stage_cpus(max(on_cpu, 1), allowed)
    teams = zip(share_threads(threads, [len(own) or 1 for own in cpus]), cpus, strict=True)
    stages = []
    for (first, end), device in zip(pairwise([0, *cuts, layers]), devices, strict=True):
        share, own = next(teams) if isinstance(device, Cpu) else (threads, [])
        stages.append(StageLayout(first, end, share, own, device))
    return stages
