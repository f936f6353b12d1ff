"""A model as a gateway needs it."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

from bellpull.gateway.fleet import Target
from bellpull.gateway.prompt.declarations import SchemaCaps
from bellpull.gateway.prompt.probes import TemplateCaps, detect_markup, tool_as_shown
from bellpull.gateway.prompt.template import ChatTemplate
from bellpull.gateway.text.tokenizer import Tokenizer
from bellpull_schemas.cards import ModelCard
from bellpull_schemas.messages import AdapterUse, Task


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
        self.schema_caps = SchemaCaps(partial(tool_as_shown, self.tool_template))
        self.image_marker = card.vision.marker if card.vision else ""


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
