"""OpenAI's routes."""

from functools import partial
from typing import Any

from fastapi import APIRouter, Request, Response

from bellpull.gateway.catalog import Model
from bellpull.gateway.http.exchange import Exchange, Translated
from bellpull.gateway.http.generation import read_generation
from bellpull.gateway.http.openai.fields import Chat, Completion
from bellpull.gateway.http.openai.writers import ChatShape, CompletionShape
from bellpull.gateway.limits.offload import on_body
from bellpull.gateway.prompt.tokens import encode
from bellpull.gateway.service import Gateway


async def _chat(gateway: Gateway, request: Request) -> Translated:
    body, model = await read_generation(gateway, request, Chat)
    ask = await body.chat_ask(gateway, model, body.alternatives())
    include_usage = body.stream_options.include_usage
    return Translated(ask, body.stream, partial(ChatShape, include_usage=include_usage))


async def _completion(gateway: Gateway, request: Request) -> Translated:
    body, model = await read_generation(gateway, request, Completion)
    given, decode = await on_body(body.prompts), model.language.tokenizer.decode
    prompts = await on_body(lambda: [encode(model, p) if isinstance(p, str) else p for p in given])
    scores_prompt = body.echo and body.logprobs is not None
    ask = await body.ask(model, prompts, body.logprobs, scores_prompt=scores_prompt)
    echoes = [""] * len(given)
    if body.echo:
        echoes = await on_body(lambda: [p if isinstance(p, str) else decode(p) for p in given])
    shape = partial(CompletionShape, include_usage=body.stream_options.include_usage, echoes=echoes)
    return Translated(ask, body.stream, shape)


def _listed(model: Model) -> dict[str, Any]:
    return {
        "id": model.name,
        "object": "model",
        "created": model.created,
        "owned_by": "bellpull",
        "max_model_len": model.longest,
        "meta": {"n_ctx": model.longest, "n_vocab": model.language.vocabulary},
    }


def routes(gateway: Gateway) -> APIRouter:
    router = APIRouter()

    @router.post("/chat/completions")
    async def chat() -> Response:
        return Exchange(gateway, "chat", "chatcmpl-", _chat)

    @router.post("/completions")
    async def complete() -> Response:
        return Exchange(gateway, "text_completion", "cmpl-", _completion)

    @router.get("/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [_listed(model) for model in gateway.catalog.served()]}

    @router.get("/models/{name:path}")
    async def model(name: str) -> dict[str, Any]:
        return _listed(gateway.catalog.find(name))

    return router
