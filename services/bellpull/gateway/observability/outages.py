"""When each service was out, and which waits that explains."""

import asyncio
import math
from collections import defaultdict, deque
from dataclasses import dataclass
from enum import IntEnum
from itertools import chain, takewhile
from typing import Literal, NamedTuple

from bellpull.telemetry.stalls import FROZEN_S, Blame, Cause
from bellpull_schemas.presence import ServiceKind

KEPT_OUTAGES = 256  # that are over
# For so long after an engine falls silent, the allocator may still send it sequences.
UNNOTICED_S = 1.5


class Wait(NamedTuple):
    """What a sequence waits for."""

    cause: Cause  # of the time that no outage explains
    lost_engine: str = ""  # that it ran on, until it has a slot again
    needs_slot: bool = True


class Relevance(IntEnum):
    """Of an outage to a wait. Where several outages overlap, the most relevant gets the time."""

    NONE = 0
    ON_THE_WAY_TO_A_SLOT = 1
    ITS_ENGINE = 2
    THE_BUS = 3
    THIS_GATEWAY = 4


@dataclass(eq=False)
class Outage:
    kind: ServiceKind | Literal["nats"]  # "gateway" is always this one
    service: str
    cause: Cause
    reason: str  # for people
    since: float
    until: float = math.inf
    model: str = ""
    is_last: bool = False  # no other of its kind was left, for its model
    lost_stage: str = ""

    @property
    def blame(self) -> Blame:
        is_named = self.kind != "nats" and self.cause is not Cause.MODEL_LOAD
        return self.cause, (self.lost_stage or self.service) if is_named else None

    def relevance(self, wait: Wait, model: str, began: float) -> Relevance:
        if wait.cause is Cause.RATE_LIMIT:
            return Relevance.NONE
        if self.kind in ("gateway", "nats"):
            return Relevance.THIS_GATEWAY if self.kind == "gateway" else Relevance.THE_BUS
        if wait.lost_engine and self.service == wait.lost_engine:
            return Relevance.ITS_ENGINE
        if not wait.needs_slot or (self.kind == "engine" and self.model != model):
            return Relevance.NONE
        was_sent_to_it = wait.cause is not Cause.QUEUE and began < self.since + UNNOTICED_S
        return Relevance.ON_THE_WAY_TO_A_SLOT if self.is_last or was_sent_to_it else Relevance.NONE


class Outages:
    def __init__(self, gateway: str) -> None:
        self._gateway = gateway
        self._now = asyncio.get_running_loop().time
        self._ongoing: dict[Outage, None] = {}
        self._past = deque[tuple[float, Outage]](maxlen=KEPT_OUTAGES)  # with when that was learnt
        self._ticked = self._now()
        reason = "no allocator has been heard"
        self.begin(Outage("allocator", "", Cause.ALLOCATOR_DOWN, reason, self._now(), is_last=True))

    def begin(self, outage: Outage) -> Outage:
        self._ongoing[outage] = None
        return outage

    def end(self, outage: Outage, at: float) -> None:
        if outage in self._ongoing:
            del self._ongoing[outage]
            outage.until = at
            self._past.append((self._now(), outage))

    def end_for(self, kind: ServiceKind, model: str) -> bool:
        """A service of this kind has come. Returns whether there had been none."""
        ended = [o for o in self._ongoing if (o.kind, o.model, o.is_last) == (kind, model, True)]
        for outage in ended:
            self.end(outage, self._now())
        return bool(ended)

    def tick(self) -> None:
        self._notice_own_freeze()
        self._ticked = self._now()

    def _notice_own_freeze(self) -> None:
        """After a thaw, messages may be read before the tick comes."""
        if (now := self._now()) - self._ticked > FROZEN_S:
            own, reason = self._gateway, f"{self._gateway} was frozen"
            self.end(
                self.begin(Outage("gateway", own, Cause.GATEWAY_FROZEN, reason, self._ticked)), now
            )
            self._ticked = now

    def explaining(self, wait: Wait, model: str, start: float, end: float) -> list[Outage]:
        """The best explanation first."""
        self._notice_own_freeze()
        recent = (o for _, o in takewhile(lambda past: past[0] > start, reversed(self._past)))
        during = (o for o in chain(self._ongoing, recent) if o.since <= end and o.until > start)
        found = {outage: outage.relevance(wait, model, start) for outage in during}
        return sorted(filter(found.__getitem__, found), key=found.__getitem__, reverse=True)

    def split(self, wait: Wait, model: str, start: float, end: float) -> dict[Blame, float]:
        """Gives every second of a wait to one cause."""
        lost: defaultdict[Blame, float] = defaultdict(float)
        left = [(start, end)]
        for outage in self.explaining(wait, model, start, end):
            since, until = outage.since, outage.until
            lost[outage.blame] += sum(max(0.0, min(b, until) - max(a, since)) for a, b in left)
            parts = (part for a, b in left for part in ((a, min(b, since)), (max(a, until), b)))
            left = [(a, b) for a, b in parts if a < b]
        lost[wait.cause, None] += sum(b - a for a, b in left)
        return lost
