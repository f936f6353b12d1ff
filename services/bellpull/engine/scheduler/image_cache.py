"""The embeddings of image tiles, which stand in for their tokens during prefill."""

from collections import OrderedDict
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from bellpull.engine.sequence import Sequence
from bellpull_schemas.window import Embeddings

TileKey = tuple[str, bytes]  # the tenant, and the digest of the pixels
TileRows = NDArray[np.float32]  # one row for each of the tile's tokens


class ImageCache:
    def __init__(self, tile_tokens: int) -> None:
        self.rows: OrderedDict[TileKey, TileRows] = OrderedDict()  # least recently used first
        self._tile_tokens = tile_tokens

    def tiles_ahead(self, sequence: Sequence) -> Iterator[tuple[int, TileKey]]:
        """The position and the key of each tile that the sequence has yet to prefill."""
        for tile in sequence.submit.images:
            if tile.position + self._tile_tokens > sequence.kv.computed:
                yield tile.position, (sequence.submit.tenant, tile.digest)

    def ready_until(self, sequence: Sequence) -> int:
        """The position at which prefill must stop for want of a tile's embeddings."""
        missing = (start for start, key in self.tiles_ahead(sequence) if key not in self.rows)
        return next(missing, len(sequence.tokens))

    def embeddings(self, sequence: Sequence, rows: int, first_row: int) -> Iterator[Embeddings]:
        """For the sequence's next `rows` rows, which will start at `first_row` of their window."""
        start, end = sequence.kv.computed, sequence.kv.computed + rows
        for position, key in self.tiles_ahead(sequence):
            if position < end:
                first = max(start, position)
                part = self.rows[key][first - position : end - position]
                yield Embeddings(first_row + first - start, part.tobytes())
