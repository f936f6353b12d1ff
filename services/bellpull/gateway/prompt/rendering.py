"""Writes a conversation out with the model's chat template."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import msgspec

from bellpull.gateway.errors import ApiError
from bellpull.gateway.output.markup.base import Message, ReplyStart, Tool
from bellpull.gateway.prompt.conversation import Conversation, left_out
from bellpull.gateway.prompt.declarations import declared, in_description
from bellpull.gateway.prompt.history import fit_to_template, strictly_alternating
from bellpull.gateway.prompt.images.sources import ImageSource
from bellpull.gateway.prompt.model import ParsedCard
from bellpull.gateway.prompt.probes import TemplateCaps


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


def _with_parts(turns: list[Message], caps: TemplateCaps, image: str) -> list[Message]:
    return [
        {**turn, "content": _as_parts(turn["content"], image)}
        if caps.needs_parts or (image and image in turn["content"])
        else turn
        for turn in turns
    ]


def _attempts(
    messages: list[Message], tools: tuple[Tool, ...], card: ParsedCard
) -> Iterator[tuple[list[Message], list[dict[str, Any]] | None]]:
    """The messages and tools to give the template, and what to give it each time that it fails."""
    markup, listed = card.markup, None
    if is_declared := bool(tools) and markup.is_in_template:
        listed = [markup.declared(declared(tool, card.schema_caps)) for tool in tools]
    yield messages, listed
    yield strictly_alternating(messages), listed
    # Some templates trip over a schema, and some loop over `tools` even if it is None.
    yield messages, [in_description(tool).for_template() for tool in tools if is_declared]


def _rendered(
    card: ParsedCard, messages: list[Message], tools: tuple[Tool, ...], variables: dict[str, Any]
) -> str:
    template, caps, image = card.template, card.caps, card.image_marker
    if tools or any("tool_calls" in message for message in messages):
        template, caps = card.tool_template, card.tool_caps
    variables, errors = caps.with_known_effort(variables), []
    for turns, listed in _attempts(
        fit_to_template(messages, tools, card.markup, caps), tools, card
    ):
        given = variables | ({} if listed is None else {"tools": listed})
        try:
            text = template.render(_with_parts(turns, caps, image), given)
            if image and text.count(image) < sum(turn["content"].count(image) for turn in turns):
                # It shows only the text of some roles, such as a tool's, so markers go in as text.
                return template.render(_with_parts(turns, caps, ""), given)
            return text
        except ApiError as error:
            errors.append(error)
    raise errors[0]


def _with_readable_results(message: Message, card: ParsedCard) -> Message:
    """An agent keeps a tool's result in its history, so a refusal would end the conversation."""
    if card.vision or message["role"] != "tool":
        return message
    parts = [part if isinstance(part, str) else left_out("An image") for part in message["content"]]
    return {**message, "content": parts}


def render(card: ParsedCard, chat: Conversation) -> tuple[str, ReplyStart]:
    """Only the template may write special tokens. The client's are escaped, and stay text."""
    markup, image = card.markup, card.image_marker
    escape = partial(_map_strings, change=card.tokenizer.escape_special)
    shown = () if chat.choice.mode == "none" else chat.tools
    tools = tuple(Tool(t.name, escape(t.description), escape(t.parameters)) for t in shown)
    messages = [_with_readable_results(message, card) for message in escape(chat.messages)]
    messages = [{**m, "content": _joined(m["content"], image)} for m in messages]
    prefill, last = "", messages[-1]
    if chat.continues and messages[1:] and last["role"] == "assistant" and "tool_calls" not in last:
        prefill = messages.pop()["content"]
    variables = escape(chat.variables)
    if chat.answer and chat.answer.kind == "schema":
        variables.setdefault("response_format", escape(chat.answer.source))
    if tools:
        listed = msgspec.json.encode([tool.for_template() for tool in tools])
        variables["functions"] = msgspec.json.format(listed).decode()
    return markup.finish_prompt(_rendered(card, messages, tools, variables), prefill)
