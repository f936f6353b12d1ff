"""Copies finished pages into the store, behind the engine's back. Any write may be dropped."""

import asyncio
import logging
import os
from collections import deque
from collections.abc import Callable
from itertools import takewhile
from typing import NamedTuple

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
MOST_KEYS = 64  # to ask the store about at once
# While sequences run, writing may take this share of the stages' time. The rest waits for a pause.
TIME_SHARE = 0.012
MOST_CREDIT_S = 0.5
POLL_S = 0.05

log = logging.getLogger(__name__)


class _Job(NamedTuple):
    pool: Pool
    hashes: list[bytes]  # that are still to be looked at
    is_new: bool = False  # its last ones were not in the store, so these are unlikely to be


class StoreWriter:
    def __init__(
        self, store: Store, transfers: Transfers, on_written: Callable[[int], None]
    ) -> None:
        self._store = store
        self._transfers = transfers
        self._kv_cache = transfers.kv_cache
        self._on_written = on_written
        self._cores = len(os.sched_getaffinity(0))
        self._credit_s = 0.0
        # The jobs take turns, a batch each. An empty one reports a store that cannot be used.
        self._jobs = deque([_Job(Pool.PAGES, [])], maxlen=MOST_JOBS)
        self._task: asyncio.Task[None] | None = asyncio.create_task(self._work())

    @property
    def is_busy(self) -> bool:
        return self._task is not None

    def earn(self, computed_s: float) -> None:
        self._credit_s = min(MOST_CREDIT_S, self._credit_s + TIME_SHARE * computed_s)

    def save(self, sequence: Sequence) -> None:
        """Its pages, and what sliding and recurrent layers need to go on from them."""
        kv_cache = self._kv_cache
        most = int(LARGEST_SHARE * self._store.size / max(1, self._transfers.size(Pool.PAGES)))
        chain = sequence.kv.hashes[:most]
        hashes = list(takewhile(lambda one: kv_cache.pool.find(one) is not None, chain))
        if len(hashes) < LEAST_PAGES or sequence.submit.spare:
            return
        self._jobs.append(_Job(Pool.PAGES, hashes))
        likely = (sequence.kv.matched // PAGE_TOKENS, next_turn_start(sequence) // PAGE_TOKENS)
        points = {kv_cache.resumable(sequence, 0, min(len(hashes), n)) for n in (*likely, most)}
        for partial in kv_cache.partials:
            needed = {h: None for pages in points if pages for h in partial.needed(sequence, pages)}
            self._jobs.append(_Job(partial.kind, list(needed)))
        self._task = self._task or asyncio.create_task(self._work())

    def stop(self) -> None:
        self._jobs.clear()
        if self._task:
            self._task.cancel()
            self._task = None

    async def _work(self) -> None:
        while self._jobs:
            while self._credit_s < 0 and self._kv_cache.running:
                await asyncio.sleep(POLL_S)
            try:
                if (rest := await self._write_batch(self._jobs.popleft())).hashes:
                    self._jobs.append(rest)
            except StoreError as error:
                self._transfers.warn(error)
                self._jobs.clear()
            except Exception:  # a library's own error must not end all writing
                log.exception("could not write to the page store")
        self._task = None

    async def _write_batch(self, job: _Job) -> _Job:
        """Returns what is left for the job's next turn."""
        transfers, pool, length = self._transfers, job.pool, self._transfers.batch_length(job.pool)
        asked = job.hashes[: min(length, MOST_KEYS) if job.is_new else MOST_KEYS]
        are_kept = await self._store.keep(transfers.keys(pool, asked))
        pairs = zip(asked, are_kept, strict=True)
        lacking = [h for h, is_kept in pairs if not is_kept or (pool, h) in transfers.distrusted]
        async with transfers.turn() as submit:
            # A page may have been evicted since, and from here to the window nothing else happens.
            find = self._kv_cache.pool_of(pool).find
            entries = {h: entry for h in lacking[:length] if (entry := find(h)) is not None}
            keys = transfers.keys(pool, list(entries))
            exports = [Export(pool, entry) for entry in entries.values()]
            result = await submit([], exports) if exports else None
        if result:
            cpu_s = await self._store.write(dict(zip(keys, result.exported, strict=True)))
            transfers.distrusted -= {(pool, page_hash) for page_hash in entries}
            self._on_written(len(entries) * transfers.size(pool))
            if self._kv_cache.running:
                export_s = max(timing.finished - timing.answered for timing in result.timings)
                self._credit_s -= export_s + cpu_s / self._cores
        return _Job(pool, lacking[length:] + job.hashes[len(asked) :], bool(lacking))
