"""Declares tools so that a chat template shows the model the whole of their schemas.

Most templates print a schema as JSON. Others, such as Gemma 4's and gpt-oss's, print only the
keywords that they know. For those, references are written out, and what the template would drop
is added to the nearest description that it prints.
"""

import json
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import msgspec

from bellpull.gateway.output.markup.base import Tool
from bellpull.gateway.text.json_schema import (
    TYPES,
    Schema,
    alternatives,
    at_pointer,
    distinct_types,
)

# References can multiply a schema's size many times. Those beyond these limits stay references.
MAX_INLINED_BYTES = 32 << 10
MAX_GROWTH = 8
MAX_INLINED_DEPTH = 8

_PROBE = "Zq7schema"
_DEFINITIONS = ("$defs", "definitions")
_FOR_MACHINES = ("$schema", "$id", "title")
# A template may mistake a property with one of these names for the keyword.
_KEYWORD_NAMES = ("type", "description", "properties", "required", "nullable", "items", "enum")


def _object(**properties: Schema) -> Schema:
    return {"type": "object", "properties": properties}


class SchemaCaps:
    """Which parts of a tool's schema a template prints."""

    def __init__(self, render: Callable[[Tool], str]) -> None:
        def shows(parameters: Schema) -> bool:
            return _PROBE in render(Tool("lookup", "Looks.", parameters))

        described = {"type": "string", "description": _PROBE}
        self.shows_descriptions = shows(_object(key=described))
        self.shows_nested = shows(_object(key=_object(key=described))) and shows(
            _object(key={"type": "array", "items": _object(key=described)})
        )
        self.hidden_names = {n for n in _KEYWORD_NAMES if not shows(_object(**{n: described}))}
        values = {"enum": [_PROBE], "default": _PROBE}
        self.keywords = {k for k in values if shows(_object(key={"type": "string", k: values[k]}))}
        self.needs_properties = not shows({"type": "object", "additionalProperties": described})
        with_definitions = {**_object(key={"$ref": "#/$defs/a"}), "$defs": {"a": described}}
        self.shows_all = shows(with_definitions) and shows(_object(key={"anyOf": [described]}))


class _Inliner:
    def __init__(self, root: Schema) -> None:
        self._root = root
        self._room = min(MAX_INLINED_BYTES, MAX_GROWTH * len(msgspec.json.encode(root)))
        self.has_references = False  # that were left in place

    def of(self, value: Any, inside: tuple[str, ...] = ()) -> Any:
        if isinstance(value, list):
            return [self.of(item, inside) for item in value]
        if not isinstance(value, dict):
            return value
        own = {key: self.of(inner, inside) for key, inner in value.items()}
        if not isinstance(reference := value.get("$ref"), str):
            return own
        target = at_pointer(self._root, reference) if reference.startswith("#/") else None
        fits = reference not in inside and len(inside) < MAX_INLINED_DEPTH and self._room > 0
        if fits:
            self._room -= len(msgspec.json.encode(target))
        if not fits or self._room < 0 or not isinstance(target, dict):
            self.has_references = True
            return own
        del own["$ref"]
        inlined = self.of(target, (*inside, reference))
        if inlined.keys() & own.keys() <= {"description", "title", "default"}:
            return inlined | own
        return {"allOf": [inlined, own]}


def _with_note(description: Any, rest: Schema) -> str:
    note = f"JSON Schema: {json.dumps(rest, ensure_ascii=False)}" if rest else ""
    return " ".join(filter(None, (description if isinstance(description, str) else "", note)))


def _split(schema: Schema, caps: SchemaCaps, is_root: bool) -> tuple[Schema, Schema]:
    """What the template prints of a schema, and the rest."""
    rest = {key: value for key, value in schema.items() if key not in _FOR_MACHINES}
    if rest.get("additionalProperties") is False:  # which a model assumes anyway
        del rest["additionalProperties"]
    # Templates need one type, and one of several is better than none.
    types = dict.fromkeys(option["type"] for option in alternatives(schema, {}))
    is_any = len(types) >= len(distinct_types(TYPES))
    kind = "any" if is_any else next((k for k in types if k != "null"), "null")
    shown: Schema = {"type": "object" if is_root else kind}
    if rest.get("type") == shown["type"]:
        del rest["type"]
    known = caps.keywords if kind == "string" else caps.keywords - {"enum"}
    shown |= {key: rest.pop(key) for key in schema if key in known and not is_root}
    if shown["type"] == "object" and (caps.shows_nested or is_root):
        shown["properties"] = {}
        if isinstance(rest.get("properties"), dict):
            listed = rest.pop("properties")
            shown["properties"] = {key: _shown(inner, caps) for key, inner in listed.items()}
            if hidden := {key: inner for key, inner in listed.items() if key in caps.hidden_names}:
                rest["properties"] = hidden
        required = rest.get("required")
        if isinstance(required, list) and all(isinstance(key, str) for key in required):
            shown["required"] = rest.pop("required")
            unlisted = (key for key in required if key not in shown["properties"])
            shown["properties"] |= {key: {"type": "any"} for key in unlisted}
    items = rest.get("items") if kind == "array" else None
    if isinstance(items, dict) and (caps.shows_nested or items.keys() == {"type"}):
        shown["items"] = _shown(rest.pop("items"), caps)
    return shown, rest


def _shown(schema: Any, caps: SchemaCaps) -> Schema:
    shown, rest = _split(schema if isinstance(schema, dict) else {}, caps, is_root=False)
    description = _with_note(rest.pop("description", ""), rest)
    return {**shown, "description": description} if description else shown


def in_description(tool: Tool) -> Tool:
    """With all of its schema in its description, which every template prints."""
    return Tool(tool.name, _with_note(tool.description, tool.parameters))


def declared(tool: Tool, caps: SchemaCaps) -> Tool:
    if not tool.parameters:
        return tool
    if caps.shows_all:
        is_skipped = caps.needs_properties and "properties" not in tool.parameters
        return in_description(tool) if is_skipped else tool
    if not caps.shows_descriptions:
        return in_description(tool)
    inliner, root = _Inliner(tool.parameters), tool.parameters
    schema = inliner.of({key: value for key, value in root.items() if key not in _DEFINITIONS})
    if inliner.has_references:
        schema |= {key: root[key] for key in _DEFINITIONS if key in root}
    shown, rest = _split(schema, caps, is_root=True)
    return replace(tool, description=_with_note(tool.description, rest), parameters=shown)
