"""The calls of Qwen3.5, Qwen3-Coder and GLM, whose arguments have no types but their schema's."""

import json
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from bellpull.gateway.output.markup.base import NAME, MarkupReader, Tool
from bellpull.gateway.output.markup.lark import Lark
from bellpull.gateway.output.markup.scanner import Reading
from bellpull.gateway.output.markup.tagged import Tagged
from bellpull.gateway.text.json_schema import Schema, alternatives, loose_value, members, type_of

_FUNCTION, _PARAMETER, _END = "<function=", "<parameter=", "</parameter>"
_KEY, _KEY_END, _VALUE, _VALUE_END = "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"


def _typed(text: str, types: set[str]) -> Any:
    value = loose_value(text)
    kind = type_of(value)
    is_wanted = kind in types or (kind == "integer" and "number" in types)
    return value if kind != "string" and (is_wanted or "string" not in types) else text


class _KeyedCalls(Tagged):
    """Each argument has tags of its own. A string is written as it is, and all else as JSON."""

    call_ends_reasoning = True
    key_opener: str
    value_ends: tuple[str, ...]

    @abstractmethod
    def read_key(self, reader: MarkupReader) -> Reading[str]:
        """Reads from after `key_opener`, up to the value."""

    @abstractmethod
    def key_grammar(self, lark: Lark, key: str) -> str:
        """Of all that comes before a value."""

    @abstractmethod
    def value_grammar(self, lark: Lark, option: Schema, root: Schema) -> str:
        """Of a value, with its end."""

    def read_arguments(self, reader: MarkupReader, name: str) -> Reading[None]:
        out, comma = reader.out, ""
        root = reader.tools.get(name, Tool(name)).parameters
        schemas = defaultdict(list)
        for option in alternatives(root, root):
            for member in members(option):
                schemas[member.key].append(member.schema)
        out.call(name)
        out.arguments("{")
        while (yield from self._has_argument(reader)):
            key = yield from self.read_key(reader)
            out.arguments(f"{comma}{json.dumps(key, ensure_ascii=False)}: ")
            types = {option["type"] for option in alternatives({"anyOf": schemas[key]}, root)}
            if not (yield from self._read_value(reader, types)):
                return
            comma = ", "
        if (yield from reader.peek()):
            out.arguments("}")

    def _has_argument(self, reader: MarkupReader) -> Reading[str]:
        yield from reader.span()
        yield from reader.skip_cut(self.key_opener, *self.closers)
        return (yield from reader.take(self.key_opener))

    def _read_value(self, reader: MarkupReader, types: set[str]) -> Reading[bool]:
        out = reader.out
        if types == {"string"}:  # it may be a whole file, so it is streamed
            out.arguments('"')
            found = yield from reader.until(self.value_ends, out.string)
            out.arguments('"' if found else "")
        else:
            text: list[str] = []
            if found := (yield from reader.until(self.value_ends, text.append)):
                out.arguments(json.dumps(_typed("".join(text), types), ensure_ascii=False))
        return bool(found)

    def arguments_grammar(self, lark: Lark, root: Schema, end: str) -> str:
        """`end` is an expression for what follows them."""

        def grammar_of(arguments: Schema) -> str:
            steps = []
            for key, schema, is_required in members(arguments):
                options = alternatives(schema, root)
                value = lark.any_of(self.value_grammar(lark, option, root) for option in options)
                step = f"{self.key_grammar(lark, key)} {value}"
                steps.append(step if is_required else f"({step})?")
            return " ".join([*steps, end])

        return lark.any_of(map(grammar_of, alternatives(root, root)))


class Xml(_KeyedCalls):
    """<tool_call><function=name><parameter=key>value</parameter></function></tool_call>"""

    name = "Qwen XML"
    signature = r"<tool_call>\s*<function=\w+>\s*<parameter="
    openers = ("<tool_call>", _FUNCTION)  # Qwen3-Coder may leave the first out
    closers = ("</function>", "</tool_call>")
    separator = "\n"
    key_opener = _PARAMETER
    value_ends = (f"\n{_END}", _END)

    def read_call(self, reader: MarkupReader, opener: str) -> Reading[None]:
        if opener != _FUNCTION:
            yield from reader.span()
            yield from reader.skip_cut(_FUNCTION)
            if not (yield from reader.take(_FUNCTION)):
                return
        name = yield from reader.span(NAME)
        if name and (yield from reader.take(">")):
            yield from self.read_arguments(reader, name)

    def read_key(self, reader: MarkupReader) -> Reading[str]:
        key = yield from reader.span("^>")
        yield from reader.take(">")
        yield from reader.take("\n")
        return key

    def key_grammar(self, lark: Lark, key: str) -> str:
        return lark.literal(f"{_PARAMETER}{key}>\n")

    def value_grammar(self, lark: Lark, option: Schema, root: Schema) -> str:
        end = f"\n{_END}\n"
        if option["type"] != "string":
            return f"{lark.json(option, root)} {lark.literal(end)}"
        if "const" in option:
            return lark.literal(option["const"] + end)
        return lark.text_then(end, option, without=_END)

    def call_grammar(self, lark: Lark, tool: Tool) -> str:
        start = lark.literal(f"\n{_FUNCTION}{tool.name}>\n")
        end = lark.literal("</function>\n", "</tool_call>")
        return f"{start} {self.arguments_grammar(lark, tool.parameters, end)}"


class Glm(_KeyedCalls):
    """<tool_call>name<arg_key>key</arg_key><arg_value>value</arg_value></tool_call>"""

    name = "GLM"
    signature = rf"<tool_call>\w+\s*{_KEY}"
    openers = ("<tool_call>",)
    closers = ("</tool_call>",)
    inner = (_KEY, _KEY_END, _VALUE, _VALUE_END)
    lead = '"\\n"?'  # GLM-4.5 and 4.6 put each tag on a new line, and later ones do not
    key_opener = _KEY
    value_ends = (_VALUE_END,)

    def read_call(self, reader: MarkupReader, opener: str) -> Reading[None]:
        yield from reader.span()
        if (name := (yield from reader.span(NAME))) and (yield from reader.peek()):
            yield from self.read_arguments(reader, name)

    def read_key(self, reader: MarkupReader) -> Reading[str]:
        key: list[str] = []
        if (yield from reader.until((_KEY_END, _VALUE), key.append)) == _KEY_END:
            yield from reader.span()
            yield from reader.skip_cut(_VALUE)
            yield from reader.take(_VALUE)
        return "".join(key)

    def key_grammar(self, lark: Lark, key: str) -> str:
        return f"{self.lead} {lark.literal(_KEY, key, _KEY_END)} {self.lead} {lark.literal(_VALUE)}"

    def value_grammar(self, lark: Lark, option: Schema, root: Schema) -> str:
        if option["type"] != "string":
            return f"{lark.json(option, root)} {lark.literal(_VALUE_END)}"
        if "const" in option:
            return lark.literal(option["const"], _VALUE_END)
        return lark.text_then(_VALUE_END, option)

    def call_grammar(self, lark: Lark, tool: Tool) -> str:
        end = f"{self.lead} {lark.literal(*self.closers)}"
        return f"{lark.literal(tool.name)} {self.arguments_grammar(lark, tool.parameters, end)}"

    def calls_grammar(self, lark: Lark, tools: Sequence[Tool], is_parallel: bool) -> str:
        call = lark.any_of(self.call_grammar(lark, tool) for tool in tools)
        another = f"({self.lead} {lark.literal(*self.openers)} {call})*"
        return f"{call} {another}" if is_parallel else call
