"""Prints asyncapi.yaml: python -m bellpull_schemas.asyncapi > schemas/asyncapi.yaml"""

from typing import Any

import msgspec

from bellpull_schemas.codec import VERSION
from bellpull_schemas.subjects import CHANNELS


def document() -> dict[str, Any]:
    types = list(dict.fromkeys(kind for _, kinds in CHANNELS.values() for kind in kinds))
    refs, schemas = msgspec.json.schema_components(
        types, ref_template="#/components/schemas/{name}"
    )
    schemas = msgspec.json.decode(msgspec.json.encode(schemas))  # a default may be a tuple
    payloads = {
        kind: {"type": "array", "items": [{"const": VERSION}, ref]}
        for kind, ref in zip(types, refs, strict=True)
    }
    channels: dict[str, Any] = {}
    for name, (address, kinds) in CHANNELS.items():
        messages = {kind.__name__: {"payload": payloads[kind]} for kind in kinds}
        channels[name] = {"address": address, "messages": messages}
        if "{id}" in address:
            channels[name]["parameters"] = {"id": {"description": f"The {name}'s id."}}
    return {
        "asyncapi": "3.0.0",
        "info": {"title": "Bellpull's bus", "version": str(VERSION)},
        "defaultContentType": "application/msgpack",
        "channels": channels,
        "components": {"schemas": schemas},
    }


if __name__ == "__main__":
    print(msgspec.yaml.encode(document()).decode(), end="")
