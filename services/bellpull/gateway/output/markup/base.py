"""The interface of a markup: one model family's way to write reasoning and tool calls."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property
from typing import Any, NamedTuple

import msgspec

from bellpull.gateway.output.markup.lark import Lark
from bellpull.gateway.output.markup.parts import Part, PartCollector
from bellpull.gateway.output.markup.scanner import Reading, Scanner
from bellpull.gateway.text.json_schema import Grammar

NAME = r"\w.:/-"  # the characters of a tool's name

Message = dict[str, Any]


def with_instructions(messages: list[Message], instructions: str) -> list[Message]:
    """They follow what the system message has."""
    if messages[0]["role"] != "system":
        return [{"role": "system", "content": instructions}, *messages]
    content = f"{messages[0]['content']}\n\n{instructions}"
    return [{"role": "system", "content": content}, *messages[1:]]


@dataclass(frozen=True)
class Tool:
    name: str
    description: str = ""
    parameters: dict[str, Any] = field(default_factory=dict)
    is_strict: bool = False

    @cached_property
    def qualified_keys(self) -> frozenset[str]:
        """What comes before a colon in a key, as "dc" does in "dc:title", and is no key itself."""
        keys = set(
            re.findall(r'"([^"\\]{1,128})":\{', msgspec.json.encode(self.parameters).decode())
        )
        starts = {key[: colon.start()] for key in keys for colon in re.finditer(":", key)}
        return frozenset(starts - keys)

    def for_template(self) -> dict[str, Any]:
        parameters = self.parameters or {"type": "object", "properties": {}}
        function = {"name": self.name, "description": self.description, "parameters": parameters}
        return {"type": "function", "function": function}


class ReplyStart(Enum):
    """Where the prompt ends: before any markup, inside the reasoning, or inside the answer."""

    FREELY = auto()
    IN_REASONING = auto()
    IN_ANSWER = auto()


@dataclass(frozen=True)
class ExpectedReply:
    """What one reply may hold."""

    tools: tuple[Tool, ...] = ()
    must_call: bool = False
    is_parallel: bool = True
    answer: Grammar | None = None
    begins: ReplyStart = ReplyStart.FREELY
    inlines_reasoning: bool = False  # whether it stays in the content, between <think> tags


class ReasoningMarks(NamedTuple):
    opener: str
    closer: str
    recurs: bool  # whether reasoning can start again once it has closed


class MarkupReader(Scanner):
    def __init__(self, expected: ExpectedReply, stops: Sequence[str]) -> None:
        super().__init__()
        self.expected = expected
        self.tools = {tool.name: tool for tool in expected.tools}
        max_calls = None if expected.is_parallel else 1
        self.out = PartCollector(max_calls, expected.inlines_reasoning, stops)


class Markup(ABC):
    name: str
    signature: str  # a pattern for what its templates write
    openers: tuple[str, ...] = ()  # of a call; the first is the proper one
    is_parallel = True  # whether a turn can hold several calls
    is_in_template = True  # whether the template tells the model of the tools
    is_trained = True  # whether the model has learnt to write calls this way

    @abstractmethod
    def markers(self, expected: ExpectedReply) -> tuple[str, ...]:
        """The tags that `read` must see, even if they are special tokens. Plain text has none."""

    @abstractmethod
    def finish_prompt(self, prompt: str, prefill: str) -> tuple[str, ReplyStart]:
        """Appends `prefill`, which is the start of the answer if the client wrote one."""

    @abstractmethod
    def read(self, reader: MarkupReader) -> Reading[None]:
        """Reads the reply into `reader.out`, and returns when the turn is over."""

    @abstractmethod
    def grammar(self, lark: Lark, expected: ExpectedReply) -> str: ...

    @abstractmethod
    def reasoning_marks(self) -> ReasoningMarks | None:
        """None for a model that does not reason."""

    def declared(self, tool: Tool) -> dict[str, Any]:
        """A tool, as this format's templates want it."""
        return tool.for_template()

    def fit_history(self, messages: list[Message], tools: tuple[Tool, ...]) -> list[Message]:
        """Earlier calls and their results, as this format's templates want them."""
        return messages


class MarkupParser:
    """Takes one reply apart as it arrives."""

    def __init__(self, markup: Markup, expected: ExpectedReply, stops: Sequence[str] = ()) -> None:
        self._reader = MarkupReader(expected, stops)
        self._reading = markup.read(self._reader)
        self.out = self._reader.out
        self.is_done = False  # the markup or a stop string says that the turn is over

    def add(self, text: str, is_last: bool = False) -> list[Part]:
        if self.is_done:
            return []
        self._reader.add(text, is_last)
        try:
            next(self._reading)
            self.is_done = self.out.is_full
        except StopIteration:
            self.out.end()
            self.is_done = True
        parts, self.out.parts = self.out.parts, []
        return parts
