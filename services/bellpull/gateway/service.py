"""Puts a gateway's parts together, and hands each bus message and each tick to them."""

import asyncio

from bellpull.bus.base import Bus, Headers, Ticker
from bellpull.bus.beacon import Beacon
from bellpull.gateway.catalog import Catalog
from bellpull.gateway.demand import Demand
from bellpull.gateway.failover import Failover
from bellpull.gateway.fleet import FleetStatus
from bellpull.gateway.limits.budget import Budgets
from bellpull.gateway.limits.keyring import Keyring
from bellpull.gateway.limits.ledger import Ledger
from bellpull.gateway.observability.log_sync import LogSync
from bellpull.gateway.observability.metrics import GatewayMetrics
from bellpull.gateway.observability.outages import Outages
from bellpull.gateway.observability.reports import Reports
from bellpull.gateway.observability.request_log import RequestLog
from bellpull.gateway.observability.services import Services
from bellpull.gateway.observability.tracker import RequestTracker
from bellpull.gateway.request_table import RequestTable
from bellpull.gateway.settings import GatewaySettings
from bellpull.gateway.spares import Spares
from bellpull.telemetry.tracing import Tracing
from bellpull_schemas import messages as m
from bellpull_schemas import subjects
from bellpull_schemas.cards import ModelCard
from bellpull_schemas.hosts import HostStatus
from bellpull_schemas.presence import Condition, Presence
from bellpull_schemas.reports import Report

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
        self.is_draining = self.is_closing = False
        self._bus = bus
        self._ticks = self._connected_ticks = 0
        self.knows_fleet = asyncio.Event()
        if settings.is_alone:
            self.knows_fleet.set()
        self.metrics = metrics = GatewayMetrics()
        self.log = RequestLog()
        self.log_sync = LogSync(bus, self.id, self.log)
        self._outages = outages = Outages(self.id)
        self.tracker = tracker = RequestTracker(self.id, tracing, outages, self.log_sync.add_own)
        metrics.processing.set_function(lambda: tracker.running)
        metrics.deferred.set_function(lambda: tracker.queued)
        self.services = Services(bus, self.id, outages, tracker.note_outage)
        self.fleet = fleet = FleetStatus(self.services)
        self.catalog = Catalog(bus, self.id, fleet, settings)
        self.demand = Demand(bus, fleet)
        self.keys = Keyring(settings)
        self.ledger = ledger = Ledger(self.id, self.keys.tokens_per_minute)
        self.budgets = Budgets(settings.budget_bytes, settings.max_connections)
        self.reports = Reports(bus, self.id, self.budgets.reports)
        self.failover = Failover(
            bus, self.id, fleet, ledger, metrics, tracker, settings.engine_wait_s
        )
        self.requests = RequestTable(self.failover, fleet, ledger, self.budgets.replies, metrics)
        count = settings.spare_replies
        self.spares = Spares(count, self.requests, self.failover) if count else None
        shared = (subjects.STATUS, subjects.HOSTS, subjects.PRESENCE, subjects.USAGE)
        for subject in (subjects.gateway(self.id), *shared):
            bus.subscribe(subject, self._receive)
        self._ticker = Ticker(self._tick)
        self._beacon = Beacon(bus, self.id, "gateway", self._condition)

    def _condition(self) -> Condition:
        return Condition("draining" if self.is_draining else "up", queued=self.tracker.queued)

    def begin_drain(self) -> None:
        self.is_draining = True
        if self.spares:  # a drain must not wait for replies that nobody asked for
            self.spares.close()
            self.spares = None

    def close(self) -> None:
        self._ticker.stop()
        self.tracker.close()
        self.log_sync.publish()
        self._beacon.close()

    def problem(self) -> str | None:
        """Why a request would not be served now."""
        if self.is_draining:
            return "this gateway is shutting down"
        coming = (m.offer for m in self.catalog.known.values() if m.is_coming)
        is_starting = self.fleet.is_loading or any(offer and offer.is_pinned for offer in coming)
        if not self.catalog.listed or (self.settings.is_alone and is_starting):
            return self.catalog.why_no_model().message
        if self.fleet.has_allocator:
            return None
        if outage := self.services.bus_outage:
            return outage.reason
        why = self.services.why_none("allocator")
        return "no allocator is running" + (why and f"; {why}")

    def _tick(self) -> None:
        self._outages.tick()
        self.services.tick()
        self.fleet.tick()
        self.demand.tick()
        self.catalog.tick()
        self.failover.tick()
        for model in filter(self.fleet.can_load, self.failover.unserved_models()):
            self.demand.ask_for(model)
        self.requests.deliver_events()
        if self.spares:
            self.spares.tick()
        if usage := self.ledger.take_news():
            self._bus.publish(subjects.USAGE, usage)
        self.tracker.flush()
        self.log_sync.tick()
        self.log.trim()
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
                self.failover.on_frame(message)
            case m.QueueNews():
                self.failover.on_queue_news(message)
            case m.Rejected():
                self.failover.on_rejected(message)
            case m.TileRequest():
                self.failover.on_tile_request(message)
            case m.Usage():
                self.ledger.on_usage(message)
            case m.EngineStatus() if self.fleet.on_engine(message):
                self.catalog.refresh()
            case HostStatus() if self.fleet.on_host(message):
                self.catalog.refresh()
            case Presence():
                self.services.on_presence(message)
                if message.kind == "allocator":
                    self.fleet.on_allocator()
            case ModelCard():
                self.catalog.on_card(message)
            case Report():
                self.reports.on_report(message)
        self.requests.deliver_events()
