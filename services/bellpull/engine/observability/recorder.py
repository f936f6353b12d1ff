"""Follows each sequence through its windows, for its record, its account and their spans."""

import asyncio
import math
from collections import defaultdict
from dataclasses import dataclass, field
from functools import partial
from typing import Literal

from msgspec.structs import replace

from bellpull.bus.base import Headers
from bellpull.engine.loading.loaded_model import LoadedModel
from bellpull.engine.observability.attempt_spans import AttemptSpans
from bellpull.engine.observability.causes import CauseFinder, WindowAnalysis
from bellpull.engine.observability.forecast import Forecast
from bellpull.engine.observability.metrics import EngineMetrics
from bellpull.engine.observability.places import Places
from bellpull.engine.observability.spans import SpanWriter
from bellpull.engine.observability.timeline import Timeline
from bellpull.engine.scheduler.batch import Batch, FinishedBatch
from bellpull.engine.scheduler.scheduler import Scheduler
from bellpull.engine.sequence import Sequence
from bellpull.telemetry import names, tracing
from bellpull.telemetry.stalls import FROZEN_S, Cause, Losses, StallDetector, ranked
from bellpull_schemas import messages as m
from bellpull_schemas.losses import Account, SpanTags
from bellpull_schemas.reports import ExpertReport, Report, ReportRequest, SlotReport, StageReport
from bellpull_schemas.window import WindowResult

# With more time than this unaccounted for, a sequence is not known to have had no stall.
OVERDUE_S = 0.5


@dataclass(slots=True)
class _History:
    """What is known of one sequence's time on this engine."""

    spans: AttemptSpans | None
    stalls: StallDetector
    placed: float
    accounted: float  # all time before this has been given to `stalls`
    first_token: float | None = None
    last_token: float | None = None
    ended: float | None = None
    is_overdue: bool = False
    lookups: m.Lookups = field(default_factory=m.Lookups)
    drafted: int = 0
    accepted: int = 0
    page_wait: Cause | None = None  # why it lacks pages, or is recomputing those that it lost
    recomputed_in: int | None = None  # the id of the window that completes the recomputation
    awaits_input: bool = False  # it waits for an image or a mask, and has no rows in flight
    input_wait: Cause | None = None  # None for its own image, which is work like its own prompt

    def account(self, now: float, losses: Losses) -> None:
        self.stalls.add(now - self.accounted, losses)
        self.accounted = now

    def lose_until(self, now: float, cause: Cause | None) -> None:
        self.account(now, {(cause, None): now - self.accounted} if cause else {})


class Recorder:
    def __init__(
        self,
        model: LoadedModel,
        status: m.EngineStatus,
        scheduler: Scheduler,
        traces: tracing.Tracing,
    ) -> None:
        self.forecast = Forecast()
        self._status = status
        self._adapter_names = defaultdict(str, {d: name for name, d in status.adapters.items()})
        self._scheduler = scheduler
        self._traces = traces
        self._places = Places(model, status.engine)
        self._writer = SpanWriter(traces, status.engine, self._places)
        self._causes = CauseFinder(model.config, model.warm_up)
        self._metrics = EngineMetrics(scheduler)
        self._timeline = Timeline()
        self._experts = model.experts
        self._now = model.executor.now
        self._lookups = m.Lookups()
        self._histories: dict[Sequence, _History] = {}
        self._with_news: dict[Sequence, _History] = {}  # whose accounts are to be sent
        self._ticked = self._now()

    def begin(self, sequence: Sequence, headers: Headers) -> None:
        submit, now = sequence.submit, self._now()
        spans = None
        if self._traces.exports and not submit.spare:
            spans = AttemptSpans(self._writer, tracing.context_from(headers), sequence.attempt.id)
        stalls = StallDetector(partial(self._note_news, sequence))
        self._histories[sequence] = _History(spans, stalls, now, now)
        self._note_news(sequence)
        for use in submit.adapters:
            self._metrics.adapted.labels(self._adapter_names[use.digest]).inc()

    def _note_news(self, sequence: Sequence) -> None:
        self._with_news[sequence] = self._histories[sequence]

    def take_accounts(self) -> list[tuple[Sequence, Account]]:
        """Those that have changed. Nobody waits for a spare, so it has none."""
        news, self._with_news = self._with_news, {}
        return [(s, self._account(s, history)) for s, history in news.items() if not s.submit.spare]

    def _account(self, sequence: Sequence, history: _History) -> Account:
        wall_s, places = self._writer.wall_s, self._places
        account = Account(
            sequence.slot,
            wall_s(history.placed),
            history.first_token and wall_s(history.first_token),
            history.ended and wall_s(history.ended),
            places.with_links_named(ranked(history.stalls.lost)),
            [replace(s, losses=places.with_links_named(s.losses)) for s in history.stalls.stalls],
            is_overdue=history.is_overdue,
        )
        if history.spans:
            account.has_slow_windows = history.spans.has_slow_windows
            account.service, account.tags = self._traces.name, self._span_tags(sequence)
        return account

    def _span_tags(self, sequence: Sequence) -> SpanTags:
        tags: SpanTags = {
            names.FINGERPRINT: self._status.fingerprint,
            names.CHOICE: sequence.attempt.choice,
            names.CACHED_TOKENS: sequence.kv.cached_tokens,
        }
        if sequence.text_ends:
            tags[names.TEXTS] = len(sequence.text_ends)
        if uses := sequence.submit.adapters:
            tags[names.ADAPTERS] = ",".join(self._adapter_names[u.digest] for u in uses)
        return tags

    def note_outage(self, cause: Cause, service: str, length_s: float = math.inf) -> None:
        """Every sequence has stood still since its last window, or for `length_s` if less."""
        self._lose_all(cause, service, length_s, self._now())

    def _lose_all(self, cause: Cause, service: str, length_s: float, now: float) -> None:
        for history in self._histories.values():
            history.account(now, {(cause, service): min(length_s, now - history.accounted)})

    def _notice_freeze(self, now: float) -> None:
        """It comes first after a thaw, or the stages' timings would show a mere lack of CPU."""
        if now - self._ticked > FROZEN_S:
            self._lose_all(Cause.ENGINE_FROZEN, self._status.engine, now - self._ticked, now)
            self._ticked = now

    def scheduled(self, started: list[Batch]) -> None:
        """Notes which sequences have been left waiting, and for what."""
        self._notice_freeze(now := self._now())
        for sequence in self._scheduler.sequences:
            history = self._histories[sequence]
            if sequence.submit.images or sequence.submit.sampling.grammar:
                self._note_input_wait(sequence, history, now)
            if sequence.kv.preempted:
                history.page_wait, history.recomputed_in = Cause.PREEMPTION, None
            elif not sequence.is_running:
                if self._scheduler.admission.follows_a_sibling(sequence):
                    history.accounted = now  # the sibling accounts for this time
                else:
                    history.page_wait = Cause.FULL_POOL
            elif history.page_wait is None:
                continue
            elif history.page_wait is Cause.FULL_POOL:
                history.lose_until(now, Cause.FULL_POOL)
                history.page_wait = None
            elif history.recomputed_in is None and started:
                history.recomputed_in = started[-1].window.id

    def _note_input_wait(self, sequence: Sequence, history: _History, now: float) -> None:
        if history.awaits_input:
            history.lose_until(now, history.input_wait)
        scheduler, waits_for = self._scheduler, self._scheduler.planner.waits_for
        is_reading = sequence in scheduler.planner.reading
        awaited = None if history.page_wait or is_reading else waits_for(sequence)
        history.awaits_input = bool(awaited) and sequence not in scheduler.sequences_in_flight()
        if awaited == "image":
            # The encoder serves each owner's oldest first.
            first = next(s for s in scheduler.sequences if waits_for(s) == "image")
            history.input_wait = None if first.is_sibling_of(sequence) else Cause.IMAGE
        else:
            history.input_wait = Cause.GRAMMAR

    def finished(self, finished: FinishedBatch) -> None:
        batch, result, now, kept, accepted = finished
        self._notice_freeze(now)
        self._metrics.observe(finished)
        self.forecast.observe(finished)
        self._timeline.add(finished)
        if self._experts:
            # The total and the sequences' counts move together, so they always agree.
            self._experts.demands.append(result.expert_demand)
            for sequence, lookups in zip(batch.sequences, result.lookups, strict=True):
                self._histories[sequence].lookups += lookups
                self._lookups += lookups
        self._account_for_window(self._causes.analyse(finished))
        if batch.prefill_rows:
            self._charge_passed_over(batch, now)
        for sequence, drafts in batch.drafts.items():
            if history := self._histories.get(sequence):
                history.drafted += len(drafts)
        for sequence in accepted:
            self._histories[sequence].accepted += 1
        sampled = [batch.recipients[n] for n in kept if batch.window.outputs[n].scored < 0]
        self._metrics.generated.inc(len(sampled))
        for sequence in sampled:
            self._note_token(sequence, now)

    def pages_read(self, sequence: Sequence, tokens: int, was_in_vain: bool) -> None:
        """Reading a prompt's pages is work like its prefill, unless the store has failed."""
        history, now = self._histories[sequence], self._now()
        self._metrics.store_hits.inc(tokens)
        if history.spans and (tokens or was_in_vain):
            history.spans.page_read(tokens, history.accounted, now)
        if not history.page_wait:
            history.lose_until(now, Cause.PAGE_STORE if was_in_vain else None)

    def pages_written(self, size: int) -> None:
        self._metrics.store_writes.inc(size)

    def transferred(self, result: WindowResult) -> None:
        self._causes.note_transfer(result)

    def _account_for_window(self, analysis: WindowAnalysis) -> None:
        batch, now = analysis.finished.batch, analysis.finished.collected
        # Sequences that decode in step have lost the same, so that is worked out once.
        known: dict[tuple[float, str | None], Losses] = {}
        for index, sequence in enumerate(batch.sequences):
            history = self._histories.get(sequence)
            if history is None or (sequence.text_ends and history.accounted == now):
                continue  # it has ended, or this is another of its texts
            is_decode = index < batch.decode_rows
            key = (history.accounted, None if is_decode else sequence.submit.request)
            losses: Losses | None
            if history.page_wait and not is_decode:
                losses = {(history.page_wait, None): now - history.accounted}
            elif (losses := known.get(key)) is None:
                losses = known[key] = self._causes.losses(analysis, *key)
            if history.recomputed_in is not None and batch.window.id >= history.recomputed_in:
                history.page_wait = history.recomputed_in = None
            if history.spans:
                history.spans.window(analysis, losses, now - history.accounted)
            history.account(now, losses)

    def _charge_passed_over(self, batch: Batch, now: float) -> None:
        """A prompt that has no rows in this window or in flight is waiting for other prompts."""
        reading = self._scheduler.planner.reading
        served = self._scheduler.sequences_in_flight().union(batch.sequences, reading)
        requests = {sequence.submit.request for sequence in batch.sequences}
        for sequence, history in self._histories.items():
            is_ready = not history.page_wait and not history.awaits_input
            if is_ready and sequence not in served and sequence.is_prefilling:
                # A request's many texts wait for each other, and that is only its own work.
                is_own = sequence.text_ends and requests == {sequence.submit.request}
                history.lose_until(now, None if is_own else Cause.PROMPT)

    def _note_token(self, sequence: Sequence, now: float) -> None:
        history = self._histories[sequence]
        if history.last_token is None:
            history.first_token = history.accounted = now
            self._metrics.prefix_hits.inc(sequence.kv.cached_tokens)
            self._note_news(sequence)
            if history.spans:
                history.spans.enter("decode")
        else:
            self._metrics.token_gap.observe(now - history.last_token)
        history.last_token = now

    def end(self, sequence: Sequence) -> m.Record:
        self._notice_freeze(now := self._now())
        history = self._histories[sequence]
        history.ended = now
        self.forecast.learn_length(sequence)
        if history.page_wait:
            history.lose_until(now, history.page_wait)
        history.stalls.close()
        history.is_overdue = now - history.accounted > OVERDUE_S
        self._note_news(sequence)
        del self._histories[sequence]
        if sequence.vectors:
            self._metrics.vectors.inc(len(sequence.vectors))
            self._metrics.prefix_hits.inc(sequence.kv.cached_tokens)
        first, last = history.first_token or now, history.last_token or now
        assert sequence.finish is not None
        return m.Record(
            finish=sequence.finish,
            cached_tokens=min(sequence.kv.cached_tokens, sequence.prompt_length),
            prompt_ms=(first - history.placed) * 1e3,
            predicted_ms=(last - first) * 1e3,
            error=sequence.error,
            lookups=history.lookups if self._experts else None,
            drafted=history.drafted,
            accepted=history.accepted,
            vectors=b"".join(sequence.vectors) if sequence.finish == "stop" else b"",
        )

    def tick(self) -> None:
        self._notice_freeze(now := self._now())
        self._ticked = now
        self._metrics.tick(now)
        # A wait is reported while it lasts, since a client may be asking why it gets no tokens.
        for sequence in self._scheduler.sequences:
            history = self._histories[sequence]
            if history.awaits_input:
                self._note_input_wait(sequence, history, now)
            elif history.page_wait and not sequence.is_running:
                history.lose_until(now, history.page_wait)
            if history.is_overdue != (now - history.accounted > OVERDUE_S):
                history.is_overdue = not history.is_overdue
                self._note_news(sequence)

    async def report(self, request: ReportRequest) -> Report:
        status, experts, lookups = self._status, self._experts, self._lookups
        labels = {"engine": status.engine, "model": status.model}
        metrics = self._metrics.snapshot(labels, lookups if experts else None)
        report = Report(request.id, status.engine, status.model, self._slot_reports(), metrics)
        report.windows = self._timeline.recent(request.windows_s, self._now())
        remote = self._places.remote.items()
        report.remote_stages = [StageReport(n, offer.stage, offer.service) for n, offer in remote]
        if request.with_experts and experts:
            sizes = await asyncio.to_thread(experts.what_if, list(experts.demands))
            hits, misses = lookups.hits, lookups.misses
            report.experts = ExpertReport(experts.count, experts.slots, hits, misses, sizes)
        return report

    def _slot_reports(self) -> list[SlotReport]:
        group_of = self._scheduler.slots.group_of
        slots = [SlotReport(n, group_of(n), "idle") for n in range(self._status.slots)]
        for s in self._scheduler.sequences:
            phase: Literal["prefill", "decode"] = "prefill"
            if s.is_decoding and not s.text_ends:
                phase = "decode"
            slots[s.slot] = SlotReport(
                id=s.slot,
                group=group_of(s.slot),
                state=phase if s.is_running else "waiting",
                request=s.submit.request,
                prompt_tokens=s.prompt_length,
                generated_tokens=len(s.tokens) - s.prompt_length,
                pages=len(s.kv.pages),
                spare=s.submit.spare,
                tenant=s.submit.tenant,
            )
        return slots
