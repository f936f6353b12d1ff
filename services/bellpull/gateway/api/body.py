"""Reads a request's JSON, whatever content type it claims, within stated limits."""

import codecs
import json
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator
from starlette.requests import ClientDisconnect, Request

from bellpull.gateway.errors import ApiError, bad_request, client_left, quoted
from bellpull.gateway.offload import offload, refuse_if_crowded

MAX_BODY_BYTES = 8 << 20
MAX_IMAGE_BODY_BYTES = 32 << 20  # where a model takes images
MAX_DEPTH = 32

Body = TypeVar("Body", bound=BaseModel)


class Fields(BaseModel):
    """A null field counts as left out. Inside a schema or a tool's arguments it is a value."""

    model_config = ConfigDict(extra="allow", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {name: value for name, value in given.items() if value is not None}


def _too_large(limit: int) -> ApiError:
    message = f"the request body is over the limit of {limit >> 20} MiB; send less"
    return ApiError(413, message, "body_too_large")


def _too_deep() -> ApiError:
    return bad_request(f"the JSON is nested more than {MAX_DEPTH} levels deep; flatten it")


def clean(value: Any, depth: int = 0) -> Any:
    """Mends half a surrogate pair, which a client's cut can leave."""
    if isinstance(value, str):
        if value.isascii():
            return value
        return codecs.decode(value.encode("utf-16", "surrogatepass"), "utf-16", "replace")
    if isinstance(value, dict | list) and depth >= MAX_DEPTH:
        raise _too_deep()
    if isinstance(value, dict):
        return {clean(k): clean(v, depth + 1) for k, v in value.items()}
    if isinstance(value, list):
        return [item if type(item) is int else clean(item, depth + 1) for item in value]
    return value


def parse(data: bytes, kind: type[Body]) -> Body:
    try:
        # Not strict: a line break typed inside a string has only one meaning.
        fields = clean(json.loads(data, strict=False))
    except RecursionError:
        raise _too_deep() from None
    except UnicodeDecodeError:
        raise bad_request("the request body is not UTF-8; save or send it as UTF-8") from None
    except ValueError as error:
        raise bad_request(f"the request body is not valid JSON: {error}") from None
    if not isinstance(fields, dict):
        raise bad_request("the request body must be a JSON object")
    return validated(fields, kind)


def validated(fields: dict[str, Any], kind: type[Body]) -> Body:
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        first = error.errors(include_url=False)[0]
        param = ".".join(str(part) for part in first["loc"])
        given = "" if first["type"] == "missing" else f" is {quoted(first['input'])}"
        reason = first["msg"][:1].lower() + first["msg"][1:]
        raise bad_request(f"`{param}`{given}: {reason}", param) from None


async def read_body(request: Request, kind: type[Body], limit: int = MAX_BODY_BYTES) -> Body:
    length = request.headers.get("content-length", "")
    if length.isdecimal() and int(length) > limit:
        raise _too_large(limit)
    data = bytearray()
    try:
        async for chunk in request.stream():
            data += chunk
            if len(data) > limit:
                raise _too_large(limit)
    except ClientDisconnect:
        raise client_left() from None
    refuse_if_crowded(len(data))
    return await offload(len(data), lambda: parse(bytes(data), kind))
