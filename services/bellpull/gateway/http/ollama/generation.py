"""The fields of Ollama's /api/chat and /api/generate."""

import re
from abc import abstractmethod
from itertools import count
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Request
from pydantic import Field, model_validator

from bellpull.gateway.errors import bad_request, quoted
from bellpull.gateway.http.body import Fields, Items
from bellpull.gateway.http.chat_body import (
    MAX_MESSAGES,
    MAX_TOOLS,
    ROLE,
    ChatBody,
    Content,
    Function,
    tool_call,
    turn,
)
from bellpull.gateway.http.generate import add_generation_route
from bellpull.gateway.http.generation_body import MAX_TOP_LOGPROBS, Prepared, neutral
from bellpull.gateway.http.model_wait import model_for
from bellpull.gateway.http.models import unload
from bellpull.gateway.http.ollama.writer import OllamaChatWriter, OllamaGenerateWriter, timestamp
from bellpull.gateway.http.openai.routes import ChatTool, ToolCall
from bellpull.gateway.http.openapi import shape
from bellpull.gateway.http.samplers import LLAMA_ORDER, Share
from bellpull.gateway.http.writers import Json
from bellpull.gateway.limits.offload import on_body
from bellpull.gateway.output.markup.base import Message
from bellpull.gateway.prompt.grammars.compile import GrammarSource
from bellpull.gateway.prompt.images.sources import ImageSource
from bellpull.gateway.prompt.infill import infill_markers, infill_prompt
from bellpull.gateway.prompt.model import ServedModel
from bellpull.gateway.prompt.tokens import encode
from bellpull.gateway.service import Gateway
from bellpull_schemas.sampling import SamplerName

_ZERO = re.compile(r"0+(\.0*)?(ms|s|m|h)?")  # as a duration


class OllamaBody(ChatBody):
    """It has Ollama's defaults. Options that size or place a model, like num_ctx, do nothing."""

    id_prefix = "ollama-"

    n: Literal[1] = 1
    stream: bool = True
    options: dict[str, Any] = Field(default={})
    format: Annotated[Any, shape(Literal["", "json"] | dict[str, Any])] = ""
    think: bool | Literal["low", "medium", "high", "max"] | None = None
    keep_alive: float | str | None = None
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)
    temperature: float = Field(0.8, ge=0, le=100)
    top_k: int = Field(40, ge=-1)
    top_p: Share = 0.9
    repeat_penalty: float = Field(1.1, ge=0.01, le=100)
    samplers: Items[SamplerName] = Field(LLAMA_ORDER, max_length=2 * len(LLAMA_ORDER))

    @model_validator(mode="before")
    @classmethod
    def _with_options(cls, given: Any) -> Any:
        if not isinstance(given, dict) or not isinstance(options := given.get("options"), dict):
            return given
        options = {name: value for name, value in options.items() if value is not None}
        if (most := options.pop("num_predict", None)) is not None:
            options["max_tokens"] = -1 if isinstance(most, int | float) and most <= 0 else most
        return options | given

    @property
    def alternatives(self) -> int | None:
        return self.top_logprobs if self.logprobs or self.top_logprobs else None

    @abstractmethod
    def without_text(self) -> Json | None:
        """The text fields of an empty reply, if the request has nothing to answer."""

    async def answer_without_text(self, gateway: Gateway, request: Request) -> Json | None:
        """Such a request loads its model, or with a `keep_alive` of 0 unloads it."""
        if (empty := self.without_text()) is None:
            return None
        name = gateway.catalog.choose(self.model).name
        if is_leaving := _ZERO.fullmatch(str(self.keep_alive)):
            unload(gateway, self.model)
        else:
            await model_for(gateway, request, self.model)
        ending = {"done": True, "done_reason": "unload" if is_leaving else "load"}
        return {"model": name, "created_at": timestamp(), **empty, **ending}

    def effort(self) -> str:
        if isinstance(self.think, bool):
            return "on" if self.think else "none"
        return "high" if self.think == "max" else self.think or super().effort()

    def format_grammar(self) -> GrammarSource | None:
        if self.format == "":
            return super().format_grammar()
        if self.format != "json" and not isinstance(self.format, dict):
            raise bad_request(
                f'`format` is {quoted(self.format)}; send "json" or a schema', "format"
            )
        schema = (
            self.format if isinstance(self.format, dict) and self.format else {"type": "object"}
        )
        return GrammarSource("schema", schema, "format")


class OllamaMessage(Fields):
    role: str = Field(pattern=ROLE)
    content: str = ""
    thinking: str = ""
    images: Items[str] = Field([])
    tool_calls: Items[ToolCall] = Field([], max_length=MAX_TOOLS)
    tool_name: str = ""
    tool_call_id: str = ""


class OllamaChatBody(OllamaBody):
    messages: Items[OllamaMessage] = Field([], max_length=MAX_MESSAGES)
    tools: Items[ChatTool] = Field([], max_length=MAX_TOOLS)

    def without_text(self) -> Json | None:
        return None if self.messages else {"message": {"role": "assistant", "content": ""}}

    def turns(self) -> list[Message]:
        """Calls need not have ids. A result is then for the first open call of its tool."""
        turns, ids = [], (f"call{number:05}" for number in count())
        unanswered: dict[str, str] = {}  # the tools' names, by call
        for message in self.messages:
            answered = message.tool_call_id
            calls = [
                tool_call(call.id or next(ids), call.function.name, call.function.arguments)
                for call in message.tool_calls
            ]
            if calls:
                unanswered = {call["id"]: call["function"]["name"] for call in calls}
            if message.role == "tool":
                own = (c for c, name in unanswered.items() if message.tool_name in ("", name))
                unanswered.pop(answered := answered or next(own, ""), None)
            content: Content = [*map(ImageSource, message.images), message.content]
            more = {"tool_calls": calls, "tool_call_id": answered, "name": message.tool_name}
            turns.append(turn(message.role, content, reasoning_content=message.thinking, **more))
        return turns

    def functions(self) -> list[Function]:
        return [tool.function for tool in self.tools]

    async def prepare(self, gateway: Gateway, model: ServedModel) -> Prepared:
        return await self.to_chat_request(gateway, model, self.alternatives), OllamaChatWriter


class OllamaGenerateBody(OllamaBody):
    operation = "text_completion"
    unsupported = (
        ChatBody.unsupported
        | neutral("context")
        | neutral("template", lambda t: t in ("", "{{ .Prompt }}"))
    )

    prompt: str = ""
    suffix: str = ""
    system: str = ""
    images: Items[str] = Field([])
    raw: bool = False

    def without_text(self) -> Json | None:
        return None if self.prompt or self.suffix or self.images else {"response": ""}

    def turns(self) -> list[Message]:
        opening = [turn("system", [self.system])] if self.system else []
        return [*opening, turn("user", [*map(ImageSource, self.images), self.prompt])]

    def functions(self) -> list[Function]:
        return []

    async def prepare(self, gateway: Gateway, model: ServedModel) -> Prepared:
        is_raw = self.raw or (self.model_extra or {}).get("template") or not model.card.has_template
        if not (is_raw or self.suffix):
            return await self.to_chat_request(
                gateway, model, self.alternatives
            ), OllamaGenerateWriter
        if self.images:
            raise bad_request("images need a chat template; leave `raw` and `suffix` out", "images")
        ends: list[int] = []
        if self.suffix:
            markers, code = infill_markers(model, "suffix"), (self.prompt, self.suffix, "")
            prompt, ends = await on_body(lambda: infill_prompt(model, markers, code)), markers.ends
        else:
            prompt = await on_body(lambda: encode(model, [self.prompt]))
        generation = await self.to_request(model, [prompt], self.alternatives, stop_tokens=ends)
        return generation, OllamaGenerateWriter


def add_routes(router: APIRouter, gateway: Gateway) -> None:
    add_generation_route(router, "/api/chat", gateway, OllamaChatBody)
    add_generation_route(router, "/api/generate", gateway, OllamaGenerateBody)
