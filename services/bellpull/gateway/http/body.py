"""Reads a request's JSON, whatever content type it claims, within stated limits."""

import asyncio
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, ConfigDict, FailFast, ValidationError, model_validator
from starlette.requests import ClientDisconnect, Request

from bellpull.gateway.errors import ApiError, bad_request, client_left, loggable_bad_request, quoted
from bellpull.gateway.http.compression import content_encoding, decompressed
from bellpull.gateway.limits.budget import Budgets, MemoryBudget
from bellpull.gateway.limits.context import request_context
from bellpull.gateway.limits.offload import offload
from bellpull.gateway.text import json_text

MAX_BODY_BYTES = 8 << 20
MAX_IMAGE_BODY_BYTES = 32 << 20  # where a model takes images
# An upload has so long, and a second more for each UPLOAD_RATE bytes that arrive.
UPLOAD_S = 30.0
UPLOAD_RATE = 32 << 10
# The most memory that parsing takes, in bytes, for each byte of a body and each of these signs.
MEMORY_PER_BYTE = 8
MEMORY_PER_SIGN = {b"{": 1000, b"[": 150, b",": 60}

Body = TypeVar("Body", bound=BaseModel)
T = TypeVar("T")
# The type of every list in a body. Without FailFast, each wrong item would get its own error.
Items = Annotated[list[T], FailFast()]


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


def parse(data: bytes | bytearray, kind: type[Body]) -> Body:
    try:
        fields = json_text.loads(data.decode("utf-8-sig", "surrogatepass"))
    except UnicodeDecodeError:
        raise loggable_bad_request(
            "the request body is not UTF-8; save or send it as UTF-8"
        ) from None
    except ValueError as error:
        cause = "the request body is not valid JSON"
        raise bad_request(f"{cause}: {error}", cause=cause) from None
    if not isinstance(fields, dict):
        raise loggable_bad_request("the request body must be a JSON object")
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


async def _upload(budget: MemoryBudget, request: Request, limit: int) -> bytearray:
    """The body is not read until there is memory for it, so TCP holds the client back."""
    ctx, length = request_context(), request.headers.get("content-length", "")
    if (expected := int(length) if length.isdecimal() else budget.LARGE_BYTES - 1) > limit:
        raise _too_large(limit)
    await ctx.charge("upload", budget, expected)
    data, now = bytearray(), asyncio.get_running_loop().time
    try:
        async with asyncio.timeout(UPLOAD_S) as timeout:
            async for chunk in request.stream():
                data += chunk
                if len(data) > limit:
                    raise _too_large(limit)
                left_s = (timeout.when() or 0) - now() + len(chunk) / UPLOAD_RATE
                if len(data) > expected:  # it came with no length, and is a large one
                    timeout.reschedule(None)
                    await ctx.charge("upload", budget, expected := limit)
                timeout.reschedule(now() + min(UPLOAD_S, left_s))
    except ClientDisconnect:
        raise client_left() from None
    except TimeoutError:
        message = (
            f"the request body stopped for {UPLOAD_S:g} s, or came at under "
            f"{UPLOAD_RATE >> 10} KiB a second; send it again"
        )
        raise ApiError(408, message, "request_timeout") from None
    return data


async def read_body(
    budgets: Budgets, request: Request, kind: type[Body], limit: int = MAX_BODY_BYTES
) -> Body:
    ctx, encoding = request_context(), content_encoding(request.headers)
    sent = await _upload(budgets.uploads, request, limit)

    # This runs twice, so that a request that waits for memory holds only what it has sent.
    def plain() -> bytes | bytearray:
        return decompressed(sent, encoding, limit + 1) if encoding else sent

    def measure() -> tuple[int, int]:
        if len(data := plain()) > limit:
            raise _too_large(limit)
        signs = sum(data.count(sign) * each for sign, each in MEMORY_PER_SIGN.items())
        return len(data), MEMORY_PER_BYTE * len(data) + signs

    ctx.body_bytes, memory = await offload(limit if encoding else len(sent) // 16, measure)
    await ctx.charge("reading", budgets.reading, memory)
    ctx.release("upload")
    return await offload(max(ctx.body_bytes, len(sent)), lambda: parse(plain(), kind))
