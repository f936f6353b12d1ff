"""The routes and the fields of OpenAI's chat completions and completions."""

from functools import partial
from typing import Annotated, Any, ClassVar

from fastapi import APIRouter, Request
from pydantic import Field, field_validator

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
    unknown_part,
)
from bellpull.gateway.http.generate import add_generation_route
from bellpull.gateway.http.generation_body import MAX_TOP_LOGPROBS, GenerationBody, Prepared
from bellpull.gateway.http.openai.writers import ChatWriter, CompletionWriter, Shown
from bellpull.gateway.http.openapi import shape, takes
from bellpull.gateway.http.samplers import aliased
from bellpull.gateway.limits.offload import on_body
from bellpull.gateway.output.markup.base import Message
from bellpull.gateway.prompt.conversation import Conversation
from bellpull.gateway.prompt.images.sources import ImageSource
from bellpull.gateway.prompt.infill import infill_markers, infill_prompt
from bellpull.gateway.prompt.model import ServedModel
from bellpull.gateway.prompt.tokens import encode
from bellpull.gateway.service import Gateway


class StreamOptions(Fields):
    include_usage: bool = False


class _OpenAiBody(GenerationBody):
    stream_options: StreamOptions = Field(default_factory=StreamOptions)
    prompt_logprobs: Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)] | None = None
    return_token_ids: bool = False

    def shown(self, logprobs: int | None, of_prompt_too: bool = False) -> Shown:
        if self.stream and self.prompt_logprobs is not None:
            message = "`prompt_logprobs` cannot be streamed; leave one of the two out"
            raise bad_request(message, "prompt_logprobs")
        usage, token_ids = self.stream_options.include_usage, self.return_token_ids
        return Shown(usage, logprobs, of_prompt_too, self.prompt_logprobs, token_ids)

    def refuse_unsupported(self) -> None:
        super().refuse_unsupported()
        if (best_of := (self.model_extra or {}).get("best_of", 1)) not in (1, self.n):
            message = f"`best_of` is {quoted(best_of)}, which is not supported; leave it out"
            raise bad_request(message, "best_of", "unsupported_parameter")


class CompletionBody(_OpenAiBody):
    writer: ClassVar[type[CompletionWriter]] = CompletionWriter

    prompt: Annotated[Any, shape(str | list[int] | list[str] | list[list[int]])]
    suffix: str = ""
    echo: bool = False
    logprobs: Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)] | None = None

    @field_validator("logprobs", mode="before")
    @classmethod
    def _false_is_none(cls, value: Any) -> Any:
        """As a number, false would be 0, which asks for the chosen tokens' log-probabilities."""
        return None if value is False else value

    def prompts(self) -> list[str | list[int]]:
        def is_one(value: Any) -> bool:
            is_ids = isinstance(value, list) and all(type(item) is int for item in value)
            return is_ids or isinstance(value, str)

        prompts = [self.prompt] if is_one(self.prompt) else self.prompt
        if not isinstance(prompts, list) or not all(map(is_one, prompts)):
            message = "`prompt` must be a string, a list of token ids, or a list of either"
            raise bad_request(message, "prompt")
        self.check_count(len(prompts))
        return prompts

    def _encoded(self, model: ServedModel, prompt: str | list[int]) -> list[int]:
        kept = self.keep_last(model, self.limit())
        if not self.suffix:
            return encode(model, [prompt], kept) if isinstance(prompt, str) else prompt[-kept:]
        if self.echo or kept or not isinstance(prompt, str):
            message = "`suffix` cannot go with `echo`, `truncate_prompt_tokens` or token ids"
            raise bad_request(message, "suffix")
        return infill_prompt(model, infill_markers(model, "suffix"), (prompt, self.suffix, ""))

    async def prepare(self, gateway: Gateway, model: ServedModel) -> Prepared:
        given, decode = await on_body(self.prompts), model.card.tokenizer.decode
        prompts = await on_body(lambda: [self._encoded(model, prompt) for prompt in given])
        shown = self.shown(self.logprobs, self.echo and self.logprobs is not None)
        generation = await self.to_request(
            *(model, prompts, shown.most_logprobs),
            stop_tokens=infill_markers(model, "suffix").ends if self.suffix else (),
            scores_prompt=shown.scores_prompt,
        )
        if self.truncate_prompt_tokens:
            given = list(prompts)
        echoes = [""] * len(given)
        if self.echo:
            echoes = await on_body(lambda: [p if isinstance(p, str) else decode(p) for p in given])
        return generation, partial(self.writer, shown=shown, echoes=echoes)


def _part(part: Any, param: str) -> str | ImageSource:
    if isinstance(part, str):
        return part
    kind = (part.get("type") or "text") if isinstance(part, dict) else None
    if kind in ("image_url", "input_image"):
        image = part.get("image_url")
        image = image if isinstance(image, dict) else {**part, "url": image}
        if not isinstance(url := image.get("url"), str):
            raise bad_request("an image has no `image_url`; send it as a data URL", param)
        return ImageSource(url, image.get("detail") == "low")
    if kind not in (None, "text", "refusal", "input_text", "output_text"):
        raise unknown_part(kind, param)
    if kind and isinstance(text := part.get("refusal" if kind == "refusal" else "text"), str):
        return text
    raise bad_request(f"a message's content is {quoted(part)}; send text or images", param)


def content_of(given: Any, param: str) -> Content:
    """For chat completions and the Responses API, whose parts differ only in type names."""
    return [_part(part, param) for part in (given if isinstance(given, list) else [given])]


class FunctionCall(Fields):
    name: str
    arguments: Annotated[Any, shape(str | dict[str, Any])] = ""


class ToolCall(Fields):
    id: str = ""
    function: FunctionCall


class ChatMessage(Fields):
    role: str = Field(pattern=ROLE)
    content: Annotated[Any, shape(str | list[dict[str, Any]] | None)] = ""
    reasoning_content: Annotated[Any, shape(str | None)] = aliased(
        "reasoning_content", "reasoning", default=""
    )
    tool_calls: Items[ToolCall] = Field([], max_length=MAX_TOOLS)
    tool_call_id: str = ""

    def as_turn(self) -> Message:
        calls = [tool_call(c.id, c.function.name, c.function.arguments) for c in self.tool_calls]
        reasoning = self.reasoning_content if isinstance(self.reasoning_content, str) else ""
        own = {"tool_calls": calls, "tool_call_id": self.tool_call_id}
        more = {**(self.model_extra or {}), **own, "reasoning_content": reasoning}
        return turn(self.role, content_of(self.content, "messages"), **more)


class ChatTool(Fields):
    function: Function


class ChatCompletionBody(_OpenAiBody, ChatBody):
    id_prefix = "chatcmpl-"

    messages: Items[ChatMessage] = Field(min_length=1, max_length=MAX_MESSAGES)
    tools: Items[ChatTool] = Field([], max_length=MAX_TOOLS)
    add_generation_prompt: bool = True
    logprobs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)  # a boolean, but clients send counts too
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)

    def turns(self) -> list[Message]:
        return [message.as_turn() for message in self.messages]

    def functions(self) -> list[Function]:
        return [tool.function for tool in self.tools]

    def conversation(self) -> Conversation:
        both = {"add_generation_prompt", "continue_final_message"} <= self.model_fields_set
        if both and self.add_generation_prompt and self.continue_final_message:
            message = "`add_generation_prompt` and `continue_final_message` are both true; send one"
            raise bad_request(message, "add_generation_prompt")
        # With `continue_final_message`, vLLM demands `add_generation_prompt: false`. Ignore that.
        if not self.add_generation_prompt and "continue_final_message" not in self.model_fields_set:
            self.chat_template_kwargs = {"add_generation_prompt": False} | self.chat_template_kwargs
            self.continue_final_message = False
        return super().conversation()

    async def prepare(self, gateway: Gateway, model: ServedModel) -> Prepared:
        alternatives = None
        if self.logprobs or self.top_logprobs:
            alternatives = self.top_logprobs or (self.logprobs if self.logprobs > 1 else 0)
        shown = self.shown(alternatives)
        generation = await self.to_chat_request(
            gateway, model, shown.most_logprobs, scores_prompt=shown.scores_prompt
        )
        return generation, partial(ChatWriter, shown=shown)


def add_completions(router: APIRouter, gateway: Gateway) -> None:
    """The one route that is another without its /v1."""
    add_generation_route(router, "/v1/completions", gateway, CompletionBody)


def add_routes(router: APIRouter, gateway: Gateway) -> None:
    add_generation_route(router, "/chat/completions", gateway, ChatCompletionBody)

    @router.post("/chat/completions/input_tokens", **takes(ChatCompletionBody))
    async def input_tokens(request: Request) -> dict[str, Any]:
        tokens = await ChatCompletionBody.count_tokens(gateway, request)
        return {"object": "response.input_tokens", "input_tokens": tokens}
