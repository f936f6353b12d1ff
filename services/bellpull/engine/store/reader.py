"""Fills a new sequence's pages from the store, where that is quicker than computing them.

It reads into pages that the sequence was admitted with, so it takes no memory from anybody else.
"""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import TypeVar

from bellpull.engine.kv_cache.pages import PagePool
from bellpull.engine.scheduler.scheduler import Scheduler
from bellpull.engine.sequence import Sequence
from bellpull.engine.store.base import Parts, Store, StoreError
from bellpull.engine.store.transfers import IN_FLIGHT, Transfers
from bellpull_schemas.pages import PAGE_TOKENS
from bellpull_schemas.window import Import, Pool

LEAST_PAGES = 2  # fewer are not worth a look
BATCHES_AT_ONCE = 2  # so that the store works on one while this process takes the other in
PATIENCE_S = 0.5  # for any answer, on top of what computing its pages would take
TIMED_S = 0.1  # a read that is shorter says little about the store's speed
REMEMBERED_S = 10.0  # then a store that was too slow is tried again

T = TypeVar("T")

# A sequence, the tokens that were read for it, and whether it has waited for the store in vain.
OnRead = Callable[[Sequence, int, bool], None]


@dataclass
class _Read:
    sequence: Sequence
    pages: list[int]  # the sequence's own list, until it is preempted
    index_of: dict[bytes, int] = field(default_factory=dict)  # in `pages`, by hash
    batches: deque[tuple[Pool, list[bytes]]] = field(default_factory=deque)  # not yet asked for
    byte_s: float = 0.0  # what computing takes, for each byte that is to be read
    done_bytes: int = 0
    spent_s: float = 0.0  # of the store's time, if other reads shared it

    @property
    def is_wanted(self) -> bool:
        return self.sequence.kv.pages is self.pages


class StoreReader:
    def __init__(
        self,
        store: Store,
        transfers: Transfers,
        scheduler: Scheduler,
        prompt_token_s: Callable[[], float],
        on_read: OnRead,
    ) -> None:
        self._store = store
        self._transfers = transfers
        self._kv_cache = scheduler.kv_cache
        self._held = scheduler.planner.reading
        self._prompt_token_s = prompt_token_s
        self._on_read = on_read
        self._tasks: dict[Sequence, asyncio.Task[None]] = {}
        self._measured = (0.0, float("-inf"))  # what a byte lately took to read, and when

    def add(self, sequence: Sequence) -> None:
        if len(sequence.tokens) > LEAST_PAGES * PAGE_TOKENS:
            self._held.add(sequence)

    def remove(self, sequence: Sequence) -> None:
        self._held.discard(sequence)
        if task := self._tasks.pop(sequence, None):
            task.cancel()

    def start_reads(self) -> None:
        """For the sequences that have been admitted since the last call."""
        for sequence in [s for s in self._held if s.is_running and s not in self._tasks]:
            self._tasks[sequence] = asyncio.create_task(
                self._run(_Read(sequence, sequence.kv.pages))
            )

    async def _run(self, read: _Read) -> None:
        sequence, has_failed = read.sequence, False
        try:
            if read.is_wanted and sequence.is_prefilling and self._store_byte_s() < float("inf"):
                await self._read(read)
        except StoreError as error:
            self._transfers.warn(error)
            self._measured, has_failed = (float("inf"), self._transfers.now()), True
        finally:
            if self._tasks.pop(sequence, None):
                self._held.discard(sequence)
                before = sequence.kv.computed
                if read.is_wanted and sequence.is_prefilling:
                    self._kv_cache.catch_up(sequence)
                self._on_read(sequence, sequence.kv.computed - before, has_failed)

    @property
    def _sharers(self) -> int:
        return min(BATCHES_AT_ONCE * len(self._tasks), IN_FLIGHT)

    def _store_byte_s(self) -> float:
        byte_s, at = self._measured
        return byte_s if self._transfers.now() - at < REMEMBERED_S else 0.0

    async def _read(self, read: _Read) -> None:
        sequence, transfers = read.sequence, self._transfers
        hashes, first = (
            self._kv_cache.skippable_hashes(sequence),
            sequence.kv.computed // PAGE_TOKENS,
        )
        if len(hashes) - first < LEAST_PAGES:
            return
        end = await self._stored_pages(hashes, first)
        end, wanted = await self._resume_point(sequence, hashes, first, end)
        wanted = {Pool.PAGES: _lacking(self._kv_cache.pool, hashes[first:end]), **wanted}
        size = sum(transfers.size(pool) * len(lacking) for pool, lacking in wanted.items())
        read.byte_s = (end - first) * PAGE_TOKENS * self._prompt_token_s() / max(size, 1)
        if read.byte_s <= self._store_byte_s() + transfers.link_byte_s:
            return
        read.index_of = {page_hash: index for index, page_hash in enumerate(hashes)}
        for pool, lacking in wanted.items():
            length = transfers.batch_length(pool)
            read.batches += [
                (pool, lacking[n : n + length]) for n in range(0, len(lacking), length)
            ]
        try:
            async with asyncio.TaskGroup() as group:
                for _ in range(BATCHES_AT_ONCE):
                    group.create_task(self._read_batches(read))
        except* StoreError as errors:
            raise errors.exceptions[0] from None

    async def _read_batches(self, read: _Read) -> None:
        transfers = self._transfers
        while read.batches and read.is_wanted:
            pool, batch = read.batches.popleft()
            async with transfers.turn() as submit:
                found = await self._fetch(read, pool, batch)
                if read.is_wanted:
                    entries = zip(batch, found, strict=False)
                    imports = [self._place(read, pool, *entry) for entry in entries]
                    submit([one for one in imports if one], [])
            if len(found) < len(batch):
                for kind, hashes in ((pool, batch[len(found) :]), *read.batches):
                    transfers.distrust(kind, hashes)
            if len(found) < len(batch) or self._is_too_slow(read):
                read.batches.clear()

    async def _ask(self, answer: Awaitable[T], computing_s: float) -> T:
        """Reads at the same time share the store, as their prefills would share the stages."""
        try:
            async with asyncio.timeout(PATIENCE_S + computing_s * self._sharers):
                return await answer
        except TimeoutError:
            raise StoreError("it answers more slowly than its pages are computed") from None

    async def _find(self, pool: Pool, hashes: list[bytes]) -> set[bytes]:
        """Those that are in memory or in the store."""
        lacking = _lacking(self._kv_cache.pool_of(pool), hashes)
        keys, found = self._transfers.keys(pool, lacking), []
        if lacking:
            computing_s = len(lacking) * self._prompt_token_s()
            found = await self._ask(self._store.find(keys), computing_s)
        return set(hashes) - {h for h, is_there in zip(lacking, found, strict=True) if not is_there}

    async def _stored_pages(self, hashes: list[bytes], end: int) -> int:
        """How far the chain may go on from `end`. Most prompts are new, so it begins with few."""
        length = LEAST_PAGES
        while batch := hashes[end : end + length]:
            found = await self._find(Pool.PAGES, batch)
            if len(found) < len(batch):
                return end + next(n for n, page_hash in enumerate(batch) if page_hash not in found)
            if not self._kv_cache.partials:
                return len(hashes)  # any beginning is of use, and reading shows where it ends
            end, length = end + len(batch), 8 * length
        return end

    async def _resume_point(
        self, sequence: Sequence, hashes: list[bytes], first: int, end: int
    ) -> tuple[int, dict[Pool, list[bytes]]]:
        """The most pages after which sliding and recurrent layers can go on, and what they lack."""
        partials = self._kv_cache.partials if end > first else []
        found = [await self._find(partial.kind, hashes[:end]) for partial in partials]
        for pages in range(end, first, -1):
            needed = [partial.needed(sequence, pages) for partial in partials]
            if all(there.issuperset(own) for there, own in zip(found, needed, strict=True)):
                pairs = zip(partials, needed, strict=True)
                return pages, {partial.kind: _lacking(partial.pool, own) for partial, own in pairs}
        return first, {}

    async def _fetch(self, read: _Read, pool: Pool, hashes: list[bytes]) -> list[Parts]:
        """The entries up to the first that is damaged or gone."""
        transfers = self._transfers
        size, began = transfers.size(pool) * len(hashes), transfers.now()
        reading = self._store.read(transfers.keys(pool, hashes), transfers.entry_bytes[pool])
        found = await self._ask(reading, size * read.byte_s)
        read.spent_s += (transfers.now() - began) / self._sharers
        read.done_bytes += size
        whole = found.index(None) if None in found else len(found)
        return [parts for parts in found[:whole] if parts is not None]

    def _is_too_slow(self, read: _Read) -> bool:
        if read.spent_s < TIMED_S:
            return False
        self._measured = (read.spent_s / max(read.done_bytes, 1), self._transfers.now())
        return self._measured[0] > read.byte_s

    def _place(self, read: _Read, kind: Pool, page_hash: bytes, parts: Parts) -> Import | None:
        """Chooses the entry to fill, and makes it findable. None if it is not needed any more."""
        pool = self._kv_cache.pool_of(kind)
        if pool.find(page_hash) is not None or (kind is not Pool.PAGES and not pool.available):
            return None
        entry = read.pages[read.index_of[page_hash]] if kind is Pool.PAGES else pool.take()
        pool.publish(entry, page_hash)
        if kind is not Pool.PAGES:
            pool.release([entry])  # the sequence takes it from the cache when it catches up
        return Import(kind, entry, parts)


def _lacking(pool: PagePool, hashes: list[bytes]) -> list[bytes]:
    return [page_hash for page_hash in hashes if pool.find(page_hash) is None]
