"""Gives sequences their pages: admission, prefix hits, copy on write and preemption.

Pages change hands when a window is planned, not when it ends. That is safe because every stage
takes windows in order, and stores all of a window's keys before it reads any.
"""

from collections import Counter
from collections.abc import Callable, Collection

from bellpull.engine.config import SchedulerConfig
from bellpull.engine.kv_cache.changes import PoolChanges
from bellpull.engine.kv_cache.page_shares import PageShares
from bellpull.engine.kv_cache.pages import PagePool, pages_for
from bellpull.engine.kv_cache.partial import PartialCache, can_resume
from bellpull.engine.kv_cache.pools import PoolSizes, most_sliding_pages
from bellpull.engine.kv_cache.sliding import SlidingPages
from bellpull.engine.kv_cache.states import RecurrentStates
from bellpull.engine.sequence import Sequence
from bellpull_schemas.pages import PAGE_TOKENS, cache_scope, extend_chain
from bellpull_schemas.window import Copy, Pool, Window


class KVCacheManager:
    def __init__(
        self,
        config: SchedulerConfig,
        sizes: PoolSizes,
        by_rank: list[Sequence],  # the scheduler's live sequences; the last is preempted first
        is_memory_short: Callable[[], bool],
    ) -> None:
        self.pool = PagePool(sizes.pages, is_memory_short, lists_changes=True)
        self._changes = PoolChanges()
        self.sliding: SlidingPages | None = None
        self.states: RecurrentStates | None = None
        if sizes.sliding_window:
            pool = PagePool(sizes.sliding_pages, is_memory_short)
            most_each = most_sliding_pages(config, sizes.sliding_window)
            self.sliding = SlidingPages(pool, self._changes, sizes.sliding_window, most_each)
        if sizes.states:
            self.states = RecurrentStates(PagePool(sizes.states, is_memory_short), self._changes)
        self.running = 0  # sequences that hold pages
        self.preemptions = 0
        self.partials: list[PartialCache] = [p for p in (self.sliding, self.states) if p]
        self._by_rank = by_rank

    def shares(self) -> PageShares:
        return PageShares(self._by_rank, self.pool.size)

    def pool_of(self, kind: Pool) -> PagePool:
        return next((partial.pool for partial in self.partials if partial.kind is kind), self.pool)

    def admit(self, sequence: Sequence) -> bool:
        """Gives it pages for all its known tokens, so that a prefill never stops half-way."""
        hits = self._cached_pages(sequence, 0)
        pages = pages_for(len(sequence.tokens))
        while not self._has_room(pages, hits):
            if not (victims := self._victims_for(sequence, pages, hits)):
                return False
            for victim in victims:
                self._preempt(victim)
        self.pool.share(hits)
        self._start_running(sequence, hits + [self.pool.take() for _ in range(pages - len(hits))])
        sequence.kv.matched = len(hits) * PAGE_TOKENS
        # Sliding or recurrent layers may need some hits computed again, to the very same bits.
        self._resume(sequence, self.resumable(sequence, 0, len(hits)))
        return True

    def _start_running(self, sequence: Sequence, pages: list[int]) -> None:
        sequence.kv.is_admitted, sequence.kv.pages = True, pages
        self._changes.edit(sequence.id, Pool.PAGES, pages, 0)
        self.running += 1

    def _victims_for(self, sequence: Sequence, pages: int, hits: list[int]) -> list[Sequence]:
        """A spare, or enough to make room, or none: one preempted in vain would be back at once."""
        last = self._last_running()
        if last and last.submit.spare and not sequence.submit.spare:
            return [last]
        shares, victims = self.shares(), []
        for victim in shares.over_share() if shares.has_claim(sequence) else ():
            victims.append(victim)
            if self._has_room(pages, hits, victims):
                return victims
        return []

    def _has_room(self, pages: int, hits: list[int], without: Collection[Sequence] = ()) -> bool:
        """For a sequence of `pages` pages, if the running ones in `without` were preempted."""
        released = Counter(page for other in without for page in other.kv.pages)
        freed = sum(self.pool.holders[page] == count for page, count in released.items())
        idle_hits = sum(self.pool.holders.get(page, 0) == released[page] for page in hits)
        # Without a page left for each of the others, it would be preempted straight away.
        others = self.running - len(without)
        if pages - len(hits) + idle_hits + others > self.pool.available + freed:
            return False
        return self._has_sliding_room(pages, without)

    def _has_sliding_room(self, pages: int, without: Collection[Sequence]) -> bool:
        return self.sliding is None or self.sliding.has_room_for(
            [pages, *(len(other.kv.pages) for other in self._by_rank if other not in without)]
        )

    def catch_up(self, sequence: Sequence) -> None:
        """Takes over pages that another sequence has computed since this one was admitted."""
        pages, first = sequence.kv.pages, sequence.kv.computed // PAGE_TOKENS
        hits = self._cached_pages(sequence, first)
        end = self.resumable(sequence, first, first + len(hits))
        if end > first:
            self.pool.share(hits[: end - first])
            self.pool.release(pages[first:end])
            pages[first:end] = hits[: end - first]
            self._changes.edit(sequence.id, Pool.PAGES, pages, first)
            self._resume(sequence, end)

    def skippable_hashes(self, sequence: Sequence) -> list[bytes]:
        """The row before the next output has to be computed, for its logits."""
        _hash_full_pages(sequence)
        return sequence.kv.hashes[: (sequence.next_output - 1) // PAGE_TOKENS]

    def _cached_pages(self, sequence: Sequence, first: int) -> list[int]:
        hits = []
        for page_hash in self.skippable_hashes(sequence)[first:]:
            if (page := self.pool.find(page_hash)) is None:
                break
            hits.append(page)
        return hits

    def resumable(self, sequence: Sequence, least: int, most: int) -> int:
        """The most pages in this range that every partial cache lets the sequence skip."""
        for pages in range(most, least, -1):
            if all(can_resume(partial, sequence, pages) for partial in self.partials):
                return pages
        return least

    def _resume(self, sequence: Sequence, pages: int) -> None:
        for partial in self.partials:
            partial.resume(sequence, pages)
        kv = sequence.kv
        if not kv.preempted:
            kv.cached_tokens += pages * PAGE_TOKENS - kv.computed
        kv.computed = pages * PAGE_TOKENS

    def next_stop(self, sequence: Sequence) -> int:
        """Where a prefill chunk must end at the latest, so that its state can be saved."""
        return self.states.next_stop(sequence) if self.states else sequence.limit

    def make_writable(self, sequences: list[Sequence]) -> list[Sequence]:
        """Gives each a page of its own for its next row, and returns those not preempted for it."""
        for sequence in sequences:
            pages, index = sequence.kv.pages, sequence.kv.computed // PAGE_TOKENS
            if pages and (index == len(pages) or self.pool.holders[pages[index]] > 1):
                self._find_page(sequence, index)
        return [sequence for sequence in sequences if sequence.kv.pages]

    def _find_page(self, sequence: Sequence, index: int) -> None:
        pages = sequence.kv.pages
        while index == len(pages) or self.pool.holders[pages[index]] > 1:
            if self.pool.available == 0 or not self._has_sliding_room(index + 1, [sequence]):
                # The victim is never older than `sequence`: an older one's rows may be in this
                # window already, and the oldest of all must finish.
                victim = self._last_running() or sequence
                if not victim.submit.spare and not sequence.submit.spare:
                    victim = next(self.shares().over_share(sequence), victim)
                self._preempt(victim)
                if victim is sequence:
                    return
                continue
            if index == len(pages):
                pages.append(self.pool.take())
            else:
                self._changes.copies.append(Copy(Pool.PAGES, *self.pool.unshare(pages, index)))
            self._changes.edit(sequence.id, Pool.PAGES, pages, index)

    def reserve_drafts(self, sequence: Sequence, wanted: int) -> int:
        """How many drafts may follow its next row. Nobody is preempted for a guess."""
        pages, known = sequence.kv.pages, len(sequence.tokens)
        wanted = min(wanted, sequence.limit - known - 1)
        while (
            len(pages) < pages_for(known + wanted)
            and self.pool.available > len(self._by_rank)
            and self._has_sliding_room(len(pages) + 1, [sequence])
        ):
            self._changes.edit(sequence.id, Pool.PAGES, pages, len(pages))
            pages.append(self.pool.take())
        return min(wanted, len(pages) * PAGE_TOKENS - known)

    def advance(self, sequence: Sequence, rows: int, unconfirmed: int = 0) -> None:
        """The window being planned has `rows` of its known tokens, and then `unconfirmed` more.

        Those are drafts, or a token that is still being sampled. `confirm_row` follows for each
        that turns out to be the sequence's.
        """
        kv = sequence.kv
        if self.sliding:
            self.sliding.make_room(sequence, kv.computed, rows + unconfirmed)
        kv.computed += rows
        if kv.computed % PAGE_TOKENS < rows:
            self._publish_filled_pages(sequence, rows)
        if kv.preempted and kv.computed >= sequence.next_output:
            kv.preempted = False

    def confirm_row(self, sequence: Sequence) -> None:
        if sequence.is_running:  # or it was preempted while the row was in flight
            sequence.kv.computed += 1
            if sequence.kv.computed % PAGE_TOKENS == 0:
                self._publish_filled_pages(sequence, 1)
            if self.states:
                self.states.snapshot_if_due(sequence)

    def _publish_filled_pages(self, sequence: Sequence, rows: int) -> None:
        """Puts the pages that its last `rows` rows have filled into the prefix cache."""
        kv = sequence.kv
        _hash_full_pages(sequence)
        for index in range((kv.computed - rows) // PAGE_TOKENS, kv.computed // PAGE_TOKENS):
            self.pool.publish(kv.pages[index], kv.hashes[index])
            if self.sliding:
                self.sliding.publish(sequence, index)

    def take_back_row(self, sequence: Sequence) -> None:
        """Its last row must run again. A recurrent state can only go back to a snapshot."""
        if self.states:
            self._preempt(sequence)
        else:
            sequence.kv.computed -= 1

    def fork(self, leader: Sequence, follower: Sequence) -> bool:
        """Lets a waiting reply to the same prompt share all that `leader` has computed."""
        source, kv = leader.kv, follower.kv
        if not self._has_sliding_room(len(source.pages), [follower]):
            return False
        self.pool.share(source.pages)
        self._start_running(follower, list(source.pages))
        kv.hashes, kv.computed = list(source.hashes), source.computed
        kv.matched, kv.cached_tokens = source.matched, source.cached_tokens
        for partial in self.partials:
            partial.fork(leader, follower)
        return True

    def seal(self, window: Window, advanced: list[Sequence]) -> None:
        """Gives a planned window its edits and copies. `advanced` have known tokens in it."""
        self._changes.move_into(window)
        if self.states:
            self.states.copy_after_window(advanced)

    def take_copies(self) -> list[Copy]:
        """For a window that is submitted between two of the scheduler's."""
        copies, self._changes.copies = self._changes.copies, []
        return copies

    def clear(self) -> None:
        """Forgets what the pools hold, once no sequence holds any of it."""
        self.take_copies()
        for pool in (self.pool, *(partial.pool for partial in self.partials)):
            pool.forget_idle()

    def release(self, sequence: Sequence) -> None:
        for partial in self.partials:
            partial.release(sequence)
        self.running -= sequence.is_running
        self.pool.release(sequence.kv.pages)
        self._changes.forget(sequence.id)
        sequence.kv.is_admitted, sequence.kv.pages, sequence.kv.computed = False, [], 0

    def _last_running(self) -> Sequence | None:
        return next((s for s in reversed(self._by_rank) if s.is_running), None)

    def _preempt(self, sequence: Sequence) -> None:
        self.release(sequence)
        sequence.kv.preempted = True
        self.preemptions += 1


class NoKVCache(KVCacheManager):
    """For an encoder. The core lends each window the whole pool, so no sequence holds a page."""

    def admit(self, sequence: Sequence) -> bool:
        sequence.kv.is_admitted = True
        self.running += 1
        return True

    def advance(self, sequence: Sequence, rows: int, unconfirmed: int = 0) -> None:
        sequence.kv.computed += rows


def _hash_full_pages(sequence: Sequence) -> None:
    submit = sequence.submit
    scope = cache_scope(submit.tenant, submit.adapters)
    extend_chain(sequence.kv.hashes, scope, sequence.tokens, submit.images)
