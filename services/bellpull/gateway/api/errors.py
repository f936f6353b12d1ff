from starlette.responses import JSONResponse

from bellpull.gateway.api.openai_shapes import error_body
from bellpull.gateway.errors import ApiError

RETRY_AFTER_S = 1


def error_response(error: ApiError, headers: dict[str, str] | None = None) -> JSONResponse:
    headers = dict(headers or {})
    if error.status in (429, 503):
        headers["retry-after"] = str(RETRY_AFTER_S)
    if error.status == 401:
        headers["www-authenticate"] = "Bearer"
    return JSONResponse(error_body(error), error.status, headers)
