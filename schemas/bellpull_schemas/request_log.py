"""The messages by which every gateway has the same log of recent requests."""

# ruff: noqa: RUF012 (ruff cannot see that a Message is a Struct, whose defaults are copied)

from typing import Literal

from msgspec import Struct

from bellpull_schemas.losses import Loss, Stall
from bellpull_schemas.messages import Id, Message

# With several sequences, a request is in the phase of the one that is furthest.
Phase = Literal["prepare", "queue", "prompt", "decode", "send"]
Outcome = Literal["running", "stop", "length", "error", "cancelled", "yielded", "paused", "lost"]


class AttemptSummary(Struct, omit_defaults=True):
    """An attempt that got a slot."""

    sequence: int
    number: int  # from 1 for each sequence
    engine: Id
    slot: int | None  # None if the engine's word of it was lost
    started: float  # seconds since 1970
    duration_ms: float
    outcome: Outcome
    reason: str = ""  # why it was lost


class RequestStall(Struct, array_like=True):
    """A stall, and where it was seen."""

    stall: Stall
    source: Id  # the engine or gateway that recorded it
    engine: str  # empty while the sequence had none


class OngoingWait(Struct, array_like=True):
    """A stall that grows with the clock, so that it need not be sent again until it changes."""

    so_far: RequestStall
    growing: Loss  # only its cause and its culprit count


class RequestSummary(Struct, omit_defaults=True):
    """Where a request's time went. It has none of the request's text."""

    id: str
    version: int  # rises with each summary of this request
    trace_id: str
    gateway: Id
    tenant: str
    key: str  # its name
    route: str
    arrived: float  # these two are seconds since 1970
    as_of: float
    model: str = ""
    phase: Phase | None = None  # None once it has ended
    phase_ms: dict[Phase, float] = {}
    status: int | None = None
    error: str = ""  # as in the gateway's log
    prompt_tokens: int = 0  # these three are counted when it ends
    cached_tokens: int = 0
    generated_tokens: int = 0
    attempts: list[AttemptSummary] = []  # the first, and those that were lost
    attempt_count: int = 0
    losses: list[Loss] = []  # in stalls or not; the largest first
    stalls: list[RequestStall] = []
    wait: OngoingWait | None = None  # it is in `losses`, and not in `stalls`
    unaccounted_engines: list[Id] = []  # that have not judged all of its time there

    @property
    def stall_count(self) -> int:
        return len(self.stalls) + bool(self.wait)


class Shortfall(Struct, array_like=True):
    """A log has dropped summaries of this tenant for lack of room, up to this time."""

    tenant: str
    has_stalls: bool
    until: float


class LogState(Struct):
    """What a gateway that has copied a whole log knows, besides its summaries."""

    shortfalls: list[Shortfall]
    copied: dict[str, int]  # the serial up to which it has each other gateway's changes


class LogChanges(Message):
    """Changes to a gateway's log, which numbers them, from after one serial up to another.

    Every tick, all gateways get those of the gateway's own requests. The answer to a
    LogRequest has all requests' changes.
    """

    gateway: Id
    since: float  # how far back its log goes
    after: int
    up_to: int
    summaries: list[RequestSummary] = []
    state: LogState | None = None  # in the last answer of a copy


class LogRequest(Message):
    """Asks a gateway for the next changes to its log, because some were missed."""

    gateway: Id
    after: int
