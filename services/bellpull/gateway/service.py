"""The gateway on the bus. Its HTTP side is in api/."""

import asyncio
from functools import partial

from bellpull.bus.base import Bus, Headers, Ticker
from bellpull.gateway.catalog import Catalog
from bellpull.gateway.failover import Dispatcher
from bellpull.gateway.fleet.reports import Reports
from bellpull.gateway.limits.budget import Budgets
from bellpull.gateway.limits.keyring import Keyring
from bellpull.gateway.limits.ledger import Ledger
from bellpull.gateway.observability.llama_metrics import LlamaMetrics
from bellpull.gateway.observability.metrics import GatewayMetrics
from bellpull.gateway.request import Reply
from bellpull.gateway.settings import GatewaySettings
from bellpull.gateway.spares import Spares
from bellpull.telemetry.tracing import Tracing
from bellpull_schemas import messages as m
from bellpull_schemas import subjects

ALLOCATOR_SILENCE_TICKS = 6
# A new gateway has heard every engine after two ticks on the bus. It waits no longer than the
# other two figures for the bus, and for the engines' cards.
HEARD_ALL_TICKS, BUS_WAIT_TICKS, CARD_WAIT_TICKS = 2, 8, 40


class Gateway:
    def __init__(
        self, bus: Bus, tracing: Tracing, settings: GatewaySettings, gateway_id: str | None = None
    ) -> None:
        self.id = gateway_id or subjects.new_id("gateway")
        self.settings = settings
        self.tracer = tracing.tracer
        self.draining = self.is_closing = False
        self._allocator_silence = ALLOCATOR_SILENCE_TICKS + 1
        self._bus = bus
        self._ticks = self._connected_ticks = 0
        self.knows_fleet = asyncio.Event()
        if settings.is_alone:
            self.knows_fleet.set()
        self.metrics = GatewayMetrics()
        self.catalog = Catalog(bus, self.id, settings)
        self.keys = Keyring(settings)
        self.ledger = Ledger(bus, self.id, self.keys.tokens_per_minute)
        self.budgets = Budgets(settings.budget_bytes, settings.most_connections)
        self.reports = Reports(bus, self.id, self.budgets.reports)
        self.dispatcher = Dispatcher(
            bus, self.id, self.catalog, self.ledger, self.metrics, settings.engine_wait_s
        )
        self.llama_metrics = LlamaMetrics(self.dispatcher)
        self.spares = Spares(settings.spare_replies, partial(Reply, self))
        for subject in (
            subjects.gateway(self.id),
            subjects.STATUS,
            subjects.LOADING,
            subjects.STALLS,
            subjects.USAGE,
        ):
            bus.subscribe(subject, self._receive)
        self._ticker = Ticker(self._tick)

    def close(self) -> None:
        self._ticker.stop()

    def problem(self) -> str | None:
        """Why a request would not be served now."""
        if self.draining:
            return "this gateway is shutting down"
        if not self.catalog.served():
            return self.catalog.why_no_model().message
        if self._allocator_silence > ALLOCATOR_SILENCE_TICKS:
            return "no allocator is running"
        return None

    def _tick(self) -> None:
        self._allocator_silence += 1
        self.catalog.tick()
        self.dispatcher.tick()
        self.spares.tick()
        self.ledger.tick()
        if not self.knows_fleet.is_set():
            self._learn_fleet()

    def _learn_fleet(self) -> None:
        self._ticks += 1
        self._connected_ticks += self._bus.is_connected
        is_listening = self._connected_ticks <= HEARD_ALL_TICKS and self._ticks <= BUS_WAIT_TICKS
        is_fetching = self.catalog.lacks_cards and self._ticks <= CARD_WAIT_TICKS
        if not is_listening and not is_fetching:
            self.knows_fleet.set()

    def _receive(self, message: m.Message, headers: Headers) -> None:
        match message:
            case m.Frame():
                self.dispatcher.on_frame(message)
            case m.QueueNews():
                self.dispatcher.on_queue_news(message)
            case m.TileRequest():
                self.dispatcher.on_tile_request(message)
            case m.Usage():
                self.ledger.on_usage(message)
            case m.Rejected():
                self.dispatcher.on_rejected(message)
            case m.EngineStatus():
                self.catalog.on_status(message)
            case m.EngineLoading():
                self.catalog.startups.on_loading(message)
            case m.AllocatorStatus():
                self._allocator_silence = 0
            case m.ModelCard():
                self.catalog.on_card(message)
            case m.Report():
                self.reports.on_report(message)
            case m.StallReport():
                self.reports.on_stall(message)
