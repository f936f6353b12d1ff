"""Replies in the shape of llama-server's /completion."""

from bellpull.gateway.errors import ApiError
from bellpull.gateway.http.error_bodies import error_body
from bellpull.gateway.http.writers import Json, data_event, encoded, timings, token_entry
from bellpull.gateway.request import Piece, Reply


class LlamaShape:
    def __init__(self, reply: Reply, settings: Json, lists_tokens: bool) -> None:
        self._reply = reply
        self._tokenizer = reply.ask.model.language.tokenizer
        self._settings = encoded(settings)
        self._lists_tokens = lists_tokens

    def _entry(self, token: int, logprob: float) -> Json:
        return {"id": token, **token_entry(self._tokenizer, token, logprob)}

    def _text(self, piece: Piece) -> Json:
        tokens = piece.tokens if self._lists_tokens else []
        body = {"index": piece.index, "content": piece.text, "tokens": tokens, "stop": False}
        if self._reply.ask.sampling.logprobs is not None:
            body["completion_probabilities"] = [
                encoded(
                    {
                        **self._entry(entry.token, entry.logprob.value),
                        "top_logprobs": [self._entry(*other) for other in entry.logprob.top],
                    }
                )
                for entry in piece.scored
                if entry.logprob
            ]
        return body

    def _ending(self, piece: Piece) -> Json:
        model, totals = self._reply.ask.model, self._reply.totals(piece.index)
        is_cut = piece.finish == "length"
        return {
            "stop": True,
            "stop_type": "word" if piece.stop else "limit" if is_cut else "eos",
            "stopping_word": piece.stop,
            "truncated": is_cut and totals.prompt_tokens + totals.tokens >= model.longest,
            "model": model.name,
            "generation_settings": self._settings,
            "tokens_predicted": totals.tokens,
            "tokens_evaluated": totals.prompt_tokens,
            "tokens_cached": totals.cached_tokens,
            "timings": timings(totals),
        }

    def whole(self, pieces: list[Piece]) -> Json | list[Json]:
        results = [self._text(piece) | self._ending(piece) for piece in pieces]
        return results if len(results) > 1 else results[0]

    def events(self, pieces: list[Piece], is_last: bool) -> bytes:
        """Some clients do not read the text of the event that ends a reply, so it has none."""
        events = []
        for piece in pieces:
            if piece.text or piece.tokens:
                events.append(self._text(piece))
            if piece.finish:
                events.append(self._text(Piece(piece.index)) | self._ending(piece))
        return b"".join(map(data_event, events))

    def error_event(self, error: ApiError) -> bytes:
        return data_event(error_body(error))
