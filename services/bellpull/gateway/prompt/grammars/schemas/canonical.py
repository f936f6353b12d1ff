"""Writes a schema's cases out again, with nothing but what a grammar enforces.

In the result, a schema is `false`, `{}`, a `$ref` into the root's `$defs`, an `anyOf`, an `enum` of
scalars, or one type with its own keywords. An object lists every key that it requires.
"""

import json
from typing import Any, Literal

from bellpull.gateway.prompt.grammars.schemas import lexer
from bellpull.gateway.prompt.grammars.schemas.cases import Case, Cases, Parts, with_bases
from bellpull.gateway.prompt.grammars.schemas.constraints import (
    ANY_TYPE,
    NOTHING,
    Constraints,
    Gap,
    read,
)
from bellpull.gateway.prompt.grammars.schemas.keys import Keys
from bellpull.gateway.prompt.grammars.schemas.scalars import (
    counts,
    joined,
    number_keywords,
    string_keywords,
)
from bellpull.gateway.text.json_schema import Schema, distinct_types, type_of

Canonical = Schema | Literal[False]

_STRING = Constraints(types=frozenset(["string"]))


class UnenforceableError(Exception):
    pass


def _any_of(options: list[Schema]) -> Canonical:
    if {} in options:
        return {}
    values = [value for option in options for value in option.get("enum", ())]
    options = [option for option in options if "enum" not in option]
    options += [{"enum": values}] if values else []
    return {"anyOf": options} if options[1:] else options[0] if options else False


def _as_key(option: Schema) -> Schema:
    if "enum" in option:
        return {"enum": [json.dumps(value) for value in option["enum"]]}
    fraction = r"(\.\d+)?" if option.get("type") == "number" else ""
    is_number = option.get("type") in ("integer", "number")
    return (
        {"type": "string", "pattern": rf"^-?(0|[1-9]\d*){fraction}$"} if is_number else {"enum": []}
    )


def _constrains(part: Constraints) -> bool:
    is_typed = part.types != ANY_TYPE or part.values is not None or part.described_types
    return bool(is_typed or part.properties or part.required or part.gaps)


class _Writer:
    def __init__(self, is_strict: bool) -> None:
        self._is_strict = is_strict
        self._cases = Cases()
        self._names: dict[Parts, str] = {}
        self._unwritten: list[tuple[str, Case]] = []
        self.contradiction = "its keywords contradict one another"  # the last that was met

    def _lose(self, gap: Gap) -> None:
        if self._is_strict:
            raise UnenforceableError(str(gap))

    def definitions(self) -> Schema:
        written = {}
        while self._unwritten:
            name, case = self._unwritten.pop()
            found = _any_of(self._options(case))
            written[name] = found if self._is_strict else found or {}
        return written

    def schema(self, parts: Parts) -> Canonical:
        options = []
        for case in self._cases.of(parts):
            if not any(part.is_referred_to for part in case.parts):
                options += self._options(case)
                continue
            if (key := tuple(filter(_constrains, case.parts))) not in self._names:
                self._names[key] = f"d{len(self._names)}"
                self._unwritten.append((self._names[key], case))
            options.append({"$ref": f"#/$defs/{self._names[key]}"})
        if options or self._is_strict or NOTHING in with_bases(parts, set()):
            return _any_of(options)
        return {}  # the keywords contradict one another, and there is no telling which was meant

    def _options(self, case: Case) -> list[Schema]:
        types = case.written_types
        kinds = distinct_types(types)
        for gap in (gap for part in case.parts for gap in part.gaps):
            if any(map(gap.applies_to, kinds)):
                self._lose(gap)
        if case.values is not None:
            return self._enum(case)
        if types == ANY_TYPE and not any(part.described_types for part in case.parts):
            return [{}]
        writers = {"array": self._array, "object": self._object}
        found = (writers[k](case) if k in writers else self._scalar(case, k) for k in kinds)
        return [option for option in found if option]

    def _enum(self, case: Case) -> list[Schema]:
        values, by_kind = [], {}
        for value in (case.values or {}).values():
            if type(value) is int and (abs(value) >= 2**63 or float(value) != value):
                self._lose(Gap("enum", case.parts[0].path, "has a number that no double holds"))
                return [{"type": "integer"}]
            if (kind := type_of(value).replace("integer", "number")) not in by_kind:
                by_kind[kind] = self._scalar(case, kind, takes_format=False)
            if (rest := by_kind[kind]) and (len(rest) == 1 or lexer.fits(value, rest)):
                values.append(value)
        return [{"enum": values}] if values else []

    def _scalar(self, case: Case, kind: str, takes_format: bool = True) -> Canonical:
        keywords = []
        if kind == "string":
            keywords = [k for k in string_keywords(case) if takes_format or k[0] != "format"]
        elif kind in ("number", "integer"):
            keywords = list(number_keywords(case, kind == "integer"))
        if not keywords or not lexer.problem_with(joined(kind, keywords)):
            return joined(kind, keywords)
        kept = keywords[:0]
        for name, more in keywords:
            if not (problem := lexer.problem_with(joined(kind, [*kept, (name, more)]))):
                kept.append((name, more))
            elif name == "format":  # only an annotation
                continue
            elif lexer.is_contradiction(problem):
                self.contradiction = problem
                return False
            else:
                reason = problem.splitlines()[-1][:100]
                self._lose(Gap(name, case.parts[0].path, f"is not supported ({reason})"))
        return joined(kind, kept)

    def _array(self, case: Case) -> Canonical:
        def at(index: int) -> Canonical:
            each = (
                p.prefix_items[index] if p.prefix_items[index:] else p.items for p in case.parts
            )
            return self.schema(tuple(filter(None, each)))

        limits = counts(case, "Items")
        length = max(len(part.prefix_items) for part in case.parts)
        *prefix, items = [at(index) for index in range(length + 1)]
        if False in [*prefix, items]:
            prefix = prefix[: [*prefix, items].index(False)]
            limits["maxItems"] = min(len(prefix), limits.get("maxItems", len(prefix)))
        if limits.get("minItems", 0) > limits.get("maxItems", float("inf")):
            return False
        described = {"prefixItems": prefix, "items": items}
        return {"type": "array", **{k: v for k, v in described.items() if v}, **limits}

    def _names_of(self, case: Case) -> list[Schema]:
        """The strings that `propertyNames` allows as keys, or [] if it allows any."""
        if not (given := tuple(part.names for part in case.parts if part.names)):
            return []
        options = [o for each in self._cases.of((_STRING, *given)) for o in self._options(each)]
        if not options:  # pydantic and zod describe a key by what it is parsed into
            options = [_as_key(o) for each in self._cases.of(given) for o in self._options(each)]
        return [] if {"type": "string"} in options else options or [{"enum": []}]

    def _object(self, case: Case) -> Canonical:
        keys = Keys(case, self._names_of(case))
        properties = {key: self.schema(parts) for key, parts in keys.listed.items()}
        if impossible := [key for key in case.required if properties[key] is False]:
            if self._is_strict:
                return False
            properties |= {key: {} for key in impossible}
        found = {
            "type": "object",
            "properties": properties,
            "required": list(case.required),
            "patternProperties": {key: self.schema(of) for key, of in keys.by_pattern.items()},
            "additionalProperties": self.schema(keys.others),
        }
        found = {keyword: value for keyword, value in found.items() if value not in ({}, [])}
        found |= keys.counts(found)
        for gap in keys.gaps:
            self._lose(gap)
        return found


def canonical(schema: Any, is_strict: bool) -> Schema:
    """A keyword that cannot be enforced is an error if `is_strict`, and is left out if not."""
    writer = _Writer(is_strict)
    if (root := writer.schema((read(schema),))) is False:
        raise UnenforceableError(f"no value fits it ({writer.contradiction})")
    definitions = writer.definitions()
    return {**root, "$defs": definitions} if definitions else root
