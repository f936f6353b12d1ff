"""llama-server's own routes."""

from collections.abc import Sequence
from functools import partial
from importlib.metadata import version
from typing import Annotated, Any

import msgspec
from fastapi import APIRouter, Request, Response
from pydantic import AfterValidator, Field

from bellpull.gateway.http.body import Items
from bellpull.gateway.http.generate import add_generation_route
from bellpull.gateway.http.generation_body import (
    LLAMA_ONLY,
    MAX_TOP_LOGPROBS,
    GenerationBody,
    Prepared,
)
from bellpull.gateway.http.llama.tokenizing import MixedPrompt, mixed_prompt
from bellpull.gateway.http.llama.writer import LlamaWriter, TwoDialectWriter
from bellpull.gateway.http.model_wait import model_for
from bellpull.gateway.http.openai.routes import ChatCompletionBody, CompletionBody
from bellpull.gateway.http.openapi import shape, takes
from bellpull.gateway.http.samplers import LLAMA_ORDER, SamplerFields, Share
from bellpull.gateway.http.writers import Json
from bellpull.gateway.limits.offload import on_body
from bellpull.gateway.output.processor import TextRules
from bellpull.gateway.prompt.chat import with_template
from bellpull.gateway.prompt.model import ServedModel
from bellpull.gateway.prompt.rendering import render
from bellpull.gateway.prompt.tokens import encode
from bellpull.gateway.service import Gateway
from bellpull_schemas.sampling import SamplerName

MAX_RESPONSE_FIELDS = 64

# llama-server's clients send -1 for greedy.
Temperature = Annotated[float, Field(le=100), AfterValidator(lambda value: max(0.0, value))]


class TwoDialectBody(CompletionBody):
    """/completions is OpenAI's route without its /v1, and also llama-server's own."""

    writer = TwoDialectWriter

    temperature: Temperature = 1.0


class LlamaCompletionBody(GenerationBody):
    """It has llama-server's defaults, and ignores the fields that llama-server ignores."""

    unsupported = LLAMA_ONLY

    prompt: Annotated[Any, shape(str | list[str | int] | list[str | list[str | int]])] = ""
    temperature: Temperature = 0.8
    top_k: int = Field(40, ge=-1)
    top_p: Share = 0.95
    min_p: Share = 0.05
    samplers: Items[SamplerName] = Field(LLAMA_ORDER, max_length=2 * len(LLAMA_ORDER))
    n_probs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)
    return_tokens: bool = False
    n_indent: int = Field(0, ge=0)
    t_max_predict_ms: float = -1
    response_fields: Items[str] = Field([], max_length=MAX_RESPONSE_FIELDS)

    def text_rules(self) -> TextRules:
        most_s = max(0.0, self.t_max_predict_ms / 1e3)
        return super().text_rules()._replace(least_indent=self.n_indent, most_s=most_s)

    def prompts(self) -> list[MixedPrompt]:
        given = self.prompt
        is_batch = isinstance(given, list) and given and not any(type(p) is int for p in given)
        self.check_count(len(given) if is_batch else 1)
        return [mixed_prompt(prompt, "prompt") for prompt in (given if is_batch else [given])]

    def settings(self) -> Json:
        settings = self.model_dump(include=set(SamplerFields.model_fields))
        return {**settings, "n_predict": self.max_tokens, "n_probs": self.n_probs}

    async def prepare(self, gateway: Gateway, model: ServedModel) -> Prepared:
        kept = self.keep_last(model, self.limit())
        prompts = await on_body(lambda: [encode(model, parts, kept) for parts in self.prompts()])
        return await self.prepared(model, prompts)

    async def prepared(
        self, model: ServedModel, prompts: list[list[int]], stop_tokens: Sequence[int] = ()
    ) -> Prepared:
        logprobs = self.n_probs or None
        generation = await self.to_request(model, prompts, logprobs, stop_tokens=stop_tokens)
        # Every reply repeats the settings, and the client's own `logit_bias` may be megabytes.
        settings = self.settings() | {"logit_bias": generation.sampling.logit_bias}
        return generation, partial(
            LlamaWriter,
            settings=settings,
            lists_tokens=self.return_tokens or self.stream,
            paths=[path[:100] for path in self.response_fields],
        )


def _props(gateway: Gateway, model: ServedModel) -> Json:
    card, template = model.card, model.card.template
    engines = [s for s in gateway.fleet.engines.values() if s.model == model.name]
    defaults = gateway.settings.defaults_for(model.name)
    params = LlamaCompletionBody.model_validate({}).with_defaults(model, defaults).settings()
    on_v1 = SamplerFields.model_validate({}).with_defaults(model, defaults)
    return {
        "default_generation_settings": {"n_ctx": model.longest, "params": params},
        "v1_generation_settings": on_v1.model_dump(),
        "total_slots": sum(status.slots for status in engines if not status.draining),
        "model_alias": model.name,
        "model_path": gateway.settings.model_files.get(model.name, model.name),
        "modalities": {"vision": card.vision is not None, "audio": False},
        "chat_template": template.source,
        "chat_format": card.markup.name,
        **template.tokens,
        "build_info": f"bellpull {version('bellpull')}",
    }


def _json(body: Json) -> Response:
    return Response(msgspec.json.encode(body), media_type="application/json")


def add_routes(router: APIRouter, gateway: Gateway) -> None:
    add_generation_route(router, "/completion", gateway, LlamaCompletionBody)
    add_generation_route(router, "/completions", gateway, TwoDialectBody)

    @router.get("/props")
    async def props(request: Request, model: str | None = None) -> Response:
        return _json(_props(gateway, await model_for(gateway, request, model)))

    @router.get("/lora-adapters")
    async def lora_adapters(request: Request, model: str | None = None) -> list[Json]:
        """A scale of 0 says that an adapter applies only to the requests that pick it."""
        names = (await model_for(gateway, request, model)).adapters
        return [{"id": number, "path": name, "scale": 0.0} for number, name in enumerate(names)]

    @router.post("/apply-template", **takes(ChatCompletionBody))
    async def apply_template(request: Request) -> Response:
        body, model = await ChatCompletionBody.read(gateway, request)
        card, chat = model.card, await on_body(body.conversation)
        show = card.tokenizer.unescape_special
        return await with_template(lambda: _json({"prompt": show(render(card, chat)[0])}))
