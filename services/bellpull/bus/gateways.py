"""Tells a service that holds attempts which of them their gateways have given up."""

from collections.abc import Callable, Collection

from bellpull.bus.base import Bus, Headers
from bellpull.bus.silence import Silence
from bellpull_schemas import subjects
from bellpull_schemas.messages import Cancel, Heartbeat, Message

SILENCE_TICKS = 12

Drop = Callable[[str, Collection[int] | None], None]  # a gateway, and its attempts; None for all


class GatewayWatch:
    def __init__(self, bus: Bus, drop: Drop) -> None:
        self._bus = bus
        self._drop = drop
        self._silence = Silence[str](SILENCE_TICKS)
        bus.subscribe(subjects.FROM_GATEWAYS, self._receive)

    def close(self) -> None:
        self._bus.unsubscribe(subjects.FROM_GATEWAYS, self._receive)

    def expect(self, gateway: str) -> None:
        """Watches a gateway from now on, since it may die before its first heartbeat arrives."""
        if gateway not in self._silence:
            self._silence.heard(gateway)

    def _receive(self, message: Message, headers: Headers) -> None:
        match message:
            case Cancel(gateway, attempts):
                self._drop(gateway, set(attempts))
            case Heartbeat(gateway):
                self._silence.heard(gateway)

    def tick(self) -> None:
        for gateway in self._silence.tick():
            self._drop(gateway, None)
