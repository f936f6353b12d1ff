"""Chooses among the devices that --device allows, and how far to scale the defaults on them."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from functools import cache

from bellpull.engine.loading.capacity import Capacity, fit_on
from bellpull.engine.loading.core_spec import Weights
from bellpull.engine.loading.devices import Device, Gpu, choices, is_auto
from bellpull.engine.loading.room import ALONE, Room
from bellpull.engine.loading.settings import EngineSettings
from bellpull.errors import SetupError

# A GPU multiplies the default slots and window by the largest of these scales that it has the
# multiprocessors for, and that leaves the KV pool nearly as large.
GPU_SCALES = (8, 4, 2)
MULTIPROCESSORS_PER_SCALE = 16
LEAST_POOL_KEPT = 0.9

log = logging.getLogger(__name__)


def _fit_at_best_scale(
    devices: list[Device],
    settings: EngineSettings,
    weights: Weights,
    companions: list[Weights],
    shared: Room,
    sizes_cache: bool,
) -> Capacity:
    @cache
    def at(scale: int, kv_tokens: int | None) -> Capacity:
        own = replace(settings, kv_tokens=kv_tokens)
        return fit_on(devices, own, weights, companions, None, shared, sizes_cache, scale)

    def is_all_on_gpus(capacity: Capacity) -> bool:
        return not capacity.problem and not any(capacity.expert_slots)

    weakest = min(device.multiprocessors if isinstance(device, Gpu) else 0 for device in devices)
    for scale in GPU_SCALES:
        # The default pool tells what a scale costs. One of a given size would hide that.
        if (
            scale * MULTIPROCESSORS_PER_SCALE <= weakest
            and at(scale, None).kv_tokens >= LEAST_POOL_KEPT * at(1, None).kv_tokens
            and is_all_on_gpus(scaled := at(scale, settings.kv_tokens))
        ):
            return scaled
    return at(1, settings.kv_tokens)


def _may_size_cache(settings: EngineSettings, weights: Weights) -> bool:
    return settings.moe_cache_mib is None and any(block.experts for block in weights.model.layers)


def _attempts(settings: EngineSettings, weights: Weights) -> Iterator[tuple[list[Device], bool]]:
    """The devices to try, best first, and whether to size an expert cache for them."""
    may_cache = _may_size_cache(settings, weights)
    # A GPU with a cache comes before the CPU with all experts: it does at least the dense part.
    gpus: list[list[Device]] = []
    for devices in choices(settings.device, settings.kernels):
        if is_auto(settings.device) and isinstance(devices[0], Gpu):
            gpus.append(devices)
            yield devices, False
            continue
        yield from ((own, True) for own in gpus if may_cache)
        yield devices, False
        if may_cache:
            yield devices, True


def fit(
    settings: EngineSettings, weights: Weights, companions: list[Weights], shared: Room = ALONE
) -> Capacity:
    """Takes the first choice of devices that has room, or else the last.

    The companions, an image encoder and a draft model, share the device of the first stage that
    is in this process.
    """
    is_fallback, passed_over = False, None
    for devices, sizes_cache in _attempts(settings, weights):
        if passed_over:
            log.warning("not %s: %s", *passed_over)
            is_fallback = True
        try:
            capacity = _fit_at_best_scale(
                devices, settings, weights, companions, shared, sizes_cache
            )
            problem = capacity.problem
        except SetupError as error:
            # `auto` chose a stage for each GPU. If other flags rule that out, try the next choice.
            if not is_auto(settings.device) or len(devices) == 1:
                raise
            problem = str(error)
        if not problem:
            break
        names = ",".join(device.name for device in devices)
        if not sizes_cache and _may_size_cache(settings, weights):
            passed_over = f"holding all experts on {names}", problem.split(";")[0]
        else:
            passed_over = f"using {names}", problem
    return replace(capacity, is_fallback=is_fallback)
