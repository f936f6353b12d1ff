"""What sliding-window and recurrent layers have in common: they keep only a part of the past.

So for a model that has them, a cached prefix can be used only up to a position at which that part
was kept too.
"""

from typing import Protocol

from bellpull.engine.kv_cache.pages import PagePool
from bellpull.engine.sequence import Sequence
from bellpull_schemas.pages import PAGE_TOKENS
from bellpull_schemas.window import Pool

# A chat template may write the end of a prompt differently once a reply follows it.
REWRITTEN_TOKENS = 8


def next_turn_start(sequence: Sequence) -> int:
    """The page boundary from which the conversation's next prompt may differ from this one."""
    return (sequence.prompt_length - REWRITTEN_TOKENS) // PAGE_TOKENS * PAGE_TOKENS


class PartialCache(Protocol):
    kind: Pool
    pool: PagePool

    def needed(self, sequence: Sequence, pages: int) -> list[bytes]:
        """The hashes of the entries that the row after the sequence's first `pages` pages needs."""

    def resume(self, sequence: Sequence, pages: int) -> None:
        """Gives the sequence those entries, in place of any that it has."""

    def fork(self, leader: Sequence, follower: Sequence) -> None: ...

    def release(self, sequence: Sequence) -> None: ...


def can_resume(partial: PartialCache, sequence: Sequence, pages: int) -> bool:
    return None not in map(partial.pool.find, partial.needed(sequence, pages))
