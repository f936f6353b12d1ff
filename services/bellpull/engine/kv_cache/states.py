"""The states of recurrent layers: one for each running sequence, and snapshots in the rest.

A snapshot is an idle entry of the pool, found by the hash of the page that it follows. The pool is
larger than the number of slots, so there is always an entry to take.
"""

from dataclasses import dataclass

from bellpull.engine.kv_cache.pages import PagePool
from bellpull.engine.kv_cache.partial import REWRITTEN_TOKENS
from bellpull.engine.sequence import Copies, Plan, Sequence
from bellpull_schemas.pages import PAGE_TOKENS

# A snapshot costs a copy and may cut a chunk short, which fewer tokens would not repay.
LEAST_TOKENS = 2 * PAGE_TOKENS
# For prompts that turn out to share a long beginning.
SPARSE_TOKENS = 1024


@dataclass(slots=True)
class _Trail:
    saved: int  # the position of its latest snapshot
    stops: dict[int, bool]  # where it will take others while reading, and whether each matters
    rolling: bytes | None = None  # the reply's snapshot, which the next one replaces


class States:
    def __init__(self, pool: PagePool) -> None:
        self.pool = pool
        self._trails: dict[Sequence, _Trail] = {}
        # A copy runs at the start of the next window, whichever group that is for.
        self._copies: Copies = []
        self._forks: Copies = []  # these must wait for the rows that are being planned

    def can_resume(self, sequence: Sequence, pages: int) -> bool:
        return self.pool.find(sequence.hashes[pages - 1]) is not None

    def resume(self, sequence: Sequence, pages: int) -> None:
        snapshot = self.pool.find(sequence.hashes[pages - 1]) if pages else None
        held = [] if snapshot is None else [snapshot]
        self.pool.share(held)
        if sequence.recurrent_state < 0:
            sequence.recurrent_state = self.pool.take()
        self._copies += [(source, sequence.recurrent_state) for source in held]
        self.pool.release(held)
        self._trails[sequence] = _Trail(pages * PAGE_TOKENS, _stops(sequence, pages * PAGE_TOKENS))

    def next_stop(self, sequence: Sequence) -> int:
        """Where its chunk must end at the latest."""
        return min(self._trails[sequence].stops, default=sequence.limit)

    def advance(self, sequence: Sequence, start: int, rows: int) -> None:
        """A state is updated in place."""

    def fork(self, leader: Sequence, follower: Sequence) -> None:
        follower.recurrent_state = self.pool.take()
        self._forks.append((leader.recurrent_state, follower.recurrent_state))
        self._trails[follower] = _Trail(self._trails[leader].saved, {})

    def release(self, sequence: Sequence) -> None:
        self.pool.release(self.holdings(sequence))
        self._trails.pop(sequence, None)
        sequence.recurrent_state = -1

    def seal(self, plan: Plan) -> None:
        plan.state_copies, self._copies, self._forks = self._copies, self._forks, []
        for span in plan.spans:
            sequence, at = span.sequence, span.sequence.computed
            trail = self._trails[sequence]
            if at in trail.stops:
                self._snapshot(sequence, trail.stops.pop(at))
            elif span.is_decode and at % PAGE_TOKENS == 0 and at - trail.saved >= LEAST_TOKENS:
                if trail.rolling:
                    self.pool.forget(trail.rolling)
                trail.rolling = self._snapshot(sequence, matters=True)

    def _snapshot(self, sequence: Sequence, matters: bool) -> bytes | None:
        """Returns its hash, unless there was such a snapshot already."""
        self._trails[sequence].saved = sequence.computed
        page_hash = sequence.hashes[sequence.computed // PAGE_TOKENS - 1]
        if self.pool.find(page_hash) is not None:
            return None
        snapshot = self.pool.take()
        self._copies.append((sequence.recurrent_state, snapshot))
        self.pool.publish(snapshot, page_hash)
        self.pool.release([snapshot], matters)
        return page_hash

    def holdings(self, sequence: Sequence) -> list[int]:
        return [sequence.recurrent_state] if sequence.recurrent_state >= 0 else []


def _stops(sequence: Sequence, start: int) -> dict[int, bool]:
    """Where it parts from an earlier prompt, and where the next turn may part from it."""
    turn = (sequence.prompt_length - REWRITTEN_TOKENS) // PAGE_TOKENS * PAGE_TOKENS
    stops = dict.fromkeys(range(SPARSE_TOKENS, len(sequence.tokens), SPARSE_TOKENS), False)
    stops |= {sequence.matched: True, turn: True}
    return {at: matters for at, matters in stops.items() if at - start >= LEAST_TOKENS}
