"""Refuses web pages of other sites, and clients without a key or with too many requests open."""

import asyncio
import ipaddress
import re
from collections.abc import Collection
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from bellpull.gateway.errors import ApiError, quoted
from bellpull.gateway.http.errors import HEALTH_PATHS, error_response
from bellpull.gateway.http.pages import routes as pages
from bellpull.gateway.limits.budget import Charge
from bellpull.gateway.limits.context import Client, RequestContext, request_context
from bellpull.gateway.service import Gateway

# What `--allow-origin localhost` stands for.
LOCAL_ORIGIN = re.compile(r"https?://(localhost|127\.0\.0\.1|\[::1\])(:\d+)?")


def host_name(authority: str) -> str:
    """From a Host header, or from a value of --allow-host."""
    try:
        name = urlsplit(authority if "://" in authority else f"//{authority}").hostname
    except ValueError:
        name = None
    return (name or authority).rstrip(".")


def _cannot_be_rebound(name: str) -> bool:
    """In DNS rebinding, a site points its own name at this machine to pass as the same origin."""
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return name in ("", "localhost") or name.endswith(".localhost")
    return True


def check_origin(headers: Headers, hosts: Collection[str], origins: Collection[str]) -> None:
    host = headers.get("host", "")
    if not ("*" in hosts or (name := host_name(host)) in hosts or _cannot_be_rebound(name)):
        message = (
            f"this server does not answer to the name {quoted(name)}; "
            "use localhost, or start it with --allow-host NAME"
        )
        raise ApiError(403, message, "host_not_allowed")
    if (origin := headers.get("origin")) is None or "*" in origins or origin.lower() in origins:
        return
    if "localhost" in origins and LOCAL_ORIGIN.fullmatch(origin):
        return
    # A proxy may have changed the Host, and then only the browser knows.
    is_own = headers.get("sec-fetch-site") == "same-origin"
    if not is_own and origin.lower().partition("://")[2] != (host.lower() or None):
        message = (
            f"pages of {quoted(origin)} may not use this server; "
            "start it with --allow-origin ORIGIN"
        )
        raise ApiError(403, message, "origin_not_allowed")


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
        # A proxy may send requests to a gateway that has just started, and has heard of no model.
        if not error and scope["path"] not in HEALTH_PATHS:
            await self._gateway.knows_fleet.wait()
        await app(scope, receive, send)
