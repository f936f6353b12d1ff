"""Moves entries into and out of the stages' pools, in windows that have no rows."""

import asyncio
import logging
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from bellpull.engine.executor.base import Executor
from bellpull.engine.kv_cache.manager import KVCacheManager
from bellpull.engine.store.base import StoreError
from bellpull.engine.store.format import key_of
from bellpull_schemas.messages import EngineStatus
from bellpull_schemas.window import Export, Import, Pool, Window, WindowResult

TRANSFER = -1  # the id of such a window; the scheduler counts its own from 0
BATCH_BYTES = 16 << 20  # in one, for which the other sequences' rows wait
IN_FLIGHT = 3
MOST_DISTRUSTED = 1 << 16
REPEAT_WARNING_S = 60.0

Submit = Callable[[list[Import], list[Export]], asyncio.Future[WindowResult]]

log = logging.getLogger(__name__)


class Transfers:
    """What the store's reader and its writer share."""

    def __init__(
        self,
        executor: Executor,
        kv_cache: KVCacheManager,
        status: EngineStatus,
        entry_bytes: dict[Pool, list[int]],
    ) -> None:
        self.kv_cache = kv_cache
        self.entry_bytes = entry_bytes  # by stage
        self.distrusted: set[tuple[Pool, bytes]] = set()  # to be written, stored or not
        self.link_byte_s = 0.0  # what a byte takes on its way to a remote stage
        self.now = executor.now
        self._executor = executor
        self._status = status
        self._waiting = deque[asyncio.Future[WindowResult]]()
        self._warned_at: dict[str, float] = {}
        self.limit(IN_FLIGHT * BATCH_BYTES)

    def keys(self, pool: Pool, hashes: list[bytes]) -> list[bytes]:
        return [key_of(self._status.fingerprint, pool, page_hash) for page_hash in hashes]

    def size(self, pool: Pool) -> int:
        return sum(self.entry_bytes[pool])

    def batch_length(self, pool: Pool) -> int:
        return max(1, self._most_bytes // max(1, self.size(pool)))

    def limit(self, bytes_in_flight: int) -> None:
        """While nothing is in flight."""
        largest = max(1, *map(self.size, Pool))
        count = max(1, min(IN_FLIGHT, bytes_in_flight // largest))
        self._most_bytes = min(BATCH_BYTES, bytes_in_flight // count)
        self._turns = asyncio.Semaphore(count)

    @asynccontextmanager
    async def turn(self) -> AsyncIterator[Submit]:
        """The right to submit one window. All sequences take turns, so that bytes stay bounded."""
        turns, is_submitted = self._turns, False

        def submit(imports: list[Import], exports: list[Export]) -> asyncio.Future[WindowResult]:
            nonlocal is_submitted
            # Copies that wait for the next window go first: they may read or fill these entries.
            copies = self.kv_cache.take_copies()
            self._executor.submit(Window(TRANSFER, copies=copies, imports=imports, exports=exports))
            self._waiting.append(asyncio.get_running_loop().create_future())
            is_submitted = True
            return self._waiting[-1]

        await turns.acquire()
        try:
            yield submit
        finally:
            if not is_submitted:
                turns.release()

    def finish(self, result: WindowResult) -> None:
        self._turns.release()
        if not (waiting := self._waiting.popleft()).cancelled():
            waiting.set_result(result)

    def start_over(self) -> None:
        """The windows in flight are lost."""
        while self._waiting:
            self._waiting.pop()
            self._turns.release()

    def distrust(self, pool: Pool, hashes: list[bytes]) -> None:
        """They follow an entry that could not be read. What damaged that may have damaged them."""
        if len(self.distrusted) > MOST_DISTRUSTED:
            self.distrusted.clear()
        self.distrusted.update((pool, page_hash) for page_hash in hashes)

    def warn(self, error: StoreError) -> None:
        recent = self._warned_at.items()
        self._warned_at = {text: at for text, at in recent if self.now() - at < REPEAT_WARNING_S}
        if str(error) not in self._warned_at:
            self._warned_at[str(error)] = self.now()
            log.warning("the page store is passed over: %s", error)
