"""Parses a client's JSON, within limits on what it may become.

Three bytes of JSON can be a hundred in Python, and the parser holds the GIL. So the values are
counted first, over all the JSON of a request: its body, and what the body has inside strings.
"""

import codecs
import json
import re
from typing import Any

from bellpull.gateway.errors import ApiError, loggable_bad_request
from bellpull.gateway.limits.context import request_context

MAX_DEPTH = 32
MAX_COUNTS = {"objects and lists": 1 << 16, "strings": 1 << 18, "values": 1 << 21}
# Floats are slow to write out again, which the libraries do with the GIL held.
MAX_COUNTS["numbers with a fraction"] = 1 << 17
MAX_DIGITS = 320  # the largest double has 309
_SURROGATE = re.compile("[\ud800-\udfff]")


def _too_deep() -> ApiError:
    return loggable_bad_request(f"the JSON is nested more than {MAX_DEPTH} levels deep; flatten it")


def _count(kind: str, count: int) -> None:
    parsed = request_context().parsed
    if parsed[kind] + count > MAX_COUNTS[kind]:
        message = (
            f"the request's JSON has over {MAX_COUNTS[kind]} {kind}; send it in several requests"
        )
        raise loggable_bad_request(message, code="body_too_large")
    parsed[kind] += count


def _count_values(text: str) -> None:
    unescaped = text.replace("\\\\", "").replace('\\"', "")
    _count("strings", unescaped.count('"') // 2)
    outside = "".join(unescaped.split('"')[::2])
    _count("objects and lists", outside.count("{") + outside.count("["))
    _count("values", outside.count(","))


def _mended(value: Any, depth: int = 0) -> Any:
    """Mends half a surrogate pair, as is left where a client cut a string."""
    if isinstance(value, str):
        if value.isascii() or not _SURROGATE.search(value):
            return value
        return codecs.decode(value.encode("utf-16", "surrogatepass"), "utf-16", "replace")
    if isinstance(value, dict | list) and depth >= MAX_DEPTH:
        raise _too_deep()
    if isinstance(value, dict):
        return {_mended(k): _mended(v, depth + 1) for k, v in value.items()}
    if isinstance(value, list):
        return [item if type(item) is int else _mended(item, depth + 1) for item in value]
    return value


# The parser lets other threads run only while it calls Python functions, such as these two.
def _integer(digits: str) -> int:
    if len(digits) > MAX_DIGITS:
        raise loggable_bad_request(
            f"the JSON has a number of over {MAX_DIGITS} digits; send it as a string"
        )
    return int(digits)


def _float(digits: str) -> float:
    _count("numbers with a fraction", 1)
    return float(digits)


def loads(text: str) -> Any:
    """Raises ValueError for what is not JSON."""
    _count_values(text)
    try:
        # Not strict: a line break typed inside a string has only one meaning.
        return _mended(json.loads(text, strict=False, parse_int=_integer, parse_float=_float))
    except RecursionError:
        raise _too_deep() from None
