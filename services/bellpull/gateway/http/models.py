"""The list of models, and llama-server's routes that load and unload them."""

from fastapi import APIRouter, Request

from bellpull.gateway.errors import ApiError, bad_request
from bellpull.gateway.http.absent import absent_feature
from bellpull.gateway.http.body import Fields, read_body
from bellpull.gateway.http.model_wait import model_for
from bellpull.gateway.http.openapi import takes
from bellpull.gateway.http.writers import Json
from bellpull.gateway.limits.context import request_context
from bellpull.gateway.listings import Listing
from bellpull.gateway.service import Gateway

# llama-server has fewer states.
_STATUS = {"waiting": "loading", "unloading": "unloaded", "failed": "unloaded"}
_CAPABILITIES = {"generate": "completion", "embed": "embedding", "rerank": "rerank"}


class ModelNameBody(Fields):
    model: str


def _entry(listing: Listing) -> Json:
    model, facts = listing.model, listing.facts
    meta: Json = {"n_ctx": listing.context}
    if model:
        meta["n_vocab"] = model.card.vocabulary
    if facts:
        meta |= {"n_params": facts.parameters, "n_embd": facts.width, "size": facts.file_bytes}
        meta |= {"n_ctx_train": facts.context, "family": facts.family, "type": facts.type}
    status: Json = {"value": _STATUS.get(listing.state, listing.state)}
    return {
        "id": listing.name,
        "object": "model",
        "created": model.created if model else facts.modified if facts else 0,
        "owned_by": "bellpull",
        "max_model_len": listing.context,
        "task": listing.task,
        "parent": listing.base if listing.adapter else None,
        "status": status | {"failed": True} if listing.state == "failed" else status,
        "meta": meta,
    }


def _capabilities(listing: Listing) -> Json:
    """Where llama-server's clients learn whether a model takes images."""
    capabilities = [_CAPABILITIES[listing.task or "generate"]] + [
        "multimodal"
    ] * listing.takes_images
    return {"name": listing.name, "model": listing.name, "capabilities": capabilities}


def unload(gateway: Gateway, name: str | None) -> None:
    """It takes effect once the model's requests have ended."""
    if not request_context().client.sees_all:
        message = "others may be using this model, so unloading it takes an --admin-key"
        raise ApiError(403, message, "not_an_admin")
    if not gateway.demand.unload(model := gateway.catalog.choose(name).base):
        advice = "only those of --models-dir, and those with `on-demand` in --config, are unloaded"
        raise bad_request(f"{model!r} is always loaded; {advice}", "model")


def add_routes(router: APIRouter, gateway: Gateway) -> None:
    @router.get("/models")
    async def models() -> Json:
        listed = gateway.catalog.listed
        entries, capabilities = list(map(_entry, listed)), list(map(_capabilities, listed))
        return {"object": "list", "data": entries, "models": capabilities}

    @router.post("/models/load", **takes(ModelNameBody))
    async def load_model(request: Request) -> dict[str, bool]:
        """Answers once the model is loaded."""
        await model_for(
            gateway, request, (await read_body(gateway.budgets, request, ModelNameBody)).model
        )
        return {"success": True}

    @router.post("/models/unload", **takes(ModelNameBody))
    async def unload_model(request: Request) -> dict[str, bool]:
        unload(gateway, (await read_body(gateway.budgets, request, ModelNameBody)).model)
        return {"success": True}

    @router.get("/models/{name:path}")
    async def model(name: str) -> Json:
        if name not in gateway.catalog.known and (error := absent_feature(f"/models/{name}")):
            raise error
        return _entry(gateway.catalog.choose(name))
