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

from bellpull.gateway.api.errors import error_response
from bellpull.gateway.api.shapes import Json, new_id
from bellpull.gateway.ask import Ask
from bellpull.gateway.errors import ApiError, client_left
from bellpull.gateway.offload import LARGE, offload
from bellpull.gateway.reply import Origin, Piece, Reply
from bellpull.gateway.service import Gateway
from bellpull.telemetry import names, tracing
from bellpull.telemetry.spells import Cause, Losses
from bellpull_schemas.messages import TICK_S

KEEP_ALIVE_S = 10.0
# A client that takes nothing for this long is dropped.
UNREAD_S = 120.0
# A write that takes longer than this was waiting for the client.
BLOCKED_S = 0.005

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
        trace_id = tracing.trace_id(self._trace)
        self._ids = {"x-trace-id": trace_id, "x-request-id": self._id}
        self._spells = self._gateway.dispatcher.spells_for(self._id, trace_id)
        status = 500
        try:
            status = await self._serve(request, send)
        except ApiError as error:
            status = error.status
            await error_response(error, scope["path"], self._ids)(scope, receive, send)
        finally:
            self._spells.close()
            self._gateway.metrics.requests.labels(status).inc()
            span.set_attribute(names.HTTP_STATUS, status)
            if status >= 500:
                span.set_status(StatusCode.ERROR)
            span.end()

    async def _serve(self, request: Request, send: Send) -> int:
        ask, stream, make_shape = await self._translate(self._gateway, request)
        if self._gateway.is_closing:
            raise ApiError(503, "this gateway is shutting down; retry", "unavailable")
        origin = Origin(self._id, request.state.tenant, self._trace, self._arrived)
        reply = self._gateway.spares.reply_to(ask, origin)
        watcher = asyncio.create_task(self._watch_client(request.receive, reply))
        try:
            await reply.accepted()
            if stream:
                return await self._stream(reply, make_shape(reply), send)
            shape = make_shape(reply)
            await reply.finished()
            size, pieces = reply.held_bytes, await reply.pieces()
            pieces.sort(key=lambda piece: piece.index)
            body = await offload(size, lambda: msgspec.json.encode(shape.whole(pieces)))
            response = Response(body, 200, self._ids, "application/json")
            await response(request.scope, request.receive, send)
            return 200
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
        self._span.set_attributes(
            {
                names.MODEL: reply.ask.model.name,
                names.CHOICES: reply.ask.choices,
                names.INPUT_TOKENS: totals.prompt_tokens,
                names.OUTPUT_TOKENS: totals.tokens,
            }
        )
        log.info(
            "%s: %s, in %.2f s%s",
            self._id,
            totals,
            self._loop.time() - self._arrived,
            f"; {reply.error.message}" if reply.error else "",
        )

    async def _stream(self, reply: Reply, shape: Shape, send: Send) -> int:
        headers = {
            **self._ids,
            "content-type": "text/event-stream; charset=utf-8",
            "cache-control": "no-cache",
            "x-accel-buffering": "no",  # or nginx would hold the tokens back
        }
        raw_headers = [(name.encode(), value.encode()) for name, value in headers.items()]
        await send({"type": "http.response.start", "status": 200, "headers": raw_headers})
        self._written = self._loop.time()
        status = 200
        try:
            async with asyncio.timeout(None) as deadline:
                self._timer = self._loop.call_later(TICK_S, self._look_after, reply, deadline)
                try:
                    is_done = False
                    while not is_done:
                        size, pieces = reply.held_bytes, await reply.pieces()
                        is_done = reply.is_done
                        if size < LARGE:
                            events = shape.events(pieces, is_done)
                        else:  # the backlog of a slow reader
                            events = await offload(size, partial(shape.events, pieces, is_done))
                        await self._write(send, events or b":\n\n")
                except ApiError as error:
                    status = error.status
                    await self._write(send, shape.error_event(error))
                await send({"type": "http.response.body"})
        except TimeoutError:
            log.warning("%s: the client has read nothing for %g s", self._id, UNREAD_S)
            return client_left().status
        finally:
            self._timer.cancel()
        return status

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
        self._spells.add(now - self._accounted, losses)
        self._accounted = now

    def _look_after(self, reply: Reply, deadline: asyncio.Timeout) -> None:
        now = self._loop.time()
        self._timer = self._loop.call_later(4 * TICK_S, self._look_after, reply, deadline)
        if self._writing_since is None:
            if now - self._written > KEEP_ALIVE_S:
                reply.nudge()
        elif now - self._writing_since > UNREAD_S:
            deadline.reschedule(now)
        else:
            self._account(now)
