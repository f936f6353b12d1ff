"""--spare-replies: replies made ahead, in idle slots, for a client that will ask the same again.

It stands in front of `RequestTable.start`, and exists only where that flag is given.
"""

import hashlib
from dataclasses import dataclass, field

import msgspec
from msgspec.structs import replace

from bellpull.bus.silence import Silence
from bellpull.gateway.failover import Failover
from bellpull.gateway.request import GenerationRequest, Origin, RequestState
from bellpull.gateway.request_table import RequestTable
from bellpull_schemas.messages import TICK_S

MAX_PROMPTS = 64
KEPT_S = 600


@dataclass
class _SparePool:
    """The spares of one request."""

    generation: GenerationRequest
    origin: Origin
    spares: list[RequestState] = field(default_factory=list)
    started: int = 0


def _would_differ(generation: GenerationRequest) -> bool:
    """Whether asking again is a wish for another reply, and one that is cheap to keep."""
    sampling = generation.sampling
    is_random = not generation.is_seeded and sampling.temperature > 0 and sampling.top_k != 1
    is_plain = sampling.logprobs is None and not (sampling.ignore_eos or generation.tiles)
    is_single = len(generation.prompts) * generation.choices == 1
    return is_random and is_plain and is_single and generation.max_tokens != 0


def _key(generation: GenerationRequest, tenant: str) -> bytes:
    output = generation.output
    facts = (
        (tenant, generation.model, generation.target, generation.prompts, generation.max_tokens),
        (replace(generation.sampling, seed=0), output.stops, output.expected, output.rules),
    )
    return hashlib.sha256(msgspec.json.encode(facts)).digest()


class Spares:
    def __init__(self, count: int, requests: RequestTable, failover: Failover) -> None:
        self._count = count
        self._requests = requests
        self._failover = failover
        self._pools: dict[bytes, _SparePool] = {}  # the least recently used first
        self._used = Silence[bytes](round(KEPT_S / TICK_S))

    def start(self, generation: GenerationRequest, origin: Origin) -> RequestState:
        """Hands out a spare if there is one, and starts the next spares."""
        has_limits = origin.client.max_sequences or origin.client.tokens_per_minute
        if has_limits or not _would_differ(generation):
            return self._requests.start(generation, origin)
        key = _key(generation, origin.client.tenant)
        pool = self._pools[key] = self._pools.pop(key, _SparePool(generation, origin))
        self._used.heard(key)
        for failed in [spare for spare in pool.spares if spare.error]:
            pool.spares.remove(failed)
            self._requests.close(failed)
        # One that has not begun is no faster than a new reply, and would get round a full queue.
        if state := next((spare for spare in pool.spares if spare.totals().tokens), None):
            pool.spares.remove(state)
            state.origin, (submission,) = origin, state.submissions
            submission.trace = origin.trace
            submission.submit = replace(submission.submit, request=origin.id, spare=False)
            self._failover.restart(submission)
        else:
            state = self._requests.start(generation, origin)
        while len(pool.spares) < self._count:
            pool.started += 1
            pool.spares.append(self._requests.start(pool.generation, pool.origin, pool.started))
        if len(self._pools) > MAX_PROMPTS:
            self._drop(next(iter(self._pools)))
        return state

    def _drop(self, key: bytes) -> None:
        self._used.forget(key)
        for spare in self._pools.pop(key).spares:
            self._requests.close(spare)

    def tick(self) -> None:
        for key in self._used.tick():
            self._drop(key)

    def close(self) -> None:
        for key in list(self._pools):
            self._drop(key)
