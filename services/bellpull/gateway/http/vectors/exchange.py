"""Serves one request for vectors, in any dialect."""

import asyncio
from abc import abstractmethod
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, ClassVar, NamedTuple

import msgspec
import numpy as np
from fastapi import APIRouter
from numpy.typing import NDArray
from pydantic import Field
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.types import Send

from bellpull.gateway.errors import bad_request, loggable_bad_request, quoted
from bellpull.gateway.http.body import read_body
from bellpull.gateway.http.exchange import FINGERPRINT, Exchange, when_client_leaves
from bellpull.gateway.http.model_wait import model_for
from bellpull.gateway.http.openapi import takes
from bellpull.gateway.http.reply_rules import AdapterFields
from bellpull.gateway.http.samplers import aliased
from bellpull.gateway.limits.offload import LARGE, offload
from bellpull.gateway.pooling import PoolingState, Texts
from bellpull.gateway.prompt.model import ServedModel
from bellpull.gateway.prompt.texts import Cut
from bellpull.gateway.request import Origin
from bellpull.gateway.service import Gateway
from bellpull.telemetry import names
from bellpull_schemas.cards import Vectors
from bellpull_schemas.messages import Task

MAX_TEXTS = 16384
MAX_FLOATS = 16 << 20  # in a reply
PART_FLOATS = 16 << 10  # that are written at a time, in about a millisecond
TEXT_BYTES = 200  # what a request keeps for each text, beside its tokens and its vector


class Computed(NamedTuple):
    model: str
    kind: Vectors
    vectors: NDArray[np.float32]  # as the engines made them
    tokens: int
    seconds: float


class VectorsBody(AdapterFields):
    task: ClassVar[Task]

    model: str | None = None
    truncate: bool = aliased("truncate", "truncation", default=False)
    truncate_prompt_tokens: int = Field(0, ge=-1)
    truncation_direction: str = aliased("truncation_direction", "truncation_side", default="right")
    prompt_name: str | None = None

    @abstractmethod
    async def tokenized(self, model: ServedModel, kind: Vectors) -> Texts: ...

    @abstractmethod
    def answer(self, computed: Computed) -> Iterator[bytes]:
        """The reply's JSON, in parts."""

    def cut(self, model: ServedModel) -> Cut:
        if self.truncation_direction.lower() != "right":
            message = "only a text's end is cut off; leave `truncation_direction` out"
            raise bad_request(message, "truncation_direction", "unsupported_parameter")
        asked = self.truncate_prompt_tokens
        longest = min(asked, model.longest) if asked > 0 else model.longest
        return Cut(longest, self.truncate or asked != 0)

    def model_prompt(self, kind: Vectors) -> str:
        """What the model wants before a text."""
        if self.prompt_name is None:
            return kind.default_prompt
        if self.prompt_name not in kind.prompts:
            known = ", ".join(map(repr, kind.prompts)) or "none"
            message = f"`prompt_name` is {quoted(self.prompt_name)}, but this model has {known}"
            raise bad_request(message, "prompt_name")
        return kind.prompts[self.prompt_name]


def check_count(count: int, kind: Vectors, param: str) -> None:
    if not count:
        raise loggable_bad_request(f"`{param}` is empty; send at least one text", param)
    if count > (most := min(MAX_TEXTS, MAX_FLOATS // kind.width)):
        message = f"`{param}` has {count} texts, and the limit is {most}; send them in several"
        raise loggable_bad_request(message, param)


def json_list(
    items: Callable[[range], Sequence[Any]], size: tuple[int, ...], around: Any = None
) -> Iterator[bytes]:
    """A long list in parts. `around` is an object whose last value is to be that list."""
    count, floats_each = size
    yield b"[" if around is None else msgspec.json.encode(around).removesuffix(b"]}")
    step = max(1, PART_FLOATS // floats_each)
    for first in range(0, count, step):
        part = msgspec.json.encode(items(range(first, min(first + step, count))))
        yield b"," * bool(first) + part[1:-1]
    yield b"]" if around is None else b"]}"


async def _as_they_are_read(parts: Iterator[bytes]) -> AsyncIterator[bytes]:
    while (part := await offload(LARGE, lambda: next(parts, None))) is not None:
        yield part


class VectorsResponse(Exchange):
    def __init__(self, gateway: Gateway, kind: type[VectorsBody]) -> None:
        operation, prefix = (
            ("embeddings", "embd-") if kind.task == "embed" else ("rerank", "rerank-")
        )
        super().__init__(gateway, operation, prefix)
        self._kind = kind

    async def _serve(self, request: Request, origin: Origin, send: Send) -> None:
        gateway, ctx = self._gateway, self._ctx
        body = await read_body(gateway.budgets, request, self._kind)
        model = body.with_adapters(await model_for(gateway, request, body.model, body.task))
        self._stats.model = model.name
        if "truncate" not in body.model_fields_set:
            body.truncate = gateway.settings.defaults_for(model.name).get("truncate", False)
        kind = model.card.vectors
        assert kind
        texts = await body.tokenized(model, kind)
        count, tokens = len(texts.lengths), len(texts.tokens)
        await self._admit(
            2 * ctx.body_bytes + 4 * tokens + count * (TEXT_BYTES + 4 * kind.width), tokens
        )
        self._span.set_attributes(
            {names.MODEL: model.shown_name, names.INPUT_TOKENS: tokens, names.TEXTS: count}
        )
        state = PoolingState(model.target, kind, texts, origin)
        await self._compute(request, state)
        self._log(origin, f"{count} texts of {tokens} tokens")
        seconds = self._loop.time() - origin.arrived
        parts = body.answer(Computed(model.shown_name, kind, state.vectors, tokens, seconds))
        headers = {**ctx.id_headers(), FINGERPRINT: "+".join(state.fingerprints)}
        if state.vectors.size + ctx.body_bytes // 16 <= PART_FLOATS:
            response = Response(b"".join(parts), 200, headers, "application/json")
        else:
            response = StreamingResponse(_as_they_are_read(parts), 200, headers, "application/json")
        await response(request.scope, request.receive, send)

    async def _compute(self, request: Request, state: PoolingState) -> None:
        table = self._gateway.requests.pooling
        watcher = asyncio.create_task(
            when_client_leaves(request.receive, partial(table.fail, state))
        )
        try:
            table.start(state)
            await state.ended.wait()
        finally:
            watcher.cancel()
            table.close(state)
            # A key pays for the tokens that went to an engine.
            sent = state.sent_tokens if state.is_accepted else 0
            self._gateway.ledger.spend(self._usage.tenant, sent - len(state.texts.tokens))
            self._usage.prompt_tokens, self._usage.cached_tokens = sent, state.cached_tokens
        if error := state.error:
            state.error = None  # its traceback would hold the vectors, in a cycle
            raise error


def add_vectors_routes(
    router: APIRouter, paths: Iterable[str], gateway: Gateway, kind: type[VectorsBody]
) -> None:
    async def vectors() -> Response:
        return VectorsResponse(gateway, kind)

    for path in paths:
        router.post(path, **takes(kind))(vectors)
