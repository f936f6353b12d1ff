"""The gateway's HTTP application."""

from functools import partial
from typing import Any

from fastapi import APIRouter, FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from bellpull.gateway.errors import ApiError
from bellpull.gateway.http import models, openapi, operations
from bellpull.gateway.http.absent import no_route
from bellpull.gateway.http.anthropic import routes as anthropic
from bellpull.gateway.http.auth import LOCAL_ORIGIN, AuthMiddleware
from bellpull.gateway.http.diagnosis import routes as diagnosis
from bellpull.gateway.http.errors import error_response
from bellpull.gateway.http.llama import infill, tokenizing
from bellpull.gateway.http.llama import routes as llama
from bellpull.gateway.http.middleware import ContextMiddleware
from bellpull.gateway.http.ollama import embeddings as ollama_embeddings
from bellpull.gateway.http.ollama import generation as ollama_generation
from bellpull.gateway.http.ollama import models as ollama_models
from bellpull.gateway.http.openai import responses
from bellpull.gateway.http.openai import routes as openai
from bellpull.gateway.http.pages import routes as pages
from bellpull.gateway.http.vectors import embeddings, rerank
from bellpull.gateway.limits.context import request_context
from bellpull.gateway.service import Gateway


async def _on_error(gateway: Gateway, request: Request, error: Exception) -> Response:
    headers = {}
    if isinstance(error, HTTPException):
        headers = dict(error.headers or {})
        asked = (request.method, request.scope["path"])
        error = no_route(*asked, headers.get("Allow"), gateway.settings.has_pages)
    assert isinstance(error, ApiError)
    response = error_response(gateway.tracer, request_context(), request.scope, error)
    response.headers.update(headers)
    return response


def make_app(gateway: Gateway) -> FastAPI:
    # FastAPI's documentation pages load from a CDN.
    # FastAPI's telemetry would repeat the request's span, and cost time for every token.
    off: Any = {"tracing": False, "metrics": False, "logs": False}
    app = FastAPI(title="Bellpull", openapi_url=None, telemetry=off, redirect_slashes=False)
    versioned = APIRouter()
    for module in (openai, responses, anthropic, models):
        module.add_routes(versioned, gateway)
    for prefix in ("/v1", ""):  # a base URL is often given without /v1
        app.include_router(versioned, prefix=prefix, include_in_schema=bool(prefix))
    openai.add_completions(app.router, gateway)
    for module in (llama, infill, tokenizing, embeddings, rerank, operations, diagnosis):
        module.add_routes(app.router, gateway)
    for module in (ollama_generation, ollama_embeddings, ollama_models):
        module.add_routes(app.router, gateway)
    openapi.add_routes(app)
    if gateway.settings.has_pages:
        pages.add_routes(app.router, gateway)
    for kind in (ApiError, HTTPException):
        app.add_exception_handler(kind, partial(_on_error, gateway))
    app.add_middleware(AuthMiddleware, gateway=gateway)
    if origins := gateway.settings.allowed_origins:
        # Middleware that is added later runs earlier, and a CORS preflight has no key.
        app.add_middleware(
            CORSMiddleware,
            allow_origins=origins,
            allow_origin_regex=LOCAL_ORIGIN.pattern if "localhost" in origins else None,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=["x-trace-id", "x-request-id", "retry-after"],
        )
    app.add_middleware(ContextMiddleware, gateway=gateway)
    return app
