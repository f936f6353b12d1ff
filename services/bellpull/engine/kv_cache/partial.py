"""What sliding and recurrent layers have in common: they keep only a part of the past.

A cached prefix is of use only up to a place where that part was kept too.
"""

from typing import Protocol

from bellpull.engine.kv_cache.pages import PagePool
from bellpull.engine.sequence import Plan, Sequence

# A template may write the end of a prompt differently once a reply follows it.
REWRITTEN_TOKENS = 8


class PartialMemory(Protocol):
    pool: PagePool

    def can_resume(self, sequence: Sequence, pages: int) -> bool:
        """Whether it has what the row after the sequence's first `pages` pages needs."""

    def resume(self, sequence: Sequence, pages: int) -> None:
        """Replaces whatever the sequence has with that."""

    def advance(self, sequence: Sequence, start: int, rows: int) -> None:
        """Provides for a span of the window that is being planned."""

    def fork(self, leader: Sequence, follower: Sequence) -> None: ...

    def release(self, sequence: Sequence) -> None: ...

    def seal(self, plan: Plan) -> None:
        """Gives a finished plan the copies that must precede its rows."""

    def holdings(self, sequence: Sequence) -> list[int]: ...
