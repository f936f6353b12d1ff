"""An error as each dialect writes it, with ids for the client and one line for the log."""

import logging
import secrets
from typing import Any

from opentelemetry.trace import SpanKind, Tracer
from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import Scope

from bellpull.gateway.errors import ApiError, PromptTooLongError
from bellpull.gateway.http.compression import DECODERS
from bellpull.gateway.limits.context import RequestContext
from bellpull.telemetry import names, tracing

HEALTH_PATHS = ("/health", "/v1/health")
_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
    501: "not_supported_error",
}
_ANTHROPIC_TYPES = {**_TYPES, 413: "request_too_large", 500: "api_error", 503: "overloaded_error"}

log = logging.getLogger(__name__)


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def openai_error(error: ApiError) -> dict[str, Any]:
    usual = "server_error" if error.status >= 500 else "invalid_request_error"
    kind = _TYPES.get(error.status, usual)
    body = {"message": error.message, "type": kind, "param": error.param, "code": error.code}
    if isinstance(error, PromptTooLongError):
        # llama-server's clients use the same routes. They read `type`, and OpenAI's read `code`.
        counts = {"n_ctx": error.context_tokens, "n_prompt_tokens": error.prompt_tokens}
        return {**body, "type": "exceed_context_size_error", **counts}
    return body


def anthropic_error(error: ApiError) -> dict[str, Any]:
    kind = _ANTHROPIC_TYPES.get(error.status, "invalid_request_error")
    return {"type": kind, "message": error.message}


def route_of(scope: Scope) -> str:
    """For the log. An unknown path is the client's text, and might even be a key."""
    if (route := scope.get("route")) is None:
        return "a request"
    return f"{scope['method']} {route.path if scope.get('path_params') else scope['path']}"


def error_response(
    tracer: Tracer, ctx: RequestContext, scope: Scope, error: ApiError
) -> JSONResponse:
    path, headers = scope.get("path", ""), {}
    # A 503 from /health is an answer and no failure, and a proxy asks twice a second.
    if path not in HEALTH_PATHS or error.status != 503:
        ctx.error = error
        if not ctx.id:  # a request for text has its ids and its span already
            ctx.id = new_id("req_")
            parent = tracing.context_from(Headers(raw=scope.get("headers", [])))
            facts: dict[str, Any] = {names.RESPONSE_ID: ctx.id, names.HTTP_STATUS: error.status}
            with tracer.start_span(route_of(scope), parent, SpanKind.SERVER, facts) as span:
                ctx.trace_id = tracing.trace_id(tracing.inside(span))
        headers = ctx.id_headers()
    if error.status in (429, 503):
        headers["retry-after"] = str(error.retry_after_s)
    if error.status == 501:
        headers["x-should-retry"] = "false"  # the SDKs would retry any other status from 500 up
    if error.status == 415:
        headers["accept-encoding"] = ", ".join(DECODERS)
    if error.status == 401:
        headers["www-authenticate"] = "Bearer"
    if path.removeprefix("/v1").startswith("/messages"):
        body = {"type": "error", "error": anthropic_error(error)}
        return JSONResponse(body, error.status, headers)
    if path.startswith("/api/"):  # Ollama's
        return JSONResponse({"error": error.message}, error.status, headers)
    return JSONResponse({"error": openai_error(error)}, error.status, headers)


def log_failure(ctx: RequestContext, scope: Scope) -> None:
    if error := ctx.error:
        log.warning(
            "%s failed: status=%d key=%r cause=%r request=%s trace=%s",
            *(route_of(scope), error.status, ctx.client.name or "none", error.cause),
            *(ctx.id, ctx.trace_id),
        )
