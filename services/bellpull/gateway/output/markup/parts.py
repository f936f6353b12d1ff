"""The parts of a chat reply: content, reasoning, and tool calls with their arguments."""

import json
from collections.abc import Iterable, Sequence
from typing import Any, Literal, NamedTuple

from pydantic_core import from_json

from bellpull.gateway.output.stops import StopFinder

Kind = Literal["content", "reasoning", "call", "arguments"]


class Part(NamedTuple):
    kind: Kind
    text: str  # for a call, the tool's name; its JSON follows as "arguments"


def extend(parts: list[Part], more: Iterable[Part]) -> None:
    """Joins neighbours of one kind."""
    for part in more:
        if parts and parts[-1].kind == part.kind != "call":
            parts[-1] = Part(part.kind, parts[-1].text + part.text)
        else:
            parts.append(part)


def partial_object(arguments: str) -> dict[str, Any]:
    """As much of a call's arguments as is whole, for an API that gives them as an object."""
    try:
        given = from_json(arguments, allow_partial=True, allow_inf_nan=False)
    except ValueError:
        return {}
    return given if isinstance(given, dict) else {}


class _Prose:
    """White space beside markup belongs to the markup, so it is held until words follow."""

    def __init__(self, stops: Sequence[str] = (), follows_markup: bool = False) -> None:
        self.stops = StopFinder(stops)
        self._follows_markup = follows_markup
        self._has_begun = False
        self._before = ""  # white space since the start or since markup, which no stop has seen
        self._after = ""  # white space since the last word

    def _without_last_blanks(self, text: str) -> str:
        words = text if self.stops.found else text.rstrip()
        if not words and not self.stops.found:
            self._after += text
            return ""
        ready, self._after = self._after + words, text[len(words) :]
        return ready

    def add(self, text: str) -> str:
        if self._follows_markup or not self._has_begun:
            self._before += text
            if not text.strip():
                return ""
            text, self._before = self._before, ""
            if self._follows_markup and not self._has_begun:
                words = text.lstrip()
                self.stops.skip(text.removesuffix(words))
                text = words
            self._has_begun, self._follows_markup = True, False
        return self._without_last_blanks(self.stops.add(text))

    def pause(self) -> str:
        """Markup follows, so what looked like the start of a stop string was none."""
        self._follows_markup = True
        return self._without_last_blanks(self.stops.add("", is_last=True))

    def end(self) -> str:
        if self._follows_markup:
            return ""
        return self._after + self.stops.add(self._before, is_last=True)


class PartCollector:
    """`stops` end the answer only: in reasoning or in a call they would leave it broken."""

    def __init__(
        self, max_calls: int | None, inlines_reasoning: bool, stops: Sequence[str] = ()
    ) -> None:
        self.parts: list[Part] = []
        self.calls = 0
        self.is_full = False  # by a stop string, or by a call too many: the reply is over
        self.is_reasoning = False
        self._max_calls = max_calls
        self._inlines_reasoning = inlines_reasoning
        self._is_in_tags = False
        self._content = _Prose(stops)
        self._reasoning = _Prose(follows_markup=True)

    @property
    def stops(self) -> StopFinder:
        return self._content.stops

    @property
    def stop(self) -> str:
        """The stop string that ended the answer."""
        return self._content.stops.found

    def _add(self, kind: Kind, text: str) -> None:
        if not text or self.is_full:
            return
        if self._inlines_reasoning and self._is_in_tags != (kind == "reasoning"):
            self._is_in_tags = kind == "reasoning"
            self.parts.append(
                Part("content", "<think>\n" if self._is_in_tags else "\n</think>\n\n")
            )
        self.parts.append(Part("content" if self._is_in_tags else kind, text))

    def content(self, text: str) -> None:
        if not self.is_full:
            self._add("content", self._content.add(text))
            self.is_full = bool(self.stop)

    def reasoning(self, text: str) -> None:
        self.is_reasoning = True
        self._add("reasoning", self._reasoning.add(text))

    def markup(self) -> None:
        self.is_reasoning = False
        self._add("content", self._content.pause())

    def call(self, name: str) -> None:
        self.markup()
        self.is_full = self.is_full or self.calls == self._max_calls
        self.calls += not self.is_full
        self._add("call", name)

    def arguments(self, text: str) -> None:
        self._add("arguments", text)

    def string(self, text: str) -> None:
        """A stretch of a string among the arguments, not yet escaped."""
        self._add("arguments", json.dumps(text, ensure_ascii=False)[1:-1])

    def end(self) -> None:
        self._add("content", self._content.end())
