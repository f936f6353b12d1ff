"""The stalls that a gateway sees: sequences that wait, and frames that arrive late."""

import asyncio
from collections.abc import Container

from bellpull.telemetry.stalls import RESEND_GROWTH, Cause, Losses, StallDetector
from bellpull_schemas.messages import TICK_S, Frame

# A frame that took this much longer than the one before it was held up on the way.
LATE_FRAME_S = 0.005


class FrameDelay:
    """Tells how late the newest frame is, and whether the bus or this process is to blame."""

    def __init__(self, now: float) -> None:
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
        return {(Cause.STARVED_CPU if paused_s > late_s / 2 else Cause.BUS, None): late_s}

    def tick(self, engines_in_use: Container[str | None], now: float) -> None:
        if (overslept_s := now - self._ticked - TICK_S) > LATE_FRAME_S:
            self._overslept = (now, overslept_s)
        self._ticked = now
        self._last_frames = {e: t for e, t in self._last_frames.items() if e in engines_in_use}


class SequenceStalls:
    def __init__(self, detector: StallDetector, now: float) -> None:
        self.detector = detector
        self.heard = now  # when the sequence last made progress
        self.wait: SharedWait | None = None

    def on_frame(self, delay: FrameDelay, now: float, has_tokens: bool) -> None:
        if self.wait is None:
            self.detector.add(now - self.heard, delay.losses(self.heard, now))
            self.heard = now
        elif has_tokens or self.wait.cause is not Cause.RECOVERY:  # which lasts until a token
            self.stop_waiting(now)

    def is_waiting_for(self, cause: Cause) -> bool:
        return self.wait is not None and self.wait.cause is cause

    def stop_waiting(self, now: float) -> None:
        if self.wait:
            self.wait.leave()
            self.wait, self.heard = None, now


class SharedWait:
    """One stall for sequences that wait together: for slots, for their key's limit, or to recover.

    It is reported ever more rarely while it lasts, so a long queue costs next to nothing.
    """

    def __init__(
        self, cause: Cause, detector: StallDetector, members: list[SequenceStalls]
    ) -> None:
        self.cause = cause
        self._detector = detector
        self._members = len(members)
        self._loop = asyncio.get_running_loop()
        for member in members:
            member.stop_waiting(self._loop.time())
            member.wait = self
        self._since = self._accounted = max(member.heard for member in members)
        self._timer = self._loop.call_later(TICK_S, self._report)

    def _account(self) -> None:
        lost_s = self._loop.time() - self._accounted
        self._detector.add(lost_s, {(self.cause, None): lost_s})
        self._accounted += lost_s

    def _report(self) -> None:
        self._account()
        later_s = max(TICK_S, (RESEND_GROWTH - 1) * (self._accounted - self._since))
        self._timer = self._loop.call_later(later_s, self._report)

    def leave(self) -> None:
        self._members -= 1
        if not self._members:
            self._timer.cancel()
            self._account()
            self._detector.close()
