"""OpenAI's routes."""

from functools import partial
from typing import Any

from fastapi import APIRouter, Request, Response

from bellpull.gateway.http.generate import GenerationResponse, PreparedRequest
from bellpull.gateway.http.generation_body import read_generation
from bellpull.gateway.http.openai.bodies import ChatCompletionBody, CompletionBody
from bellpull.gateway.http.openai.writers import ChatWriter, CompletionWriter
from bellpull.gateway.limits.offload import on_body
from bellpull.gateway.prompt.model import ServedModel
from bellpull.gateway.prompt.tokens import encode
from bellpull.gateway.service import Gateway


async def _chat(gateway: Gateway, request: Request) -> PreparedRequest:
    body, model = await read_generation(gateway, request, ChatCompletionBody)
    generation = await body.to_chat_request(gateway, model, body.logprobs_count())
    include_usage = body.stream_options.include_usage
    return PreparedRequest(
        generation, body.stream, partial(ChatWriter, include_usage=include_usage)
    )


async def _completion(gateway: Gateway, request: Request) -> PreparedRequest:
    body, model = await read_generation(gateway, request, CompletionBody)
    given, decode = await on_body(body.prompts), model.card.tokenizer.decode
    prompts = await on_body(
        lambda: [encode(model, [p]) if isinstance(p, str) else p for p in given]
    )
    scores_prompt = body.echo and body.logprobs is not None
    generation = await body.to_request(model, prompts, body.logprobs, scores_prompt=scores_prompt)
    echoes = [""] * len(given)
    if body.echo:
        echoes = await on_body(lambda: [p if isinstance(p, str) else decode(p) for p in given])
    writer = partial(
        CompletionWriter, include_usage=body.stream_options.include_usage, echoes=echoes
    )
    return PreparedRequest(generation, body.stream, writer)


def _model_entry(model: ServedModel) -> dict[str, Any]:
    return {
        "id": model.name,
        "object": "model",
        "created": model.created,
        "owned_by": "bellpull",
        "max_model_len": model.longest,
        "meta": {"n_ctx": model.longest, "n_vocab": model.card.vocabulary},
    }


def routes(gateway: Gateway) -> APIRouter:
    router = APIRouter()

    @router.post("/chat/completions")
    async def chat() -> Response:
        return GenerationResponse(gateway, "chat", "chatcmpl-", _chat)

    @router.post("/completions")
    async def complete() -> Response:
        return GenerationResponse(gateway, "text_completion", "cmpl-", _completion)

    @router.get("/models")
    async def models() -> dict[str, Any]:
        return {
            "object": "list",
            "data": [_model_entry(model) for model in gateway.catalog.served()],
        }

    @router.get("/models/{name:path}")
    async def model(name: str) -> dict[str, Any]:
        return _model_entry(gateway.catalog.find(name))

    return router
