"""The engine on the bus: takes placements, keeps windows flowing and publishes what comes out."""

import asyncio
import logging
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager

from bellpull.bus.base import Bus, Headers, Ticker
from bellpull.bus.gateways import GatewayWatch
from bellpull.engine.core_sharing import CoreSharing
from bellpull.engine.executor.local import Outcome
from bellpull.engine.executor.watchdog import FATAL_TICKS, HANG_TICKS, Watchdog
from bellpull.engine.grammar.masks import Masks
from bellpull.engine.grammar.protocol import Setup
from bellpull.engine.images.queue import Images
from bellpull.engine.intake import problem_of, sequences_of
from bellpull.engine.kv_cache.pools import PoolSizes
from bellpull.engine.loading.loaded_model import LoadedModel
from bellpull.engine.observability.recorder import Recorder
from bellpull.engine.outbox import Outbox
from bellpull.engine.scheduler.scheduler import Scheduler
from bellpull.engine.scheduler.speculation import Speculator
from bellpull.engine.sequence import AttemptKey, Plan, Sequence, State
from bellpull.telemetry.tracing import Tracing
from bellpull_schemas import messages as m
from bellpull_schemas import subjects
from bellpull_schemas.pages import PAGE_TOKENS, short_hash

MAX_PAGE_CHANGES = 8192  # per snapshot
# Closing a stuck pipeline, or freeing it, would wait for its threads for ever.
_never_freed: list[object] = []

log = logging.getLogger(__name__)


def _watched_parts(model: LoadedModel) -> dict[str, Callable[[], bool]]:
    parts = {"a stage": model.runner.is_stuck}
    if model.is_encoder_stuck:
        parts["the image encoder"] = model.is_encoder_stuck
    if model.speculation and model.speculation.draft:
        parts["the draft model"] = model.speculation.draft.runner.is_stuck
    return parts


class Engine:
    """It subscribes at once, and announces itself when it is given a model to `serve`."""

    def __init__(self, bus: Bus, tracing: Tracing, engine_id: str | None = None) -> None:
        self.id = engine_id or subjects.new_id("engine")
        self.failure: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self._bus = bus
        self._tracing = tracing
        self._ticker: Ticker | None = None
        self._live: dict[AttemptKey, Sequence] = {}
        self._gateways = GatewayWatch(bus, self._drop)
        self._cores = CoreSharing(bus, self.id)
        self._reporting: set[asyncio.Task[None]] = set()
        self._serial = 0
        self._reset_pages = True
        self._announced_slots = (0, 0)
        self._has_evicted = False
        bus.subscribe(subjects.engine(self.id), self._receive)

    def serve(self, model: LoadedModel) -> None:
        config = model.config
        self._model = model
        self._status = m.EngineStatus(
            *(self.id, model.name, model.card.digest, model.card.token_ids, model.fingerprint),
            *(model.context, model.kv_tokens, config.slots, config.groups, config.stages),
            started=time.time(),
        )
        self._prepare_scheduler(model)
        self._watchdog = Watchdog(_watched_parts(model))
        if model.threads:
            self._cores.start(model.threads)
        self._outbox = Outbox(self._bus, self.id, model.fingerprint)
        self._recorder = Recorder(
            self._status, self.scheduler, self._tracing, self._bus, model.experts
        )
        self._recorder.learn(model.warm_up)
        model.runner.start(self._finish_windows)
        self._ticker = Ticker(self._tick)
        log.info("%s is ready, with the fingerprint %s", self.id, model.fingerprint)

    def _prepare_scheduler(self, model: LoadedModel) -> None:
        card = model.card
        setup = Setup(card.tokenizer, card.vocabulary, sorted(model.eos_tokens))
        self._masks = Masks(setup, self._step, self._fail)
        self._images = None
        if model.encode:
            self._images = Images(model.encode, self._fetch_tile, self._step, self._fail)
        self._speculator = None
        # A recurrent state cannot take back the rows of a wrong guess.
        if model.speculation and model.speculation.most and not model.states:
            self._speculator = Speculator(
                model.speculation, model.warm_up, card.vocabulary, self._step
            )
        pages = model.kv_tokens // PAGE_TOKENS
        self.scheduler = Scheduler(
            model.config,
            PoolSizes(pages, model.sliding_window, model.sliding_pages, model.states),
            model.eos_tokens,
            self._images.encoded if self._images else {},
            self._speculator,
            model.is_memory_short,
        )
        self._pool = self.scheduler.memory.pool

    @property
    def is_hung(self) -> bool:
        return self._ticker is not None and self._status.halted

    async def drain(self, timeout_s: float) -> None:
        """Takes no more work, and waits for its own. What is left then moves to other engines."""
        if self._ticker is None:
            return
        self._status.draining = True
        for spare in [sequence for sequence in self.scheduler.sequences if sequence.spare]:
            self.scheduler.end(spare, "cancelled")
        self._step()
        self._announce()
        now = asyncio.get_running_loop().time
        # A sequence that has yielded may have no other engine to come back to.
        linger_s = 2 * m.TICK_S if self._has_evicted else 0.0
        deadline, idle_at = now() + timeout_s, now() + linger_s
        while (self._live or now() < idle_at) and now() < deadline and not self._status.halted:
            if self._live:
                idle_at = now() + linger_s
            await asyncio.sleep(0.05)

    def close(self) -> None:
        if self._ticker is None:
            return
        self._status.draining = self._status.halted = True
        self._ticker.stop()
        self._ticker = None
        self._publish_snapshot()
        for sequence in list(self._live.values()):
            if sequence.state is not State.DONE:
                # A gateway that did not ask for this resubmits.
                self.scheduler.end(sequence, "cancelled")
            self._retire(sequence)
        self._outbox.flush()
        self._masks.close()
        if self._watchdog.stuck_for(2):
            _never_freed.append(self)
            return
        for part in (self._images, self._speculator, self._model.runner):
            if part:
                part.close()

    def _receive(self, message: m.Message, headers: Headers) -> None:
        if self._ticker is None:
            return
        match message:
            case m.Placement():
                self._place(message, headers)
            case m.Probe():
                self._publish_snapshot(message)
            case m.TilePixels(digest, pixels) if self._images:
                self._images.take(digest, pixels)
            case m.Resync():
                self._pool.restart_changes()
                self._reset_pages = True
                self._publish_snapshot()
            case m.CardRequest(gateway):
                self._bus.publish(subjects.gateway(gateway), self._model.card)
            case m.ReportRequest(with_experts=True):
                task = asyncio.create_task(self._report_experts(message))
                self._reporting.add(task)
                task.add_done_callback(self._reporting.discard)
            case m.ReportRequest(gateway, report_id):
                report, now = self._recorder.report(report_id), self._model.runner.now()
                report.windows = self._recorder.timeline.recent(message.windows_s, now)
                self._bus.publish(subjects.gateway(gateway), report)

    async def _report_experts(self, request: m.ReportRequest) -> None:
        report = self._recorder.report(request.id)
        report.experts = await self._recorder.expert_report()
        self._bus.publish(subjects.gateway(request.gateway), report)

    def _place(self, placement: m.Placement, headers: Headers) -> None:
        submit, bookings = placement.submit, placement.bookings
        if any((submit.gateway, attempt.id) in self._live for attempt in submit.attempts):
            return  # a duplicate
        if not len({booking.slot for booking in bookings}) == len(bookings) == len(submit.attempts):
            log.warning("dropped a placement: it needs one slot for each attempt")
            return
        is_honoured = all(self.scheduler.honours(booking, submit.spare) for booking in bookings)
        # While it drains, it takes only what is bound to its weights.
        is_closed = self._status.halted or (self._status.draining and not submit.weights)
        if is_closed or not is_honoured:
            self._bus.publish(subjects.ALLOCATOR, m.Refusal(self.id, placement), headers)
            self._publish_snapshot()
            return
        self._gateways.expect(submit.gateway)
        self._has_evicted |= any(booking.evicts for booking in bookings)
        card, longest = self._model.card, self._status.longest
        for sequence in sequences_of(placement, card, longest):
            self._begin(sequence, headers, problem_of(sequence, card, longest))
        self._step()
        self._outbox.flush()

    def _begin(self, sequence: Sequence, headers: Headers, problem: str | None) -> None:
        self._live[sequence.key] = sequence
        self._cores.set_busy(True)
        self.scheduler.add(sequence)
        self._masks.add(sequence)
        self._recorder.begin(sequence, headers, self._model.runner.now())
        self._outbox.update(sequence.key, sequence.position)
        if problem:
            self._fail(sequence, m.Failure("invalid_sequence", problem))
        elif sequence.position >= sequence.limit:
            self.scheduler.end(sequence, "length")

    def _fetch_tile(self, sequence: Sequence, digest: bytes) -> None:
        gateway, attempt = sequence.key
        self._bus.publish(subjects.gateway(gateway), m.TileRequest(self.id, attempt, digest))

    def _drop(self, gateway: str, attempts: Collection[int] | None) -> None:
        if self._ticker is None:
            return
        own = (s for s in self.scheduler.sequences if s.key[0] == gateway)
        dropped = [s for s in own if attempts is None or s.key[1] in attempts]
        for sequence in dropped:
            self.scheduler.end(sequence, "cancelled")
        if dropped:
            self._step()

    def _fail(self, sequence: Sequence, error: m.Failure) -> None:
        if sequence.state is not State.DONE:
            self.scheduler.end(sequence, "error", error)

    def _retire_ended(self) -> bool:
        """Whether there were any. With experts, a record waits for the lookups still in flight."""
        ended = [s for s in self._live.values() if s.state is State.DONE]
        if ended and self._model.experts:
            flying = self.scheduler.flying()
            ended = [s for s in ended if s not in flying]
        for sequence in ended:
            self._retire(sequence)
        return bool(ended)

    def _retire(self, sequence: Sequence) -> None:
        del self._live[sequence.key]
        self._cores.set_busy(bool(self._live))
        record = self._recorder.end(sequence, self._model.runner.now())
        record.error = sequence.error
        if record.finish == "length" and sequence.is_capped:
            record.finish = "yielded"
        record.drafted, record.accepted = sequence.drafted, sequence.accepted
        self._outbox.update(sequence.key, sequence.position).record = record

    def _finish_windows(self, outcomes: list[Outcome]) -> None:
        if self._ticker is None:
            return
        if error := next((outcome.error for outcome in outcomes if outcome.error), None):
            log.error("%s stops: %s", self.id, error)
            self._give_up(error)
            return
        with self._fatal_errors():
            self._take_in(outcomes)

    @contextmanager
    def _fatal_errors(self) -> Iterator[None]:
        """A scheduler that broke off half-way would keep its streams waiting for ever."""
        try:
            yield
        except Exception as error:
            log.exception("%s stops", self.id)
            self._give_up(str(error))

    def _give_up(self, error: str) -> None:
        if not self.failure.done():
            self.failure.set_result(error)
        self.close()

    def _take_in(self, outcomes: list[Outcome]) -> None:
        for outcome in outcomes:
            self.scheduler.commit(outcome.plan, outcome.results)
            taken_s = sum(passage.finished - passage.answered for passage in outcome.passages)
            self.scheduler.chunks.learn(outcome.plan, taken_s)
        # The stages get their next windows first; the bookkeeping overlaps with those.
        started = self._launch()
        urgent = False
        for outcome in outcomes:
            self._recorder.window(outcome)
            for draw, drawn in outcome.plan.kept:
                sequence = draw.sequence
                update = self._outbox.update(sequence.key, draw.position)
                update.tokens.append(drawn.token)
                if drawn.logprob:
                    update.logprobs.append(drawn.logprob)
                urgent |= draw.position == sequence.prompt_length
        urgent |= self._retire_ended()
        self._publish(started, urgent)

    def _launch(self) -> list[Plan]:
        started = []
        for plan in self.scheduler.plans():
            self._masks.attach(plan)
            self._model.runner.submit(plan)
            started.append(plan)
        self._masks.send()
        if self._images:
            self._images.feed(self.scheduler.sequences)
        return started

    def _step(self) -> None:
        if self._ticker is None:
            return
        with self._fatal_errors():
            started = self._launch()
            self._publish(started, urgent=self._retire_ended())

    def _publish(self, started: list[Plan], urgent: bool) -> None:
        self._recorder.planned(started, self._model.runner.now())
        # Before the frames, so that a slot is known to be free when its client comes back.
        slots = (sum(slot.uses for slot in self.scheduler.slots), len(self.scheduler.sequences))
        if slots != self._announced_slots:
            self._announced_slots = slots
            self._publish_snapshot()
        if urgent:
            self._outbox.flush()
        else:
            self._outbox.flush_soon()

    def _publish_snapshot(self, probe: m.Probe | None = None) -> None:
        self._serial += 1
        changes = self._pool.take_changes(MAX_PAGE_CHANGES)
        snapshot = m.Snapshot(
            self._status,
            self._serial,
            self.scheduler.slots,
            added=[short_hash(page_hash) for page_hash, cached in changes if cached],
            removed=[short_hash(page_hash) for page_hash, cached in changes if not cached],
            reset=self._reset_pages,
            prompt_token_s=self._recorder.outlook.prompt_token_s,
            free_in_s=self._recorder.outlook.free_in_s(self.scheduler.sequences),
            rows=self.scheduler.rows,
            free_tokens=self._pool.available * PAGE_TOKENS,
            probe=probe,
        )
        self._reset_pages = False
        self._bus.publish(subjects.ALLOCATOR, snapshot)

    def _tick(self) -> None:
        self._gateways.tick()
        self._cores.tick()
        self._masks.tick()
        if self._images:
            self._images.tick(self.scheduler.sequences)
        self._watch_progress()
        if self._ticker:
            self._announce()
            self._recorder.tick(self._model.runner.now())

    def _announce(self) -> None:
        for sequence in self.scheduler.sequences:
            self.scheduler.measure(sequence)
        self._publish_snapshot()
        self._bus.publish(subjects.STATUS, self._status)
        for sequence in () if self._status.halted else self._live.values():
            self._outbox.update(sequence.key, sequence.position)
        self._outbox.flush()

    def _watch_progress(self) -> None:
        self._watchdog.tick()
        if part := self._watchdog.stuck_for(FATAL_TICKS):
            self._give_up(f"{part} has made no progress for {FATAL_TICKS * m.TICK_S:g} s")
            return
        part, was_hung = self._watchdog.stuck_for(HANG_TICKS), self._status.halted
        self._status.halted = part is not None
        if was_hung and not part:
            log.warning("%s works again", self.id)
        elif part and not was_hung:
            log.warning("%s is hung: %s makes no progress; its streams move on", self.id, part)
            self._publish_snapshot()  # or the allocator would send them straight back
            for sequence in list(self.scheduler.sequences):
                self.scheduler.end(sequence, "cancelled")
            # Retiring them may have to wait for the window that hangs.
            for sequence in self._live.values():
                self._outbox.update(sequence.key, sequence.position).record = m.Record("cancelled")
            self._cores.set_busy(False)
