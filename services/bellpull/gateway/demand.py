"""Asks hosts for the models that requests are waiting for."""

from zlib import crc32

from bellpull.bus.base import Bus
from bellpull.gateway.fleet import FleetStatus
from bellpull_schemas import subjects
from bellpull_schemas.hosts import HostStatus, LoadRequest, Offer, UnloadRequest


def _rank(host: HostStatus, offer: Offer) -> tuple[bool, bool, bool, int]:
    """Every gateway picks the same host: one that has begun, or else one that has the memory."""
    has_begun = offer.state in ("loaded", "loading", "waiting")
    has_room = offer.facts is not None and host.free_bytes > 2 * offer.facts.file_bytes
    return (
        has_begun,
        offer.state != "unloading",
        has_room,
        crc32(f"{host.host}{offer.name}".encode()),
    )


class Demand:
    def __init__(self, bus: Bus, fleet: FleetStatus) -> None:
        self._bus = bus
        self._fleet = fleet
        self._asked: set[str] = set()  # in this tick

    def _on_demand(self, model: str) -> list[tuple[HostStatus, Offer]]:
        offers = ((host, offer) for host in self._fleet.hosts.values() for offer in host.offers)
        return [(h, o) for h, o in offers if o.name == model and not o.is_pinned]

    def ask_for(self, model: str) -> None:
        """Call it every tick, until the model is served."""
        if model in self._asked:
            return
        self._asked.add(model)
        if able := [pair for pair in self._on_demand(model) if pair[1].state != "failed"]:
            host, _ = max(able, key=lambda pair: _rank(*pair))
            self._bus.publish(subjects.host(host.host), LoadRequest(model))

    def unload(self, model: str) -> bool:
        """Returns whether any host loads it on demand."""
        for host, _ in (offers := self._on_demand(model)):
            self._bus.publish(subjects.host(host.host), UnloadRequest(model))
        return bool(offers)

    def tick(self) -> None:
        self._asked.clear()
