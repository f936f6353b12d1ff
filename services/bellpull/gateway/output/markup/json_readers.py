"""Reads the JSON of a call as it arrives."""

import contextlib
import json

from bellpull.gateway.output.markup.base import MarkupReader
from bellpull.gateway.output.markup.scanner import Reading, Sink


def _read_string(reader: MarkupReader, sink: Sink) -> Reading[None]:
    """Reads from after the opening quote."""
    while (found := (yield from reader.until(('"', "\\"), sink))) == "\\":
        sink(found + (yield from reader.character()))
    sink(found)


def _read_value(reader: MarkupReader, sink: Sink, closers: tuple[str, ...] = ()) -> Reading[None]:
    """Passes one JSON value on as it is written. A closer ends it, balanced or not."""
    yield from reader.span()
    if (yield from reader.peek()) not in ("{", "[", '"'):
        sink((yield from reader.span(r"\w.+-")))
        return
    depth = 0
    while (found := (yield from reader.until((*'{[]}"', *closers), sink))) not in ("", *closers):
        sink(found)
        if found == '"':
            yield from _read_string(reader, sink)
        else:
            depth += 1 if found in "{[" else -1
        if depth == 0:
            return


def _read_text(reader: MarkupReader) -> Reading[str]:
    """The next value, decoded, or "" if it is no string."""
    written: list[str] = []
    yield from _read_value(reader, written.append)
    if written[:2] == ["", '"']:
        with contextlib.suppress(ValueError):
            return str(json.loads("".join(written), strict=False).encode(errors="replace"), "utf-8")
    return ""


def read_arguments(reader: MarkupReader, sink: Sink, closers: tuple[str, ...]) -> Reading[None]:
    yield from reader.span()
    if (first := (yield from reader.peek())) == "{":
        yield from _read_value(reader, sink, closers)
    elif first:  # null, or JSON inside a string, as in the API
        sink((yield from _read_text(reader)) or "{}")


def _read_object(
    reader: MarkupReader, closers: tuple[str, ...], only_offered: bool
) -> Reading[bool]:
    """{"name": ..., "arguments": ...} in any order, streamed if the name comes first."""
    out, name, has_arguments = reader.out, "", False
    early: list[str] = []
    if not (yield from reader.take("{")):
        return False
    while True:
        yield from reader.span(r"\s,")
        if (yield from reader.peek()) != '"':
            break
        key = yield from _read_text(reader)
        yield from reader.span(r"\s:")
        if key == "name" and not name:
            name = yield from _read_text(reader)
            if not name or (only_offered and name not in reader.tools):
                return False
            reader.unmark()
            out.call(name)
            out.arguments("".join(early))
        elif key in ("arguments", "parameters") and not has_arguments:
            has_arguments = True
            yield from read_arguments(reader, out.arguments if name else early.append, closers)
        elif only_offered and not name and key != "type":
            return False
        else:
            yield from _read_value(reader, lambda ignored: None, closers)
    if name and not has_arguments and (yield from reader.peek()):
        out.arguments("{}")
    return bool(name)


def read_objects(
    reader: MarkupReader, closers: tuple[str, ...] = (), only_offered: bool = False
) -> Reading[None]:
    """One call or a list of them. What turns out to be no call is prose, unless it was cut off."""
    reader.mark()
    yield from reader.span(r"\s\[")
    while (yield from _read_object(reader, closers, only_offered)):
        yield from reader.span(r"\s,;}")
        yield from reader.take("]")
        reader.mark()
    if only_offered or (yield from reader.peek()):
        reader.rewind()
