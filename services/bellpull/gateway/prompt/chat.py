"""A conversation, whatever API dialect it came in, and how it becomes a prompt."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from hashlib import sha256
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeVar

import msgspec

from bellpull.gateway.errors import ApiError, bad_request, quoted
from bellpull.gateway.limits.budget import Budget
from bellpull.gateway.limits.offload import SMALL, on_body
from bellpull.gateway.output.markup.base import ExpectedReply, Message, ReplyStart, Tool
from bellpull.gateway.output.markup.lark import MAX_CHARACTERS, Lark, too_large
from bellpull.gateway.prompt.grammars.compile import (
    CHECKER,
    GrammarSource,
    compiled,
    enforceable,
    problem_with,
    serialized,
)
from bellpull.gateway.prompt.history import fit_to_template, strictly_alternating
from bellpull.gateway.prompt.images.sources import ImageSource
from bellpull.gateway.prompt.model import ParsedCard, ServedModel
from bellpull.gateway.prompt.tokens import encode
from bellpull.gateway.settings import GatewaySettings
from bellpull_schemas.messages import Tile, Vision

if TYPE_CHECKING:
    from bellpull.gateway.prompt.images.tiles import TiledImage

T = TypeVar("T")


class ToolChoice(NamedTuple):
    """Whether the model calls a tool, and among which it chooses."""

    mode: Literal["auto", "none", "required"] = "auto"
    names: tuple[str, ...] = ()  # all, if there are none


@dataclass(frozen=True)
class Conversation:
    """Its messages are as chat templates take them, but `content` is a list of text and images."""

    messages: list[Message]
    tools: tuple[Tool, ...] = ()
    choice: ToolChoice = field(default_factory=ToolChoice)
    is_parallel: bool = True
    answer: GrammarSource | None = None
    variables: dict[str, Any] = field(default_factory=dict)
    continues: bool = False  # whether a last turn of the assistant's is to be carried on
    inlines_reasoning: bool = False

    def images(self) -> list[ImageSource]:
        return [
            p for message in self.messages for p in message["content"] if type(p) is ImageSource
        ]

    def callable_tools(self) -> tuple[Tool, ...]:
        mode, names = self.choice
        if unknown := set(names) - {tool.name for tool in self.tools}:
            message = f"`tool_choice` names {quoted(min(unknown))}, which is not among the `tools`"
            raise bad_request(message, "tool_choice")
        if mode == "required" and not self.tools:
            raise bad_request("`tool_choice` asks for a call; send `tools` too", "tool_choice")
        return tuple(t for t in self.tools if mode != "none" and (t.name in names or not names))


class ChatPrompt(NamedTuple):
    tokens: list[int]
    tiles: list[Tile]
    pixels: dict[bytes, bytes]  # by digest
    expected: ExpectedReply
    grammar: str


def _map_strings(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {change(key): _map_strings(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [_map_strings(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def _joined(parts: list[str | ImageSource], image: str) -> str:
    pairs = zip([None, *parts], parts, strict=False)
    return "".join(
        "\n" * isinstance(last, str) + part if isinstance(part, str) else image
        for last, part in pairs
    )


def _as_parts(text: str, image: str) -> list[dict[str, str]]:
    parts = []
    for piece in text.split(image) if image else [text]:
        parts += [{"type": "image"}, *([{"type": "text", "text": piece}] if piece else [])]
    return parts[1:] or [{"type": "text", "text": ""}]


def _rendered(card: ParsedCard, messages: list[Message], variables: dict[str, Any]) -> str:
    image = card.image_marker

    def attempt(turns: list[Message], **defaults: Any) -> str:
        turns = [
            {**turn, "content": _as_parts(turn["content"], image)}
            if card.caps.needs_parts or (image and image in turn["content"])
            else turn
            for turn in turns
        ]
        return card.template.render(turns, defaults | variables)

    try:
        return attempt(messages)
    except ApiError:
        with contextlib.suppress(ApiError):
            return attempt(strictly_alternating(messages))
        with contextlib.suppress(ApiError):  # some templates loop over `tools` even if it is None
            return attempt(messages, tools=[])
        raise


def render(card: ParsedCard, chat: Conversation) -> tuple[str, ReplyStart]:
    """Only the template may write special tokens. The client's are escaped, and stay text."""
    markup, image = card.markup, card.image_marker
    escape = partial(_map_strings, change=card.tokenizer.escape_special)
    shown = () if chat.choice.mode == "none" else chat.tools
    tools = tuple(Tool(t.name, escape(t.description), escape(t.parameters)) for t in shown)
    messages = [{**m, "content": _joined(m["content"], image)} for m in escape(chat.messages)]
    prefill, last = "", messages[-1]
    if chat.continues and messages[1:] and last["role"] == "assistant" and "tool_calls" not in last:
        prefill = messages.pop()["content"]
    variables = escape(chat.variables)
    if tools and markup.is_in_template:
        variables["tools"] = [markup.declared(tool) for tool in tools]
    text = _rendered(card, fit_to_template(messages, tools, markup, card.caps), variables)
    return markup.finish_prompt(text, prefill)


def _constrained(
    card: ParsedCard, expected: ExpectedReply, answer: GrammarSource | None
) -> tuple[ExpectedReply, str]:
    """Returns what is expected with its answer compiled, and the grammar of the whole reply."""
    if answer and not expected.must_call:
        expected = replace(expected, answer=compiled(answer))
    markup, tools = card.markup, expected.tools
    if len(msgspec.json.encode([tool.parameters for tool in tools])) > MAX_CHARACTERS:
        raise too_large()
    if expected.answer and not markup.markers(expected):
        return expected, serialized(expected.answer)
    tight = [replace(t, parameters=enforceable(t.parameters, t.is_strict, "tools")) for t in tools]
    expected = replace(expected, tools=tuple(tight))
    lark = Lark(card.tokenizer.whole_tokens(markup.markers(expected)))
    try:
        grammars = lark.finish(markup.grammar(lark, expected))
        if problem := problem_with(*grammars):
            message = f"the tools' schemas cannot be enforced: {problem}; simplify them"
            raise bad_request(message, "tools", "invalid_grammar")
        return expected, serialized(*grammars)
    except RecursionError:
        raise bad_request("the tools' schemas are nested too deeply", "tools") from None


def _with_images(model: ServedModel, text: str, images: "list[TiledImage]") -> str:
    if not images or (vision := model.card.vision) is None:
        return text
    marker = model.card.image_marker
    first, *rest = text.split(marker)
    if len(rest) != len(images):
        message = "this model's chat template leaves an image out; put images in user messages"
        raise bad_request(message, "messages")
    laid_out = (i.text(marker * vision.tile_tokens) + t for i, t in zip(images, rest, strict=True))
    return first + "".join(laid_out)


def _tiles(
    vision: Vision | None, tokens: list[int], images: "list[TiledImage]"
) -> tuple[list[Tile], dict[bytes, bytes]]:
    if vision is None:
        return [], {}
    starts = [at for at, token in enumerate(tokens) if token == vision.token][:: vision.tile_tokens]
    pixels = [(sha256(tile).digest(), tile) for image in images for tile in image.tiles]
    tiles = [Tile(start, digest) for start, (digest, _) in zip(starts, pixels, strict=False)]
    return tiles, dict(pixels)


async def _images(
    model: ServedModel, chat: Conversation, settings: GatewaySettings, budget: Budget
) -> "list[TiledImage]":
    if not (sources := chat.images()):
        return []
    if (vision := model.card.vision) is None:
        message = f"{model.name!r} takes no images; leave them out, or serve a model that does"
        raise bad_request(message, "messages", "invalid_image", message)
    from bellpull.gateway.prompt.images.loading import load  # Pillow is slow to import

    return await load(sources, vision, settings, budget)


async def with_template(work: Callable[[], T]) -> T:
    """Runs `work` on a thread even for a small body, because a template may be slow."""
    return await on_body(work, least=SMALL)


async def build_prompt(
    model: ServedModel, chat: Conversation, settings: GatewaySettings, budget: Budget
) -> ChatPrompt:
    tools = chat.callable_tools()
    images = await _images(model, chat, settings, budget)

    def work() -> tuple[list[int], list[Tile], dict[bytes, bytes], ReplyStart]:
        text, begins = render(model.card, chat)
        tokens = encode(model, [_with_images(model, text, images)])
        return tokens, *_tiles(model.card.vision, tokens, images), begins

    tokens, tiles, pixels, begins = await with_template(work)
    must_call = chat.choice.mode == "required"
    is_trained = model.card.markup.is_in_template
    # A named tool is called once. A model that never learnt to call would not know when to stop.
    is_single = must_call and (len(chat.choice.names) == 1 or not is_trained)
    is_parallel = chat.is_parallel and not is_single
    expected = ExpectedReply(tools, must_call, is_parallel, None, begins, chat.inlines_reasoning)
    # An optional call needs no grammar, unless a tool is strict or the model never learnt to call.
    if chat.answer or must_call or any(tool.is_strict or not is_trained for tool in tools):
        constrain = partial(_constrained, model.card, expected, chat.answer)
        return ChatPrompt(tokens, tiles, pixels, *await CHECKER.run(constrain))
    return ChatPrompt(tokens, tiles, pixels, expected, "")


async def count_tokens(
    model: ServedModel, chat: Conversation, settings: GatewaySettings, budget: Budget
) -> int:
    """Counts even a prompt that is too long for the model."""
    card, images = model.card, await _images(model, chat, settings, budget)

    def work() -> int:
        text, _ = render(card, chat)
        return sum(map(len, card.tokenizer.chunks(_with_images(model, text, images))))

    return await with_template(work)
