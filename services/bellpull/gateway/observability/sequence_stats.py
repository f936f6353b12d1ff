"""Follows one sequence through its waits and attempts, as the failover reports them."""

import asyncio
import math
import time
from typing import NamedTuple

from bellpull.gateway.observability.attempt_stats import AttemptStats
from bellpull.gateway.observability.frame_delay import FrameDelay
from bellpull.gateway.observability.outages import Wait
from bellpull.gateway.observability.request_stats import RequestStats
from bellpull.gateway.observability.spans import Recovery
from bellpull.telemetry.stalls import Cause
from bellpull_schemas.messages import Update
from bellpull_schemas.request_log import Outcome, Phase

# Every attempt takes a moment to reach its engine, and that much is no loss.
USUAL_WAY_S = 0.025
# What explains a loss may be over by so long when the loss shows. A silence takes this long to
# notice, and an engine that gave a frozen gateway up can say so only after the thaw.
HINDSIGHT_S = 1.5


class _LostAttempt(NamedTuple):
    id: int
    heard: float  # for the last time
    given_up: float
    stats: AttemptStats | None  # None if it never had a slot

    @property
    def engine(self) -> str:
        return self.stats.engine if self.stats else ""


class SequenceStats:
    """A sequence is on its way to a slot, waits for one, or has one and with it an attempt.

    After a loss it is also *recovering*, until it is back where it was: in the queue, as far into
    its prompt, or at its next token.
    """

    def __init__(self, request: RequestStats, index: int) -> None:
        self._request = request
        self._index = index
        self._now = asyncio.get_running_loop().time
        self._phase: Phase | None = None
        self._wait: Wait | None = None
        self._sent: float | None = None  # while it is on its way, and not recovering
        self._attempt: AttemptStats | None = None
        self._attempts = 0
        self._lost: _LostAttempt | None = None  # while it is recovering
        self._to_redo_s = 0.0  # the most work that a loss has cost it; unbounded once it decodes
        self._enter("queue")

    def _enter(self, phase: Phase | None) -> None:
        if phase != self._phase:
            self._request.move_sequence(self._phase, phase)
            self._phase = phase

    def _wait_for(self, wait: Wait | None, since: float | None = None) -> None:
        sent, self._sent = self._sent, None
        # While other sequences of the request run, it has lost nothing by a slow way.
        if sent is not None and self._now() - sent >= USUAL_WAY_S and not self._request.is_running:
            self._wait_for(Wait(Cause.BUS), sent)
        if wait != self._wait:
            self._request.move_wait(self._wait, wait, since)
            self._wait = wait

    def send(self) -> None:
        """It is on its way to an allocator, or from there to an engine."""
        if self._lost:
            self._wait_for(Wait(Cause.RECOVERY, self._lost.engine))
        elif self._sent is None:
            self._wait_for(None)
            self._sent = self._now()

    def wait(self, cause: Cause) -> None:
        """For a slot, or for its key's limit."""
        if self._lost and not self._lost.stats:
            self._end_recovery()
        self._wait_for(Wait(cause, self._lost.engine if self._lost else ""))

    def on_slot(self, attempt: int, engine: str) -> None:
        is_redoing = self._lost is not None and self._lost.stats is not None
        self._wait_for(Wait(Cause.RECOVERY, needs_slot=False) if is_redoing else None)
        self._attempts += 1
        self._attempt = self._request.add_attempt(attempt, self._index, self._attempts, engine)
        self._enter("prompt")
        if not is_redoing:
            self._end_recovery()

    def on_update(self, update: Update, delay: FrameDelay, now: float) -> None:
        if (attempt := self._attempt) is None:
            return
        if self._lost is None:
            attempt.delays.add(now - attempt.heard, delay.losses(attempt.heard, now))
        attempt.heard = now
        if update.record:
            attempt.has_last_word = True
        if update.account:
            attempt.account = update.account
            self._request.note_change()
            if attempt.first_token:
                self._enter("decode")
        if self._lost:
            self._follow_redoing(attempt, now)

    def _follow_redoing(self, attempt: AttemptStats, now: float) -> None:
        """What the engine lost meanwhile has causes of its own, and is not counted again."""
        redone_s = now - attempt.first_heard - sum(loss.lost_ms for loss in attempt.losses) / 1e3
        if attempt.first_token or attempt.has_last_word or redone_s >= self._to_redo_s:
            self._wait_for(None, attempt.first_heard + min(redone_s, self._to_redo_s))
            self._end_recovery()

    def lose(self, attempt: int) -> None:
        """An attempt has fallen silent, has a gap, or was ended by its engine."""
        now = self._now()
        if stats := self._attempt:
            self._end_recovery()
            self._leave_slot(stats, "lost")
            self._to_redo_s = max(self._to_redo_s, stats.heard - stats.first_heard)
            self._lost = _LostAttempt(attempt, stats.heard, now, stats)
            self._wait_for(Wait(Cause.RECOVERY, stats.engine), stats.heard)
            _, stats.reason = self._explain(self._lost)
            return
        self._request.listen_for(attempt)
        if self._lost is None:
            heard, self._sent = self._sent, None
            self._lost = _LostAttempt(attempt, heard or now, now, None)
            self._wait_for(Wait(Cause.RECOVERY), heard)

    def end_attempt(self, outcome: Outcome) -> None:
        self._end_recovery()
        if attempt := self._attempt:
            self._leave_slot(attempt, outcome)
            self._request.end_attempt(attempt)

    def end(self, attempt: int, outcome: Outcome) -> None:
        """`attempt` is its last, or -1 if none is out."""
        if attempt >= 0 and self._phase == "queue" and outcome == "cancelled":
            self._request.listen_for(attempt)
        self._wait_for(None)
        self.end_attempt(outcome)
        self._enter(None)

    def _leave_slot(self, attempt: AttemptStats, outcome: Outcome) -> None:
        self._attempt, attempt.outcome = None, outcome
        if attempt.first_token:
            self._to_redo_s = math.inf
        attempt.delays.close()
        self._request.free_lane(attempt)
        self._enter("queue")

    def _explain(self, lost: _LostAttempt) -> tuple[Cause, str]:
        wait, request = Wait(Cause.RECOVERY, lost.engine, not lost.stats), self._request
        during = (lost.heard - HINDSIGHT_S, lost.given_up)
        for outage in request.shared.outages.explaining(wait, request.model, *during):
            return outage.cause, outage.reason
        return Cause.RECOVERY, "a message was lost on the bus"

    def _end_recovery(self) -> None:
        lost, self._lost = self._lost, None
        if lost is None:
            return
        cause, reason = self._explain(lost)  # more may be known than when it was given up
        if lost.stats:
            lost.stats.reason = reason
            self._request.end_attempt(lost.stats)
        if spans := self._request.spans:
            recovery = Recovery(
                attempt=lost.id,
                sequence=self._index,
                started=time.time() - (self._now() - lost.heard),
                ended=time.time(),
                cause=cause,
                reason=reason,
                from_engine=lost.engine,
                to_engine=self._attempt.engine if self._attempt else "",
            )
            spans.recovery(recovery)
