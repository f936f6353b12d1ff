"""Replies made ahead, in idle slots, for a client that will ask the same again."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field

import msgspec

from bellpull.gateway.prompt.tokens import Ask
from bellpull.gateway.request import Origin, Reply
from bellpull_schemas.messages import TICK_S

MOST_PROMPTS = 64
KEPT_S = 600


@dataclass
class _Stock:
    ask: Ask
    origin: Origin
    replies: list[Reply] = field(default_factory=list)
    choices: int = 1  # numbers used so far; each gives the one seed another text
    idle_ticks: int = 0

    def close(self) -> None:
        for reply in self.replies:
            reply.close()


def _would_differ(ask: Ask) -> bool:
    """Whether asking again is a wish for another reply, and one that is cheap to keep."""
    sampling = ask.sampling
    is_random = not ask.is_seeded and sampling.temperature > 0 and sampling.top_k != 1
    is_plain = sampling.logprobs is None and not (sampling.ignore_eos or ask.tiles)
    return is_random and is_plain and len(ask.prompts) * ask.choices == 1 and ask.max_tokens != 0


def _key(ask: Ask, tenant: str) -> bytes:
    sampling = msgspec.structs.replace(ask.sampling, seed=0)
    model = (ask.model.name, ask.model.language.token_ids)
    facts = (tenant, model, ask.prompts, sampling, ask.max_tokens, ask.stops, ask.expected)
    return hashlib.sha256(msgspec.json.encode(facts)).digest()


class Spares:
    def __init__(self, count: int, start: Callable[..., Reply]) -> None:
        self._count = count
        self._start = start
        self._stocks: dict[bytes, _Stock] = {}  # the least recently used first

    def reply_to(self, ask: Ask, origin: Origin) -> Reply:
        """A spare one if there is any, and otherwise a new one."""
        has_limits = origin.client.most_sequences or origin.client.tokens_per_minute
        if not self._count or has_limits or not _would_differ(ask):
            return self._start(ask, *origin)
        key = _key(ask, origin.client.tenant)
        stock = self._stocks.pop(key, _Stock(ask, origin))
        self._stocks[key] = stock
        stock.idle_ticks = 0
        for failed in [reply for reply in stock.replies if reply.error]:
            stock.replies.remove(failed)
            failed.close()
        # One that has not begun is no faster than a new reply, and would get round a full queue.
        if reply := next((spare for spare in stock.replies if spare.totals().tokens), None):
            stock.replies.remove(reply)
            reply.claim(origin)
        else:
            reply = self._start(ask, *origin)
        while len(stock.replies) < self._count:
            stock.replies.append(self._start(stock.ask, *stock.origin, spare=stock.choices))
            stock.choices += 1
        if len(self._stocks) > MOST_PROMPTS:
            self._stocks.pop(next(iter(self._stocks))).close()
        return reply

    def tick(self) -> None:
        for key, stock in list(self._stocks.items()):
            stock.idle_ticks += 1
            if stock.idle_ticks > KEPT_S / TICK_S:
                self._stocks.pop(key).close()

    def stop(self) -> None:
        """So that a drain does not wait for replies that nobody asked for."""
        self._count = 0
        while self._stocks:
            self._stocks.popitem()[1].close()
