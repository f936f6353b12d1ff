"""The calls of Qwen3.5 and Qwen3-Coder, whose arguments have no types but their schema's."""

import json
from collections import defaultdict
from typing import Any

from bellpull.gateway.output.markup.base import NAME, MarkupReader, Tool
from bellpull.gateway.output.markup.lark import Lark
from bellpull.gateway.output.markup.scanner import Reading
from bellpull.gateway.output.markup.tagged import Tagged
from bellpull.gateway.text.json_schema import Schema, alternatives, loose_value, members, type_of

_FUNCTION, _PARAMETER, _END = "<function=", "<parameter=", "</parameter>"


def _typed(text: str, types: set[str]) -> Any:
    value = loose_value(text)
    kind = type_of(value)
    is_wanted = kind in types or (kind == "integer" and "number" in types)
    return value if kind != "string" and (is_wanted or "string" not in types) else text


class Xml(Tagged):
    """<tool_call><function=name><parameter=key>value</parameter></function></tool_call>"""

    name = "Qwen XML"
    signature = r"<tool_call>\s*<function=\w+>\s*<parameter="
    openers = ("<tool_call>", _FUNCTION)  # Qwen3-Coder may leave the first out
    closers = ("</function>", "</tool_call>")
    separator = "\n"
    call_ends_reasoning = True

    def read_call(self, reader: MarkupReader, opener: str) -> Reading[None]:
        if opener != _FUNCTION:
            yield from reader.span()
            yield from reader.skip_cut(_FUNCTION)
            if not (yield from reader.take(_FUNCTION)):
                return
        name = yield from reader.span(NAME)
        if not name or not (yield from reader.take(">")):
            return
        out, comma = reader.out, ""
        root = reader.tools.get(name, Tool(name)).parameters
        schemas = defaultdict(list)
        for option in alternatives(root, root):
            for member in members(option):
                schemas[member.key].append(member.schema)
        out.call(name)
        out.arguments("{")
        while (yield from self._has_parameter(reader)):
            key = yield from reader.span("^>")
            yield from reader.take(">")
            yield from reader.take("\n")
            out.arguments(f"{comma}{json.dumps(key, ensure_ascii=False)}: ")
            types = {option["type"] for option in alternatives({"anyOf": schemas[key]}, root)}
            if not (yield from self._read_value(reader, types)):
                return
            comma = ", "
        if (yield from reader.peek()):
            out.arguments("}")

    def _has_parameter(self, reader: MarkupReader) -> Reading[str]:
        yield from reader.span()
        yield from reader.skip_cut(_PARAMETER, *self.closers)
        return (yield from reader.take(_PARAMETER))

    def _read_value(self, reader: MarkupReader, types: set[str]) -> Reading[bool]:
        out, ends = reader.out, (f"\n{_END}", _END)
        if types == {"string"}:  # it may be a whole file, so it is streamed
            out.arguments('"')
            found = yield from reader.until(ends, out.string)
            out.arguments('"' if found else "")
        else:
            text: list[str] = []
            if found := (yield from reader.until(ends, text.append)):
                out.arguments(json.dumps(_typed("".join(text), types), ensure_ascii=False))
        return bool(found)

    def _value_grammar(self, lark: Lark, option: Schema, root: Schema) -> str:
        end = f"\n{_END}\n"
        if option["type"] != "string":
            return f"{lark.json(option, root)} {lark.literal(end)}"
        if "const" in option:
            return lark.literal(option["const"] + end)
        return lark.text_then(end, option, without=_END)

    def _parameters_grammar(self, lark: Lark, arguments: Schema, root: Schema) -> str:
        steps = []
        for key, schema, is_required in members(arguments):
            options = alternatives(schema, root)
            value = lark.any_of(self._value_grammar(lark, option, root) for option in options)
            start = lark.literal(f"{_PARAMETER}{key}>\n")
            steps.append(f"{start} {value}" if is_required else f"({start} {value})?")
        return " ".join([*steps, lark.literal("</function>\n", "</tool_call>")])

    def call_grammar(self, lark: Lark, tool: Tool) -> str:
        root = tool.parameters
        options = (self._parameters_grammar(lark, o, root) for o in alternatives(root, root))
        start = lark.literal(f"\n{_FUNCTION}{tool.name}>\n")
        return f"{start} {lark.any_of(options)}"
