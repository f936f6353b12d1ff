"""The allocator: queues requests and places their sequences. All of its state is soft."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Collection

from msgspec.structs import replace

from bellpull.allocator.engines import EngineView, Replicas
from bellpull.allocator.news import QueueAnnouncer
from bellpull.allocator.placing import Assignment, Placer
from bellpull.allocator.policy import SlotPolicy
from bellpull.allocator.queue import FairQueue, Waiting
from bellpull.allocator.shares import Holder
from bellpull.bus.base import Bus, Headers, Ticker
from bellpull.bus.beacon import Beacon
from bellpull.bus.gateways import GatewayWatch
from bellpull.bus.silence import Silence
from bellpull.telemetry import names
from bellpull.telemetry.tracing import Tracing
from bellpull_schemas import messages as m
from bellpull_schemas import subjects
from bellpull_schemas.groups import group_of
from bellpull_schemas.pages import short_id

# Less than a gateway waits for a silent engine, so that its next attempt goes elsewhere.
ENGINE_SILENCE_TICKS = 4
# An owner's queue takes this many sequences for each request of --max-queue.
SEQUENCES_PER_REQUEST = 8

log = logging.getLogger(__name__)

ModelKey = tuple[str, str]  # a model's name, and the digest of its token ids
QueueKey = tuple[ModelKey, bool]  # and whether the queue is the one for spare sequences


class Allocator:
    def __init__(self, bus: Bus, tracing: Tracing, policy: SlotPolicy, max_queue: int) -> None:
        self._id = subjects.new_id("allocator")
        self._bus = bus
        self._tracing = tracing
        self._now = asyncio.get_running_loop().time
        self._max_queue = max_queue
        self._engines: dict[str, EngineView] = {}
        self._silence = Silence[str](ENGINE_SILENCE_TICKS)
        self._replicas: defaultdict[ModelKey, Replicas] = defaultdict(Replicas)
        self._queues: defaultdict[QueueKey, FairQueue] = defaultdict(FairQueue)
        self._placer = Placer(policy, self._replicas.values())
        self._announcer = QueueAnnouncer(bus)
        self._gateways = GatewayWatch(bus, self._drop)
        bus.subscribe(subjects.ALLOCATOR, self._receive)
        self._ticker = Ticker(self._tick)
        self._beacon = Beacon(bus, self._id, "allocator")

    def close(self) -> None:
        self._ticker.stop()
        self._beacon.close()

    def _receive(self, message: m.Message, headers: Headers) -> None:
        match message:
            case m.Submit():
                self._enqueue(message, headers, message.resumed)
            case m.Snapshot():
                self._update(message)
            case m.Refusal(engine, placement):
                if view := self._engines.get(engine):
                    for booking in placement.bookings:
                        view.forget(booking)
                self._enqueue(replace(placement.submit, admitted=True), headers, is_resumed=True)

    def _queue_of(self, submit: m.Submit) -> FairQueue:
        return self._queues[(submit.model, submit.token_ids), submit.spare]

    def _enqueue(self, submit: m.Submit, headers: Headers, is_resumed: bool) -> None:
        submit.attempts = [
            a for a in submit.attempts if not self._announcer.has(submit.gateway, a.id)
        ]
        if not (asked := [attempt.id for attempt in submit.attempts]):
            return
        key, queue = (submit.model, submit.token_ids), self._queue_of(submit)
        self._gateways.expect(submit.gateway)
        holder = Holder(short_id(submit.owner), short_id(submit.request))
        requests, sequences = queue.size_of(holder.owner)
        span = self._tracing.start_under(headers, "queue", {})
        waiting = Waiting(submit, holder, headers, span, self._now())
        queue.add(waiting, is_resumed)
        self._fill_free_slots(key)
        if submit.attempts and not submit.spare:
            self._share_out(key, [waiting])
        if not submit.attempts:
            return
        # The bounds are per owner, so that one key's flood refuses no other key.
        most_sequences = SEQUENCES_PER_REQUEST * self._max_queue
        is_full = requests >= self._max_queue or sequences >= most_sequences
        if is_full and len(submit.attempts) == len(asked) and not submit.admitted:
            queue.shrink(waiting, [])
            rejected = m.Rejected(asked, self._max_queue)
            if requests < self._max_queue:
                rejected = m.Rejected(asked, most_sequences, "sequences")
            self._bus.publish(subjects.gateway(submit.gateway), rejected)
        else:
            self._announcer.queued(waiting)

    def _update(self, snapshot: m.Snapshot) -> None:
        status = snapshot.status
        if len(snapshot.slots) != status.slots or status.groups > status.slots:
            log.warning("dropped a snapshot of %s: its slots and groups disagree", status.engine)
            return
        if status.halted:
            self._forget(status.engine)
            return
        key = (status.model, status.token_ids)
        replicas = self._replicas[key]
        if (view := self._engines.get(status.engine)) is None:
            view = self._engines[status.engine] = EngineView(snapshot, replicas.shares)
            replicas.add(view)
            log.info(
                "%s serves %r: %d slots, %d groups, %d stages",
                *(status.engine, status.model, status.slots, status.groups, status.stages),
            )
        self._silence.heard(status.engine)
        was_draining, probe = view.status.draining, snapshot.probe
        view.apply(snapshot, probe.tick if probe and probe.allocator == self._id else 0)
        if view.status.draining != was_draining:
            replicas.update_kinds()
        self._fill_free_slots(key)

    def _forget(self, engine: str) -> None:
        if view := self._engines.pop(engine, None):
            log.info("%s is gone", engine)
            self._replicas[view.status.model, view.status.token_ids].remove(view)

    def _drop(self, gateway: str, attempts: Collection[int] | None) -> None:
        for waiting in self._announcer.drop(gateway, attempts):
            left = [a for a in waiting.submit.attempts if attempts and a.id not in attempts]
            self._queue_of(waiting.submit).shrink(waiting, left)

    def _fill_free_slots(self, key: ModelKey) -> None:
        """Spare sequences get only the slots that nobody else takes."""
        replicas = self._replicas[key]
        for is_spare in (False, True):
            queue = self._queues.get((key, is_spare))
            while queue and (assignment := self._placer.free_slots(replicas, queue, is_spare)):
                self._place(assignment)

    def _share_out(self, key: ModelKey, candidates: list[Waiting]) -> None:
        for assignment in self._placer.busy_slots(
            self._replicas[key], self._queues[key, False], candidates
        ):
            self._place(assignment)

    def _place(self, assignment: Assignment) -> None:
        waiting, status, booked = assignment
        submit, to_engine = waiting.submit, subjects.engine(status.engine)
        for booking, rule in booked:
            slot, group = booking.slot, group_of(booking.slot, status.slots, status.groups)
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
        placed = replace(submit, attempts=submit.attempts[: len(booked)])
        self._announcer.placed(submit.gateway, [attempt.id for attempt in placed.attempts])
        placement = m.Placement(placed, [booking for booking, _ in booked])
        self._bus.publish(to_engine, placement, waiting.headers)
        queue = self._queue_of(submit)
        queue.shrink(waiting, submit.attempts[len(booked) :])
        queue.end_turn(waiting.holder.owner)

    def _tick(self) -> None:
        self._placer.tick += 1
        for engine in self._silence.tick():
            self._forget(engine)
        for engine, view in self._engines.items():
            if not view.in_sync:
                self._bus.publish(subjects.engine(engine), m.Resync())
            if view.has_overdue_booking(self._placer.tick):
                self._bus.publish(subjects.engine(engine), m.Probe(self._id, self._placer.tick))
        self._gateways.tick()
        for (key, is_spare), queue in list(self._queues.items()):
            if not queue:
                del self._queues[key, is_spare]
            elif not is_spare:
                self._share_out(key, queue.for_a_busy_slot(self._replicas[key].shares))
        self._announcer.tick()
