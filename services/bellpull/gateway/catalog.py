"""The engines that a gateway knows of, and the models that they serve."""

import asyncio
import logging
import random
import time
from dataclasses import dataclass, field

from bellpull.bus.base import Bus
from bellpull.gateway.errors import ApiError, bad_request, quoted
from bellpull.gateway.fleet.startups import Startups
from bellpull.gateway.prompt.detect import habits_of
from bellpull.gateway.prompt.template import ChatTemplate
from bellpull.gateway.settings import GatewaySettings
from bellpull.gateway.text.tokenizer import Tokenizer
from bellpull_schemas import subjects
from bellpull_schemas.messages import CardRequest, EngineStatus, ModelCard, Submit, weights_of

ENGINE_SILENCE_TICKS = 6
CARD_RETRY_TICKS = 8

log = logging.getLogger(__name__)


class Language:
    """A model's card, made ready for use."""

    def __init__(self, card: ModelCard, template: str | None = None) -> None:
        self.token_ids = card.token_ids
        self.vocabulary = card.vocabulary
        self.tokenizer = Tokenizer(card)
        self.template = ChatTemplate(template or card.chat_template, card.bos_token, card.eos_token)
        self.habits = habits_of(self.template, self.tokenizer)
        self.vision = card.vision
        self.sampling = card.sampling
        self.image_marker = self.tokenizer.decode([card.vision.token] if card.vision else [])


@dataclass
class Model:
    name: str
    language: Language
    context: int
    kv_tokens: int
    created: int = field(default_factory=lambda: int(time.time()))

    @property
    def longest(self) -> int:
        """In tokens, for a prompt and its reply together."""
        return min(self.context, self.kv_tokens)


class Catalog:
    def __init__(self, bus: Bus, gateway: str, settings: GatewaySettings) -> None:
        self.engines: dict[str, EngineStatus] = {}
        self.version = 0  # of `engines`
        self.broken: dict[str, str] = {}  # why a card cannot be used, by its digest
        self.startups = Startups()
        self._bus = bus
        self._gateway = gateway
        self._settings = settings
        self._silence: dict[str, int] = {}
        # A model outlives its engines, so that its requests can wait for the next one.
        self._models: dict[str, Model] = {}
        self._languages: dict[str, Language] = {}
        self._mixed: dict[str, set[str]] = {}  # the weights that were last seen, by model
        self._asked: dict[str, int] = {}  # ticks until a card is asked for again
        self._parsing: dict[str, asyncio.Task[None]] = {}

    def on_status(self, status: EngineStatus) -> None:
        self._silence[status.engine] = 0
        if self.engines.get(status.engine) != status:
            self.engines[status.engine] = status
            self.version += 1
            self._refresh()

    def on_card(self, card: ModelCard) -> None:
        if card.digest not in self._languages and card.digest not in self._parsing:
            self._parsing[card.digest] = asyncio.create_task(self._parse(card))

    async def _parse(self, card: ModelCard) -> None:
        try:
            template = self._settings.chat_template
            self._languages[card.digest] = await asyncio.to_thread(Language, card, template)
        except Exception as error:  # the tokenizers package raises nothing narrower
            self.broken[card.digest] = f"the model's tokenizer is corrupt: {str(error)[:200]!r}"
            log.error("%s", self.broken[card.digest])
        del self._parsing[card.digest]
        self._refresh()

    def tick(self) -> None:
        self.startups.tick()
        self._asked = {digest: left - 1 for digest, left in self._asked.items() if left > 1}
        for engine in list(self._silence):
            self._silence[engine] += 1
            if self._silence[engine] > ENGINE_SILENCE_TICKS:
                del self._silence[engine], self.engines[engine]
                self.version += 1
        self._refresh()

    def _refresh(self) -> None:
        by_model: dict[str, list[EngineStatus]] = {}
        for status in self.engines.values():
            if status.card not in self._languages:
                self._ask_for(status.card)
            elif not status.draining:
                by_model.setdefault(status.model, []).append(status)
        for name, engines in by_model.items():
            newest = max(engines, key=lambda status: (status.started, status.engine))
            language = self._languages[newest.card]
            same = [status for status in engines if status.token_ids == language.token_ids]
            largest = max(same, key=lambda status: status.longest)
            model = Model(name, language, largest.context, largest.kv_tokens)
            self._warn_if_mixed(name, engines)
            model.created = self._models.get(name, model).created
            self._models[name] = model

    def _ask_for(self, digest: str) -> None:
        if digest in self._asked or digest in self._parsing or digest in self.broken:
            return
        self._asked[digest] = CARD_RETRY_TICKS
        engine = random.choice([s.engine for s in self.engines.values() if s.card == digest])
        self._bus.publish(subjects.engine(engine), CardRequest(self._gateway))

    def _warn_if_mixed(self, name: str, engines: list[EngineStatus]) -> None:
        weights = {weights_of(status.fingerprint) for status in engines}
        if len(weights) > 1 and weights != self._mixed.get(name):
            listed = ", ".join(f"{s.engine} has {weights_of(s.fingerprint)}" for s in engines)
            log.warning(
                "%r is served with different weights (%s), so its text depends on the engine; "
                "give each set of weights an --alias of its own",
                *(name, listed),
            )
        self._mixed[name] = weights

    def _engines_of(self, name: str, token_ids: str) -> list[EngineStatus]:
        own = (s for s in self.engines.values() if s.model == name and s.token_ids == token_ids)
        return [status for status in own if not status.halted]

    def _steady(self, model: Model) -> list[EngineStatus]:
        return [s for s in self._engines_of(model.name, model.language.token_ids) if not s.draining]

    def served(self) -> list[Model]:
        return [model for model in self._models.values() if self._steady(model)]

    def weights_for(self, model: Model, longest: int, seed: int) -> str:
        """One set for all the sequences of a request, which may go to several engines."""
        found = sorted(
            weights_of(s.fingerprint) for s in self._steady(model) if s.longest >= longest
        )
        return found[seed % len(found)] if found else ""

    def lacks_for(self, submit: Submit) -> str | None:
        """The kind of engine that these sequences need, if there is none."""
        wanted = f"engine for {submit.model!r}"
        # A draining engine still takes what is bound to its weights.
        engines = self._engines_of(submit.model, submit.token_ids)
        if not (engines := [status for status in engines if submit.weights or not status.draining]):
            return wanted
        if submit.weights:
            wanted += f" with the weights {submit.weights}"
            if not (engines := [s for s in engines if weights_of(s.fingerprint) == submit.weights]):
                return wanted
        if all(status.longest < submit.room for status in engines):
            return f"{wanted} that has room for {submit.room} tokens"
        return None

    @property
    def lacks_cards(self) -> bool:
        """Whether an engine has been heard of whose model cannot be used yet."""
        cards = {status.card for status in self.engines.values()}
        return not cards <= self._languages.keys() | self.broken.keys()

    def why_no_model(self) -> ApiError:
        if self.lacks_cards or self.startups.is_loading:
            return ApiError(503, "a model is still loading; retry when /health is 200", "loading")
        if any(status.halted for status in self.engines.values()):
            return ApiError(503, "the engine is hung; its log has the cause", "unavailable")
        if any(status.card in self.broken for status in self.engines.values()):
            message = "the model's tokenizer is corrupt; the gateway's log has the cause"
        elif self.startups.failure:
            message = "no engine is running: the last one could not load its model"
        else:
            message = "no engine is running; start one, or see in its log why it ended"
        return ApiError(503, message, "no_engine")

    def find(self, name: str | None) -> Model:
        if name in self._models:
            return self._models[name]
        models = self.served() or list(self._models.values())
        if not models or any(status.model == name for status in self.engines.values()):
            raise self.why_no_model()
        if len(models) == 1 and (not name or self._settings.is_alone):
            return models[0]
        names = ", ".join(repr(model.name) for model in models)
        if not name:
            raise bad_request(f"several models are served; set `model` to one of {names}", "model")
        message = f"the model {quoted(name)} is not served; use one of {names}"
        raise ApiError(404, message, "model_not_found", "model")
