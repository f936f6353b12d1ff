"""Notices a part of the engine that has work and makes no progress with it."""

from collections.abc import Callable, Mapping

from bellpull.bus.silence import Silence
from bellpull_schemas.messages import TICK_S

# Progress is a strip of a matrix or a few MiB from disk, so even the slowest window shows some.
HANG_TICKS = round(4 / TICK_S)
# Until then it may recover, as from a stalled disk. After that the process ends, to be restarted.
FATAL_TICKS = round(60 / TICK_S)


class Watchdog:
    def __init__(self, parts: Mapping[str, Callable[[], bool]]) -> None:
        """Each part, by name, says whether it has been stuck since it was last asked."""
        self._parts = parts
        self._silence = Silence[str](FATAL_TICKS)
        for name in parts:
            self._silence.heard(name)

    def tick(self) -> None:
        self._silence.tick()
        for name, is_stuck in self._parts.items():
            if not is_stuck():
                self._silence.heard(name)

    def stuck_for(self, ticks: int) -> str | None:
        """The name of a part that has been stuck for at least so long."""
        return next((name for name in self._silence if self._silence.ticks(name) >= ticks), None)
