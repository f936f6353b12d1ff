"""Gathers tokens into frames, one frame for each gateway."""

import asyncio

from bellpull.bus.base import Bus
from bellpull.engine.sequence import AttemptKey
from bellpull_schemas import subjects
from bellpull_schemas.messages import Frame, Update

# Work per message saturates Python long before it saturates the bus.
FRAME_INTERVAL_S = 0.015


class Outbox:
    def __init__(self, bus: Bus, engine: str, fingerprint: str) -> None:
        self._bus = bus
        self._engine = engine
        self._fingerprint = fingerprint
        self._loop = asyncio.get_running_loop()
        self._updates: dict[str, dict[int, Update]] = {}
        self._sent_at = float("-inf")
        self._timer: asyncio.TimerHandle | None = None

    def update(self, key: AttemptKey, position: int) -> Update:
        """The attempt's entry in the next frame. A new one starts at `position`."""
        gateway, attempt = key
        updates = self._updates.setdefault(gateway, {})
        if attempt not in updates:
            updates[attempt] = Update(attempt, position)
        return updates[attempt]

    def flush_soon(self) -> None:
        wait_s = self._sent_at + FRAME_INTERVAL_S - self._loop.time()
        if wait_s <= 0:
            self.flush()
        elif self._timer is None and self._updates:
            self._timer = self._loop.call_later(wait_s, self.flush)

    def flush(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
        if not self._updates:
            return
        self._sent_at = self._loop.time()
        for gateway, updates in self._updates.items():
            frame = Frame(self._engine, self._fingerprint, self._sent_at, list(updates.values()))
            self._bus.publish(subjects.gateway(gateway), frame)
        self._updates.clear()
