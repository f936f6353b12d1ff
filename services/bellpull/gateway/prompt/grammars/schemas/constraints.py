"""Reads a schema of any draft or generator into constraints that have one spelling each."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from bellpull.gateway.prompt.grammars.schemas.patterns import FORMATS, without_lookaheads
from bellpull.gateway.prompt.grammars.schemas.references import References
from bellpull.gateway.text.json_schema import TYPES, Schema, types_named

ANY_TYPE = frozenset(TYPES)
BOUNDS = ("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum")
_COUNTS = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")
# The keywords that constrain a value, by the type that they apply to. All others are annotations.
_KEYWORDS = {
    "": "type const enum $ref $dynamicRef $recursiveRef allOf anyOf oneOf not then else",
    "number": "minimum exclusiveMinimum maximum exclusiveMaximum multipleOf",
    "string": "minLength maxLength pattern",
    "array": """items prefixItems additionalItems minItems maxItems uniqueItems contains
        unevaluatedItems""",
    "object": """properties patternProperties additionalProperties required propertyNames
        minProperties maxProperties dependentRequired dependentSchemas dependencies
        unevaluatedProperties""",
}
_TYPE_OF = {keyword: kind for kind, listed in _KEYWORDS.items() for keyword in listed.split()}

Scalar = str | int | float | bool | None


class Gap(NamedTuple):
    """A keyword that a grammar cannot enforce."""

    keyword: str
    path: str
    problem: str

    def applies_to(self, kind: str) -> bool:
        return _TYPE_OF[self.keyword] in ("", "number" if kind == "integer" else kind)

    def __str__(self) -> str:
        return f"`{self.keyword}` at {self.path[-80:]!r} {self.problem}"


class Choice(NamedTuple):
    branches: list["Constraints"]
    is_exclusive: bool = False  # as in oneOf


@dataclass(eq=False)
class Constraints:
    """What one schema asks by itself. References are links, so the graph may have cycles."""

    path: str = "#"
    types: frozenset[str] = ANY_TYPE
    described_types: set[str] = field(default_factory=set)  # those that it has keywords for
    values: list[Scalar] | None = None
    bases: list["Constraints"] = field(default_factory=list)  # from allOf and $ref
    follows_bases: bool = False  # whether its properties come after theirs
    choices: list[Choice] = field(default_factory=list)
    limits: dict[str, float] = field(default_factory=dict)  # by keyword
    patterns: list[str] = field(default_factory=list)
    format: str = ""  # as a pattern
    prefix_items: list["Constraints"] = field(default_factory=list)
    items: "Constraints | None" = None
    properties: dict[str, "Constraints"] = field(default_factory=dict)
    pattern_properties: dict[str, "Constraints"] = field(default_factory=dict)
    other_properties: "Constraints | None" = None
    required: list[str] = field(default_factory=list)
    names: "Constraints | None" = None
    gaps: list[Gap] = field(default_factory=list)
    is_referred_to: bool = False


NOTHING = Constraints(types=frozenset())


def _one_of_values(values: list[Any], path: str) -> Constraints:
    scalars = [value for value in values if not isinstance(value, dict | list)]
    branches = [Constraints(path, values=scalars)] if scalars else []
    for value in values:
        if isinstance(value, list):
            items = [_one_of_values([item], path) for item in value]
            array = Constraints(path, frozenset(["array"]), prefix_items=items, items=NOTHING)
            array.limits["minItems"] = len(items)
            branches.append(array)
        elif isinstance(value, dict):
            exact = Constraints(path, frozenset(["object"]), other_properties=NOTHING)
            exact.properties = {key: _one_of_values([item], path) for key, item in value.items()}
            exact.required = list(value)
            branches.append(exact)
    return Constraints(path, choices=[Choice(branches)])


def _has_no_effect(keyword: str, value: Any, schema: Schema) -> bool:
    match keyword, value:
        case "const", _:
            return False
        case _, None:  # Go and Java write a field that is unset as null
            return True
        case "uniqueItems", _:
            return value is False or schema.get("maxItems") in (0, 1)
        case "then" | "else", _:
            return "if" not in schema or value in (True, {})
        case "additionalItems", _:
            return not isinstance(schema.get("items"), list)
        case "unevaluatedItems" | "unevaluatedProperties", _:
            return value in (True, {})
        case "dependentRequired" | "dependentSchemas" | "dependencies", dict():
            return all(needed in (True, {}, []) for needed in value.values())
        case "required" | "exclusiveMinimum" | "exclusiveMaximum", bool():
            return True  # from draft 3 or 4, and read with the keyword that it qualifies
        case "properties", []:  # PHP's empty object
            return True
    return (keyword, value) == ("not", False)


class _Reader:
    def __init__(self, root: Any) -> None:
        self._references = References(root)
        self._known: dict[int, Constraints] = {}  # by the id() of a schema
        self.unread: list[tuple[Constraints, Schema]] = []

    def of(self, schema: Any, path: str) -> Constraints:
        """They are filled in later, so a long chain of references needs no deep stack."""
        if schema is False:
            return NOTHING
        if not isinstance(schema, dict):
            gaps = [] if schema in (True, None, []) else [Gap("type", path, "is in no object")]
            return Constraints(path, gaps=gaps)
        if id(schema) not in self._known:
            self._known[id(schema)] = outer = inner = Constraints(path)
            if schema.get("nullable") is True:  # OpenAPI's way to allow null
                inner, null = Constraints(path), Constraints(path, frozenset(["null"]))
                outer.choices.append(Choice([inner, null]))
            self.unread.append((inner, schema))
        return self._known[id(schema)]

    def _each(self, schemas: list[Any], path: str) -> list[Constraints]:
        return [self.of(schema, f"{path}/{index}") for index, schema in enumerate(schemas)]

    def fill(self, found: Constraints, schema: Schema) -> None:
        for keyword, value in schema.items():
            if keyword == "format" and isinstance(value, str) and value in FORMATS:
                found.format = FORMATS[value]
                found.described_types.add("string")
            elif keyword in _TYPE_OF and not _has_no_effect(keyword, value, schema):
                found.described_types.update(types_named(_TYPE_OF[keyword]))
                if problem := self._read(found, keyword, value, schema):
                    found.gaps.append(Gap(keyword, found.path, problem))

    def _read(self, found: Constraints, keyword: str, value: Any, schema: Schema) -> str:
        """Returns why the keyword cannot be enforced, if it cannot."""
        path = f"{found.path}/{keyword}"
        match keyword, value:
            case "type", _ if types := types_named(value):
                found.types &= types
            case "const", _:
                found.bases.append(_one_of_values([value], found.path))
            case "enum", [_, *_]:
                found.bases.append(_one_of_values(value, found.path))
            case "$ref", str():
                if (target := self._references.target(schema)) is None:
                    return f"is {value[:80]!r}, which is not in this schema"
                found.bases.append(base := self.of(target, value))
                base.is_referred_to = base is not NOTHING
            case "allOf", list():
                found.bases += self._each(value, path)
            case "anyOf" | "oneOf", [_, *_]:
                found.choices.append(Choice(self._each(value, path), keyword == "oneOf"))
            case "not", _ if value in (True, {}):  # zod's never and undefined
                found.bases.append(NOTHING)
            case _, int() | float() if keyword in _COUNTS and value >= 0 and value % 1 == 0:
                found.limits[keyword] = int(value)
            case _, int() | float() if keyword in BOUNDS and abs(value) < math.inf:
                exclusive = f"exclusive{keyword.title()}"
                found.limits[exclusive if schema.get(exclusive) is True else keyword] = value
            case "multipleOf", int() | float() if value > 0:
                found.limits[keyword] = value
            case "pattern", str():
                found.patterns = without_lookaheads(value)
            case "prefixItems" | "items", list():
                found.prefix_items = self._each(value, path)
            case "items" | "additionalItems", _:
                found.items = self.of(value, path)
            case "properties", dict():
                found.follows_bases = bool(found.bases)
                for key, inner in value.items():
                    found.properties[key] = self.of(inner, f"{path}/{key}")
                    if isinstance(inner, dict) and inner.get("required") is True:
                        found.required.append(key)
            case "patternProperties", dict():
                found.pattern_properties = {k: self.of(v, f"{path}/{k}") for k, v in value.items()}
            case "additionalProperties", _:
                found.other_properties = self.of(value, path)
            case "propertyNames", _:
                found.names = self.of(value, path)
            case "required", list() if all(isinstance(key, str) for key in value):
                found.required += value
            case _:
                return f"is {value!r:.40}, which is not supported"
        return ""


def read(schema: Any) -> Constraints:
    reader = _Reader(schema)
    root = reader.of(schema, "#")
    while reader.unread:
        reader.fill(*reader.unread.pop())
    return root
