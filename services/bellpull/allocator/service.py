"""The allocator: queues requests and places their sequences. All of its state is soft."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Callable

from msgspec.structs import replace

from bellpull.allocator.engines import EngineView
from bellpull.allocator.policy import (
    MIN_HELD_TOKENS,
    SlotPolicy,
    longest_prefix,
    pick_engine,
    pick_slot,
    worth_waiting,
)
from bellpull.allocator.queue import FairQueue, Waiting
from bellpull.bus.base import Bus, Headers, Ticker
from bellpull.bus.gateways import GatewayWatch
from bellpull.telemetry import names
from bellpull.telemetry.tracing import Tracing
from bellpull_schemas import messages as m
from bellpull_schemas import subjects

# Sooner than a gateway gives up on an attempt, so that the next one goes elsewhere.
ENGINE_SILENCE_TICKS = 4

log = logging.getLogger(__name__)

ModelKey = tuple[str, str]  # its name, and what its token ids stand for
QueueKey = tuple[ModelKey, bool]  # and whether the queue is the one for spare sequences


class Allocator:
    def __init__(self, bus: Bus, tracing: Tracing, policy: SlotPolicy, max_queue: int) -> None:
        self._bus = bus
        self._tracing = tracing
        self._now = asyncio.get_running_loop().time
        self._policy = policy
        self._max_queue = max_queue
        self._engines: dict[str, EngineView] = {}
        self._by_model: dict[ModelKey, list[EngineView]] = {}
        self._queues: defaultdict[QueueKey, FairQueue] = defaultdict(FairQueue)
        self._gateways = GatewayWatch(bus, self._drop)
        bus.subscribe(subjects.ALLOCATOR, self._receive)
        self._ticker = Ticker(self._tick)

    def close(self) -> None:
        self._ticker.stop()

    def _receive(self, message: m.Message, headers: Headers) -> None:
        match message:
            case m.Submit():
                self._enqueue(message, headers, any(a.generated for a in message.attempts))
            case m.Snapshot():
                self._update(message)
            case m.Refusal(engine, placement):
                if view := self._engines.get(engine):
                    for booking in placement.bookings:
                        view.forget(booking)
                self._enqueue(replace(placement.submit, admitted=True), headers, goes_first=True)

    def _enqueue(self, submit: m.Submit, headers: Headers, goes_first: bool) -> None:
        """What somebody is reading already goes first, and so does what had its turn."""
        if not submit.attempts:
            return
        key = (submit.model, submit.token_ids)
        queue = self._queues[key, submit.spare]
        self._gateways.expect(submit.gateway)
        asked = len(submit.attempts)
        span = self._tracing.start_under(headers, "queue", {})
        waiting = Waiting(submit, headers, span, self._now())
        queue.add(waiting, goes_first)
        self._serve(key)
        left = [attempt.id for attempt in submit.attempts]
        if not left:
            return
        to_gateway = subjects.gateway(submit.gateway)
        # The bound is per tenant, so that one key's flood refuses no other key.
        too_many = queue.length_of(submit.tenant) > self._max_queue
        if too_many and len(left) == asked and not submit.admitted:
            self._leave(queue, waiting)
            self._bus.publish(to_gateway, m.Rejected(left, self._max_queue))
        else:
            self._bus.publish(to_gateway, m.Queued(left))

    def _leave(self, queue: FairQueue, waiting: Waiting) -> None:
        queue.remove(waiting)
        waiting.span.end()

    def _update(self, snapshot: m.Snapshot) -> None:
        status = snapshot.status
        if len(snapshot.slots) != status.slots or status.slots % status.groups:
            log.warning("dropped a snapshot of %s: its slots and groups disagree", status.engine)
            return
        if status.engine not in self._engines:
            self._engines[status.engine] = view = EngineView(snapshot)
            self._by_model.setdefault((status.model, status.token_ids), []).append(view)
            log.info(
                "%s serves %r: %d slots, %d groups, %d stages",
                *(status.engine, status.model, status.slots, status.groups, status.stages),
            )
        self._engines[status.engine].apply(snapshot)
        self._serve((status.model, status.token_ids))

    def _drop(self, gateway: str, given_up: Callable[[int], bool]) -> None:
        for queue in self._queues.values():
            for waiting in [w for w in queue if w.submit.gateway == gateway]:
                waiting.submit.attempts = [a for a in waiting.submit.attempts if not given_up(a.id)]
                if not waiting.submit.attempts:
                    self._leave(queue, waiting)

    def _serve(self, key: ModelKey) -> None:
        """Spare sequences get only the free slots that nobody else takes."""
        everyone = self._by_model.get(key, [])
        for is_spare in (False, True):
            queue = self._queues.get((key, is_spare))
            while queue and (roomy := [view for view in everyone if view.takes(is_spare)]):
                ahead: defaultdict[EngineView, int] = defaultdict(int)
                waiting = next((w for w in queue if not self._holds_out(w, everyone, ahead)), None)
                if waiting is None:
                    break
                self._place(waiting, roomy)
                if not waiting.submit.attempts:
                    self._leave(queue, waiting)
                queue.end_turn(waiting.submit.tenant)

    def _holds_out(
        self, waiting: Waiting, engines: list[EngineView], ahead: defaultdict[EngineView, int]
    ) -> bool:
        """Whether it lets others pass, to wait for the full engine that has its prefix.

        The time already waited counts, so a wrong estimate costs no more than the prefix saves.
        """
        hashes, is_spare = waiting.submit.page_hashes, waiting.submit.spare
        held, holders = longest_prefix(engines, hashes, MIN_HELD_TOKENS)
        holders = [view for view in holders if not view.status.draining]
        if not holders or any(view.takes(is_spare) for view in holders):
            return False
        holder = min(holders, key=lambda view: (ahead[view] + 1) * view.free_in_s)
        gain = held - longest_prefix([view for view in engines if view.takes(is_spare)], hashes)[0]
        wait_s = self._now() - waiting.since + (ahead[holder] + 1) * holder.free_in_s
        if not worth_waiting(gain, holder.prompt_token_s, wait_s):
            return False
        ahead[holder] += 1
        return True

    def _place(self, waiting: Waiting, engines: list[EngineView]) -> None:
        """Puts as many of the attempts as fit on one engine, where they share the prompt."""
        submit = waiting.submit
        view, engine_rule = pick_engine(engines, submit.page_hashes, submit.fingerprint)
        status = view.status
        to_engine = subjects.engine(status.engine)
        bookings: list[m.Booking] = []
        while view.takes(submit.spare) and len(bookings) < len(submit.attempts):
            slot, slot_rule = pick_slot(view.slots, status.groups, self._policy)
            bookings.append(view.book(slot))
            group = slot * status.groups // status.slots
            rule = f"engine: {engine_rule}; slot: {slot_rule}"
            log.info(
                "%s: %s, slot %d, group %d (%s)", submit.request, status.engine, slot, group, rule
            )
            attributes: dict[str, str | int] = {
                names.DESTINATION: to_engine,
                names.ENGINE: status.engine,
                names.SLOT: slot,
                names.GROUP: group,
                names.RULE: rule,
            }
            self._tracing.start_under(waiting.headers, "placement", attributes).end()
        placed = replace(submit, attempts=submit.attempts[: len(bookings)])
        submit.attempts = submit.attempts[len(bookings) :]
        self._bus.publish(to_engine, m.Placement(placed, bookings), waiting.headers)

    def _tick(self) -> None:
        self._bus.publish(subjects.STATUS, m.AllocatorStatus())
        for engine, view in list(self._engines.items()):
            view.tick()
            if view.silent_ticks > ENGINE_SILENCE_TICKS:
                log.info("%s is gone", engine)
                del self._engines[engine]
                self._by_model[view.status.model, view.status.token_ids].remove(view)
            elif not view.in_sync:
                self._bus.publish(subjects.engine(engine), m.Resync())
        self._gateways.tick()
        queued: defaultdict[str, list[int]] = defaultdict(list)
        for key, queue in list(self._queues.items()):
            for waiting in queue:
                queued[waiting.submit.gateway] += [a.id for a in waiting.submit.attempts]
            if not queue:
                del self._queues[key]
        for gateway, attempts in queued.items():
            self._bus.publish(subjects.gateway(gateway), m.Queued(attempts))
