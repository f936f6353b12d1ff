"""Turns a window's recorded times into spans, after the fact."""

import time

from opentelemetry.context import Context
from opentelemetry.trace import Span, Tracer

from bellpull.engine.observability.causes import Verdict
from bellpull.telemetry import names
from bellpull.telemetry.stalls import Losses
from bellpull.telemetry.tracing import inside

CLOCK_STEP_NS = 50_000_000

Attributes = dict[str, str | int | float]


class SpanWriter:
    def __init__(self, tracer: Tracer, engine: str) -> None:
        self._tracer = tracer
        self._engine = engine
        self._offset_ns = time.time_ns() - time.monotonic_ns()

    def _follow_clock(self) -> None:
        """Only when the wall clock was set: two readings may lie a thread switch apart."""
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

    def window(self, parent: Context, verdict: Verdict, losses: Losses) -> None:
        """`losses` is empty for a window that was not slow."""
        self._follow_clock()
        plan, _, passages, collected, *_ = verdict.outcome
        attributes: Attributes = {
            names.WINDOW: f"{self._engine}/{plan.id}",
            names.GROUP: plan.group,
            names.ROWS: plan.rows,
        }
        if losses:
            cause, stage = max(losses, key=losses.__getitem__)
            attributes[names.CAUSE] = cause.value
            attributes[names.LOST_MS] = round(sum(losses.values()) * 1e3, 1)
            if stage is not None:
                attributes[names.STAGE] = stage
        window = self.start("window", parent, passages[0].rung, attributes)
        context = inside(window)

        def child(name: str, start: float, end: float, attributes: Attributes) -> None:
            self.end(self.start(name, context, start, attributes), end)

        for stage, p in enumerate(passages):
            busy_ms = round(max(0.0, p.free - p.rung) * 1e3, 2)
            child(
                "doorbell", p.rung, p.answered, {names.TO: f"stage {stage}", names.BUSY_MS: busy_ms}
            )
            if stage > 0:
                child("handoff", p.answered, p.received, {names.STAGE: stage})
            costs: Attributes = {
                names.STAGE: stage,
                names.CPU_MS: round(p.cpu * 1e3, 2),
                names.USUAL_MS: round(verdict.usual_s[stage] * 1e3, 2),
            }
            child("stage", p.received, p.finished, costs)
            for fetch in p.fetches:
                child("doorbell", fetch.rung, fetch.answered, {names.TO: f"stage {stage}'s loader"})
                child(
                    "expert_load",
                    fetch.answered,
                    fetch.finished,
                    {names.STAGE: stage, names.EXPERTS: fetch.experts},
                )
        child("doorbell", passages[-1].finished, collected, {names.TO: "scheduler"})
        self.end(window, collected)
