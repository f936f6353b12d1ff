"""What a gateway knows of an attempt that has got a slot."""

import time
from dataclasses import dataclass, field

from msgspec.structs import replace

from bellpull.telemetry.stalls import StallDetector, ranked
from bellpull_schemas.losses import Account, Loss
from bellpull_schemas.request_log import AttemptSummary, Outcome, RequestStall


@dataclass(eq=False)
class AttemptStats:
    id: int
    sequence: int
    number: int  # from 1 for each sequence
    engine: str
    lane: int  # see RequestStats
    delays: StallDetector  # of its frames
    first_heard: float  # these two are on the event loop's clock
    heard: float
    account: Account | None = None  # the engine's latest
    has_last_word: bool = False  # the engine has said that it is over
    outcome: Outcome = "running"
    reason: str = ""  # why it was lost
    _slot_time: float = field(default_factory=time.time)

    @property
    def is_accounted_for(self) -> bool:
        """Whether all of its time so far has been judged."""
        if self.account and self.account.is_overdue:
            return False
        return self.has_last_word or self.outcome == "running"

    @property
    def started(self) -> float:
        """This and the next two are seconds since 1970, on the engine's clock if that is known."""
        return self.account.placed if self.account else self._slot_time

    @property
    def first_token(self) -> float | None:
        return self.account.first_token if self.account else None

    @property
    def ended(self) -> float:
        """Or when it was last heard of."""
        if self.account and self.account.ended:
            return self.account.ended
        return max(self.started + self.heard - self.first_heard, self.first_token or 0.0)

    @property
    def losses(self) -> list[Loss]:
        return [*(self.account.losses if self.account else ()), *ranked(self.delays.lost)]

    def stalls(self, gateway: str) -> list[RequestStall]:
        seen = {
            self.engine: self.account.stalls if self.account else [],
            gateway: self.delays.stalls,
        }
        is_over = self.outcome != "running"
        return [
            RequestStall(
                replace(stall, is_ongoing=False) if is_over else stall, source, self.engine
            )
            for source, stalls in seen.items()
            for stall in stalls
        ]

    def summary(self) -> AttemptSummary:
        return AttemptSummary(
            sequence=self.sequence,
            number=self.number,
            engine=self.engine,
            slot=self.account.slot if self.account else None,
            started=self.started,
            duration_ms=round((self.ended - self.started) * 1e3, 1),
            outcome=self.outcome,
            reason=self.reason,
        )
