"""Loads what an engine's own process holds of a model: stages, an encoder and a draft model."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from bellpull.engine.executor.base import WarmUp
from bellpull.engine.executor.local import LocalExecutor
from bellpull.engine.images.encoder import VisionEncoder
from bellpull.engine.kv_cache.pages import pages_for
from bellpull.engine.kv_cache.pools import PoolSizes
from bellpull.engine.loading.capacity import whole
from bellpull.engine.loading.card import make_card, vectors_of
from bellpull.engine.loading.devices import Remote
from bellpull.engine.loading.pipelines import PipelineLoader, Progress, warmed_up
from bellpull.engine.loading.plan import Identity, LoadPlan, ModelFiles
from bellpull.engine.loading.settings import EngineSettings
from bellpull.engine.loading.stages import hops_of
from bellpull.engine.scheduler.speculation.draft_model import LoadedDraft
from bellpull.errors import SetupError
from bellpull_schemas.cards import ModelCard


class Parts(NamedTuple):
    identity: Identity
    card: ModelCard
    hops: dict[int, tuple[LocalExecutor, WarmUp]]  # those in this process, by their number
    encoder: VisionEncoder | None
    draft: LoadedDraft | None
    loader: PipelineLoader  # which has the pipelines of all these


@contextmanager
def explaining_load_errors(files: ModelFiles) -> Iterator[None]:
    try:
        yield
    except (ValueError, RuntimeError, MemoryError, OSError) as error:
        raise SetupError(f"cannot load {files.checkpoint.path}: {error}") from None


def load_parts(
    settings: EngineSettings, plan: LoadPlan, progress: Progress, identity: Identity | None = None
) -> Parts:
    c, weights, draft = plan.capacity, plan.model.weights, plan.draft
    model, loader = weights.model, PipelineLoader(settings.cache_type, context=settings.ctx_size)
    encoder = drafting = None
    tower = plan.model.tower.tower if plan.model.tower else None
    with explaining_load_errors(plan.model), loader.given_up_on_error():
        pipelines = {
            hop: (loader.start(weights, c.stages[own], c.pools, c.expert_slots[own]), c.stages[own])
            for hop, own in enumerate(hops_of(c.stages))
            if not isinstance(c.stages[own.start].device, Remote)
        }
        if plan.encoder and tower:
            pools = PoolSizes(pages_for(plan.encoder.model.context))
            encoding = loader.start(plan.encoder, [whole(plan.encoder, c.beside)], pools)
            encoder = VisionEncoder(tower, LocalExecutor(encoding))
        if draft:
            pools = PoolSizes(c.pools.pages, sliding_pages=c.pools.pages)
            drafting = loader.start(draft.weights, [whole(draft.weights, c.beside)], pools)
        identity = identity or plan.model.identity(plan.vocabulary())
        card = make_card(identity.vocabulary, model.vocabulary, tower, vectors_of(model))
        # The first call reads the encoder's file, so make it on this thread.
        plan.with_encoder(identity.digest)
        loader.wait(progress)
        plan.model.check_unchanged()
    if encoder and c.beside.device.is_gpu:
        encoder.warm_up_gpu()
    drafter = None
    if settings.draft_max and draft and drafting:
        size, small = draft.weights.model.vocabulary, LocalExecutor(drafting)
        drafter = LoadedDraft(small, small.warm_up(size), size)
    hops = {hop: warmed_up(pipeline, model, own) for hop, (pipeline, own) in pipelines.items()}
    return Parts(identity, card, hops, encoder, drafter, loader)
