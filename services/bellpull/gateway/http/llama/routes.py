"""llama-server's own routes."""

from functools import partial
from importlib.metadata import version
from typing import Any, ClassVar

import msgspec
from fastapi import APIRouter, Request, Response
from pydantic import Field

from bellpull.gateway.catalog import Model
from bellpull.gateway.http.body import Items
from bellpull.gateway.http.exchange import Exchange, Translated
from bellpull.gateway.http.generation import (
    LLAMA_ONLY,
    MAX_TOP_LOGPROBS,
    Generation,
    Neutral,
    off,
    read_generation,
    with_defaults,
)
from bellpull.gateway.http.llama.tokenizing import Mixed, mixed
from bellpull.gateway.http.llama.writer import LlamaShape
from bellpull.gateway.http.openai.fields import Chat
from bellpull.gateway.http.samplers import LLAMA_ORDER, Samplers, Share
from bellpull.gateway.http.writers import Json
from bellpull.gateway.limits.offload import on_body
from bellpull.gateway.prompt.chat import render, with_template
from bellpull.gateway.prompt.tokens import encode_all
from bellpull.gateway.service import Gateway
from bellpull_schemas.messages import SamplerName


class Completion(Generation):
    """With llama-server's defaults. What it would ignore is ignored here too."""

    unsupported: ClassVar[Neutral] = {**LLAMA_ONLY, **off("response_fields")}

    prompt: Any = ""
    temperature: float = Field(0.8, ge=0, le=100)
    top_k: int = Field(40, ge=-1)
    top_p: Share = 0.95
    min_p: Share = 0.05
    samplers: Items[SamplerName] = Field(LLAMA_ORDER, max_length=2 * len(LLAMA_ORDER))
    n_probs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)
    return_tokens: bool = False

    def prompts(self) -> list[Mixed]:
        given = self.prompt
        is_batch = isinstance(given, list) and given and not any(type(p) is int for p in given)
        self.check_count(len(given) if is_batch else 1)
        return [mixed(prompt, "prompt") for prompt in (given if is_batch else [given])]

    def settings(self) -> Json:
        settings = self.model_dump(include=set(Samplers.model_fields))
        return {**settings, "n_predict": self.max_tokens, "n_probs": self.n_probs}


async def _completion(gateway: Gateway, request: Request) -> Translated:
    body, model = await read_generation(gateway, request, Completion)
    prompts = await on_body(lambda: [encode_all(model, parts) for parts in body.prompts()])
    ask = await body.ask(model, prompts, body.n_probs or None)
    # As it was understood: every reply repeats it, and the client's own may be megabytes.
    settings = body.settings() | {"logit_bias": ask.sampling.logit_bias}
    lists_tokens = body.return_tokens or body.stream
    shape = partial(LlamaShape, settings=settings, lists_tokens=lists_tokens)
    return Translated(ask, body.stream, shape)


def _props(gateway: Gateway, model: Model) -> Json:
    language, template = model.language, model.language.template
    engines = [s for s in gateway.catalog.engines.values() if s.model == model.name]
    defaults = gateway.settings.defaults
    params = with_defaults(Completion.model_validate({}), model, defaults).settings()
    on_v1 = with_defaults(Generation.model_validate({}), model, defaults)
    return {
        "default_generation_settings": {"n_ctx": model.longest, "params": params},
        "v1_generation_settings": on_v1.model_dump(include=set(Samplers.model_fields)),
        "total_slots": sum(status.slots for status in engines if not status.draining),
        "model_alias": model.name,
        "model_path": model.name,
        "modalities": {"vision": language.vision is not None, "audio": False},
        "chat_template": template.source,
        "chat_format": language.habits.markup.name,
        **template.tokens,
        "build_info": f"bellpull {version('bellpull')}",
    }


def _json(body: Json) -> Response:
    return Response(msgspec.json.encode(body), media_type="application/json")


def routes(gateway: Gateway) -> APIRouter:
    router = APIRouter()

    @router.post("/completion")
    async def complete() -> Response:
        return Exchange(gateway, "text_completion", "cmpl-", _completion)

    @router.get("/props")
    async def props(model: str | None = None) -> Response:
        return _json(_props(gateway, gateway.catalog.find(model)))

    @router.post("/apply-template")
    async def apply_template(request: Request) -> Response:
        body, model = await read_generation(gateway, request, Chat)
        language, chat = model.language, await body.read_conversation()
        show = language.tokenizer.show_markers
        return await with_template(lambda: _json({"prompt": show(render(language, chat)[0])}))

    return router
