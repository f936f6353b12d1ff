"""The states of recurrent layers: one for each running sequence, and snapshots in the rest.

A snapshot is an idle entry of the pool, found by the hash of the page that it follows. The pool is
larger than the number of slots, so there is always an entry to take. Every copy runs at the start
of the next window, whichever group that window is for. A state keeps its last window's drafts, so
it and its copies are good for the position after any of those too.
"""

from dataclasses import dataclass

from bellpull.engine.kv_cache.changes import PoolChanges
from bellpull.engine.kv_cache.pages import PagePool
from bellpull.engine.kv_cache.partial import next_turn_start
from bellpull.engine.sequence import Sequence
from bellpull_schemas.pages import PAGE_TOKENS
from bellpull_schemas.window import Copy, Pool

# A snapshot costs a copy and may cut a chunk short, which saving fewer tokens would not repay.
LEAST_TOKENS = 2 * PAGE_TOKENS
# Prefill also takes one at this interval, for prompts that turn out to share a long beginning.
SPARSE_TOKENS = 1024


@dataclass(slots=True)
class _LiveState:
    entry: int  # in the pool
    saved_at: int  # the position of the sequence's latest snapshot
    stops: dict[int, bool]  # where prefill takes snapshots, and whether each is worth keeping
    reply_snapshot: bytes | None = None  # the hash of the one that decoding replaces as it goes


class RecurrentStates:
    """A PartialCache."""

    kind = Pool.STATES

    def __init__(self, pool: PagePool, changes: PoolChanges) -> None:
        self.pool = pool
        self._live: dict[Sequence, _LiveState] = {}
        self._changes = changes
        self._forks: list[Copy] = []  # they must wait for the rows of the window being planned

    def needed(self, sequence: Sequence, pages: int) -> list[bytes]:
        return [sequence.kv.hashes[pages - 1]]

    def resume(self, sequence: Sequence, pages: int) -> None:
        snapshot = self.pool.find(sequence.kv.hashes[pages - 1]) if pages else None
        held = [] if snapshot is None else [snapshot]
        self.pool.share(held)  # or taking an entry might evict it
        entry = self._start(sequence, pages * PAGE_TOKENS, _stops(sequence, pages * PAGE_TOKENS))
        self._changes.copies += [Copy(Pool.STATES, source, entry) for source in held]
        self.pool.release(held)

    def fork(self, leader: Sequence, follower: Sequence) -> None:
        source = self._live[leader]
        target = self._start(follower, source.saved_at, {})
        self._forks.append(Copy(Pool.STATES, source.entry, target))

    def _start(self, sequence: Sequence, saved_at: int, stops: dict[int, bool]) -> int:
        entry = self._live[sequence].entry if sequence in self._live else self.pool.take()
        self._live[sequence] = _LiveState(entry, saved_at, stops)
        self._changes.edit(sequence.id, Pool.STATES, [entry], 0)
        return entry

    def next_stop(self, sequence: Sequence) -> int:
        return min(self._live[sequence].stops, default=sequence.limit)

    def release(self, sequence: Sequence) -> None:
        self.pool.release(self.held_by(sequence))
        self._live.pop(sequence, None)

    def copy_after_window(self, advanced: list[Sequence]) -> None:
        """Forks and snapshots of the states that a sealed window will leave."""
        self._changes.copies += self._forks
        self._forks = []
        for sequence in advanced:
            self.snapshot_if_due(sequence)

    def snapshot_if_due(self, sequence: Sequence) -> None:
        """Call it when the windows submitted so far leave the state at `kv.computed`."""
        live, at = self._live[sequence], sequence.kv.computed
        is_reply_page_end = at > sequence.prompt_length and at % PAGE_TOKENS == 0
        if at in live.stops:
            self._snapshot(sequence, live.stops.pop(at))
        elif is_reply_page_end and at - live.saved_at >= LEAST_TOKENS:
            if live.reply_snapshot:
                self.pool.forget(live.reply_snapshot)
            live.reply_snapshot = self._snapshot(sequence, is_worth_keeping=True)

    def _snapshot(self, sequence: Sequence, is_worth_keeping: bool) -> bytes | None:
        """Returns the snapshot's hash, or None if there already was one for this prefix."""
        live, kv = self._live[sequence], sequence.kv
        live.saved_at = kv.computed
        page_hash = kv.hashes[kv.computed // PAGE_TOKENS - 1]
        if self.pool.find(page_hash) is not None:
            return None
        snapshot = self.pool.take()
        self._changes.copies.append(Copy(Pool.STATES, live.entry, snapshot))
        self.pool.publish(snapshot, page_hash)
        self.pool.release([snapshot], is_worth_keeping)
        return page_hash

    def held_by(self, sequence: Sequence) -> list[int]:
        return [self._live[sequence].entry] if sequence in self._live else []


def _stops(sequence: Sequence, start: int) -> dict[int, bool]:
    """The best are where the prompt parts from a cached one, and where the next turn will."""
    stops = dict.fromkeys(range(SPARSE_TOKENS, len(sequence.tokens), SPARSE_TOKENS), False)
    stops |= {sequence.kv.matched: True, next_turn_start(sequence): True}
    return {at: keep for at, keep in stops.items() if at - start >= LEAST_TOKENS}
