"""Replies in the shapes of OpenAI's API."""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

import msgspec

from bellpull.gateway.errors import ApiError
from bellpull.gateway.reply import Piece, Reply, Scored, Totals

Json = dict[str, Any]

_ERROR_TYPES = {401: "authentication_error", 404: "not_found_error", 429: "rate_limit_error"}


def error_body(error: ApiError) -> Json:
    usual = "server_error" if error.status >= 500 else "invalid_request_error"
    kind = _ERROR_TYPES.get(error.status, usual)
    return {
        "error": {"message": error.message, "type": kind, "param": error.param, "code": error.code}
    }


def _event(body: Json) -> bytes:
    return b"data: " + msgspec.json.encode(body) + b"\n\n"


def _usage(totals: Totals) -> Json:
    return {
        "prompt_tokens": totals.prompt_tokens,
        "completion_tokens": totals.tokens,
        "total_tokens": totals.prompt_tokens + totals.tokens,
        "prompt_tokens_details": {"cached_tokens": totals.cached_tokens},
    }


def _timings(totals: Totals) -> Json:
    def phase(name: str, tokens: int, ms: float, per_second: float) -> Json:
        return {
            f"{name}_n": tokens,
            f"{name}_ms": round(ms, 3),
            f"{name}_per_token_ms": round(1e3 / per_second, 3) if per_second else 0.0,
            f"{name}_per_second": round(per_second, 2),
        }

    computed = totals.prompt_tokens - totals.cached_tokens
    timings = {
        "cache_n": totals.cached_tokens,
        **phase("prompt", computed, totals.prompt_ms, totals.prompt_per_second),
        **phase("predicted", totals.tokens, totals.predicted_ms, totals.predicted_per_second),
    }
    if lookups := totals.lookups:
        timings["moe_cache_hits"] = lookups.hits
        timings["moe_cache_misses"] = lookups.misses
        timings["moe_cache_uploaded_bytes"] = lookups.loaded_bytes
    return timings


class OpenAiShape(ABC):
    whole_object: str
    chunk_object: str

    def __init__(self, reply: Reply, include_usage: bool) -> None:
        self._reply = reply
        self._tokenizer = reply.ask.model.language.tokenizer
        self._include_usage = include_usage
        self._created = int(time.time())
        self._begun: set[int] = set()

    @abstractmethod
    def _whole_choice(self, piece: Piece) -> Json: ...

    @abstractmethod
    def _chunk_choices(self, piece: Piece, is_first: bool) -> Iterator[Json]: ...

    def _envelope(self, kind: str, choices: list[Json]) -> Json:
        reply = self._reply
        return {
            "id": reply.request,
            "object": kind,
            "created": self._created,
            "model": reply.ask.model.name,
            "system_fingerprint": "+".join(reply.fingerprints) or None,
            "choices": choices,
        }

    def whole(self, pieces: list[Piece]) -> Json:
        totals = self._reply.totals()
        body = self._envelope(self.whole_object, [self._whole_choice(piece) for piece in pieces])
        return {**body, "usage": _usage(totals), "timings": _timings(totals)}

    def events(self, pieces: list[Piece], is_last: bool) -> bytes:
        chunks = []
        for piece in pieces:
            for choice in self._chunk_choices(piece, piece.index not in self._begun):
                chunks.append(self._envelope(self.chunk_object, [choice]))
            self._begun.add(piece.index)
        if not is_last:
            return b"".join(map(_event, chunks))
        totals = self._reply.totals()
        if self._include_usage:
            chunks.append({**self._envelope(self.chunk_object, []), "usage": _usage(totals)})
        chunks[-1]["timings"] = _timings(totals)
        return b"".join(map(_event, chunks)) + b"data: [DONE]\n\n"

    def error_event(self, error: ApiError) -> bytes:
        return _event(error_body(error))

    def _text_of(self, token: int) -> str:
        """A token that is only part of a character is spelt out, so that no two look alike."""
        data = self._tokenizer.bytes_of(token)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


class ChatShape(OpenAiShape):
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def _entry(self, token: int, logprob: float) -> Json:
        data = list(self._tokenizer.bytes_of(token))
        return {"token": self._text_of(token), "logprob": logprob, "bytes": data}

    def _logprobs(self, scored: list[Scored]) -> Json | None:
        if self._reply.ask.sampling.logprobs is None:
            return None
        content = [
            {
                **self._entry(entry.token, entry.logprob.value),
                "top_logprobs": [self._entry(*other) for other in entry.logprob.top],
            }
            for entry in scored
            if entry.logprob and not entry.is_end
        ]
        return {"content": content}

    def _whole_choice(self, piece: Piece) -> Json:
        return {
            "index": piece.index,
            "message": {"role": "assistant", "content": piece.text},
            "logprobs": self._logprobs(piece.scored),
            "finish_reason": piece.finish,
        }

    def _chunk_choices(self, piece: Piece, is_first: bool) -> Iterator[Json]:
        plain = {"index": piece.index, "delta": {}, "logprobs": None, "finish_reason": None}
        if is_first:
            yield {**plain, "delta": {"role": "assistant", "content": ""}}
        if piece.text or piece.scored:
            yield {
                **plain,
                "delta": {"content": piece.text},
                "logprobs": self._logprobs(piece.scored),
            }
        if piece.finish:
            yield {**plain, "finish_reason": piece.finish}


class CompletionShape(OpenAiShape):
    whole_object = chunk_object = "text_completion"

    def __init__(self, reply: Reply, include_usage: bool, echoes: list[str]) -> None:
        super().__init__(reply, include_usage)
        self._echoes = echoes  # by prompt

    def _alternatives(self, entry: Scored) -> dict[str, float] | None:
        if entry.logprob is None:
            return None
        listed: dict[str, float] = {}
        for token, value in [*entry.logprob.top, (entry.token, entry.logprob.value)]:
            listed.setdefault(self._text_of(token), value)
        return listed

    def _choice(self, piece: Piece, is_first: bool) -> Json:
        echo = self._echoes[piece.index // self._reply.ask.choices]
        logprobs = None
        if self._reply.ask.sampling.logprobs is not None:
            scored = piece.scored
            logprobs = {
                "tokens": [self._text_of(entry.token) for entry in scored],
                "token_logprobs": [entry.logprob and entry.logprob.value for entry in scored],
                "top_logprobs": [self._alternatives(entry) for entry in scored],
                "text_offset": [e.offset + (0 if e.in_prompt else len(echo)) for e in scored],
            }
        text = echo + piece.text if is_first else piece.text
        return {
            "index": piece.index,
            "text": text,
            "logprobs": logprobs,
            "finish_reason": piece.finish,
        }

    def _whole_choice(self, piece: Piece) -> Json:
        return self._choice(piece, is_first=True)

    def _chunk_choices(self, piece: Piece, is_first: bool) -> Iterator[Json]:
        yield self._choice(piece, is_first)
