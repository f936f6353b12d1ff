"""The models that the fleet serves. Each model's card is fetched from one of its engines."""

import asyncio
import logging
import random
import time

from bellpull.bus.base import Bus, Headers
from bellpull.bus.cards import CardFetch
from bellpull.gateway.errors import ApiError, bad_request, quoted, unavailable
from bellpull.gateway.fleet import FleetStatus
from bellpull.gateway.prompt.model import ParsedCard, ServedModel
from bellpull.gateway.settings import GatewaySettings
from bellpull_schemas import subjects
from bellpull_schemas.messages import (
    CardPiece,
    CardRequest,
    EngineStatus,
    Message,
    ModelCard,
    weights_of,
)

log = logging.getLogger(__name__)


class Catalog:
    def __init__(
        self, bus: Bus, gateway: str, fleet: FleetStatus, settings: GatewaySettings
    ) -> None:
        self.broken: dict[str, str] = {}  # why a card cannot be used, by its digest
        self._bus = bus
        self._gateway = gateway
        self._fleet = fleet
        self._settings = settings
        # A model outlives its engines, so that its requests can wait for the next one.
        self._models: dict[str, ServedModel] = {}
        self._weights: dict[str, set[str]] = {}  # that were last seen, by model
        self._cards: dict[str, ParsedCard] = {}  # these three are by digest
        self._fetching: dict[str, CardFetch] = {}
        self._parsing: dict[str, asyncio.Task[None]] = {}
        bus.subscribe(subjects.cards(gateway), self._on_piece)

    def _on_piece(self, piece: Message, headers: Headers) -> None:
        if not isinstance(piece, CardPiece) or piece.digest not in self._fetching:
            return
        if (card := self._fetching[piece.digest].add(piece)) is None:
            self._request_card(piece.digest)
            return
        del self._fetching[piece.digest]
        self._bus.deliver(subjects.gateway(self._gateway), card, {})  # which leads to `on_card`

    def on_card(self, card: ModelCard) -> None:
        if card.digest not in self._cards and card.digest not in self._parsing:
            self._parsing[card.digest] = asyncio.create_task(self._parse(card))

    async def _parse(self, card: ModelCard) -> None:
        try:
            template = self._settings.chat_template
            self._cards[card.digest] = await asyncio.to_thread(ParsedCard, card, template)
        except Exception as error:  # the tokenizers package raises nothing narrower
            self.broken[card.digest] = f"the model's tokenizer is corrupt: {str(error)[:200]!r}"
            log.error("%s", self.broken[card.digest])
        del self._parsing[card.digest]
        self.refresh()

    def tick(self) -> None:
        offered = {status.card for status in self._fleet.engines.values()}
        self._fetching = {card: fetch for card, fetch in self._fetching.items() if card in offered}
        for fetch in self._fetching.values():
            fetch.tick()
        self.refresh()

    def refresh(self) -> None:
        by_model: dict[str, list[EngineStatus]] = {}
        for status in self._fleet.engines.values():
            if status.card not in self._cards:
                self._request_card(status.card)
            elif not status.draining:
                by_model.setdefault(status.model, []).append(status)
        for name, engines in by_model.items():
            newest = max(engines, key=lambda status: (status.started, status.engine))
            card = self._cards[newest.card]
            same = [status for status in engines if status.token_ids == card.token_ids]
            largest = max(same, key=lambda status: status.longest)
            created = self._models[name].created if name in self._models else int(time.time())
            self._models[name] = ServedModel(name, card, largest.context, largest.longest, created)
            self._warn_if_mixed(name, engines)

    def _request_card(self, digest: str) -> None:
        engines = [
            status.engine for status in self._fleet.engines.values() if status.card == digest
        ]
        if not engines or digest in self._parsing or digest in self.broken:
            return
        for piece in self._fetching.setdefault(digest, CardFetch()).take_wanted():
            request = CardRequest(self._gateway, piece)
            self._bus.publish(subjects.engine(random.choice(engines)), request)

    def _warn_if_mixed(self, name: str, engines: list[EngineStatus]) -> None:
        weights = {weights_of(status.fingerprint) for status in engines}
        if len(weights) > 1 and weights != self._weights.get(name):
            listed = ", ".join(f"{s.engine} has {weights_of(s.fingerprint)}" for s in engines)
            log.warning(
                "%r is served with different weights (%s), so its text depends on the engine; "
                "give each set of weights an --alias of its own",
                *(name, listed),
            )
        self._weights[name] = weights

    def served(self) -> list[ServedModel]:
        return [m for m in self._models.values() if self._fleet.serving(m.name, m.card.token_ids)]

    @property
    def lacks_cards(self) -> bool:
        """Whether an engine has been heard of whose model cannot be used yet."""
        cards = {status.card for status in self._fleet.engines.values()}
        return not cards <= self._cards.keys() | self.broken.keys()

    def why_no_model(self) -> ApiError:
        engines = self._fleet.engines.values()
        if self._fleet.is_loading and (missing := self._fleet.loading_waits_for):
            return ApiError(503, f"an engine waits for {missing}; its log says more", "loading")
        if lacking := self._fleet.lost_stage():
            return unavailable(lacking)
        if self.lacks_cards or self._fleet.is_loading:
            return ApiError(503, "a model is still loading; retry when /health is 200", "loading")
        if any(status.halted for status in engines):
            return unavailable("the engine is hung; its log has the cause")
        if any(status.card in self.broken for status in engines):
            message = "the model's tokenizer is corrupt; the gateway's log has the cause"
        elif self._fleet.load_error:
            message = "no engine is running: the last one could not load its model"
        else:
            message = "no engine is running; start one, or see in its log why it ended"
        return ApiError(503, message, "no_engine")

    def find(self, name: str | None) -> ServedModel:
        if name in self._models:
            return self._models[name]
        models = self.served() or list(self._models.values())
        if not models or any(status.model == name for status in self._fleet.engines.values()):
            raise self.why_no_model()
        if len(models) == 1 and (not name or self._settings.is_alone):
            return models[0]
        names = ", ".join(repr(model.name) for model in models)
        if not name:
            raise bad_request(f"several models are served; set `model` to one of {names}", "model")
        message = f"the model {quoted(name)} is not served; use one of {names}"
        raise ApiError(404, message, "model_not_found", "model")
