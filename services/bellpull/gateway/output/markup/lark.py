"""Builds a grammar in llguidance's Lark syntax, from text, marker tokens and JSON schemas."""

import json
import re
from collections.abc import Iterable, Mapping
from itertools import count

from llguidance import regex_to_lark

from bellpull.gateway.errors import ApiError, bad_request
from bellpull.gateway.text.json_schema import Grammar, Schema, from_schema, with_definitions
from bellpull.gateway.text.regexes import whole_match

MAX_CHARACTERS = 1 << 20


def too_large() -> ApiError:
    message = f"the tools' grammar is over {MAX_CHARACTERS} characters; offer fewer tools"
    return bad_request(message, "tools", "invalid_grammar")


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def matching(pattern: str) -> str:
    """The strings in which a schema's pattern is found."""
    return f"/{regex_to_lark(whole_match(pattern), 'dw')}/"


def _lacking(marker: str) -> str:
    """The strings without `marker`, whose first character does not come again in it.

    Lark has `~` for this, but beside a limit on the length that exhausts the lexer.
    """
    first, *middle, last = (re.sub(r"([!-/:;=?@\[-^`{-~\s])", r"\\\1", c) for c in marker)
    after_first = f"([^{first}{last}][^{first}]*)?"
    for character in reversed(middle):
        after_first = f"([^{first}{character}][^{first}]*|{character}{after_first})?"
    return f"/[^{first}]*({first}{after_first})*/"


def _string(without: str, schema: Schema) -> str:
    terms = [_lacking(without)]
    if schema.keys() & {"minLength", "maxLength"}:
        terms.append(f"/(?s:.){{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}}/")
    terms += (matching(s["pattern"]) for s in (schema, *schema.get("allOf", ())) if "pattern" in s)
    return " & ".join(terms)


class Lark:
    """Collects rules. Its methods return Lark expressions, to be put together by the caller."""

    def __init__(self, tokens: Mapping[str, int]) -> None:
        """`tokens` are the markers that the model writes as one token."""
        self._tokens = tokens
        self._numbers = count()
        self._rules: list[str] = []
        self._lexemes: dict[str, str] = {}  # their names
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

    def lexeme(self, expression: str) -> str:
        if expression not in self._lexemes:
            self._lexemes[expression] = self.define(self.new_name().upper(), expression)
        return self._lexemes[expression]

    def text(self, without: str) -> str:
        return self.lexeme(_string(without, {}))

    def text_then(self, end: str, string: Schema | None = None, without: str = "") -> str:
        """Text that fits the schema `string` and holds no `without` (or no `end`), then `end`."""
        text = _string(without or end, string or {})
        if end in self._tokens:
            return f"{self.lexeme(text)} {self.literal(end)}"
        # One lexeme, because a greedy lexer would take the start of `end` for more text.
        return self.lexeme(f"({text}) {_quoted(end)}")

    def include(self, grammar: Grammar) -> str:
        self._grow(len(json.dumps(grammar)))
        self._included.append({**grammar, "name": (name := self.new_name())})
        return f"@{name}"

    def json(self, schema: Schema, root: Schema | None = None) -> str:
        """`root` is the schema that this one is a part of."""
        return self.include(from_schema(with_definitions(schema, root) if root else schema))

    def finish(self, start: str) -> list[Grammar]:
        return [{"lark_grammar": "\n".join([f"start: {start}", *self._rules])}, *self._included]
