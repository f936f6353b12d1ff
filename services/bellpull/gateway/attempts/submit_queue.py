"""Meters each owner's submissions onto the bus, which carries everybody's tokens too."""

from bellpull.gateway.attempts.state import Submission

BYTES_PER_TICK = 1 << 20


class SubmitQueue:
    def __init__(self) -> None:
        self._waiting: dict[str, dict[Submission, None]] = {}  # by owner, the oldest first
        self._spent: dict[str, int] = {}  # bytes, by owner

    def add(self, submission: Submission) -> None:
        self._waiting.setdefault(submission.submit.owner, {})[submission] = None

    def remove(self, submission: Submission) -> None:
        self._waiting.get(submission.submit.owner, {}).pop(submission, None)

    def pop(self, owner: str) -> Submission | None:
        """The owner's oldest, unless the owner has spent this tick's bytes."""
        if self._spent.get(owner, 0) >= BYTES_PER_TICK or not self._waiting.get(owner):
            return None
        self.remove(oldest := next(iter(self._waiting[owner])))
        return oldest

    def spend(self, owner: str, size: int) -> None:
        self._spent[owner] = self._spent.get(owner, 0) + size

    def tick(self) -> list[str]:
        """Returns the owners that have something to send."""
        self._spent = {o: n - BYTES_PER_TICK for o, n in self._spent.items() if n > BYTES_PER_TICK}
        self._waiting = {owner: unsent for owner, unsent in self._waiting.items() if unsent}
        return list(self._waiting)
