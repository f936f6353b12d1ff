"""What each key has used, and its limit on tokens a minute. Gateways tell each other of both."""

import asyncio
import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from msgspec.structs import replace

from bellpull.gateway.errors import ApiError, loggable_bad_request
from bellpull.gateway.limits.context import Client
from bellpull_schemas.messages import KeyUsage, Usage
from bellpull_schemas.reports import MetricFamily

# Replies that have used a key's tokens up go on when it has this many seconds' worth again.
RESUME_S = 5
COUNTS = {
    "requests": "Requests for text.",
    "failed": "Those of them that failed.",
    "prompt_tokens": "Prompt tokens.",
    "cached_tokens": "Those of them that were cached.",
    "generated_tokens": "Tokens generated.",
}

_Table = dict[tuple[str, str], KeyUsage]  # by tenant and name


@dataclass
class _Bucket:
    """A token bucket, which holds a minute's tokens."""

    limit: int
    at: float  # when it was last refilled
    used: float = 0.0
    is_overdrawn: bool = False

    @property
    def enough_to_resume(self) -> float:
        return self.limit * RESUME_S / 60

    @property
    def left(self) -> float:
        return self.limit - self.used


def _add(table: _Table, more: KeyUsage) -> None:
    known = table.setdefault((more.tenant, more.name), KeyUsage(more.tenant, more.name))
    for count in COUNTS:
        setattr(known, count, getattr(known, count) + getattr(more, count))


def _by_name(table: _Table, viewer: Client) -> list[KeyUsage]:
    """Several keys may have one name, as while a key is being replaced."""
    merged: _Table = {}
    for usage in table.values():
        if viewer.sees(usage.tenant):
            _add(merged, replace(usage, tenant=""))
    return [merged[key] for key in sorted(merged)]


class Ledger:
    def __init__(self, gateway: str, limit_of: Callable[[str], int]) -> None:
        """`limit_of` gives a tenant's tokens a minute, or 0."""
        self._gateway = gateway
        self._limit_of = limit_of
        self._now = asyncio.get_running_loop().time
        self._buckets: dict[str, _Bucket] = {}  # by tenant
        self._own: _Table = {}
        self._fleet: _Table = {}
        self._unpublished: _Table = {}
        self._unpublished_tokens: Counter[str] = Counter()

    def _bucket(self, tenant: str) -> _Bucket | None:
        if not (limit := self._limit_of(tenant)):
            return None
        bucket = self._buckets.setdefault(tenant, _Bucket(limit, now := self._now()))
        bucket.used = max(0.0, bucket.used - (now - bucket.at) * bucket.limit / 60)
        bucket.limit, bucket.at = limit, now
        return bucket

    def admit(self, client: Client, prompt_tokens: int) -> None:
        """Charges the prompt, or refuses it."""
        if (bucket := self._bucket(client.tenant)) is None:
            return
        if prompt_tokens > bucket.limit:
            message = (
                f"the prompt is {prompt_tokens} tokens, and this key may use {bucket.limit} a "
                "minute; shorten it, or raise the key's tokens-per-minute"
            )
            raise loggable_bad_request(message, "prompt", "rate_limit_exceeded")
        # New prompts must leave the tokens that paused replies are waiting for.
        kept = bucket.enough_to_resume if self.is_overdrawn(client.tenant) else 0
        if (lacking := max(prompt_tokens, kept) - bucket.left) > 0:
            wait_s = math.ceil(lacking * 60 / bucket.limit)
            message = f"this key has used its {bucket.limit} tokens a minute; retry in {wait_s} s"
            error = ApiError(429, message, "rate_limit_exceeded")
            error.retry_after_s = wait_s
            raise error
        self.spend(client.tenant, prompt_tokens)

    def spend(self, tenant: str, tokens: int) -> None:
        if bucket := self._bucket(tenant):
            bucket.used += tokens
            self._unpublished_tokens[tenant] += tokens

    def is_overdrawn(self, tenant: str) -> bool:
        if (bucket := self._bucket(tenant)) is None:
            return False
        least = bucket.enough_to_resume if bucket.is_overdrawn else 0
        bucket.is_overdrawn = bucket.left < least
        return bucket.is_overdrawn

    def add_request(self, usage: KeyUsage) -> None:
        for table in (self._own, self._fleet, self._unpublished):
            _add(table, usage)

    def take_news(self) -> Usage | None:
        """What the other gateways have not been told yet."""
        spent, ended = dict(self._unpublished_tokens), list(self._unpublished.values())
        self._unpublished.clear()
        self._unpublished_tokens.clear()
        return Usage(self._gateway, spent, ended) if spent or ended else None

    def on_usage(self, news: Usage) -> None:
        if news.gateway == self._gateway:
            return
        for tenant, tokens in news.spent.items():
            if bucket := self._bucket(tenant):
                bucket.used += tokens
        for usage in news.ended:
            _add(self._fleet, usage)

    def of_fleet(self, viewer: Client) -> list[KeyUsage]:
        return _by_name(self._fleet, viewer)

    def metrics(self, viewer: Client) -> Iterator[MetricFamily]:
        """Of this gateway alone, so that a query may add the gateways up."""
        rows = _by_name(self._own, viewer)
        for count, text in COUNTS.items():
            name = f"bellpull_key_{count}"
            samples = [
                (f"{name}_total", {"gateway": self._gateway, "key": u.name}, getattr(u, count))
                for u in rows
            ]
            yield MetricFamily(name, "counter", text, samples)
