"""The host on the bus: it says which models it has, and loads and unloads them."""

import asyncio
import contextlib
import gc
import logging
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

from bellpull.bus.base import Bus, Headers, Ticker
from bellpull.bus.beacon import Beacon
from bellpull.engine.host.hosted import HostedModel
from bellpull.engine.host.policy import Resident, decide, least_recently_used
from bellpull.engine.host.source import ModelSource, Need
from bellpull.engine.loading import machine
from bellpull.engine.loading.room import ALONE, Room
from bellpull.errors import SetupError
from bellpull.telemetry.tracing import Tracing
from bellpull_schemas import subjects
from bellpull_schemas.hosts import HostStatus, LoadRequest, UnloadRequest
from bellpull_schemas.messages import TICK_S, Message
from bellpull_schemas.presence import Condition

CONNECT_WAIT_S = 1.0  # a mistyped path fails before the bus is connected
SCAN_S = 2.0
WANTED_S = 3.0  # without a LoadRequest for so long, a model's clients have left
RETRY_S = 10.0  # after a failed load
SIZE_UP_S = 5.0  # a model that waits looks this often for memory that other programs have freed
ON_DEMAND_SHARERS = 2

Scan = Callable[[], Awaitable[list[ModelSource]]]  # the models that a folder has now

log = logging.getLogger(__name__)


class Host:
    def __init__(
        self,
        bus: Bus,
        tracing: Tracing,
        sources: list[ModelSource],
        scan: Scan | None = None,
        most_residents: int = 0,  # of the models that load on demand; 0 for no limit
    ) -> None:
        self.id = subjects.new_id("host")
        self.is_starting = True
        self._bus = bus
        self._tracing = tracing
        self._scan = scan
        self._most_residents = most_residents
        self._now = asyncio.get_running_loop().time
        self._models = {source.name: HostedModel(source, self._on_change) for source in sources}
        self._given = frozenset(self._models)
        self._pinned = [model for model in self._models.values() if model.source.is_pinned]
        self._has_on_demand = scan is not None or len(self._pinned) < len(sources)
        self._needs: dict[HostedModel, tuple[Need, float]] = {}  # with the time of each
        self._tasks: set[asyncio.Task[None]] = set()
        self._has_news = asyncio.Event()
        self._is_draining = False
        self._error = ""
        self._only: Awaitable[object] | None = None
        if len(self._pinned) == 1 and not self._has_on_demand:
            # Its weights load while Python is still importing the other services.
            self._only = self._pinned[0].load(ALONE, bus, tracing)
        bus.subscribe(subjects.host(self.id), self._receive)
        self._ticker = Ticker(self._publish)
        self._beacon = Beacon(bus, self.id, "host", self._condition)

    @property
    def is_halted(self) -> bool:
        return any(model.engine and model.engine.is_halted for model in self._models.values())

    def _condition(self) -> Condition:
        return Condition(
            "draining" if self._is_draining else "starting" if self.is_starting else "up"
        )

    def _publish(self) -> None:
        models = () if self._is_draining else self._models.values()
        status = HostStatus(self.id, [model.offer for model in models], self.is_starting)
        status.error = self._error
        if self.is_starting:
            status.waits_for = "".join(m.source.waits_for() for m in self._pinned if not m.engine)
        if self._has_on_demand:
            with contextlib.suppress(OSError):  # no descriptor is free
                status.free_bytes = machine.free_memory()
        self._bus.publish(subjects.HOSTS, status)

    def _on_change(self) -> None:
        self._publish()
        self._has_news.set()

    def _receive(self, message: Message, headers: Headers) -> None:
        if not isinstance(message, LoadRequest | UnloadRequest) or self._is_draining:
            return
        model = self._models.get(message.model)
        if model is None or model.source.is_pinned:
            return
        if isinstance(message, LoadRequest):
            model.wanted_at = self._now()
            if model.state == "unloaded":
                model.become("waiting")
        elif model.state == "loaded":
            self._unload(model, "that was asked for")

    async def run(self) -> None:
        """Raises SetupError if a pinned model cannot be loaded, or once its engine fails."""
        try:
            await (self._only or self._start())
        except SetupError as error:
            await self._say_why(error)
            raise
        self.is_starting = False
        self._publish()
        gc.freeze()  # or each full collection would walk all the imported modules, mid-stream
        failures = [model.engine.failure for model in self._pinned if model.engine]
        loops = [self._spawn(self._serve_demands())] if self._has_on_demand else []
        loops += [self._spawn(self._follow_folder())] if self._scan else []
        ended, _ = await asyncio.wait([*failures, *loops], return_when=asyncio.FIRST_COMPLETED)
        raise SetupError(f"the engine failed: {ended.pop().result()}")

    async def _start(self) -> None:
        """Every pinned model is checked before any is downloaded, and each leaves the rest room."""
        later = [(model, await self._size_up(model, ALONE)) for model in self._pinned]
        for model in self._models.values():
            assert model.source.read_facts
            model.offer.facts = await model.source.read_facts()
        while later:
            model, _ = later.pop(0)
            reserved = sum((need.footprint.weights for _, need in later), self._untouched())
            generating = [m for m, _ in later if m.offer.facts and m.offer.facts.task == "generate"]
            room = Room(reserved, 1 + len(generating) + self._has_on_demand)
            await model.load(room, self._bus, self._tracing)
        await self._read_folder()

    async def _say_why(self, error: SetupError) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(CONNECT_WAIT_S):
                while not self._bus.is_connected:
                    await asyncio.sleep(0.01)
        self._error = str(error)
        self._ticker.stop()
        self._publish()
        self._beacon.close("failed")

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[Any]:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
        return task

    def _untouched(self) -> Counter[str]:
        return sum((model.untouched_bytes() for model in self._models.values()), Counter())

    @staticmethod
    async def _size_up(model: HostedModel, room: Room) -> Need:
        assert model.source.size_up
        return await model.source.size_up(room)

    async def _follow_folder(self) -> None:
        said = ""
        while True:
            await asyncio.sleep(SCAN_S)
            try:
                await self._read_folder()
            except SetupError as error:
                if str(error) != said:
                    log.warning("the list of models stays as it was: %s", said := str(error))

    async def _read_folder(self) -> None:
        """A model that is in use stays as it is, whatever becomes of its files."""
        found = {source.name: source for source in await self._scan()} if self._scan else {}
        for name, model in list(self._models.items()):
            has_changed = name not in found or found[name].version != model.source.version
            if name not in self._given and has_changed and model.state in ("unloaded", "failed"):
                del self._models[name]
        for source in found.values():
            if source.name not in self._models and source.read_facts:
                model = HostedModel(source, self._on_change)
                try:
                    model.offer.facts = await source.read_facts()
                except SetupError as error:
                    model.fail(str(error))
                self._models[source.name] = model

    def _residents(self) -> list[Resident]:
        loaded = (m for m in self._models.values() if m.engine and not m.source.is_pinned)
        return [model.as_resident() for model in loaded]

    async def _serve_demands(self) -> None:
        """One model loads at a time, so each is planned from the memory that is really left."""
        while True:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._has_news.wait(), TICK_S)
            self._has_news.clear()
            self._tidy()
            waiting = [model for model in self._models.values() if model.state == "waiting"]
            for model in sorted(waiting, key=lambda model: model.changed_at):
                try:
                    await self._attend_to(model)
                except SetupError as error:
                    model.fail(str(error))
                except Exception as error:  # one model's files must not end the others' streams
                    log.exception("%r could not be loaded", model.source.name)
                    model.fail(repr(error))
                if self._has_news.is_set():
                    break  # what has changed goes first to the one that has waited longest

    def _tidy(self) -> None:
        now = self._now()
        for model in self._models.values():
            engine = None if model.source.is_pinned else model.engine
            if engine and engine.failure.done() and model.state == "loaded":
                model.forget_engine()
                model.fail(engine.failure.result())
            elif (
                model.state == "waiting" and (self._is_draining or now - model.wanted_at > WANTED_S)
            ) or (
                model.state == "failed" and model.offer.facts and now - model.changed_at > RETRY_S
            ):
                model.become("unloaded")
        # The one that was used last stays, or a model that fills the machine would never rest.
        residents = sorted(self._residents(), key=lambda resident: resident.unused_s)
        idle = [resident for resident in residents[1:] if resident.is_idle]
        if idle and machine.is_memory_short() and not any(r.is_unloading for r in residents):
            self._unload(self._models[least_recently_used(idle)], "memory is short")

    async def _attend_to(self, model: HostedModel) -> None:
        room = Room(self._untouched(), ON_DEMAND_SHARERS)
        need, since = self._needs.get(model, (None, 0.0))
        if need is None or self._now() - since > SIZE_UP_S:
            need = await self._size_up(model, room)
            self._needs[model] = (need, self._now())
        waited_s = self._now() - model.changed_at
        action, resident = decide(need, self._residents(), self._most_residents, waited_s)
        if action == "load":
            self._needs.clear()
            await model.load(room, self._bus, self._tracing)
        elif action == "refuse":
            del self._needs[model]
            model.fail(str(need.problem), is_too_large=True)
        elif action == "unload":
            leaving = self._models[resident]
            is_idle = leaving.as_resident().is_idle
            unloading = self._unload(leaving, f"{model.source.name} needs its place")
            if is_idle:  # or the next would be unloaded too, before this one's memory shows
                await asyncio.wait([unloading], timeout=SIZE_UP_S)

    def _unload(self, model: HostedModel, reason: str) -> asyncio.Task[None]:
        async def unload() -> None:
            await model.unload()
            self._needs.clear()

        log.info("unloading %s, because %s", model.source.name, reason)
        model.become("unloading")
        return self._spawn(unload())

    async def drain(self, timeout_s: float) -> None:
        self._is_draining = True
        engines = [model.engine for model in self._models.values() if model.engine]
        await asyncio.gather(*(engine.drain(timeout_s) for engine in engines))

    def close(self) -> None:
        self._ticker.stop()
        self._beacon.close()
        for task in self._tasks:
            task.cancel()
        for model in self._models.values():
            if model.engine:
                model.engine.close()
        if not self._error:
            self._bus.publish(subjects.HOSTS, HostStatus(self.id, []))
