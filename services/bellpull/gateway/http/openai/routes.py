"""The routes and the fields of OpenAI's chat completions, completions and models."""

from functools import partial
from typing import Annotated, Any, ClassVar

from fastapi import APIRouter, Request
from pydantic import Field, field_validator

from bellpull.gateway.errors import bad_request, quoted
from bellpull.gateway.http.absent import absent_feature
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
from bellpull.gateway.http.generate import generation_endpoint
from bellpull.gateway.http.generation_body import MAX_TOP_LOGPROBS, GenerationBody, Prepared
from bellpull.gateway.http.openai.writers import ChatWriter, CompletionWriter
from bellpull.gateway.http.samplers import aliased
from bellpull.gateway.limits.offload import on_body
from bellpull.gateway.output.markup.base import Message
from bellpull.gateway.prompt.conversation import Conversation
from bellpull.gateway.prompt.images.sources import ImageSource
from bellpull.gateway.prompt.model import ServedModel
from bellpull.gateway.prompt.tokens import encode
from bellpull.gateway.service import Gateway


class StreamOptions(Fields):
    include_usage: bool = False


class _OpenAiBody(GenerationBody):
    stream_options: StreamOptions = Field(default_factory=StreamOptions)

    def refuse_unsupported(self) -> None:
        super().refuse_unsupported()
        if (best_of := (self.model_extra or {}).get("best_of", 1)) not in (1, self.n):
            message = f"`best_of` is {quoted(best_of)}, which is not supported; leave it out"
            raise bad_request(message, "best_of", "unsupported_parameter")


class CompletionBody(_OpenAiBody):
    writer: ClassVar[type[CompletionWriter]] = CompletionWriter

    prompt: Any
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

    async def prepare(self, gateway: Gateway, model: ServedModel) -> Prepared:
        given, decode = await on_body(self.prompts), model.card.tokenizer.decode
        prompts = await on_body(
            lambda: [encode(model, [p]) if isinstance(p, str) else p for p in given]
        )
        scores = self.echo and self.logprobs is not None
        generation = await self.to_request(model, prompts, self.logprobs, scores_prompt=scores)
        echoes = [""] * len(given)
        if self.echo:
            echoes = await on_body(lambda: [p if isinstance(p, str) else decode(p) for p in given])
        usage = self.stream_options.include_usage
        return generation, partial(self.writer, include_usage=usage, echoes=echoes)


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


class _FunctionCall(Fields):
    name: str
    arguments: Any = ""


class _ToolCall(Fields):
    id: str = ""
    function: _FunctionCall


class ChatMessage(Fields):
    role: str = Field(pattern=ROLE)
    content: Any = ""
    reasoning_content: Any = aliased("reasoning_content", "reasoning", default="")
    tool_calls: Items[_ToolCall] = Field([], max_length=MAX_TOOLS)
    tool_call_id: str = ""

    def as_turn(self) -> Message:
        calls = [tool_call(c.id, c.function.name, c.function.arguments) for c in self.tool_calls]
        reasoning = self.reasoning_content if isinstance(self.reasoning_content, str) else ""
        own = {"tool_calls": calls, "tool_call_id": self.tool_call_id}
        more = {**(self.model_extra or {}), **own, "reasoning_content": reasoning}
        return turn(self.role, content_of(self.content, "messages"), **more)


class _ChatTool(Fields):
    function: Function


class ChatCompletionBody(_OpenAiBody, ChatBody):
    id_prefix = "chatcmpl-"

    messages: Items[ChatMessage] = Field(min_length=1, max_length=MAX_MESSAGES)
    tools: Items[_ChatTool] = Field([], max_length=MAX_TOOLS)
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
        generation = await self.to_chat_request(gateway, model, alternatives)
        return generation, partial(ChatWriter, include_usage=self.stream_options.include_usage)


def _model_entry(model: ServedModel) -> dict[str, Any]:
    return {
        "id": model.name,
        "object": "model",
        "created": model.created,
        "owned_by": "bellpull",
        "max_model_len": model.longest,
        "meta": {"n_ctx": model.longest, "n_vocab": model.card.vocabulary},
    }


def _capabilities(model: ServedModel) -> dict[str, Any]:
    """Where llama-server's clients learn whether a model takes images."""
    capabilities = ["completion", "multimodal"] if model.card.vision else ["completion"]
    return {"name": model.name, "model": model.name, "capabilities": capabilities}


def add_completions(router: APIRouter, gateway: Gateway) -> None:
    """The one route that is another without its /v1."""
    router.post("/v1/completions")(generation_endpoint(gateway, CompletionBody))


def add_routes(router: APIRouter, gateway: Gateway) -> None:
    router.post("/chat/completions")(generation_endpoint(gateway, ChatCompletionBody))

    @router.post("/chat/completions/input_tokens")
    async def input_tokens(request: Request) -> dict[str, Any]:
        tokens = await ChatCompletionBody.count_tokens(gateway, request)
        return {"object": "response.input_tokens", "input_tokens": tokens}

    @router.get("/models")
    async def models() -> dict[str, Any]:
        served = gateway.catalog.served()
        return {
            "object": "list",
            "data": [_model_entry(model) for model in served],
            "models": [_capabilities(model) for model in served],
        }

    @router.get("/models/{name:path}")
    async def model(name: str) -> dict[str, Any]:
        if error := absent_feature(f"/models/{name}"):
            raise error
        return _model_entry(gateway.catalog.find(name))
