"""Builds a grammar in llguidance's Lark syntax, from text, marker tokens and JSON schemas."""

import json
import re
from collections.abc import Iterable, Mapping
from itertools import count

from bellpull.gateway.errors import ApiError, bad_request
from bellpull.gateway.text.json_schema import Grammar, Schema, from_schema

MAX_CHARACTERS = 1 << 20


def too_large() -> ApiError:
    message = f"the tools' grammar is over {MAX_CHARACTERS} characters; offer fewer tools"
    return bad_request(message, "tools", "invalid_grammar")


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


class Lark:
    """Collects rules. Its methods return Lark expressions, to be put together by the caller."""

    def __init__(self, tokens: Mapping[str, int]) -> None:
        """`tokens` are the markers that the model writes as one token."""
        self._tokens = tokens
        self._numbers = count()
        self._rules: list[str] = []
        self._included: list[Grammar] = []
        self._size = 0

    def new_name(self) -> str:
        return f"r{next(self._numbers)}"

    def _grow(self, size: int) -> None:
        self._size += size
        if self._size > MAX_CHARACTERS:
            raise too_large()

    def define(self, name: str, expression: str) -> str:
        self._grow(len(expression))
        self._rules.append(f"{name}: {expression}")
        return name

    def any_of(self, options: Iterable[str]) -> str:
        return self.define(self.new_name(), " | ".join(options))

    def literal(self, *texts: str) -> str:
        tokens = self._tokens
        return " ".join(f"<[{tokens[t]}]>" if t in tokens else _quoted(t) for t in texts if t)

    def _without(self, marker: str, lengths: Schema) -> str:
        most = lengths.get("maxLength", "")
        pattern = re.sub(r"([^\w<>])", r"\\\1", marker)
        return f"/(?s:.){{{lengths.get('minLength', 0)},{most}}}/ & ~/(?s:.*){pattern}(?s:.*)/"

    def text(self, without: str) -> str:
        return self.define(self.new_name().upper(), self._without(without, {}))

    def text_then(self, end: str, lengths: Schema | None = None, without: str = "") -> str:
        """Any text and then `end`. The text may not hold `without`, which is `end` by default."""
        text = self._without(without or end, lengths or {})
        if end in self._tokens:
            return f"{self.define(self.new_name().upper(), text)} {self.literal(end)}"
        # One lexeme, because a greedy lexer would take the start of `end` for more text.
        return self.define(self.new_name().upper(), f"({text}) {_quoted(end)}")

    def include(self, grammar: Grammar) -> str:
        self._grow(len(json.dumps(grammar)))
        self._included.append({**grammar, "name": (name := self.new_name())})
        return f"@{name}"

    def json(self, schema: Schema, root: Schema | None = None) -> str:
        """`root` is the schema that this one is a part of."""
        if root and "$ref" in json.dumps(schema):
            schema = {key: root[key] for key in ("$defs", "definitions") if key in root} | schema
        return self.include(from_schema(schema, is_lenient=True))

    def finish(self, start: str) -> list[Grammar]:
        return [{"lark_grammar": "\n".join([f"start: {start}", *self._rules])}, *self._included]
