"""Follows each sequence through its windows: timings, spans, metrics and stalls."""

import asyncio
from dataclasses import dataclass, field
from functools import partial
from typing import Literal

from opentelemetry.context import Context
from opentelemetry.trace import Span

from bellpull.bus.base import Bus, Headers
from bellpull.engine.executor.local import Outcome, WarmUp
from bellpull.engine.loading.experts import Experts
from bellpull.engine.observability.causes import Analyst, Verdict
from bellpull.engine.observability.metrics import EngineMetrics
from bellpull.engine.observability.outlook import Outlook
from bellpull.engine.observability.spans import SpanWriter
from bellpull.engine.observability.timeline import Timeline
from bellpull.engine.scheduler.scheduler import Scheduler
from bellpull.engine.sequence import Plan, Sequence, State
from bellpull.telemetry import names, tracing
from bellpull.telemetry.stalls import Cause, Losses, StallDetector
from bellpull_schemas import messages as m
from bellpull_schemas import subjects

# Of prefill, and again of decode.
FIRST_WINDOWS = 2
# A window is slow for a sequence that lost this share of its wait for it, and this long.
SLOW_SHARE = 0.3
SLOW_S = 0.01


@dataclass(slots=True)
class _Track:
    request: Context
    stalls: StallDetector
    span: Span  # prefill, then decode
    placed: float
    accounted: float  # all time before this has gone to `stalls`
    first_token: float | None = None
    last_token: float | None = None
    windows_in_span: int = 0
    lookups: m.Lookups = field(default_factory=m.Lookups)
    held_up_by: Cause | None = None  # lack of pages, until `resumes_in`
    resumes_in: int | None = None  # a window's id
    is_held_back: bool = False  # for an image or a mask, with no rows in flight
    held_back_by: Cause | None = None  # None for its own image, which is work like its own prompt


def _ignore(_: m.StallReport) -> None:
    pass


class Recorder:
    def __init__(
        self,
        status: m.EngineStatus,
        scheduler: Scheduler,
        traces: tracing.Tracing,
        bus: Bus,
        experts: Experts | None,
    ) -> None:
        self._status = status
        self._scheduler = scheduler
        self._exports = traces.exports
        self._writer = SpanWriter(traces.inner_tracer, status.engine)
        self._stall_writer = SpanWriter(traces.stall_tracer, status.engine)
        self._publish = partial(bus.publish, subjects.STALLS)
        self._analyst = Analyst(status.stages, status.groups)
        self._metrics = EngineMetrics(scheduler)
        self.outlook = Outlook()
        self.timeline = Timeline()
        self._experts = experts
        self._lookups = m.Lookups()
        self._tracks: dict[Sequence, _Track] = {}

    def learn(self, warm_up: WarmUp) -> None:
        for rows, passages in warm_up:
            self._analyst.learn_warm_up(rows, passages)

    def begin(self, sequence: Sequence, headers: Headers, now: float) -> None:
        request = tracing.context_from(headers)
        engine = self._status.engine
        publish = _ignore if sequence.spare else self._publish  # nobody waits for a spare
        trace_id = tracing.trace_id(request)
        stalls = StallDetector(engine, sequence.request, trace_id, sequence.tenant, publish)
        span = self._start_span("prefill", sequence, request, now)
        self._tracks[sequence] = _Track(request, stalls, span, now, now)

    def _start_span(self, name: str, sequence: Sequence, request: Context, at: float) -> Span:
        attributes: dict[str, str | int | float] = {
            names.ENGINE: self._status.engine,
            names.FINGERPRINT: self._status.fingerprint,
            names.CHOICE: sequence.choice,
            names.SLOT: sequence.slot,
        }
        return self._writer.start(name, request, at, attributes)

    def planned(self, started: list[Plan], now: float) -> None:
        """Notes who is held up for pages, and which window ends that."""
        for sequence, track in self._tracks.items():
            if sequence.tiles or sequence.sampling.grammar:
                self._note_holding_back(sequence, track, now)
            if sequence.preempted:
                track.held_up_by, track.resumes_in = Cause.PREEMPTION, None
            elif sequence.state is State.WAITING:
                if self._scheduler.follows_a_sibling(sequence):
                    track.accounted = now  # the sibling accounts for this time
                else:
                    track.held_up_by = Cause.FULL_POOL
            elif track.held_up_by is Cause.FULL_POOL:
                self._account(track, now, {(Cause.FULL_POOL, None): now - track.accounted})
                track.held_up_by = None
            elif track.held_up_by and track.resumes_in is None and started:
                track.resumes_in = started[-1].id

    def _note_holding_back(self, sequence: Sequence, track: _Track, now: float) -> None:
        if track.is_held_back:
            cause = track.held_back_by
            self._account(track, now, {(cause, None): now - track.accounted} if cause else {})
        scheduler = self._scheduler
        awaited = None if track.held_up_by else scheduler.waits_for(sequence)
        track.is_held_back = awaited is not None and sequence not in scheduler.flying()
        if awaited == "image":
            # The encoder serves each owner's oldest first.
            first = next(s for s in scheduler.sequences if scheduler.waits_for(s) == "image")
            track.held_back_by = None if first.is_sibling_of(sequence) else Cause.IMAGE
        else:
            track.held_back_by = Cause.GRAMMAR

    def _account(self, track: _Track, now: float, losses: Losses) -> None:
        track.stalls.add(now - track.accounted, losses)
        track.accounted = now

    def window(self, outcome: Outcome) -> None:
        self._metrics.window(outcome)
        self.outlook.window(outcome)
        self.timeline.window(outcome)
        self._count_lookups(outcome)
        verdict = self._analyst.examine(outcome)
        plan, now = outcome.plan, outcome.collected
        # Sequences that decode in step have lost the same.
        known: dict[tuple[float, str | None], Losses] = {}
        for span in plan.spans:
            if (track := self._tracks.get(span.sequence)) is None:
                continue
            key = (track.accounted, None if span.is_decode else span.sequence.request)
            if track.held_up_by and not span.is_decode:
                losses: Losses = {(track.held_up_by, None): now - track.accounted}
            else:
                losses = known[key] = (
                    known[key] if key in known else self._analyst.losses(verdict, *key)
                )
            if track.resumes_in is not None and plan.id >= track.resumes_in:
                track.held_up_by = track.resumes_in = None
            if self._exports:
                self._trace(track, verdict, {} if span.sequence.spare else losses)
            self._account(track, now, losses)
        if plan.prompt_rows:
            self._charge_passed_over(plan, now)
        generated = 0
        for draw, _ in plan.kept:
            if not draw.is_scored and (track := self._tracks.get(draw.sequence)):
                self._count_token(draw.sequence, track, now)
                generated += 1
        self._metrics.generated.inc(generated)

    def _count_lookups(self, outcome: Outcome) -> None:
        """The totals and the sequences' counts move together, so they always agree."""
        if self._experts:
            self._experts.demands.append(outcome.demands)
            for span, lookups in zip(outcome.plan.spans, outcome.lookups, strict=True):
                self._tracks[span.sequence].lookups += lookups
                self._lookups += lookups

    def _charge_passed_over(self, plan: Plan, now: float) -> None:
        """A prompt with no rows in this window or in flight is waiting for the others."""
        served = self._scheduler.flying() | {span.sequence for span in plan.spans}
        for sequence, track in self._tracks.items():
            is_held = track.held_up_by or track.is_held_back
            is_ready = sequence.state is State.RUNNING and not is_held
            if is_ready and not sequence.decoding and sequence not in served:
                self._account(track, now, {(Cause.PROMPT, None): now - track.accounted})

    def _trace(self, track: _Track, verdict: Verdict, losses: Losses) -> None:
        track.windows_in_span += 1
        waited_s = verdict.outcome.collected - track.accounted
        if sum(losses.values()) > max(SLOW_S, SLOW_SHARE * waited_s):
            self._stall_writer.window(tracing.inside(track.span), verdict, losses)
        elif track.windows_in_span <= FIRST_WINDOWS and track.span.is_recording():
            self._writer.window(tracing.inside(track.span), verdict, {})

    def _count_token(self, sequence: Sequence, track: _Track, now: float) -> None:
        if track.last_token is None:
            track.first_token = track.accounted = now
            self._metrics.prefix_hits.inc(sequence.cached_tokens)
            track.span.set_attribute(names.CACHED_TOKENS, sequence.cached_tokens)
            self._writer.end(track.span, now)
            track.span = self._start_span("decode", sequence, track.request, now)
            track.windows_in_span = 0
        else:
            self._metrics.token_gap.observe(now - track.last_token)
        track.last_token = now

    def end(self, sequence: Sequence, now: float) -> m.Record:
        track = self._tracks.pop(sequence)
        self.outlook.end(sequence)
        if track.held_up_by:
            self._account(track, now, {(track.held_up_by, None): now - track.accounted})
        track.stalls.close()
        self._writer.end(track.span, now)
        first = now if track.first_token is None else track.first_token
        last = now if track.last_token is None else track.last_token
        assert sequence.finish is not None
        return m.Record(
            finish=sequence.finish,
            cached_tokens=min(sequence.cached_tokens, sequence.prompt_length),
            prompt_ms=(first - track.placed) * 1e3,
            predicted_ms=(last - first) * 1e3,
            lookups=track.lookups if self._experts else None,
        )

    def tick(self, now: float) -> None:
        self._metrics.tick(now)
        for sequence, track in self._tracks.items():
            # Somebody may be asking why right now, before the wait is over.
            if track.is_held_back:
                self._note_holding_back(sequence, track, now)
            elif track.held_up_by and sequence.state is State.WAITING:
                self._account(track, now, {(track.held_up_by, None): now - track.accounted})

    def report(self, report_id: int) -> m.Report:
        scheduler, status = self._scheduler, self._status
        slots = [m.SlotReport(n, scheduler.group_of(n), "idle") for n in range(status.slots)]
        for s in scheduler.sequences:
            state: Literal["waiting", "prefill", "decode"] = "decode" if s.decoding else "prefill"
            slots[s.slot] = m.SlotReport(
                id=s.slot,
                group=scheduler.group_of(s.slot),
                state="waiting" if s.state is State.WAITING else state,
                request=s.request,
                prompt_tokens=s.prompt_length,
                generated_tokens=len(s.tokens) - s.prompt_length,
                pages=len(s.pages),
                spare=s.spare,
                tenant=s.tenant,
            )
        metrics = self._metrics.snapshot(
            {"engine": status.engine, "model": status.model},
            self._lookups if self._experts else None,
        )
        return m.Report(report_id, status.engine, status.model, slots, metrics)

    async def expert_report(self) -> m.ExpertReport | None:
        if (experts := self._experts) is None:
            return None
        sizes = await asyncio.to_thread(experts.what_if, list(experts.demands))
        return m.ExpertReport(
            experts.count, experts.slots, self._lookups.hits, self._lookups.misses, sizes
        )
