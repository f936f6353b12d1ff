"""The stats of this gateway's requests in progress, whose summaries go to the log."""

import asyncio
import time
from collections.abc import Callable

from opentelemetry.context import Context

from bellpull.gateway.limits.context import RequestContext
from bellpull.gateway.observability.outages import Outages
from bellpull.gateway.observability.request_stats import RequestStats, SharedStats
from bellpull.gateway.observability.sequence_stats import SequenceStats
from bellpull.gateway.observability.spans import RequestSpans
from bellpull.telemetry.tracing import Tracing
from bellpull_schemas.messages import Submit, Update
from bellpull_schemas.request_log import RequestSummary

# In one turn of the event loop. An outage changes every waiting request at once.
MOST_INTERIM_SUMMARIES = 200


class RequestTracker:
    def __init__(
        self,
        gateway: str,
        tracing: Tracing,
        outages: Outages,
        publish: Callable[[RequestSummary], object],
    ) -> None:
        self.open: dict[str, RequestStats] = {}
        self._shared = SharedStats(gateway, outages)
        self._tracing = tracing
        self._publish = publish

    @property
    def queued(self) -> int:
        """Sequences that a client waits for, and that have no slot."""
        return self._shared.sequences["queue"]

    @property
    def running(self) -> int:
        return self._shared.sequences.total() - self.queued

    def begin(self, ctx: RequestContext, route: str, caller: Context | None = None) -> RequestStats:
        """`caller` is what the request's span is in, if it has one of its own."""
        now, shared = time.time(), self._shared
        held_s = asyncio.get_running_loop().time() - ctx.arrived if ctx.arrived else 0.0
        summary = RequestSummary(
            id=ctx.id,
            version=0,
            trace_id=ctx.trace_id,
            gateway=shared.gateway,
            tenant=ctx.client.tenant,
            key=ctx.client.name,
            route=route,
            arrived=now - held_s,
            as_of=now,
            phase="prepare",
        )
        spans = None
        if self._tracing.exports and ctx.trace is not None and caller is not None:
            spans = RequestSpans(self._tracing, ctx.trace, caller)
        self.open[ctx.id] = stats = RequestStats(shared, summary, spans)
        return stats

    def add_sequence(self, submit: Submit, index: int) -> SequenceStats | None:
        if submit.spare:  # nobody waits for it
            return None
        stats = self.open[submit.request]
        stats.model = submit.model
        return SequenceStats(stats, index)

    def on_late_update(self, update: Update) -> None:
        """Of an attempt that the failover has forgotten."""
        if update.account and (take := self._shared.awaited.get(update.attempt)):
            take(update.account)

    def note_outage(self, model: str) -> None:
        """One has begun or ended, which changes the cause of waits that have been reported."""
        for stats in self.open.values():
            if stats.is_waiting and model in ("", stats.model):
                stats.note_change()

    def flush(self) -> None:
        """Publishes the requests that have changed. Some that go on may be left for later."""
        changed, interim = self._shared.changed, 0
        for request in list(changed):
            stats = self.open.get(request)
            if stats and not stats.is_settled and (interim := interim + 1) > MOST_INTERIM_SUMMARIES:
                continue
            del changed[request]
            if stats:
                self._summarise(stats)

    def _summarise(self, stats: RequestStats) -> None:
        self._publish(summary := stats.summary())
        if stats.is_waiting and summary.wait is None:  # too short for a stall, so far
            stats.note_change()
        if stats.is_settled:
            del self.open[summary.id]
            stats.complete(summary)

    def close(self) -> None:
        for stats in self.open.values():
            stats.settle_now()
        self.flush()
