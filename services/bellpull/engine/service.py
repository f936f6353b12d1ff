"""The engine on the bus: it takes placements, and publishes tokens, snapshots and its status."""

import asyncio
import logging
import time
from collections.abc import Collection

from bellpull.bus.base import Bus, Headers, Ticker
from bellpull.bus.beacon import Beacon
from bellpull.bus.cards import cut_card
from bellpull.bus.gateways import GatewayWatch
from bellpull.engine.core_sharing import CoreSharing
from bellpull.engine.executor.watchdog import FATAL_TICKS, HANG_TICKS
from bellpull.engine.instance import Instance, StepOutput
from bellpull.engine.loading.loaded_model import LoadedModel
from bellpull.engine.outbox import Outbox
from bellpull.engine.snapshots import Snapshots
from bellpull.engine.store.base import Store
from bellpull.telemetry.stalls import Cause
from bellpull.telemetry.tracing import Tracing
from bellpull_schemas import messages as m
from bellpull_schemas import subjects
from bellpull_schemas.cards import CardRequest
from bellpull_schemas.pages import PAGE_TOKENS
from bellpull_schemas.presence import Condition, OwnState
from bellpull_schemas.reports import ReportRequest
from bellpull_schemas.window import WindowResult

log = logging.getLogger(__name__)


class Engine:
    """It subscribes at once, and announces itself when it is given a model to `serve`."""

    def __init__(self, bus: Bus, tracing: Tracing, engine_id: str | None = None) -> None:
        self.id = engine_id or subjects.new_id("engine")
        self._loop = asyncio.get_running_loop()
        self.failure: asyncio.Future[str] = self._loop.create_future()
        self.placed_at = self._loop.time()  # of its latest placement
        self._bus = bus
        self._tracing = tracing
        self._ticker: Ticker | None = None  # only while it serves
        self._gateways = GatewayWatch(bus, self._drop)
        self._cores = CoreSharing(bus, self.id)
        self._reporting: set[asyncio.Task[None]] = set()
        self._is_step_due = False
        self._hung_part: str | None = None
        self._has_evicted = False  # whether a placement has ever taken a busy slot
        bus.subscribe(subjects.engine(self.id), self._receive)

    def serve(self, model: LoadedModel, store: Store | None = None) -> None:
        config, kv_tokens = model.config, model.pools.pages * PAGE_TOKENS
        self._status = m.EngineStatus(
            *(self.id, model.name, model.card.digest, model.card.token_ids, model.fingerprint),
            *(model.context, kv_tokens, config.slots, config.groups, config.stages),
            started=time.time(),
            adapters=model.adapters,
        )
        self._card_pieces = cut_card(model.card)
        self.instance = Instance(model, self._status, self._tracing, self._step_soon, store)
        self._outbox = Outbox(self._bus, self._status, self.instance.recorder)
        self._snapshots = Snapshots(self._bus, self._status, self.instance)
        if model.threads:
            self._cores.start(model.threads)
        model.executor.start(self._step)
        if model.remote:
            model.remote.executor.on_outage = self._note_outage
            model.remote.executor.has_work = lambda: self.instance.has_work
        self._ticker = Ticker(self._tick)
        self._beacon = Beacon(self._bus, self.id, "engine", self._condition, model.name)
        log.info("%s is ready, with the fingerprint %s", self.id, model.fingerprint)

    def _condition(self) -> Condition:
        if self._hung_part:
            return Condition("hung", f"{self._hung_part} makes no progress")
        if (remote := self.instance.model.remote) and (lacking := remote.executor.waits_for):
            return Condition("lacks_stage", f"it waits for {lacking}", remote.executor.lost_stage)
        return Condition("draining" if self._status.draining else "up")

    def _receive(self, message: m.Message, headers: Headers) -> None:
        if self._ticker is None:
            return
        match message:
            case m.Placement():
                self._place(message, headers)
            case m.Probe():
                self._snapshots.publish(message)
            case m.Resync():
                self._snapshots.start_over()
            case m.TilePixels(digest, pixels) if self.instance.encoder_queue:
                self.instance.encoder_queue.take_pixels(digest, pixels)
            case CardRequest(gateway, piece) if piece < len(self._card_pieces):
                self._bus.publish(subjects.cards(gateway), self._card_pieces[piece])
            case ReportRequest():
                task = asyncio.create_task(self._report(message))
                self._reporting.add(task)
                task.add_done_callback(self._reporting.discard)

    async def _report(self, request: ReportRequest) -> None:
        report = await self.instance.recorder.report(request)
        self._bus.publish(subjects.gateway(request.gateway), report)

    def _place(self, placement: m.Placement, headers: Headers) -> None:
        submit, bookings, instance = placement.submit, placement.bookings, self.instance
        if any((submit.gateway, attempt.id) in instance.live for attempt in submit.attempts):
            return  # a duplicate
        if not len({booking.slot for booking in bookings}) == len(bookings) == len(submit.attempts):
            log.warning("dropped a placement: it needs one slot for each attempt")
            return
        is_honoured = all(instance.scheduler.slots.honours(b, submit.spare) for b in bookings)
        # A draining engine takes only replies that have begun, and so need these very weights.
        is_closed = self._status.halted or (self._status.draining and not submit.weights)
        if is_closed or not is_honoured:
            self._bus.publish(subjects.ALLOCATOR, m.Refusal(self.id, placement), headers)
            self._snapshots.publish()
            return
        self._gateways.expect(submit.gateway)
        self.placed_at = self._loop.time()
        self._has_evicted |= any(booking.evicts for booking in bookings)
        self._cores.set_busy(True)
        for attempt, booking in zip(submit.attempts, bookings, strict=True):
            self._outbox.mention(instance.add(submit, attempt, booking.slot, headers))
        self._step()
        self._outbox.flush()

    def _drop(self, gateway: str, attempts: Collection[int] | None) -> None:
        """Ends these attempts of a gateway, or with None all of them."""
        if self._ticker is None:
            return
        own = (s for s in self.instance.scheduler.sequences if s.submit.gateway == gateway)
        if dropped := [s for s in own if attempts is None or s.attempt.id in attempts]:
            self.instance.cancel(dropped)
            self._step()

    def _step_soon(self) -> None:
        if not self._is_step_due:
            self._is_step_due = True
            self._loop.call_soon(self._step)

    def _step(self, results: Collection[WindowResult] = ()) -> None:
        self._is_step_due = False
        if self._ticker is None:
            return
        if failure := next((result.error for result in results if result.error), None):
            log.error("%s stops: %s", self.id, failure.message)
            self._give_up(failure.message)
            return
        try:
            self._publish(self.instance.step(list(results)))
        except Exception as error:
            # A scheduler that broke off half-way would keep its streams waiting for ever.
            log.exception("%s stops", self.id)
            self._give_up(str(error))

    def _publish(self, output: StepOutput) -> None:
        # Before the frames, so that a slot is known to be free when its client comes back.
        self._snapshots.publish_if_slots_changed()
        self._outbox.send(output.finished, output.records)
        if output.records:
            self._cores.set_busy(bool(self.instance.live))
        for sequence, digest in output.wanted_tiles:
            request = m.TileRequest(self.id, sequence.attempt.id, digest)
            self._bus.publish(subjects.gateway(sequence.submit.gateway), request)

    def _tick(self) -> None:
        self._gateways.tick()
        self._cores.tick()
        self.instance.tick()
        if part := self.instance.watchdog.stuck_for(FATAL_TICKS):
            self._give_up(f"{part} has made no progress for {FATAL_TICKS * m.TICK_S:g} s")
        if self._ticker:
            self._note_hang(self.instance.watchdog.stuck_for(HANG_TICKS))
            self._announce()

    def _announce(self) -> None:
        self._update_halted()
        self._snapshots.publish_with_progress()
        self._bus.publish(subjects.STATUS, self._status)
        for sequence in () if self._status.halted else self.instance.live.values():
            self._outbox.mention(sequence)
        self._outbox.flush()

    def _note_hang(self, part: str | None) -> None:
        was_hung, self._hung_part = self._hung_part, part
        self._update_halted()
        if was_hung and not part:
            log.warning("%s works again", self.id)
        elif part and not was_hung:
            log.warning("%s is hung: %s makes no progress; its streams move on", self.id, part)
            self._snapshots.publish()  # or the allocator would send them straight back
            self._beacon.publish()
            self.instance.recorder.note_outage(Cause.ENGINE_HUNG, self.id, HANG_TICKS * m.TICK_S)
            self.instance.cancel(self.instance.scheduler.sequences)
            # Their full records may have to wait for the window that hangs, so these go first.
            ended = self.instance.scheduler.ended
            records = [(s, m.Record(s.finish, error=s.error)) for s in ended if s.finish]
            self._outbox.send([], records)
            self._cores.set_busy(False)

    def _update_halted(self) -> None:
        remote, status = self.instance.model.remote, self._status
        status.waits_for = remote.executor.waits_for if remote else ""
        status.halted = bool(self._hung_part or status.waits_for)

    def _note_outage(self, has_begun: bool) -> None:
        """A lost stage is a lost engine: gateways submit its sequences again, here or elsewhere."""
        if self._ticker is None:
            return
        self._update_halted()
        self._beacon.publish()
        if has_begun:
            log.warning("%s has lost its KV cache; its streams move on, or wait", self.id)
            self._snapshots.publish()  # or the allocator would send them straight back
            self.instance.recorder.note_outage(Cause.STAGE_LOST, self._condition().lost_stage)
            self._outbox.send([], self.instance.stop())
            self._cores.set_busy(False)
        else:
            self.instance.follow_stages()
            log.info("%s serves again, with the fingerprint %s", self.id, self._status.fingerprint)
        self._announce()

    @property
    def is_hung(self) -> bool:
        return self._ticker is not None and self._hung_part is not None

    @property
    def is_halted(self) -> bool:
        """It is hung, or waits for a stage."""
        return self._ticker is not None and self._status.halted

    async def drain(self, timeout_s: float) -> None:
        """Takes no more work, and waits for its own. What is left then moves to other engines."""
        if self._ticker is None:
            return
        self._status.draining = True
        self.instance.cancel(s for s in self.instance.scheduler.sequences if s.submit.spare)
        self._step()
        self._announce()
        now, live = self._loop.time, self.instance.live
        # A sequence that has yielded its slot may have no other engine to come back to.
        linger_s = 2 * m.TICK_S if self._has_evicted else 0.0
        deadline, idle_at = now() + timeout_s, now() + linger_s
        while now() < deadline and not self._status.halted:
            if now() >= idle_at and not self.instance.has_work:
                return
            if live:
                idle_at = now() + linger_s
            await asyncio.sleep(0.05)

    def _give_up(self, error: str) -> None:
        if not self.failure.done():
            self.failure.set_result(error)
        self.close("failed")

    def _stop(self, last_state: OwnState) -> bool:
        """Leaves the bus. Returns whether it was serving."""
        was_serving = self._ticker is not None
        if self._ticker:
            self._status.draining = self._status.halted = True
            self._ticker.stop()
            self._ticker = None
            self._beacon.close(last_state)
            self._snapshots.publish()
            self._bus.publish(subjects.STATUS, self._status)
            self._outbox.send([], self.instance.stop())
            self._outbox.flush()
        self._cores.close()
        self._gateways.close()
        self._bus.unsubscribe(subjects.engine(self.id), self._receive)
        return was_serving

    def close(self, last_state: OwnState = "stopped") -> None:
        if self._stop(last_state):
            self.instance.close()

    async def unload(self) -> None:
        """As `close`, but other engines' streams do not wait while its memory is given back."""
        if self._stop("unloaded"):
            if not self.instance.watchdog.stuck_for(2):
                await asyncio.to_thread(self.instance.model.free)
            self.instance.close()
