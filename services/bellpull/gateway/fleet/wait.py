"""The stall of sequences that wait together: for slots, for their key's limit, or to recover."""

import asyncio

from bellpull.telemetry.stalls import RESEND_GROWTH, Cause, StallDetector
from bellpull_schemas.messages import TICK_S


class Wait:
    """It is reported ever more rarely while it lasts, so a long queue costs next to nothing."""

    def __init__(self, cause: Cause, stalls: StallDetector, since: float, sequences: int) -> None:
        self.cause = cause
        self._stalls = stalls
        self._since = self._accounted = since
        self._sequences = sequences
        self._loop = asyncio.get_running_loop()
        self._timer = self._loop.call_later(TICK_S, self._report)

    def _account(self) -> None:
        lost_s = self._loop.time() - self._accounted
        self._stalls.add(lost_s, {(self.cause, None): lost_s})
        self._accounted += lost_s

    def _report(self) -> None:
        self._account()
        later_s = max(TICK_S, (RESEND_GROWTH - 1) * (self._accounted - self._since))
        self._timer = self._loop.call_later(later_s, self._report)

    def leave(self) -> None:
        """It ends with the last of its sequences."""
        self._sequences -= 1
        if not self._sequences:
            self._timer.cancel()
            self._account()
            self._stalls.close()
