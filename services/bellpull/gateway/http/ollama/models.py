"""Ollama's lists of models. None of these routes loads one."""

from hashlib import sha256
from importlib.metadata import version

from fastapi import APIRouter, Request

from bellpull.gateway.errors import ApiError, quoted
from bellpull.gateway.http.body import Fields, read_body
from bellpull.gateway.http.ollama.writer import timestamp
from bellpull.gateway.http.openapi import takes
from bellpull.gateway.http.samplers import aliased
from bellpull.gateway.http.writers import Json
from bellpull.gateway.listings import Listing
from bellpull.gateway.service import Gateway

# Clients decide by this number which of Ollama's fields they may send.
API_VERSION = "0.12.11"
NEVER = "2200-01-01T00:00:00Z"  # a model is unloaded for memory, and not at a time


class OllamaModelBody(Fields):
    model: str = aliased("model", "name")


def _details(listing: Listing) -> Json:
    facts, parent = listing.facts, listing.base if listing.adapter else ""
    if facts is None:
        return {"parent_model": parent}
    millions = facts.parameters / 1e6
    return {
        "parent_model": parent,
        "format": facts.format,
        "family": facts.family,
        "families": [facts.family],
        "parameter_size": f"{millions / 1e3:.1f}B" if millions >= 1e3 else f"{millions:.2f}M",
        "quantization_level": facts.type,
    }


def _entry(listing: Listing) -> Json:
    facts = listing.facts
    return {
        "name": listing.name,
        "model": listing.name,
        "modified_at": timestamp(facts.modified if facts else 0),
        "size": facts.file_bytes if facts else 0,
        "digest": sha256(repr((listing.name, facts)).encode()).hexdigest(),
        "details": _details(listing),
    }


def _running(listing: Listing) -> Json:
    offer = listing.offer
    sizes = {"size": offer.memory_bytes, "size_vram": offer.gpu_bytes} if offer else {}
    return {**_entry(listing), **sizes, "expires_at": NEVER, "context_length": listing.context}


def _capabilities(listing: Listing) -> list[str]:
    if listing.task in ("embed", "rerank"):
        return ["embedding" if listing.task == "embed" else "rerank"]
    facts, card = listing.facts, listing.model and listing.model.card
    optional = {
        "insert": card.infill if card else facts and facts.can_infill,
        "vision": listing.takes_images,
        "thinking": card.markup.reasoning_marks() if card else facts and facts.can_reason,
    }
    return ["completion", "tools", *(name for name, has in optional.items() if has)]


def _shown(listing: Listing) -> Json:
    facts, capabilities = listing.facts, _capabilities(listing)
    family = facts.family if facts else "unknown"
    info = {"general.architecture": family, "general.basename": listing.name}
    sizes = {f"{family}.context_length": listing.context}
    if facts:
        sizes |= {
            "general.parameter_count": facts.parameters,
            f"{family}.embedding_length": facts.width,
        }
    # Editors look for these words in a template, which would be in Go's language.
    template = "{{ .Prompt }}" + "{{ .Suffix }}" * ("insert" in capabilities)
    return {
        "modified_at": _entry(listing)["modified_at"],
        "modelfile": "",
        "parameters": "",
        "template": template,
        "details": _details(listing),
        "model_info": {**info, **sizes},
        "capabilities": capabilities,
    }


def add_routes(router: APIRouter, gateway: Gateway) -> None:
    async def named(request: Request) -> str:
        return (await read_body(gateway.budgets, request, OllamaModelBody)).model

    @router.get("/api/version")
    async def api_version() -> dict[str, str]:
        return {"version": API_VERSION, "bellpull": version("bellpull")}

    @router.get("/api/tags")
    async def tags() -> Json:
        return {"models": [_entry(listing) for listing in gateway.catalog.listed]}

    @router.get("/api/ps")
    async def running() -> Json:
        loaded = (m for m in gateway.catalog.listed if m.state == "loaded" and not m.adapter)
        return {"models": [_running(listing) for listing in loaded]}

    @router.post("/api/show", **takes(OllamaModelBody))
    async def show(request: Request) -> Json:
        return _shown(gateway.catalog.choose(await named(request)))

    @router.post("/api/pull", **takes(OllamaModelBody))
    async def pull(request: Request) -> dict[str, str]:
        """Some tools pull their model before they use it. That succeeds if it is served."""
        name = await named(request)
        if (
            name not in gateway.catalog.known
            and name.removesuffix(":latest") not in gateway.catalog.known
        ):
            message = (
                f"{quoted(name)} is not served, and no request can download it; use `bellpull pull`"
            )
            raise ApiError(501, message, "not_supported", cause="a request cannot download a model")
        return {"status": "success"}
