"""Which of an attempt's windows get spans, and what those hang from."""

from typing import Literal

from opentelemetry.context import Context

from bellpull.engine.observability.causes import WindowAnalysis
from bellpull.engine.observability.spans import SpanWriter
from bellpull.telemetry import names, tracing
from bellpull.telemetry.stalls import Losses

# So many windows at the start of prefill, and again of decoding, are traced even if not slow.
FIRST_WINDOWS = 2
# A window is slow for a sequence that lost at least SLOW_S, and SLOW_SHARE of its wait for it.
SLOW_SHARE = 0.3
SLOW_S = 0.01


class AttemptSpans:
    """The gateway writes their parents, `prefill` and `decode`, from the attempt's account."""

    def __init__(self, writer: SpanWriter, request: Context, attempt: int) -> None:
        self.has_slow_windows = False
        self._writer = writer
        self._request = request
        self._attempt = attempt
        self._is_sampled = tracing.is_sampled(request)
        self.enter("prefill")

    def enter(self, span: Literal["prefill", "decode"]) -> None:
        self._parent = tracing.inside_attempt(self._request, self._attempt, span)
        self._windows = 0

    def window(self, analysis: WindowAnalysis, losses: Losses, waited_s: float) -> None:
        self._windows += 1
        if sum(losses.values()) > max(SLOW_S, SLOW_SHARE * waited_s):
            self.has_slow_windows = True
            self._writer.window(self._parent, analysis, losses)
        elif self._is_sampled and self._windows <= FIRST_WINDOWS:
            self._writer.window(self._parent, analysis, {})

    def page_read(self, tokens: int, start: float, end: float) -> None:
        if self._is_sampled:
            span = self._writer.start(
                "page_read", self._parent, start, {names.CACHED_TOKENS: tokens}
            )
            self._writer.end(span, end)
