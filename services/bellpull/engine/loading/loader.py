"""From an engine's settings to a model that is ready to serve."""

import logging
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from bellpull import _core
from bellpull.engine.executor.local import LocalExecutor
from bellpull.engine.images.encoder import VisionEncoder
from bellpull.engine.kv_cache.pages import pages_for
from bellpull.engine.kv_cache.pools import PoolSizes
from bellpull.engine.loading import machine
from bellpull.engine.loading.capacity import Capacity, fit, whole
from bellpull.engine.loading.card import have_same_tokens, make_card
from bellpull.engine.loading.core_spec import Weights
from bellpull.engine.loading.devices import Cpu, numerics
from bellpull.engine.loading.experts import MIB, Experts
from bellpull.engine.loading.loaded_model import LoadedModel, Threads
from bellpull.engine.loading.settings import EngineSettings
from bellpull.engine.loading.stages import StageLayout
from bellpull.engine.loading.weights.checkpoint import Checkpoint, Vocabulary
from bellpull.engine.loading.weights.digest import digest_of
from bellpull.engine.loading.weights.folder import folder_vocabulary, read_folder
from bellpull.engine.loading.weights.gguf import read_gguf
from bellpull.engine.loading.weights.gguf_vocabulary import gguf_vocabulary
from bellpull.engine.loading.weights.locate import locate
from bellpull.engine.models import describe
from bellpull.engine.scheduler.speculation import LoadedDraft, Speculation
from bellpull.errors import SetupError

log = logging.getLogger(__name__)

Progress = Callable[[float], None]  # the share that is loaded; it may raise, to give up


class Found(NamedTuple):
    """A model whose headers have been read."""

    name: str
    checkpoint: Checkpoint
    weights: Weights

    def vocabulary(self) -> Vocabulary:
        is_gguf = self.checkpoint.format == "gguf"
        return (gguf_vocabulary if is_gguf else folder_vocabulary)(self.checkpoint)


@dataclass(frozen=True)
class Plan:
    model: Found
    encoder: Weights | None
    draft: Found | None
    capacity: Capacity


def _find(model: str, quantize: str | None) -> Found:
    located = locate(model)
    checkpoint = (read_folder if located.path.is_dir() else read_gguf)(located.path)
    return Found(
        located.name, checkpoint, Weights(describe(checkpoint), quantize or located.quantize)
    )


def plan(settings: EngineSettings) -> Plan:
    """Reads no weights."""
    try:
        found = _find(settings.model, settings.quantize)
        draft = _find(settings.draft_model, None) if settings.draft_model else None
    except OSError as error:
        raise SetupError(f"cannot read the model: {error}") from None
    model = found.weights.model
    if draft and (model.is_recurrent or draft.weights.model.is_recurrent):
        raise SetupError(
            "a recurrent layer cannot take a wrong draft back; leave --model-draft out"
        )
    encoder = Weights(model.vision.encoder, found.weights.quantize) if model.vision else None
    companions = [weights for weights in (encoder, draft and draft.weights) if weights]
    return Plan(found, encoder, draft, fit(settings, found.weights, companions))


class Starter:
    """Starts pipelines, which load on their own threads."""

    def __init__(self, cache_type: str) -> None:
        self.loading = _core.Loading()
        self._cache_type = _core.CacheType[cache_type.upper()]
        self._pipelines: list[_core.Pipeline] = []
        self._elements = 0

    def start(
        self,
        weights: Weights,
        stages: list[StageLayout],
        pools: PoolSizes,
        experts: Experts | None = None,
    ) -> _core.Pipeline:
        spec = weights.core_spec()
        sizes = _core.Pools(pools.pages, pools.sliding_pages, pools.states, self._cache_type)
        expert_slots = experts.stage_slots(experts.slots) if experts else [0] * len(stages)
        plans = [
            _core.StageSpec.decoder(
                s.device.backend(s.threads),
                spec,
                s.first,
                s.end,
                sizes,
                slots,
                s.cpus,
                self.loading,
            )
            for s, slots in zip(stages, expert_slots, strict=True)
        ]
        self._pipelines.append(_core.Pipeline(plans))
        self._elements += sum(linear.tensor.elements for linear in weights.matrices)
        return self._pipelines[-1]

    def wait(self, progress: Progress) -> None:
        for pipeline in self._pipelines:
            while not pipeline.wait_ready(0.1):
                progress(min(1.0, self.loading.weights / self._elements))

    def give_up(self) -> None:
        self.loading.cancel()
        for pipeline in self._pipelines:
            pipeline.close()


def _check_draft(draft: Found, vocabulary: Vocabulary) -> None:
    if not have_same_tokens(draft.vocabulary(), vocabulary):
        raise SetupError(
            f"{draft.name} has other tokens than the model that it is to draft for; "
            "give --model-draft a smaller model of the same family"
        )


def _announce(name: str, settings: EngineSettings, planned: Plan) -> None:
    c, trained = planned.capacity, planned.model.weights.model.context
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
    return Threads(most, cores, settings.threads is not None, _core.use_share_of_threads)


def load(settings: EngineSettings, progress: Progress) -> LoadedModel:
    planned = plan(settings)
    c, weights, draft = planned.capacity, planned.model.weights, planned.draft
    if c.problem:
        raise SetupError(c.problem)
    model, starter = weights.model, Starter(settings.cache_type)
    encoder = drafting = None
    try:
        pipeline = starter.start(weights, c.stages, c.pools, c.experts)
        if planned.encoder and model.vision:
            pools = PoolSizes(pages_for(planned.encoder.model.context))
            stage = whole(planned.encoder, c.stages[0])
            encoding = LocalExecutor(starter.start(planned.encoder, [stage], pools))
            encoder = VisionEncoder(model.vision, encoding)
        if draft:
            pools = PoolSizes(c.pools.pages, sliding_pages=c.pools.pages)
            drafting = starter.start(draft.weights, [whole(draft.weights, c.stages[0])], pools)
        vocabulary = planned.model.vocabulary()
        card = make_card(vocabulary, model.vocabulary, model.vision)
        if draft:
            _check_draft(draft, vocabulary)
        tensors = planned.model.checkpoint.tensors.values()
        digest = weights.digest(digest_of(tensors))
        starter.wait(progress)
        for file in {tensor.file for tensor in tensors}:
            file.handle.check_unchanged()
    except BaseException as error:
        starter.give_up()
        if isinstance(error, ValueError | RuntimeError | MemoryError | OSError):
            raise SetupError(f"cannot load {planned.model.checkpoint.path}: {error}") from None
        raise

    name = settings.alias or planned.model.name
    _announce(name, settings, planned)
    arithmetic = numerics([(stage.first, stage.device) for stage in c.stages])
    has_pages_in_host = any(isinstance(stage.device, Cpu) for stage in c.stages)
    speculation = None
    if settings.most_drafts and not model.is_recurrent:
        drafter = None
        if draft and drafting:
            size, small = draft.weights.model.vocabulary, LocalExecutor(drafting)
            drafter = LoadedDraft(small, small.warm_up(size), size)
        speculation = Speculation(settings.most_drafts, drafter)
    has_gpu = not all(isinstance(stage.device, Cpu) for stage in c.stages)
    executor = LocalExecutor(pipeline, has_gpu)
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
        is_memory_short=machine.is_memory_short if has_pages_in_host else lambda: False,
        encoder=encoder,
        speculation=speculation,
        threads=_threads(settings, c.stages),
    )
