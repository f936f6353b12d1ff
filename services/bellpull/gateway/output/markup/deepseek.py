"""The calls of DeepSeek V3, R1 and V3.1. Their templates do not tell the model of the tools."""

import json
from enum import Enum, auto
from typing import Any

from bellpull.gateway.output.markup.base import NAME, MarkupReader, Message, Tool, with_instructions
from bellpull.gateway.output.markup.json_readers import read_arguments
from bellpull.gateway.output.markup.lark import Lark
from bellpull.gateway.output.markup.scanner import Reading
from bellpull.gateway.output.markup.sections import Sectioned


def _tag(words: str) -> str:
    return "<\uff5c" + words.replace(" ", "\u2581") + "\uff5c>"


_SEPARATOR = _tag("tool sep")
_FENCE = "```"


class CallsInHistory(Enum):
    """How a template must be given earlier calls, if it is to write them all."""

    ARGUMENTS_AS_OBJECTS = auto()
    ARGUMENTS_AS_TEXT = auto()
    IN_CONTENT = auto()


def _as_text(arguments: Any) -> str:
    # The templates drop all that comes before this tag, wherever it is.
    return json.dumps(arguments, ensure_ascii=False).replace("</think>", "<\\/think>")


def _with_text(call: dict[str, Any]) -> dict[str, Any]:
    function = call["function"]
    return call | {"function": function | {"arguments": _as_text(function["arguments"])}}


class DeepSeek(Sectioned):
    """V3.1: name, separator, arguments. Either kind of call is read, whatever the template."""

    name = "DeepSeek V3.1"
    signature = _SEPARATOR
    openers = (_tag("tool calls begin"), _tag("tool call begin"))
    closers = (_tag("tool call end"), _tag("tool calls end"))
    inner = (_SEPARATOR,)
    history = CallsInHistory.ARGUMENTS_AS_OBJECTS

    def around_arguments(self, name: str) -> tuple[tuple[str, ...], str]:
        """The pieces before them, and the text after."""
        return (name, _SEPARATOR), ""

    def read_function(self, reader: MarkupReader) -> Reading[None]:
        name = yield from reader.span(NAME)
        if not name or not (yield from self.take_inner(reader)):
            return
        if name == "function" and (yield from reader.peek()) != "{":
            name = yield from reader.span(NAME)
            yield from reader.span(r"\s`")
            yield from reader.skip_cut("json")
            yield from reader.take("json")
        if name and (yield from reader.peek()):
            reader.out.call(name)
            yield from read_arguments(reader, reader.out.arguments, self.closers)
            yield from reader.span(r"\s`")

    def call_grammar(self, lark: Lark, tool: Tool) -> str:
        before, after = self.around_arguments(tool.name)
        return f"{lark.literal(*before)} {lark.json(tool.parameters)} {lark.literal(after)}"

    def _section(self, calls: list[tuple[str, str]]) -> str:
        def write(name: str, arguments: str) -> str:
            before, after = self.around_arguments(name)
            return "".join([self.openers[1], *before, arguments, after, self.closers[0]])

        return self.openers[0] + self.separator.join(write(*c) for c in calls) + self.closers[1]

    def write_calls(self, calls: list[dict[str, Any]]) -> str:
        functions = (call["function"] for call in calls)
        return self._section([(f["name"], _as_text(f["arguments"])) for f in functions])

    def _fit_calls(self, message: Message) -> Message:
        calls = message.get("tool_calls")
        if not calls or self.history is CallsInHistory.ARGUMENTS_AS_OBJECTS:
            return message
        if self.history is CallsInHistory.IN_CONTENT:
            return {"role": "assistant", "content": message["content"] + self.write_calls(calls)}
        return message | {"tool_calls": [_with_text(call) for call in calls]}

    def _instructions(self, tools: tuple[Tool, ...]) -> str:
        """In the layout that V3.1's model card gives."""
        described = (
            f"### {f['name']}\nDescription: {f['description']}\n\n"
            f"Parameters: {json.dumps(f['parameters'], ensure_ascii=False)}\n\n"
            for f in (tool.for_template()["function"] for tool in tools)
        )
        example = self._section([("tool_call_name", "tool_call_arguments")])
        return (
            f"## Tools\nYou have access to the following tools:\n\n{''.join(described)}"
            f"IMPORTANT: ALWAYS adhere to this exact format for tool use:\n{example}\n\n"
            "The arguments are a JSON object that fits the tool's parameters. Several calls may "
            "follow one another before the last tag."
        )

    def fit_history(self, messages: list[Message], tools: tuple[Tool, ...]) -> list[Message]:
        fitted = [self._fit_calls(message) for message in messages]
        if tools and not self.is_in_template:
            return with_instructions(fitted, self._instructions(tools))
        return fitted


class DeepSeekFenced(DeepSeek):
    """V3 and R1: the word "function", separator, name, and the arguments in a block of code."""

    name = "DeepSeek V3"
    separator = "\n"

    def around_arguments(self, name: str) -> tuple[tuple[str, ...], str]:
        return ("function", _SEPARATOR, f"{name}\n{_FENCE}json\n"), f"\n{_FENCE}"
