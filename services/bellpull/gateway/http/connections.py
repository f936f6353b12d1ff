"""Bounds what a connection can take before it is a request: descriptors, memory and time."""

import asyncio
from collections import OrderedDict
from http import HTTPStatus
from typing import Any

from opentelemetry.trace import Tracer
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from bellpull.gateway.errors import ApiError
from bellpull.gateway.http.failures import log_failure, refusal
from bellpull.gateway.limits.visit import Visit

MOST_HEAD_BYTES = 64 << 10
MOST_UNFINISHED_HEADS = 256  # a head seldom takes more than one read
MOST_PIPELINED = 16
HEAD_S = 30.0
KEEP_ALIVE_S = 120.0  # longer than a load balancer keeps an idle connection
UNREAD_S = 120.0  # a client that takes nothing for this long is dropped
# For the kernel, and again for the event loop. Left alone, they would hide a slow reader behind
# megabytes of unsent data.
UNSENT_BYTES = 4 << 10


class Connections:
    """A server's. When there are too many, the one that has been idle longest makes room."""

    def __init__(self, most: int, tracer: Tracer) -> None:
        self.most = most
        self.tracer = tracer
        self.open: set[Connection] = set()
        self.idle: OrderedDict[Connection, None] = OrderedDict()
        self.in_head: OrderedDict[Connection, None] = OrderedDict()

    def leave(self, connection: "Connection") -> None:
        self.open.discard(connection)
        self.idle.pop(connection, None)
        self.in_head.pop(connection, None)


class Connection(HttpToolsProtocol):
    def __init__(self, all_: Connections, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._all = all_
        self._head_bytes = 0  # received since the parser last gave anything out
        self._idle_timer: asyncio.TimerHandle | None = None
        self._unread_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        transport.set_write_buffer_limits(UNSENT_BYTES)
        self._all.open.add(self)
        if len(self._all.open) > self._all.most:
            if not self._all.idle:
                advice = "retry shortly, or raise ulimit -n"
                self._refuse(503, f"all {self._all.most} connections are in use; {advice}")
                return
            next(iter(self._all.idle)).drop()
        self._idle_for(HEAD_S)

    def connection_lost(self, error: Exception | None) -> None:
        super().connection_lost(error)
        self._all.leave(self)
        for timer in filter(None, (self._idle_timer, self._unread_timer)):
            timer.cancel()

    def drop(self) -> None:
        self._all.leave(self)
        self.transport.abort()

    def _idle_for(self, seconds: float | None) -> None:
        """None says that a request is being served."""
        if self._idle_timer:
            self._idle_timer.cancel()
        if seconds is None:
            self._all.idle.pop(self, None)
        elif self in self._all.open:
            self._all.idle[self] = None
            self._idle_timer = self.loop.call_later(seconds, self.drop)

    def _refuse(self, status: int, message: str) -> None:
        if self.cycle and not self.cycle.response_complete:
            self.drop()  # its request fails as one whose client has left
            return
        visit, code = Visit(), "unavailable" if status == 503 else "headers_too_large"
        response = refusal(self._all.tracer, visit, {}, ApiError(status, message, code))
        log_failure(visit, {})
        lines = [f"HTTP/1.1 {status} {HTTPStatus(status).phrase}".encode(), b"connection: close"]
        lines += [b"%s: %s" % header for header in response.raw_headers]
        self.transport.write(b"\r\n".join([*lines, b"", bytes(response.body)]))
        self.transport.close()
        self._idle_for(HEAD_S)

    def _refuse_head(self) -> None:
        self._refuse(431, f"the headers are over {MOST_HEAD_BYTES >> 10} KiB; send less")

    def data_received(self, data: bytes) -> None:
        self._head_bytes += len(data)
        super().data_received(data)
        if self.transport.is_closing():
            return
        if self._head_bytes > MOST_HEAD_BYTES:
            self._refuse_head()
        elif self._head_bytes and self in self._all.idle and self not in self._all.in_head:
            self._all.in_head[self] = None
            self._idle_for(HEAD_S)
            if len(self._all.in_head) > MOST_UNFINISHED_HEADS:
                next(iter(self._all.in_head)).drop()

    def on_headers_complete(self) -> None:
        self._head_bytes = 0
        self._all.in_head.pop(self, None)
        if self.transport.is_closing():
            return
        if len(self.url) + sum(len(a) + len(b) + 4 for a, b in self.headers) > MOST_HEAD_BYTES:
            self._refuse_head()
        elif len(self.pipeline) >= MOST_PIPELINED:
            self.drop()
        else:
            self._idle_for(None)
            super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        if not self.transport.is_closing():
            super().on_body(body)

    def on_message_complete(self) -> None:
        self._head_bytes = 0
        if not self.transport.is_closing():
            super().on_message_complete()

    def on_response_complete(self) -> None:
        if not self.pipeline:
            self._idle_for(KEEP_ALIVE_S)
        super().on_response_complete()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._unread_timer = self.loop.call_later(UNREAD_S, self.drop)

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._unread_timer:
            self._unread_timer.cancel()
