"""One of a host's models, and its engine while it is loaded."""

import asyncio
import gc
import logging
import math
from collections import Counter
from collections.abc import Awaitable, Callable

from bellpull.bus.base import Bus
from bellpull.engine.host.policy import Resident
from bellpull.engine.host.source import ModelSource
from bellpull.engine.loading.devices import Cpu
from bellpull.engine.loading.room import Room
from bellpull.engine.service import Engine
from bellpull.telemetry.tracing import Tracing
from bellpull_schemas import subjects
from bellpull_schemas.hosts import ModelState, Offer

log = logging.getLogger(__name__)


class HostedModel:
    def __init__(self, source: ModelSource, on_change: Callable[[], None]) -> None:
        self.source = source
        state: ModelState = "loading" if source.is_pinned else "unloaded"
        self.offer = Offer(source.name, state, source.is_pinned, adapters=source.adapters)
        self.engine: Engine | None = None
        self._now = asyncio.get_running_loop().time
        self._on_change = on_change
        self.changed_at = self._now()  # of its state
        self.wanted_at = -math.inf  # when a gateway last asked for it

    @property
    def state(self) -> ModelState:
        return self.offer.state

    def become(self, state: ModelState) -> None:
        self.offer.state, self.changed_at = state, self._now()
        self._on_change()

    def fail(self, problem: str, is_too_large: bool = False) -> None:
        log.error("%r cannot be served: %s", self.source.name, problem)
        self.offer.is_too_large = is_too_large
        self.become("failed")

    def load(self, room: Room, bus: Bus, tracing: Tracing) -> Awaitable[Engine]:
        """The weights begin to load at once, even before the result is awaited."""
        engine_id = subjects.new_id("engine")
        self.become("loading")
        loading = self.source.load(room, engine_id)

        async def serve() -> Engine:
            model, offer = await loading, self.offer
            self.engine = engine = Engine(bus, tracing, engine_id)
            engine.serve(model, self.source.store)
            held = model.footprint.total()
            offer.facts, offer.loads = model.facts, offer.loads + 1
            offer.memory_bytes, offer.gpu_bytes = held.total(), held.total() - held[Cpu.name]
            self.become("loaded")
            return engine

        return asyncio.ensure_future(serve())

    async def unload(self) -> None:
        """It finishes every sequence that it has, however long they take."""
        assert self.engine
        await self.engine.drain(math.inf)
        await self.engine.unload()
        self.forget_engine()
        log.info("unloaded %s", self.source.name)
        self.become("unloaded")

    def forget_engine(self) -> None:
        self.engine, offer = None, self.offer
        offer.memory_bytes = offer.gpu_bytes = 0
        offer.unloads += 1
        # An engine's parts refer to each other, and hold descriptors and a tokenizer. Python alone
        # would leave dozens of them to pile up.
        gc.collect()

    def untouched_bytes(self) -> Counter[str]:
        """What still looks free: the pages of its KV pool on the CPU, and scratch space on GPUs."""
        if self.engine is None:
            return Counter()
        instance = self.engine.instance
        pool, footprint = instance.scheduler.kv_cache.pool, instance.model.footprint
        unused = footprint.cache[Cpu.name] * (pool.size - pool.touched) // pool.size
        return Counter({Cpu.name: unused}) + footprint.scratch

    def as_resident(self) -> Resident:
        assert self.engine
        now, instance = self._now(), self.engine.instance
        unused_s = now - max(self.wanted_at, self.engine.placed_at)
        times = (now - self.changed_at, unused_s)
        states = (bool(instance.live), self.state == "unloading")
        return Resident(self.source.name, self.offer.memory_bytes, *times, *states)
