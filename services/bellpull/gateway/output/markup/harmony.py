"""gpt-oss's format, in which a reply is a row of messages, each with a channel in its header."""

import json
import re
from typing import Any

from bellpull.gateway.output.markup.base import (
    NAME,
    ExpectedReply,
    Markup,
    MarkupReader,
    Message,
    ReasoningMarks,
    ReplyStart,
    Tool,
)
from bellpull.gateway.output.markup.lark import Lark
from bellpull.gateway.output.markup.scanner import Reading

_START, _CHANNEL, _CONSTRAIN = "<|start|>", "<|channel|>", "<|constrain|>"
_MESSAGE, _END = "<|message|>", "<|end|>"
_TURN_ENDS = ("<|call|>", "<|return|>")
_HEADER = re.compile(r"(?s).*<(\||$)| to=| ?\w*$")
_RECIPIENT = re.compile(rf"\bto=(?:functions\.)?([{NAME}]+)")


def _with_text_defaults(value: Any) -> Any:
    """The template fails unless the default of an `enum` or a `oneOf` is a string."""
    if isinstance(value, list):
        return [_with_text_defaults(item) for item in value]
    if not isinstance(value, dict):
        return value
    found = {key: _with_text_defaults(inner) for key, inner in value.items()}
    if found.keys() & {"enum", "oneOf"} and not isinstance(found.get("default", ""), str):
        found["default"] = json.dumps(found["default"])
    return found


class Harmony(Markup):
    """<|channel|>commentary to=functions.name<|message|>{...}<|call|>"""

    name = "Harmony"
    signature = r"to=functions\.\w+<\|channel\|>"
    is_parallel = False

    def markers(self, expected: ExpectedReply) -> tuple[str, ...]:
        return (_START, _CHANNEL, _CONSTRAIN, _MESSAGE, _END, *_TURN_ENDS)

    def reasoning_marks(self) -> ReasoningMarks:
        return ReasoningMarks(f"{_CHANNEL}analysis{_MESSAGE}", _END, recurs=True)

    def finish_prompt(self, prompt: str, prefill: str) -> tuple[str, ReplyStart]:
        if not prefill:
            return prompt, ReplyStart.FREELY
        return f"{prompt}{_CHANNEL}final{_MESSAGE}{prefill}", ReplyStart.IN_ANSWER

    def read(self, reader: MarkupReader) -> Reading[None]:
        found = _END
        if reader.expected.begins is ReplyStart.IN_ANSWER:
            found = yield from self._read_message(reader, "")
        while found in (_END, _START, _CHANNEL):
            reader.out.markup()
            if not (header := (yield from self._read_header(reader))):
                return
            found = yield from self._read_message(reader, found + header)

    def _read_header(self, reader: MarkupReader) -> Reading[str]:
        """Returns "" if the reply ends first."""
        before: list[str] = []
        found = yield from reader.until((_MESSAGE, *_TURN_ENDS), before.append)
        text = "".join(before)
        if found == _MESSAGE:
            return text + found
        if not _HEADER.match(text):  # no header, but an answer
            reader.out.content(text)
        return ""

    def _read_message(self, reader: MarkupReader, header: str) -> Reading[str]:
        """Returns the marker that ended it."""
        out, markers = reader.out, self.markers(reader.expected)
        sink = out.content
        if reader.tools and (recipient := _RECIPIENT.search(header)):
            out.call(recipient[1])
            sink = out.arguments
        elif f"{_CHANNEL}analysis" in header or _RECIPIENT.search(header):
            sink = out.reasoning
        elif reader.expected.answer:
            markers = ()
        while (found := (yield from reader.until(markers, sink))) in (_CONSTRAIN, _MESSAGE):
            pass
        return found

    def _call_grammar(self, lark: Lark, tool: Tool) -> str:
        recipient = f" to=functions.{tool.name}"
        header = lark.any_of(
            [
                lark.literal(recipient, _CHANNEL, "commentary"),
                lark.literal(_CHANNEL, "commentary", recipient),
            ]
        )
        return f"{header} {self._body(lark)} {lark.json(tool.parameters)}"

    def _body(self, lark: Lark) -> str:
        return f'(" " ({lark.literal(_CONSTRAIN)})? "json")? {lark.literal(_MESSAGE)}'

    def grammar(self, lark: Lark, expected: ExpectedReply) -> str:
        answer = lark.include(expected.answer) if expected.answer else lark.text(_END)
        if expected.begins is ReplyStart.IN_ANSWER and not expected.must_call:
            return answer
        options = [self._call_grammar(lark, tool) for tool in expected.tools]
        if not expected.must_call:
            options.append(f"{lark.literal(_CHANNEL, 'final')} {self._body(lark)} {answer}")
        again = lark.literal(_START, "assistant")
        if expected.begins is ReplyStart.IN_ANSWER:
            return f"{lark.literal(_END)} {again} {lark.any_of(options)}"
        reasoning = f"{lark.literal(_CHANNEL, 'analysis', _MESSAGE)} {lark.text_then(_END)}"
        return f"({reasoning} {again})? {lark.any_of(options)}"

    def declared(self, tool: Tool) -> dict[str, Any]:
        return dict(_with_text_defaults(tool.for_template()))

    def fit_history(self, messages: list[Message], tools: tuple[Tool, ...]) -> list[Message]:
        """The template refuses a call that has both reasoning and content."""
        return [
            {**message, "content": ""}
            if "tool_calls" in message and message.get("reasoning_content")
            else message
            for message in messages
        ]
