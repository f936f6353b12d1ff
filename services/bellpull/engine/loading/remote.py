"""Loads a model of which some stages are remote: finds them, splits it, and waits for them."""

import asyncio
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import TypeVar

from bellpull import _core
from bellpull.engine.executor.remote import RemoteExecutor
from bellpull.engine.executor.roster import Post
from bellpull.engine.loading.capacity import Capacity, fit_on, stage_needs
from bellpull.engine.loading.costs import handoff_row_bytes
from bellpull.engine.loading.devices import MIB, Device, Remote
from bellpull.engine.loading.loaded_model import LoadedModel, RemoteStages
from bellpull.engine.loading.loader import assemble, entry_bytes, fingerprint
from bellpull.engine.loading.parts import explaining_load_errors, load_parts
from bellpull.engine.loading.pipelines import Progress
from bellpull.engine.loading.plan import Identity, LoadPlan, plan_and_download
from bellpull.engine.loading.room import ALONE, Room
from bellpull.engine.loading.settings import EngineSettings
from bellpull.engine.loading.speed import sample_s
from bellpull.engine.loading.stages import hops_of
from bellpull_schemas.messages import TICK_S
from bellpull_schemas.stages import Layers, StageOffer

T = TypeVar("T")

log = logging.getLogger(__name__)


class RemoteLoader:
    def __init__(
        self, settings: EngineSettings, executor: RemoteExecutor, room: Room = ALONE
    ) -> None:
        self._room = room
        self.waits_for: Callable[[], str] = lambda: ""
        self._settings = settings
        self._executor = executor
        # Not the event loop's executor, because then Ctrl-C would have to wait for a download.
        self._thread = ThreadPoolExecutor(1)

    async def _in_thread(self, work: Callable[..., T], *arguments: object) -> T:
        return await asyncio.wrap_future(self._thread.submit(work, *arguments))

    async def load(self, progress: Progress) -> LoadedModel:
        settings, executor = self._settings, self._executor
        # In this first plan remote stages have endless memory, so only true faults are refused.
        plan = await self._in_thread(plan_and_download, settings, self._room)
        identity, own_s = await self._in_thread(self._examine, plan)
        objection = partial(_other_model, settings, plan, identity.digest)
        plan = replace(plan, capacity=await self._recruit(plan, own_s, objection))
        executor.roster.assign(self._posts(plan, objection))
        self.waits_for = lambda: ""
        parts = await self._in_thread(load_parts, settings, plan, progress, identity)
        self.waits_for = lambda: executor.waits_for
        warm_up = await executor.connect(dict(parts.hops))

        def current_plan() -> LoadPlan:
            stages = list(plan.capacity.stages)
            for index, offer in executor.offers.items():
                device = stages[index].device
                assert isinstance(device, Remote)
                stages[index] = stages[index]._replace(device=replace(device, offer=offer))
            return replace(plan, capacity=replace(plan.capacity, stages=stages))

        def current_fingerprint() -> str:
            return fingerprint(settings, current_plan(), identity.digest)

        model = assemble(settings, plan, parts, executor, warm_up)
        is_short_here = model.is_memory_short
        row_bytes = handoff_row_bytes(plan.model.weights.model)
        return replace(
            model,
            fingerprint=current_fingerprint(),
            is_memory_short=lambda: is_short_here() or executor.is_memory_short(),
            remote=RemoteStages(
                executor,
                row_bytes,
                current_fingerprint,
                lambda: entry_bytes(settings, current_plan()),
            ),
        )

    def _examine(self, plan: LoadPlan) -> tuple[Identity, dict[int, float]]:
        """The model's identity, and the speed of each stage that is in this process."""
        with explaining_load_errors(plan.model):
            own_s = {
                index: sample_s(plan.model.weights, stage)
                for index, stage in enumerate(plan.capacity.stages)
                if not isinstance(stage.device, Remote)
            }
            return plan.model.identity(plan.vocabulary()), own_s

    async def _recruit(
        self, plan: LoadPlan, own_s: dict[int, float], objection: Callable[[StageOffer], str | None]
    ) -> Capacity:
        """Waits for stages that have room: the quickest if they do, and else the largest."""
        wanted, said = len(plan.capacity.stages) - len(own_s), set[str]()
        tried: set[tuple[str, int]] = set()
        missing = "a remote stage" if wanted == 1 else f"{wanted} remote stages"
        self.waits_for = lambda: missing
        while True:
            await asyncio.sleep(TICK_S)  # in which every stage that is running makes an offer
            offers = self._executor.roster.offers(objection)
            seen = {(offer.stage, offer.hardware.free_bytes // (64 * MIB)) for offer in offers}
            problem = f"run `bellpull stage -m {self._settings.model}` on the same NATS"
            if len(offers) >= wanted:
                if seen == tried:
                    continue
                tried = seen
                for rank in (lambda o: o.hardware.sample_s, lambda o: -o.hardware.free_bytes):
                    chosen = sorted(offers, key=rank)[:wanted]
                    capacity = await self._in_thread(self._fit, plan, own_s, chosen)
                    if capacity.problem is None:
                        return capacity
                problem = f"with those that are free, {capacity.problem}"
            if (kind := problem[:20]) not in said:  # the figures in it keep changing
                said.add(kind)
                log.warning("waiting for %s: %s", missing, problem)

    def _fit(self, plan: LoadPlan, own_s: dict[int, float], offers: list[StageOffer]) -> Capacity:
        devices: list[Device] = []
        times_s, remaining = [], iter(offers)
        for index, stage in enumerate(plan.capacity.stages):
            device = stage.device
            if isinstance(device, Remote):
                device = replace(device, offer=(offer := next(remaining)))
                times_s.append(offer.hardware.sample_s)
            else:
                times_s.append(own_s[index])
            devices.append(device)
        log.info("a sample of layers takes %s ms", ", ".join(f"{s * 1e3:.1f}" for s in times_s))
        return fit_on(
            devices, self._settings, plan.model.weights, plan.companions, times_s, self._room
        )

    def _posts(self, plan: LoadPlan, objection: Callable[[StageOffer], str | None]) -> list[Post]:
        c, settings, posts = plan.capacity, self._settings, []

        def too_small(index: int, offer: StageOffer) -> str | None:
            stage = c.stages[index]
            needed = stage_needs(settings, plan.model.weights, c, index, offer)
            if needed <= offer.hardware.free_bytes:
                return None
            return (
                f"layers {stage.first} to {stage.end - 1} need {-(-needed // MIB)} MiB, which it "
                "does not have free; restart the engine for another split"
            )

        for hop, own in enumerate(hops_of(c.stages)):
            index, stage = own.start, c.stages[own.start]
            if isinstance(stage.device, Remote) and stage.device.offer:
                layers = Layers(
                    *(stage.first, stage.end, c.pools.pages, c.pools.sliding_pages, c.pools.states),
                    *(settings.cache_type, c.expert_slots[index], settings.ctx_size),
                    drafts=plan.model.weights.model.draft is not None,
                )
                either = partial(_either, objection, partial(too_small, index))
                posts.append(Post(index, hop, layers, either, stage.device.offer))
        return posts


def _either(
    one: Callable[[StageOffer], str | None],
    other: Callable[[StageOffer], str | None],
    offer: StageOffer,
) -> str | None:
    return one(offer) or other(offer)


def _other_model(
    settings: EngineSettings, plan: LoadPlan, digest: str, offer: StageOffer
) -> str | None:
    if offer.weights != digest:
        quantize = f"--quantize {settings.quantize}" if settings.quantize else "no --quantize"
        return (
            f"it has other weights, {offer.model!r} ({offer.weights}), than the engine's "
            f"{plan.model.name!r} ({digest}); give it the same file with -m, and {quantize}"
            + f" and --pooling {settings.pooling}"
            * bool(settings.pooling)
        )
    if tuple(offer.adapters) != plan.capacity.config.adapters:
        return "it has other adapters than the engine; give both the same files with --lora"
    if offer.kernel_version != _core.KERNEL_VERSION:
        return "it computes with other kernels than the engine; run the same version of Bellpull"
    return None
