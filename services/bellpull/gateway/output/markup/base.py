"""What a format of reasoning and tool calls must provide."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from bellpull.gateway.output.markup.lark import Lark
from bellpull.gateway.output.markup.parts import Output, Part
from bellpull.gateway.output.markup.scanner import Reading, Scanner
from bellpull.gateway.prompt.grammars.compile import Grammar

NAME = r"\w.:/-"  # the characters of a tool's name

Message = dict[str, Any]


@dataclass(frozen=True)
class Tool:
    name: str
    description: str = ""
    parameters: dict[str, Any] = field(default_factory=dict)
    is_strict: bool = False

    def for_template(self) -> dict[str, Any]:
        parameters = self.parameters or {"type": "object", "properties": {}}
        function = {"name": self.name, "description": self.description, "parameters": parameters}
        return {"type": "function", "function": function}


class Begins(Enum):
    """Where the prompt leaves the model."""

    FREELY = auto()
    IN_REASONING = auto()
    IN_ANSWER = auto()


@dataclass(frozen=True)
class Expected:
    """What one reply may hold."""

    tools: tuple[Tool, ...] = ()
    must_call: bool = False
    is_parallel: bool = True
    answer: Grammar | None = None
    begins: Begins = Begins.FREELY
    inlines_reasoning: bool = False  # whether it stays in the content, between <think> tags


class Reader(Scanner):
    def __init__(self, expected: Expected) -> None:
        super().__init__()
        self.expected = expected
        self.tools = {tool.name: tool for tool in expected.tools}
        self.out = Output(None if expected.is_parallel else 1, expected.inlines_reasoning)


class Markup(ABC):
    name: str
    signature: str  # a pattern for what its templates write
    openers: tuple[str, ...] = ()  # of a call; the first is the proper one
    is_parallel = True  # whether a turn can hold several calls
    is_in_template = True  # whether the template tells the model of the tools

    @abstractmethod
    def markers(self, expected: Expected) -> tuple[str, ...]:
        """What the reader must see, though it may be a control token. Plain text has none."""

    @abstractmethod
    def hand_over(self, prompt: str, prefill: str) -> tuple[str, Begins]:
        """The prompt with the start of the answer, if the client wrote one."""

    @abstractmethod
    def read(self, reader: Reader) -> Reading[None]:
        """It returns when the turn is over."""

    @abstractmethod
    def grammar(self, lark: Lark, expected: Expected) -> str: ...

    def declared(self, tool: Tool) -> dict[str, Any]:
        """A tool, as this format's templates want it."""
        return tool.for_template()

    def fit_history(self, messages: list[Message], tools: tuple[Tool, ...]) -> list[Message]:
        """Earlier calls and their results, as this format's templates want them."""
        return messages


class Parser:
    """Takes one reply apart as it arrives."""

    def __init__(self, markup: Markup, expected: Expected) -> None:
        self._reader = Reader(expected)
        self._reading = markup.read(self._reader)
        self.out = self._reader.out
        self.is_done = False  # the markup says that the turn is over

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
