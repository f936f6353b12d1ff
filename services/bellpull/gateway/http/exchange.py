"""What every request that goes to an engine has: a span, ids, an account and a watched client."""

import asyncio
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable

from opentelemetry.trace import SpanKind, StatusCode
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from bellpull.gateway.errors import ApiError, client_left, unavailable
from bellpull.gateway.http.errors import new_id, route_of
from bellpull.gateway.limits.context import request_context
from bellpull.gateway.request import Origin
from bellpull.gateway.service import Gateway
from bellpull.telemetry import names, tracing
from bellpull_schemas.messages import KeyUsage

FINGERPRINT = "x-system-fingerprint"

log = logging.getLogger(__name__)


async def when_client_leaves(receive: Receive, fail: Callable[[ApiError], object]) -> None:
    """Only once the body has been read."""
    while (await receive())["type"] != "http.disconnect":
        pass
    fail(client_left())


class Exchange(Response, ABC):
    """It reads the request too, so that a refusal has a trace and a trace id like any reply."""

    def __init__(self, gateway: Gateway, operation: str, id_prefix: str) -> None:
        super().__init__()
        self._gateway = gateway
        self._operation = operation
        self._ctx = request_context()
        self._ctx.id = new_id(id_prefix)
        self._loop = asyncio.get_running_loop()
        self._usage = KeyUsage(self._ctx.client.tenant, self._ctx.client.name, requests=1)

    @abstractmethod
    async def _serve(self, request: Request, origin: Origin, send: Send) -> None: ...

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, gateway, ctx = Request(scope, receive), self._gateway, self._ctx
        route, caller = route_of(scope), tracing.context_from(request.headers)
        tags = {names.OPERATION: self._operation, names.RESPONSE_ID: ctx.id}
        self._span = span = gateway.tracer.start_span(route, caller, SpanKind.SERVER, tags)
        origin = Origin(ctx.id, ctx.client, tracing.inside(span), self._loop.time())
        ctx.trace, ctx.trace_id = origin.trace, tracing.trace_id(origin.trace)
        self._stats = gateway.tracker.begin(ctx, route, caller)
        status, cause = 500, "the gateway failed; its log has the cause"
        try:
            await self._serve(request, origin, send)
            status, cause = (ctx.error.status, ctx.error.cause) if ctx.error else (200, "")
        except ApiError as error:
            status, cause = error.status, error.cause
            raise
        finally:
            self._stats.end(status, cause, self._usage)
            gateway.metrics.requests.labels(status).inc()
            self._usage.failed = int(status != 200)
            gateway.ledger.add_request(self._usage)
            span.set_attribute(names.HTTP_STATUS, status)
            if status >= 500:
                span.set_status(StatusCode.ERROR)
            span.end()

    async def _admit(self, kept_bytes: int, prompt_tokens: int) -> None:
        """Charges the request with what it keeps until it ends, and with its tokens."""
        gateway, ctx = self._gateway, self._ctx
        await ctx.charge("prompts", gateway.budgets.prompts, kept_bytes)
        ctx.release("reading")
        if gateway.is_closing:
            raise unavailable("this gateway is shutting down; retry")
        gateway.ledger.admit(ctx.client, prompt_tokens)

    def _log(self, origin: Origin, done: object) -> None:
        name, seconds = origin.client.name, self._loop.time() - origin.arrived
        log.info("%s: %s, in %.2f s%s", origin.id, done, seconds, name and f", for {name}")
