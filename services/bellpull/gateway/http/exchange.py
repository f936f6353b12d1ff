"""One generating request over HTTP: its trace, its response, and its client's leaving."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from functools import partial
from typing import NamedTuple, Protocol

import msgspec
from opentelemetry.trace import SpanKind, StatusCode
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from bellpull.gateway.errors import ApiError, client_left
from bellpull.gateway.http.failures import ids_of, refusal
from bellpull.gateway.http.writers import Json, new_id
from bellpull.gateway.limits.offload import LARGE, offload
from bellpull.gateway.limits.visit import Visit, current
from bellpull.gateway.observability.totals import Totals
from bellpull.gateway.prompt.tokens import Ask
from bellpull.gateway.request import MOST_HELD_LOGPROBS, Origin, Piece, Reply, too_many_logprobs
from bellpull.gateway.service import Gateway
from bellpull.telemetry import names, tracing
from bellpull.telemetry.stalls import Cause, Losses
from bellpull_schemas.messages import TICK_S

KEEP_ALIVE_S = 10.0
FINGERPRINT = "x-system-fingerprint"
# A write that takes longer than this was waiting for the client.
BLOCKED_S = 0.005
# What a request keeps until it ends, in bytes: for each sequence, for each token of its prompts,
# and for each object of its body, such as a tool's.
SEQUENCE_BYTES = 2000
TOKEN_BYTES = 40
OBJECT_BYTES = 250
BIAS_BYTES = 30  # /completion repeats `logit_bias` in each reply

log = logging.getLogger(__name__)


class Shape(Protocol):
    """How a dialect writes a reply."""

    def whole(self, pieces: list[Piece]) -> Json | list[Json]: ...
    def events(self, pieces: list[Piece], is_last: bool) -> bytes: ...
    def error_event(self, error: ApiError) -> bytes: ...


class Translated(NamedTuple):
    ask: Ask
    stream: bool
    shape: Callable[[Reply], Shape]


def _kept_bytes(ask: Ask, visit: Visit) -> int:
    """The allocator holds a copy of the sampling for each prompt."""
    samplings = len(ask.prompts) * len(msgspec.msgpack.encode(ask.sampling))
    body = visit.body_bytes + OBJECT_BYTES * visit.parsed["objects and lists"]
    each = SEQUENCE_BYTES + BIAS_BYTES * len(ask.sampling.logit_bias)
    sequences = each * len(ask.prompts) * ask.choices
    return sequences + TOKEN_BYTES * ask.prompt_tokens + samplings + body


class Exchange(Response):
    """It reads the request too, so that a refusal has a trace and a trace id like any reply."""

    def __init__(
        self,
        gateway: Gateway,
        operation: str,
        id_prefix: str,
        translate: Callable[[Gateway, Request], Awaitable[Translated]],
    ) -> None:
        super().__init__()
        self._gateway = gateway
        self._operation = operation
        self._id = new_id(id_prefix)
        self._translate = translate
        self._loop = asyncio.get_running_loop()
        self._writing_since: float | None = None
        self._visit = current()
        self._totals: Totals | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        self._arrived = self._accounted = self._loop.time()
        self._span = span = self._gateway.tracer.start_span(
            f"{request.method} {request.url.path}",
            tracing.context_from(request.headers),
            SpanKind.SERVER,
            {names.OPERATION: self._operation, names.RESPONSE_ID: self._id},
        )
        self._trace = tracing.inside(span)
        gateway, visit = self._gateway, self._visit
        visit.id, visit.trace_id = self._id, tracing.trace_id(self._trace)
        self._stalls = gateway.dispatcher.stall_detector(
            self._id, visit.trace_id, visit.client.tenant
        )
        status = 500
        try:
            await self._serve(request, send)
            status = visit.error.status if visit.error else 200
        except ApiError as error:
            status = error.status
            await refusal(gateway.tracer, visit, scope, error)(scope, receive, send)
        finally:
            self._stalls.close()
            gateway.metrics.requests.labels(status).inc()
            gateway.ledger.end(visit.client, self._totals, has_failed=status != 200)
            span.set_attribute(names.HTTP_STATUS, status)
            if status >= 500:
                span.set_status(StatusCode.ERROR)
            span.end()

    async def _admit(self, ask: Ask, stream: bool) -> None:
        gateway, visit = self._gateway, self._visit
        if not stream and ask.least_logprobs() > MOST_HELD_LOGPROBS:
            raise too_many_logprobs()
        await offload(ask.prompt_tokens, partial(ask.page_hashes, visit.client.tenant))
        kept = _kept_bytes(ask, visit)
        visit.charges["prompts"] = await gateway.budgets.prompts.take(visit.client.owner, kept)
        visit.release("reading")
        if gateway.is_closing:
            raise ApiError(503, "this gateway is shutting down; retry", "unavailable")
        gateway.ledger.admit(visit.client, ask.prompt_tokens)

    async def _serve(self, request: Request, send: Send) -> None:
        ask, stream, make_shape = await self._translate(self._gateway, request)
        await self._admit(ask, stream)
        origin = Origin(self._id, self._visit.client, self._trace, self._arrived)
        reply = self._gateway.spares.reply_to(ask, origin)
        watcher = asyncio.create_task(self._watch_client(request.receive, reply))
        try:
            await reply.accepted()
            if stream:
                await self._stream(reply, make_shape(reply), send)
                return
            shape = make_shape(reply)
            await reply.finished()
            pieces = sorted(await reply.pieces(), key=lambda piece: piece.index)
            # Some dialects repeat the prompt or the settings in each reply.
            size = reply.taken_bytes + self._visit.body_bytes * len(pieces)
            body = await offload(size, lambda: msgspec.json.encode(shape.whole(pieces)))
            pieces.clear()
            headers = {**ids_of(self._visit), FINGERPRINT: "+".join(reply.fingerprints)}
            response = Response(body, 200, headers, "application/json")
            await response(request.scope, request.receive, send)
        finally:
            watcher.cancel()
            self._note(reply)
            reply.close()

    async def _watch_client(self, receive: Receive, reply: Reply) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        reply.on_error(client_left())

    def _note(self, reply: Reply) -> None:
        totals = reply.totals()
        self._gateway.llama_metrics.add(totals)
        if reply.is_accepted:
            self._totals = totals
        else:
            self._gateway.ledger.spend(self._visit.client.tenant, -totals.prompt_tokens)
        self._span.set_attributes(
            {
                names.MODEL: reply.ask.model.name,
                names.CHOICES: reply.ask.choices,
                names.INPUT_TOKENS: totals.prompt_tokens,
                names.OUTPUT_TOKENS: totals.tokens,
            }
        )
        if reply.is_done or not reply.error:  # a failure has a line of its own
            name, seconds = self._visit.client.name, self._loop.time() - self._arrived
            log.info("%s: %s, in %.2f s%s", self._id, totals, seconds, name and f", for {name}")

    async def _stream(self, reply: Reply, shape: Shape, send: Send) -> None:
        headers = {
            **ids_of(self._visit),
            "content-type": "text/event-stream; charset=utf-8",
            "cache-control": "no-cache",
            "x-accel-buffering": "no",  # or nginx would hold the tokens back
        }
        raw_headers = [(name.encode(), value.encode()) for name, value in headers.items()]
        await send({"type": "http.response.start", "status": 200, "headers": raw_headers})
        self._written = self._loop.time()
        self._timer = self._loop.call_later(TICK_S, self._look_after, reply)
        try:
            is_done, fingerprints = False, 1
            while not is_done:
                pieces = await reply.pieces()
                size, is_done = reply.taken_bytes, reply.is_done
                if size < LARGE:
                    events = shape.events(pieces, is_done)
                else:  # the backlog of a slow reader
                    events = await offload(size, partial(shape.events, pieces, is_done))
                if len(reply.fingerprints) > fingerprints:  # not every dialect has a field for it
                    fingerprints = len(reply.fingerprints)
                    events = f": {FINGERPRINT} {'+'.join(reply.fingerprints)}\n\n".encode() + events
                await self._write(send, events or b":\n\n")
        except ApiError as error:
            self._visit.error = error
            await self._write(send, shape.error_event(error))
        finally:
            self._timer.cancel()
        await send({"type": "http.response.body"})

    async def _write(self, send: Send, data: bytes) -> None:
        self._writing_since = self._loop.time()
        await send({"type": "http.response.body", "body": data, "more_body": True})
        self._written = self._loop.time()
        self._account(self._written)
        self._writing_since = None

    def _account(self, now: float) -> None:
        assert self._writing_since is not None
        blocked_s = now - max(self._writing_since, self._accounted)
        losses: Losses = {(Cause.SLOW_READER, None): blocked_s} if blocked_s > BLOCKED_S else {}
        self._stalls.add(now - self._accounted, losses)
        self._accounted = now

    def _look_after(self, reply: Reply) -> None:
        now = self._loop.time()
        self._timer = self._loop.call_later(4 * TICK_S, self._look_after, reply)
        if self._writing_since is not None:
            self._account(now)
        elif now - self._written > KEEP_ALIVE_S:
            reply.nudge()
