"""/openapi.json. The routes read their own bodies, so FastAPI has to be told of them."""

from functools import cache
from importlib.metadata import version
from typing import Any

import msgspec
from fastapi import FastAPI, Response
from fastapi.openapi.utils import get_openapi
from pydantic import BaseModel, TypeAdapter, WithJsonSchema
from pydantic.json_schema import models_json_schema

from bellpull.gateway.limits.offload import LARGE, offload

_REFERENCE = "#/components/schemas/{model}"
_bodies: dict[str, type[BaseModel]] = {}


def takes(kind: type[BaseModel]) -> dict[str, Any]:
    """The arguments for a route that reads this body."""
    if _bodies.setdefault(kind.__name__, kind) is not kind:
        raise TypeError(f"two bodies are called {kind.__name__}")
    schema = {"$ref": _REFERENCE.format(model=kind.__name__)}
    body = {"required": True, "content": {"application/json": {"schema": schema}}}
    return {"openapi_extra": {"requestBody": body}}


def shape(kind: Any) -> WithJsonSchema:
    """Describes a field that is checked by hand, for a clearer error or less memory."""
    return WithJsonSchema(TypeAdapter(kind).json_schema())


def add_routes(app: FastAPI) -> None:
    @cache
    def document() -> bytes:
        found = get_openapi(title=app.title, version=version("bellpull"), routes=app.routes)
        kinds = [(kind, "validation") for kind in _bodies.values()]
        _, bodies = models_json_schema(kinds, ref_template=_REFERENCE)  # type: ignore[arg-type]
        components = found.setdefault("components", {})
        components["schemas"] = components.get("schemas", {}) | bodies["$defs"]
        components["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        return msgspec.json.encode({**found, "security": [{"key": []}, {}]})

    @app.get("/openapi.json", include_in_schema=False)
    async def openapi() -> Response:
        return Response(await offload(LARGE, document), media_type="application/json")

    @app.get("/version")
    async def own_version() -> dict[str, str]:
        return {"version": version("bellpull")}
