"""Replies for Anthropic's Messages API."""

from bellpull.gateway.errors import ApiError
from bellpull.gateway.http.errors import anthropic_error, new_id
from bellpull.gateway.http.writers import Json, ReplyWriter, named_event
from bellpull.gateway.output.markup.parts import Kind, Part, partial_object
from bellpull.gateway.output.processor import Delta
from bellpull.gateway.request import RequestState

# Claude Code takes ten minutes of nothing but pings for a stall, and a long prompt can take more.
PINGS_BETWEEN_EVENTS = 12

_DELTAS = {
    "content": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "arguments": ("input_json_delta", "partial_json"),
}


def _block(kind: Kind, text: str) -> Json:
    if kind == "call":
        return {"type": "tool_use", "id": new_id("toolu_"), "name": text, "input": {}}
    if kind == "reasoning":
        return {"type": "thinking", "thinking": text, "signature": ""}
    return {"type": "text", "text": text}


def _ending(delta: Delta) -> Json:
    usual = {"length": "max_tokens", "tool_calls": "tool_use"}.get(str(delta.finish), "end_turn")
    reason = "stop_sequence" if delta.stop else usual
    return {"stop_reason": reason, "stop_sequence": delta.stop or None}


class MessagesWriter(ReplyWriter):
    def __init__(self, state: RequestState) -> None:
        super().__init__(state)
        self._has_begun = False
        self._pings = 0  # in a row
        self._index = -1  # of the block that is open
        self._kind: Kind | None = None

    def _usage(self) -> Json:
        totals = self._state.totals()
        return {
            "input_tokens": totals.prompt_tokens - totals.cached_tokens,
            "cache_read_input_tokens": totals.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": totals.tokens,
        }

    def _message(self, content: list[Json]) -> Json:
        return {
            "id": self._state.origin.id,
            "type": "message",
            "role": "assistant",
            "model": self._generation.model,
            "content": content,
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._usage(),
        }

    def whole(self, deltas: list[Delta]) -> Json:
        blocks: list[Json] = []
        for kind, text in deltas[0].chat_parts():
            if kind == "arguments":
                blocks[-1]["input"] = partial_object(text)
            else:
                blocks.append(_block(kind, text))
        return self._message(blocks) | _ending(deltas[0])

    def _close(self) -> bytes:
        return named_event("content_block_stop", index=self._index) if self._kind else b""

    def _add(self, part: Part) -> bytes:
        events = b""
        if part.kind == "call" or part.kind not in (self._kind, "arguments"):
            events = self._close()
            self._index, self._kind = self._index + 1, part.kind
            block = _block(part.kind, part.text if part.kind == "call" else "")
            events += named_event("content_block_start", index=self._index, content_block=block)
        if part.kind != "call":
            kind, key = _DELTAS[part.kind]
            change = {"type": kind, key: part.text}
            events += named_event("content_block_delta", index=self._index, delta=change)
        return events

    def events(self, deltas: list[Delta], is_last: bool) -> bytes:
        events = []
        if not self._has_begun:
            self._has_begun = True
            events.append(named_event("message_start", message=self._message([])))
        events += [self._add(part) for delta in deltas for part in delta.chat_parts()]
        if is_last:
            ending = named_event("message_delta", delta=_ending(deltas[0]), usage=self._usage())
            events += [self._close(), ending, named_event("message_stop")]
        self._pings = 0 if events else self._pings + 1
        return b"".join(events) or self._keep_alive()

    def _keep_alive(self) -> bytes:
        if self._pings % PINGS_BETWEEN_EVENTS:
            return named_event("ping")
        no_change = {"stop_reason": None, "stop_sequence": None}
        usage = {"output_tokens": self._state.totals().tokens}
        return named_event("message_delta", delta=no_change, usage=usage)

    def error_event(self, error: ApiError) -> bytes:
        return named_event("error", error=anthropic_error(error))
