"""Has the tiles of images encoded, one at a time and on a thread of its own, and caches them."""

import asyncio
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice

from bellpull.engine.sequence import PromptTile, Rows, Sequence, State, TileKey

CACHE_BYTES = 128 << 20
# So that a large image does not push its own tiles out of the cache before they are read.
TILES_AHEAD = 4

Encode = Callable[[bytes], Rows]


class Images:
    def __init__(
        self, encode: Encode, on_news: Callable[[], None], on_error: Callable[[Sequence, str], None]
    ) -> None:
        self.encoded: OrderedDict[TileKey, Rows] = OrderedDict()  # least recently used first
        self._encode = encode
        self._on_news = on_news
        self._on_error = on_error
        self._thread = ThreadPoolExecutor(1, "encoder")
        self._job: asyncio.Future[Rows] | None = None

    def feed(self, sequences: list[Sequence]) -> None:
        """Starts on the next tile that one of them will need, unless the encoder is busy."""
        wanted = None
        for sequence in sequences:
            for tile in _tiles_ahead(sequence):
                if tile.key in self.encoded:
                    self.encoded.move_to_end(tile.key)
                else:
                    wanted = wanted or tile
        if wanted and self._job is None:
            loop = asyncio.get_running_loop()
            self._job = loop.run_in_executor(self._thread, self._encode, wanted.pixels)
            self._job.add_done_callback(partial(self._finish, wanted.key, sequences))

    def _finish(self, key: TileKey, sequences: list[Sequence], job: asyncio.Future[Rows]) -> None:
        if job.cancelled():
            return
        self._job = None
        if error := job.exception():
            for sequence in [s for s in sequences if any(t.key == key for t in _tiles_ahead(s))]:
                self._on_error(sequence, f"an image could not be encoded: {error}")
        else:
            self.encoded[key] = rows = job.result()
            while len(self.encoded) > max(TILES_AHEAD, CACHE_BYTES // rows.nbytes):
                self.encoded.popitem(last=False)
        self._on_news()

    def close(self) -> None:
        if self._job:
            self._job.cancel()
        self._thread.shutdown(wait=False)


def _tiles_ahead(sequence: Sequence) -> list[PromptTile]:
    """Only admission tells which of them lie in a cached prefix."""
    if sequence.state is not State.RUNNING:
        return []
    return list(islice((t for t in sequence.tiles if t.end > sequence.computed), TILES_AHEAD))
