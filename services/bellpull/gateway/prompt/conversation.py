"""A conversation, whatever API dialect it came in."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from bellpull.gateway.errors import bad_request, quoted
from bellpull.gateway.output.markup.base import Message, Tool
from bellpull.gateway.prompt.grammars.compile import GrammarSource
from bellpull.gateway.prompt.images.sources import ImageSource


def left_out(what: str) -> str:
    """Stands in a tool's result for a part that the model cannot take."""
    return f"[{what} was left out here, because this model cannot read it.]"


class ToolChoice(NamedTuple):
    """Whether the model calls a tool, and among which it chooses."""

    mode: Literal["auto", "none", "required"] = "auto"
    names: tuple[str, ...] = ()  # all, if there are none


@dataclass(frozen=True)
class Conversation:
    """Its messages are as chat templates take them, but `content` is a list of text and images."""

    messages: list[Message]
    tools: tuple[Tool, ...] = ()
    choice: ToolChoice = field(default_factory=ToolChoice)
    is_parallel: bool = True
    answer: GrammarSource | None = None
    variables: dict[str, Any] = field(default_factory=dict)
    continues: bool = False  # whether a last turn of the assistant's is to be carried on
    inlines_reasoning: bool = False
    keep_last: int = 0  # if given, the prompt is cut to so many tokens, from its start

    def images(self, with_results: bool = True) -> list[ImageSource]:
        messages = (m for m in self.messages if with_results or m["role"] != "tool")
        return [p for message in messages for p in message["content"] if type(p) is ImageSource]

    def callable_tools(self) -> tuple[Tool, ...]:
        mode, names = self.choice
        if unknown := set(names) - {tool.name for tool in self.tools}:
            message = f"`tool_choice` names {quoted(min(unknown))}, which is not among the `tools`"
            raise bad_request(message, "tool_choice")
        if mode == "required" and not self.tools:
            raise bad_request("`tool_choice` asks for a call; send `tools` too", "tool_choice")
        return tuple(t for t in self.tools if mode != "none" and (t.name in names or not names))
