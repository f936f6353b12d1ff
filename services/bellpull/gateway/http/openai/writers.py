"""Replies in the shapes of OpenAI's chats and completions."""

import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator

import msgspec

from bellpull.gateway.errors import ApiError
from bellpull.gateway.http.error_bodies import error_body
from bellpull.gateway.http.writers import (
    Json,
    data_event,
    encoded,
    new_id,
    timings,
    token_entry,
    token_text,
)
from bellpull.gateway.observability.totals import Totals
from bellpull.gateway.output.markup.parts import Part
from bellpull.gateway.request import Piece, Reply, Scored


def _usage(totals: Totals) -> Json:
    return {
        "prompt_tokens": totals.prompt_tokens,
        "completion_tokens": totals.tokens,
        "total_tokens": totals.prompt_tokens + totals.tokens,
        "prompt_tokens_details": {"cached_tokens": totals.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": totals.reasoning_tokens},
    }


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
        return {**body, "usage": _usage(totals), "timings": timings(totals)}

    def events(self, pieces: list[Piece], is_last: bool) -> bytes:
        chunks = []
        for piece in pieces:
            for choice in self._chunk_choices(piece, piece.index not in self._begun):
                chunks.append(self._envelope(self.chunk_object, [choice]))
            self._begun.add(piece.index)
        if not is_last:
            return b"".join(map(data_event, chunks))
        totals = self._reply.totals()
        if self._include_usage:
            chunks.append({**self._envelope(self.chunk_object, []), "usage": _usage(totals)})
        chunks[-1]["timings"] = timings(totals)
        return b"".join(map(data_event, chunks)) + b"data: [DONE]\n\n"

    def error_event(self, error: ApiError) -> bytes:
        return data_event(error_body(error))


def _call(name: str) -> Json:
    return {"id": new_id("call_"), "type": "function", "function": {"name": name, "arguments": ""}}


class ChatShape(OpenAiShape):
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, reply: Reply, include_usage: bool) -> None:
        super().__init__(reply, include_usage)
        self._calls: Counter[int] = Counter()  # so far, by choice

    def _logprobs(self, scored: list[Scored]) -> Json | None:
        if self._reply.ask.sampling.logprobs is None:
            return None
        content = [
            encoded(
                {
                    **token_entry(self._tokenizer, entry.token, entry.logprob.value),
                    "top_logprobs": [
                        token_entry(self._tokenizer, *other) for other in entry.logprob.top
                    ],
                }
            )
            for entry in scored
            if entry.logprob and not entry.is_end
        ]
        return {"content": content}

    def _whole_choice(self, piece: Piece) -> Json:
        texts, calls = {"content": "", "reasoning": ""}, []
        for kind, text in piece.chat_parts():
            if kind == "call":
                calls.append(_call(text))
            elif kind == "arguments":
                calls[-1]["function"]["arguments"] += text
            else:
                texts[kind] += text
        message: Json = {"role": "assistant", "content": texts["content"]}
        if texts["reasoning"]:
            message["reasoning_content"] = texts["reasoning"]
        if calls:
            message |= {"content": texts["content"] or None, "tool_calls": calls}
        return {
            "index": piece.index,
            "message": message,
            "logprobs": self._logprobs(piece.scored),
            "finish_reason": piece.finish,
        }

    def _delta(self, index: int, part: Part) -> Json:
        kind, text = part
        if kind == "content":
            return {"content": text}
        if kind == "reasoning":
            return {"reasoning_content": text}
        self._calls[index] += kind == "call"
        call = _call(text) if kind == "call" else {"function": {"arguments": text}}
        return {"tool_calls": [{"index": self._calls[index] - 1, **call}]}

    def _chunk_choices(self, piece: Piece, is_first: bool) -> Iterator[Json]:
        plain = {"index": piece.index, "delta": {}, "logprobs": None, "finish_reason": None}
        if is_first:
            yield {**plain, "delta": {"role": "assistant", "content": ""}}
        logprobs = self._logprobs(piece.scored)
        for part in piece.chat_parts() or [Part("content", "")] * bool(piece.scored):
            yield {**plain, "delta": self._delta(piece.index, part), "logprobs": logprobs}
            logprobs = None
        if piece.finish:
            last = {**plain, "finish_reason": piece.finish}
            if self._reply.ask.choices > 1:
                last["timings"] = timings(self._reply.totals(piece.index))
            yield last


class CompletionShape(OpenAiShape):
    whole_object = chunk_object = "text_completion"

    def __init__(self, reply: Reply, include_usage: bool, echoes: list[str]) -> None:
        super().__init__(reply, include_usage)
        self._echoes = echoes  # by prompt

    def _alternatives(self, entry: Scored) -> msgspec.Raw | None:
        if entry.logprob is None:
            return None
        listed: dict[str, float] = {}
        for token, value in [*entry.logprob.top, (entry.token, entry.logprob.value)]:
            listed.setdefault(token_text(self._tokenizer, token), value)
        return encoded(listed)

    def _choice(self, piece: Piece, is_first: bool) -> Json:
        echo = self._echoes[piece.index // self._reply.ask.choices]
        logprobs = None
        if self._reply.ask.sampling.logprobs is not None:
            scored = piece.scored
            logprobs = {
                "tokens": [token_text(self._tokenizer, entry.token) for entry in scored],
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
