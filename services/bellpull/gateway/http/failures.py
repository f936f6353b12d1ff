"""What a failed request leaves behind: ids for its client, and one line in the log."""

import logging
from collections.abc import Mapping

from opentelemetry.trace import SpanKind, Tracer
from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import Scope

from bellpull.gateway.errors import ApiError
from bellpull.gateway.http.error_bodies import error_response
from bellpull.gateway.http.writers import new_id
from bellpull.gateway.limits.visit import Visit
from bellpull.telemetry import names, tracing

HEALTH_PATHS = ("/health", "/v1/health")

log = logging.getLogger(__name__)


def ids_of(visit: Visit) -> dict[str, str]:
    return {"x-trace-id": visit.trace_id, "x-request-id": visit.id}


def _route(scope: Scope) -> str:
    """A path that is no route is the client's text, and might even be a key."""
    route = scope.get("route")
    if route is None:
        return "a request"
    return f"{scope['method']} {route.path if scope.get('path_params') else scope['path']}"


def note(tracer: Tracer, visit: Visit, scope: Scope, error: ApiError) -> None:
    """A request for text has its ids already. Any other gets them here."""
    if scope.get("path") in HEALTH_PATHS and error.status == 503:
        return  # it is the answer, and a proxy asks twice a second
    visit.error = error
    if not visit.id:
        visit.id = new_id("req_")
        parent = tracing.context_from(Headers(raw=scope.get("headers", [])))
        attributes: dict[str, str | int] = {
            names.RESPONSE_ID: visit.id,
            names.HTTP_STATUS: error.status,
        }
        span = tracer.start_span(_route(scope), parent, SpanKind.SERVER, attributes)
        visit.trace_id = tracing.trace_id(tracing.inside(span))
        span.end()


def refusal(
    tracer: Tracer, visit: Visit, scope: Scope, error: ApiError, headers: Mapping[str, str] = {}
) -> Response:
    note(tracer, visit, scope, error)
    ids = ids_of(visit) if visit.id else {}
    return error_response(error, scope.get("path", ""), {**headers, **ids})


def log_failure(visit: Visit, scope: Scope) -> None:
    if error := visit.error:
        log.warning(
            "%s failed: status=%d key=%r cause=%r request=%s trace=%s",
            *(_route(scope), error.status, visit.client.name or "none", error.cause),
            *(visit.id, visit.trace_id),
        )
