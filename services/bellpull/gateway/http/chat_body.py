"""What the three chat dialects have in common."""

import re
from abc import abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import Field
from starlette.requests import Request

from bellpull.gateway.errors import ApiError, bad_request, loggable_bad_request, quoted
from bellpull.gateway.http.body import Fields
from bellpull.gateway.http.generation_body import GenerationBody
from bellpull.gateway.http.openapi import shape
from bellpull.gateway.http.samplers import aliased
from bellpull.gateway.limits.offload import on_body
from bellpull.gateway.output.markup.base import NAME, Message, ReplyStart, Tool
from bellpull.gateway.prompt.chat import build_prompt, count_tokens
from bellpull.gateway.prompt.conversation import Conversation, ToolChoice
from bellpull.gateway.prompt.images.sources import ImageSource
from bellpull.gateway.prompt.model import ServedModel
from bellpull.gateway.request import GenerationRequest
from bellpull.gateway.service import Gateway
from bellpull.gateway.text import json_text
from bellpull_schemas.sampling import BANNED, ReasoningBudget

MAX_MESSAGES = 4096
MAX_TOOLS = 512
ROLE = r"^[A-Za-z][\w-]{0,31}$"

Content = list[str | ImageSource]


class Function(Fields):
    name: str = ""
    description: str = ""
    parameters: dict[str, Any] = aliased("parameters", "input_schema", default={})
    strict: bool = False

    def tool(self) -> Tool:
        if not re.fullmatch(f"[{NAME}]{{1,128}}", self.name):
            advice = "use 1 to 128 letters, digits and _.:/-"
            raise bad_request(f"a tool's name is {quoted(self.name)}; {advice}", "tools")
        return Tool(self.name, self.description, self.parameters, self.strict)


def tool_call(call_id: str, name: str, arguments: Any) -> Message:
    """OpenAI sends the arguments as JSON text, and templates expect an object."""
    if isinstance(arguments, str):
        try:
            arguments = json_text.loads(arguments.strip() or "{}")
        except ValueError:  # as from a reply that was cut off
            arguments = {"input": arguments}
    if not isinstance(arguments, dict):
        arguments = {"input": arguments}
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def turn(role: str, content: Content, **more: Any) -> Message:
    role = role.lower()
    given = {key: value for key, value in more.items() if value}
    return {**given, "role": "system" if role == "developer" else role, "content": content}


def unknown_part(kind: object, param: str) -> ApiError:
    message = f"`{param}` has a part of type {quoted(kind)}; send text, images and tool calls only"
    return bad_request(message, param)


def tool_choice_of(given: Any, names: Iterable[object] = ()) -> ToolChoice:
    if (mode := "required" if given == "any" else given) not in ("auto", "none", "required"):
        advice = 'use "auto", "none", "required" or a function by its name'
        raise bad_request(f"`tool_choice` is {quoted(given)}; {advice}", "tool_choice")
    return ToolChoice(mode, tuple(n if isinstance(n, str) else quoted(n) for n in names))


def _openai_tool_choice(given: Any) -> ToolChoice:
    """Chat completions nest a function's name, and the Responses API does not."""

    def inside(value: Any, key: str) -> dict[str, Any]:
        outer = value if isinstance(value, dict) else {}
        return inner if isinstance(inner := outer.get(key), dict) else outer

    if not isinstance(given, dict):
        return tool_choice_of(given)
    if name := inside(given, "function").get("name"):
        return tool_choice_of("required", [name])
    allowed = inside(given, "allowed_tools")
    if isinstance(tools := allowed.get("tools"), list) and tools:
        if len(tools) > MAX_TOOLS:
            raise loggable_bad_request(
                f"`tool_choice` lists over {MAX_TOOLS} tools; list fewer", "tool_choice"
            )
        return tool_choice_of(
            allowed.get("mode"), (inside(t, "function").get("name") for t in tools)
        )
    return tool_choice_of(given.get("type"))


def _reasoning_variables(effort: str, preserves: bool) -> dict[str, Any]:
    """As llama-server sets them, under each family's name for them."""
    variables: dict[str, Any] = {"enable_thinking": effort != "none"}
    variables |= dict.fromkeys(("preserve_reasoning", "preserve_thinking"), preserves)
    dropping = ("clear_thinking", "drop_thinking", "truncate_history_thinking")
    variables |= dict.fromkeys(dropping, not preserves)
    if effort:
        variables["thinking"] = effort != "none"
    if effort not in ("", "on"):
        level = "low" if effort in ("none", "minimal") else effort  # gpt-oss always reasons
        variables |= dict.fromkeys(("reasoning_effort", "reasoning_strength"), level)
    return variables


class ChatOptions(Fields):
    chat_template_kwargs: dict[str, Any] = Field(default={})
    reasoning_effort: str = ""
    reasoning_budget: int = aliased(
        *("reasoning_budget", "reasoning_budget_tokens", "thinking_budget_tokens"),
        "thinking_token_budget",
        default=-1,
        ge=-1,
        lt=2**31,
    )
    reasoning_format: Literal["auto", "deepseek", "deepseek-legacy", "none"] = "auto"
    preserve_reasoning: bool = True
    continue_final_message: bool = True


class ChatBody(GenerationBody, ChatOptions):
    operation = "chat"

    tool_choice: Annotated[Any, shape(str | dict[str, Any])] = "auto"
    parallel_tool_calls: bool = True

    @abstractmethod
    def turns(self) -> list[Message]: ...

    @abstractmethod
    def functions(self) -> Sequence[Function]: ...

    def choice(self) -> tuple[ToolChoice, bool]:
        """The choice among the tools, and whether several may be called at once."""
        return _openai_tool_choice(self.tool_choice), self.parallel_tool_calls

    def effort(self) -> str:
        """The reasoning effort: "none", "on", a level, or "" for the template's default."""
        return self.reasoning_effort

    def budget(self) -> int:
        """The most tokens of reasoning, or -1."""
        return self.reasoning_budget

    def _reasoning(self, model: ServedModel, begins: ReplyStart) -> ReasoningBudget | None:
        tokenizer, marks = model.card.tokenizer, model.card.markup.reasoning_marks()
        if (
            self.budget() < 0
            or marks is None
            or (begins is ReplyStart.IN_ANSWER and not marks.recurs)
        ):
            return None
        # An engine sees only tokens, and ordinary text can be cut into them in many ways.
        if marks.closer not in tokenizer.added:
            if "reasoning_budget" not in self.model_fields_set:
                return None
            raise bad_request(
                f"{model.name!r} has no token that ends its reasoning, so that cannot have a "
                "budget; leave the budget out, or set `reasoning_effort`",
                "reasoning_budget",
            )
        opener, closer = (
            tokenizer.encode(marks.opener, with_bos=False),
            tokenizer.added[marks.closer],
        )
        is_open = begins is ReplyStart.IN_REASONING
        return ReasoningBudget(self.budget(), opener, closer, is_open, marks.recurs)

    def conversation(self) -> Conversation:
        """Call it off the loop, since earlier calls' arguments may be megabytes of JSON."""
        choice, is_parallel = self.choice()
        given = {k: v for k, v in self.chat_template_kwargs.items() if v is not None}
        preserves = bool(given.get("preserve_reasoning", self.preserve_reasoning))
        variables = _reasoning_variables(self.effort(), preserves) | given
        return Conversation(
            messages=self.turns(),
            tools=tuple({f.name: f.tool() for f in self.functions()}.values()),
            choice=choice,
            is_parallel=is_parallel,
            answer=self.answer_grammar(),
            variables=variables,
            continues=self.continue_final_message,
            inlines_reasoning=self.reasoning_format in ("none", "deepseek-legacy"),
        )

    async def to_chat_request(
        self, gateway: Gateway, model: ServedModel, logprobs: int | None = None, **more: Any
    ) -> GenerationRequest:
        chat = replace(
            await on_body(self.conversation), keep_last=self.keep_last(model, self.limit())
        )
        prompt = await build_prompt(model, chat, gateway.settings, gateway.budgets.images)
        tokens, tiles, pixels, expected, grammar = prompt
        generation = await self.to_request(
            model,
            [tokens],
            logprobs,
            grammar,
            expected=expected,
            tiles=tiles,
            pixels=pixels,
            **more,
        )
        generation.sampling.reasoning = self._reasoning(model, expected.begins)
        if chat.tools and not expected.tools:  # earlier calls would tempt the model to make one
            openers = model.card.tokenizer.whole_tokens(model.card.markup.openers).values()
            banned = dict(generation.sampling.logit_bias) | dict.fromkeys(openers, BANNED)
            generation.sampling.logit_bias = list(banned.items())
        return generation

    @classmethod
    async def count_tokens(cls, gateway: Gateway, request: Request) -> int:
        body, model = await cls.read(gateway, request)
        chat = await on_body(body.conversation)
        return await count_tokens(model, chat, gateway.settings, gateway.budgets.images)
