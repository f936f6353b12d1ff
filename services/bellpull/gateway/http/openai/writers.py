"""Replies for OpenAI's chats and completions."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import msgspec

from bellpull.gateway.http.errors import new_id
from bellpull.gateway.http.writers import Json, ReplyWriter, data_event, encoded, timings
from bellpull.gateway.observability.totals import Totals
from bellpull.gateway.output.markup.parts import Part
from bellpull.gateway.output.processor import Delta, ScoredToken
from bellpull.gateway.request import RequestState
from bellpull_schemas.messages import Logprob


def _usage(totals: Totals) -> Json:
    return {
        "prompt_tokens": totals.prompt_tokens,
        "completion_tokens": totals.tokens,
        "total_tokens": totals.prompt_tokens + totals.tokens,
        "prompt_tokens_details": {"cached_tokens": totals.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": totals.reasoning_tokens},
    }


class Shown(NamedTuple):
    """What a reply shows beside its text. The counts are of alternatives, and None is for none."""

    usage: bool = False  # in a stream
    logprobs: int | None = None
    of_prompt_too: bool = False  # whether `logprobs` begin with the prompt's
    prompt_logprobs: int | None = None
    token_ids: bool = False

    @property
    def most_logprobs(self) -> int | None:
        return max(
            (n for n in (self.logprobs, self.prompt_logprobs) if n is not None), default=None
        )

    @property
    def scores_prompt(self) -> bool:
        return self.of_prompt_too or self.prompt_logprobs is not None


class OpenAiWriter(ReplyWriter):
    whole_object: str
    chunk_object: str

    def __init__(self, state: RequestState, shown: Shown) -> None:
        super().__init__(state)
        self._shown = shown
        self._begun: set[int] = set()  # the choices that have had a chunk

    @abstractmethod
    def _choice(self, delta: Delta) -> Json: ...

    def _chunk_choices(self, delta: Delta) -> Iterator[Json]:
        yield self._choice(delta)

    def _scored(self, delta: Delta) -> list[ScoredToken]:
        """Those that `logprobs` asks for, with no more alternatives than it does."""
        if self._shown.prompt_logprobs is None:
            return delta.scored
        count = self._shown.logprobs
        own = (s for s in delta.scored if self._shown.of_prompt_too or not s.in_prompt)
        return [
            s._replace(logprob=s.logprob and Logprob.of(s.logprob.value, s.logprob.top[:count]))
            for s in own
        ]

    def _ranked(self, scored: ScoredToken) -> msgspec.Raw | None:
        """As vLLM lists a token. One that is not among the alternatives has no known rank."""
        if scored.logprob is None:
            return None
        top = scored.logprob.top
        ranks = {token: rank for rank, (token, _) in enumerate(top, 1)}
        listed = [(scored.token, scored.logprob.value), *top[: self._shown.prompt_logprobs]]
        return encoded(
            {
                str(token): {
                    "logprob": value,
                    "rank": ranks.get(token),
                    "decoded_token": self._token_text(token),
                }
                for token, value in listed
            }
        )

    def _of_prompt(self, delta: Delta) -> Json:
        """vLLM's fields, which come once."""
        found: Json = {}
        if self._shown.token_ids and delta.index not in self._begun:
            found["prompt_token_ids"] = self._generation.prompts[
                delta.index // self._generation.choices
            ]
        if self._shown.prompt_logprobs is not None:
            found["prompt_logprobs"] = [self._ranked(s) for s in delta.scored if s.in_prompt]
        return found

    def _token_ids(self, delta: Delta) -> Json:
        return {"token_ids": delta.tokens} if self._shown.token_ids else {}

    def _envelope(self, kind: str, choices: list[Json]) -> Json:
        return {
            "id": self._state.origin.id,
            "object": kind,
            "created": self._created,
            "model": self._generation.model,
            "system_fingerprint": "+".join(self._state.fingerprints) or None,
            "choices": choices,
        }

    def whole(self, deltas: list[Delta]) -> Json:
        totals = self._state.totals()
        body = self._envelope(self.whole_object, [self._choice(delta) for delta in deltas])
        return {**body, "usage": _usage(totals), "timings": timings(totals)}

    def _chunk(self, delta: Delta, choice: Json) -> Json:
        return self._envelope(self.chunk_object, [choice])

    def events(self, deltas: list[Delta], is_last: bool) -> bytes:
        chunks = []
        for delta in deltas:
            for choice in self._chunk_choices(delta):
                chunks.append(self._chunk(delta, choice))
            self._begun.add(delta.index)
        if not is_last:
            return b"".join(map(data_event, chunks))
        totals = self._state.totals()
        if self._shown.usage:
            chunks.append({**self._envelope(self.chunk_object, []), "usage": _usage(totals)})
        chunks[-1]["timings"] = timings(totals)
        return b"".join(map(data_event, chunks)) + b"data: [DONE]\n\n"


def _call(name: str) -> Json:
    return {"id": new_id("call_"), "type": "function", "function": {"name": name, "arguments": ""}}


class ChatWriter(OpenAiWriter):
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, state: RequestState, shown: Shown) -> None:
        super().__init__(state, shown)
        self._calls: Counter[int] = Counter()  # so far, by choice

    def _logprobs(self, scored: list[ScoredToken]) -> Json | None:
        if self._shown.logprobs is None:
            return None
        listed = [
            self._logprob_entry(s.token, s.logprob) for s in scored if s.logprob and not s.is_end
        ]
        return {"content": listed}

    def _choice(self, delta: Delta) -> Json:
        texts, calls = {"content": "", "reasoning": ""}, []
        for kind, text in delta.chat_parts():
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
            "index": delta.index,
            "message": message,
            "logprobs": self._logprobs(self._scored(delta)),
            "finish_reason": delta.finish,
            **self._token_ids(delta),
        }

    def whole(self, deltas: list[Delta]) -> Json:
        return super().whole(deltas) | self._of_prompt(deltas[0])

    def _chunk(self, delta: Delta, choice: Json) -> Json:
        chunk = super()._chunk(delta, choice)
        return chunk | self._of_prompt(delta) if "role" in choice["delta"] else chunk

    def _message_delta(self, index: int, part: Part) -> Json:
        kind, text = part
        if kind == "content":
            return {"content": text}
        if kind == "reasoning":
            return {"reasoning_content": text}
        self._calls[index] += kind == "call"
        call = _call(text) if kind == "call" else {"function": {"arguments": text}}
        return {"tool_calls": [{"index": self._calls[index] - 1, **call}]}

    def _chunk_choices(self, delta: Delta) -> Iterator[Json]:
        plain = {"index": delta.index, "delta": {}, "logprobs": None, "finish_reason": None}
        if delta.index not in self._begun:
            yield {**plain, "delta": {"role": "assistant", "content": ""}}
        once = {"logprobs": self._logprobs(delta.scored), **self._token_ids(delta)}
        has_tokens = bool(delta.scored or once.get("token_ids"))
        for part in delta.chat_parts() or [Part("content", "")] * has_tokens:
            yield {**plain, "delta": self._message_delta(delta.index, part), **once}
            once = {}
        if delta.finish:
            last = {**plain, "finish_reason": delta.finish}
            if self._generation.choices > 1:
                last["timings"] = timings(self._state.totals(delta.index))
            yield last


class CompletionWriter(OpenAiWriter):
    whole_object = chunk_object = "text_completion"

    def __init__(self, state: RequestState, shown: Shown, echoes: list[str]) -> None:
        super().__init__(state, shown)
        self._echoes = echoes  # by prompt

    def _alternatives(self, entry: ScoredToken) -> msgspec.Raw | None:
        if entry.logprob is None:
            return None
        listed: dict[str, float] = {}
        for token, value in [*entry.logprob.top, (entry.token, entry.logprob.value)]:
            listed.setdefault(self._token_text(token), value)
        return encoded(listed)

    def _choice(self, delta: Delta) -> Json:
        echo = self._echoes[delta.index // self._generation.choices]
        logprobs = None
        if self._shown.logprobs is not None:
            scored = self._scored(delta)
            logprobs = {
                "tokens": [self._token_text(entry.token) for entry in scored],
                "token_logprobs": [entry.logprob and entry.logprob.value for entry in scored],
                "top_logprobs": [self._alternatives(entry) for entry in scored],
                "text_offset": [e.offset + (0 if e.in_prompt else len(echo)) for e in scored],
            }
        text = delta.text if delta.index in self._begun else echo + delta.text
        return {
            "index": delta.index,
            "text": text,
            "logprobs": logprobs,
            "finish_reason": delta.finish,
            **self._token_ids(delta),
            **self._of_prompt(delta),
        }
