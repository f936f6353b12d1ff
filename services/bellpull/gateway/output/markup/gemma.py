"""Gemma 4's calls, which are like JSON with bare keys and a token for the quote."""

import json

from bellpull.gateway.output.markup.base import NAME, MarkupReader, Tool
from bellpull.gateway.output.markup.lark import Lark, matching
from bellpull.gateway.output.markup.scanner import Reading
from bellpull.gateway.output.markup.tagged import Tagged
from bellpull.gateway.text.json_schema import Schema, alternatives, loose_value, members

_QUOTE = '<|"|>'
# A key is bare, so it cannot hold the signs that would end it.
_KEY = r'/[^{}\[\],:"<\s]+( [^{}\[\],:"<\s]+)*/'


def _several(item: str, least: int, most: int | None) -> str:
    """With commas between them. `least` is 1 or more."""
    if most in (0, 1):
        return item * (most or 0)
    return f'{item} ("," {item}){{{least - 1},{most - 1 if most else ""}}}'


class _Values:
    """The grammar of the values of one tool's schema."""

    def __init__(self, lark: Lark, root: Schema) -> None:
        self._lark = lark
        self._root = root
        self._rules: dict[str, str] = {}
        self._unwritten: list[tuple[str, object]] = []

    def of(self, schema: object) -> str:
        """The name of its rule, which is written later, as a schema may hold itself."""
        if (key := json.dumps(schema)) not in self._rules:
            self._rules[key] = self._lark.new_name()
            self._unwritten.append((self._rules[key], schema))
        return self._rules[key]

    def write_all(self) -> str:
        """Returns the name of the root's rule."""
        root = self.of(self._root)
        while self._unwritten:
            name, schema = self._unwritten.pop()
            options = [self._option(option) for option in alternatives(schema, self._root)]
            self._lark.define(name, " | ".join(options))
        return root

    def _option(self, option: Schema) -> str:
        lark = self._lark
        match option["type"]:
            case "string" if "const" in option:
                return lark.literal(_QUOTE, option["const"], _QUOTE)
            case "string":
                return f"{lark.literal(_QUOTE)} {lark.text_then(_QUOTE, option)}"
            case "array":
                return f'"[" {self._items(option)} "]"'
            case "object":
                return f'"{{" {self._members(option)} "}}"'
        return lark.json(option)

    def _items(self, option: Schema) -> str:
        least, most = option.get("minItems", 0), option.get("maxItems")
        prefix = [self.of(item) for item in option.get("prefixItems", [])][:most]
        rest = None if most is None else most - len(prefix)
        items = _several(self.of(option.get("items", {})), max(1, least - len(prefix)), rest)
        for index in reversed(range(len(prefix))):
            later = f'"," {items}' if index + 1 < least else f'("," {items})?'
            items = self._lark.any_of([f"{prefix[index]} {later}" if items else prefix[index]])
        return items if least or not items else f"({items})?"

    def _unlisted_members(self, option: Schema) -> str:
        """Of an object that is a map."""
        lark, patterns = self._lark, option.get("patternProperties", {})
        keys = [(matching(pattern), schema) for pattern, schema in patterns.items()]
        other = " & ".join([_KEY, *(f"~{key}" for key, _ in keys)])
        keys.append((other, option.get("additionalProperties", {})))
        barred = "".join(f" & ~{lark.literal(key)}" for key in option.get("properties", {}) if key)
        options = [
            lark.lexeme(f'({_KEY} & {key}{barred}) ":"') + f" {self.of(schema)}"
            for key, schema in keys
            if schema is not False
        ]
        least, most = option.get("minProperties", 0), option.get("maxProperties")
        listed = _several(lark.any_of(options), max(1, least), most) if options else ""
        return listed if least or not listed else f"({listed})?"

    def _members(self, option: Schema) -> str:
        lark = self._lark
        if not (listed := sorted(members(option), key=lambda member: member.key.lower())):
            return self._unlisted_members(option)
        first = later = '""'  # the members from here on: with none before them, and with some
        for key, schema, is_required in reversed(listed):
            here = f"{lark.literal(f'{key}:')} {self.of(schema)} {later}"
            first = lark.any_of([here] if is_required else [here, first])
            later = lark.any_of([f'"," {here}'] if is_required else [f'"," {here}', later])
        return first


class Gemma4(Tagged):
    """<|tool_call>call:name{key:<|"|>value<|"|>}<tool_call|>"""

    name = "Gemma 4"
    signature = r"<\|tool_call>call:"
    openers = ("<|tool_call>",)
    closers = ("<tool_call|>",)
    inner = (_QUOTE,)
    ends = ("<|tool_response>",)

    def read_call(self, reader: MarkupReader, opener: str) -> Reading[None]:
        yield from reader.take("call:")
        name = yield from reader.span(NAME)
        if not name or (yield from reader.peek()) != "{":
            return
        out, depth = reader.out, 0
        out.call(name)
        qualified = reader.tools[name].qualified_keys if name in reader.tools else frozenset()
        before: list[str] = []
        while True:
            found = yield from reader.until((_QUOTE, *"{}[],:", *self.closers), before.append)
            if found in ("", *self.closers):
                return
            word = "".join(before).strip()
            if found == ":" and word in qualified:
                before.append(found)
                continue
            before.clear()
            if word:
                value = word.strip('"') if found == ":" else loose_value(word)
                out.arguments(json.dumps(value, ensure_ascii=False))
            if found == _QUOTE:
                out.arguments('"')
                out.arguments('"' if (yield from reader.until((_QUOTE,), out.string)) else "")
                continue
            out.arguments(found)
            if (depth := depth + (found in "{[") - (found in "}]")) == 0:
                return

    def call_grammar(self, lark: Lark, tool: Tool) -> str:
        arguments = _Values(lark, tool.parameters).write_all()
        return f"{lark.literal(f'call:{tool.name}')} {arguments} {lark.literal(*self.closers)}"
