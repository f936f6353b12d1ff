"""Chooses where to cut a model, so that the slowest stage is as quick as memory allows."""

import re
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, pairwise

from bellpull.engine.config import SchedulerConfig
from bellpull.engine.kv_cache.pools import SMALLEST_POOL, PoolSizes, size_pools
from bellpull.engine.loading.core_spec import Weights
from bellpull.engine.loading.costs import row_activations, stage_bytes
from bellpull.engine.loading.devices import MIB, Device
from bellpull.engine.loading.settings import EngineSettings
from bellpull.errors import SetupError

# Stages whose measured times differ by less are taken to be equal, so that noise moves no layer.
SAME_SPEED = 1.25
# The KV cache that a split leaves room for, unless a flag asks for a size.
USUAL_KV_TOKENS = 16384

Fits = Callable[[int, int, int], bool]  # whether a stage has room for layers [first, end)


def given_cuts(text: str | None, layers: int, last_cut: int) -> list[int] | None:
    """The first layer of each later stage, or None for `auto`."""
    words = re.findall(r"[^,\s]+", (text or "").lower())
    if words == ["auto"]:
        return None
    cuts = [int(word) if word.isdecimal() else -1 for word in words]
    if any(a >= b for a, b in pairwise([0, *cuts, layers])):
        raise SetupError(
            f"--layer-split is {text!r}, but this model has {layers} layers; give `auto`, or "
            f"rising layer numbers from 1 to {layers - 1}, such as {layers // 2}"
        )
    _check_last_cut(max(cuts, default=0), last_cut)
    return cuts


def _check_last_cut(cut: int, last_cut: int) -> None:
    if cut > last_cut:
        raise SetupError(
            f"this model's layers from {last_cut} on share keys and values, so they "
            f"must be in one stage; --layer-split can be {last_cut} at most"
        )


def balanced_cuts(
    work: list[int], slowness: Sequence[float], last_cut: int, fits: Fits = lambda *_: True
) -> list[int] | None:
    """`work` is by layer, and `slowness` by stage. None if no split fits."""
    before, layers = [0, *accumulate(work)], len(work)
    # For the stages so far, by where they end: the longest time, the sum of squares, the cuts.
    best: dict[int, tuple[float, float, list[int]]] = {0: (0.0, 0.0, [])}
    for stage, factor in enumerate(slowness):
        earlier, best = best, {}
        for end in [layers] if stage == len(slowness) - 1 else range(1, last_cut + 1):
            ways = []
            for first, (longest, squares, cuts) in earlier.items():
                if first < end and fits(stage, first, end):
                    taken = (before[end] - before[first]) * factor
                    ways.append((max(longest, taken), squares + taken**2, [*cuts, end]))
            if ways:
                best[end] = min(ways)
    return best[layers][2][:-1] if best else None


def _layer_memory(
    settings: EngineSettings, weights: Weights, device: Device, pools: PoolSizes
) -> list[int]:
    """The first layer's includes the embedding, and the last one's the output head."""
    layers, held = weights.model.layers, []
    cache_mib = settings.moe_cache_mib
    moe_layers = sum(layer.experts is not None for layer in layers)
    for index, layer in enumerate(layers):
        dense, experts = weights.layers_bytes(device, index, index + 1)
        if cache_mib is not None and layer.experts:
            experts = min(experts, cache_mib * MIB // moe_layers)
        blocks = weights.model.blocks(index, index + 1)
        cost = stage_bytes(dense + experts, blocks, settings.cache_type, device.is_gpu)
        held.append(cost.weights + cost.cache_bytes(pools))
    return held


def _tries(
    settings: EngineSettings,
    weights: Weights,
    config: SchedulerConfig,
    devices: list[Device],
    rooms: list[int],
) -> Iterator[Fits]:
    """With room for a useful KV cache, and then for the smallest."""
    model = weights.model
    wanted = settings.kv_tokens or settings.ctx_size or min(model.context, USUAL_KV_TOKENS)
    for tokens in (wanted, SMALLEST_POOL):
        pools = size_pools(config, tokens, model.sliding_window, model.is_recurrent, tokens)
        held = {
            device: [0, *accumulate(_layer_memory(settings, weights, device, pools))]
            for device in devices
        }
        yield _within([held[device] for device in devices], rooms)


def _within(held_before: list[list[int]], rooms: list[int]) -> Fits:
    return lambda stage, a, b: held_before[stage][b] - held_before[stage][a] <= rooms[stage]


def choose_cuts(
    settings: EngineSettings,
    weights: Weights,
    config: SchedulerConfig,
    devices: list[Device],  # one for each stage
    taken: list[int],  # by stage: the bytes that an encoder and a draft model take there
    sample_s: list[float] | None,  # by stage, if it was measured
) -> list[int]:
    model = weights.model
    _check_last_cut(len(devices) - 1, model.last_cut)
    # Decoding is bound by reading weights, so a layer's work is the bytes that a row reads.
    *work, head = (weights.decode_bytes(devices[0], b) for b in (*model.layers, model.exit))
    work[-1] += head
    ratios = [each / min(sample_s) for each in sample_s] if sample_s else [1.0] * len(devices)
    slowness = [ratio if ratio > SAME_SPEED else 1.0 for ratio in ratios]
    activations = (config.window_tokens + config.slots) * row_activations(
        model, bool(config.adapters)
    )
    free = {device: device.free_bytes() // devices.count(device) for device in set(devices)}
    rooms = [
        free[device] - device.reserved_bytes(activations) - other
        for device, other in zip(devices, taken, strict=True)
    ]
    for fits in _tries(settings, weights, config, devices, rooms):
        if (cuts := balanced_cuts(work, slowness, model.last_cut, fits)) is not None:
            return cuts
    # Nothing fits. With layers in proportion to memory, the error says how much is lacking.
    return balanced_cuts(work, [1 / max(room, 1) for room in rooms], model.last_cut) or []
