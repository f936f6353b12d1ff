"""The gateway's HTTP application."""

from functools import partial
from typing import Any

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from bellpull.gateway.errors import ApiError, quoted
from bellpull.gateway.http import operations
from bellpull.gateway.http.anthropic import routes as anthropic
from bellpull.gateway.http.auth import AuthMiddleware
from bellpull.gateway.http.errors import HEALTH_PATHS, error_response
from bellpull.gateway.http.llama import routes as llama
from bellpull.gateway.http.llama import tokenizing
from bellpull.gateway.http.middleware import ContextMiddleware
from bellpull.gateway.http.openai import responses
from bellpull.gateway.http.openai import routes as openai
from bellpull.gateway.http.pages import routes as pages
from bellpull.gateway.limits.context import request_context
from bellpull.gateway.service import Gateway


async def _on_error(gateway: Gateway, request: Request, error: Exception) -> Response:
    headers = {}
    if isinstance(error, HTTPException):
        message = (
            f"there is no route {request.method} {quoted(request.scope['path'])}; try "
            "POST /v1/chat/completions, POST /v1/completions or GET /v1/models"
        )
        headers = dict(error.headers or {})
        error = ApiError(error.status_code, message, cause="no such route")
    assert isinstance(error, ApiError)
    response = error_response(gateway.tracer, request_context(), request.scope, error)
    response.headers.update(headers)
    return response


class _UntilFleetIsKnown:
    """A proxy may send requests to a gateway that has just started, and has heard of no model."""

    def __init__(self, app: ASGIApp, gateway: Gateway) -> None:
        self._app = app
        self._knows_fleet = gateway.knows_fleet

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] not in HEALTH_PATHS:
            await self._knows_fleet.wait()
        await self._app(scope, receive, send)


def make_app(gateway: Gateway) -> FastAPI:
    # FastAPI's documentation pages load from a CDN, and would not know the bodies.
    # FastAPI's telemetry would repeat the request's span, and cost time for every token.
    off: Any = {"tracing": False, "metrics": False, "logs": False}
    app = FastAPI(title="Bellpull", openapi_url=None, telemetry=off)
    for prefix in ("/v1", ""):  # a base URL is often given without /v1
        for dialect in (openai, responses, anthropic):
            app.include_router(dialect.routes(gateway), prefix=prefix)
    app.include_router(llama.routes(gateway))
    app.include_router(tokenizing.routes(gateway))
    app.include_router(operations.routes(gateway))
    if gateway.settings.has_pages:
        app.include_router(pages.routes(gateway))
    for kind in (ApiError, HTTPException):
        app.add_exception_handler(kind, partial(_on_error, gateway))
    app.add_middleware(_UntilFleetIsKnown, gateway=gateway)
    app.add_middleware(AuthMiddleware, gateway=gateway)
    if origins := gateway.settings.allowed_origins:
        # Middleware that is added later runs earlier, and a CORS preflight has no key.
        app.add_middleware(
            CORSMiddleware,
            allow_origins=origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=["x-trace-id", "x-request-id", "retry-after"],
        )
    app.add_middleware(ContextMiddleware, gateway=gateway)
    return app
