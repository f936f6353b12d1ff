"""Makes a conversation into a prompt: its tokens, its images and the grammar of its reply."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import msgspec

from bellpull.gateway.errors import bad_request
from bellpull.gateway.limits.budget import Budget
from bellpull.gateway.limits.offload import SMALL, on_body
from bellpull.gateway.output.markup.base import ExpectedReply, ReplyStart, Tool
from bellpull.gateway.output.markup.lark import MAX_CHARACTERS, Lark, too_large
from bellpull.gateway.prompt.conversation import Conversation
from bellpull.gateway.prompt.grammars.compile import (
    CHECKER,
    GrammarSource,
    compiled,
    enforceable,
    problem_with,
    serialized,
)
from bellpull.gateway.prompt.model import ParsedCard, ServedModel
from bellpull.gateway.prompt.rendering import render
from bellpull.gateway.prompt.tokens import encode, too_long
from bellpull.gateway.settings import GatewaySettings
from bellpull_schemas.messages import Tile

if TYPE_CHECKING:
    from bellpull.gateway.prompt.images.tiles import TiledImage

T = TypeVar("T")


class ChatPrompt(NamedTuple):
    tokens: list[int]
    tiles: list[Tile]
    pixels: dict[bytes, bytes]  # by digest
    expected: ExpectedReply
    grammar: str


def _enforceable_tools(tools: tuple[Tool, ...]) -> Iterator[Tool]:
    """A small schema can multiply out to a large one, so their size is counted as they come."""
    size = 0
    for tool in tools:
        parameters = enforceable(tool.parameters, tool.is_strict, "tools")
        if (size := size + len(msgspec.json.encode(parameters))) > MAX_CHARACTERS:
            raise too_large()
        yield replace(tool, parameters=parameters)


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
    expected = replace(expected, tools=tuple(_enforceable_tools(tools)))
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
    return first + "".join(i.text(vision) + after for i, after in zip(images, rest, strict=True))


def _tiles(
    card: ParsedCard, tokens: list[int], images: "list[TiledImage]"
) -> tuple[list[Tile], dict[bytes, bytes]]:
    if not images or card.vision is None:
        return [], {}
    placeholder = card.tokenizer.added.get(card.vision.placeholder)
    places = [at for at, token in enumerate(tokens) if token == placeholder]
    if len(places) != sum(image.layout.tokens for image in images):
        message = f"{card.vision.placeholder} is kept for images; leave it out of the prompt"
        raise bad_request(message, "messages")
    tiles, taken = [], 0
    for (width, height), digest in ((i.layout.tile, own) for i in images for own, _ in i.tiles):
        tiles.append(Tile(places[taken], digest, height, width))
        taken += height * width
    return tiles, dict(tile for image in images for tile in image.tiles)


async def _images(
    model: ServedModel,
    chat: Conversation,
    settings: GatewaySettings,
    budget: Budget,
    must_fit: bool = True,
) -> "list[TiledImage]":
    vision = model.card.vision
    if not (sources := chat.images(with_results=vision is not None)):
        return []
    if vision is None:
        message = f"{model.name!r} takes no images; leave them out, or serve a model that does"
        raise bad_request(message, "messages", "invalid_image", message)
    from bellpull.gateway.prompt.images.loading import load  # Pillow is slow to import

    def check_tokens(tokens: int) -> None:
        if must_fit and tokens > model.longest:
            raise too_long(model, tokens, is_whole=False)

    return await load(sources, vision, settings, budget, check_tokens)


async def with_template(work: Callable[[], T]) -> T:
    """Runs `work` on a thread even for a small body, because a template may be slow."""
    return await on_body(work, least=SMALL)


async def build_prompt(
    model: ServedModel, chat: Conversation, settings: GatewaySettings, budget: Budget
) -> ChatPrompt:
    tools = chat.callable_tools()
    images = await _images(model, chat, settings, budget)
    if images and chat.keep_last:
        message = "`truncate_prompt_tokens` could cut an image; leave one of the two out"
        raise bad_request(message, "truncate_prompt_tokens")

    def work() -> tuple[list[int], list[Tile], dict[bytes, bytes], ReplyStart]:
        text, begins = render(model.card, chat)
        tokens = encode(model, [_with_images(model, text, images)], chat.keep_last)
        return tokens, *_tiles(model.card, tokens, images), begins

    tokens, tiles, pixels, begins = await with_template(work)
    must_call = chat.choice.mode == "required"
    is_trained = model.card.markup.is_trained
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
    card, images = model.card, await _images(model, chat, settings, budget, must_fit=False)

    def work() -> int:
        text, _ = render(card, chat)
        return sum(map(len, card.tokenizer.chunks(_with_images(model, text, images))))

    return await with_template(work)
