"""Tells how late the newest frame is, and whether the bus or this process is to blame."""

from collections.abc import Container

from bellpull.telemetry.stalls import FROZEN_S, Cause, Losses
from bellpull_schemas.messages import TICK_S, Frame

# A frame that took this much longer than the one before it was held up on the way.
LATE_FRAME_S = 0.005


class FrameDelay:
    def __init__(self, gateway: str, now: float) -> None:
        self._gateway = gateway
        self._late_s = 0.0
        self._last_frames: dict[str, tuple[float, float]] = {}  # sent and received, by engine
        self._ticked = now
        self._overslept = (0.0, 0.0)  # this process's last pause: when it ended, and its length

    def on_frame(self, frame: Frame, now: float) -> None:
        sent, received = self._last_frames.get(frame.engine, (frame.sent_s, now))
        self._last_frames[frame.engine] = (frame.sent_s, now)
        # A difference of differences, so the two clocks need not agree.
        self._late_s = (now - received) - (frame.sent_s - sent)

    def losses(self, since: float, now: float) -> Losses:
        """For a sequence that was last heard of at `since`."""
        if self._late_s <= LATE_FRAME_S or now - since <= LATE_FRAME_S:
            return {}
        late_s = min(self._late_s, now - since)
        # If this process missed its own tick as well, the bus is not to blame.
        paused_until, paused_s = self._overslept
        paused_s = max(paused_s if paused_until > since else 0.0, now - self._ticked - TICK_S)
        if paused_s <= late_s / 2:
            return {(Cause.BUS, None): late_s}
        is_frozen = paused_s + TICK_S > FROZEN_S
        blame = (Cause.GATEWAY_FROZEN, self._gateway) if is_frozen else (Cause.STARVED_CPU, None)
        return {blame: late_s}

    def tick(self, engines_in_use: Container[str | None], now: float) -> None:
        if (overslept_s := now - self._ticked - TICK_S) > LATE_FRAME_S:
            self._overslept = (now, overslept_s)
        self._ticked = now
        self._last_frames = {e: t for e, t in self._last_frames.items() if e in engines_in_use}
