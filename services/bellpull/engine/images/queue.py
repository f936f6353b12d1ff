"""Gets the tiles that sequences are about to prefill fetched and encoded, one at a time."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice, takewhile
from typing import Protocol

from bellpull.bus.silence import Silence
from bellpull.engine.scheduler.image_cache import ImageCache, TileKey, TileRows
from bellpull.engine.scheduler.scheduler import Scheduler
from bellpull.engine.sequence import Sequence
from bellpull_schemas.messages import Failure

CACHE_BYTES = 128 << 20
TILES_AHEAD = 4  # of a sequence's prefill, so that one with many does not fill the cache
# A gateway is asked for pixels again after this long, and then after twice as long each time.
FETCH_TICKS = 4

WantedTile = tuple[Sequence, bytes]  # its gateway has the pixels with this digest


class TileEncoder(Protocol):
    def encode(self, pixels: bytes, height: int, width: int) -> TileRows: ...

    def is_stuck(self) -> bool: ...


class EncoderQueue:
    def __init__(
        self,
        encoder: TileEncoder,
        cache: ImageCache,
        scheduler: Scheduler,
        wake: Callable[[], None],
    ) -> None:
        self._encoder = encoder
        self._cache = cache
        self._scheduler = scheduler
        self._wake = wake
        self._thread = ThreadPoolExecutor(1, "encoder")
        self._job: asyncio.Future[TileRows] | None = None
        self._encoding: TileKey | None = None
        self._last_owner = ""
        # By digest, and only for each owner's next tile, so an engine never holds a whole image.
        self._pixels: dict[bytes, bytes] = {}
        self._patience_ticks: dict[bytes, int] = {}  # how long to wait before asking again
        self._asked = Silence[bytes](0)

    def feed(self) -> list[WantedTile]:
        """Starts on the next tile if it can, and returns the tiles whose pixels to ask for."""
        wanted = self._next_tiles()
        ready = [owner for owner, (_, key) in wanted.items() if key.digest in self._pixels]
        if ready and self._job is None and self._has_room():
            # Owners take turns, in the order of their names.
            self._last_owner = min(ready, key=lambda owner: (owner <= self._last_owner, owner))
            self._start(wanted[self._last_owner][1])
            wanted = self._next_tiles()  # so that the next tile comes while this one is encoded
        digests = {key.digest: sequence for sequence, key in wanted.values()}
        self._pixels = {d: pixels for d, pixels in self._pixels.items() if d in digests}
        self._patience_ticks = {d: n for d, n in self._patience_ticks.items() if d in digests}
        asking = []
        for digest, sequence in digests.items():
            waited = self._patience_ticks.get(digest, 0)
            if digest not in self._pixels and not (waited and digest in self._asked):
                self._patience_ticks[digest] = 2 * waited or FETCH_TICKS
                self._asked.heard(digest, self._patience_ticks[digest])
                asking.append((sequence, digest))
        return asking

    def _next_tiles(self) -> dict[str, tuple[Sequence, TileKey]]:
        """By owner, the first tile that its oldest sequence lacks."""
        wanted: dict[str, tuple[Sequence, TileKey]] = {}
        for sequence in self._scheduler.sequences:
            for key in self._keys_ahead(sequence):
                if key in self._cache.rows:
                    self._cache.rows.move_to_end(key)
                elif key != self._encoding:
                    wanted.setdefault(sequence.submit.owner, (sequence, key))
        return wanted

    def _keys_ahead(self, sequence: Sequence) -> list[TileKey]:
        # Until it is admitted, nobody knows which of its tiles lie in a cached prefix.
        if not sequence.submit.images or not sequence.is_running:
            return []
        if sequence in self._scheduler.planner.reading:  # nor which of them in a stored one
            return []
        return [key for _, key in islice(self._cache.tiles_ahead(sequence), TILES_AHEAD)]

    def _in_use(self) -> set[TileKey]:
        """The tiles that will be prefilled without the encoder doing any more."""
        is_here, sequences = self._cache.rows.__contains__, self._scheduler.sequences
        return {key for s in sequences for key in takewhile(is_here, self._keys_ahead(s))}

    def _has_room(self) -> bool:
        """Prefill may be slower than the encoder, which must not push out what it has just made."""
        return sum(self._cache.rows[key].nbytes for key in self._in_use()) <= CACHE_BYTES

    def _evict(self) -> None:
        rows, in_use = self._cache.rows, self._in_use()
        excess = sum(own.nbytes for own in rows.values()) - CACHE_BYTES
        for key in [key for key in rows if key not in in_use]:
            if excess > 0:
                excess -= rows.pop(key).nbytes

    def take_pixels(self, digest: bytes, pixels: bytes) -> None:
        if self._patience_ticks.pop(digest, None):
            self._asked.forget(digest)
            self._pixels[digest] = pixels
            self._wake()

    def tick(self) -> None:
        if self._asked.tick():
            self._wake()

    def _start(self, key: TileKey) -> None:
        loop, self._encoding = asyncio.get_running_loop(), key
        tile = (self._pixels[key.digest], key.height, key.width)
        self._job = loop.run_in_executor(self._thread, self._encoder.encode, *tile)
        self._job.add_done_callback(partial(self._finish, key))

    def _finish(self, key: TileKey, job: asyncio.Future[TileRows]) -> None:
        if job.cancelled():
            return
        self._job = self._encoding = None
        if error := job.exception():
            for sequence in [s for s in self._scheduler.sequences if key in self._keys_ahead(s)]:
                self._scheduler.end(sequence, "error", Failure("image_failed", str(error)))
        else:
            self._cache.rows[key] = job.result()
            self._evict()
        self._wake()

    def close(self) -> None:
        if self._job:
            self._job.cancel()
        self._thread.shutdown(wait=False)
