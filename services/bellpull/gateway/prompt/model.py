"""A model as a gateway needs it. Its chat template is tried out, to learn what the model takes."""

import re
from dataclasses import dataclass, field
from typing import Any

from bellpull.gateway.errors import ApiError
from bellpull.gateway.fleet import Target
from bellpull.gateway.output.markup.base import Markup, Tool
from bellpull.gateway.output.markup.gemma import Gemma4
from bellpull.gateway.output.markup.harmony import Harmony
from bellpull.gateway.output.markup.json_calls import (
    Generic,
    Granite,
    Hermes,
    Llama3,
    Mistral,
    MistralList,
)
from bellpull.gateway.output.markup.tagged import ThinkingTags
from bellpull.gateway.output.markup.xml_calls import Xml
from bellpull.gateway.prompt.declarations import SchemaCaps
from bellpull.gateway.prompt.template import ChatTemplate
from bellpull.gateway.text.tokenizer import Tokenizer
from bellpull_schemas.cards import ModelCard
from bellpull_schemas.messages import AdapterUse, Task

_TAGGED = (Gemma4, Xml, Hermes, Mistral, MistralList, Llama3)
_THINKING = (
    ThinkingTags("<|channel>", "<channel|>", "thought\n", recurs=True),
    ThinkingTags("[THINK]", "[/THINK]", recurs=True),
    ThinkingTags("<think>", "</think>"),
)
_WRAPPERS = ("<response>", "</response>")  # Granite 3.3

_PROBE = "Zq7probe"
_TOOL = Tool("lookup", _PROBE, {"type": "object", "properties": {"key": {"type": "string"}}})
_CALL = {"name": _TOOL.name, "arguments": {"key": "Zq7value"}}
_CALLED: list[dict[str, Any]] = [
    {"role": "user", "content": "a"},
    {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"id": "a" * 9, "type": "function", "function": _CALL}],
    },
    {"role": "tool", "content": "b", "name": _TOOL.name, "tool_call_id": "a" * 9},
]


def _rendered(template: ChatTemplate, messages: list[dict[str, Any]], **variables: Any) -> str:
    try:
        return template.render(messages, variables)
    except ApiError:
        return ""


def detect_markup(template: ChatTemplate, tokenizer: Tokenizer) -> Markup:
    source = template.source
    thinking = next(
        (t for t in _THINKING if t.closer in source or t.closer in tokenizer.added), None
    )
    if thinking and _WRAPPERS[0] in source:
        thinking = thinking._replace(wrappers=_WRAPPERS)
    text = _rendered(template, _CALLED, tools=[_TOOL.for_template()])
    if re.search(Harmony.signature, text):
        return Harmony()
    if _PROBE in text and "Zq7value" in text:
        for kind in _TAGGED:
            if re.search(kind.signature, text):
                return kind(thinking)
    if _PROBE in text and re.search(Granite.signature, text):
        return Granite(thinking)
    return Generic(thinking)


class TemplateCaps:
    """Which conversations a chat template shows in full."""

    def __init__(self, template: ChatTemplate) -> None:
        def shows(content: Any, *roles: str, at: int = 0) -> bool:
            messages = [{"role": role, "content": "a"} for role in roles]
            messages[at]["content"] = content
            # Some templates loop over `tools` even if it is None.
            text = _rendered(template, messages) or _rendered(template, messages, tools=[])
            return _PROBE in text

        # Some templates want `content` as a list of parts, and not as a string.
        as_parts = [{"type": "text", "text": _PROBE}]
        self.needs_parts = not shows(_PROBE, "user") and shows(as_parts, "user")
        probe = as_parts if self.needs_parts else _PROBE
        self.takes_system = shows(probe, "system", "user")
        later = ("system", "user", "assistant", "system", "user")
        self.takes_later_system = shows(probe, *later, at=3)
        # Mistral Nemo's puts the system message in the last turn, and only if that is the user's.
        after_result = _rendered(template, [{"role": "system", "content": probe}, *_CALLED])
        self.drops_system_after_result = "Zq7value" in after_result and _PROBE not in after_result
        self.takes_repeated_roles = shows(probe, "user", "user")


class ParsedCard:
    def __init__(self, card: ModelCard, template: str | None = None) -> None:
        self.token_ids = card.token_ids
        self.vocabulary = card.vocabulary
        self.vision = card.vision
        self.vectors = card.vectors
        self.task: Task = card.vectors.task if card.vectors else "generate"
        self.infill = card.infill
        self.has_template = bool(template or card.chat_template)
        self.sampling = card.sampling
        self.tokenizer = Tokenizer(card)
        tokens: dict[str, Any] = {**card.special_tokens}
        tokens |= {"bos_token": card.bos_token, "eos_token": card.eos_token}
        self.template = self.tool_template = ChatTemplate(template or card.chat_template, **tokens)
        self.caps = self.tool_caps = TemplateCaps(self.template)
        if card.tool_use_template and not template:
            self.tool_template = ChatTemplate(card.tool_use_template, **tokens)
            self.tool_caps = TemplateCaps(self.tool_template)
        self.markup = detect_markup(self.tool_template, self.tokenizer)
        self.schema_caps = SchemaCaps(
            lambda tool: _rendered(self.tool_template, _CALLED[:1], tools=[tool.for_template()])
        )
        self.image_marker = self.tokenizer.decode([card.vision.token] if card.vision else [])


@dataclass
class ServedModel:
    name: str
    card: ParsedCard
    context: int  # these two are its largest engine's, as in EngineStatus
    longest: int
    created: int = 0  # seconds since 1970
    adapters: dict[str, str] = field(default_factory=dict)  # all its engines' digests, by name
    picked: list[AdapterUse] = field(default_factory=list)  # by one request
    shown_name: str = ""  # for replies, if the request named an adapter

    def __post_init__(self) -> None:
        self.shown_name = self.shown_name or self.name

    @property
    def target(self) -> Target:
        return Target(self.name, self.card.token_ids, self.picked)
