"""The outermost middleware: it sets the request's context up, and logs the request's failure."""

import asyncio
import re

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from bellpull.gateway.errors import as_api_error
from bellpull.gateway.http.auth import check_origin
from bellpull.gateway.http.errors import error_response, log_failure, route_of
from bellpull.gateway.limits.context import CURRENT, RequestContext
from bellpull.gateway.service import Gateway

# A large response goes out in parts, so that its charges last until the client has it.
PART_BYTES = 64 << 10


def _plain_path(path: str) -> str:
    """Without the extra slashes of a base URL or a client. Those in a model's name stay."""
    route, models, name = path.partition("/models/")
    return (re.sub("/+", "/", route + models) + name).rstrip("/") or "/"


class ContextMiddleware:
    def __init__(self, app: ASGIApp, gateway: Gateway) -> None:
        self._app = app
        self._gateway = gateway

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        ctx = RequestContext(arrived=asyncio.get_running_loop().time())
        settings, has_started = self._gateway.settings, False
        # uvicorn keeps the original, and so still leaves the body out of its answer to a HEAD.
        method = "GET" if scope["method"] == "HEAD" else scope["method"]
        scope = {**scope, "method": method, "path": _plain_path(scope["path"])}

        async def send_in_parts(message: Message) -> None:
            nonlocal has_started
            has_started = True
            if len(body := message.get("body", b"")) > PART_BYTES:
                for at in range(0, len(body), PART_BYTES):
                    await send({**message, "body": body[at : at + PART_BYTES], "more_body": True})
                message = {**message, "body": b""}
            await send(message)

        outer = CURRENT.set(ctx)
        try:
            check_origin(Headers(scope=scope), settings.allowed_hosts, settings.allowed_origins)
            await self._app(scope, receive, send_in_parts)
        except Exception as raised:
            response = error_response(self._gateway.tracer, ctx, scope, as_api_error(raised))
            if not has_started:
                await response(scope, receive, send)
        finally:
            ctx.release(*ctx.charges)
            log_failure(ctx, scope)
            if ctx.error and ctx.trace is None:  # a request for an engine has its stats already
                stats = self._gateway.tracker.begin(ctx, route_of(scope))
                stats.end(ctx.error.status, ctx.error.cause)
            ctx.error = None  # its traceback holds the body, in a cycle
            CURRENT.reset(outer)
