"""The spans of a request's attempts and recoveries, each written once it is over.

An engine that dies exports no span that is still open, and its windows would be left without a
parent. So `prefill` and `decode` are written here, under the engine's service name.
"""

from typing import NamedTuple

from opentelemetry.context import Context
from opentelemetry.trace import Span, SpanKind, StatusCode

from bellpull.gateway.observability.attempt_stats import AttemptStats
from bellpull.telemetry import names
from bellpull.telemetry.stalls import Cause
from bellpull.telemetry.tracing import Tracing, inside_attempt, is_sampled
from bellpull_schemas.losses import SpanTags
from bellpull_schemas.request_log import RequestSummary

ENGINE_SERVICE = "bellpull-engine"
# Of a request's sequences that were lost before they had a slot, so many get a `recovery` span.
MOST_SLOTLESS_RECOVERIES = 8
# With these causes, an engine may have got an attempt of which no word came back.
_BUS_FAULTS = (Cause.NATS_DOWN, Cause.CUT_OFF, Cause.RECOVERY)


class Recovery(NamedTuple):
    """From the last word of a lost attempt to the next token."""

    attempt: int  # the lost one's id
    sequence: int
    started: float  # these two are seconds since 1970
    ended: float
    cause: Cause
    reason: str
    from_engine: str  # these two are empty for an attempt that had no slot
    to_engine: str


def _end(span: Span, tags: SpanTags, at: float, error: str = "") -> None:
    span.set_attributes(tags)
    if error:
        span.set_status(StatusCode.ERROR, error)
    span.end(int(at * 1e9))


class RequestSpans:
    """A request that was not sampled gets them only if it had a slow window or a loss."""

    def __init__(self, tracing: Tracing, request: Context, caller: Context) -> None:
        self._tracing = tracing
        self._request = request
        self._caller = caller
        self._is_sampled = is_sampled(request)
        self._is_wanted = self._is_sampled
        self._slotless_recoveries = 0
        self._unheard: set[int] = set()  # attempts

    def attempt(self, attempt: AttemptStats) -> None:
        account, is_lost = attempt.account, attempt.outcome == "lost"
        self._is_wanted |= is_lost or (account is not None and account.has_slow_windows)
        if not self._is_wanted and attempt.has_last_word:
            return
        self._is_wanted = True  # its engine may have exported slow windows, and not said so
        tags: SpanTags = {names.ENGINE: attempt.engine, names.ATTEMPT: attempt.number}
        if account:
            tags |= {names.SLOT: account.slot, **account.tags}
        service = (account and account.service) or ENGINE_SERVICE
        outcome = {**tags, names.OUTCOME: attempt.outcome}
        error = f"lost: {attempt.reason}" if is_lost else ""
        within = inside_attempt(self._request, attempt.id, "prefill")
        prefill = self._tracing.start_as(within, "prefill", self._request, attempt.started, service)
        # An engine that is not heard may have gone on to decode, and have exported those windows.
        if attempt.first_token is None and attempt.has_last_word:
            _end(prefill, outcome, attempt.ended, error)
            return
        decoding_from = attempt.first_token or attempt.ended
        _end(prefill, tags, decoding_from, "" if attempt.first_token else error)
        within = inside_attempt(self._request, attempt.id, "decode")
        decode = self._tracing.start_as(within, "decode", self._request, decoding_from, service)
        _end(decode, outcome, attempt.ended, error)

    def recovery(self, recovery: Recovery) -> None:
        self._is_wanted = True
        self._slotless_recoveries += not recovery.from_engine
        if not recovery.from_engine and self._slotless_recoveries > MOST_SLOTLESS_RECOVERIES:
            return
        within = inside_attempt(self._request, recovery.attempt, "recovery")
        span = self._tracing.start_as(within, "recovery", self._request, recovery.started)
        engines = {names.FROM_ENGINE: recovery.from_engine, names.TO_ENGINE: recovery.to_engine}
        tags: SpanTags = {
            names.CHOICE: recovery.sequence,
            names.CAUSE: recovery.cause.value,
            names.LOST_MS: round((recovery.ended - recovery.started) * 1e3, 1),
            names.REASON: recovery.reason,
            **{name: engine for name, engine in engines.items() if engine},
        }
        _end(span, tags, recovery.ended)
        if not recovery.from_engine and recovery.cause in _BUS_FAULTS:
            self.unheard(recovery.attempt, recovery.started, recovery.ended)

    def unheard(self, attempt: int, started: float, ended: float) -> None:
        """For the windows of an attempt that ran, or may have, without this gateway hearing it."""
        if attempt not in self._unheard:
            self._unheard.add(attempt)
            self._is_wanted = True
            for name in ("prefill", "decode"):
                own = inside_attempt(self._request, attempt, name)
                _end(
                    self._tracing.start_as(own, f"unheard_{name}", self._request, started),
                    {},
                    ended,
                )

    def complete(self, summary: RequestSummary) -> None:
        """Writes the request's own span after all, if it was not sampled and has children."""
        if self._is_wanted and not self._is_sampled:
            span = self._tracing.start_as(
                self._request, summary.route, self._caller, summary.arrived, kind=SpanKind.SERVER
            )
            tags: SpanTags = {names.RESPONSE_ID: summary.id, names.MODEL: summary.model}
            tags[names.HTTP_STATUS] = summary.status or 0
            _end(span, tags, summary.arrived + sum(summary.phase_ms.values()) / 1e3)
