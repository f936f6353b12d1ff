"""The embeddings of image tiles, which stand in for their tokens during prefill."""

from collections import OrderedDict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from bellpull.engine.sequence import Sequence
from bellpull_schemas.cards import Vision
from bellpull_schemas.messages import Tile
from bellpull_schemas.window import Embeddings, Grid

TileRows = NDArray[np.float32]  # one row for each of the tile's tokens


class TileKey(NamedTuple):
    tenant: str
    digest: bytes
    height: int
    width: int


class ImageCache:
    def __init__(self, vision: Vision | None = None) -> None:
        self.rows: OrderedDict[TileKey, TileRows] = OrderedDict()  # least recently used first
        self._has_grids = vision is not None and vision.has_grids
        self._is_whole = vision is not None and vision.is_whole

    def tiles_ahead(self, sequence: Sequence) -> Iterator[tuple[Tile, TileKey]]:
        """Those that the sequence has yet to prefill."""
        for tile in sequence.submit.images:
            if tile.end > sequence.kv.computed:
                yield tile, TileKey(sequence.submit.tenant, tile.digest, tile.height, tile.width)

    def ready_until(self, sequence: Sequence) -> int:
        """The position at which prefill must stop for want of a tile's embeddings."""
        missing = (t.position for t, key in self.tiles_ahead(sequence) if key not in self.rows)
        return next(missing, len(sequence.tokens))

    def grids(self, sequence: Sequence) -> list[Grid]:
        tiles = sequence.submit.images if self._has_grids else ()
        return [Grid(tile.position, tile.height, tile.width) for tile in tiles]

    def chunk_rows(self, sequence: Sequence, rows: int, may_exceed: bool) -> int:
        """Moves a chunk's end out of a tile that must be whole: back to its start, or if the chunk
        begins with it and `may_exceed` its rows, on to its end."""
        start = sequence.kv.computed
        for tile in sequence.submit.images if self._is_whole and rows else ():
            if tile.position < start + rows < tile.end:
                if tile.position > start:
                    return tile.position - start
                return tile.end - start if may_exceed else 0
        return rows

    def embeddings(self, sequence: Sequence, rows: int, first_row: int) -> Iterator[Embeddings]:
        """For the sequence's next `rows` rows, which will start at `first_row` of their window."""
        start, end = sequence.kv.computed, sequence.kv.computed + rows
        for tile, key in self.tiles_ahead(sequence):
            if tile.position < end:
                first = max(start, tile.position)
                part = self.rows[key][first - tile.position : end - tile.position]
                yield Embeddings(first_row + first - start, part.tobytes())
