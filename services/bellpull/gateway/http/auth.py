"""Finds out who is asking, and refuses whoever has no key or too many requests open."""

import asyncio

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from bellpull.gateway.errors import ApiError
from bellpull.gateway.http.failures import HEALTH_PATHS, refusal
from bellpull.gateway.http.pages import routes as pages
from bellpull.gateway.limits.budget import Charge
from bellpull.gateway.limits.visit import Client, Visit, current
from bellpull.gateway.service import Gateway


class KeyCheck:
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

    def _admit(self, scope: Scope, visit: Visit) -> None:
        visit.client = self._client(scope)
        visit.charges["request"] = Charge(self._gateway.budgets.requests, visit.client.owner)
        if not visit.charges["request"].try_resize(1):
            message = "too many requests are open; retry shortly, or raise ulimit -n"
            raise ApiError(429, message, "queue_full")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        visit, error = current(), None
        if scope["path"] not in HEALTH_PATHS and not pages.is_open(scope["path"]):
            try:
                self._admit(scope, visit)
            except ApiError as refused:
                error = refused.with_traceback(None)
        # Thousands may arrive at once, and the streams run only between turns of the event loop.
        owner = visit.client.owner or ("refused" if error else "open")
        turn = await self._gateway.budgets.door.take(owner)
        asyncio.get_running_loop().call_soon(turn.release)
        app = refusal(self._gateway.tracer, visit, scope, error) if error else self._app
        await app(scope, receive, send)
