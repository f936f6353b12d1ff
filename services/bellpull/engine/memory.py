"""Gives sequences their pages: admission, prefix hits, copy on write and preemption.

Pages change hands when a window is planned, not when it ends. That is safe because every stage
sees windows in order, and within a window all keys are stored before any are read.
"""

from bellpull.engine.pages import PagePool, pages_for
from bellpull.engine.sequence import Plan, Sequence, State
from bellpull_schemas.pages import PAGE_TOKENS, extend_chain


class Memory:
    def __init__(self, pool: PagePool, by_age: list[Sequence]) -> None:
        self.pool = pool
        self.preemptions = 0
        self._by_age = by_age  # the scheduler's list of live sequences, oldest first

    def admit(self, sequence: Sequence) -> bool:
        """Gives it pages for all its known tokens, so that a prompt never stops half-way."""
        hits = self._cached_pages(sequence, 0)
        fresh = pages_for(len(sequence.tokens)) - len(hits)
        revived = sum(self.pool.holders(page) == 0 for page in hits)
        # Without a page to spare for each of the others, it would be preempted straight away.
        spare = sum(other.state is State.RUNNING for other in self._by_age)
        if fresh + revived + spare > self.pool.available:
            return False
        self.pool.share(hits)
        sequence.pages = hits + [self.pool.take() for _ in range(fresh)]
        sequence.state = State.RUNNING
        self._skip_to(sequence, len(hits) * PAGE_TOKENS)
        return True

    def catch_up(self, sequence: Sequence) -> None:
        """Takes over pages that another sequence has computed since this one was admitted."""
        first = sequence.computed // PAGE_TOKENS
        if hits := self._cached_pages(sequence, first):
            end = first + len(hits)
            self.pool.share(hits)
            self.pool.release(sequence.pages[first:end])
            sequence.pages[first:end] = hits
            self._skip_to(sequence, end * PAGE_TOKENS)

    def _cached_pages(self, sequence: Sequence, first: int) -> list[int]:
        extend_chain(sequence.hashes, sequence.tenant, sequence.tokens)
        hits = []
        # The row before the next draw has to be computed, for its logits.
        for page_hash in sequence.hashes[first : (sequence.next_draw - 1) // PAGE_TOKENS]:
            if (page := self.pool.find(page_hash)) is None:
                break
            hits.append(page)
        return hits

    def _skip_to(self, sequence: Sequence, computed: int) -> None:
        if not sequence.preempted:
            sequence.cached_tokens += computed - sequence.computed
        sequence.computed = computed

    def make_writable(self, sequence: Sequence, plan: Plan) -> bool:
        """Finds a page for its next token. False if it had to be preempted itself."""
        index = sequence.computed // PAGE_TOKENS
        pages = sequence.pages
        while index == len(pages) or self.pool.holders(pages[index]) > 1:
            if self.pool.available == 0:
                # The oldest is never the victim of a younger one, so it always finishes.
                victim = next(s for s in reversed(self._by_age) if s.state is State.RUNNING)
                self._preempt(victim)
                if victim is sequence:
                    return False
            elif index == len(pages):
                pages.append(self.pool.take())
            else:
                shared, pages[index] = pages[index], self.pool.take()
                plan.page_copies.append((shared, pages[index]))
                self.pool.release([shared])
        return True

    def advance(self, sequence: Sequence, rows: int) -> None:
        first = sequence.computed // PAGE_TOKENS
        sequence.computed += rows
        end = sequence.computed // PAGE_TOKENS
        if end > first:
            extend_chain(sequence.hashes, sequence.tenant, sequence.tokens)
            for index in range(first, end):
                self.pool.publish(sequence.pages[index], sequence.hashes[index])

    def fork(self, leader: Sequence, follower: Sequence) -> None:
        self.pool.share(leader.pages)
        follower.pages = list(leader.pages)
        follower.computed = leader.computed
        follower.cached_tokens = leader.cached_tokens
        follower.state = State.RUNNING

    def release(self, sequence: Sequence) -> None:
        self.pool.release(sequence.pages)
        sequence.pages = []
        sequence.computed = 0

    def _preempt(self, sequence: Sequence) -> None:
        self.release(sequence)
        sequence.state = State.WAITING
        sequence.preempted = True
        self.preemptions += 1
