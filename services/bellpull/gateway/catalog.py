"""The models that the fleet serves. Each model's card is fetched from one of its engines."""

import asyncio
import logging
import random
import time
from dataclasses import replace

from bellpull.bus.base import Bus, Headers
from bellpull.bus.cards import CardFetch
from bellpull.gateway.errors import ApiError, unavailable
from bellpull.gateway.fleet import FleetStatus
from bellpull.gateway.listings import Listing, choose, with_adapters
from bellpull.gateway.prompt.model import ParsedCard, ServedModel
from bellpull.gateway.settings import GatewaySettings
from bellpull_schemas import subjects
from bellpull_schemas.cards import CardPiece, CardRequest, ModelCard
from bellpull_schemas.messages import AdapterUse, EngineStatus, Message, Task, weights_of

UNUSED_CARDS = 4  # kept parsed, for models that may be loaded again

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
        self._known: dict[str, Listing] | None = None  # until it is next needed
        self._changed = asyncio.Event()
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
            adapters: dict[str, str] = {}
            for status in sorted(same, key=lambda s: (s.started, s.engine), reverse=True):
                adapters |= {
                    n: digest for n, digest in status.adapters.items() if n not in adapters
                }
            sizes = (largest.context, largest.longest)
            self._models[name] = ServedModel(name, card, *sizes, created, adapters)
            self._warn_if_mixed(name, engines)
        self._forget_unloaded()
        self._known = None
        changed, self._changed = self._changed, asyncio.Event()
        changed.set()

    def _forget_unloaded(self) -> None:
        """A folder may have many models, and each one's tokenizer takes tens of megabytes."""
        running = {status.model for status in self._fleet.engines.values()}
        for name in [n for n in self._models if n not in running and self._fleet.can_load(n)]:
            del self._models[name]
        used = {model.card for model in self._models.values()}
        offered = {status.card for status in self._fleet.engines.values()}
        unused = [d for d, card in self._cards.items() if card not in used and d not in offered]
        for digest in unused[:-UNUSED_CARDS]:
            del self._cards[digest]

    async def changed(self) -> None:
        """Returns at the next news, or the next tick."""
        await self._changed.wait()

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
        engines, services = self._fleet.engines.values(), self._fleet.services
        if services.bus_outage:
            return ApiError(503, services.bus_outage.reason, "no_engine")
        if missing := self._fleet.loading_waits_for:
            return ApiError(503, f"an engine waits for {missing}; its log says more", "loading")
        if lacking := self._fleet.lost_stage():
            return unavailable(lacking)
        if self.lacks_cards or self._fleet.is_loading:
            return ApiError(503, "a model is still loading; retry when /health is 200", "loading")
        if any(status.halted for status in engines):
            return unavailable("the engine is hung; its log has the cause")
        if any(status.card in self.broken for status in engines):
            message = "the model's tokenizer is corrupt; the gateway's log has the cause"
        elif any(host.free_bytes for host in self._fleet.hosts.values()):
            message = "--models-dir has no model that can be served; the engine's log says why"
        elif self._fleet.load_error:
            message = "no engine is running: the last one could not load its model"
        elif why := services.why_none("engine"):
            message = f"no engine is running; {why}"
        else:
            message = "no engine is running; start one, or see in its log why it ended"
        return ApiError(503, message, "no_engine")

    @property
    def _is_starting(self) -> bool:
        """Whether a host is starting, and needs nobody's help with it."""
        return self._fleet.is_loading and not self._fleet.loading_waits_for

    def _listing(self, name: str) -> Listing:
        model, offer = self._models.get(name), self._fleet.offers.get(name)
        if model and self._fleet.serving(name, model.card.token_ids):
            return Listing(name, name, "loaded", model, offer, is_listed=True, is_coming=False)
        if offer is None:
            return Listing(name, name, "unloaded", model, None, is_listed=False, is_coming=False)
        if offer.state == "loaded":  # its engine or its card is on the way, unless that has failed
            engines = (s for s in self._fleet.engines.values() if s.model == name)
            is_coming = not any(s.halted or s.card in self.broken for s in engines)
        else:
            is_coming = self._is_starting if offer.is_pinned else offer.state != "failed"
        is_listed = not offer.is_pinned and offer.facts is not None
        state = "loading" if offer.state == "loaded" else offer.state
        return Listing(name, name, state, model, offer, is_listed, is_coming)

    @property
    def known(self) -> dict[str, Listing]:
        if self._known is None:
            running = (status.model for status in self._fleet.engines.values())
            names = dict.fromkeys([*self._models, *running, *sorted(self._fleet.offers)])
            self._known = with_adapters([self._listing(name) for name in names])
        return self._known

    @property
    def listed(self) -> list[Listing]:
        """The models that are served, and those that would be loaded on demand."""
        return [listing for listing in self.known.values() if listing.is_listed]

    def choose(self, name: str | None, task: Task | None = None) -> Listing:
        if not self.known or not (name in self.known or self._models or self.listed):
            if not (coming := [listing for listing in self.known.values() if listing.is_coming]):
                raise self.why_no_model()
            if not name or self._settings.is_alone:
                return coming[0]  # whose task, like the others', may not be known yet
        return choose(self.known, name, task, self._settings.is_alone)

    def awaited(self, name: str | None, task: Task | None = None) -> str | None:
        """The model that a request must wait for, or "" if that is not yet known."""
        if self._settings.is_alone and self._is_starting and name not in self.known:
            return ""
        listing = self.choose(name, task)
        return listing.base if listing.is_coming else None

    def find(self, name: str | None, task: Task | None = None) -> ServedModel:
        listing = self.choose(name, task)
        if (offer := listing.offer) and offer.state == "failed" and listing.state == "failed":
            cause = "does not fit in memory" if offer.is_too_large else "could not be loaded"
            message = f"the model {listing.base!r} {cause}; the engine's log says what to change"
            error = ApiError(503, message, "model_failed", "model")
            error.retry_after_s = 10
            raise error
        if (model := listing.model) is None:
            raise self.why_no_model()
        if not listing.adapter:
            return model
        picked = [AdapterUse(model.adapters[listing.adapter])]
        return replace(model, picked=picked, shown_name=listing.name)
