"""Moves entries into and out of the stages' pools, in windows that have no rows."""

import asyncio
import logging
from collections import deque

from bellpull.engine.executor.base import Executor
from bellpull.engine.kv_cache.manager import KVCacheManager
from bellpull.engine.store.base import StoreError
from bellpull.engine.store.format import key_of
from bellpull_schemas.messages import EngineStatus
from bellpull_schemas.window import Export, Import, Pool, Window, WindowResult

TRANSFER = -1  # the id of such a window; the scheduler counts its own from 0
BATCH_BYTES = 16 << 20  # in one, for which the other sequences' rows wait
REPEAT_WARNING_S = 60.0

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
        self.most_bytes = BATCH_BYTES
        self.link_byte_s = 0.0  # what a byte takes on its way to a remote stage
        self.now = executor.now
        self._executor = executor
        self._status = status
        self._waiting = deque[asyncio.Future[WindowResult]]()
        self._warned_at: dict[str, float] = {}

    def keys(self, pool: Pool, hashes: list[bytes]) -> list[bytes]:
        return [key_of(self._status.fingerprint, pool, page_hash) for page_hash in hashes]

    def size(self, pool: Pool) -> int:
        return sum(self.entry_bytes[pool])

    def batch_length(self, pool: Pool) -> int:
        return max(1, self.most_bytes // max(1, self.size(pool)))

    def submit(self, imports: list[Import], exports: list[Export]) -> asyncio.Future[WindowResult]:
        """Copies that wait for the next window go first: they may read or fill these entries."""
        copies = self.kv_cache.take_copies()
        self._executor.submit(Window(TRANSFER, copies=copies, imports=imports, exports=exports))
        self._waiting.append(asyncio.get_running_loop().create_future())
        return self._waiting[-1]

    def finish(self, result: WindowResult) -> None:
        if not (waiting := self._waiting.popleft()).cancelled():
            waiting.set_result(result)

    def start_over(self) -> None:
        """The windows in flight are lost."""
        self._waiting.clear()

    def warn(self, error: StoreError) -> None:
        recent = self._warned_at.items()
        self._warned_at = {text: at for text, at in recent if self.now() - at < REPEAT_WARNING_S}
        if str(error) not in self._warned_at:
            self._warned_at[str(error)] = self.now()
            log.warning("the page store is passed over: %s", error)
