"""The routes and the fields of /v1/messages."""

from typing import Any, Literal

from fastapi import APIRouter, Request
from pydantic import Field

from bellpull.gateway.errors import bad_request
from bellpull.gateway.http.anthropic.blocks import AnthropicMessage, AnthropicTool, Blocks
from bellpull.gateway.http.anthropic.writer import MessagesWriter
from bellpull.gateway.http.body import Fields, Items
from bellpull.gateway.http.chat_body import (
    MAX_MESSAGES,
    MAX_TOOLS,
    ChatBody,
    tool_choice_of,
    turn,
)
from bellpull.gateway.http.generate import add_generation_route
from bellpull.gateway.http.generation_body import Prepared, grammar_of_format, neutral
from bellpull.gateway.http.openapi import takes
from bellpull.gateway.output.markup.base import Message
from bellpull.gateway.prompt.conversation import ToolChoice
from bellpull.gateway.prompt.grammars.compile import GrammarSource
from bellpull.gateway.prompt.model import ServedModel
from bellpull.gateway.service import Gateway

# A system block that starts so is dropped: it differs in each request, and would defeat the cache.
_BILLING = "x-anthropic-billing-header"


class _AnthropicToolChoice(Fields):
    type: str = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class _ThinkingConfig(Fields):
    type: str = ""
    budget_tokens: int = Field(default=-1, ge=-1, lt=2**31)


class _OutputConfig(Fields):
    effort: str = ""
    format: dict[str, Any] = Field(default={})


class MessagesBody(ChatBody):
    id_prefix = "msg_"
    unsupported = ChatBody.unsupported | neutral("mcp_servers container")

    n: Literal[1] = 1
    messages: Items[AnthropicMessage] = Field(min_length=1, max_length=MAX_MESSAGES)
    system: Blocks = Field(default=[])
    tools: Items[AnthropicTool] = Field([], max_length=MAX_TOOLS)
    tool_choice: _AnthropicToolChoice = _AnthropicToolChoice()
    thinking: _ThinkingConfig = _ThinkingConfig()
    output_config: _OutputConfig = _OutputConfig()
    output_format: dict[str, Any] = Field(default={})

    def turns(self) -> list[Message]:
        system = [block.part() for block in self.system if not block.text.startswith(_BILLING)]
        opening = [turn("system", system)] if any(system) else []
        return opening + [turn for message in self.messages for turn in message.turns()]

    def functions(self) -> list[AnthropicTool]:
        known = {tool.name: tool for tool in self.tools}
        withdrawn: set[str] = set()
        for block in (block for message in self.messages for block in message.content):
            if block.type == "tool_removal":
                withdrawn.add(block.tool.tool_name)
            elif block.type == "tool_addition":
                withdrawn.discard(block.tool.tool_name)
                if tool := block.tool.definition:
                    known[tool.name] = tool
        # Tools with a type are Anthropic's own, and come with no schema.
        functions = [tool for tool in known.values() if tool.type == "custom"]
        if known and not functions:
            problem = "none of the `tools` is the client's own; give each an `input_schema`"
            raise bad_request(problem, "tools")
        if len(functions) > MAX_TOOLS:
            raise bad_request(f"there are over {MAX_TOOLS} `tools`; offer fewer", "tools")
        return [tool for tool in functions if tool.name not in withdrawn]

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

    def budget(self) -> int:
        return self.thinking.budget_tokens if self.thinking.budget_tokens >= 0 else super().budget()

    def format_grammar(self) -> GrammarSource | None:
        given = self.output_config.format or self.output_format
        return grammar_of_format(given, "output_config.format") or super().format_grammar()

    async def prepare(self, gateway: Gateway, model: ServedModel) -> Prepared:
        return await self.to_chat_request(gateway, model), MessagesWriter


def add_routes(router: APIRouter, gateway: Gateway) -> None:
    add_generation_route(router, "/messages", gateway, MessagesBody)

    @router.post("/messages/count_tokens", **takes(MessagesBody))
    async def count(request: Request) -> dict[str, int]:
        return {"input_tokens": await MessagesBody.count_tokens(gateway, request)}
