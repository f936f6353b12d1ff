"""Kimi K2's calls, which name their tool only inside their id."""

import re
from itertools import count

from bellpull.gateway.output.markup.base import NAME, MarkupReader, Message, Tool
from bellpull.gateway.output.markup.json_readers import read_arguments
from bellpull.gateway.output.markup.lark import Lark
from bellpull.gateway.output.markup.scanner import Reading
from bellpull.gateway.output.markup.sections import Sectioned


class Kimi(Sectioned):
    """<|tool_call_begin|>functions.name:0<|tool_call_argument_begin|>{...}<|tool_call_end|>"""

    name = "Kimi K2"
    signature = r"<\|tool_calls_section_begin\|>\s*<\|tool_call_begin\|>"
    openers = ("<|tool_calls_section_begin|>", "<|tool_call_begin|>")
    closers = ("<|tool_call_end|>", "<|tool_calls_section_end|>")
    inner = ("<|tool_call_argument_begin|>",)
    call_ends_reasoning = True

    def read_function(self, reader: MarkupReader) -> Reading[None]:
        name = re.sub(r"^functions\.|:\d+$", "", (yield from reader.span(NAME)))
        if name and (yield from self.take_inner(reader)):
            reader.out.call(name)
            yield from read_arguments(reader, reader.out.arguments, self.closers)

    def call_grammar(self, lark: Lark, tool: Tool) -> str:
        call_id = f"{lark.literal(f'functions.{tool.name}:')} /[0-9]{{1,5}}/"
        return f"{call_id} {lark.literal(*self.inner)} {lark.json(tool.parameters)}"

    def fit_history(self, messages: list[Message], tools: tuple[Tool, ...]) -> list[Message]:
        """The model copies the form of earlier ids, and one of another form names no tool."""
        numbers, fitted = count(), [dict(message) for message in messages]
        ids: dict[object, str] = {}
        for message in fitted:
            if calls := message.get("tool_calls"):
                own = [f"functions.{call['function']['name']}:{next(numbers)}" for call in calls]
                ids |= {call["id"]: new for call, new in zip(calls, own, strict=True)}
                message["tool_calls"] = [c | {"id": i} for c, i in zip(calls, own, strict=True)]
            elif message.get("tool_call_id") in ids:
                message["tool_call_id"] = ids[message["tool_call_id"]]
        return fitted
