"""Finds stalls: the stretches of time in which a sequence ran slower than it should have."""

import itertools
import time
from collections.abc import Callable, Mapping
from enum import StrEnum
from functools import partial

from bellpull_schemas.reports import Loss, StallReport

# A sequence may lose this share of its time for ever without being called slow.
TOLERATED_SHARE = 0.2
# A stall is reported once it has lost this much more than is tolerated.
REPORTED_S = 0.08
# A stall is over when it has not got worse for this long.
CALM_S = 1.0
# A stall that goes on is reported again each time that its length has grown by this factor.
RESEND_GROWTH = 1.5


class Cause(StrEnum):
    LATE_DOORBELL = "late_doorbell"
    SLOW_STAGE = "slow_stage"
    HANDOFF = "handoff_wait"
    SLOW_LINK = "slow_link"
    PAGE_STORE = "page_store"
    UNEVEN_GROUPS = "uneven_groups"
    PROMPT = "another_prompt"
    IMAGE = "another_image"
    GRAMMAR = "grammar"
    PREEMPTION = "preemption"
    FULL_POOL = "full_kv_pool"
    EXPERT_MISSES = "expert_misses"
    STARVED_CPU = "starved_cpu"
    SLOW_READER = "slow_reader"
    BUS = "bus"
    QUEUE = "no_free_slot"
    MODEL_LOAD = "model_load"
    RATE_LIMIT = "rate_limit"
    RECOVERY = "recovery"
    UNEXPLAINED = "unexplained"


Blame = tuple[Cause, int | None]  # the number is the stage at fault, if there is one
Losses = Mapping[Blame, float]  # in seconds

_serials = itertools.count()


class StallDetector:
    """A cumulative-sum detector: lost time builds a debt, and time that passes pays it off.

    So one long pause and a steady slowdown are both reported, and jitter is not.
    """

    def __init__(
        self,
        source: str,
        request: str,
        trace_id: str,
        tenant: str,
        publish: Callable[[StallReport], object],
    ) -> None:
        self._source = source
        self._report = partial(
            StallReport, source=source, request=request, trace_id=trace_id, tenant=tenant
        )
        self._publish = publish
        self._reset()

    def _reset(self) -> None:
        self._debt_s = self._worst_debt_s = 0.0
        self._length_s = self._worst_at_s = 0.0
        self._sent_at_s: float | None = None
        self._losses: dict[Blame, float] = {}
        self._worst_losses: dict[Blame, float] = {}
        self._id = ""
        self._started = 0.0

    def add(self, elapsed_s: float, losses: Losses) -> None:
        """Accounts for the `elapsed_s` that have just passed, of which `losses` were lost."""
        if not losses and not self._id:
            return
        self._debt_s += sum(losses.values()) - TOLERATED_SHARE * elapsed_s
        if self._debt_s <= 0:
            self._debt_s = 0.0
            if self._id:
                self.close()
            return
        if not self._id:
            self._id = f"{self._source}-{next(_serials)}"
            self._started = time.time() - elapsed_s
        self._length_s += elapsed_s
        for blame, lost_s in losses.items():
            self._losses[blame] = self._losses.get(blame, 0.0) + lost_s
        if self._debt_s > self._worst_debt_s:
            self._worst_debt_s, self._worst_at_s = self._debt_s, self._length_s
            self._worst_losses = dict(self._losses)
        if self._length_s - self._worst_at_s > CALM_S:
            self.close()
        elif self._sent_at_s is None or self._length_s >= RESEND_GROWTH * self._sent_at_s:
            self._send()

    def close(self) -> None:
        """Ends the current stall, if there is one."""
        self._send()
        self._reset()

    def _send(self) -> None:
        is_news = self._sent_at_s is None or self._worst_at_s > self._sent_at_s
        if self._worst_debt_s < REPORTED_S or not is_news:
            return
        self._sent_at_s = self._length_s
        ranked = sorted(self._worst_losses.items(), key=lambda item: -item[1])
        losses = [
            Loss(cause.value, stage, round(lost_s * 1e3, 1))
            for (cause, stage), lost_s in ranked
            if lost_s >= min(1e-3, ranked[0][1])
        ]
        duration_ms = round(self._worst_at_s * 1e3, 1)
        self._publish(
            self._report(id=self._id, started=self._started, duration_ms=duration_ms, losses=losses)
        )
