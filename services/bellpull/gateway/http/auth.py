"""Finds out who is asking, and refuses whoever has no key or too many requests open."""

import asyncio

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from bellpull.gateway.errors import ApiError
from bellpull.gateway.http.errors import HEALTH_PATHS, error_response
from bellpull.gateway.http.pages import routes as pages
from bellpull.gateway.limits.budget import Charge
from bellpull.gateway.limits.context import Client, RequestContext, request_context
from bellpull.gateway.service import Gateway


class AuthMiddleware:
    def __init__(self, app: ASGIApp, gateway: Gateway) -> None:
        self._app = app
        self._gateway = gateway

    def _client(self, scope: Scope) -> Client:
        keys = self._gateway.keys
        if not keys.is_required:
            return Client(owner=(scope.get("client") or [""])[0])
        headers = Headers(scope=scope)
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        for key in (bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")):
            if client := keys.find(key.strip().encode("latin-1")):
                return client
        message = "the API key is missing or wrong; send it as `Authorization: Bearer KEY`"
        raise ApiError(401, message, "invalid_api_key")

    def _admit(self, scope: Scope, ctx: RequestContext) -> None:
        ctx.client = self._client(scope)
        ctx.charges["request"] = Charge(self._gateway.budgets.requests, ctx.client.owner)
        if not ctx.charges["request"].try_resize(1):
            message = "too many requests are open; retry shortly, or raise ulimit -n"
            raise ApiError(429, message, "queue_full")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        ctx, error = request_context(), None
        if scope["path"] not in HEALTH_PATHS and not pages.is_public(scope["path"]):
            try:
                self._admit(scope, ctx)
            except ApiError as refused:
                error = refused.with_traceback(None)
        # Only a few requests begin in each turn of the event loop, or a burst would stall streams.
        owner = ctx.client.owner or ("refused" if error else "open")
        turn = await self._gateway.budgets.arrivals.take(owner)
        asyncio.get_running_loop().call_soon(turn.release)
        app = error_response(self._gateway.tracer, ctx, scope, error) if error else self._app
        await app(scope, receive, send)
