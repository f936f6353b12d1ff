"""OpenAI's routes."""

from functools import partial
from typing import Any

from fastapi import APIRouter, Request, Response

from bellpull.gateway.api.body import read_body
from bellpull.gateway.api.exchange import Exchange, Translated
from bellpull.gateway.api.openai_fields import Chat, Completion
from bellpull.gateway.api.openai_shapes import ChatShape, CompletionShape
from bellpull.gateway.ask import Ask, encode_chat, encode_text
from bellpull.gateway.catalog import Model
from bellpull.gateway.service import Gateway


async def _chat(gateway: Gateway, request: Request) -> Translated:
    body = await read_body(request, Chat)
    body.refuse_unsupported()
    model = gateway.catalog.find(body.model)
    sampling, stops = body.sampling(model, body.alternatives()), body.stops()
    messages = [message.for_template() for message in body.messages]
    prompt = await encode_chat(model, messages, body.chat_template_kwargs)
    ask = Ask(model, [prompt], sampling, body.n, body.limit(), stops, starts_text=True)
    include_usage = body.stream_options.include_usage
    return Translated(ask, body.stream, partial(ChatShape, include_usage=include_usage))


def _spelt(model: Model, prompt: str | list[int]) -> str:
    if isinstance(prompt, str):
        return prompt
    return b"".join(map(model.language.tokenizer.bytes_of, prompt)).decode(errors="replace")


async def _completion(gateway: Gateway, request: Request) -> Translated:
    body = await read_body(request, Completion)
    body.refuse_unsupported()
    model = gateway.catalog.find(body.model)
    sampling, stops, given = body.sampling(model, body.logprobs), body.stops(), body.prompts()
    prompts = [await encode_text(model, p) if isinstance(p, str) else p for p in given]
    scores_prompt = body.echo and body.logprobs is not None
    ask = Ask(model, prompts, sampling, body.n, body.limit(), stops, scores_prompt)
    echoes = [_spelt(model, prompt) if body.echo else "" for prompt in given]
    shape = partial(CompletionShape, include_usage=body.stream_options.include_usage, echoes=echoes)
    return Translated(ask, body.stream, shape)


def _listed(model: Model) -> dict[str, Any]:
    return {
        "id": model.name,
        "object": "model",
        "created": model.created,
        "owned_by": "bellpull",
        "max_model_len": model.longest,
    }


def routes(gateway: Gateway) -> APIRouter:
    router = APIRouter()

    @router.post("/chat/completions")
    async def chat() -> Response:
        return Exchange(gateway, "chat", "chatcmpl", _chat)

    @router.post("/completions")
    async def complete() -> Response:
        return Exchange(gateway, "text_completion", "cmpl", _completion)

    @router.get("/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [_listed(model) for model in gateway.catalog.served()]}

    @router.get("/models/{name:path}")
    async def model(name: str) -> dict[str, Any]:
        return _listed(gateway.catalog.find(name))

    return router
