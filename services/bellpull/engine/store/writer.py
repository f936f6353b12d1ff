"""Copies finished pages into the store, behind the engine's back. Any write may be dropped."""

import asyncio
from collections import deque
from collections.abc import Callable
from itertools import takewhile

from bellpull.engine.kv_cache.partial import next_turn_start
from bellpull.engine.sequence import Sequence
from bellpull.engine.store.base import Store, StoreError
from bellpull.engine.store.reader import LEAST_PAGES
from bellpull.engine.store.transfers import Transfers
from bellpull_schemas.pages import PAGE_TOKENS
from bellpull_schemas.window import Export, Pool

MOST_JOBS = 4096
# Of a longer conversation, the end would push out the beginning, and without that it is useless.
LARGEST_SHARE = 0.85


class StoreWriter:
    def __init__(
        self, store: Store, transfers: Transfers, on_written: Callable[[int], None]
    ) -> None:
        self._store = store
        self._transfers = transfers
        self._kv_cache = transfers.kv_cache
        self._on_written = on_written
        # Hashes that are still to be looked at. The jobs take turns, a batch each.
        self._jobs = deque[tuple[Pool, list[bytes]]](maxlen=MOST_JOBS)
        self._task: asyncio.Task[None] | None = None

    @property
    def is_busy(self) -> bool:
        return self._task is not None

    def check(self) -> None:
        """So that a store which cannot be used is reported before the first long prompt."""
        self._jobs.append((Pool.PAGES, []))
        self._task = asyncio.create_task(self._work())

    def save(self, sequence: Sequence, first: int = 0) -> None:
        """Its pages from `first` on, and what sliding and recurrent layers need to go on."""
        kv_cache, size = self._kv_cache, self._transfers.size
        most = int(LARGEST_SHARE * self._store.size / max(1, size(Pool.PAGES)))
        is_cached = lambda page_hash: kv_cache.pool.find(page_hash) is not None  # noqa: E731
        hashes = list(takewhile(is_cached, sequence.kv.hashes[:most]))
        if len(hashes) < LEAST_PAGES or sequence.submit.spare:
            return
        jobs = [(Pool.PAGES, hashes[first:])]
        likely = (sequence.kv.matched // PAGE_TOKENS, next_turn_start(sequence) // PAGE_TOKENS)
        points = {kv_cache.resumable(sequence, 0, min(len(hashes), n)) for n in (*likely, most)}
        for partial in kv_cache.partials:
            needed = {h: None for pages in points if pages for h in partial.needed(sequence, pages)}
            jobs.append((partial.kind, list(needed)))
        self._jobs.extend(job for job in jobs if job[1])
        if self._jobs and not self._task:
            self._task = asyncio.create_task(self._work())

    def stop(self) -> None:
        self._jobs.clear()
        if self._task:
            self._task.cancel()
            self._task = None

    async def _work(self) -> None:
        while self._jobs:
            pool, hashes = self._jobs.popleft()
            try:
                if rest := await self._write_batch(pool, hashes):
                    self._jobs.append((pool, rest))
            except StoreError as error:
                self._transfers.warn(error)
                self._jobs.clear()
        self._task = None

    async def _write_batch(self, pool: Pool, hashes: list[bytes]) -> list[bytes]:
        """Returns the hashes that are left for the job's next turn."""
        transfers, length = self._transfers, self._transfers.batch_length(pool)
        asked, hashes = hashes[:length], hashes[length:]
        keys = transfers.keys(pool, asked)
        are_kept = await self._store.keep(keys)
        # A page may have been evicted since, and from here to the window nothing else happens.
        entries = map(self._kv_cache.pool_of(pool).find, asked)
        exports = {
            key: Export(pool, entry)
            for key, is_kept, entry in zip(keys, are_kept, entries, strict=True)
            if not is_kept and entry is not None
        }
        if exports:
            result = await transfers.submit([], list(exports.values()))
            await self._store.write(dict(zip(exports, result.exported, strict=True)))
            self._on_written(len(exports) * transfers.size(pool))
        return hashes
