"""A model, as far as a gateway needs it to turn text into tokens and back."""

from dataclasses import dataclass

from bellpull.gateway.prompt.detect import detect_caps, detect_markup
from bellpull.gateway.prompt.template import ChatTemplate
from bellpull.gateway.text.tokenizer import Tokenizer
from bellpull_schemas.messages import ModelCard


class ParsedCard:
    def __init__(self, card: ModelCard, template: str | None = None) -> None:
        self.token_ids = card.token_ids
        self.vocabulary = card.vocabulary
        self.vision = card.vision
        self.sampling = card.sampling
        self.tokenizer = Tokenizer(card)
        self.template = ChatTemplate(template or card.chat_template, card.bos_token, card.eos_token)
        self.caps = detect_caps(self.template)
        self.markup = detect_markup(self.template, self.tokenizer)
        self.image_marker = self.tokenizer.decode([card.vision.token] if card.vision else [])


@dataclass
class ServedModel:
    name: str
    card: ParsedCard
    context: int  # these two are its largest engine's, as in EngineStatus
    longest: int
    created: int = 0  # seconds since 1970
