"""Turns a tile of an image into the rows that stand for it in a prompt."""

import numpy as np

from bellpull.engine.executor.local import LocalExecutor, scratch_window
from bellpull.engine.models.program import Floats
from bellpull.engine.models.vision.tower import COLOURS, VisionTower
from bellpull_schemas.window import Embeddings, Grid


class VisionEncoder:
    """It has an executor of its own, so the served model's windows never wait for it."""

    def __init__(self, tower: VisionTower, executor: LocalExecutor) -> None:
        self._tower = tower
        self._executor = executor
        self._positions = tower.read_positions()

    def is_stuck(self) -> bool:
        return self._executor.is_stuck()

    def _input(self, pixels: bytes, height: int, width: int) -> Floats:
        """A row for each patch, for a tile of so many patches."""
        edge, merged = self._tower.patch_edge, self._tower.merged_edge
        mean, deviation = (np.array(own, np.float32) for own in self._tower.normalisation)
        image = np.frombuffer(pixels, np.uint8).reshape(height, edge, width, edge, COLOURS)
        scaled = (image / np.float32(255) - mean) / deviation
        patches = scaled.transpose(0, 2, 4, 1, 3).reshape(height, width, -1)
        rows = np.concatenate([self._positions(height, width), patches], axis=-1)
        return rows.reshape(height // merged, merged, width // merged, merged, -1).swapaxes(1, 2)

    def encode(self, pixels: bytes, height: int, width: int) -> Floats:
        """For a tile of so many tokens. Blocks, without the GIL. One call at a time."""
        edge, merged = self._tower.vision.token_edge, self._tower.merged_edge
        if len(pixels) != COLOURS * height * width * edge**2:
            raise ValueError(f"a tile is not {width * edge} x {height * edge} RGB pixels")
        grid = Grid(0, height * merged, width * merged, merged)
        window = scratch_window([0] * (grid.height * grid.width), [])
        window.added[0].grids = [grid]
        window.embeddings = [Embeddings(0, self._input(pixels, grid.height, grid.width).tobytes())]
        result = self._executor.run(window)
        if result.error:
            raise RuntimeError(result.error.message)
        return np.frombuffer(result.vectors[0], np.float32).reshape(height * width, -1)
