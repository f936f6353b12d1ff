"""Turns a window's timings into spans, after the fact."""

import time

from opentelemetry.context import Context
from opentelemetry.trace import Span, Tracer

from bellpull.engine.observability.causes import WindowAnalysis
from bellpull.telemetry import names
from bellpull.telemetry.stalls import Losses
from bellpull.telemetry.tracing import inside

CLOCK_STEP_NS = 50_000_000

Attributes = dict[str, str | int | float]


def _ms(seconds: float) -> float:
    return round(seconds * 1e3, 2)


class SpanWriter:
    def __init__(self, tracer: Tracer, engine: str) -> None:
        self._tracer = tracer
        self._engine = engine
        self._offset_ns = time.time_ns() - time.monotonic_ns()

    def _follow_clock(self) -> None:
        """Follows only steps of the wall clock: a thread switch may part the two readings."""
        offset_ns = time.time_ns() - time.monotonic_ns()
        if abs(offset_ns - self._offset_ns) > CLOCK_STEP_NS:
            self._offset_ns = offset_ns

    def _wall_ns(self, monotonic_s: float) -> int:
        return self._offset_ns + int(monotonic_s * 1e9)

    def start(self, name: str, parent: Context, at: float, attributes: Attributes) -> Span:
        return self._tracer.start_span(
            name, parent, attributes=attributes, start_time=self._wall_ns(at)
        )

    def end(self, span: Span, at: float) -> None:
        span.end(self._wall_ns(at))

    def window(self, parent: Context, analysis: WindowAnalysis, losses: Losses) -> None:
        """`losses` is empty for a window that was not slow."""
        self._follow_clock()
        batch, result, collected, *_ = analysis.finished
        timings = result.timings
        attributes: Attributes = {
            names.WINDOW: f"{self._engine}/{batch.window.id}",
            names.GROUP: batch.group,
            names.ROWS: batch.rows,
        }
        if losses:
            cause, stage = max(losses, key=losses.__getitem__)
            attributes[names.CAUSE] = cause.value
            attributes[names.LOST_MS] = round(sum(losses.values()) * 1e3, 1)
            if stage is not None:
                attributes[names.STAGE] = stage
        window = self.start("window", parent, timings[0].rung, attributes)
        context = inside(window)

        def child(name: str, start: float, end: float, attributes: Attributes) -> None:
            self.end(self.start(name, context, start, attributes), end)

        for stage, t in enumerate(timings):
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
        child("doorbell", timings[-1].finished, collected, {names.TO: "scheduler"})
        self.end(window, collected)
