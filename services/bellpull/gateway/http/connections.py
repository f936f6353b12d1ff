"""Bounds what a connection can take before it is a request: descriptors, memory and time."""

import asyncio
from collections import OrderedDict
from http import HTTPStatus
from typing import Any

import httptools
from opentelemetry.trace import Tracer
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from bellpull.gateway.errors import ApiError
from bellpull.gateway.http.errors import error_response, log_failure
from bellpull.gateway.limits.context import RequestContext

MAX_HEAD_BYTES = 64 << 10
MAX_UNFINISHED_HEADS = 256  # a head seldom takes more than one read
MAX_PIPELINED = 16
HEAD_S = 30.0
KEEP_ALIVE_S = 120.0  # longer than a load balancer keeps an idle connection
UNREAD_S = 120.0  # a client that takes nothing for this long is dropped
# The limit on the kernel's buffer, and on the event loop's. Megabytes would hide a slow reader.
UNSENT_BYTES = 4 << 10
_CODES = {400: "invalid_http", 431: "headers_too_large", 503: "unavailable"}


def _send_unchunked(cycle: RequestResponseCycle) -> None:
    """HTTP/1.0 has no chunks, which uvicorn would send. Its body ends with the connection."""
    cycle.chunked_encoding, send = False, cycle.send

    async def send_part(message: Any) -> None:
        cycle.expected_content_length = len(message.get("body", b""))
        await send(message)

    cycle.send = send_part  # type: ignore[method-assign]


class Connections:
    """When a server has too many, the one that has been idle longest makes room."""

    def __init__(self, limit: int, tracer: Tracer) -> None:
        self.limit = limit
        self.tracer = tracer
        self.open: set[Connection] = set()
        self.idle: OrderedDict[Connection, None] = OrderedDict()
        self.in_head: OrderedDict[Connection, None] = OrderedDict()

    def leave(self, connection: "Connection") -> None:
        self.open.discard(connection)
        self.idle.pop(connection, None)
        self.in_head.pop(connection, None)


class Connection(HttpToolsProtocol):
    def __init__(self, peers: Connections, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._peers = peers
        self._head_bytes = 0  # received since the parser last gave anything out
        self._idle_timer: asyncio.TimerHandle | None = None
        self._unread_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        transport.set_write_buffer_limits(UNSENT_BYTES)
        self._peers.open.add(self)
        if len(self._peers.open) > self._peers.limit:
            if not self._peers.idle:
                advice = "retry shortly, or raise ulimit -n"
                self._refuse(503, f"all {self._peers.limit} connections are in use; {advice}")
                return
            next(iter(self._peers.idle)).drop()
        self._drop_after(HEAD_S)

    def connection_lost(self, error: Exception | None) -> None:
        super().connection_lost(error)
        self._peers.leave(self)
        for timer in filter(None, (self._idle_timer, self._unread_timer)):
            timer.cancel()

    def drop(self) -> None:
        self._peers.leave(self)
        self.transport.abort()

    def _drop_after(self, seconds: float | None) -> None:
        """Drops it after so long, or with None keeps it, as while a request is served."""
        if self._idle_timer:
            self._idle_timer.cancel()
        if seconds is None:
            self._peers.idle.pop(self, None)
        elif self in self._peers.open:
            self._peers.idle[self] = None
            self._idle_timer = self.loop.call_later(seconds, self.drop)

    def _refuse(self, status: int, message: str) -> None:
        if self.cycle and not self.cycle.response_complete:
            self.drop()  # its request fails as one whose client has left
            return
        ctx, code = RequestContext(), _CODES[status]
        error = ApiError(status, message, code)
        response = error_response(self._peers.tracer, ctx, {}, error)
        log_failure(ctx, {})
        lines = [f"HTTP/1.1 {status} {HTTPStatus(status).phrase}".encode(), b"connection: close"]
        lines += [b"%s: %s" % header for header in response.raw_headers]
        self.transport.write(b"\r\n".join([*lines, b"", bytes(response.body)]))
        self.transport.close()
        self._drop_after(HEAD_S)

    def _refuse_head(self) -> None:
        self._refuse(431, f"the headers are over {MAX_HEAD_BYTES >> 10} KiB; send less")

    def _parse(self, data: bytes) -> None:
        """The parser skips the body of a request that offers an upgrade, as Java's do to h2c.

        So such a request is parsed again without the offer. (uvicorn's other parser, h11, needs no
        help, but a body of tiny chunks would hold the event loop over a hundred times as long.)
        """
        while not self.transport.is_closing():
            try:
                self.parser.feed_data(data)
                return
            except httptools.HttpParserError:
                self._refuse(400, "this is not valid HTTP/1.1; TLS and HTTP/2 need a proxy")
            except httptools.HttpParserUpgrade as upgrade:
                method, version = self.parser.get_method(), self.parser.get_http_version()
                if method == b"CONNECT":
                    self._refuse(400, "this server is no proxy; make it the client's base URL")
                lines = [b"%s %s HTTP/%s" % (method, self.url, version.encode())]
                lines += [b"%s: %s" % header for header in self.headers if header[0] != b"upgrade"]
                data = b"\r\n".join([*lines, b"", data[upgrade.args[0] :]])
                self.parser = httptools.HttpRequestParser(self)

    def data_received(self, data: bytes) -> None:
        self._head_bytes += len(data)
        self._unset_keepalive_if_required()
        self._parse(data)
        if self.transport.is_closing():
            return
        if self._head_bytes > MAX_HEAD_BYTES:
            self._refuse_head()
        elif self._head_bytes and self in self._peers.idle and self not in self._peers.in_head:
            self._peers.in_head[self] = None
            self._drop_after(HEAD_S)
            if len(self._peers.in_head) > MAX_UNFINISHED_HEADS:
                next(iter(self._peers.in_head)).drop()

    def on_headers_complete(self) -> None:
        self._head_bytes = 0
        self._peers.in_head.pop(self, None)
        if self.transport.is_closing():
            return
        if len(self.url) + sum(len(a) + len(b) + 4 for a, b in self.headers) > MAX_HEAD_BYTES:
            self._refuse_head()
        elif len(self.pipeline) >= MAX_PIPELINED:
            self.drop()
        elif not self.parser.should_upgrade():
            self._drop_after(None)
            super().on_headers_complete()
            if self.parser.get_http_version() == "1.0":
                _send_unchunked(self.cycle)

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        if not self.transport.is_closing():
            super().on_body(body)

    def on_message_complete(self) -> None:
        self._head_bytes = 0
        if not self.transport.is_closing() and not self.parser.should_upgrade():
            super().on_message_complete()

    def on_response_complete(self) -> None:
        if not self.pipeline:
            self._drop_after(KEEP_ALIVE_S)
        super().on_response_complete()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._unread_timer = self.loop.call_later(UNREAD_S, self.drop)

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._unread_timer:
            self._unread_timer.cancel()
