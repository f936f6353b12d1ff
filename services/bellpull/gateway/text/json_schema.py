"""Questions about JSON schemas. They come from clients, so any part may be of the wrong shape."""

import ast
import json
import re
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple
from urllib.parse import unquote

Schema = dict[str, Any]
Grammar = dict[str, Any]  # one entry of llguidance's list of grammars

_TYPES: dict[type, str] = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
TYPES = tuple(_TYPES.values())
# Hand-written schemas often have Python's names, and Gemini's have capitals.
_TYPE_NAMES = {kind.__name__.lower(): (name,) for kind, name in _TYPES.items()} | {
    **{name: (name,) for name in TYPES},
    **dict.fromkeys(("number", "float"), ("number", "integer")),
    "any": TYPES,
}
_LONGEST_LITERAL = 10_000
_MAX_REFERENCES = 256
# The white space in constrained JSON: enough to indent, and too little for a model to be stuck in.
_BLANKS = r"[ ]|\n[ \t]{0,32}"


class Member(NamedTuple):
    key: str
    schema: Any
    is_required: bool


def type_of(value: Any) -> str:
    return _TYPES[type(value)]


def types_named(given: Any) -> frozenset[str]:
    """For the value of `type`. It is empty if any name is unknown."""
    names = given if isinstance(given, list) else [given]
    found = [_TYPE_NAMES.get(name.lower() if isinstance(name, str) else "", ()) for name in names]
    return frozenset().union(*found) if all(found) else frozenset()


def distinct_types(types: Collection[str]) -> list[str]:
    """In a fixed order, and without "integer" where "number" covers it."""
    return [
        kind for kind in TYPES if kind in types and (kind != "integer" or "number" not in types)
    ]


def loose_value(text: str) -> Any:
    """What a model meant by a value: JSON, a Python literal, or else the text itself."""
    for parse in (json.loads, ast.literal_eval)[: 1 + (len(text) <= _LONGEST_LITERAL)]:
        try:
            value = parse(text.strip())
            return json.loads(json.dumps(value, ensure_ascii=False, allow_nan=False).encode())
        except (ValueError, SyntaxError, TypeError, OverflowError, RecursionError, MemoryError):
            continue
    return text


def _listed(schema: Schema, key: str) -> list[Any]:
    return found if isinstance(found := schema.get(key), list) else []


def at_pointer(root: Any, pointer: str) -> Any:
    """Follows a JSON pointer such as "#/$defs/Name". It is None where that leads nowhere."""
    for step in unquote(pointer).split("/")[1:]:
        key = step.replace("~1", "/").replace("~0", "~")
        if isinstance(root, list) and re.fullmatch("[0-9]{1,9}", key) and int(key) < len(root):
            root = root[int(key)]
        else:
            root = root.get(key) if isinstance(root, dict) else None
    return root


def _alternatives(schema: Any, root: Schema, seen: set[str]) -> Iterator[Schema]:
    if schema is False:
        return
    schema = schema if isinstance(schema, dict) else {}
    if isinstance(reference := schema.get("$ref"), str):
        if reference not in seen and len(seen) < _MAX_REFERENCES:
            seen.add(reference)
            yield from _alternatives(at_pointer(root, reference), root, seen)
    elif values := [schema["const"]] if "const" in schema else _listed(schema, "enum"):
        yield from ({"type": type_of(value), "const": value} for value in values)
    elif options := _listed(schema, "anyOf") + _listed(schema, "oneOf"):
        for option in options:
            yield from _alternatives(option, root, seen)
    elif (parts := _listed(schema, "allOf")) and "type" not in schema:
        yield from _alternatives(parts[0], root, seen)
    else:
        kinds = distinct_types(types_named(schema.get("type")) or TYPES)
        yield from ({**schema, "type": kind} for kind in kinds)


def alternatives(schema: Any, root: Schema) -> list[Schema]:
    """Schemas of one type each, which together allow at least what this one does."""
    return list(_alternatives(schema, root, set()))


def members(option: Schema) -> list[Member]:
    """Of one of the `alternatives`."""
    listed, required = option.get("properties"), _listed(option, "required")
    listed = listed if isinstance(listed, dict) else {}
    return [Member(k, inner, k in required) for k, inner in listed.items() if inner is not False]


def with_definitions(schema: Schema, root: Schema) -> Schema:
    """A part of a canonical schema, with those of the root's `$defs` that it leads to."""
    needed: Schema = {}
    unread = [schema]
    while unread:
        for name in re.findall(r'"\$ref": "#/\$defs/(\w+)"', json.dumps(unread.pop())):
            if name not in needed:
                needed[name] = root["$defs"][name]
                unread.append(needed[name])
    return {**schema, "$defs": needed} if needed else schema


def from_schema(schema: Schema) -> Grammar:
    return {"json_schema": {**schema, "x-guidance": {"whitespace_pattern": _BLANKS}}}
