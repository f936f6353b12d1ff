"""Replies for Ollama's /api/chat and /api/generate. A stream is lines of JSON."""

import asyncio
from abc import abstractmethod
from datetime import UTC, datetime

import msgspec

from bellpull.gateway.errors import ApiError
from bellpull.gateway.http.chat_body import tool_call
from bellpull.gateway.http.errors import new_id
from bellpull.gateway.http.writers import Json, ReplyWriter
from bellpull.gateway.limits.context import request_context
from bellpull.gateway.output.processor import Delta
from bellpull.gateway.request import RequestState


def timestamp(seconds: float | None = None) -> str:
    time = datetime.now(UTC) if seconds is None else datetime.fromtimestamp(seconds, UTC)
    return time.isoformat().replace("+00:00", "Z")


def nanoseconds(seconds: float) -> int:
    return round(seconds * 1e9)


def _line(body: Json) -> bytes:
    return msgspec.json.encode(body) + b"\n"


class OllamaWriter(ReplyWriter):
    stream_type = "application/x-ndjson"

    def __init__(self, state: RequestState) -> None:
        super().__init__(state)
        self._now = asyncio.get_running_loop().time
        self._load_s = request_context().model_wait_s
        self._calls: list[list[str]] = []  # names and arguments, which go out only once complete

    @abstractmethod
    def _text(self, content: str, reasoning: str, calls: list[Json]) -> Json: ...

    def _piece(self, delta: Delta) -> Json:
        texts = {"content": "", "reasoning": ""}
        for kind, text in delta.chat_parts():
            if kind == "call":
                self._calls.append([text, ""])
            elif kind == "arguments":
                self._calls[-1][1] += text
            else:
                texts[kind] += text
        calls = []
        # A call that the limit on tokens has cut short must not be run.
        complete = self._calls[: -1 if delta.finish == "length" else None] if delta.finish else []
        for index, (name, arguments) in enumerate(complete):
            call = tool_call(new_id("call_"), name, arguments)
            calls.append({"id": call["id"], "function": {"index": index, **call["function"]}})
        body = {"model": self._generation.model, "created_at": timestamp(), "done": False}
        if scored := [s for s in delta.scored if s.logprob and not s.is_end]:
            body["logprobs"] = [
                self._logprob_entry(s.token, s.logprob) for s in scored if s.logprob
            ]
        return body | self._text(texts["content"], texts["reasoning"], calls)

    def _ending(self, delta: Delta) -> Json:
        totals = self._state.totals()
        return {
            "done": True,
            "done_reason": "length" if delta.finish == "length" else "stop",
            "total_duration": nanoseconds(self._now() - self._state.origin.arrived),
            "load_duration": nanoseconds(self._load_s),
            "prompt_eval_count": totals.prompt_tokens,
            "prompt_eval_duration": nanoseconds(totals.prompt_ms / 1e3),
            "eval_count": totals.tokens,
            "eval_duration": nanoseconds(totals.predicted_ms / 1e3),
        }

    def whole(self, deltas: list[Delta]) -> Json:
        return self._piece(deltas[0]) | self._ending(deltas[0])

    def events(self, deltas: list[Delta], is_last: bool) -> bytes:
        """Some clients do not read the text of the line that ends a reply, so it has none."""
        lines = [self._piece(delta) for delta in deltas]
        if is_last:
            lines.append(self._piece(Delta(0)) | self._ending(deltas[-1]))
        return b"".join(map(_line, lines))

    def comment(self, text: str) -> bytes:
        return _line(self._piece(Delta(0)))

    def error_event(self, error: ApiError) -> bytes:
        return _line({"error": error.message})


class OllamaChatWriter(OllamaWriter):
    def _text(self, content: str, reasoning: str, calls: list[Json]) -> Json:
        more = {"thinking": reasoning, "tool_calls": calls}
        given = {name: value for name, value in more.items() if value}
        return {"message": {"role": "assistant", "content": content, **given}}


class OllamaGenerateWriter(OllamaWriter):
    def _text(self, content: str, reasoning: str, calls: list[Json]) -> Json:
        return {"response": content, "thinking": reasoning} if reasoning else {"response": content}
