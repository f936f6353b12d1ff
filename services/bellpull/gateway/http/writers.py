"""What the dialects' replies have in common."""

import time
from abc import ABC, abstractmethod
from typing import Any

import msgspec

from bellpull.gateway.errors import ApiError
from bellpull.gateway.http.errors import openai_error
from bellpull.gateway.observability.totals import Totals
from bellpull.gateway.output.processor import Delta
from bellpull.gateway.request import RequestState
from bellpull_schemas.messages import Logprob

Json = dict[str, Any]


class ReplyWriter(ABC):
    """Writes one request's deltas in a dialect."""

    stream_type = "text/event-stream; charset=utf-8"

    def __init__(self, state: RequestState) -> None:
        self._state = state
        self._generation = state.generation
        self._bytes_of = state.generation.output.tokenizer.bytes_of
        self._created = int(time.time())

    @abstractmethod
    def whole(self, deltas: list[Delta]) -> Json | list[Json]:
        """The body of a reply that is not streamed, from one delta for each choice."""

    @abstractmethod
    def events(self, deltas: list[Delta], is_last: bool) -> bytes:
        """Server-sent events."""

    def comment(self, text: str) -> bytes:
        """Something that a client passes over, and that keeps its connection alive."""
        return f":{text}\n\n".encode()

    def error_event(self, error: ApiError) -> bytes:
        return data_event({"error": openai_error(error)})

    def _token_text(self, token: int) -> str:
        """A token that is only part of a character is spelt out, so that no two look alike."""
        try:
            return self._bytes_of(token).decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in self._bytes_of(token))

    def _token_entry(self, token: int, logprob: float) -> Json:
        data = list(self._bytes_of(token))
        return {"token": self._token_text(token), "logprob": logprob, "bytes": data}

    def _logprob_entry(self, token: int, logprob: Logprob) -> msgspec.Raw:
        top = [self._token_entry(*other) for other in logprob.top]
        return encoded({**self._token_entry(token, logprob.value), "top_logprobs": top})


def data_event(body: Json) -> bytes:
    return b"data: " + msgspec.json.encode(body) + b"\n\n"


def named_event(kind: str, **fields: Any) -> bytes:
    return f"event: {kind}\n".encode() + data_event({"type": kind, **fields})


def encoded(entry: object) -> msgspec.Raw:
    """JSON that is written now, since as Python objects it would take ten times the memory."""
    return msgspec.Raw(msgspec.json.encode(entry))


def timings(totals: Totals) -> Json:
    def phase(name: str, tokens: int, ms: float, per_second: float) -> Json:
        return {
            f"{name}_n": tokens,
            f"{name}_ms": ms,
            f"{name}_per_token_ms": 1e3 / per_second if per_second else 0.0,
            f"{name}_per_second": per_second,
        }

    computed = totals.prompt_tokens - totals.cached_tokens
    found = {
        "cache_n": totals.cached_tokens,
        **phase("prompt", computed, totals.prompt_ms, totals.prompt_per_second),
        **phase("predicted", totals.tokens, totals.predicted_ms, totals.predicted_per_second),
    }
    if lookups := totals.lookups:
        found["moe_cache_hits"] = lookups.hits
        found["moe_cache_misses"] = lookups.misses
        found["moe_cache_uploaded_bytes"] = lookups.loaded_bytes
    if totals.drafted:
        found["draft_n"], found["draft_n_accepted"] = totals.drafted, totals.accepted
    return found
