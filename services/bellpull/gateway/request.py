"""One request for text: what is asked for, in any API dialect, and how far it has come."""

import asyncio
import logging
from collections.abc import Callable
from typing import Any, NamedTuple

from msgspec import Struct
from opentelemetry.context import Context

from bellpull.gateway.attempts.state import Finished, Submission, Tokens
from bellpull.gateway.errors import ApiError, loggable_bad_request, unavailable
from bellpull.gateway.fleet import Target
from bellpull.gateway.limits.budget import Charge
from bellpull.gateway.limits.context import Client
from bellpull.gateway.observability.totals import Totals
from bellpull.gateway.output.processor import Delta, OutputOptions, OutputProcessor
from bellpull_schemas.messages import Logprob, Lookups, Record, Submit, Tile, weights_of
from bellpull_schemas.sampling import Sampling

# Log-probabilities that wait for a client, alternatives included.
MAX_HELD_LOGPROBS = 2_000_000
LOGPROB_BYTES = 60  # as JSON
SCORED_BYTES = 240  # beside that, for each token

log = logging.getLogger(__name__)


def check_logprob_count(count: int) -> None:
    if count > MAX_HELD_LOGPROBS:
        message = (
            f"over {MAX_HELD_LOGPROBS} log-probabilities would wait to be sent; "
            "ask for fewer, or stream the reply and read it as it comes"
        )
        raise loggable_bad_request(message, "logprobs")


class GenerationRequest(Struct, frozen=True):
    model: str  # as its reply names it
    target: Target
    longest: int  # the most tokens of a prompt and its reply together
    output: OutputOptions
    prompts: list[list[int]]
    page_hashes: list[list[int]]  # by prompt
    sampling: Sampling
    choices: int = 1  # for each prompt
    max_tokens: int | None = None
    scores_prompt: bool = False
    is_seeded: bool = True  # whether the client chose the seed
    tiles: list[Tile] = []
    pixels: dict[bytes, bytes] = {}  # of the tiles, by digest

    @property
    def prompt_tokens(self) -> int:
        return sum(map(len, self.prompts))

    def token_limit(self, prompt: list[int]) -> int:
        room = self.longest - len(prompt)
        return room if self.max_tokens is None else min(self.max_tokens, room)

    def min_logprobs(self) -> int:
        """How many the whole reply is sure to have, alternatives included."""
        if (alternatives := self.sampling.logprobs) is None:
            return 0
        can_stop = self.output.stops or self.sampling.grammar or self.sampling.stop_tokens
        never_stops = self.sampling.ignore_eos and not can_stop
        tokens = sum(map(self.token_limit, self.prompts)) if never_stops else 0
        tokens += self.prompt_tokens - len(self.prompts) if self.scores_prompt else 0
        return tokens * self.choices * (1 + alternatives)


class Origin(NamedTuple):
    id: str
    client: Client
    trace: Context
    arrived: float

    def submit(self, gateway: str, target: Target, prompt_index: int, **fields: Any) -> Submit:
        """For one of the request's prompts. It has no attempts yet."""
        return Submit(
            gateway=gateway,
            request=self.id,
            **target._asdict(),
            tenant=self.client.tenant,
            attempts=[],
            admitted=prompt_index > 0,  # a batch is accepted or refused with its first prompt
            prompt_index=prompt_index,
            owner=self.client.owner,
            most_slots=self.client.max_sequences,
            **fields,
        )


class _ChoiceState(Struct):
    output: OutputProcessor
    first_token: float = 0.0
    last_token: float = 0.0
    record: Record | None = None


class RequestState:
    """The failover's events go in, and deltas come out.

    Text is made as tokens arrive, so that a slow reader never keeps a stopped sequence alive.
    """

    def __init__(self, generation: GenerationRequest, origin: Origin, charge: Charge) -> None:
        self.generation = generation
        self.origin = origin
        self.charge = charge  # for the log-probabilities that wait to be sent
        self.submissions: list[Submission] = []
        self.error: ApiError | None = None
        self.fingerprints: list[str] = []  # more than one if the arithmetic changed on the way
        self.times_first_token = True  # until that has come
        self.accepted_prompts = 0
        self.unfinished = len(generation.prompts) * generation.choices
        self.taken_bytes = 0  # of the log-probabilities in the deltas that were last taken
        self._held_bytes = self._held_logprobs = 0  # in the next deltas
        self._changed = asyncio.Event()
        self._with_news: dict[OutputProcessor, None] = {}
        outputs = [OutputProcessor(index, generation.output) for index in range(self.unfinished)]
        self._choices = [_ChoiceState(output) for output in outputs]
        for index, output in enumerate(outputs if generation.scores_prompt else ()):
            output.score_prompt(generation.prompts[index // generation.choices][0], None)
            self._with_news[output] = None

    @property
    def is_done(self) -> bool:
        return not self.unfinished and not self._with_news

    async def accepted(self) -> None:
        await self._until(lambda: self.accepted_prompts == len(self.submissions))

    async def finished(self) -> None:
        await self._until(lambda: not self.unfinished)

    async def _until(self, is_true: Callable[[], bool]) -> None:
        while not is_true() and not self.error:
            self._changed.clear()
            await self._changed.wait()
        if self.error:
            raise self.error

    async def deltas(self) -> list[Delta]:
        """Waits for news, or for `wake`. Text that came before an error comes out before it."""
        if not self._with_news and not self.error:
            self._changed.clear()
            await self._changed.wait()
        if self.error and not self._with_news:
            raise self.error
        outputs, self._with_news = self._with_news, {}
        self.taken_bytes, self._held_logprobs, self._held_bytes = self._held_bytes, 0, 0
        return [output.take_delta() for output in outputs]

    def wake(self) -> None:
        self._changed.set()

    def on_tokens(self, event: Tokens, now: float) -> bool:
        """Returns whether they complete the text. Raises ApiError if the request cannot go on."""
        tokens, logprobs, choice = event.tokens, event.logprobs, self._choices[event.sequence.index]
        if (output := choice.output).is_stopped:
            return False
        if (fingerprint := event.sequence.fingerprint) and fingerprint not in self.fingerprints:
            self._add_fingerprint(fingerprint)
        if logprobs:
            self._hold(logprobs)
        choice.last_token = now
        if not output.tokens:
            choice.first_token = now
        for at, token in enumerate(tokens):
            logprob = logprobs[at] if at < len(logprobs) else None
            if at < event.in_prompt:
                output.score_prompt(token, logprob)
            elif not output.is_stopped:
                is_end = event.ends and at == len(tokens) - 1
                output.add(token, logprob, is_end, now - choice.first_token)
        if output.delta.text or output.delta.parts or output.delta.scored:
            self._with_news[output] = None
            self._changed.set()
        return output.is_stopped

    def _hold(self, logprobs: list[Logprob]) -> None:
        count = sum(logprob.count for logprob in logprobs)
        self._held_logprobs += count
        self._held_bytes += count * LOGPROB_BYTES + len(logprobs) * SCORED_BYTES
        check_logprob_count(self._held_logprobs)
        if not self.charge.try_resize(self._held_bytes):
            message = "too many log-probabilities of other requests are waiting to be sent; retry"
            raise ApiError(429, message, "queue_full")

    def _add_fingerprint(self, fingerprint: str) -> None:
        if any(weights_of(known) != weights_of(fingerprint) for known in self.fingerprints):
            raise unavailable("engines with different weights came up during this request; retry")
        self.fingerprints.append(fingerprint)
        if len(self.fingerprints) > 1:
            log.warning("%s: goes on with other arithmetic: %s", self.origin.id, self.fingerprints)

    def on_finished(self, event: Finished) -> None:
        choice, was_resumed = self._choices[event.sequence.index], event.sequence.recoveries > 0
        output, choice.record, record = choice.output, event.record, event.record
        # The engine has timed only the last attempt, or also tokens from after the stop.
        if output.tokens and (was_resumed or output.is_stopped):
            record.predicted_ms = (choice.last_token - choice.first_token) * 1e3
        if output.tokens and was_resumed:
            record.prompt_ms = max(0.0, choice.first_token - event.submission.submitted) * 1e3
            record.cached_tokens = 0
        output.finish(record.finish == "stop")
        self.unfinished -= 1
        self._with_news[output] = None
        self.wake()

    def totals(self, index: int | None = None) -> Totals:
        """Of one choice or of all. A prompt counts once, however many choices it has."""
        choices, prompts, count = self._choices, self.generation.prompts, self.generation.choices
        if index is not None:
            choices, prompts = [choices[index]], [prompts[index // count]]
        firsts = [choice.record for choice in choices[::count] if choice.record]
        records = [choice.record for choice in choices if choice.record]
        lookups = [record.lookups for record in records if record.lookups]
        return Totals(
            prompt_tokens=sum(map(len, prompts)),
            cached_tokens=sum(record.cached_tokens for record in firsts),
            tokens=sum(choice.output.tokens for choice in choices),
            later_tokens=sum(max(0, choice.output.tokens - 1) for choice in choices),
            reasoning_tokens=sum(choice.output.reasoning_tokens for choice in choices),
            prompt_ms=max((record.prompt_ms for record in firsts), default=0.0),
            predicted_ms=max((record.predicted_ms for record in records), default=0.0),
            lookups=sum(lookups, Lookups()) if lookups else None,
            drafted=sum(record.drafted for record in records),
            accepted=sum(record.accepted for record in records),
        )
