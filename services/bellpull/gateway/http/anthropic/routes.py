"""The routes and the fields of /v1/messages."""

from typing import Annotated, Any, Literal

from fastapi import APIRouter, Request
from pydantic import BeforeValidator, Field

from bellpull.gateway.errors import bad_request
from bellpull.gateway.http.anthropic.writer import MessagesWriter
from bellpull.gateway.http.body import Fields, Items
from bellpull.gateway.http.chat_body import (
    MAX_MESSAGES,
    MAX_TOOLS,
    ChatBody,
    Content,
    Function,
    tool_call,
    tool_choice_of,
    turn,
    unknown_part,
)
from bellpull.gateway.http.generate import generation_endpoint
from bellpull.gateway.http.generation_body import Prepared, grammar_of_format, neutral
from bellpull.gateway.output.markup.base import Message
from bellpull.gateway.prompt.chat import ToolChoice
from bellpull.gateway.prompt.grammars.compile import GrammarSource
from bellpull.gateway.prompt.images.sources import ImageSource
from bellpull.gateway.prompt.model import ServedModel
from bellpull.gateway.service import Gateway

# A system block that starts so is dropped: it differs in each request, and would defeat the cache.
_BILLING = "x-anthropic-billing-header"


def _as_blocks(given: Any) -> Any:
    if isinstance(given, dict):
        return [given]
    return [{"text": given}] if isinstance(given, str) else given


Blocks = Annotated[Items["_ContentBlock"], BeforeValidator(_as_blocks)]


class _Source(Fields):
    type: str = ""
    data: str = ""
    url: str = ""


class _ContentBlock(Fields):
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

    def part(self) -> str | ImageSource:
        if self.type in ("text", "tool_reference"):
            return self.text or self.tool_name
        if isinstance(source := self.source, _Source):
            if self.type == "image":
                return ImageSource(source.url or f"data:;base64,{source.data}")
            if self.type == "document" and source.type == "text":
                return source.data
        raise unknown_part(self.type, "messages")

    def result(self) -> Message:
        content: Content = [block.part() for block in self.content]
        flagged: Content = ["Error:", *content] if self.is_error else content
        return turn("tool", flagged, tool_call_id=self.tool_use_id)


class _AnthropicMessage(Fields):
    role: Literal["user", "assistant", "system"]
    content: Blocks = Field(default=[])

    def turns(self) -> list[Message]:
        def of(kind: str) -> list[_ContentBlock]:
            return [block for block in self.content if block.type == kind]

        # These endings also match the blocks of Anthropic's server-side tools, which are dropped.
        apart = ("thinking", "tool_use", "tool_result")
        content = [block.part() for block in self.content if not block.type.endswith(apart)]
        calls = [tool_call(block.id, block.name, block.input) for block in of("tool_use")]
        reasoning = "\n".join(block.thinking for block in of("thinking"))
        results = [block.result() for block in of("tool_result")]
        own = turn(self.role, content, tool_calls=calls, reasoning_content=reasoning)
        return [*results, own] if content or not results else results


class _AnthropicTool(Function):
    type: str = "custom"


class _AnthropicToolChoice(Fields):
    type: str = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class _ThinkingConfig(Fields):
    type: str = ""


class _OutputConfig(Fields):
    effort: str = ""
    format: dict[str, Any] = Field(default={})


class MessagesBody(ChatBody):
    id_prefix = "msg_"
    unsupported = ChatBody.unsupported | neutral("mcp_servers container")

    n: Literal[1] = 1
    messages: Items[_AnthropicMessage] = Field(min_length=1, max_length=MAX_MESSAGES)
    system: Blocks = Field(default=[])
    tools: Items[_AnthropicTool] = Field([], max_length=MAX_TOOLS)
    tool_choice: _AnthropicToolChoice = _AnthropicToolChoice()
    thinking: _ThinkingConfig = _ThinkingConfig()
    output_config: _OutputConfig = _OutputConfig()
    output_format: dict[str, Any] = Field(default={})

    def turns(self) -> list[Message]:
        system = [block.part() for block in self.system if not block.text.startswith(_BILLING)]
        opening = [turn("system", system)] if any(system) else []
        return opening + [turn for message in self.messages for turn in message.turns()]

    def functions(self) -> list[_AnthropicTool]:
        # Tools with a type are Anthropic's own, and come with no schema.
        functions = [tool for tool in self.tools if tool.type == "custom"]
        if self.tools and not functions:
            message = "none of the `tools` is the client's own; give each an `input_schema`"
            raise bad_request(message, "tools")
        return functions

    def choice(self) -> tuple[ToolChoice, bool]:
        given = self.tool_choice
        mode, names = ("any", [given.name]) if given.type == "tool" else (given.type, [])
        return tool_choice_of(mode, names), not given.disable_parallel_tool_use

    def effort(self) -> str:
        if self.thinking.type == "disabled":
            return "none"
        if self.thinking.type:
            level = self.output_config.effort
            return level if level in ("low", "medium", "high") else "on"
        return super().effort() or "none"

    def format_grammar(self) -> GrammarSource | None:
        given = self.output_config.format or self.output_format
        return grammar_of_format(given, "output_config.format") or super().format_grammar()

    async def prepare(self, gateway: Gateway, model: ServedModel) -> Prepared:
        return await self.to_chat_request(gateway, model), MessagesWriter


def add_routes(router: APIRouter, gateway: Gateway) -> None:
    router.post("/messages")(generation_endpoint(gateway, MessagesBody))

    @router.post("/messages/count_tokens")
    async def count(request: Request) -> dict[str, int]:
        return {"input_tokens": await MessagesBody.count_tokens(gateway, request)}
