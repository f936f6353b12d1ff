"""Lays a model out in stages, and sizes its pools to the memory that is free."""

import os
from bisect import bisect_right
from dataclasses import dataclass
from typing import NamedTuple

from bellpull.engine import machine
from bellpull.engine.core_spec import Weights
from bellpull.engine.experts import MIB, Experts
from bellpull.engine.models.program import Block, Heads
from bellpull.engine.pools import Pools, Shape, size_pools
from bellpull.engine.settings import EngineSettings
from bellpull.engine.stages import StageLayout, lay_out, parse_split
from bellpull.errors import SetupError
from bellpull_schemas.pages import PAGE_TOKENS

DEFAULT_SLOTS = 16
POOL_SHARE = 0.5  # of the memory that is free once the weights are loaded
LARGEST_POOL_SHARE = 0.9  # which is taken if one whole context needs it
SMALLEST_POOL = 256


class Cost(NamedTuple):
    """What a stage holds, in bytes."""

    weights: int = 0
    token: int = 0
    sliding_token: int = 0
    state: int = 0

    def plus(self, other: "Cost") -> "Cost":
        return Cost(*map(sum, zip(self, other, strict=True)))

    def cache_bytes(self, pools: Pools) -> int:
        tokens = self.token * pools.pages + self.sliding_token * pools.sliding_pages
        return tokens * PAGE_TOKENS + self.state * pools.states


@dataclass(frozen=True)
class Capacity:
    stages: list[StageLayout]
    costs: list[Cost]  # by stage
    shape: Shape
    experts: Experts | None
    context: int
    pools: Pools
    problem: str | None  # why it does not fit, and what to change

    @property
    def kv_tokens(self) -> int:
        return self.pools.pages * PAGE_TOKENS


def _token_bytes(heads: Heads, cache_type: str) -> int:
    head = 2 * heads.size if cache_type == "f16" else heads.size + 2 * -(-heads.size // 32)
    return 2 * heads.keys * head


def _cost(weights: int, layers: list[Block], cache_type: str) -> Cost:
    own = [b.cache.heads for b in layers if b.cache and b.cache.layer == b.layer]
    return Cost(
        weights,
        sum(_token_bytes(heads, cache_type) for heads in own if not heads.window),
        sum(_token_bytes(heads, cache_type) for heads in own if heads.window),
        sum(layer.recurrence.state_bytes for layer in layers if layer.recurrence),
    )


def whole(weights: Weights, beside: StageLayout) -> StageLayout:
    """An encoder or a draft model is one stage, with the threads and the device of another."""
    return beside._replace(first=0, end=len(weights.model.layers))


def _companion_cost(weights: Weights, beside: StageLayout, cache_type: str) -> Cost:
    (held,) = weights.stage_bytes([whole(weights, beside)], None)
    cost = _cost(held, weights.model.layers, cache_type)
    if weights.model.is_encoder:
        return Cost(held + cost.token * weights.model.context)
    return Cost(held, cost.token + cost.sliding_token)  # it uses the served model's page numbers


def choose_shape(settings: EngineSettings, stages: int) -> Shape:
    groups = settings.groups or stages
    slots = settings.slots or -(-DEFAULT_SLOTS // groups) * groups
    if slots % groups:
        origin = "" if settings.groups else " (one for each stage)"
        raise SetupError(
            f"--batch-groups is {groups}{origin}, which "
            f"does not divide --batch {slots}; use --batch {-(-slots // groups) * groups}"
        )
    return Shape(slots, groups, stages, settings.window_tokens, settings.regroup)


def choose_stages(settings: EngineSettings, weights: Weights) -> list[StageLayout]:
    model, allowed = weights.model, os.sched_getaffinity(0)
    layer_bytes = [weights.decode_bytes(layer) for layer in model.layers]
    nodes = len(machine.numa_nodes(allowed))
    cuts = parse_split(settings.layer_split, layer_bytes, weights.decode_bytes(model.exit), nodes)
    if cuts and cuts[-1] > model.last_cut:
        if not any(map(str.isdecimal, settings.layer_split or "")) and len(cuts) <= model.last_cut:
            cuts = [min(cut, model.last_cut - len(cuts) + n) for n, cut in enumerate(cuts, 1)]
        else:
            raise SetupError(
                f"this model's layers from {model.last_cut} on share keys and values, so they "
                f"must be in one stage; --layer-split can be {model.last_cut} at most"
            )
    return lay_out(cuts, len(layer_bytes), settings.threads or machine.default_threads(), allowed)


def fit(settings: EngineSettings, weights: Weights, companions: list[Weights]) -> Capacity:
    """The companions run beside the first stage."""
    model = weights.model
    stages = choose_stages(settings, weights)
    shape = choose_shape(settings, len(stages))
    experts = weights.experts(stages, settings.moe_cache_mib)
    costs = [
        _cost(held, model.layers[stage.first : stage.end], settings.cache_type)
        for stage, held in zip(stages, weights.stage_bytes(stages, experts), strict=True)
    ]
    is_recurrent = any(cost.state for cost in costs)
    for companion in companions:
        costs[0] = costs[0].plus(_companion_cost(companion, stages[0], settings.cache_type))
    total = Cost(*map(sum, zip(*costs, strict=True)))
    free = machine.free_memory()

    def pools_for(tokens: int) -> Pools:
        return size_pools(shape, tokens, model.sliding_window, is_recurrent)

    def most_tokens(share: float) -> int:
        sizes = range(PAGE_TOKENS, 1 << 30, PAGE_TOKENS)
        room = (free - total.weights) * share
        return PAGE_TOKENS * bisect_right(
            sizes, room, key=lambda n: total.cache_bytes(pools_for(n))
        )

    context, room = settings.context or model.context, most_tokens(1)
    usual = max(most_tokens(POOL_SHARE), min(context, most_tokens(LARGEST_POOL_SHARE)))
    pools = pools_for(settings.kv_tokens or min(shape.slots * context, max(usual, SMALLEST_POOL)))
    cache_mib, problem = -(-total.cache_bytes(pools) // MIB), None
    if room < min(SMALLEST_POOL, pools.pages * PAGE_TOKENS):
        advice = "--moe-cache-mib" if experts else "--quantize"
        problem = (
            f"the weights need {total.weights // MIB} MiB and the KV cache {cache_mib} more, but "
            f"only {free // MIB} MiB are free; use {advice}, "
            f"{'a lower --batch, ' if is_recurrent else ''}or a smaller model"
        )
    elif room < pools.pages * PAGE_TOKENS:
        problem = (
            f"--kv-tokens {settings.kv_tokens} needs {cache_mib} MiB, but "
            f"{(free - total.weights) // MIB} MiB are free beside the weights; use {room} at most"
        )
    return Capacity(stages, costs, shape, experts, context, pools, problem)
