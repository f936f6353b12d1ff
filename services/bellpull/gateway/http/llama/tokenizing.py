"""llama-server's /tokenize and /detokenize. Their answers can be far larger than the requests."""

from array import array
from collections.abc import AsyncIterator, Iterator
from typing import Annotated, Any

import msgspec
from fastapi import APIRouter, Request, Response
from pydantic import Field
from starlette.responses import StreamingResponse

from bellpull.gateway.errors import bad_request, loggable_bad_request
from bellpull.gateway.http.body import Fields, Items, read_body
from bellpull.gateway.http.model_wait import model_for
from bellpull.gateway.http.openapi import shape, takes
from bellpull.gateway.http.samplers import aliased
from bellpull.gateway.limits.offload import on_body
from bellpull.gateway.output.detokenizer import Detokenizer
from bellpull.gateway.prompt.model import ServedModel
from bellpull.gateway.prompt.tokens import check_tokens
from bellpull.gateway.service import Gateway

MAX_TOKENIZED_CHARACTERS = 2 << 20
MAX_MIXED_TEXTS = 256
PART_TOKENS = 8192

MixedPrompt = list[str | int]


def mixed_prompt(given: Any, param: str) -> MixedPrompt:
    """A string, or a list of strings and token ids."""
    if isinstance(given, dict) and not given.get("multimodal_data"):
        given = given.get("prompt_string")
    parts = [given] if isinstance(given, str) else given
    if not isinstance(parts, list) or not all(type(part) in (str, int) for part in parts):
        advice = "images go to /v1/chat/completions"
        raise bad_request(f"`{param}` must be text, token ids or a list of both; {advice}", param)
    if sum(type(part) is str for part in parts) > MAX_MIXED_TEXTS:
        raise loggable_bad_request(
            f"`{param}` has over {MAX_MIXED_TEXTS} strings; join them", param
        )
    return parts


def _piece(data: bytes) -> str | list[int]:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return list(data)


class TokenizeBody(Fields):
    model: str | None = None
    content: Annotated[Any, shape(str | list[str | int])] = aliased("content", "prompt", default="")
    add_special: bool = aliased("add_special", "add_special_tokens", default=False)
    parse_special: bool = True
    with_pieces: bool = False

    def tokens(self, model: ServedModel) -> "array[int]":
        tokenizer, tokens = model.card.tokenizer, array("I")
        parts = mixed_prompt(self.content, "content")
        size = sum(len(part) if isinstance(part, str) else 1 for part in parts)
        if size > MAX_TOKENIZED_CHARACTERS:
            limit = f"the limit is {MAX_TOKENIZED_CHARACTERS}; send it in parts"
            raise loggable_bad_request(f"`content` has {size} characters, and {limit}", "content")
        check_tokens(model, [part for part in parts if isinstance(part, int)], "content")
        for at, part in enumerate(parts):
            if isinstance(part, int):
                tokens.append(part)
                continue
            text = part if self.parse_special else tokenizer.escape_special(part)
            for chunk in tokenizer.chunks(text, with_bos=self.add_special and at == 0):
                tokens.extend(chunk)
        if self.add_special and model.card.vectors:
            tokens.extend(tokenizer.end)
        return tokens

    def answer(self, model: ServedModel, tokens: "array[int]") -> Iterator[bytes]:
        bytes_of = model.card.tokenizer.bytes_of
        yield b'{"tokens":['
        for start in range(0, len(tokens), PART_TOKENS):
            part: list[Any] = tokens[start : start + PART_TOKENS].tolist()
            if self.with_pieces:
                part = [{"id": token, "piece": _piece(bytes_of(token))} for token in part]
            yield b"," * bool(start) + msgspec.json.encode(part)[1:-1]
        yield b"]}"


class DetokenizeBody(Fields):
    model: str | None = None
    tokens: Items[int] = Field(default=[])

    def answer(self, model: ServedModel) -> Iterator[bytes]:
        text, bytes_of = Detokenizer(), model.card.tokenizer.bytes_of
        yield b'{"content":"'
        for start in range(0, len(self.tokens), PART_TOKENS):
            end = start + PART_TOKENS
            data = b"".join(map(bytes_of, self.tokens[start:end]))
            yield msgspec.json.encode(text.add(data, end >= len(self.tokens)))[1:-1]
        yield b'"}'


def _sent(parts: Iterator[bytes], tokens: int) -> Response:
    """A long answer is made only as fast as its client reads it."""
    if tokens <= PART_TOKENS:
        return Response(b"".join(parts), media_type="application/json")

    async def made() -> AsyncIterator[bytes]:
        while (part := await on_body(lambda: next(parts, None))) is not None:
            yield part

    return StreamingResponse(made(), media_type="application/json")


def add_routes(router: APIRouter, gateway: Gateway) -> None:
    @router.post("/tokenize", **takes(TokenizeBody))
    async def tokenize(request: Request) -> Response:
        body = await read_body(gateway.budgets, request, TokenizeBody)
        model = await model_for(gateway, request, body.model)
        tokens = await on_body(lambda: body.tokens(model))
        return _sent(body.answer(model, tokens), len(tokens))

    @router.post("/detokenize", **takes(DetokenizeBody))
    async def detokenize(request: Request) -> Response:
        body = await read_body(gateway.budgets, request, DetokenizeBody)
        model = await model_for(gateway, request, body.model)
        await on_body(lambda: check_tokens(model, body.tokens, "tokens"))
        return _sent(body.answer(model), len(body.tokens))
