"""Replies for OpenAI's Responses API."""

import time
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from bellpull.gateway.errors import ApiError
from bellpull.gateway.http.errors import new_id
from bellpull.gateway.http.openai.responses_tools import Callee, custom_input
from bellpull.gateway.http.writers import Json, ReplyWriter, named_event
from bellpull.gateway.output.markup.parts import Kind, Part, partial_object
from bellpull.gateway.output.processor import Delta
from bellpull.gateway.request import RequestState

# For each kind of item: the prefix of its id, and the name of its text's events.
_NAMES = {
    "content": ("msg_", "output_text"),
    "reasoning": ("rs_", "reasoning_text"),
    "call": ("fc_", "function_call_arguments"),
}


def _call(callee: Callee, arguments: str) -> Json:
    if callee.kind == "tool_search":
        query = partial_object(arguments)
        return {"type": "tool_search_call", "execution": "client", "arguments": query}
    names = {"name": callee.name} | ({"namespace": callee.namespace} if callee.namespace else {})
    if callee.kind == "custom":
        return {"type": "custom_tool_call", **names, "input": custom_input(arguments)}
    return {"type": "function_call", **names, "arguments": arguments}


def _failure(error: ApiError) -> Json:
    usual = "server_error" if error.status >= 500 else "invalid_prompt"
    code = error.code if error.code == "context_length_exceeded" else usual
    return {"status": "failed", "error": {"code": code, "message": error.message}}


def overflow_events(request_id: str, model: str, error: ApiError) -> bytes:
    """The stream for a prompt that is too long. Codex compacts on this, and gives up on a 400."""
    response: Json = {"id": request_id, "object": "response", "created_at": int(time.time())}
    response |= {"model": model, "status": "in_progress", "output": [], "tools": []}
    response |= {"tool_choice": "auto", "parallel_tool_calls": True}
    created = named_event("response.created", sequence_number=0, response=response)
    failed = response | _failure(error)
    return created + named_event("response.failed", sequence_number=1, response=failed)


@dataclass
class _OutputItem:
    kind: Kind
    id: str
    callee: Callee | None  # of a call
    status: str = "in_progress"
    texts: list[str] = field(default_factory=list)

    def part(self) -> Json:
        part = {"type": _NAMES[self.kind][1], "text": "".join(self.texts)}
        return {**part, "annotations": [], "logprobs": []} if self.kind == "content" else part

    def as_json(self) -> Json:
        item = {"id": self.id, "status": self.status}
        if self.callee:
            call_id = self.id.replace("fc_", "call_")
            return {**item, "call_id": call_id, **_call(self.callee, "".join(self.texts))}
        content = [self.part()] if self.texts else []
        if self.kind == "reasoning":
            return {**item, "type": "reasoning", "summary": [], "content": content}
        return {**item, "type": "message", "role": "assistant", "content": content}


class ResponsesWriter(ReplyWriter):
    def __init__(self, state: RequestState, echoed: Json, callees: dict[str, Callee]) -> None:
        super().__init__(state)
        self._callees = callees
        self._echoed = echoed
        self._items: list[_OutputItem] = []
        self._numbers = count()
        self._events: list[bytes] = []  # not yet written
        for kind in ("created", "in_progress"):
            self._emit(kind, response=self._response("in_progress"))

    def _response(self, status: str) -> Json:
        totals, cut = self._state.totals(), {"reason": "max_output_tokens"}
        usage = {
            "input_tokens": totals.prompt_tokens,
            "input_tokens_details": {
                "cached_tokens": totals.cached_tokens,
                "cache_write_tokens": 0,
            },
            "output_tokens": totals.tokens,
            "output_tokens_details": {"reasoning_tokens": totals.reasoning_tokens},
            "total_tokens": totals.prompt_tokens + totals.tokens,
        }
        return {
            **self._echoed,
            "id": self._state.origin.id,
            "object": "response",
            "created_at": self._created,
            "model": self._generation.model,
            "status": status,
            "error": None,
            "incomplete_details": cut if status == "incomplete" else None,
            "output": [item.as_json() for item in self._items],
            "store": False,
            "usage": None if status == "in_progress" else usage,
        }

    def _emit(self, kind: str, **fields: Any) -> None:
        number = next(self._numbers)
        self._events.append(named_event(f"response.{kind}", sequence_number=number, **fields))

    def _emit_for_item(self, kind: str, **fields: Any) -> None:
        item = self._items[-1]
        if item.kind != "call":
            fields["content_index"] = 0
        if kind.startswith("output_text"):
            fields["logprobs"] = []
        self._emit(kind, item_id=item.id, output_index=len(self._items) - 1, **fields)

    def _close(self, status: str = "completed") -> None:
        if not self._items:
            return
        item = self._items[-1]
        item.status, text = status, "".join(item.texts)
        if item.callee is None:
            self._emit_for_item(f"{_NAMES[item.kind][1]}.done", text=text)
            self._emit_for_item("content_part.done", part=item.part())
        elif item.callee.kind == "function":
            name = item.callee.name
            self._emit_for_item("function_call_arguments.done", name=name, arguments=text)
        elif item.callee.kind == "custom":  # its text is known only once the JSON is whole
            given = custom_input(text)
            self._emit_for_item("custom_tool_call_input.delta", delta=given)
            self._emit_for_item("custom_tool_call_input.done", input=given)
        self._emit("output_item.done", output_index=len(self._items) - 1, item=item.as_json())

    def _add(self, part: Part) -> None:
        open_kind = self._items[-1].kind if self._items else None
        if part.kind == "call" or part.kind not in (open_kind, "arguments"):
            self._close()
            is_call = part.kind == "call"
            callee = self._callees.get(part.text, Callee(part.text)) if is_call else None
            self._items.append(item := _OutputItem(part.kind, new_id(_NAMES[part.kind][0]), callee))
            self._emit("output_item.added", output_index=len(self._items) - 1, item=item.as_json())
            if is_call:
                return
            self._emit_for_item("content_part.added", part=item.part())
        (item := self._items[-1]).texts.append(part.text)
        if item.callee is None or item.callee.kind == "function":
            self._emit_for_item(f"{_NAMES[item.kind][1]}.delta", delta=part.text)

    def _take(self, deltas: list[Delta]) -> str:
        """Returns the response's status."""
        for part in (part for delta in deltas for part in delta.chat_parts()):
            self._add(part)
        if not deltas or not deltas[0].finish:
            return "in_progress"
        status = "incomplete" if deltas[0].finish == "length" else "completed"
        self._close(status)
        return status

    def _written(self) -> bytes:
        events, self._events = self._events, []
        return b"".join(events)

    def whole(self, deltas: list[Delta]) -> Json:
        return self._response(self._take(deltas))

    def events(self, deltas: list[Delta], is_last: bool) -> bytes:
        status = self._take(deltas)
        # A waiting stream repeats `in_progress`, because Codex's idle timer ignores comments.
        if is_last or not deltas:
            self._emit(status, response=self._response(status))
        return self._written()

    def error_event(self, error: ApiError) -> bytes:
        self._emit("failed", response=self._response("failed") | _failure(error))
        return self._written()
