"""From an engine's settings to a model that is ready to serve."""

import logging
import os
from dataclasses import replace

from bellpull import _core
from bellpull.engine.executor.base import Executor, WarmUp
from bellpull.engine.loading import machine
from bellpull.engine.loading.costs import stage_bytes
from bellpull.engine.loading.devices import MIB, Cpu, numerics
from bellpull.engine.loading.experts import Experts
from bellpull.engine.loading.facts import facts_of
from bellpull.engine.loading.loaded_model import LoadedModel, Threads
from bellpull.engine.loading.parts import Parts, load_parts
from bellpull.engine.loading.pipelines import Progress
from bellpull.engine.loading.plan import LoadPlan, plan_and_download
from bellpull.engine.loading.room import ALONE, Room
from bellpull.engine.loading.settings import EngineSettings
from bellpull.engine.loading.stages import StageLayout
from bellpull.engine.scheduler.speculation.costs import WindowCost
from bellpull.engine.scheduler.speculation.speculator import Speculation
from bellpull_schemas.window import Pool

# The warm-up times the kernels for few rows, in which a row costs more than it does in a prompt.
LEAST_OVERHEAD_ROWS = 8

log = logging.getLogger(__name__)


def _announce(name: str, settings: EngineSettings, plan: LoadPlan) -> None:
    c, trained = plan.capacity, plan.model.weights.model.context
    if c.context > trained:
        log.warning("the model was trained on %d tokens; its results decay past that", trained)
    if c.context < settings.ctx_size:
        log.warning("--ctx-size is cut to %d tokens: the model has no more positions", c.context)
    if c.kv_tokens < c.context:
        log.warning("the KV pool limits a request to %d tokens (--kv-tokens)", c.kv_tokens)
    log.info(
        "loaded %s: %d MiB of weights, context %d, %d slots, KV pool of %d tokens",
        *(name, sum(cost.weights for cost in c.costs) // MIB, c.context),
        *(c.config.slots, c.kv_tokens),
    )
    if adapters := plan.model.weights.adapters.digests:
        log.info("its adapters are %s", ", ".join(map(repr, adapters)))
    if c.experts:
        log.info("the expert cache holds %d of %d experts", c.experts.slots, c.experts.count)
    elif settings.moe_cache_mib is not None or settings.cpu_moe:
        flag = "--cpu-moe" if settings.cpu_moe else "--moe-cache-mib"
        log.warning("%s changes nothing: this model has no experts", flag)
    for index, stage in enumerate(c.stages):
        log.info("stage %d: layers %d to %d on %s", index, stage.first, stage.end - 1, stage.place)


def threads_of(
    stages: list[StageLayout], is_fixed: bool, share: _core.ThreadShare
) -> Threads | None:
    if not (most := sum(stage.threads for stage in stages if isinstance(stage.device, Cpu))):
        return None
    cores = [cpus[0] for cpus in machine.cores(os.sched_getaffinity(0))]
    return Threads(most, cores, is_fixed, share.set)


def fingerprint(settings: EngineSettings, plan: LoadPlan, digest: str) -> str:
    c, model, by_stage = plan.capacity, plan.model.weights.model, plan.capacity.numerics
    arithmetic = numerics([stage.first for stage in c.stages], by_stage)
    if plan.encoder and c.beside.device.numerics != by_stage[0].split("+")[0]:
        arithmetic += f"+{c.beside.device.numerics}"
    # A draft layer makes pages larger, and LongRoPE's short factors give other keys.
    kinds = "-mtp" * bool(model.draft) + "-short" * model.uses_short_rope(settings.ctx_size)
    digest = plan.with_encoder(digest)
    return f"{digest}-{arithmetic}-{settings.cache_type}{kinds}-k{_core.KERNEL_VERSION}"


def entry_bytes(settings: EngineSettings, plan: LoadPlan) -> dict[Pool, list[int]]:
    model = plan.model.weights.model
    caches = [
        stage_bytes(0, model.blocks(s.first, s.end), settings.cache_type, s.device.is_gpu)
        for s in plan.capacity.stages
    ]
    return {pool: [cache.entry_bytes(pool) for cache in caches] for pool in Pool}


def _overhead_rows(experts: Experts | None, warm_up: WarmUp) -> float:
    dense = max(LEAST_OVERHEAD_ROWS, 1 / WindowCost.of(warm_up).row_share)
    # A chunk reads every expert, and each of them gets only a share of its rows.
    return dense * (experts.per_layer / experts.used if experts else 1)


def assemble(
    settings: EngineSettings, plan: LoadPlan, parts: Parts, executor: Executor, warm_up: WarmUp
) -> LoadedModel:
    c, identity, model = plan.capacity, parts.identity, plan.model.weights.model
    name = settings.alias or plan.model.name
    _announce(name, settings, plan)
    has_cpu = any(isinstance(stage.device, Cpu) for stage in c.stages)
    return LoadedModel(
        name=name,
        card=parts.card,
        fingerprint=fingerprint(settings, plan, identity.digest),
        eos_tokens=identity.vocabulary.eos_tokens,
        context=c.context,
        config=replace(c.config, overhead_rows=_overhead_rows(c.experts, warm_up)),
        pools=c.pools,
        executor=executor,
        warm_up=warm_up,
        experts=c.experts,
        is_memory_short=machine.is_memory_short if has_cpu else lambda: False,
        encoder=parts.encoder,
        speculation=Speculation(settings.draft_max, parts.draft, model.draft_layer_steps),
        suppressed_tokens=identity.suppressed_tokens,
        threads=threads_of(c.stages, settings.threads > 0, parts.loader.share),
        entry_bytes=entry_bytes(settings, plan),
        adapters=plan.model.weights.adapters.digests,
        facts=facts_of(plan.model, identity.vocabulary),
        footprint=c.footprint,
        free=parts.loader.close,
    )


def load(settings: EngineSettings, progress: Progress, room: Room = ALONE) -> LoadedModel:
    """For a model whose stages are all in this process."""
    plan = plan_and_download(settings, room)
    parts = load_parts(settings, plan, progress)
    return assemble(settings, plan, parts, *parts.hops[0])
