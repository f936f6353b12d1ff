"""Errors in each dialect's shape."""

from typing import Any

from starlette.responses import JSONResponse

from bellpull.gateway.errors import ApiError

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
}
_ANTHROPIC_TYPES = {**_TYPES, 413: "request_too_large", 500: "api_error", 503: "overloaded_error"}


def error_body(error: ApiError) -> dict[str, Any]:
    usual = "server_error" if error.status >= 500 else "invalid_request_error"
    kind = _TYPES.get(error.status, usual)
    return {
        "error": {"message": error.message, "type": kind, "param": error.param, "code": error.code}
    }


def anthropic_error(error: ApiError) -> dict[str, Any]:
    # Its clients shorten the conversation when they see these words.
    opening = "prompt is too long: " if error.code == "context_length_exceeded" else ""
    kind = _ANTHROPIC_TYPES.get(error.status, "invalid_request_error")
    return {"type": kind, "message": opening + error.message}


def error_response(
    error: ApiError, path: str, headers: dict[str, str] | None = None
) -> JSONResponse:
    headers = dict(headers or {})
    if error.status in (429, 503):
        headers["retry-after"] = str(error.retry_after_s)
    if error.status == 401:
        headers["www-authenticate"] = "Bearer"
    is_anthropic = path.removeprefix("/v1").startswith("/messages")
    body = {"type": "error", "error": anthropic_error(error)} if is_anthropic else error_body(error)
    return JSONResponse(body, error.status, headers)
