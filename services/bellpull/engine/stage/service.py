"""A stage on the bus: it offers its device, and runs the windows of the engine that takes it."""

import asyncio
import logging
from typing import NamedTuple, Protocol

from msgspec.structs import replace

from bellpull.bus.base import Bus, Headers, Ticker
from bellpull.bus.beacon import Beacon
from bellpull.bus.silence import Silence
from bellpull.engine.core_sharing import CoreSharing
from bellpull.engine.executor.base import Executor, WarmUp
from bellpull.engine.executor.clocks import Pauses
from bellpull.engine.executor.segment import Segment
from bellpull.engine.executor.watchdog import FATAL_TICKS, HANG_TICKS, Watchdog
from bellpull.engine.loading.loaded_model import Threads
from bellpull.errors import SetupError
from bellpull_schemas import stages as s
from bellpull_schemas import subjects
from bellpull_schemas.messages import TICK_S, Message
from bellpull_schemas.presence import Condition

ENGINE_SILENCE_TICKS = 12
# Its layers stay loaded for so long without an engine, for one that restarts or was cut off.
KEPT_TICKS = round(60 / TICK_S)
FREE_MEMORY_TICKS = 8  # how often its offer is brought up to date

log = logging.getLogger(__name__)


class LoadedLayers(NamedTuple):
    executor: Executor
    warm_up: WarmUp
    is_last: bool


class StageDevice(Protocol):
    threads: Threads | None
    loaded_share: float  # of the layers that it is loading

    def offer(self, stage: str, service: str) -> s.StageOffer:
        """With the memory that is free now."""

    def is_memory_short(self) -> bool: ...

    async def load(self, layers: s.Layers) -> LoadedLayers: ...


class _Held(NamedTuple):
    layers: s.Layers
    segment: Segment
    warm_up: WarmUp


class Stage:
    """It subscribes at once, and makes offers when it is given a device to `serve`."""

    def __init__(self, bus: Bus, service: str, stage_id: str | None = None) -> None:
        self.id = stage_id or subjects.new_id("stage")
        self._loop = asyncio.get_running_loop()
        self.failure: asyncio.Future[str] = self._loop.create_future()
        self._bus = bus
        self._service = service
        self._ticker: Ticker | None = None  # only while it serves
        self._cores = CoreSharing(bus, self.id)
        self._pauses = Pauses(self._loop.time())
        self._watchdog = Watchdog({"the stage": self._is_stuck})
        # A single matrix may take seconds to read, so loading has only the fatal limit.
        self._load_watchdog = Watchdog({"loading": self._is_load_stuck})
        self._loaded_share = 0.0
        self._assignment: s.Assignment | None = None  # the latest, even once it has run out
        self._engine = Silence[None](ENGINE_SILENCE_TICKS)  # it has one while that is heard
        self._held: _Held | None = None
        self._loading: asyncio.Task[None] | None = None
        self._free_ticks = 0
        self._progress = self._progress_at_tick = 0
        self._is_draining = False
        bus.subscribe(subjects.stage(self.id), self._receive)

    def serve(self, device: StageDevice) -> None:
        self._device = device
        self._offer = offer = device.offer(self.id, self._service)
        if device.threads:
            self._cores.start(device.threads)
        self._ticker = Ticker(self._tick)
        self._beacon = Beacon(self._bus, self.id, "stage", self._condition, offer.model)
        log.info("%s offers %s, for %s", self.id, offer.hardware.description, offer.model)

    @property
    def is_hung(self) -> bool:
        return self._watchdog.stuck_for(HANG_TICKS) is not None

    @property
    def _is_taken(self) -> bool:
        return None in self._engine

    def _condition(self) -> Condition:
        if self.is_hung:
            return Condition("hung", "it makes no progress")
        own = self._assignment
        work = f"it works for {own.engine}" if own and self._is_taken else "no engine uses it"
        return Condition("draining" if self._is_draining else "up", work)

    def _receive(self, message: Message, headers: Headers) -> None:
        if self._ticker is None:
            return
        match message:
            case s.Handoff() if segment := self._segment_for(message):
                self._cores.set_busy(True)
                segment.take(message, self._pauses.arrival(self._loop.time()))
            case s.StageMasks() if segment := self._segment_for(message):
                segment.take_masks(message.masks)
            case s.Assignment():
                self._answer(message, self._accept(message))
            case s.Release(engine, epoch) if (own := self._assignment) and self._is_taken:
                if engine == own.engine and epoch >= own.epoch:
                    self._engine.forget(None)
                    log.info("%s is free: %s has let it go", self.id, engine)
            case s.OfferRefusal(engine, reason):
                log.warning("%s does not take %s: %s", engine, self.id, reason)

    def _segment_for(self, message: s.Handoff | s.StageMasks) -> Segment | None:
        own, held = self._assignment, self._held
        if own and held and (own.engine, own.epoch) == (message.engine, message.epoch):
            return held.segment if held.layers == own.layers else None
        return None

    def _accept(self, given: s.Assignment) -> bool:
        own = self._assignment
        is_same_engine = own is not None and own.engine == given.engine
        if self._is_taken and not is_same_engine:
            return False
        self._engine.heard(None)
        self._free_ticks = 0
        if not own or not is_same_engine or given.epoch > own.epoch:
            self._assignment = given
            if self._held:
                self._held.segment.start_over()
        if not self._loading and not self._has_its_layers:
            self._loading = asyncio.create_task(self._load())
        return True

    @property
    def _has_its_layers(self) -> bool:
        own, held = self._assignment, self._held
        return own is not None and held is not None and held.layers == own.layers

    def _answer(self, given: s.Assignment, is_accepted: bool) -> None:
        status = s.StageStatus(self.id, given.epoch, "loading", given.sent, self._loop.time())
        if not is_accepted:
            status.state = "taken"
        elif self.is_hung:
            status.state, status.error = "failed", "it is hung"
        elif self._held and self._has_its_layers:
            status.state, status.warm_up = "ready", self._held.warm_up
        status.progress, status.is_draining = self._progress, self._is_draining
        status.is_memory_short = self._device.is_memory_short()
        self._bus.publish(subjects.stage(given.engine), status)

    async def _load(self) -> None:
        try:
            while (own := self._assignment) and not self._has_its_layers:
                while self._held and self._held.segment.has_windows:
                    await asyncio.sleep(TICK_S)  # or closing it would block this loop
                self._unload()
                layers = own.layers
                log.info("loading layers %d to %d for %s", layers.first, layers.end - 1, own.engine)
                executor, warm_up, is_last = await self._device.load(layers)
                segment = Segment(executor, is_last, self._pass_on, lambda f: self._fail(f.message))
                self._held = _Held(layers, segment, warm_up)
                log.info("%s holds layers %d to %d", self.id, layers.first, layers.end - 1)
        except SetupError as error:
            self._fail(str(error))
        except Exception as error:  # or it would say for ever that it is loading
            log.exception("%s cannot load its layers", self.id)
            self._fail(repr(error))
        self._loading = None

    def _unload(self) -> None:
        if self._held:
            self._held.segment.executor.close()
            self._held = None

    def _pass_on(self, handoff: s.Handoff) -> None:
        self._progress += 1
        if self._assignment and self._ticker:
            self._bus.publish(subjects.stage(self._assignment.next), handoff)

    def _is_stuck(self) -> bool:
        return self._held is not None and self._held.segment.executor.is_stuck()

    def _is_load_stuck(self) -> bool:
        before, self._loaded_share = self._loaded_share, self._device.loaded_share
        return self._loading is not None and self._held is None and before == self._loaded_share

    def _tick(self) -> None:
        self._pauses.tick(self._loop.time())
        self._cores.tick()
        self._watchdog.tick()
        self._load_watchdog.tick()
        has_windows = self._held is not None and self._held.segment.has_windows
        self._cores.set_busy(has_windows or self._progress != self._progress_at_tick)
        self._progress += has_windows and not self._watchdog.stuck_for(1)
        self._progress_at_tick = self._progress
        if self._engine.tick():
            log.warning("%s is free: its engine has gone silent", self.id)
        if any(each.stuck_for(FATAL_TICKS) for each in (self._watchdog, self._load_watchdog)):
            self._fail(f"it has made no progress for {FATAL_TICKS * TICK_S:g} s")
        elif not self._is_taken and not self._is_draining and not self._watchdog.stuck_for(1):
            self._make_offer(has_windows)

    def _make_offer(self, has_windows: bool) -> None:
        self._free_ticks += 1
        if self._free_ticks >= KEPT_TICKS and not has_windows and not self._loading:
            self._unload()
        # While it holds layers, the memory that counts is what was free before them.
        if not self._held and not self._loading and self._free_ticks % FREE_MEMORY_TICKS == 0:
            self._offer = self._device.offer(self.id, self._service)
        loaded = self._held.layers if self._held else None
        self._bus.publish(subjects.STAGES, replace(self._offer, loaded=loaded))

    async def drain(self, timeout_s: float) -> None:
        """Its engine lets it go once it has found another stage, or has no work."""
        self._is_draining = True
        deadline = self._loop.time() + timeout_s
        while self._is_taken and self._ticker and self._loop.time() < deadline:
            await asyncio.sleep(0.05)

    def _fail(self, error: str) -> None:
        if not self.failure.done():
            self.failure.set_result(error)
        self.close(error)

    def close(self, error: str = "it has shut down") -> None:
        if self._ticker is None:
            return
        self._ticker.stop()
        self._ticker = None
        self._beacon.close("failed" if self.failure.done() else "stopped")
        if self._loading:
            self._loading.cancel()
        if (own := self._assignment) and self._is_taken:
            status = s.StageStatus(self.id, own.epoch, "failed", error=error)
            self._bus.publish(subjects.stage(own.engine), status)
        self._cores.set_busy(False)
        if not self._watchdog.stuck_for(2):  # closing a stuck pipeline would wait for ever
            self._unload()
