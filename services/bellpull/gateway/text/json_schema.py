"""Questions about JSON schemas. They come from clients, so any part may be of the wrong shape."""

import ast
import json
from collections.abc import Iterator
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
_COMBINERS = ("anyOf", "oneOf", "allOf")
_LONGEST_LITERAL = 10_000
_MAX_HOPS = 64
# The white space in constrained JSON: enough to indent, and too little for a model to be stuck in.
_BLANKS = r"[ ]|\n[ \t]{0,32}"


class Member(NamedTuple):
    key: str
    schema: Any
    is_required: bool


def type_of(value: Any) -> str:
    return _TYPES[type(value)]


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


def _target(reference: str, root: Schema) -> Any:
    found: Any = root
    for step in unquote(reference).split("/")[1:]:
        key = step.replace("~1", "/").replace("~0", "~")
        found = found.get(key) if isinstance(found, dict) else None
    return found


def _alternatives(schema: Any, root: Schema, seen: set[str]) -> Iterator[Schema]:
    schema = schema if isinstance(schema, dict) else {}
    if isinstance(reference := schema.get("$ref"), str):
        if reference not in seen and len(seen) < _MAX_HOPS:
            seen.add(reference)
            yield from _alternatives(_target(reference, root), root, seen)
    elif values := [schema["const"]] if "const" in schema else _listed(schema, "enum"):
        yield from ({"type": type_of(value), "const": value} for value in values)
    elif options := _listed(schema, "anyOf") + _listed(schema, "oneOf"):
        for option in options:
            yield from _alternatives(option, root, seen)
    elif len(parts := _listed(schema, "allOf")) == 1:
        yield from _alternatives(parts[0], root, seen)
    else:
        given = _listed(schema, "type") or [schema.get("type")]
        kinds = [kind for kind in _TYPES.values() if kind in given] or _TYPES.values()
        yield from ({**schema, "type": kind} for kind in kinds)


def alternatives(schema: Any, root: Schema) -> list[Schema]:
    """Schemas of one type each, which together allow at least what this one does."""
    return list(_alternatives(schema, root, set()))


def members(schema: Schema, root: Schema) -> list[Member]:
    found = next((o for o in alternatives(schema, root) if o["type"] == "object"), {})
    listed, required = found.get("properties"), _listed(found, "required")
    listed = listed if isinstance(listed, dict) else {}
    keys = dict.fromkeys([*listed, *(key for key in required if isinstance(key, str))])
    return [Member(k, listed.get(k, {}), k in required) for k in keys if listed.get(k) is not False]


def _closed(schema: Any) -> Any:
    if not isinstance(schema, dict):
        return schema
    listed = schema.get("properties")
    if listed and any(key in schema for key in (*_COMBINERS, "$ref")):
        return schema  # its other keys are described elsewhere
    found = dict(schema)
    for key, value in schema.items():
        if key in ("properties", "$defs", "definitions") and isinstance(value, dict):
            found[key] = {name: _closed(inner) for name, inner in value.items()}
        elif key in ("anyOf", "oneOf", "prefixItems") and isinstance(value, list):
            found[key] = [_closed(inner) for inner in value]
        elif key in ("items", "additionalProperties"):
            found[key] = _closed(value)
    is_whole = isinstance(listed, dict) and all(
        str(k) in listed for k in _listed(schema, "required")
    )
    if listed and is_whole and "minProperties" not in schema:
        found.setdefault("additionalProperties", False)
    return found


def closed(schema: Any) -> Any:
    """Forbids keys that the schema neither lists nor asks for, as a model would make them up."""
    return schema if '"allOf"' in json.dumps(schema) else _closed(schema)


def from_schema(schema: Any, is_lenient: bool = False) -> Grammar:
    """A lenient grammar leaves out the keywords that cannot be enforced."""
    options = {"whitespace_pattern": _BLANKS, "lenient": is_lenient, "coerce_one_of": is_lenient}
    return {"json_schema": {**schema, "x-guidance": options}}
