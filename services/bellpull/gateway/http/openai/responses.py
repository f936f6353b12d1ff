"""OpenAI's Responses API, for clients that send the whole history each time."""

from functools import cached_property, partial
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Request
from pydantic import BeforeValidator, Field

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
    tool_choice_of,
    turn,
)
from bellpull.gateway.http.generate import add_generation_route
from bellpull.gateway.http.generation_body import Prepared, grammar_of_format, neutral
from bellpull.gateway.http.openai.responses_tools import (
    SEARCH,
    Callee,
    ResponsesTool,
    by_function_name,
    offered,
)
from bellpull.gateway.http.openai.responses_writer import ResponsesWriter, overflow_events
from bellpull.gateway.http.openai.routes import content_of
from bellpull.gateway.http.openapi import takes
from bellpull.gateway.http.samplers import aliased
from bellpull.gateway.http.writers import encoded
from bellpull.gateway.limits.offload import on_body
from bellpull.gateway.output.markup.base import Message
from bellpull.gateway.prompt.conversation import ToolChoice, left_out
from bellpull.gateway.prompt.grammars.compile import GrammarSource
from bellpull.gateway.prompt.model import ServedModel
from bellpull.gateway.service import Gateway

_ECHOED = {"instructions", "metadata", "parallel_tool_calls", "temperature", "tool_choice", "top_p"}


class _InputItem(Fields):
    type: str = "message"
    role: str = Field("user", pattern=ROLE)
    content: Any = ""
    summary: Any = ""
    call_id: str = ""
    name: str = ""
    namespace: str = ""
    arguments: Any = aliased("arguments", "input", default="")
    output: Any = ""
    tools: Items[ResponsesTool] = Field([], max_length=MAX_TOOLS)  # that this item makes available

    def reasoning(self) -> str:
        parts = self.content or self.summary
        listed = parts if isinstance(parts, list) else []
        texts = (part.get("text") for part in listed if isinstance(part, dict))
        return "\n".join(text for text in texts if isinstance(text, str))

    def result(self) -> Content:
        def readable(part: Any) -> Any:
            has_content = not isinstance(part, dict) or part.keys() & {"text", "image_url"}
            return part if has_content else left_out("A file")

        parts = self.output if isinstance(self.output, list) else [self.output]
        return content_of([readable(part) for part in parts], "input")

    def as_turn(self) -> Message:
        match self.type:
            case "message":
                return turn(self.role, content_of(self.content, "input"))
            case "reasoning":
                return turn("assistant", [], reasoning_content=self.reasoning())
            case "function_call" | "custom_tool_call" | "tool_search_call":
                name = Callee(self.name or SEARCH, self.namespace).function_name
                is_text = self.type == "custom_tool_call"
                arguments = {"input": self.arguments} if is_text else self.arguments
                return turn("assistant", [], tool_calls=[tool_call(self.call_id, name, arguments)])
            case "web_search_call":  # from a conversation that began on OpenAI's servers
                return turn("assistant", [])
            case "function_call_output" | "custom_tool_call_output":
                return turn("tool", self.result(), tool_call_id=self.call_id)
            case "tool_search_output":
                names = ", ".join(function.name for _, function in offered(self.tools))
                found = f"You can now call these tools: {names}" if names else "No tool was found."
                return turn("tool", [found], tool_call_id=self.call_id)
        advice = "send messages, reasoning, function calls and their outputs, each in full"
        raise bad_request(f"`input` has an item of type {quoted(self.type)}; {advice}", "input")


class _TextConfig(Fields):
    format: dict[str, Any] = Field(default={})


class _ReasoningConfig(Fields):
    effort: str = ""


def _as_items(given: Any) -> Any:
    return [{"content": given}] if isinstance(given, str) else given


class ResponsesBody(ChatBody):
    id_prefix = "resp_"
    unsupported = ChatBody.unsupported | neutral("background prompt top_logprobs")

    n: Literal[1] = 1
    input: Annotated[Items[_InputItem], BeforeValidator(_as_items)] = Field(
        min_length=1, max_length=MAX_MESSAGES
    )
    instructions: str | None = None
    tools: Items[ResponsesTool] = Field([], max_length=MAX_TOOLS)
    text: _TextConfig = _TextConfig()
    reasoning: _ReasoningConfig = _ReasoningConfig()
    metadata: dict[str, Any] = Field(default={})
    continue_final_message: bool = False

    def refuse_unsupported(self) -> None:
        super().refuse_unsupported()
        for name in ("previous_response_id", "conversation"):
            if (self.model_extra or {}).get(name):
                message = f"`{name}` is set, but nothing is stored; send all the history in `input`"
                raise bad_request(message, name, "unsupported_parameter")

    def turns(self) -> list[Message]:
        """Consecutive items of the assistant's make one turn."""
        turns = [turn("system", [self.instructions])] if self.instructions else []
        for new in (item.as_turn() for item in self.input if item.type != "additional_tools"):
            if not turns or not turns[-1]["role"] == new["role"] == "assistant":
                turns.append(new)
                continue
            for key in new.keys() - {"role"}:
                turns[-1][key] = turns[-1][key] + new[key] if key in turns[-1] else new[key]
        return turns or [turn("user", [])]

    @cached_property
    def offered(self) -> dict[str, tuple[Callee, Function]]:
        return by_function_name(self.tools + [tool for item in self.input for tool in item.tools])

    def functions(self) -> list[Function]:
        return [function for _, function in self.offered.values()]

    def _function_names(self, chosen: Any) -> list[object]:
        """For one tool in `tool_choice`. One that runs on OpenAI's servers has none."""
        match chosen:
            case {"type": "namespace", "name": space}:
                return [n for n, (callee, _) in self.offered.items() if callee.namespace == space]
            case {"name": str(name), "namespace": str(space)}:
                return [Callee(name, space).function_name]
            case {"name": str(name)} | {"function": {"name": str(name)}}:
                inside = (n for n, (callee, _) in self.offered.items() if callee.name == name)
                return [name if name in self.offered else next(inside, name)]
            case {"type": "tool_search"}:
                return [SEARCH]
        return []

    def choice(self) -> tuple[ToolChoice, bool]:
        match self.tool_choice:
            case {"tools": [_, *_] as tools} if len(tools) <= MAX_TOOLS:
                names = dict.fromkeys(name for tool in tools for name in self._function_names(tool))
                mode = self.tool_choice.get("mode") if names else "none"
                return tool_choice_of(mode, names), self.parallel_tool_calls
            case chosen if named := self._function_names(chosen):
                return tool_choice_of("required", named), self.parallel_tool_calls
        return super().choice()

    def effort(self) -> str:
        return self.reasoning.effort or super().effort()

    def format_grammar(self) -> GrammarSource | None:
        return grammar_of_format(self.text.format, "text.format") or super().format_grammar()

    def echoed(self) -> dict[str, Any]:
        """The fields that the reply repeats, encoded once for all its events."""
        fields = {
            **self.model_dump(include=_ECHOED),
            "max_output_tokens": self.limit(),
            "text": {"format": self.text.format or {"type": "text"}},
            "tools": [tool.echoed() for tool in self.tools if any(offered([tool]))],
        }
        return {name: encoded(value) for name, value in fields.items()}

    async def prepare(self, gateway: Gateway, model: ServedModel) -> Prepared:
        generation = await self.to_chat_request(gateway, model)
        callees = {name: callee for name, (callee, _) in self.offered.items()}
        echoed = await on_body(self.echoed)
        return generation, partial(ResponsesWriter, echoed=echoed, callees=callees)


def add_routes(router: APIRouter, gateway: Gateway) -> None:
    add_generation_route(router, "/responses", gateway, ResponsesBody, overflow_events)

    @router.post("/responses/input_tokens", **takes(ResponsesBody))
    async def count(request: Request) -> dict[str, Any]:
        tokens = await ResponsesBody.count_tokens(gateway, request)
        return {"object": "response.input_tokens", "input_tokens": tokens}
