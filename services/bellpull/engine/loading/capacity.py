"""Lays a model out in stages, and sizes its pools to the memory that is free."""

import logging
import os
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

from bellpull.engine.config import SchedulerConfig
from bellpull.engine.kv_cache.pools import PoolSizes, size_pools
from bellpull.engine.loading import machine
from bellpull.engine.loading.core_spec import Weights
from bellpull.engine.loading.devices import MIB, Device, Gpu, choices, is_auto
from bellpull.engine.loading.experts import Experts
from bellpull.engine.loading.settings import EngineSettings
from bellpull.engine.loading.stages import StageLayout, lay_out, parse_split
from bellpull.engine.models.program import Block, Heads, ModelGraph
from bellpull.errors import SetupError
from bellpull_schemas.pages import PAGE_TOKENS

DEFAULT_SLOTS = 16
POOL_SHARE = 0.5  # of the memory that is free once the weights are loaded
LARGEST_POOL_SHARE = 0.9  # taken instead, if one whole context needs it
SMALLEST_POOL = 256
EXPERT_SHARE = 0.6  # of what the other weights leave of a GPU, with --cpu-moe alone

log = logging.getLogger(__name__)


class StageBytes(NamedTuple):
    """A stage's weights, and its cache for one token or one recurrent state."""

    weights: int = 0
    token: int = 0
    sliding_token: int = 0
    state: int = 0

    def plus(self, other: "StageBytes") -> "StageBytes":
        return StageBytes(*map(sum, zip(self, other, strict=True)))

    def cache_bytes(self, pools: PoolSizes) -> int:
        tokens = self.token * pools.pages + self.sliding_token * pools.sliding_pages
        return tokens * PAGE_TOKENS + self.state * pools.states


@dataclass(frozen=True)
class Capacity:
    stages: list[StageLayout]
    costs: list[StageBytes]  # by stage
    config: SchedulerConfig
    experts: Experts | None
    context: int
    pools: PoolSizes
    problem: str | None  # why it does not fit, and what to change

    @property
    def kv_tokens(self) -> int:
        return self.pools.pages * PAGE_TOKENS


def _token_bytes(heads: Heads, cache_type: str) -> int:
    head = 2 * heads.size if cache_type == "f16" else heads.size + 2 * -(-heads.size // 32)
    return 2 * heads.keys * head


def _stage_bytes(weights: int, layers: list[Block], cache_type: str) -> StageBytes:
    own = [b.cache.heads for b in layers if b.cache and b.cache.layer == b.layer]
    return StageBytes(
        weights,
        sum(_token_bytes(heads, cache_type) for heads in own if not heads.sliding_window),
        sum(_token_bytes(heads, cache_type) for heads in own if heads.sliding_window),
        sum(layer.delta_net.state_bytes for layer in layers if layer.delta_net),
    )


def whole(weights: Weights, beside: StageLayout) -> StageLayout:
    """An encoder or a draft model is one stage, with the threads and the device of another."""
    return beside._replace(first=0, end=len(weights.model.layers))


def _companion_bytes(weights: Weights, beside: StageLayout, cache_type: str) -> StageBytes:
    (held,) = weights.stage_bytes([whole(weights, beside)], None)
    cost = _stage_bytes(held, weights.model.layers, cache_type)
    if weights.model.is_encoder:
        return StageBytes(held + cost.token * weights.model.context)
    return StageBytes(held, cost.token + cost.sliding_token)  # it shares the main model's page ids


def choose_config(settings: EngineSettings, stages: int) -> SchedulerConfig:
    groups = settings.batch_groups or stages
    slots = settings.batch or -(-DEFAULT_SLOTS // groups) * groups
    if slots % groups:
        origin = "" if settings.batch_groups else " (one for each stage)"
        raise SetupError(
            f"--batch-groups is {groups}{origin}, which "
            f"does not divide --batch {slots}; use --batch {-(-slots // groups) * groups}"
        )
    return SchedulerConfig(slots, groups, stages, settings.window_tokens, settings.regroup)


def choose_stages(
    settings: EngineSettings, weights: Weights, devices: list[Device]
) -> list[StageLayout]:
    model, allowed = weights.model, os.sched_getaffinity(0)
    *layer_bytes, head = (weights.decode_bytes(devices[0], b) for b in (*model.layers, model.exit))
    if len(devices) > len(layer_bytes):
        raise SetupError(
            f"--device names {len(devices)} devices, but this model has {len(layer_bytes)} layers"
        )
    split, stages = settings.layer_split, len(machine.numa_nodes(allowed))
    if len(devices) > 1:
        split, stages = split or "auto", len(devices)
    cuts = parse_split(split, layer_bytes, head, stages)
    if cuts and cuts[-1] > model.last_cut:
        if not any(map(str.isdecimal, settings.layer_split or "")) and len(cuts) <= model.last_cut:
            cuts = [min(cut, model.last_cut - len(cuts) + n) for n, cut in enumerate(cuts, 1)]
        else:
            raise SetupError(
                f"this model's layers from {model.last_cut} on share keys and values, so they "
                f"must be in one stage; --layer-split can be {model.last_cut} at most"
            )
    threads = settings.threads if settings.threads > 0 else machine.default_threads()
    return lay_out(cuts, len(layer_bytes), threads, allowed, devices)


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


def _row_activations(model: ModelGraph) -> int:
    """Activations for each row of a window, not counting the logits, which few rows have."""
    count = sum(model.program.widths) - model.output.width
    if moe := model.layers[0].experts:
        count += moe.used * sum(moe.mlps[0][0].tensor.shape[-2:])
    return count


def _device_memories(
    stages: list[StageLayout], costs: list[StageBytes], activations: int
) -> list[DeviceMemory]:
    memories = []
    for device in dict.fromkeys(stage.device for stage in stages):
        own = [cost for stage, cost in zip(stages, costs, strict=True) if stage.device == device]
        free = max(0, device.free_bytes() - len(own) * device.reserved_bytes(activations))
        memories.append(DeviceMemory(device, free, reduce(StageBytes.plus, own)))
    return memories


def _size_expert_cache(
    weights: Weights, stages: list[StageLayout], experts: Experts, activations: int
) -> None:
    """Expert slots are divided by layers, so the GPU with the least room for each layer decides."""
    others = [
        held - weights.expert_bytes(s)
        for held, s in zip(weights.stage_bytes(stages, None), stages, strict=True)
    ]
    for device, free, cost in _device_memories(
        stages, [StageBytes(held) for held in others], activations
    ):
        if isinstance(device, Gpu):
            layers = sum(s.end - s.first for s in stages if s.device == device)
            room = (free - cost.weights) * EXPERT_SHARE * experts.layers / layers
            experts.slots = min(experts.slots, max(len(stages), int(room // experts.slot_bytes)))


def _pinning_problem(weights: Weights, stages: list[StageLayout], experts: Experts) -> str | None:
    cached = zip(stages, experts.stage_slots(experts.slots), strict=True)
    pinned = sum(
        weights.expert_bytes(s) for s, slots in cached if slots and s.device.experts_in_host
    )
    if pinned and pinned > (free := machine.free_memory()):
        return (
            f"--cpu-moe needs {pinned // MIB} MiB of host memory, but {free // MIB} MiB are free; "
            "with --moe-cache-mib in its place, experts are read from the file"
        )
    return None


def _shortage(memory: DeviceMemory, is_split: bool, pools: PoolSizes, has_experts: bool) -> str:
    device, free, cost = memory
    advice = ["--moe-cache-mib" if has_experts else "--quantize"]
    advice += ["--cpu-moe"] * (
        has_experts and isinstance(device, Gpu) and not device.experts_in_host
    )
    advice += ["a lower --batch"] * (cost.state > 0) + ["another --layer-split"] * is_split
    return (
        f"the weights need {cost.weights // MIB} MiB and the KV cache "
        f"{-(-cost.cache_bytes(pools) // MIB)} more, but only {free // MIB} MiB are free"
        f"{_on(device)}; use {', '.join(advice)}, or a smaller model"
    )


def _on(device: Device) -> str:
    return f" on {device.name}" if isinstance(device, Gpu) else ""


def _fit_on(
    devices: list[Device], settings: EngineSettings, weights: Weights, companions: list[Weights]
) -> Capacity:
    model = weights.model
    stages = choose_stages(settings, weights, devices)
    config = choose_config(settings, len(stages))
    experts = weights.experts(stages, settings.moe_cache_mib)
    activations = (settings.window_tokens + config.slots) * _row_activations(model)
    if experts and settings.cpu_moe and settings.moe_cache_mib is None:
        _size_expert_cache(weights, stages, experts, activations)
    costs = [
        _stage_bytes(held, model.layers[stage.first : stage.end], settings.cache_type)
        for stage, held in zip(stages, weights.stage_bytes(stages, experts), strict=True)
    ]
    is_recurrent = any(cost.state for cost in costs)
    for companion in companions:
        costs[0] = costs[0].plus(_companion_bytes(companion, stages[0], settings.cache_type))
    memories = _device_memories(stages, costs, activations)

    def pools_for(tokens: int) -> PoolSizes:
        return size_pools(config, tokens, model.sliding_window, is_recurrent, settings.ctx_size)

    def most_tokens(share: float) -> int:
        return min(memory.most_tokens(share, pools_for) for memory in memories)

    context, room = settings.ctx_size or model.context, most_tokens(1)
    usual = max(most_tokens(POOL_SHARE), min(context, most_tokens(LARGEST_POOL_SHARE)))
    pools = pools_for(settings.kv_tokens or min(config.slots * context, max(usual, SMALLEST_POOL)))
    tightest = min(memories, key=lambda memory: memory.most_tokens(1, pools_for))
    problem = _pinning_problem(weights, stages, experts) if experts else None
    if room < min(SMALLEST_POOL, pools.pages * PAGE_TOKENS):
        problem = _shortage(tightest, len(memories) > 1, pools, experts is not None)
    elif room < pools.pages * PAGE_TOKENS:
        device, free, cost = tightest
        problem = (
            f"--kv-tokens {settings.kv_tokens} needs {-(-cost.cache_bytes(pools) // MIB)} MiB, but "
            f"{(free - cost.weights) // MIB} MiB are free{_on(device)} beside the weights; "
            f"use {room} at most"
        )
    return Capacity(stages, costs, config, experts, context, pools, problem)


def fit(settings: EngineSettings, weights: Weights, companions: list[Weights]) -> Capacity:
    """Takes the first choice of devices that has room, or else the last.

    The companions, an image encoder and a draft model, share the first stage's device.
    """
    for devices in choices(settings.device, settings.kernels, settings.cpu_moe):
        is_last = not is_auto(settings.device) or not isinstance(devices[0], Gpu)
        try:
            capacity = _fit_on(devices, settings, weights, companions)
            problem = capacity.problem
        except SetupError as error:
            # `auto` chose a stage for each GPU. If other flags rule that out, try the next choice.
            if is_last or len(devices) == 1:
                raise
            problem = str(error)
        if is_last or not problem:
            break
        log.warning("not using %s: %s", ",".join(device.name for device in devices), problem)
    return capacity
