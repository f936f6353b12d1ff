"""The engine on the bus: takes placements, keeps windows flowing and publishes what comes out."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from bellpull.bus.base import Bus, Headers, Ticker
from bellpull.bus.gateways import GatewayWatch
from bellpull.engine.experts import Experts
from bellpull.engine.outbox import Outbox
from bellpull.engine.pages import PagePool
from bellpull.engine.recorder.recorder import Recorder
from bellpull.engine.runner import Outcome, Runner, WarmUp
from bellpull.engine.scheduler import Scheduler, Shape
from bellpull.engine.sequence import AttemptKey, Plan, Sequence, State
from bellpull.telemetry.tracing import Tracing
from bellpull_schemas import messages as m
from bellpull_schemas import subjects
from bellpull_schemas.pages import PAGE_TOKENS, short_hash

MAX_PAGE_CHANGES = 8192  # per snapshot

log = logging.getLogger(__name__)


@dataclass
class Served:
    """A model that is ready to run."""

    name: str
    card: m.ModelCard
    fingerprint: str
    eos_tokens: frozenset[int]
    context: int
    kv_tokens: int
    shape: Shape
    runner: Runner
    warm_up: WarmUp
    experts: Experts | None = None
    is_memory_short: Callable[[], bool] = lambda: False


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
        self._reporting: set[asyncio.Task[None]] = set()
        self._serial = 0
        self._reset_pages = True
        self._announced_slots = (0, 0)
        bus.subscribe(subjects.engine(self.id), self._receive)

    def serve(self, model: Served) -> None:
        shape = model.shape
        self._model = model
        self._status = m.EngineStatus(
            *(self.id, model.name, model.card.digest, model.card.token_ids, model.fingerprint),
            *(model.context, model.kv_tokens, shape.slots, shape.groups, shape.stages),
            started=time.time(),
        )
        self._pool = PagePool(model.kv_tokens // PAGE_TOKENS, model.is_memory_short)
        self.scheduler = Scheduler(shape, self._pool, model.eos_tokens)
        self._outbox = Outbox(self._bus, self.id, model.fingerprint)
        self._recorder = Recorder(
            self._status, self.scheduler, self._tracing, self._bus, model.experts
        )
        self._recorder.learn(model.warm_up)
        model.runner.start(self._finish_windows)
        self._ticker = Ticker(self._tick)
        log.info("%s is ready, with the fingerprint %s", self.id, model.fingerprint)

    async def drain(self, timeout_s: float) -> None:
        """Takes no more work, and waits for its own. What is left then moves to other engines."""
        if self._ticker is None:
            return
        self._status.draining = True
        self._tick()
        deadline = asyncio.get_running_loop().time() + timeout_s
        while self._live and asyncio.get_running_loop().time() < deadline:
            await asyncio.sleep(0.05)

    def close(self) -> None:
        if self._ticker is None:
            return
        self._status.draining = True
        self._ticker.stop()
        self._ticker = None
        self._publish_snapshot()
        for sequence in list(self._live.values()):
            self._end(sequence, "cancelled")  # a gateway that did not ask for this resubmits
        self._outbox.flush()
        self._model.runner.close()

    def _receive(self, message: m.Message, headers: Headers) -> None:
        if self._ticker is None:
            return
        match message:
            case m.Placement():
                self._place(message, headers)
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
        if len({booking.slot for booking in bookings}) != len(submit.attempts):
            log.warning("dropped a placement: it needs one slot for each attempt")
            return
        slots = self.scheduler.slots
        if self._status.draining or any(
            b.slot >= len(slots) or slots[b.slot].busy or slots[b.slot].uses != b.uses
            for b in bookings
        ):
            self._bus.publish(subjects.ALLOCATOR, m.Refusal(self.id, placement), headers)
            self._publish_snapshot()
            return
        self._gateways.expect(submit.gateway)
        for attempt, booking in zip(submit.attempts, bookings, strict=True):
            self._begin(submit, attempt, booking.slot, headers)
        self._step()

    def _begin(self, submit: m.Submit, attempt: m.Attempt, slot: int, headers: Headers) -> None:
        longest = min(self._model.context, self._model.kv_tokens)
        sequence = Sequence(
            key=(submit.gateway, attempt.id),
            request=submit.request,
            choice=attempt.choice,
            tenant=submit.tenant,
            sampling=submit.sampling,
            tokens=submit.prompt + attempt.generated,
            prompt_length=len(submit.prompt),
            limit=min(len(submit.prompt) + submit.max_tokens, longest),
            position=attempt.position,
            slot=slot,
        )
        self._live[sequence.key] = sequence
        self.scheduler.add(sequence)
        self._recorder.begin(sequence, headers, self._model.runner.now())
        self._outbox.update(sequence.key, sequence.position)
        # One bad sequence must not reach the core, where it would fail everybody's window.
        biased = [token for token, _ in submit.sampling.logit_bias]
        if len(sequence.tokens) > longest:
            problem = f"{len(sequence.tokens)} tokens do not fit this engine's context of {longest}"
            self._end(sequence, "error", problem)
        elif not submit.prompt or not 1 <= attempt.position <= len(sequence.tokens):
            self._end(sequence, "error", "the prompt is empty, or the position is outside it")
        elif max(sequence.tokens + biased) >= self._model.card.vocabulary:
            self._end(sequence, "error", "a token is outside the vocabulary")
        elif sequence.position >= sequence.limit:
            self._end(sequence, "length")

    def _drop(self, gateway: str, given_up: Callable[[int], bool]) -> None:
        if self._ticker is None:
            return
        dropped = [
            s for s in self.scheduler.sequences if s.key[0] == gateway and given_up(s.key[1])
        ]
        for sequence in dropped:
            self.scheduler.end(sequence, "cancelled")
        if dropped:
            self._retire_ended()
            self._step()

    def _end(self, sequence: Sequence, finish: m.Finish, error: str = "") -> None:
        if sequence.state is not State.DONE:
            self.scheduler.end(sequence, finish)
        self._retire(sequence, error)

    def _retire_ended(self) -> bool:
        """Whether there were any. With experts, a record waits for the lookups still in flight."""
        ended = [s for s in self._live.values() if s.state is State.DONE]
        if ended and self._model.experts:
            flying = self.scheduler.flying()
            ended = [s for s in ended if s not in flying]
        for sequence in ended:
            self._retire(sequence)
        return bool(ended)

    def _retire(self, sequence: Sequence, error: str = "") -> None:
        del self._live[sequence.key]
        record = self._recorder.end(sequence, self._model.runner.now())
        record.error = error
        self._outbox.update(sequence.key, sequence.position).record = record

    def _finish_windows(self, outcomes: list[Outcome]) -> None:
        with self._fatal_errors():
            if error := next((outcome.error for outcome in outcomes if outcome.error), None):
                raise RuntimeError(error)
            self._take_in(outcomes)

    @contextmanager
    def _fatal_errors(self) -> Iterator[None]:
        """A scheduler that broke off half-way would keep its streams waiting for ever."""
        try:
            yield
        except Exception as error:
            log.exception("%s stops", self.id)
            self.failure.set_result(str(error))
            self.close()

    def _take_in(self, outcomes: list[Outcome]) -> None:
        committed = [self.scheduler.commit(o.plan, o.results) for o in outcomes]
        # The stages get their next windows first; the bookkeeping overlaps with those.
        started = self._launch()
        urgent = False
        for outcome, draws in zip(outcomes, committed, strict=True):
            self._recorder.window(outcome)
            for draw, drawn in draws:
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
            self._model.runner.submit(plan)
            started.append(plan)
        return started

    def _step(self) -> None:
        with self._fatal_errors():
            self._publish(self._launch(), urgent=True)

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

    def _publish_snapshot(self) -> None:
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
        )
        self._reset_pages = False
        self._bus.publish(subjects.ALLOCATOR, snapshot)

    def _tick(self) -> None:
        self._gateways.tick()
        self._publish_snapshot()
        self._bus.publish(subjects.STATUS, self._status)
        for sequence in self._live.values():
            self._outbox.update(sequence.key, sequence.position)
        self._outbox.flush()
        self._recorder.tick(self._model.runner.now())
