"""The requests for vectors that are in progress. Each is fed to the engines a few texts at a time.

An encoder's sequence is a *pack* of texts, since a message and a slot for each would cost more than
its arithmetic. A decoder's holds one text.
"""

import asyncio
from array import array
from typing import NamedTuple

import numpy as np

from bellpull.gateway.attempts.state import Accepted, Event, Failed, Finished, Submission
from bellpull.gateway.errors import ApiError, unavailable
from bellpull.gateway.failover import Failover
from bellpull.gateway.fleet import FleetStatus, Target
from bellpull.gateway.request import Origin
from bellpull_schemas.cards import Vectors
from bellpull_schemas.messages import Text, weights_of
from bellpull_schemas.pages import cache_scope, short_chain
from bellpull_schemas.sampling import Sampling

PACK_TOKENS = 1024
PACK_TEXTS = 128
# So many packs' tokens for each stage keep it busy. The rest wait here, in nobody's way.
PACKS_IN_FLIGHT = 3


class Texts(NamedTuple):
    tokens: "array[int]"  # of all, one after another
    lengths: list[Text]


class PoolingState:
    def __init__(self, target: Target, kind: Vectors, texts: Texts, origin: Origin) -> None:
        self.target = target
        self.kind = kind
        self.texts = texts
        self.origin = origin
        self.vectors = np.empty((len(texts.lengths), kind.width), np.float32)
        self.in_flight: dict[Submission, int] = {}  # with the index of each one's first text
        self.weights = ""
        self.fingerprints: dict[str, None] = {}
        self.room = max(text.tokens for text in texts.lengths)
        self.packs = self.sent_texts = self.sent_tokens = self.cached_tokens = 0
        self.is_accepted = False
        self.error: ApiError | None = None
        self.ended = asyncio.Event()

    def next_pack(self) -> list[Text]:
        most = PACK_TEXTS if self.kind.is_encoder else 1
        pack, tokens = list[Text](), 0
        for text in self.texts.lengths[self.sent_texts : self.sent_texts + most]:
            if pack and tokens + text.tokens > PACK_TOKENS:
                break
            pack.append(text)
            tokens += text.tokens
        return pack


class PoolingTable:
    def __init__(self, failover: Failover, fleet: FleetStatus) -> None:
        self._failover = failover
        self._fleet = fleet
        self._states: dict[Submission, PoolingState] = {}

    def start(self, state: PoolingState) -> None:
        state.weights = self._fleet.choose_weights(state.target, state.room, state.room)
        self._feed(state)

    def _feed(self, state: PoolingState) -> None:
        engines = self._fleet.serving(state.target.model, state.target.token_ids)
        most_tokens = PACKS_IN_FLIGHT * PACK_TOKENS * sum(status.stages for status in engines)
        most_sequences = sum(status.slots for status in engines)
        tokens = sum(len(submission.submit.prompt) for submission in state.in_flight)
        while pack := state.next_pack():
            is_full = tokens >= most_tokens or len(state.in_flight) >= most_sequences
            if is_full and state.in_flight:
                return
            tokens += self._submit(state, pack)

    def _submit(self, state: PoolingState, pack: list[Text]) -> int:
        """Returns its tokens."""
        count, target, origin = sum(text.tokens for text in pack), state.target, state.origin
        prompt = state.texts.tokens[state.sent_tokens : state.sent_tokens + count].tolist()
        scope = cache_scope(origin.client.tenant, target.adapters)
        submit = origin.submit(
            *(self._failover.id, target, state.packs),
            prompt=prompt,
            page_hashes=[] if state.kind.is_encoder else short_chain(scope, prompt),
            max_tokens=0,
            sampling=Sampling(),
            texts=pack,
            room=max(text.tokens for text in pack),
            weights=state.weights,
        )
        submission = Submission(submit, origin.trace, is_open_ended=False, pixels={})
        state.in_flight[submission], self._states[submission] = state.sent_texts, state
        state.packs += 1
        state.sent_texts += len(pack)
        state.sent_tokens += count
        self._failover.start(submission, range(1), count)
        return count

    def deliver(self, event: Event) -> None:
        if (state := self._states.get(event.submission)) is None:
            return
        if isinstance(event, Accepted):
            state.is_accepted = True
        elif isinstance(event, Failed):
            self.fail(state, event.error)
        elif isinstance(event, Finished):
            self._take_vectors(state, event)

    def _take_vectors(self, state: PoolingState, event: Finished) -> None:
        del self._states[event.submission]
        first, count = state.in_flight.pop(event.submission), len(event.submission.submit.texts)
        rows = state.vectors[first : first + count]
        if len(event.record.vectors) != rows.nbytes:
            self.fail(state, ApiError(500, "an engine has sent vectors of another size"))
            return
        rows[:] = np.frombuffer(event.record.vectors, np.float32).reshape(rows.shape)
        state.cached_tokens += event.record.cached_tokens
        if fingerprint := event.sequence.fingerprint:
            state.fingerprints[fingerprint] = None
            state.weights = state.weights or weights_of(fingerprint)
        if any(weights_of(known) != state.weights for known in state.fingerprints):
            message = "engines with different weights came up during this request; retry"
            self.fail(state, unavailable(message))
            return
        self._feed(state)
        if not state.in_flight:
            state.ended.set()

    def fail(self, state: PoolingState, error: ApiError) -> None:
        if not state.ended.is_set():
            state.error = error
        self.close(state)

    def fail_all(self, error: ApiError) -> None:
        for state in set(self._states.values()):
            self.fail(state, error)

    def close(self, state: PoolingState) -> None:
        for submission in state.in_flight:
            self._failover.abandon(submission)
            del self._states[submission]
        state.in_flight.clear()
        state.ended.set()
