"""Serves one request for text, in any dialect: its admission and its response."""

import asyncio
from collections.abc import Callable
from functools import partial

import msgspec
from fastapi import APIRouter
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.types import Send

from bellpull.gateway.errors import ApiError, PromptTooLongError
from bellpull.gateway.http.exchange import FINGERPRINT, Exchange, when_client_leaves
from bellpull.gateway.http.generation_body import GenerationBody
from bellpull.gateway.http.openapi import takes
from bellpull.gateway.http.writers import ReplyWriter
from bellpull.gateway.limits.context import RequestContext
from bellpull.gateway.limits.offload import LARGE, offload
from bellpull.gateway.request import GenerationRequest, Origin, RequestState, check_logprob_count
from bellpull.gateway.service import Gateway
from bellpull.telemetry import names
from bellpull.telemetry.stalls import Cause, Losses
from bellpull_schemas.messages import TICK_S

KEEP_ALIVE_S = 10.0
# A write that takes longer than this was waiting for the client.
BLOCKED_S = 0.005
# What a request keeps until it ends, in bytes: for each sequence, for each token of its prompts,
# and for each object of its body, such as a tool's.
SEQUENCE_BYTES = 2000
TOKEN_BYTES = 40
OBJECT_BYTES = 250
BIAS_BYTES = 30  # /completion repeats `logit_bias` in each reply

# From a request's id, its model's name and the error, the whole of its stream.
OverflowEvents = Callable[[str, str, ApiError], bytes]


def _kept_bytes(generation: GenerationRequest, ctx: RequestContext) -> int:
    sampling = generation.sampling  # the allocator holds a copy of it for each prompt
    each_choice = SEQUENCE_BYTES + BIAS_BYTES * len(sampling.logit_bias)
    each_prompt = len(msgspec.msgpack.encode(sampling)) + each_choice * generation.choices
    # The schemas in a grammar are kept as objects too, and may be many more than the body had.
    objects = ctx.parsed["objects and lists"] + sampling.grammar.count("{")
    body = ctx.body_bytes + OBJECT_BYTES * objects
    return each_prompt * len(generation.prompts) + TOKEN_BYTES * generation.prompt_tokens + body


def add_generation_route(
    router: APIRouter,
    path: str,
    gateway: Gateway,
    kind: type[GenerationBody],
    overflow_events: OverflowEvents | None = None,
) -> None:
    """With `overflow_events`, a stream whose prompt is too long gets those in place of a 400."""

    @router.post(path, **takes(kind))
    async def generate() -> Response:
        return GenerationResponse(gateway, kind, overflow_events)


class GenerationResponse(Exchange):
    def __init__(
        self, gateway: Gateway, kind: type[GenerationBody], overflow_events: OverflowEvents | None
    ) -> None:
        super().__init__(gateway, kind.operation, kind.id_prefix)
        self._overflow_events = overflow_events
        self._kind = kind
        self._writing_since: float | None = None

    async def _serve(self, request: Request, origin: Origin, send: Send) -> None:
        gateway, body = self._gateway, await self._kind.parse(self._gateway, request)
        if (answer := await body.answer_without_text(gateway, request)) is not None:
            await JSONResponse(answer, 200, self._ctx.id_headers())(
                request.scope, request.receive, send
            )
            return
        model, stream = await body.find_model(gateway, request), body.stream
        self._stats.model = model.name
        try:
            generation, make_writer = await body.prepare(gateway, model)
        except PromptTooLongError as error:
            if not stream or not self._overflow_events:
                raise
            self._ctx.error = error
            await self._start_stream(send, ReplyWriter.stream_type)
            events = self._overflow_events(origin.id, model.shown_name, error)
            await send({"type": "http.response.body", "body": events})
            return
        del body  # it may be megabytes, and the reply may take minutes
        if not stream:
            check_logprob_count(generation.min_logprobs())
        await self._admit(_kept_bytes(generation, self._ctx), generation.prompt_tokens)
        state = (gateway.spares or gateway.requests).start(generation, origin)
        fail = partial(gateway.requests.fail, state)
        watcher = asyncio.create_task(when_client_leaves(request.receive, fail))
        try:
            await state.accepted()
            if stream:
                await self._stream(state, make_writer(state), send)
            else:
                response = await self._whole(state, make_writer(state))
                await response(request.scope, request.receive, send)
        finally:
            watcher.cancel()
            self._record_usage(state)
            gateway.requests.close(state)

    def _record_usage(self, state: RequestState) -> None:
        totals = state.totals()
        self._gateway.metrics.add_reply(totals)
        if state.accepted_prompts:
            self._usage.prompt_tokens = totals.prompt_tokens
            self._usage.cached_tokens = totals.cached_tokens
            self._usage.generated_tokens = totals.tokens
        else:  # a refused request gets its prompt's tokens back
            self._gateway.ledger.spend(state.origin.client.tenant, -totals.prompt_tokens)
        self._span.set_attributes(
            {
                names.MODEL: state.generation.model,
                names.CHOICES: state.generation.choices,
                names.INPUT_TOKENS: totals.prompt_tokens,
                names.OUTPUT_TOKENS: totals.tokens,
            }
        )
        if state.is_done or not state.error:  # a failure has a log line of its own
            self._log(state.origin, totals)

    async def _whole(self, state: RequestState, writer: ReplyWriter) -> Response:
        await state.finished()
        deltas = sorted(await state.deltas(), key=lambda delta: delta.index)
        # Some dialects repeat the prompt or the settings in each choice.
        size = state.taken_bytes + self._ctx.body_bytes * len(deltas)
        body = await offload(size, lambda: msgspec.json.encode(writer.whole(deltas)))
        headers = {**self._ctx.id_headers(), FINGERPRINT: "+".join(state.fingerprints)}
        return Response(body, 200, headers, "application/json")

    async def _start_stream(self, send: Send, content_type: str) -> None:
        headers = {
            **self._ctx.id_headers(),
            "content-type": content_type,
            "cache-control": "no-cache",
            "x-accel-buffering": "no",  # or nginx would hold the tokens back
        }
        raw_headers = [(name.encode(), value.encode()) for name, value in headers.items()]
        await send({"type": "http.response.start", "status": 200, "headers": raw_headers})

    async def _stream(self, state: RequestState, writer: ReplyWriter, send: Send) -> None:
        await self._start_stream(send, writer.stream_type)
        self._accounted = self._written = self._loop.time()
        self._timer = self._loop.call_later(TICK_S, self._check_stream, state)
        try:
            is_done, fingerprints = False, 1
            while not is_done:
                deltas = await state.deltas()
                size, is_done = state.taken_bytes, state.is_done
                if size < LARGE:
                    events = writer.events(deltas, is_done)
                else:  # the backlog of a slow reader
                    events = await offload(size, partial(writer.events, deltas, is_done))
                if len(state.fingerprints) > fingerprints:  # not every dialect has a field for it
                    fingerprints = len(state.fingerprints)
                    events = (
                        writer.comment(f" {FINGERPRINT} {'+'.join(state.fingerprints)}") + events
                    )
                await self._write(send, events or writer.comment(""))
        except ApiError as error:
            self._ctx.error = error
            await self._write(send, writer.error_event(error))
        finally:
            self._timer.cancel()
        await send({"type": "http.response.body"})

    async def _write(self, send: Send, data: bytes) -> None:
        self._writing_since = since = self._loop.time()
        await send({"type": "http.response.body", "body": data, "more_body": True})
        self._written, self._writing_since = self._loop.time(), None
        self._count_blocked_time(since, self._written)

    def _count_blocked_time(self, since: float, now: float) -> None:
        blocked_s = now - max(since, self._accounted)
        losses: Losses = {(Cause.SLOW_READER, None): blocked_s} if blocked_s > BLOCKED_S else {}
        self._stats.reader.add(now - self._accounted, losses)
        self._accounted = now

    def _check_stream(self, state: RequestState) -> None:
        """Reports a write that is still blocked, or has an idle stream send a keep-alive."""
        now = self._loop.time()
        self._timer = self._loop.call_later(4 * TICK_S, self._check_stream, state)
        if self._writing_since is not None:
            self._count_blocked_time(self._writing_since, now)
        elif now - self._written > KEEP_ALIVE_S:
            state.wake()
