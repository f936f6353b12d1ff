"""Finds a request's id or a trace's in whatever was pasted."""

import re

_REQUEST = re.compile(r"(?<![a-z])[a-z]+[-_][0-9a-f]{24}(?![0-9a-f])")
_TRACE = re.compile(r"(?<![0-9a-f])[0-9a-f]{32}(?![0-9a-f])")
# As some tracing tools show one, in the form of a UUID.
_DASHED_TRACE = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")


def id_in(text: str) -> str | None:
    """The id may be in a header, a line of the log, a `traceparent` or a link to Jaeger."""
    text = text.lower()
    if found := _REQUEST.search(text) or _TRACE.search(text):
        return found[0]
    return found[0].replace("-", "") if (found := _DASHED_TRACE.search(text)) else None
