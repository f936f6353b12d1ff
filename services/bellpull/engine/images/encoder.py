"""Turns a tile of an image into the rows that stand for it in a prompt."""

import numpy as np

from bellpull.engine.executor.local import LocalExecutor, scratch_window
from bellpull.engine.kv_cache.pages import pages_for
from bellpull.engine.models.program import Floats, VisionTower
from bellpull_schemas.window import Embeddings


class VisionEncoder:
    """It has an executor of its own, so the served model's windows never wait for it."""

    def __init__(self, vision: VisionTower, executor: LocalExecutor) -> None:
        self._vision = vision
        self._executor = executor
        # The patches that merge into one token go side by side. Attention ignores the rows' order.
        across, merged = vision.tile_edge // vision.patch_edge, vision.merged_edge
        grid = np.arange(across * across).reshape(across // merged, merged, -1, merged)
        self._positions = grid.swapaxes(1, 2).ravel()

    def is_stuck(self) -> bool:
        return self._executor.is_stuck()

    def encode(self, pixels: bytes) -> Floats:
        """Blocks, without the GIL. One call at a time."""
        v, edge = self._vision, self._vision.patch_edge
        if len(pixels) != 3 * v.tile_edge**2:
            raise ValueError(f"a tile is not {v.tile_edge} RGB pixels square")
        image = np.frombuffer(pixels, np.uint8).reshape(-1, edge, v.tile_edge // edge, edge, 3)
        scaled = ((image / 255 - v.mean) / v.deviation).astype(np.float32)
        patches = scaled.transpose(0, 2, 4, 1, 3).reshape(len(self._positions), -1)
        # A row's "token" selects the embedding of its patch's position in the tile.
        window = scratch_window(self._positions.tolist(), list(range(pages_for(len(patches)))))
        window.embeddings = [Embeddings(0, patches[self._positions].tobytes())]
        result = self._executor.run(window)
        if result.error:
            raise RuntimeError(result.error.message)
        return np.frombuffer(result.vectors[0], np.float32).reshape(v.tile_tokens, -1)
