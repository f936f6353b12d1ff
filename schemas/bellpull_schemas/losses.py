"""Lost time, as engines report it to gateways and gateways to each other."""

from typing import Annotated

from msgspec import Meta, Struct

SpanTags = dict[str, str | int | float]


class Loss(Struct, omit_defaults=True):
    """Time lost to one cause."""

    cause: str
    stage: int | None
    lost_ms: float
    link: str = ""  # the two ends of a slow link
    service: str = ""  # that was down, frozen or hung


class Stall(Struct, omit_defaults=True):
    """A stretch of time in which a sequence ran slower than it should have."""

    started: float  # seconds since 1970
    duration_ms: float
    losses: Annotated[list[Loss], Meta(min_length=1)]  # the largest first
    is_ongoing: bool = False

    @property
    def lost_ms(self) -> float:
        return sum(loss.lost_ms for loss in self.losses)


class Account(Struct, omit_defaults=True):
    """All that an engine knows of an attempt's time so far, so the latest is the only one needed.

    Its times are seconds since 1970, on the clock of that engine's spans.
    """

    slot: int
    placed: float
    first_token: float | None = None
    ended: float | None = None
    losses: list[Loss] = []  # in stalls or not
    stalls: list[Stall] = []
    is_overdue: bool = False  # it is in a long window, whose time is judged only when that ends
    # The rest is for the attempt's spans, and only from an engine that exports traces.
    service: str = ""
    tags: SpanTags = {}
    has_slow_windows: bool = False  # which are exported even if the request is not sampled
