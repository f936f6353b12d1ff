"""Notices a part of the engine that has work and makes no progress with it."""

from collections.abc import Callable, Mapping

from bellpull_schemas.messages import TICK_S

# The core reports progress many times within each matmul, so even the slowest window shows some.
HANG_TICKS = round(4 / TICK_S)
# Until then it may recover, as from a stalled disk. After that the process ends, to be restarted.
FATAL_TICKS = round(60 / TICK_S)


class Watchdog:
    def __init__(self, parts: Mapping[str, Callable[[], bool]]) -> None:
        """Each part, by name, says whether it has been stuck since it was last asked."""
        self._parts = parts
        self._stuck_ticks = dict.fromkeys(parts, 0)

    def tick(self) -> None:
        for name, is_stuck in self._parts.items():
            self._stuck_ticks[name] = self._stuck_ticks[name] + 1 if is_stuck() else 0

    def stuck_for(self, ticks: int) -> str | None:
        """The name of a part that has been stuck for at least so long."""
        return next((name for name, stuck in self._stuck_ticks.items() if stuck >= ticks), None)
