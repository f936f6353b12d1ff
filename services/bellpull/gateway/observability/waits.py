"""The time in which some sequence of a request waits: for a model, a slot, or a recovery."""

import time
from collections import Counter

from bellpull.gateway.observability.outages import Outages, Wait
from bellpull.telemetry.stalls import (
    REPORTED_S,
    TOLERATED_SHARE,
    Blame,
    Cause,
    Losses,
    added,
    ranked,
)
from bellpull_schemas.losses import Stall
from bellpull_schemas.request_log import OngoingWait, RequestStall

MOST_OPEN_PARTS = 16  # of a stall; older ones keep the causes that they have by then


def _weight(wait: Wait) -> tuple[bool, bool]:
    """A lost engine counts before any other wait, and a slow bus after all."""
    return bool(wait.lost_engine), wait.cause is not Cause.BUS


class Waits:
    """Sequences that wait together lose that time once, to the weightiest wait: the *main* one.

    A stall lasts while any sequence waits, and has a *part* for each main wait. Outages are looked
    up for the parts only when the stall ends or is asked about, since they are noticed late.
    """

    def __init__(self, outages: Outages, gateway: str) -> None:
        self.model = ""
        self._outages = outages
        self._gateway = gateway
        self._waiting: Counter[Wait] = Counter()
        self._main: Wait | None = None
        self._main_since = self._began = float("-inf")
        self._lost_engine = ""
        self._parts: list[tuple[Wait, float, float]] = []  # of this stall, before the main wait
        self._oldest_parts_lost: Losses = {}  # by those beyond MOST_OPEN_PARTS
        self._past_stalls_lost: dict[Blame, float] = {}

    def move(
        self, old: Wait | None, new: Wait | None, at: float, now: float
    ) -> RequestStall | None:
        """One sequence changed its wait `at` that time. Returns the stall that this ends."""
        if new:
            self._waiting[new] += 1
        if old:
            self._waiting -= Counter([old])
        if (main := max(self._waiting, key=_weight, default=None)) == self._main:
            return None
        at = max(at, self._main_since)
        if self._main is None:
            self._began, self._lost_engine = at, ""
        elif main is None or len(self._parts) == MOST_OPEN_PARTS:
            self._oldest_parts_lost, self._parts = self._stall_losses(at), []
        else:
            self._parts.append((self._main, self._main_since, at))
        self._main, self._main_since = main, at
        if main:
            self._lost_engine = main.lost_engine or self._lost_engine
            return None
        losses, self._oldest_parts_lost = self._oldest_parts_lost, {}
        self._past_stalls_lost = added(self._past_stalls_lost, losses)
        return self._as_stall(losses, at, now, is_ongoing=False)

    def _stall_losses(self, until: float) -> Losses:
        assert self._main
        losses = self._oldest_parts_lost
        for wait, start, end in (*self._parts, (self._main, self._main_since, until)):
            losses = added(losses, self._outages.split(wait, self.model, start, end))
        return losses

    def _as_stall(
        self, losses: Losses, until: float, now: float, is_ongoing: bool
    ) -> RequestStall | None:
        length_s = until - self._began
        if sum(losses.values()) - TOLERATED_SHARE * length_s < REPORTED_S:
            return None
        started = time.time() - (now - self._began)
        stall = Stall(started, round(length_s * 1e3, 1), ranked(losses), is_ongoing)
        return RequestStall(stall, self._gateway, self._lost_engine)

    @property
    def is_waiting(self) -> bool:
        return self._main is not None

    def so_far(self, now: float) -> tuple[Losses, OngoingWait | None]:
        """All that was lost, and the wait that goes on if it is long enough to be a stall."""
        if (main := self._main) is None:
            return self._past_stalls_lost, None
        losses = self._stall_losses(now)
        if (stall := self._as_stall(losses, now, now, is_ongoing=True)) is None:
            return added(self._past_stalls_lost, losses), None
        outages = self._outages.explaining(main, self.model, self._main_since, now)
        blame = next((outage.blame for outage in outages if outage.until > now), (main.cause, None))
        return added(self._past_stalls_lost, losses), OngoingWait(stall, *ranked({blame: 1.0}))
