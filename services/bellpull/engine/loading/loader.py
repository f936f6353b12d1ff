"""From an engine's settings to a model that is ready to serve."""

import logging
import os

from bellpull import _core
from bellpull.engine.executor.local import LocalExecutor
from bellpull.engine.images.encoder import VisionEncoder
from bellpull.engine.kv_cache.pages import pages_for
from bellpull.engine.kv_cache.pools import PoolSizes
from bellpull.engine.loading import machine
from bellpull.engine.loading.capacity import whole
from bellpull.engine.loading.card import make_card
from bellpull.engine.loading.devices import MIB, Cpu, numerics
from bellpull.engine.loading.loaded_model import LoadedModel, Threads
from bellpull.engine.loading.pipelines import PipelineLoader, Progress
from bellpull.engine.loading.plan import LoadPlan, plan_and_download
from bellpull.engine.loading.settings import EngineSettings
from bellpull.engine.loading.stages import StageLayout
from bellpull.engine.loading.weights.digest import digest_of
from bellpull.engine.scheduler.speculation.draft_model import LoadedDraft
from bellpull.engine.scheduler.speculation.speculator import Speculation
from bellpull.errors import SetupError

log = logging.getLogger(__name__)


def _announce(name: str, settings: EngineSettings, plan: LoadPlan) -> None:
    c, trained = plan.capacity, plan.model.weights.model.context
    if c.context > trained:
        log.warning("the model was trained on %d tokens; its text decays past that", trained)
    if c.kv_tokens < c.context:
        log.warning("the KV pool limits a request to %d tokens (--kv-tokens)", c.kv_tokens)
    log.info(
        "loaded %s: %d MiB of weights, context %d, %d slots, KV pool of %d tokens",
        *(name, sum(cost.weights for cost in c.costs) // MIB, c.context),
        *(c.config.slots, c.kv_tokens),
    )
    if c.experts:
        log.info("the expert cache holds %d of %d experts", c.experts.slots, c.experts.count)
    elif settings.moe_cache_mib is not None or settings.cpu_moe:
        flag = "--cpu-moe" if settings.cpu_moe else "--moe-cache-mib"
        log.warning("%s changes nothing: this model has no experts", flag)
    for index, s in enumerate(c.stages):
        where = str(s.device)
        if isinstance(s.device, Cpu):
            where += f", threads: {s.threads}"
            where += f" on CPUs {','.join(map(str, s.cpus))}" if s.cpus else ""
        log.info("stage %d: layers %d to %d on %s", index, s.first, s.end - 1, where)


def _threads(settings: EngineSettings, stages: list[StageLayout]) -> Threads | None:
    if not (most := sum(stage.threads for stage in stages if isinstance(stage.device, Cpu))):
        return None
    cores = [cpus[0] for cpus in machine.cores(os.sched_getaffinity(0))]
    return Threads(most, cores, settings.threads > 0, _core.use_share_of_threads)


def load(settings: EngineSettings, progress: Progress) -> LoadedModel:
    plan = plan_and_download(settings)
    c, weights, draft = plan.capacity, plan.model.weights, plan.draft
    model, pipelines = weights.model, PipelineLoader(settings.cache_type)
    encoder = drafting = None
    try:
        pipeline = pipelines.start(weights, c.stages, c.pools, c.experts)
        if plan.encoder and model.vision:
            pools = PoolSizes(pages_for(plan.encoder.model.context))
            stage = whole(plan.encoder, c.stages[0])
            encoding = LocalExecutor(pipelines.start(plan.encoder, [stage], pools))
            encoder = VisionEncoder(model.vision, encoding)
        if draft:
            pools = PoolSizes(c.pools.pages, sliding_pages=c.pools.pages)
            drafting = pipelines.start(draft.weights, [whole(draft.weights, c.stages[0])], pools)
        vocabulary = plan.vocabulary()
        card = make_card(vocabulary, model.vocabulary, model.vision)
        tensors = plan.model.checkpoint.tensors.values()
        suppressed = frozenset(t for t in vocabulary.suppressed_tokens if 0 <= t < model.vocabulary)
        digest = weights.digest(digest_of(tensors), suppressed)
        pipelines.wait(progress)
        for file in {tensor.file for tensor in tensors}:
            file.handle.check_unchanged()
    except BaseException as error:
        pipelines.give_up()
        if isinstance(error, ValueError | RuntimeError | MemoryError | OSError):
            raise SetupError(f"cannot load {plan.model.checkpoint.path}: {error}") from None
        raise

    name = settings.alias or plan.model.name
    _announce(name, settings, plan)
    arithmetic = numerics([(stage.first, stage.device) for stage in c.stages])
    on_cpu = [isinstance(stage.device, Cpu) for stage in c.stages]
    drafter = None
    if settings.draft_max and draft and drafting:
        size, small = draft.weights.model.vocabulary, LocalExecutor(drafting)
        drafter = LoadedDraft(small, small.warm_up(size), size)
    executor = LocalExecutor(pipeline, has_gpu=not all(on_cpu))
    return LoadedModel(
        name=name,
        card=card,
        fingerprint=f"{digest}-{arithmetic}-{settings.cache_type}-k{_core.KERNEL_VERSION}",
        eos_tokens=vocabulary.eos_tokens,
        context=c.context,
        config=c.config,
        pools=c.pools,
        executor=executor,
        warm_up=executor.warm_up(card.vocabulary),
        experts=c.experts,
        is_memory_short=machine.is_memory_short if any(on_cpu) else lambda: False,
        encoder=encoder,
        speculation=Speculation(settings.draft_max, drafter),
        suppressed_tokens=suppressed,
        threads=_threads(settings, c.stages),
    )
