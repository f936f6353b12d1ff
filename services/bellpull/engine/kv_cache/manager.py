"""Gives sequences their memory: admission, prefix hits, copy on write and preemption.

Memory changes hands when a window is planned, not when it ends. That is safe because every stage
sees windows in order, and within a window all keys are stored before any are read.
"""

from collections import Counter
from collections.abc import Callable, Collection

from bellpull.engine.config import SchedulerConfig
from bellpull.engine.kv_cache.page_shares import PageShares
from bellpull.engine.kv_cache.pages import PagePool, pages_for
from bellpull.engine.kv_cache.partial import PartialMemory
from bellpull.engine.kv_cache.pools import PoolSizes, most_sliding_pages
from bellpull.engine.kv_cache.sliding import SlidingPages
from bellpull.engine.kv_cache.states import States
from bellpull.engine.sequence import Copies, Plan, Sequence, State
from bellpull_schemas.pages import PAGE_TOKENS


class Memory:
    def __init__(
        self,
        config: SchedulerConfig,
        pools: PoolSizes,
        by_rank: list[Sequence],
        is_short: Callable[[], bool],
    ) -> None:
        self.pool = PagePool(pools.pages, is_short, lists_changes=True)
        self.sliding: SlidingPages | None = None
        self.states: States | None = None
        if window := pools.sliding_window:
            pool = PagePool(pools.sliding_pages, is_short)
            self.sliding = SlidingPages(pool, window, most_sliding_pages(config, window))
        if pools.states:
            self.states = States(PagePool(pools.states, is_short))
        self.preemptions = 0
        self._partials: list[PartialMemory] = [p for p in (self.sliding, self.states) if p]
        self._by_rank = by_rank  # the scheduler's live sequences; the last is preempted first
        self._copies: Copies = []

    def admit(self, sequence: Sequence) -> bool:
        """Gives it pages for all its known tokens, so that a prompt never stops half-way."""
        hits = self._cached_pages(sequence, 0)
        pages = pages_for(len(sequence.tokens))
        while not self._has_room(pages, hits):
            last = self._last_running()
            if last and last.spare and not sequence.spare:
                self._preempt(last)
                continue
            if not (victims := self._victims_for(sequence, pages, hits)):
                return False
            for victim in victims:
                self._preempt(victim)
        self.pool.share(hits)
        sequence.pages = hits + [self.pool.take() for _ in range(pages - len(hits))]
        sequence.state = State.RUNNING
        sequence.matched = len(hits) * PAGE_TOKENS
        # Rows that are read again for the partial memories write the same bits to their pages.
        self._resume(sequence, self._resumable(sequence, 0, len(hits)))
        return True

    def _shares(self) -> PageShares:
        return PageShares(self._by_rank, self.pool)

    def has_claim(self, sequence: Sequence) -> bool:
        """Whether it may take pages from those that hold more than their share."""
        return not sequence.spare and self._shares().is_modest(sequence)

    def _victims_for(self, sequence: Sequence, pages: int, hits: list[int]) -> list[Sequence]:
        """Enough to make room, or none: one preempted in vain would be admitted again at once."""
        if not self.has_claim(sequence):
            return []
        victims = []
        for victim in self._shares().over_share():
            victims.append(victim)
            if self._has_room(pages, hits, victims):
                return victims
        return []

    def _has_room(self, pages: int, hits: list[int], without: Collection[Sequence] = ()) -> bool:
        released = Counter(page for other in without for page in other.pages)
        freed = sum(self.pool.holders(page) == count for page, count in released.items())
        revived = sum(self.pool.holders(page) == released[page] for page in hits)
        # Without a page to spare for each of the others, it would be preempted straight away.
        others = sum(s.state is State.RUNNING for s in self._by_rank if s not in without)
        if pages - len(hits) + revived + others > self.pool.available + freed:
            return False
        return self._has_sliding_room(pages, without)

    def _has_sliding_room(self, pages: int, without: Collection[Sequence]) -> bool:
        """For a sequence of so many pages, in place of these."""
        return self.sliding is None or self.sliding.has_room_for(
            [pages, *(len(other.pages) for other in self._by_rank if other not in without)]
        )

    def catch_up(self, sequence: Sequence) -> None:
        """Takes over pages that another sequence has computed since this one was admitted."""
        first = sequence.computed // PAGE_TOKENS
        hits = self._cached_pages(sequence, first)
        end = self._resumable(sequence, first, first + len(hits))
        if end > first:
            self.pool.share(hits[: end - first])
            self.pool.release(sequence.pages[first:end])
            sequence.pages[first:end] = hits[: end - first]
            self._resume(sequence, end)

    def _cached_pages(self, sequence: Sequence, first: int) -> list[int]:
        sequence.extend_hashes()
        hits = []
        # The row before the next draw has to be computed, for its logits.
        for page_hash in sequence.hashes[first : (sequence.next_draw - 1) // PAGE_TOKENS]:
            if (page := self.pool.find(page_hash)) is None:
                break
            hits.append(page)
        return hits

    def _resumable(self, sequence: Sequence, least: int, most: int) -> int:
        for pages in range(most, least, -1):
            if all(partial.can_resume(sequence, pages) for partial in self._partials):
                return pages
        return least

    def _resume(self, sequence: Sequence, pages: int) -> None:
        for partial in self._partials:
            partial.resume(sequence, pages)
        if not sequence.preempted:
            sequence.cached_tokens += pages * PAGE_TOKENS - sequence.computed
        sequence.computed = pages * PAGE_TOKENS

    def next_stop(self, sequence: Sequence) -> int:
        """Where a chunk of its prompt must end at the latest."""
        return self.states.next_stop(sequence) if self.states else sequence.limit

    def make_writable(self, sequence: Sequence) -> bool:
        """Finds a page for its next token. False if it had to be preempted itself."""
        index = sequence.computed // PAGE_TOKENS
        pages = sequence.pages
        while index == len(pages) or self.pool.holders(pages[index]) > 1:
            if self.pool.available == 0 or not self._has_sliding_room(index + 1, [sequence]):
                # The first is never the victim of a later one, so it always finishes.
                victim = self._last_running() or sequence
                if not victim.spare and not sequence.spare:
                    # Not an older one, whose rows may be in this window already.
                    victim = next(self._shares().over_share(sequence), victim)
                self._preempt(victim)
                if victim is sequence:
                    return False
            elif index == len(pages):
                pages.append(self.pool.take())
            else:
                self._copies.append(self.pool.unshare(pages, index))
        return True

    def room_for_drafts(self, sequence: Sequence, wanted: int) -> int:
        """How many may follow its next row. Nobody is preempted for a guess."""
        pages, known = sequence.pages, len(sequence.tokens)
        wanted = min(wanted, sequence.limit - known - 1)
        while (
            len(pages) < pages_for(known + wanted)
            and self.pool.available > len(self._by_rank)
            and self._has_sliding_room(len(pages) + 1, [sequence])
        ):
            pages.append(self.pool.take())
        return min(wanted, len(pages) * PAGE_TOKENS - known)

    def advance(self, sequence: Sequence, rows: int, drafts: int = 0) -> None:
        for partial in self._partials:
            partial.advance(sequence, sequence.computed, rows + drafts)
        self.confirm(sequence, rows)

    def confirm(self, sequence: Sequence, rows: int) -> None:
        """Its next rows hold its real tokens, so the pages that they fill can be shared."""
        first = sequence.computed // PAGE_TOKENS
        sequence.computed += rows
        for index in range(first, sequence.computed // PAGE_TOKENS):
            if index >= len(sequence.hashes):
                sequence.extend_hashes()
            self.pool.publish(sequence.pages[index], sequence.hashes[index])
            if self.sliding:
                self.sliding.pool.publish(sequence.sliding_pages[index], sequence.hashes[index])

    def take_back_row(self, sequence: Sequence) -> None:
        """Its last row must run again. A recurrent state can only go back to a snapshot."""
        if self.states:
            self._preempt(sequence)
        else:
            sequence.computed -= 1

    def fork(self, leader: Sequence, follower: Sequence) -> bool:
        if not self._has_sliding_room(len(leader.pages), [follower]):
            return False
        self.pool.share(leader.pages)
        follower.pages, follower.hashes = list(leader.pages), list(leader.hashes)
        follower.computed, follower.matched = leader.computed, leader.matched
        follower.cached_tokens = leader.cached_tokens
        follower.state = State.RUNNING
        for partial in self._partials:
            partial.fork(leader, follower)
        return True

    def seal(self, plan: Plan) -> None:
        """Gives a finished plan the copies that must precede its rows."""
        plan.page_copies, self._copies = self._copies, []
        for partial in self._partials:
            partial.seal(plan)

    def release(self, sequence: Sequence) -> None:
        for partial in self._partials:
            partial.release(sequence)
        self.pool.release(sequence.pages)
        sequence.pages = []
        sequence.computed = 0

    def _last_running(self) -> Sequence | None:
        return next((s for s in reversed(self._by_rank) if s.state is State.RUNNING), None)

    def _preempt(self, sequence: Sequence) -> None:
        self.release(sequence)
        sequence.state = State.WAITING
        sequence.preempted = True
        self.preemptions += 1

    def check(self) -> None:
        """Raises unless every pool agrees with the live sequences."""
        self.pool.check(sequence.pages for sequence in self._by_rank)
        for partial in self._partials:
            partial.pool.check(map(partial.holdings, self._by_rank))
