"""Fetches the tiles of images and has them encoded, one at a time, and caches the results."""

import asyncio
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice

from bellpull.engine.sequence import PromptTile, Rows, Sequence, State, TileKey
from bellpull_schemas.messages import Failure

CACHE_BYTES = 128 << 20
# So that a large image does not push its own tiles out of the cache before they are read.
TILES_AHEAD = 4
# A gateway is asked again after this long, and each time after twice as long.
FETCH_TICKS = 4

Encode = Callable[[bytes], Rows]


class Images:
    def __init__(
        self,
        encode: Encode,
        fetch: Callable[[Sequence, bytes], None],  # asks its gateway for a digest's pixels
        on_news: Callable[[], None],
        on_error: Callable[[Sequence, Failure], None],
    ) -> None:
        self.encoded: OrderedDict[TileKey, Rows] = OrderedDict()  # least recently used first
        self._encode = encode
        self._fetch = fetch
        self._on_news = on_news
        self._on_error = on_error
        self._thread = ThreadPoolExecutor(1, "encoder")
        self._job: asyncio.Future[Rows] | None = None
        self._encoding: TileKey | None = None
        # Of each owner's next tile only, so an engine never holds a whole image.
        self._pixels: dict[bytes, bytes] = {}  # by digest
        self._asked: dict[bytes, int] = {}  # the ticks since, by digest
        self._last_owner = ""

    def feed(self, sequences: list[Sequence]) -> None:
        """Owners take turns at the encoder, and each one's oldest sequence goes first."""
        wanted: dict[str, tuple[Sequence, TileKey]] = {}  # by owner
        for sequence in sequences:
            for tile in _tiles_ahead(sequence):
                if tile.key in self.encoded:
                    self.encoded.move_to_end(tile.key)
                elif tile.key != self._encoding:
                    wanted.setdefault(sequence.owner, (sequence, tile.key))
        digests = {key[1]: sequence for sequence, key in wanted.values()}
        self._pixels = {d: pixels for d, pixels in self._pixels.items() if d in digests}
        self._asked = {d: ticks for d, ticks in self._asked.items() if d in digests}
        for digest, sequence in digests.items():
            if digest not in self._pixels and digest not in self._asked:
                self._asked[digest] = 0
                self._fetch(sequence, digest)
        ready = [owner for owner, (_, key) in wanted.items() if key[1] in self._pixels]
        if ready and self._job is None:
            self._last_owner = min(ready, key=lambda owner: (owner <= self._last_owner, owner))
            self._start(wanted[self._last_owner][1], sequences)
            self.feed(sequences)  # so that the next tile comes while this one is encoded

    def take(self, digest: bytes, pixels: bytes) -> None:
        if self._asked.pop(digest, None) is not None:
            self._pixels[digest] = pixels
            self._on_news()

    def tick(self, sequences: list[Sequence]) -> None:
        for digest, ticks in self._asked.items():
            self._asked[digest] = ticks = ticks + 1
            if ticks >= FETCH_TICKS and ticks.bit_count() == 1:
                for sequence in _needing(sequences, digest)[:1]:
                    self._fetch(sequence, digest)

    def _start(self, key: TileKey, sequences: list[Sequence]) -> None:
        loop, self._encoding = asyncio.get_running_loop(), key
        self._job = loop.run_in_executor(self._thread, self._encode, self._pixels[key[1]])
        self._job.add_done_callback(partial(self._finish, key, sequences))

    def _finish(self, key: TileKey, sequences: list[Sequence], job: asyncio.Future[Rows]) -> None:
        if job.cancelled():
            return
        self._job = self._encoding = None
        if error := job.exception():
            for sequence in _needing(sequences, key[1]):
                self._on_error(sequence, Failure("image_failed", str(error)))
        else:
            self.encoded[key] = rows = job.result()
            while len(self.encoded) > max(TILES_AHEAD, CACHE_BYTES // rows.nbytes):
                self.encoded.popitem(last=False)
        self._on_news()

    def close(self) -> None:
        if self._job:
            self._job.cancel()
        self._thread.shutdown(wait=False)


def _needing(sequences: list[Sequence], digest: bytes) -> list[Sequence]:
    return [s for s in sequences if any(tile.key[1] == digest for tile in _tiles_ahead(s))]


def _tiles_ahead(sequence: Sequence) -> list[PromptTile]:
    """Only admission tells which of them lie in a cached prefix."""
    if sequence.state is not State.RUNNING:
        return []
    return list(islice((t for t in sequence.tiles if t.end > sequence.computed), TILES_AHEAD))
