"""Lays a model out in stages, and sizes its pools to the memory that is free."""

import os
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import reduce
from typing import NamedTuple

from bellpull.engine.config import SchedulerConfig
from bellpull.engine.executor.links import MOST_MESSAGE_BYTES
from bellpull.engine.kv_cache.pages import pages_for
from bellpull.engine.kv_cache.pools import SMALLEST_POOL, PoolSizes, size_pools
from bellpull.engine.loading import machine
from bellpull.engine.loading.core_spec import Weights
from bellpull.engine.loading.costs import (
    StageBytes,
    handoff_row_bytes,
    row_activations,
    stage_bytes,
)
from bellpull.engine.loading.devices import MIB, Cpu, Device, Remote
from bellpull.engine.loading.experts import Experts
from bellpull.engine.loading.room import ALONE, Footprint, Room
from bellpull.engine.loading.settings import EngineSettings
from bellpull.engine.loading.split import choose_cuts, given_cuts
from bellpull.engine.loading.stages import StageLayout, for_each_stage, lay_out
from bellpull.errors import SetupError
from bellpull_schemas.pages import PAGE_TOKENS
from bellpull_schemas.stages import StageOffer

DEFAULT_SLOTS = 16
DEFAULT_WINDOW_TOKENS = 256
POOL_SHARE = 0.5  # of the memory that is free once the weights are loaded
LARGEST_POOL_SHARE = 0.9  # taken instead, if one whole context needs it
POOLED_KV_TOKENS = 8192
# An expert cache of no given size gets this share of what the other weights leave. The rest is for
# the KV cache, and on the CPU for the pages of the file that misses read.
EXPERT_SHARE = 0.6


@dataclass(frozen=True)
class Capacity:
    stages: list[StageLayout]
    beside: StageLayout  # whose device and threads an encoder and a draft model share
    costs: list[StageBytes]  # by stage
    scratch: list[int]  # bytes, by stage
    config: SchedulerConfig
    experts: Experts | None
    context: int
    pools: PoolSizes
    problem: str | None  # why it does not fit, and what to change
    missing_bytes: int = 0  # to load it at all
    is_fallback: bool = False  # whether a device, or holding all experts, was passed over

    @property
    def footprint(self) -> Footprint:
        found = Footprint(Counter(), Counter(), Counter())
        for stage, cost, scratch in zip(self.stages, self.costs, self.scratch, strict=True):
            if not isinstance(stage.device, Remote):
                found.weights[stage.device.name] += cost.weights
                found.cache[stage.device.name] += cost.cache_bytes(self.pools)
                found.scratch[stage.device.name] += scratch
        return found

    @property
    def numerics(self) -> list[str]:
        """By stage."""
        return [
            stage.device.cached_numerics if slots else stage.device.numerics
            for stage, slots in zip(self.stages, self.expert_slots, strict=True)
        ]

    @property
    def kv_tokens(self) -> int:
        return self.pools.pages * PAGE_TOKENS

    @property
    def expert_slots(self) -> list[int]:
        """By stage; 0 for all of its experts."""
        experts = self.experts
        return experts.stage_slots(experts.slots) if experts else [0] * len(self.stages)


def whole(weights: Weights, beside: StageLayout) -> StageLayout:
    """An encoder or a draft model is one stage, with the threads and the device of another."""
    return beside._replace(first=0, end=len(weights.model.layers))


def _companion_bytes(weights: Weights, device: Device, cache_type: str) -> StageBytes:
    held = sum(weights.layers_bytes(device, 0, len(weights.model.layers)))
    cost = stage_bytes(held, weights.model.layers, cache_type, device.is_gpu)
    if weights.model.is_encoder:
        return StageBytes(held + cost.token * weights.model.context + weights.model.window_bytes)
    return StageBytes(held, cost.token + cost.sliding_token)  # it shares the main model's page ids


def _choose_config(settings: EngineSettings, devices: list[Device], scale: int) -> SchedulerConfig:
    stages, is_remote = len(devices), any(isinstance(device, Remote) for device in devices)
    chooses_groups = is_remote and settings.regroup and not settings.batch_groups
    groups = settings.batch_groups or stages
    slots = settings.batch or -(-DEFAULT_SLOTS * scale // groups) * groups
    if chooses_groups:
        groups = min(groups, slots)
    elif slots % groups:
        origin = "" if settings.batch_groups else " (one for each stage)"
        raise SetupError(
            f"--batch-groups is {groups}{origin}, which "
            f"does not divide --batch {slots}; use --batch {-(-slots // groups) * groups}"
        )
    window_tokens = settings.window_tokens or DEFAULT_WINDOW_TOKENS * scale
    config = SchedulerConfig(slots, groups, stages, window_tokens, settings.regroup)
    return replace(config, is_remote=is_remote, chooses_groups=chooses_groups)


def _count_stages(settings: EngineSettings, weights: Weights, devices: int) -> tuple[int, bool]:
    """How many there are, and whether the cuts between them are left to the engine."""
    layers = len(weights.model.layers)
    if devices > layers:
        raise SetupError(f"--device names {devices} devices, but this model has {layers} layers")
    cuts = given_cuts(settings.layer_split, layers, weights.model.last_cut)
    if devices > 1 and not settings.layer_split:
        cuts = None
    if cuts is not None:
        return len(cuts) + 1, False
    nodes = len(machine.numa_nodes(os.sched_getaffinity(0)))
    return devices if devices > 1 else min(max(nodes, 2), layers), True


def _check_handoffs(config: SchedulerConfig, weights: Weights, context: int) -> None:
    most_rows = MOST_MESSAGE_BYTES // handoff_row_bytes(weights.model)
    if config.is_remote and config.is_encoder and context > most_rows:
        raise SetupError(
            f"a hand-off to a remote stage can have {most_rows} of this model's rows, and holds "
            f"whole texts; use --ctx-size {most_rows} at most"
        )
    if config.is_remote and config.slots > most_rows * config.groups:
        raise SetupError(
            f"a hand-off to a remote stage can have {most_rows} of this model's rows; use --batch "
            f"{most_rows * config.groups} at most, or more --batch-groups"
        )


def _window_rows(config: SchedulerConfig, context: int) -> int:
    """The most that a window can have."""
    if config.is_encoder:
        return max(config.window_tokens, context)
    return max(config.window_tokens, config.whole_rows) + config.slots


def _scratch_bytes(device: Device, weights: Weights, config: SchedulerConfig, context: int) -> int:
    each = row_activations(weights.model, bool(weights.adapters.numbered))
    return device.reserved_bytes(_window_rows(config, context) * each)


class DeviceMemory(NamedTuple):
    """One device's memory, and what all of its stages need of it."""

    device: Device
    free: int
    cost: StageBytes

    def most_tokens(self, share: float, pools_for: Callable[[int], PoolSizes]) -> int:
        sizes = range(PAGE_TOKENS, 1 << 30, PAGE_TOKENS)
        room = (self.free - self.cost.weights) * share
        return PAGE_TOKENS * bisect_right(
            sizes, room, key=lambda n: self.cost.cache_bytes(pools_for(n))
        )


def _device_memories(
    stages: list[StageLayout], costs: list[StageBytes], scratch: list[int], shared: Room
) -> list[DeviceMemory]:
    memories = []
    for device in dict.fromkeys(stage.device for stage in stages):
        own = [index for index, stage in enumerate(stages) if stage.device == device]
        taken = sum(scratch[index] for index in own) + shared.reserved.get(device.name, 0)
        cost = reduce(StageBytes.plus, (costs[index] for index in own))
        memories.append(DeviceMemory(device, max(0, device.free_bytes() - taken), cost))
    return memories


def _size_expert_cache(
    weights: Weights, stages: list[StageLayout], experts: Experts, scratch: list[int], shared: Room
) -> None:
    """Slots are divided by layers, so the device with the least room for each layer decides."""
    others = [weights.layers_bytes(s.device, s.first, s.end)[0] for s in stages]
    for device, free, cost in _device_memories(
        stages, [StageBytes(held) for held in others], scratch, shared
    ):
        layers = sum(len(experts.layers_of(s)) for s in stages if s.device == device)
        if layers:
            room = (free - cost.weights) * EXPERT_SHARE * len(experts.layers) / layers
            slots = max(experts.least_slots, int(room // experts.slot_bytes))
            experts.slots = min(experts.slots, slots)


def _shortage(memory: DeviceMemory, is_split: bool, pools: PoolSizes, can_cache_less: bool) -> str:
    device, free, cost = memory
    advice = ["a lower --moe-cache-mib" if can_cache_less else "--quantize"]
    advice += ["a lower --batch"] * (cost.state > 0) + ["another --layer-split"] * is_split
    return (
        f"the weights need {cost.weights // MIB} MiB and the KV cache "
        f"{-(-cost.cache_bytes(pools) // MIB)} more, but only {free // MIB} MiB are free"
        f"{_on(device)}; use {', '.join(advice)}, or a smaller model"
    )


def _on(device: Device) -> str:
    if isinstance(device, Remote) and device.offer:
        return f" on {device.offer.stage}"
    return "" if isinstance(device, Cpu) else f" on {device.name}"


def fit_on(
    devices: list[Device],
    settings: EngineSettings,
    weights: Weights,
    companions: list[Weights],
    sample_s: list[float] | None = None,  # by stage, if their speeds were measured
    shared: Room = ALONE,
    sizes_cache: bool = False,  # of the experts, from the free memory
    scale: int = 1,  # of the default slots and window
) -> Capacity:
    model, layers = weights.model, len(weights.model.layers)
    if settings.cpu_moe and settings.moe_cache_mib is None:
        sizes_cache |= any(device.is_gpu for device in devices)
    count, is_ours = _count_stages(settings, weights, len(devices))
    devices = for_each_stage(devices, count)
    config = _choose_config(settings, devices, scale)
    config = replace(config, is_encoder=model.is_encoder, adapters=weights.adapters.numbered)
    config = replace(config, whole_rows=model.whole_rows)
    context = min(settings.ctx_size or model.context, model.most_positions)
    _check_handoffs(config, weights, context)
    home = next((n for n, device in enumerate(devices) if not isinstance(device, Remote)), None)
    extras = [StageBytes()] * count
    for companion in companions:
        if home is not None:
            held = _companion_bytes(companion, devices[home], settings.cache_type)
            extras[home] = extras[home].plus(held)
    cuts = given_cuts(settings.layer_split, layers, model.last_cut) or []
    if is_ours:
        taken = [extra.weights for extra in extras]
        # A cache that is still to be sized gets what is left.
        splitting = replace(settings, moe_cache_mib=0) if sizes_cache else settings
        cuts = choose_cuts(splitting, weights, config, devices, taken, sample_s)
    threads = settings.threads if settings.threads > 0 else machine.default_threads()
    stages = lay_out(cuts, layers, threads, os.sched_getaffinity(0), devices)
    beside = stages[home or 0]
    if isinstance(beside.device, Remote):
        beside = beside._replace(device=beside.device.stand_in)
    experts = weights.experts(stages, settings.moe_cache_mib)
    scratch = [_scratch_bytes(stage.device, weights, config, context) for stage in stages]
    for companion in companions:
        if home is not None and not companion.model.is_encoder:
            scratch[home] += _scratch_bytes(devices[home], companion, config, context)
    if experts and sizes_cache:
        _size_expert_cache(weights, stages, experts, scratch, shared)
    costs = [
        stage_bytes(
            held, model.blocks(stage.first, stage.end), settings.cache_type, stage.device.is_gpu
        )
        for stage, held in zip(stages, weights.stage_bytes(stages, experts), strict=True)
    ]
    costs = list(map(StageBytes.plus, costs, extras))
    memories = _device_memories(stages, costs, scratch, shared)

    def pools_for(tokens: int) -> PoolSizes:
        if model.is_encoder:  # for one window, whose short texts leave their pages part empty
            return PoolSizes(pages_for(max(context, 4 * config.window_tokens)))
        kinds = (model.sliding_window, model.is_recurrent)
        return size_pools(config, tokens, *kinds, settings.ctx_size)

    def most_tokens(share: float) -> int:
        return min(memory.most_tokens(share, pools_for) for memory in memories)

    room = most_tokens(1)
    # Texts that are embedded seldom share a prefix, so a larger pool would only fill up.
    wanted = max(context, POOLED_KV_TOKENS) if model.pooling else config.slots * context
    shares = (share / shared.sharers for share in (POOL_SHARE, LARGEST_POOL_SHARE))
    usual, largest = map(most_tokens, shares)
    usual = max(usual, min(context, largest))
    pools = pools_for(settings.kv_tokens or min(wanted, max(usual, SMALLEST_POOL)))
    tightest = min(memories, key=lambda memory: memory.most_tokens(1, pools_for))
    problem, can_cache_less = None, experts is not None and experts.slots > experts.least_slots
    if room < min(SMALLEST_POOL, pools.pages * PAGE_TOKENS):
        problem = _shortage(tightest, len(memories) > 1, pools, can_cache_less)
    elif room < pools.pages * PAGE_TOKENS:
        device, free, cost = tightest
        problem = (
            f"--kv-tokens {settings.kv_tokens} needs {-(-cost.cache_bytes(pools) // MIB)} MiB, but "
            f"{(free - cost.weights) // MIB} MiB are free{_on(device)} beside the weights; "
            f"use {room} at most"
        )
    if problem and shared.reserved:
        problem += " (the other models' weights and KV pools count as taken)"
    missing = max(0, *(memory.cost.weights - memory.free for memory in memories))
    return Capacity(
        stages, beside, costs, scratch, config, experts, context, pools, problem, missing
    )


def stage_needs(
    settings: EngineSettings, weights: Weights, c: Capacity, index: int, offer: StageOffer
) -> int:
    """The bytes that another remote stage would need, to take this one's place."""
    stage = c.stages[index]
    assert isinstance(stage.device, Remote)
    device = replace(stage.device, offer=offer)
    dense, experts = weights.layers_bytes(device, stage.first, stage.end)
    if c.experts and c.expert_slots[index]:
        experts = c.expert_slots[index] * c.experts.slot_bytes
    return (
        dense
        + experts
        + c.costs[index].cache_bytes(c.pools)
        + _scratch_bytes(device, weights, c.config, c.context)
    )
