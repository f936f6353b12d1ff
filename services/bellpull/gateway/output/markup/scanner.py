"""Reads a text that is still arriving.

A reader is a generator that yields whenever its next step depends on text that has not come. So
it is written as if the whole text were there, and cannot tell how the text was cut.
"""

import functools
import re
from collections.abc import Callable, Generator
from typing import TypeVar

from bellpull.gateway.output.stops import partial_match_start

T = TypeVar("T")
Reading = Generator[None, None, T]
Sink = Callable[[str], None]


@functools.cache
def _any_of(markers: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, markers)) or "(?!)")


class Scanner:
    """Of the markers given to one call, none may be the start of another."""

    def __init__(self) -> None:
        self._text = ""
        self._at = 0
        self._mark: int | None = None
        self._is_complete = False

    def add(self, text: str, is_last: bool) -> None:
        used = self._at if self._mark is None else self._mark
        self._text = self._text[used:] + text
        self._at -= used
        self._mark = self._mark and 0
        self._is_complete = is_last

    def mark(self) -> None:
        self._mark = self._at

    def unmark(self) -> None:
        self._mark = None

    def rewind(self) -> None:
        """Goes back to the mark, if there still is one."""
        if self._mark is not None:
            self._at, self._mark = self._mark, None

    def peek(self) -> Reading[str]:
        """The next character, or nothing at the end."""
        while self._at == len(self._text) and not self._is_complete:
            yield
        return self._text[self._at : self._at + 1]

    def character(self) -> Reading[str]:
        found = yield from self.peek()
        self._at += len(found)
        return found

    def take(self, *markers: str) -> Reading[str]:
        """Consumes the marker that comes next, or returns ""."""
        while not (match := _any_of(markers).match(self._text, self._at)):
            rest = self._text[self._at :]
            if self._is_complete or not any(marker.startswith(rest) for marker in markers):
                return ""
            yield
        self._at = match.end()
        return match[0]

    def skip_cut(self, *markers: str) -> Reading[None]:
        """Drops the start of a marker if the reply was cut off inside it."""
        while any(m.startswith(rest := self._text[self._at :]) and m != rest for m in markers):
            if self._is_complete:
                self._at = len(self._text)
                return
            yield

    def span(self, characters: str = r"\s") -> Reading[str]:
        """Consumes the longest run of a class of characters."""
        pattern, found = re.compile(f"[{characters}]+"), ""
        while (yield from self.peek()) and (match := pattern.match(self._text, self._at)):
            found, self._at = found + match[0], match.end()
        return found

    def until(self, markers: tuple[str, ...], sink: Sink) -> Reading[str]:
        """Passes text on up to the first marker, and returns that, or nothing at the end."""
        while True:
            match = _any_of(markers).search(self._text, self._at)
            safe = len(self._text)
            if not self._is_complete:
                safe = min(
                    (partial_match_start(self._text, m, self._at) for m in markers), default=safe
                )
            if match and match.start() <= safe:
                sink(self._text[self._at : match.start()])
                self._at = match.end()
                return match[0]
            sink(self._text[self._at : safe])
            self._at = safe
            if self._is_complete:
                return ""
            yield
