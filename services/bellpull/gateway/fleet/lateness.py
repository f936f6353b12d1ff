"""Tells how late a frame is, and whether the bus or this process is to blame."""

import asyncio
from collections.abc import Container

from bellpull.telemetry.stalls import Cause, Losses
from bellpull_schemas.messages import TICK_S, Frame

# A frame that is later than this, beside the one before it, was held up on the way.
LATE_FRAME_S = 0.005


class Lateness:
    def __init__(self) -> None:
        self._now = asyncio.get_running_loop().time
        self._last_frames: dict[str, tuple[float, float]] = {}  # sent and received, by engine
        self._ticked = self._now()
        self._overslept = (0.0, 0.0)  # this process's last pause: when it ended, and its length

    def of(self, frame: Frame, now: float) -> float:
        sent, received = self._last_frames.get(frame.engine, (frame.sent_s, now))
        self._last_frames[frame.engine] = (frame.sent_s, now)
        # A difference of differences, so the two clocks need not agree.
        return (now - received) - (frame.sent_s - sent)

    def losses(self, late_s: float, since: float, now: float) -> Losses:
        """For a sequence that was last heard of at `since`."""
        if (late_s := min(late_s, now - since)) <= LATE_FRAME_S:
            return {}
        # If this process missed its own tick as well, the bus is not to blame.
        paused_until, paused_s = self._overslept
        paused_s = max(paused_s if paused_until > since else 0.0, now - self._ticked - TICK_S)
        return {(Cause.STARVED_CPU if paused_s > late_s / 2 else Cause.BUS, None): late_s}

    def tick(self, engines_in_use: Container[str | None]) -> None:
        now = self._now()
        if (overslept_s := now - self._ticked - TICK_S) > LATE_FRAME_S:
            self._overslept = (now, overslept_s)
        self._ticked = now
        self._last_frames = {e: t for e, t in self._last_frames.items() if e in engines_in_use}
