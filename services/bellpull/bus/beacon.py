"""Tells the gateways that a service is there, and how it is."""

import os
import socket
from collections.abc import Callable

from bellpull.bus.base import Bus, Headers, Ticker
from bellpull_schemas import subjects
from bellpull_schemas.messages import Message
from bellpull_schemas.presence import Condition, OwnState, Presence, ServiceKind


def _ignore(message: Message, headers: Headers) -> None:
    """The subscription is the answer: a broker keeps it while the process lives, even frozen."""


class Beacon:
    def __init__(
        self,
        bus: Bus,
        service: str,
        kind: ServiceKind,
        condition: Callable[[], Condition] = Condition,
        model: str = "",
    ) -> None:
        self._bus = bus
        self._condition = condition
        machine, pid = socket.gethostname(), os.getpid()
        self._presence = Presence(service, kind, model, machine, pid, 0, Condition())
        bus.subscribe(subjects.ping(service), _ignore)
        self._ticker: Ticker | None = Ticker(self._tick)

    def _tick(self) -> None:
        self._presence.ticks += 1
        self.publish()

    def publish(self, condition: Condition | None = None) -> None:
        if self._ticker:
            self._presence.condition = condition or self._condition()
            self._bus.publish(subjects.PRESENCE, self._presence)

    def close(self, last_state: OwnState = "stopped") -> None:
        """Only the first call counts."""
        if self._ticker:
            self.publish(Condition(last_state))
            self._ticker.stop()
            self._ticker = None
            self._bus.unsubscribe(subjects.ping(self._presence.id), _ignore)
