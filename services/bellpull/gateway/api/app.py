"""The gateway's HTTP application."""

from typing import Any

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from bellpull.gateway.api import openai, operations
from bellpull.gateway.api.errors import error_response
from bellpull.gateway.api.keys import KeyCheck
from bellpull.gateway.errors import ApiError, quoted
from bellpull.gateway.service import Gateway


async def _on_error(request: Request, error: Exception) -> Response:
    if isinstance(error, ApiError):
        return error_response(error)
    if isinstance(error, HTTPException):
        message = (
            f"there is no route {request.method} {quoted(request.url.path)}; try "
            "POST /v1/chat/completions, POST /v1/completions or GET /v1/models"
        )
        return error_response(ApiError(error.status_code, message), dict(error.headers or {}))
    return error_response(ApiError(500, "the gateway failed; its log has the cause"))


def make_app(gateway: Gateway) -> FastAPI:
    # FastAPI's documentation pages load from a CDN, and would not know the bodies.
    # Its own telemetry would repeat the request's span, and cost time for every token.
    off: Any = {"tracing": False, "metrics": False, "logs": False}
    app = FastAPI(title="Bellpull", openapi_url=None, telemetry=off)
    app.include_router(operations.routes(gateway))
    for prefix in ("/v1", ""):  # a base URL is often given without /v1
        app.include_router(openai.routes(gateway), prefix=prefix)
    for kind in (ApiError, HTTPException, Exception):
        app.add_exception_handler(kind, _on_error)
    app.add_middleware(KeyCheck, keys=gateway.settings.api_keys)
    if origins := gateway.settings.allowed_origins:
        # Added last, so it comes first: a preflight has no key.
        app.add_middleware(
            CORSMiddleware,
            allow_origins=origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=["x-trace-id", "x-request-id", "retry-after"],
        )
    return app
