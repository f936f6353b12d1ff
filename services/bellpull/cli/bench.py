"""`bellpull bench`: rounds of simultaneous streams against any OpenAI-compatible server."""

import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import median
from typing import NamedTuple

from bellpull.cli.client import ApiClient, Json, choice_in
from bellpull.errors import SetupError

# Each is one token in the usual vocabularies.
WORDS = (
    "time year people way day man thing woman life child world school state family student group "
    "country problem hand part place case week company system program question work night point "
    "home water room mother area money story fact month book eye job word business side kind head "
    "house service friend father power hour game line end member law car city name team idea body"
)
TOKEN_IDS = range(300, 1000)  # past the control tokens of most vocabularies


@dataclass(frozen=True)
class Workload:
    model: str | None
    prompt_tokens: int
    tokens: int
    token_ids: bool = False
    extra: Json = field(default_factory=dict)

    @property
    def path(self) -> str:
        return "/v1/completions" if self.token_ids else "/v1/chat/completions"

    def body(self) -> Json:
        """The prompt is random, so that no cache has seen it."""
        body: Json = {"model": self.model, "max_tokens": self.tokens}
        if self.token_ids:
            body["prompt"] = random.choices(TOKEN_IDS, k=self.prompt_tokens)
        else:
            text = " ".join(random.choices(WORDS.split(), k=self.prompt_tokens))
            body["messages"] = [{"role": "user", "content": text}]
        return body | {"temperature": 0.7, "ignore_eos": True} | self.extra


class StreamTiming(NamedTuple):
    sent: float
    arrivals: list[float]  # of the events with text
    ended: float
    prompt_tokens: int | None
    tokens: int
    has_usage: bool


class Round(NamedTuple):
    seconds: float  # from the first request to the last byte
    tokens: int
    prompt_tokens: int | None
    tokens_per_s: float
    client_tokens_per_s: float | None  # the median client's, after its first token
    first_token_ms: float  # the median client's
    longest_gap_ms: float | None
    has_usage: bool


def _has_text(event: Json) -> bool:
    choice = choice_in(event)
    delta = choice.get("delta") or {}
    parts = ("content", "reasoning_content", "reasoning", "tool_calls")
    return bool(choice.get("text")) or any(delta.get(part) for part in parts)


def time_stream(server: ApiClient, workload: Workload, start: threading.Barrier) -> StreamTiming:
    body, arrivals = workload.body(), []
    usage: Json = {}
    start.wait()
    sent = time.perf_counter()
    for event in server.stream(workload.path, body):
        if start.broken:
            break
        if _has_text(event):
            arrivals.append(time.perf_counter())
        usage = event.get("usage") or usage
    ended = time.perf_counter()
    counted = usage.get("completion_tokens")
    tokens = len(arrivals) if counted is None else counted
    if not tokens:
        raise SetupError(f"{server.base} sent an empty reply; check --model and --extra")
    return StreamTiming(
        sent, arrivals or [ended], ended, usage.get("prompt_tokens"), tokens, bool(counted)
    )


def round_of(streams: list[StreamTiming]) -> Round:
    seconds = max(s.ended for s in streams) - min(s.sent for s in streams)
    tokens = sum(s.tokens for s in streams)
    rates = [(s.tokens - 1) / (s.arrivals[-1] - s.arrivals[0]) for s in streams if s.arrivals[1:]]
    gaps = [later - earlier for s in streams for earlier, later in pairwise(s.arrivals)]
    return Round(
        seconds=seconds,
        tokens=tokens,
        prompt_tokens=sum(s.prompt_tokens or 0 for s in streams) or None,
        tokens_per_s=tokens / seconds,
        client_tokens_per_s=median(rates) if rates else None,
        first_token_ms=median(s.arrivals[0] - s.sent for s in streams) * 1e3,
        longest_gap_ms=max(gaps) * 1e3 if gaps else None,
        has_usage=all(s.has_usage for s in streams),
    )


def run_round(server: ApiClient, workload: Workload, clients: int) -> Round:
    """Blocking reads on threads cost less per event than the asynchronous HTTP clients do."""
    start, pool = threading.Barrier(clients), ThreadPoolExecutor(clients)
    try:
        futures = [pool.submit(time_stream, server, workload, start) for _ in range(clients)]
        return round_of([future.result() for future in as_completed(futures)])
    finally:
        start.abort()  # after a failure or Ctrl-C, the other clients hang up
        pool.shutdown(wait=False)
