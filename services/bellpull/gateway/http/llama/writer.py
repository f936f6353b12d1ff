"""Replies for llama-server's /completion and /completions."""

import contextlib
from collections import Counter
from functools import reduce
from itertools import pairwise
from operator import getitem

from bellpull.gateway.http.openai.writers import CompletionWriter
from bellpull.gateway.http.writers import Json, ReplyWriter, data_event, encoded, timings
from bellpull.gateway.output.processor import Delta
from bellpull.gateway.request import RequestState


class LlamaWriter(ReplyWriter):
    def __init__(
        self, state: RequestState, settings: Json, lists_tokens: bool, paths: list[str]
    ) -> None:
        super().__init__(state)
        self._settings = settings if paths else encoded(settings)
        self._paths = paths
        self._lists_tokens = lists_tokens
        self._with_new_line: set[int] = set()  # the choices whose text has had one
        self._sent_characters: Counter[int] = Counter()  # by choice

    def _token_entry(self, token: int, logprob: float) -> Json:
        return {"id": token, **super()._token_entry(token, logprob)}

    def _text(self, delta: Delta) -> Json:
        if "\n" in delta.text:
            self._with_new_line.add(delta.index)
        tokens = delta.tokens if self._lists_tokens else []
        body = {"index": delta.index, "content": delta.text, "tokens": tokens, "stop": False}
        if self._generation.sampling.logprobs is not None:
            body["completion_probabilities"] = [
                self._logprob_entry(s.token, s.logprob) for s in delta.scored if s.logprob
            ]
        return body

    def _ending(self, delta: Delta) -> Json:
        generation, totals = self._generation, self._state.totals(delta.index)
        is_cut = delta.finish == "length"
        return {
            "stop": True,
            "stop_type": "word" if delta.stop else "limit" if is_cut else "eos",
            "stopping_word": delta.stop,
            "has_new_line": delta.index in self._with_new_line,
            "truncated": is_cut and totals.prompt_tokens + totals.tokens >= generation.longest,
            "model": generation.model,
            "generation_settings": self._settings,
            "tokens_predicted": totals.tokens,
            "tokens_evaluated": totals.prompt_tokens,
            "tokens_cached": totals.cached_tokens,
            "timings": timings(totals),
        }

    def _picked(self, body: Json) -> Json:
        """Only the `response_fields`, if any are given, each under its path: timings/prompt_n."""
        picked = {}
        for path in self._paths:
            with contextlib.suppress(KeyError, TypeError):
                picked[path] = reduce(getitem, path.split("/"), body)
        return picked if self._paths else body

    def whole(self, deltas: list[Delta]) -> Json | list[Json]:
        results = [self._picked(self._text(delta) | self._ending(delta)) for delta in deltas]
        return results if len(results) > 1 else results[0]

    def _by_token(self, delta: Delta) -> list[Delta]:
        """With `n_probs`, clients pair each event's text with its one token's probabilities."""
        sent = self._sent_characters[delta.index]
        self._sent_characters[delta.index] += len(delta.text)
        if len(delta.scored) < 2:
            return [delta]
        cuts = [0, *(max(0, scored.offset - sent) for scored in delta.scored[1:]), None]
        return [
            Delta(delta.index, delta.text[start:end], scored=[scored], tokens=[scored.token])
            for scored, (start, end) in zip(delta.scored, pairwise(cuts), strict=True)
        ]

    def events(self, deltas: list[Delta], is_last: bool) -> bytes:
        """Some clients do not read the text of the event that ends a reply, so it has none."""
        events: list[Json] = []
        for delta in deltas:
            if delta.text or delta.tokens:
                events += map(self._text, self._by_token(delta))
            if delta.finish:
                events.append(self._picked(self._text(Delta(delta.index)) | self._ending(delta)))
        return b"".join(map(data_event, events))


class TwoDialectWriter(CompletionWriter):
    """OpenAI's reply, with the text and its end also where llama-server's clients read them."""

    def _envelope(self, kind: str, choices: list[Json]) -> Json:
        body = super()._envelope(kind, choices)
        if not choices:
            return body
        first = choices[0]
        is_end = first["finish_reason"] is not None
        return {**body, "index": first["index"], "content": first["text"], "stop": is_end}
