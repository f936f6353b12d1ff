"""The chat page and the monitor: their files, and the routes that only they use."""

import contextlib
import hashlib
from pathlib import Path
from typing import Annotated, Any

import msgspec
from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, Field
from starlette.exceptions import HTTPException
from starlette.responses import RedirectResponse

from bellpull.gateway.errors import bad_request, quoted, unavailable
from bellpull.gateway.http.body import Items, read_body
from bellpull.gateway.http.pages.state import fleet_state
from bellpull.gateway.limits.context import request_context
from bellpull.gateway.service import Gateway
from bellpull.gateway.worker import WorkerPool

MAX_TEXTS = 32
MAX_CHARACTERS = 200_000
MAX_WAITING = 32
LONGEST_SPAN_S = 60

_STATIC = Path(__file__).parent / "static"
_PAGES = {"/": "chat.html", "/monitor": "monitor.html", "/favicon.ico": "icon.svg"}
_ASSETS = "/web/"
_TYPES = {"html": "text/html", "js": "text/javascript", "css": "text/css", "svg": "image/svg+xml"}
_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "connect-src 'self'",
    "img-src 'self' data:",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    "require-trusted-types-for 'script'",
    "trusted-types markdown",
)
_HEADERS = {
    "content-security-policy": "; ".join(_POLICY),
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    "cache-control": "no-cache",  # or an upgrade would mix old modules with new ones
}


class _Texts(BaseModel):
    texts: Items[Annotated[str, Field(max_length=MAX_CHARACTERS)]] = Field(max_length=MAX_TEXTS)


def is_public(path: str) -> bool:
    """The files need no key, so that a page can ask for one."""
    return path in _PAGES or path.startswith(_ASSETS)


def _read_file(path: Path) -> tuple[bytes, dict[str, str]]:
    """Returns its bytes and its headers."""
    data = path.read_bytes()
    return data, {**_HEADERS, "etag": f'"{hashlib.sha256(data).hexdigest()[:16]}"'}


def _span_s(given: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= float(given) <= LONGEST_SPAN_S:
            return float(given)
    raise bad_request(f"`seconds` is {quoted(given)}; give 0 to {LONGEST_SPAN_S}", "seconds")


def add_routes(router: APIRouter, gateway: Gateway) -> None:
    files = (path for path in _STATIC.rglob("*") if path.suffix[1:] in _TYPES)
    static = {path.relative_to(_STATIC).as_posix(): _read_file(path) for path in files}
    renderer = WorkerPool("bellpull.gateway.http.pages.markdown", "to be rendered", MAX_WAITING)

    async def serve_file(request: Request) -> Response:
        name = request.path_params.get("name", _PAGES.get(request.scope["path"], ""))
        if name not in static:
            raise HTTPException(404)
        if name == "monitor.html" and request.scope["raw_path"].endswith(b"/"):
            return RedirectResponse("../monitor")  # the page's links are relative
        data, headers = static[name]
        if headers["etag"] in request.headers.get("if-none-match", ""):
            return Response(status_code=304, headers=headers)
        return Response(data, 200, headers, _TYPES[name.rpartition(".")[2]])

    for path in (*_PAGES, _ASSETS + "{name:path}"):
        router.add_api_route(path, serve_file, include_in_schema=False)

    @router.post("/pages/render", include_in_schema=False)
    async def render(request: Request) -> Response:
        texts = (await read_body(gateway.budgets, request, _Texts)).texts
        if (answer := await renderer.run(lambda: renderer.ask(msgspec.json.encode(texts)))) is None:
            raise unavailable("the Markdown worker ended; retry")
        return Response(answer, media_type="application/json")

    @router.get("/pages/config", include_in_schema=False)
    async def config() -> dict[str, Any]:
        return {"jaeger_url": gateway.settings.jaeger_url}

    @router.get("/pages/state", include_in_schema=False)
    async def state(request: Request) -> Response:
        windows_s = _span_s(request.query_params.get("seconds", "1"))
        body = msgspec.json.encode(await fleet_state(gateway, request_context().client, windows_s))
        return Response(body, media_type="application/json")
