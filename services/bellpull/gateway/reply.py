"""One request in progress: its sequences' tokens, turned into pieces of text."""

import asyncio
import logging
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from opentelemetry.context import Context

from bellpull.gateway.ask import Ask
from bellpull.gateway.errors import ApiError, bad_request
from bellpull.gateway.job import Job, Track
from bellpull.gateway.service import Gateway
from bellpull.gateway.text.stream import TextStream
from bellpull_schemas.messages import Logprob, Lookups, Record, Submit
from bellpull_schemas.pages import short_chain

# Log-probabilities that wait for a client, alternatives included.
MOST_HELD_LOGPROBS = 2_000_000
LOGPROB_BYTES = 60

log = logging.getLogger(__name__)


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
    finish: Literal["stop", "length"] | None = None


@dataclass(slots=True)
class _Choice:
    index: int
    text: TextStream
    prompt_text: TextStream
    tokens: int = 0
    first_token: float = 0.0
    last_token: float = 0.0
    record: Record | None = None


class Reply:
    """Text is made as tokens arrive, so that a slow reader never keeps a stopped sequence alive."""

    def __init__(
        self, gateway: Gateway, ask: Ask, request: str, tenant: str, trace: Context, arrived: float
    ) -> None:
        self.ask = ask
        self.request = request
        self.error: ApiError | None = None
        self.fingerprints: list[str] = []  # more than one if the arithmetic changed on the way
        self._gateway = gateway
        self._tokenizer = ask.model.language.tokenizer
        self._now = asyncio.get_running_loop().time
        self._arrived = arrived
        self._has_token = False
        self._held_logprobs = 0
        self._changed = asyncio.Event()
        self._pieces: dict[int, Piece] = {}
        self._choices: dict[Job, list[_Choice]] = {}
        self._unfinished = len(ask.prompts) * ask.choices
        self._unaccepted = len(ask.prompts)
        strip = ask.starts_text and self._tokenizer.pads_first_word
        for number, prompt in enumerate(ask.prompts):
            room = ask.model.longest - len(prompt)
            submit = Submit(
                gateway=gateway.id,
                request=f"{request}-{number}" if number else request,
                model=ask.model.name,
                token_ids=ask.model.language.token_ids,
                tenant=tenant,
                prompt=prompt,
                page_hashes=short_chain(tenant, prompt),
                max_tokens=room if ask.max_tokens is None else min(ask.max_tokens, room),
                sampling=ask.sampling,
                attempts=[],
                admitted=number > 0,  # a batch stands or falls with its first prompt
            )
            job = Job(submit, self, trace, self._now())
            self._choices[job] = [
                _Choice(number * ask.choices + n, TextStream(ask.stops, strip), TextStream())
                for n in range(ask.choices)
            ]
            if ask.scores_prompt:
                for choice in self._choices[job]:
                    self._score_prompt(choice, prompt[0], None)
            gateway.dispatcher.start(job, ask.choices, 1 if ask.scores_prompt else len(prompt))

    @property
    def is_done(self) -> bool:
        return self._unfinished == 0 and not self._pieces

    @property
    def held_bytes(self) -> int:
        """Roughly, of the log-probabilities in the next pieces, which dwarf their text."""
        return self._held_logprobs * LOGPROB_BYTES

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
        self._held_logprobs = 0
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
        return self._pieces[choice.index]

    def _score_prompt(self, choice: _Choice, token: int, logprob: Logprob | None) -> None:
        self._piece(choice).scored.append(Scored(token, logprob, choice.prompt_text.length, True))
        choice.prompt_text.add(self._tokenizer.bytes_of(token))

    def on_tokens(
        self, track: Track, tokens: list[int], logprobs: list[Logprob], ends: bool
    ) -> bool:
        choice = self._choices[track.job][track.choice]
        self._note_fingerprint(track)
        if logprobs:
            self._held_logprobs += sum(1 + len(logprob.top) for logprob in logprobs)
            if self._held_logprobs > MOST_HELD_LOGPROBS:
                message = (
                    f"over {MOST_HELD_LOGPROBS} log-probabilities are waiting to be sent; "
                    "ask for fewer, or stream the reply and read it as it comes"
                )
                self.on_error(bad_request(message, "logprobs"))
                return False
        in_prompt = len(track.job.submit.prompt) - track.position
        for at, token in enumerate(tokens):
            logprob = logprobs[at] if at < len(logprobs) else None
            if at < in_prompt:
                self._score_prompt(choice, token, logprob)
                continue
            self._count_token(choice)
            is_end = ends and at == len(tokens) - 1
            if logprob:
                self._piece(choice).scored.append(
                    Scored(token, logprob, choice.text.length, is_end=is_end)
                )
            if is_end or self._tokenizer.is_marker(token):
                continue
            if text := choice.text.add(self._tokenizer.bytes_of(token)):
                self._piece(choice).text += text
            if choice.text.stopped:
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

    def _note_fingerprint(self, track: Track) -> None:
        if (fingerprint := track.fingerprint) and fingerprint not in self.fingerprints:
            self.fingerprints.append(fingerprint)
            if len(self.fingerprints) > 1:
                log.warning(
                    "%s: goes on with other arithmetic: %s", self.request, self.fingerprints
                )

    def on_end(self, track: Track, record: Record) -> None:
        choice = self._choices[track.job][track.choice]
        if choice.tokens and (track.recoveries or track.is_cut):
            # The engine timed only a part of it, or tokens that nobody got.
            record.predicted_ms = (choice.last_token - choice.first_token) * 1e3
        if choice.tokens and track.recoveries:
            record.prompt_ms = (choice.first_token - track.job.submitted) * 1e3
            record.cached_tokens = 0
        choice.record = record
        piece = self._piece(choice)
        piece.text += choice.text.add(b"", is_last=True)
        piece.finish = "stop" if choice.text.stopped or record.finish == "stop" else "length"
        self._unfinished -= 1

    def totals(self) -> "Totals":
        """A prompt counts once, however many replies it has."""
        groups = list(self._choices.values())
        records = [group[0].record for group in groups if group[0].record]
        choices = [choice for group in groups for choice in group]
        lookups = [c.record.lookups for c in choices if c.record and c.record.lookups]
        return Totals(
            lookups=sum(lookups, Lookups()) if lookups else None,
            prompt_tokens=sum(map(len, self.ask.prompts)),
            cached_tokens=sum(record.cached_tokens for record in records),
            tokens=sum(choice.tokens for choice in choices),
            later_tokens=sum(max(0, choice.tokens - 1) for choice in choices),
            prompt_ms=max((record.prompt_ms for record in records), default=0.0),
            predicted_ms=max((c.record.predicted_ms for c in choices if c.record), default=0.0),
        )


class Totals(NamedTuple):
    prompt_tokens: int
    cached_tokens: int
    tokens: int
    later_tokens: int  # those that `predicted_ms` covers: a first token comes with the prompt
    prompt_ms: float
    predicted_ms: float
    lookups: Lookups | None

    @property
    def prompt_per_second(self) -> float:
        computed = self.prompt_tokens - self.cached_tokens
        return computed / self.prompt_ms * 1e3 if self.prompt_ms else 0.0

    @property
    def predicted_per_second(self) -> float:
        return self.later_tokens / self.predicted_ms * 1e3 if self.predicted_ms else 0.0

    def __str__(self) -> str:
        text = (
            f"{self.prompt_tokens} prompt tokens ({self.cached_tokens} cached) at "
            f"{self.prompt_per_second:.0f}/s, "
            f"{self.tokens} generated at {self.predicted_per_second:.1f}/s"
        )
        if self.lookups and (count := self.lookups.hits + self.lookups.misses):
            text += f", expert hit rate {self.lookups.hits / count:.1%}"
        return text
