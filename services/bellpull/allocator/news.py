"""Tells each gateway when its attempts enter and leave the allocator's queue."""

from collections.abc import Collection
from dataclasses import dataclass, field

from bellpull.allocator.queue import Waiting
from bellpull.bus.base import Bus
from bellpull_schemas import subjects
from bellpull_schemas.messages import QueueNews


@dataclass
class _GatewayLine:
    id: str = field(default_factory=lambda: subjects.new_id("line"))
    serial: int = 0
    waiting: dict[int, Waiting] = field(default_factory=dict)  # by attempt


class QueueAnnouncer:
    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        self._lines: dict[str, _GatewayLine] = {}  # by gateway

    def has(self, gateway: str, attempt: int) -> bool:
        return gateway in self._lines and attempt in self._lines[gateway].waiting

    def _send(self, gateway: str, **changes: list[int]) -> None:
        line = self._lines[gateway]
        line.serial += bool(changes)
        self._bus.publish(subjects.gateway(gateway), QueueNews(line.id, line.serial, **changes))

    def queued(self, waiting: Waiting) -> None:
        gateway, attempts = waiting.submit.gateway, [a.id for a in waiting.submit.attempts]
        self._lines.setdefault(gateway, _GatewayLine()).waiting.update(
            dict.fromkeys(attempts, waiting)
        )
        self._send(gateway, queued=attempts)

    def placed(self, gateway: str, attempts: list[int]) -> None:
        """Attempts that got a slot on arrival were never announced, and are left out."""
        if announced := [attempt for attempt in attempts if self.has(gateway, attempt)]:
            self.drop(gateway, announced)
            self._send(gateway, placed=announced)

    def drop(self, gateway: str, attempts: Collection[int] | None) -> list[Waiting]:
        """Forgets these attempts, or with None all the gateway's. Returns their queue entries."""
        if (line := self._lines.get(gateway)) is None:
            return []
        if attempts is None:
            return list(dict.fromkeys(self._lines.pop(gateway).waiting.values()))
        return list(dict.fromkeys(line.waiting.pop(a) for a in attempts if a in line.waiting))

    def tick(self) -> None:
        for gateway, line in list(self._lines.items()):
            if line.waiting:
                self._send(gateway)
            else:
                del self._lines[gateway]
