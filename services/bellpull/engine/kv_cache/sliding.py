"""The pages of sliding-window layers. A sequence holds only those that its next rows attend to."""

from collections.abc import Iterable

from bellpull.engine.kv_cache.changes import PoolChanges
from bellpull.engine.kv_cache.pages import PagePool, pages_for
from bellpull.engine.kv_cache.partial import next_turn_start
from bellpull.engine.sequence import Sequence
from bellpull_schemas.pages import PAGE_TOKENS
from bellpull_schemas.window import Copy, Pool

UNSEEN = -1  # in a page table: the sliding window has moved past this page


class SlidingPages:
    """A PartialCache."""

    kind = Pool.SLIDING_PAGES

    def __init__(self, pool: PagePool, changes: PoolChanges, window: int, most_each: int) -> None:
        self.pool = pool
        self._sliding_window = window
        self._most_pages_each = most_each
        self._tables: dict[Sequence, list[int]] = {}
        self._changes = changes

    def has_room_for(self, page_counts: Iterable[int]) -> bool:
        """For sequences so many pages long. While it is true, `make_room` cannot fail."""
        return sum(min(count, self._most_pages_each) for count in page_counts) <= self.pool.size

    def _first_seen(self, position: int) -> int:
        """The index of the first page that the row at `position` attends to."""
        return max(0, position - self._sliding_window + 1) // PAGE_TOKENS

    def needed(self, sequence: Sequence, pages: int) -> list[bytes]:
        return sequence.kv.hashes[self._first_seen(pages * PAGE_TOKENS) : pages]

    def resume(self, sequence: Sequence, pages: int) -> None:
        cached = map(self.pool.find, self.needed(sequence, pages))
        hits = [page for page in cached if page is not None]
        self._replace_table(sequence, [UNSEEN] * (pages - len(hits)) + hits)

    def fork(self, leader: Sequence, follower: Sequence) -> None:
        self._replace_table(follower, list(self._tables[leader]))

    def _replace_table(self, sequence: Sequence, table: list[int]) -> None:
        self.pool.share(page for page in table if page != UNSEEN)
        self.release(sequence)
        self._tables[sequence] = table
        self._changes.edit(sequence.id, Pool.SLIDING_PAGES, table, 0)

    def make_room(self, sequence: Sequence, start: int, rows: int) -> None:
        """For a span of the window that is being planned."""
        # Pages are released only now, a window late, so that the last rows could still be redone.
        table = self._tables[sequence]
        index = self._first_seen(start) - 1
        while index >= 0 and table[index] != UNSEEN:
            self.pool.release([table[index]], self._is_worth_keeping(sequence, index))
            table[index] = UNSEEN
            index -= 1
        index = start // PAGE_TOKENS
        if index < len(table) and self.pool.holders[table[index]] > 1:
            self._changes.copies.append(Copy(Pool.SLIDING_PAGES, *self.pool.unshare(table, index)))
            self._changes.edit(sequence.id, Pool.SLIDING_PAGES, table, index)
        while len(table) < pages_for(start + rows):
            self._changes.edit(sequence.id, Pool.SLIDING_PAGES, table, len(table))
            table.append(self.pool.take())

    def _is_worth_keeping(self, sequence: Sequence, index: int) -> bool:
        """The middle of a long prompt or reply must not evict the ends of other conversations."""
        first = self._first_seen(next_turn_start(sequence))
        ends_prompt = first <= index < sequence.prompt_length // PAGE_TOKENS
        return ends_prompt or index < sequence.kv.matched // PAGE_TOKENS

    def publish(self, sequence: Sequence, index: int) -> None:
        self.pool.publish(self._tables[sequence][index], sequence.kv.hashes[index])

    def release(self, sequence: Sequence) -> None:
        self.pool.release(self.held_by(sequence))
        self._tables.pop(sequence, None)

    def held_by(self, sequence: Sequence) -> list[int]:
        return [page for page in self._tables.get(sequence, ()) if page != UNSEEN]
