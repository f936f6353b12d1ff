"""The formats whose arguments are JSON: Hermes, Granite, Mistral and Llama 3."""

import contextlib
import hashlib
import json
import re
from collections.abc import Callable, Sequence

from bellpull.gateway.output.markup.base import NAME, ExpectedReply, MarkupReader, Message, Tool
from bellpull.gateway.output.markup.lark import Lark
from bellpull.gateway.output.markup.scanner import Reading, Sink
from bellpull.gateway.output.markup.tagged import Tagged

_INSTRUCTIONS = """You can call these tools:
TOOLS

To call one, write:
<tool_call>
{"name": "the tool's name", "arguments": {...}}
</tool_call>
Its result comes back inside <tool_response> tags. If you need no tool, answer as usual."""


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


def _read_arguments(reader: MarkupReader, sink: Sink, closers: tuple[str, ...]) -> Reading[None]:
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
            yield from _read_arguments(reader, out.arguments if name else early.append, closers)
        elif only_offered and not name and key != "type":
            return False
        else:
            yield from _read_value(reader, lambda ignored: None, closers)
    if name and not has_arguments and (yield from reader.peek()):
        out.arguments("{}")
    return bool(name)


def _read_objects(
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


def _calls_as_content(message: Message, write: Callable[[list[str]], str]) -> Message:
    """For a template that leaves earlier calls out."""
    if "tool_calls" not in message:
        return message
    functions = [call["function"] for call in message["tool_calls"]]
    calls = write([json.dumps(function, ensure_ascii=False) for function in functions])
    return {"role": message["role"], "content": f"{message['content']}\n{calls}".lstrip()}


class _JsonCalls(Tagged):
    """A call is one JSON object, with the tool's name and its arguments."""

    arguments_key = "arguments"

    def read_call(self, reader: MarkupReader, opener: str) -> Reading[None]:
        return _read_objects(reader, self.closers)

    def call_grammar(self, lark: Lark, tool: Tool) -> str:
        start = f'{{"name": {json.dumps(tool.name, ensure_ascii=False)}, "{self.arguments_key}": '
        return f'{lark.literal(start)} {lark.json(tool.parameters)} "}}"'


class Hermes(_JsonCalls):
    """<tool_call>{"name": ..., "arguments": ...}</tool_call>"""

    name = "Hermes"
    signature = r'<tool_call>\s*\{\s*"'
    openers = ("<tool_call>",)
    closers: tuple[str, ...] = ("</tool_call>",)
    separator = "\n"

    def call_grammar(self, lark: Lark, tool: Tool) -> str:
        closer = lark.literal("\n", self.closers[0])
        return f'"\\n" {super().call_grammar(lark, tool)} {closer}'


class Generic(Hermes):
    """For a template that knows no tools, or writes them in an unknown way."""

    name = "generic"
    is_in_template = False

    def read_first_call(self, reader: MarkupReader) -> Reading[None]:
        """A model that was not trained on the tags often leaves them out."""
        if not reader.expected.answer and (yield from reader.peek()) == "{":
            yield from _read_objects(reader, self.closers, only_offered=True)
        yield from super().read_first_call(reader)

    def fit_history(self, messages: list[Message], tools: tuple[Tool, ...]) -> list[Message]:
        def write(calls: list[str]) -> str:
            return "\n".join(f"<tool_call>\n{call}\n</tool_call>" for call in calls)

        fitted: list[Message] = []
        for last, message in zip([{}, *messages], messages, strict=False):
            if message["role"] != "tool":
                fitted.append(_calls_as_content(message, write))
                continue
            earlier = fitted.pop()["content"] + "\n" if last.get("role") == "tool" else ""
            result = f"<tool_response>\n{message['content']}\n</tool_response>"
            fitted.append({"role": "user", "content": earlier + result})
        if not tools:
            return fitted
        system = fitted.pop(0)["content"] + "\n\n" if fitted[0]["role"] == "system" else ""
        listed = (json.dumps(tool.for_template()["function"], ensure_ascii=False) for tool in tools)
        instructions = _INSTRUCTIONS.replace("TOOLS", "\n".join(listed))
        return [{"role": "system", "content": system + instructions}, *fitted]


class Granite(_JsonCalls):
    """<|tool_call|>[{"name": ..., "arguments": ...}]"""

    name = "Granite"
    signature = r"<\|tool_call\|>"
    openers: tuple[str, ...] = ("<|tool_call|>", "<tool_call>")  # Granite 3.1 writes either
    closers: tuple[str, ...] = ("</tool_call>",)

    def calls_grammar(self, lark: Lark, tools: Sequence[Tool], is_parallel: bool) -> str:
        call = lark.any_of(self.call_grammar(lark, tool) for tool in tools)
        more = f'(", " {call})*' if is_parallel else ""
        return f'/ ?\\[/ {call} {more} "]"'

    def fit_history(self, messages: list[Message], tools: tuple[Tool, ...]) -> list[Message]:
        def write(calls: list[str]) -> str:
            return f"{self.openers[0]}[{', '.join(calls)}]"

        return [_calls_as_content(message, write) for message in messages]


class _MistralBase(Tagged):
    openers: tuple[str, ...] = ("[TOOL_CALLS]",)

    def fit_history(self, messages: list[Message], tools: tuple[Tool, ...]) -> list[Message]:
        """Mistral's templates refuse an id that is not nine letters and digits."""

        def short(given: object) -> str:
            is_fit = re.fullmatch("[A-Za-z0-9]{9}", text := str(given))
            return text if is_fit else hashlib.sha256(text.encode()).hexdigest()[:9]

        fitted = [dict(message) for message in messages]
        for message in fitted:
            if "tool_calls" in message:
                message["tool_calls"] = [{**c, "id": short(c["id"])} for c in message["tool_calls"]]
            elif message["role"] == "tool":
                message["tool_call_id"] = short(message.get("tool_call_id"))
        return fitted


class MistralList(_MistralBase, Granite):
    """[TOOL_CALLS][{"name": ..., "arguments": ...}]"""

    name = "Mistral, as a list"
    signature = r"\[TOOL_CALLS\] ?\["
    closers = ()


class Mistral(_MistralBase):
    """[TOOL_CALLS]name[ARGS]{...}"""

    name = "Mistral"
    signature = r"\[TOOL_CALLS\]\w+\[(ARGS|CALL_ID)\]"
    inner = ("[CALL_ID]", "[ARGS]")

    def read_call(self, reader: MarkupReader, opener: str) -> Reading[None]:
        yield from reader.span()
        if not (name := (yield from reader.span(NAME))):
            yield from _read_objects(reader)
        elif (yield from reader.peek()):
            reader.out.call(name)
            if (yield from reader.take("[CALL_ID]")):
                yield from reader.span(NAME)
            yield from reader.take("[ARGS]")
            yield from _read_arguments(reader, reader.out.arguments, ())

    def call_grammar(self, lark: Lark, tool: Tool) -> str:
        call_id = f"({lark.literal('[CALL_ID]')} /[A-Za-z0-9]{{9}}/)?"
        arguments = f"{lark.literal('[ARGS]')} {lark.json(tool.parameters)}"
        return f"{lark.literal(tool.name)} {call_id} {arguments}"


class Llama3(_JsonCalls):
    """{"name": ..., "parameters": ...} as the whole reply, with or without <|python_tag|>."""

    name = "Llama 3"
    signature = r'<\|end_header_id\|>\s*\{"name": "\w+", "parameters"'
    openers = ("<|python_tag|>",)
    ends = ("<|eom_id|>",)
    is_parallel = False
    arguments_key = "parameters"

    def read_first_call(self, reader: MarkupReader) -> Reading[None]:
        if (yield from reader.peek()) == "{":
            yield from _read_objects(reader, only_offered=True)
        yield from super().read_first_call(reader)

    def turn_grammar(self, lark: Lark, expected: ExpectedReply) -> str:
        options = [lark.include(expected.answer)] if expected.answer else []
        if expected.tools:
            calls = self.calls_grammar(lark, expected.tools, is_parallel=False)
            options.append(f"({lark.literal(self.openers[0])})? {calls}")
            if not expected.must_call and not expected.answer:
                options.append(r"/[^{\s](?s:.*)/")
        return lark.any_of(options)
