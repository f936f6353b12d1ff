"""Anthropic's Messages API."""

from typing import Annotated, Any, ClassVar, Literal

from fastapi import APIRouter, Request, Response
from pydantic import BeforeValidator, Field

from bellpull.gateway.errors import bad_request
from bellpull.gateway.http.anthropic.writer import MessageShape
from bellpull.gateway.http.body import Fields, Items
from bellpull.gateway.http.chat_fields import (
    MAX_MESSAGES,
    MAX_TOOLS,
    Chatting,
    Content,
    Function,
    choice_of,
    tool_call,
    turn,
    unknown_part,
)
from bellpull.gateway.http.exchange import Exchange, Translated
from bellpull.gateway.http.generation import (
    UNSUPPORTED,
    Neutral,
    off,
    read_generation,
    wanted_by_format,
)
from bellpull.gateway.output.markup.base import Message
from bellpull.gateway.prompt.chat import Choice, count_tokens
from bellpull.gateway.prompt.grammars.compile import Wanted
from bellpull.gateway.prompt.images.sources import Picture
from bellpull.gateway.service import Gateway

# It changes with every request, so no prefix would ever be found in the cache.
_BILLING = "x-anthropic-billing-header"


def _as_blocks(given: Any) -> Any:
    if isinstance(given, dict):
        return [given]
    return [{"text": given}] if isinstance(given, str) else given


Blocks = Annotated[Items["_Block"], BeforeValidator(_as_blocks)]


class _Source(Fields):
    type: str = ""
    data: str = ""
    url: str = ""


class _Block(Fields):
    type: str = "text"
    text: str = ""
    thinking: str = ""
    source: _Source | str = ""
    id: str = ""
    name: str = ""
    input: Any = Field(default={})
    tool_use_id: str = ""
    tool_name: str = ""
    content: Blocks = Field(default=[])
    is_error: bool = False

    def part(self) -> str | Picture:
        if self.type in ("text", "tool_reference"):
            return self.text or self.tool_name
        if isinstance(source := self.source, _Source):
            if self.type == "image":
                return Picture(source.url or f"data:;base64,{source.data}")
            if self.type == "document" and source.type == "text":
                return source.data
        raise unknown_part(self.type, "messages")

    def result(self) -> Message:
        content: Content = [block.part() for block in self.content]
        flagged: Content = ["Error:", *content] if self.is_error else content
        return turn("tool", flagged, tool_call_id=self.tool_use_id)


class _Message(Fields):
    role: Literal["user", "assistant", "system"]
    content: Blocks = Field(default=[])

    def turns(self) -> list[Message]:
        def of(kind: str) -> list[_Block]:
            return [block for block in self.content if block.type == kind]

        # With them go the blocks of Anthropic's own tools, from a session that began there.
        apart = ("thinking", "tool_use", "tool_result")
        content = [block.part() for block in self.content if not block.type.endswith(apart)]
        calls = [tool_call(block.id, block.name, block.input) for block in of("tool_use")]
        reasoning = "\n".join(block.thinking for block in of("thinking"))
        results = [block.result() for block in of("tool_result")]
        own = turn(self.role, content, tool_calls=calls, reasoning_content=reasoning)
        return [*results, own] if content or not results else results


class _Tool(Function):
    type: str = "custom"


class _ToolChoice(Fields):
    type: str = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class _Thinking(Fields):
    type: str = ""


class _OutputConfig(Fields):
    effort: str = ""
    format: dict[str, Any] = Field(default={})


class Messages(Chatting):
    unsupported: ClassVar[Neutral] = {**UNSUPPORTED, **off("mcp_servers", "container")}

    n: Literal[1] = 1
    messages: Items[_Message] = Field(min_length=1, max_length=MAX_MESSAGES)
    system: Blocks = Field(default=[])
    tools: Items[_Tool] = Field([], max_length=MAX_TOOLS)
    tool_choice: _ToolChoice = _ToolChoice()
    thinking: _Thinking = _Thinking()
    output_config: _OutputConfig = _OutputConfig()
    output_format: dict[str, Any] = Field(default={})

    def turns(self) -> list[Message]:
        system = [block.part() for block in self.system if not block.text.startswith(_BILLING)]
        opening = [turn("system", system)] if any(system) else []
        return opening + [turn for message in self.messages for turn in message.turns()]

    def offered(self) -> tuple[list[Function], Choice, bool]:
        given = self.tool_choice
        choice = choice_of("any", [given.name]) if given.type == "tool" else choice_of(given.type)
        # Tools with a type are Anthropic's own, and come with no schema.
        functions: list[Function] = [tool for tool in self.tools if tool.type == "custom"]
        if self.tools and not functions:
            message = "none of the `tools` is the client's own; give each an `input_schema`"
            raise bad_request(message, "tools")
        return functions, choice, not given.disable_parallel_tool_use

    def effort(self) -> str:
        if self.thinking.type == "disabled":
            return "none"
        if self.thinking.type:
            level = self.output_config.effort
            return level if level in ("low", "medium", "high") else "on"
        return super().effort() or "none"

    def own_format(self) -> Wanted | None:
        given = self.output_config.format or self.output_format
        return wanted_by_format(given, "output_config.format") or super().own_format()


async def _messages(gateway: Gateway, request: Request) -> Translated:
    body, model = await read_generation(gateway, request, Messages)
    return Translated(await body.chat_ask(gateway, model), body.stream, MessageShape)


def routes(gateway: Gateway) -> APIRouter:
    router = APIRouter()

    @router.post("/messages")
    async def messages() -> Response:
        return Exchange(gateway, "chat", "msg_", _messages)

    @router.post("/messages/count_tokens")
    async def count(request: Request) -> dict[str, int]:
        body, model = await read_generation(gateway, request, Messages)
        return {"input_tokens": await count_tokens(gateway, model, await body.read_conversation())}

    return router
