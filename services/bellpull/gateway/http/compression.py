"""Undoes a request's Content-Encoding, without ever making more than the body's limit."""

import sys
import zlib
from collections.abc import Callable
from functools import partial
from typing import Any

from starlette.datastructures import Headers

from bellpull.gateway.errors import ApiError, loggable_bad_request, quoted

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

MAX_FRAMES = 16  # each costs a copy of the rest of the body, and clients send one
DECODERS: dict[str, Callable[[], Any]] = {
    "gzip": partial(zlib.decompressobj, 16 + zlib.MAX_WBITS),
    "deflate": zlib.decompressobj,
    "zstd": zstd.ZstdDecompressor,
}


def content_encoding(headers: Headers) -> str | None:
    name = ", ".join(headers.getlist("content-encoding")).lower()
    if name in ("", "identity"):
        return None
    if (name := name.removeprefix("x-")) not in DECODERS:
        advice = f"send one of {', '.join(DECODERS)}, or none"
        message = f"the Content-Encoding {quoted(name)} is not supported; {advice}"
        raise ApiError(415, message, "unsupported_encoding", cause="an unknown Content-Encoding")
    return name


def decompressed(data: bytes | bytearray, encoding: str, max_bytes: int) -> bytes:
    """Stops after `max_bytes`."""
    whole = b""
    problem = f"it has over {MAX_FRAMES} frames"
    try:
        for _ in range(MAX_FRAMES):
            decoder = DECODERS[encoding]()
            part: bytes = decoder.decompress(data, max_bytes - len(whole))
            whole += part
            data = decoder.unused_data
            if len(whole) == max_bytes or (decoder.eof and not data):
                return whole
            if not decoder.eof:
                problem = "it is cut short"
                break
    except (zlib.error, zstd.ZstdError) as error:
        problem = str(error)
    what = f"{encoding}, which its Content-Encoding names"
    raise loggable_bad_request(f"the request body cannot be read as {what}: {problem}")
