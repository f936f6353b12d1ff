"""Telling when something happened in another process, whose clock says something else."""

from collections import deque

from bellpull_schemas.messages import TICK_S

KEPT_ROUND_TRIPS = 40  # ten seconds' worth, in which two clocks drift apart by well under 1 ms
PAUSE_S = 0.05


class ClockOffset:
    """How far another clock is ahead, by the quickest recent round trip.

    The other clock was read somewhere within that trip, so the error is half of it at most.
    """

    def __init__(self) -> None:
        self.ahead_s = 0.0
        self._trips = deque[tuple[float, float]](maxlen=KEPT_ROUND_TRIPS)

    def add(self, asked: float, answered: float, heard: float) -> None:
        """`answered` is on the other clock."""
        self._trips.append((heard - asked, answered - (asked + heard) / 2))
        self.ahead_s = min(self._trips)[1]


class Pauses:
    """Notices that this process was stopped, so that a link is not blamed for the delay."""

    def __init__(self, now: float) -> None:
        self._ticked = now
        self._last_pause = (now, float("-inf"))  # the ticks before and after it

    def tick(self, now: float) -> None:
        if now - self._ticked > TICK_S + PAUSE_S:
            self._last_pause = (self._ticked, now)
        self._ticked = now

    def arrival(self, now: float) -> float:
        """Since when a message that is read now may have been waiting for this process."""
        if now - self._ticked > TICK_S + PAUSE_S:
            return self._ticked
        before, after = self._last_pause
        return before if now - after < PAUSE_S else now
