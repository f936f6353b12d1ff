"""llama-server's own routes."""

from functools import partial
from importlib.metadata import version
from typing import Any, ClassVar

import msgspec
from fastapi import APIRouter, Request, Response
from pydantic import Field

from bellpull.gateway.api.body import Fields, read_body
from bellpull.gateway.api.exchange import Exchange, Translated
from bellpull.gateway.api.generation import (
    LLAMA_ONLY,
    MAX_TOP_LOGPROBS,
    Generation,
    Neutral,
    off,
    read_generation,
    with_defaults,
)
from bellpull.gateway.api.llama_shapes import LlamaShape
from bellpull.gateway.api.openai_fields import Chat
from bellpull.gateway.api.samplers import LLAMA_ORDER, Samplers, Share, named
from bellpull.gateway.api.shapes import Json
from bellpull.gateway.ask import check_tokens, encode
from bellpull.gateway.catalog import Model
from bellpull.gateway.chat import render, size_of
from bellpull.gateway.errors import bad_request
from bellpull.gateway.offload import offload
from bellpull.gateway.service import Gateway
from bellpull_schemas.messages import SamplerName

MAX_TOKENIZED_CHARACTERS = 2 << 20
MAX_MIXED_TEXTS = 256
_TOKEN_BYTES = 16  # for `offload`

Mixed = list[str | int]


def _mixed(given: Any, param: str) -> Mixed:
    """A string, or a list of strings and token ids."""
    if isinstance(given, dict) and not given.get("multimodal_data"):
        given = given.get("prompt_string")
    parts = [given] if isinstance(given, str) else given
    if not isinstance(parts, list) or not all(type(part) in (str, int) for part in parts):
        advice = "images go to /v1/chat/completions"
        raise bad_request(f"`{param}` must be text, token ids or a list of both; {advice}", param)
    if sum(type(part) is str for part in parts) > MAX_MIXED_TEXTS:
        raise bad_request(f"`{param}` has over {MAX_MIXED_TEXTS} strings; join them", param)
    return parts


def _size(parts: Mixed) -> int:
    return sum(len(part) if isinstance(part, str) else 1 for part in parts)


def _encoded(model: Model, parts: Mixed) -> list[int]:
    return [
        token
        for at, part in enumerate(parts)
        for token in (encode(model, part, with_bos=at == 0) if isinstance(part, str) else [part])
    ]


class Completion(Generation):
    """With llama-server's defaults. What it would ignore is ignored here too."""

    unsupported: ClassVar[Neutral] = {**LLAMA_ONLY, **off("response_fields")}

    prompt: Any = ""
    temperature: float = Field(0.8, ge=0, le=100)
    top_k: int = Field(40, ge=-1)
    top_p: Share = 0.95
    min_p: Share = 0.05
    samplers: list[SamplerName] = Field(LLAMA_ORDER, max_length=2 * len(LLAMA_ORDER))
    n_probs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)
    return_tokens: bool = False

    def prompts(self) -> list[Mixed]:
        given = self.prompt
        is_batch = isinstance(given, list) and given and not any(type(p) is int for p in given)
        self.check_count(len(given) if is_batch else 1)
        return [_mixed(prompt, "prompt") for prompt in (given if is_batch else [given])]

    def settings(self) -> Json:
        settings = self.model_dump(include=set(Samplers.model_fields))
        return {**settings, "n_predict": self.max_tokens, "n_probs": self.n_probs}


async def _completion(gateway: Gateway, request: Request) -> Translated:
    body, model = await read_generation(gateway, request, Completion)
    prompts = [await offload(_size(p), partial(_encoded, model, p)) for p in body.prompts()]
    ask = await body.ask(model, prompts, body.n_probs or None)
    lists_tokens = body.return_tokens or body.stream
    shape = partial(LlamaShape, settings=body.settings(), lists_tokens=lists_tokens)
    return Translated(ask, body.stream, shape)


class _Tokenize(Fields):
    model: str | None = None
    content: Any = named("content", "prompt", default="")
    add_special: bool = named("add_special", "add_special_tokens", default=False)
    parse_special: bool = True
    with_pieces: bool = False

    def tokens(self, model: Model, parts: Mixed) -> list[Any]:
        tokenizer, tokens = model.language.tokenizer, []
        for at, part in enumerate(parts):
            if isinstance(part, int):
                tokens.append(part)
            else:
                text = part if self.parse_special else tokenizer.hide_markers(part)
                tokens += tokenizer.encode(text, with_bos=self.add_special and at == 0)
        check_tokens(model, tokens, "content")
        if not self.with_pieces:
            return tokens
        return [{"id": token, "piece": _piece(tokenizer.bytes_of(token))} for token in tokens]


def _piece(data: bytes) -> str | list[int]:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return list(data)


class _Detokenize(Fields):
    model: str | None = None
    tokens: list[int] = Field(default=[])


def _props(gateway: Gateway, model: Model) -> Json:
    language, template = model.language, model.language.template
    engines = [s for s in gateway.catalog.engines.values() if s.model == model.name]
    params = with_defaults(Completion.model_validate({}), gateway.settings.defaults).settings()
    return {
        "default_generation_settings": {"n_ctx": model.longest, "params": params},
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

    @router.post("/tokenize")
    async def tokenize(request: Request) -> Response:
        body = await read_body(request, _Tokenize)
        model, parts = gateway.catalog.find(body.model), _mixed(body.content, "content")
        if (size := _size(parts)) > MAX_TOKENIZED_CHARACTERS:
            limit = f"the limit is {MAX_TOKENIZED_CHARACTERS}; send it in parts"
            raise bad_request(f"`content` has {size} characters, and {limit}", "content")
        return await offload(size, lambda: _json({"tokens": body.tokens(model, parts)}))

    @router.post("/detokenize")
    async def detokenize(request: Request) -> Response:
        body = await read_body(request, _Detokenize)
        model = gateway.catalog.find(body.model)

        def decode() -> Response:
            check_tokens(model, body.tokens, "tokens")
            return _json({"content": model.language.tokenizer.decode(body.tokens)})

        return await offload(len(body.tokens) * _TOKEN_BYTES, decode)

    @router.post("/apply-template")
    async def apply_template(request: Request) -> Response:
        body, model = await read_generation(gateway, request, Chat)
        language, chat = model.language, await body.read_conversation()
        text, _ = await offload(size_of(chat), lambda: render(language, chat))
        return _json({"prompt": language.tokenizer.show_markers(text)})

    return router
