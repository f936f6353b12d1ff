"""Turns a window's timings into spans, after the fact."""

import time
from functools import partial

from opentelemetry.context import Context
from opentelemetry.trace import Span

from bellpull.engine.observability.causes import WindowAnalysis
from bellpull.engine.observability.places import Places
from bellpull.telemetry import names
from bellpull.telemetry.stalls import Cause, Losses
from bellpull.telemetry.tracing import Tracing, inside
from bellpull_schemas.losses import SpanTags
from bellpull_schemas.stages import StageOffer

CLOCK_STEP_NS = 50_000_000


def _ms(seconds: float) -> float:
    return round(seconds * 1e3, 2)


class SpanWriter:
    """A remote stage's spans are written here too, under its name, and so on the same clock."""

    def __init__(self, tracing: Tracing, engine: str, places: Places) -> None:
        self._tracing = tracing
        self._engine = engine
        self._places = places
        self._offset_ns = time.time_ns() - time.monotonic_ns()

    def _follow_clock(self) -> None:
        """Follows only steps of the wall clock: a thread switch may part the two readings."""
        offset_ns = time.time_ns() - time.monotonic_ns()
        if abs(offset_ns - self._offset_ns) > CLOCK_STEP_NS:
            self._offset_ns = offset_ns

    def _wall_ns(self, monotonic_s: float) -> int:
        return self._offset_ns + int(monotonic_s * 1e9)

    def wall_s(self, monotonic_s: float) -> float:
        self._follow_clock()
        return self._wall_ns(monotonic_s) / 1e9

    def start(
        self,
        name: str,
        parent: Context,
        at: float,
        attributes: SpanTags,
        remote: StageOffer | None = None,
    ) -> Span:
        """The caller has decided that it is to be exported."""
        tracer = self._tracing.tracer_of(remote.service if remote else self._tracing.name, True)
        if remote:
            attributes = {**attributes, names.STAGE_ID: remote.stage, names.HOST: remote.host}
        return tracer.start_span(name, parent, attributes=attributes, start_time=self._wall_ns(at))

    def end(self, span: Span, at: float) -> None:
        span.end(self._wall_ns(at))

    def window(self, parent: Context, analysis: WindowAnalysis, losses: Losses) -> None:
        """`losses` is empty for a window that was not slow."""
        self._follow_clock()
        batch, result, collected, *_ = analysis.finished
        timings = result.timings
        attributes: SpanTags = {
            names.WINDOW: f"{self._engine}/{batch.window.id}",
            names.GROUP: batch.group,
            names.ROWS: batch.rows,
        }
        if losses:
            cause, stage = max(losses, key=losses.__getitem__)
            attributes[names.CAUSE] = cause.value
            attributes[names.LOST_MS] = round(sum(losses.values()) * 1e3, 1)
            if isinstance(stage, int) and cause is Cause.SLOW_LINK:
                attributes[names.LINK] = self._places.link_to(stage)
            elif stage is not None:
                attributes[names.STAGE] = stage
        window = self.start("window", parent, result.submitted, attributes)
        # Spans are exported as they end, and an engine may die between two batches.
        self.end(window, collected)
        context, remote = inside(window), self._places.remote

        def write(stage: int, name: str, start: float, end: float, attributes: SpanTags) -> None:
            self.end(self.start(name, context, start, attributes, remote.get(stage)), end)

        for link in result.links:
            ends: SpanTags = {names.LINK: self._places.link_to(link.stage)}
            write(link.stage, "link", link.sent, link.arrived, ends)
        for stage, t in enumerate(timings):
            child = partial(write, stage)
            busy_ms = _ms(max(0.0, t.free - t.rung))
            name, at = f"stage {stage}", {names.STAGE: stage}
            child("doorbell", t.rung, t.answered, {names.TO: name, names.BUSY_MS: busy_ms})
            if stage > 0:
                child("handoff", t.answered, t.received, {names.STAGE: stage})
            costs = {names.CPU_MS: _ms(t.cpu), names.USUAL_MS: _ms(analysis.usual_s[stage])}
            child("stage", t.received, t.finished, {**at, **costs})
            for f in t.fetches:
                child("doorbell", f.rung, f.answered, {names.TO: f"{name}'s loader"})
                child("expert_load", f.answered, f.finished, {**at, names.EXPERTS: f.experts})
        write(len(timings), "doorbell", result.returned, collected, {names.TO: "scheduler"})
