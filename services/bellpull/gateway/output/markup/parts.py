"""The parts of a chat reply: content, reasoning, and tool calls with their arguments."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple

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


@dataclass(slots=True)
class _Prose:
    has_begun: bool = False
    follows_markup: bool = False
    blank: str = ""  # held back, because white space beside markup belongs to the markup

    def add(self, text: str) -> str:
        if not (words := text.rstrip()):
            self.blank += text
            return ""
        ready, self.blank = self.blank + words, text[len(words) :]
        if self.follows_markup and not self.has_begun:
            ready = ready.lstrip()
        self.has_begun, self.follows_markup = True, False
        return ready


class PartCollector:
    def __init__(self, max_calls: int | None, inlines_reasoning: bool) -> None:
        self.parts: list[Part] = []
        self.calls = 0
        self.is_full = False  # a call too many has begun, and the reply is over
        self.is_reasoning = False
        self._max_calls = max_calls
        self._inlines_reasoning = inlines_reasoning
        self._is_in_tags = False
        self._content = _Prose()
        self._reasoning = _Prose(follows_markup=True)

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
        self._add("content", self._content.add(text))

    def reasoning(self, text: str) -> None:
        self.is_reasoning = True
        self._add("reasoning", self._reasoning.add(text))

    def markup(self) -> None:
        self.is_reasoning = False
        self._content.follows_markup = True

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
        if not self._content.follows_markup:
            self._add("content", self._content.blank)
