"""The formats whose arguments are JSON: Hermes, SmolLM3, Granite, Phi, Mistral and Llama 3."""

import hashlib
import json
import re
from collections.abc import Callable, Sequence

from bellpull.gateway.output.markup.base import (
    NAME,
    ExpectedReply,
    MarkupReader,
    Message,
    Tool,
    with_instructions,
)
from bellpull.gateway.output.markup.json_readers import read_arguments, read_objects
from bellpull.gateway.output.markup.lark import Lark
from bellpull.gateway.output.markup.scanner import Reading
from bellpull.gateway.output.markup.tagged import Tagged, ThinkingTags

_INSTRUCTIONS = """You can call these tools:
TOOLS

To call one, write:
<tool_call>
{"name": "the tool's name", "arguments": {...}}
</tool_call>
Its result comes back inside <tool_response> tags. If you need no tool, answer as usual."""


def _calls_as_content(message: Message, write: Callable[[list[str]], str]) -> Message:
    """For a template that leaves earlier calls out."""
    if "tool_calls" not in message:
        return message
    functions = [call["function"] for call in message["tool_calls"]]
    calls = write([json.dumps(function, ensure_ascii=False) for function in functions])
    return {"role": message["role"], "content": f"{message['content']}\n{calls}".lstrip()}


def _in_hermes_tags(calls: list[str]) -> str:
    return "\n".join(f"<tool_call>\n{call}\n</tool_call>" for call in calls)


class _JsonCalls(Tagged):
    """A call is one JSON object, with the tool's name and its arguments."""

    arguments_key = "arguments"

    def read_call(self, reader: MarkupReader, opener: str) -> Reading[None]:
        return read_objects(reader, self.closers)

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


class SmolLm3(Hermes):
    """Hermes's calls, with a template that describes the tools but leaves earlier calls out."""

    name = "SmolLM3"

    def fit_history(self, messages: list[Message], tools: tuple[Tool, ...]) -> list[Message]:
        return [_calls_as_content(message, _in_hermes_tags) for message in messages]


class Generic(Hermes):
    """For a template that knows no tools, or writes them in an unknown way."""

    name = "generic"
    is_in_template = is_trained = False

    def read_first_call(self, reader: MarkupReader) -> Reading[None]:
        """A model that was not trained on the tags often leaves them out."""
        if not reader.expected.answer and (yield from reader.peek()) == "{":
            yield from read_objects(reader, self.closers, only_offered=True)
        yield from super().read_first_call(reader)

    def fit_history(self, messages: list[Message], tools: tuple[Tool, ...]) -> list[Message]:
        fitted: list[Message] = []
        for last, message in zip([{}, *messages], messages, strict=False):
            if message["role"] != "tool":
                fitted.append(_calls_as_content(message, _in_hermes_tags))
                continue
            earlier = fitted.pop()["content"] + "\n" if last.get("role") == "tool" else ""
            result = f"<tool_response>\n{message['content']}\n</tool_response>"
            fitted.append({"role": "user", "content": earlier + result})
        if not tools:
            return fitted
        listed = (json.dumps(tool.for_template()["function"], ensure_ascii=False) for tool in tools)
        return with_instructions(fitted, _INSTRUCTIONS.replace("TOOLS", "\n".join(listed)))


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


class Phi(Granite):
    """<|tool_call|>[{"name": ..., "arguments": ...}]<|/tool_call|>"""

    name = "Phi-4-mini"
    signature = r"<\|tool\|>.+<\|/tool\|>"
    openers = ("<|tool_call|>",)
    closers = ("<|/tool_call|>",)
    is_in_template = False  # it takes them from a field of the system message

    def read_first_call(self, reader: MarkupReader) -> Reading[None]:
        """The model often leaves the tags out."""
        if not reader.expected.answer and (yield from reader.peek()) in ("[", "{"):
            yield from read_objects(reader, self.closers, only_offered=True)
        yield from super().read_first_call(reader)

    def calls_grammar(self, lark: Lark, tools: Sequence[Tool], is_parallel: bool) -> str:
        return f"{super().calls_grammar(lark, tools, is_parallel)} {lark.literal(*self.closers)}"

    def fit_history(self, messages: list[Message], tools: tuple[Tool, ...]) -> list[Message]:
        def write(calls: list[str]) -> str:
            return f"{self.openers[0]}[{', '.join(calls)}]{self.closers[0]}"

        # The template makes a role's token from its name, and <|tool|> is for the list of tools.
        fitted = [
            {**m, "role": "tool_response"} if m["role"] == "tool" else _calls_as_content(m, write)
            for m in messages
        ]
        if not tools:
            return fitted
        if fitted[0]["role"] != "system":
            fitted = with_instructions(fitted, "You are a helpful assistant with some tools.")
        listed = json.dumps([tool.for_template()["function"] for tool in tools], ensure_ascii=False)
        return [{**fitted[0], "tools": listed}, *fitted[1:]]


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

    def __init__(self, thinking: ThinkingTags | None, writes_reasoning: bool = False) -> None:
        """`writes_reasoning` is for a template that takes it only inside the content."""
        super().__init__(thinking)
        self._writes_reasoning = writes_reasoning

    def fit_history(self, messages: list[Message], tools: tuple[Tool, ...]) -> list[Message]:
        fitted, tags = super().fit_history(messages, tools), self.thinking
        for turn in fitted:
            if tags and self._writes_reasoning and (reasoning := turn.get("reasoning_content")):
                turn["content"] = f"{tags.opener}{reasoning}{tags.closer}{turn['content']}"
        return fitted

    def read_call(self, reader: MarkupReader, opener: str) -> Reading[None]:
        yield from reader.span()
        if not (name := (yield from reader.span(NAME))):
            yield from read_objects(reader)
        elif (yield from reader.peek()):
            reader.out.call(name)
            if (yield from reader.take("[CALL_ID]")):
                yield from reader.span(NAME)
            yield from reader.take("[ARGS]")
            yield from read_arguments(reader, reader.out.arguments, ())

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
            yield from read_objects(reader, only_offered=True)
        yield from super().read_first_call(reader)

    def turn_grammar(self, lark: Lark, expected: ExpectedReply) -> str:
        options = [lark.include(expected.answer)] if expected.answer else []
        if expected.tools:
            calls = self.calls_grammar(lark, expected.tools, is_parallel=False)
            options.append(f"({lark.literal(self.openers[0])})? {calls}")
            if not expected.must_call and not expected.answer:
                options.append(r"/[^{\s](?s:.*)/")
        return lark.any_of(options)
