"""One request in progress: its sequences' tokens, turned into pieces of text."""

import asyncio
import logging
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, NamedTuple

from opentelemetry.context import Context

from bellpull.gateway.errors import ApiError, loggable_bad_request
from bellpull.gateway.fleet.job import Job, Track
from bellpull.gateway.limits.budget import Charge
from bellpull.gateway.limits.visit import Client
from bellpull.gateway.observability.totals import Totals
from bellpull.gateway.output.detokenizer import TextStream
from bellpull.gateway.output.markup.base import Begins, Parser
from bellpull.gateway.output.markup.parts import Part, extend
from bellpull.gateway.prompt.tokens import Ask
from bellpull_schemas.messages import Logprob, Lookups, Record, Submit, weights_of

if TYPE_CHECKING:
    from bellpull.gateway.service import Gateway

# Log-probabilities that wait for a client, alternatives included.
MOST_HELD_LOGPROBS = 2_000_000
LOGPROB_BYTES = 60  # as JSON
SCORED_BYTES = 240  # beside that, for each token

log = logging.getLogger(__name__)


def too_many_logprobs() -> ApiError:
    message = (
        f"over {MOST_HELD_LOGPROBS} log-probabilities would wait to be sent; "
        "ask for fewer, or stream the reply and read it as it comes"
    )
    return loggable_bad_request(message, "logprobs")


class Origin(NamedTuple):
    request: str
    client: Client
    trace: Context
    arrived: float


class Scored(NamedTuple):
    token: int
    logprob: Logprob | None  # None for a prompt's first token
    offset: int  # in the reply's text, or in the prompt's
    in_prompt: bool = False
    is_end: bool = False  # the end-of-text token, which has no text


@dataclass(slots=True)
class Piece:
    """What is new in one choice since its last piece was taken."""

    index: int
    text: str = ""
    scored: list[Scored] = field(default_factory=list)
    parts: list[Part] = field(default_factory=list)  # instead of `text`, if there can be markup
    tokens: list[int] = field(default_factory=list)
    finish: Literal["stop", "length", "tool_calls"] | None = None
    stop: str = ""  # the stop string that ended it

    def chat_parts(self) -> list[Part]:
        return [Part("content", self.text)] if self.text else self.parts


@dataclass(slots=True)
class _Choice:
    index: int
    text: TextStream
    prompt_text: TextStream
    parser: Parser | None
    unsent: list[int] = field(default_factory=list)  # tokens that are in no piece yet
    tokens: int = 0
    reasoning_tokens: int = 0
    first_token: float = 0.0
    last_token: float = 0.0
    record: Record | None = None


class Reply:
    """Text is made as tokens arrive, so that a slow reader never keeps a stopped sequence alive."""

    def __init__(
        self,
        gateway: "Gateway",
        ask: Ask,
        request: str,
        client: Client,
        trace: Context,
        arrived: float,
        spare: int = 0,
    ) -> None:
        """A spare one is told its number, which makes its text differ from the others'."""
        self.ask = ask
        self.request = request
        self.error: ApiError | None = None
        self.fingerprints: list[str] = []  # more than one if the arithmetic changed on the way
        self._gateway = gateway
        self._tokenizer = ask.model.language.tokenizer
        self._now = asyncio.get_running_loop().time
        self._arrived = arrived
        self._spare = spare
        self._has_token = spare > 0  # as far as the metric goes
        self._client = client
        self._held_logprobs = self._held_bytes = 0  # in the next pieces, whose text they dwarf
        self.taken_bytes = 0  # the same, in the last pieces that were taken
        self._charge = Charge(gateway.budgets.replies, client.owner)
        self._changed = asyncio.Event()
        self._pieces: dict[int, Piece] = {}
        self._choices: dict[Job, list[_Choice]] = {}
        self._unfinished = len(ask.prompts) * ask.choices
        self._unaccepted = len(ask.prompts)
        expected, markup = ask.expected, ask.model.language.habits.markup
        markers = markup.markers(expected) if expected else ()
        self._markers = set(self._tokenizer.whole_tokens(markers).values())
        starts_text = expected is not None and expected.begins is Begins.FREELY
        strip = starts_text and self._tokenizer.pads_first_word
        weights, hashes = "", ask.page_hashes(client.tenant)
        if self._unfinished > 1:
            longest = max(len(prompt) + ask.most_tokens(prompt) for prompt in ask.prompts)
            weights = gateway.catalog.weights_for(ask.model, longest, sum(ask.prompts[0][:64]))
        for number, prompt in enumerate(ask.prompts):
            room = ask.model.longest - len(prompt)
            submit = Submit(
                gateway=gateway.id,
                request=request,
                model=ask.model.name,
                token_ids=ask.model.language.token_ids,
                tenant=client.tenant,
                prompt=prompt,
                page_hashes=hashes[number],
                max_tokens=ask.most_tokens(prompt),
                sampling=ask.sampling,
                attempts=[],
                admitted=number > 0,  # a batch stands or falls with its first prompt
                spare=spare > 0,
                images=ask.tiles,
                prompt_index=number,
                owner=client.owner,
                most_slots=client.most_sequences,
                weights=weights,
            )
            job = Job(submit, self, trace, self._now(), submit.max_tokens == room, ask.pixels)
            self._choices[job] = [
                _Choice(
                    number * ask.choices + n,
                    TextStream(ask.stops, strip),
                    TextStream(),
                    Parser(markup, expected) if expected and markers else None,
                )
                for n in range(ask.choices)
            ]
            if ask.scores_prompt:
                for choice in self._choices[job]:
                    self._score_prompt(choice, prompt[0], None)
            position = 1 if ask.scores_prompt else len(prompt)
            gateway.dispatcher.start(job, range(spare, spare + ask.choices), position)

    def claim(self, origin: Origin) -> None:
        """Gives a spare reply to a request."""
        self.request = origin.request
        for job in self._choices:
            self._gateway.dispatcher.claim(job, origin.request, origin.trace)

    @property
    def is_done(self) -> bool:
        return self._unfinished == 0 and not self._pieces

    @property
    def is_accepted(self) -> bool:
        return self._unaccepted < len(self.ask.prompts)

    async def finished(self) -> None:
        while self._unfinished and not self.error:
            await self._change()
        if self.error:
            raise self.error

    async def accepted(self) -> None:
        while self._unaccepted and not self.error:
            await self._change()
        if self.error:
            raise self.error

    async def pieces(self) -> list[Piece]:
        """Waits for news, or for a `nudge`. Text that came before an error comes out before it."""
        if not self._pieces and not self.error:
            await self._change()
        if self.error and not self._pieces:
            raise self.error
        pieces, self._pieces = list(self._pieces.values()), {}
        self.taken_bytes, self._held_logprobs, self._held_bytes = self._held_bytes, 0, 0
        return pieces

    async def _change(self) -> None:
        self._changed.clear()
        await self._changed.wait()

    def nudge(self) -> None:
        self._changed.set()

    def abandon(self) -> None:
        for job in self._choices:
            self._gateway.dispatcher.abandon(job)

    def close(self) -> None:
        """Also breaks its reference cycles: the collector counts objects, not a prompt's bytes."""
        self.abandon()
        self._charge.release()
        self._choices.clear()
        self.error = None

    def on_accepted(self) -> None:
        self._unaccepted -= 1
        self._changed.set()

    def on_error(self, error: ApiError) -> None:
        self.error = self.error or error
        self.abandon()
        self._changed.set()

    def _piece(self, choice: _Choice) -> Piece:
        self._changed.set()
        if choice.index not in self._pieces:
            self._pieces[choice.index] = Piece(choice.index)
        piece = self._pieces[choice.index]
        piece.tokens += choice.unsent
        choice.unsent.clear()
        return piece

    def _score_prompt(self, choice: _Choice, token: int, logprob: Logprob | None) -> None:
        self._piece(choice).scored.append(Scored(token, logprob, choice.prompt_text.length, True))
        choice.prompt_text.add(self._tokenizer.bytes_of(token))

    def on_tokens(
        self, track: Track, tokens: list[int], logprobs: list[Logprob], ends: bool
    ) -> bool:
        choice = self._choices[track.job][track.choice - self._spare]
        if error := self._note_fingerprint(track) or (logprobs and self._hold(logprobs)):
            self.on_error(error)
            return False
        in_prompt = len(track.job.submit.prompt) - track.position
        if self._client.tokens_per_minute:
            self._gateway.ledger.spend(self._client.tenant, len(tokens[max(0, in_prompt) :]))
        for at, token in enumerate(tokens):
            logprob = logprobs[at] if at < len(logprobs) else None
            if at < in_prompt:
                self._score_prompt(choice, token, logprob)
                continue
            self._count_token(choice)
            choice.unsent.append(token)
            is_end = ends and at == len(tokens) - 1
            if logprob:
                scored = Scored(token, logprob, choice.text.length, is_end=is_end)
                self._piece(choice).scored.append(scored)
            if is_end or (self._tokenizer.is_marker(token) and token not in self._markers):
                continue
            text = choice.text.add(self._tokenizer.bytes_of(token))
            if parser := choice.parser:
                if parts := parser.add(text):
                    extend(self._piece(choice).parts, parts)
                choice.reasoning_tokens += parser.out.is_reasoning
            elif text:
                self._piece(choice).text += text
            if choice.text.stopped or (parser and parser.is_done):
                return False
        return True

    def _count_token(self, choice: _Choice) -> None:
        choice.last_token = self._now()
        if choice.tokens == 0:
            choice.first_token = choice.last_token
            if not self._has_token:
                self._has_token = True
                self._gateway.metrics.first_token.observe(choice.first_token - self._arrived)
        choice.tokens += 1

    def _hold(self, logprobs: list[Logprob]) -> ApiError | None:
        count = sum(logprob.count for logprob in logprobs)
        self._held_logprobs += count
        self._held_bytes += count * LOGPROB_BYTES + len(logprobs) * SCORED_BYTES
        if self._held_logprobs > MOST_HELD_LOGPROBS:
            return too_many_logprobs()
        if not self._charge.try_resize(self._held_bytes):
            message = "too many log-probabilities of other requests are waiting to be sent; retry"
            return ApiError(429, message, "queue_full")
        return None

    def _note_fingerprint(self, track: Track) -> ApiError | None:
        if not (fingerprint := track.fingerprint) or fingerprint in self.fingerprints:
            return None
        if any(weights_of(known) != weights_of(fingerprint) for known in self.fingerprints):
            message = "engines with different weights came up during this request; retry"
            return ApiError(503, message, "unavailable")
        self.fingerprints.append(fingerprint)
        if len(self.fingerprints) > 1:
            log.warning("%s: goes on with other arithmetic: %s", self.request, self.fingerprints)
        return None

    def on_end(self, track: Track, record: Record) -> None:
        choice = self._choices[track.job][track.choice - self._spare]
        if choice.tokens and (track.recoveries or track.is_cut):
            # The engine timed only a part of it, or tokens that nobody got.
            record.predicted_ms = (choice.last_token - choice.first_token) * 1e3
        if choice.tokens and track.recoveries:
            record.prompt_ms = max(0.0, choice.first_token - track.job.submitted) * 1e3
            record.cached_tokens = 0
        choice.record = record
        piece = self._piece(choice)
        text, parser = choice.text.add(b"", is_last=True), choice.parser
        piece.stop = choice.text.stopped
        is_complete = record.finish == "stop" or (parser is not None and parser.is_done)
        piece.finish = "stop" if is_complete or piece.stop else "length"
        if parser is None:
            piece.text += text
        else:
            extend(piece.parts, parser.add(text, is_last=True))
            if is_complete and parser.out.calls and not piece.stop:
                piece.finish = "tool_calls"
        self._unfinished -= 1

    def totals(self, index: int | None = None) -> Totals:
        """Of one choice or of all. A prompt counts once, however many replies it has."""
        groups, prompts = list(self._choices.values()), self.ask.prompts
        if index is not None:
            number, choice = divmod(index, self.ask.choices)
            groups, prompts = [[groups[number][choice]]], [prompts[number]]
        firsts = [group[0].record for group in groups if group[0].record]
        choices = [choice for group in groups for choice in group]
        records = [choice.record for choice in choices if choice.record]
        lookups = [record.lookups for record in records if record.lookups]
        return Totals(
            lookups=sum(lookups, Lookups()) if lookups else None,
            prompt_tokens=sum(map(len, prompts)),
            cached_tokens=sum(record.cached_tokens for record in firsts),
            tokens=sum(choice.tokens for choice in choices),
            later_tokens=sum(max(0, choice.tokens - 1) for choice in choices),
            reasoning_tokens=sum(choice.reasoning_tokens for choice in choices),
            prompt_ms=max((record.prompt_ms for record in firsts), default=0.0),
            predicted_ms=max((record.predicted_ms for record in records), default=0.0),
            drafted=sum(record.drafted for record in records),
            accepted=sum(record.accepted for record in records),
        )
