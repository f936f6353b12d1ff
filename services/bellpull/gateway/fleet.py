"""The hosts, the engines and the allocator, as their heartbeats show them to a gateway."""

from typing import NamedTuple, get_args

from msgspec.structs import replace

from bellpull.bus.silence import Silence
from bellpull.gateway.observability.services import Services
from bellpull_schemas.hosts import HostStatus, ModelState, Offer
from bellpull_schemas.messages import TICK_S, AdapterUse, EngineStatus, Submit, weights_of

SILENCE_TICKS = 6
# A failure to load is remembered for longer than Docker's longest pause between restarts.
FAILURE_TICKS = round(90 / TICK_S)

_READIEST_FIRST = get_args(ModelState)


class Target(NamedTuple):
    """What an engine must have, to take a request's sequences."""

    model: str
    token_ids: str  # a digest of what each id stands for
    adapters: list[AdapterUse]


def _pinned(host: HostStatus) -> tuple[str, ...]:
    return tuple(offer.name for offer in host.offers if offer.is_pinned)


class FleetStatus:
    def __init__(self, services: Services) -> None:
        self.services = services  # which say why one is missing
        self.engines: dict[str, EngineStatus] = {}
        self.hosts: dict[str, HostStatus] = {}
        self.offers: dict[str, Offer] = {}  # by model, from the host that is readiest to serve it
        self.version = 0  # of all three
        self.load_error = ""  # the latest; it may name paths, so /health does not show it
        self._live_engines = Silence[str](SILENCE_TICKS)
        self._live_hosts = Silence[str](SILENCE_TICKS)
        self._allocator = Silence[None](SILENCE_TICKS)
        self._failed = Silence[tuple[str, ...]](FAILURE_TICKS)  # hosts, by their pinned models

    def on_engine(self, status: EngineStatus) -> bool:
        """Returns whether anything has changed."""
        if status.draining and status.halted:  # it has closed
            self._live_engines.forget(status.engine)
            is_news = self.engines.pop(status.engine, None) is not None
        else:
            self._live_engines.heard(status.engine)
            is_news = self.engines.get(status.engine) != status
            self.engines[status.engine] = status
        self.version += is_news
        return is_news

    def on_host(self, status: HostStatus) -> bool:
        """Returns whether anything but its free memory has changed."""
        known = self.hosts.get(status.host)
        self._live_hosts.heard(status.host)
        self.hosts[status.host] = status
        if status.error:
            self.load_error = status.error
            self._failed.heard(_pinned(status))
            self.hosts[status.host] = HostStatus(status.host, [])
        elif known and replace(known, free_bytes=status.free_bytes) == status:
            return False
        self._sum_up_offers()
        return True

    def _sum_up_offers(self) -> None:
        offers = [offer for host in self.hosts.values() for offer in host.offers]
        offers.sort(key=lambda offer: _READIEST_FIRST.index(offer.state), reverse=True)
        self.offers = {offer.name: offer for offer in offers}
        self.version += 1

    def on_allocator(self) -> None:
        self._allocator.heard(None)

    def tick(self) -> None:
        self._allocator.tick()
        for host in self._live_hosts.tick():
            del self.hosts[host]
            self._sum_up_offers()
        if self._failed.tick() and not list(self._failed):
            self.load_error = ""
        for engine in self._live_engines.tick():
            del self.engines[engine]
            self.version += 1

    @property
    def has_allocator(self) -> bool:
        return None in self._allocator

    @property
    def starting(self) -> list[HostStatus]:
        """A host that is restarted with the models that it just failed on does not count."""
        return [h for h in self.hosts.values() if h.is_starting and _pinned(h) not in self._failed]

    @property
    def loading_waits_for(self) -> str:
        return next((host.waits_for for host in self.starting if host.waits_for), "")

    @property
    def is_loading(self) -> bool:
        return bool(self.starting)

    def can_load(self, model: str) -> bool:
        """Whether it is not loaded, and a host would load it if asked."""
        offer = self.offers.get(model)
        return offer is not None and not offer.is_pinned and offer.state not in ("loaded", "failed")

    def serving(self, model: str, token_ids: str, or_draining: bool = False) -> list[EngineStatus]:
        own = (s for s in self.engines.values() if s.model == model and s.token_ids == token_ids)
        return [s for s in own if not s.halted and (or_draining or not s.draining)]

    def choose_weights(self, target: Target, room: int, lot: int) -> str:
        """One set for all the sequences of a request, which may go to several engines."""
        digests = {use.digest for use in target.adapters}
        found = sorted(
            weights_of(status.fingerprint)
            for status in self.serving(target.model, target.token_ids)
            if status.longest >= room and digests.issubset(status.adapters.values())
        )
        return found[lot % len(found)] if found else ""

    def lost_stage(self, model: str | None = None) -> str | None:
        """Describes an engine that is running but lacks a stage, of this model or of any."""
        lacking = (s for s in self.engines.values() if s.waits_for and model in (None, s.model))
        said = (f"the engine has lost a stage, and waits for {s.waits_for}" for s in lacking)
        return next(said, None)

    def missing_engine(self, submit: Submit) -> str | None:
        """Describes the engine that these sequences need, if there is none."""
        wanted = f"engine for {submit.model!r}"
        # A draining engine still takes what is bound to its weights.
        if not (engines := self.serving(submit.model, submit.token_ids, bool(submit.weights))):
            return wanted
        if submit.weights:
            wanted += f" with the weights {submit.weights}"
            if not (engines := [s for s in engines if weights_of(s.fingerprint) == submit.weights]):
                return wanted
        if digests := {use.digest for use in submit.adapters}:
            wanted += " with this request's adapters"
            if not (engines := [s for s in engines if digests.issubset(s.adapters.values())]):
                return wanted
        if all(status.longest < submit.room for status in engines):
            return f"{wanted} that has room for {submit.room} tokens"
        return None
