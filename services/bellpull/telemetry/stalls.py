"""Finds stalls: the stretches of time in which a sequence ran slower than it should have."""

import time
from collections.abc import Callable, Mapping
from enum import StrEnum
from typing import TypeVar

from msgspec.structs import replace

from bellpull_schemas.losses import Loss, Stall

# A sequence may lose this share of its time for ever without being called slow.
TOLERATED_SHARE = 0.2
# A stall is reported once it has lost this much more than is tolerated.
REPORTED_S = 0.08
# A stall is over when it has not got worse for this long.
CALM_S = 1.0
# A stall that goes on is reported again each time that its length has grown by this factor.
RESEND_GROWTH = 1.5
# Of one request. Those that lost the least are left out.
MOST_STALLS = 32
# A service whose event loop stood still for longer was frozen, and not just short of CPU.
FROZEN_S = 1.25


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
    ENGINE_DOWN = "engine_down"
    ENGINE_FROZEN = "engine_frozen"
    ENGINE_HUNG = "engine_hung"
    STAGE_LOST = "stage_lost"
    ALLOCATOR_DOWN = "allocator_down"
    ALLOCATOR_FROZEN = "allocator_frozen"
    GATEWAY_FROZEN = "gateway_frozen"
    CUT_OFF = "cut_off"
    NATS_DOWN = "nats_down"
    UNEXPLAINED = "unexplained"


Blame = tuple[Cause, int | str | None]  # with the stage or the service at fault, if there is one
Losses = Mapping[Blame, float]  # in seconds
Key = TypeVar("Key")


def added(some: Mapping[Key, float], more: Mapping[Key, float]) -> dict[Key, float]:
    return {**some, **{key: some.get(key, 0.0) + value for key, value in more.items()}}


def ranked(losses: Losses) -> list[Loss]:
    """Those of a millisecond or more, the largest first."""
    return [
        Loss(cause.value, None, round(lost_s * 1e3, 1), service=culprit)
        if isinstance(culprit, str)
        else Loss(cause.value, culprit, round(lost_s * 1e3, 1))
        for (cause, culprit), lost_s in sorted(losses.items(), key=lambda item: -item[1])
        if lost_s >= 1e-3
    ]


class StallDetector:
    """A cumulative-sum detector: lost time builds a debt, and time that passes pays it off.

    So one long pause and a steady slowdown are both reported, and jitter is not.
    """

    def __init__(self, on_news: Callable[[], object]) -> None:
        """`on_news` is called when a stall is found, has grown, or is over."""
        self.lost: dict[Blame, float] = {}  # in stalls or not
        self._on_news = on_news
        self._past: list[Stall] = []
        self._reset()

    @property
    def stalls(self) -> list[Stall]:
        return [*self._past, self._current] if self._current else self._past

    def _reset(self) -> None:
        self._debt_s = self._worst_debt_s = 0.0
        self._length_s = self._worst_at_s = self._reported_at_s = 0.0
        self._losses: dict[Blame, float] = {}
        self._worst_losses: dict[Blame, float] = {}
        self._started: float | None = None
        self._current: Stall | None = None

    def add(self, elapsed_s: float, losses: Losses) -> None:
        """Accounts for the `elapsed_s` that have just passed, of which `losses` were lost."""
        if not losses and self._started is None:
            return
        for blame, lost_s in losses.items():
            self.lost[blame] = self.lost.get(blame, 0.0) + lost_s
        self._debt_s += sum(losses.values()) - TOLERATED_SHARE * elapsed_s
        if self._debt_s <= 0:
            self._debt_s = 0.0
            if self._started is not None:
                self.close()
            return
        if self._started is None:
            self._started = time.time() - elapsed_s
        self._length_s += elapsed_s
        for blame, lost_s in losses.items():
            self._losses[blame] = self._losses.get(blame, 0.0) + lost_s
        if self._debt_s > self._worst_debt_s:
            self._worst_debt_s, self._worst_at_s = self._debt_s, self._length_s
            self._worst_losses = dict(self._losses)
        if self._length_s - self._worst_at_s > CALM_S:
            self.close()
        elif self._worst_at_s >= RESEND_GROWTH * self._reported_at_s:
            self._report()

    def close(self) -> None:
        """Ends the current stall, if there is one."""
        self._report()
        if self._current:
            stalls = [*self._past, replace(self._current, is_ongoing=False)]
            self._past = sorted(stalls, key=lambda stall: -stall.lost_ms)[:MOST_STALLS]
        self._reset()

    def _report(self) -> None:
        if self._started is not None and self._worst_debt_s >= REPORTED_S:
            self._reported_at_s = self._worst_at_s
            duration_ms = round(self._worst_at_s * 1e3, 1)
            self._current = Stall(self._started, duration_ms, ranked(self._worst_losses), True)
            self._on_news()
