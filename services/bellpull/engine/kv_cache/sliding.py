"""The pages of sliding-window layers. A sequence holds only those that its next rows see."""

from collections.abc import Iterable

from bellpull.engine.kv_cache.pages import PagePool, pages_for
from bellpull.engine.kv_cache.partial import REWRITTEN_TOKENS
from bellpull.engine.sequence import Copies, Plan, Sequence
from bellpull_schemas.pages import PAGE_TOKENS

UNSEEN = -1


class SlidingPages:
    def __init__(self, pool: PagePool, window: int, most_each: int) -> None:
        self.pool = pool
        self._window = window
        self._most_each = most_each
        self._copies: Copies = []

    def has_room_for(self, page_counts: Iterable[int]) -> bool:
        """For sequences of these lengths. While that holds, none of them ever lacks a page."""
        return sum(min(count, self._most_each) for count in page_counts) <= self.pool.size

    def _first_seen(self, position: int) -> int:
        return max(0, position - self._window + 1) // PAGE_TOKENS

    def _cached(self, sequence: Sequence, pages: int) -> Iterable[int | None]:
        return map(self.pool.find, sequence.hashes[self._first_seen(pages * PAGE_TOKENS) : pages])

    def can_resume(self, sequence: Sequence, pages: int) -> bool:
        return None not in self._cached(sequence, pages)

    def resume(self, sequence: Sequence, pages: int) -> None:
        hits = [page for page in self._cached(sequence, pages) if page is not None]
        self.pool.share(hits)
        self.release(sequence)
        sequence.sliding_pages = [UNSEEN] * (pages - len(hits)) + hits

    def advance(self, sequence: Sequence, start: int, rows: int) -> None:
        # Pages go only now, a window late, so that the last rows can still be taken back.
        pages = sequence.sliding_pages
        index = self._first_seen(start) - 1
        while index >= 0 and pages[index] != UNSEEN:
            self.pool.release([pages[index]], self._is_worth_keeping(sequence, index))
            pages[index] = UNSEEN
            index -= 1
        index = start // PAGE_TOKENS
        if index < len(pages) and self.pool.holders(pages[index]) > 1:
            self._copies.append(self.pool.unshare(pages, index))
        pages += [self.pool.take() for _ in range(len(pages), pages_for(start + rows))]

    def _is_worth_keeping(self, sequence: Sequence, index: int) -> bool:
        """The rest of a long prompt or reply must not push other conversations' ends out."""
        turn = (sequence.prompt_length - REWRITTEN_TOKENS) // PAGE_TOKENS * PAGE_TOKENS
        ends_prompt = self._first_seen(turn) <= index < sequence.prompt_length // PAGE_TOKENS
        return ends_prompt or index < sequence.matched // PAGE_TOKENS

    def fork(self, leader: Sequence, follower: Sequence) -> None:
        self.pool.share(self.holdings(leader))
        follower.sliding_pages = list(leader.sliding_pages)

    def release(self, sequence: Sequence) -> None:
        self.pool.release(self.holdings(sequence))
        sequence.sliding_pages = []

    def seal(self, plan: Plan) -> None:
        plan.sliding_copies, self._copies = self._copies, []

    def holdings(self, sequence: Sequence) -> list[int]:
        return [page for page in sequence.sliding_pages if page != UNSEEN]
