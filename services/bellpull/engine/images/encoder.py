"""Turns a tile of an image into the rows that stand for it in a prompt."""

import math
import time

import numpy as np

from bellpull.engine.executor.local import LocalExecutor, scratch_window
from bellpull.engine.models.parts import Floats
from bellpull.engine.models.vision.tower import COLOURS, VisionTower
from bellpull.errors import SetupError
from bellpull_schemas.window import Embeddings, Grid

WARM_UP_SIDE = 8  # in tokens
SLOWNESS_FACTOR = 4  # a tile may take this many times what the warm-up predicts


class VisionEncoder:
    """It has an executor of its own, so the served model's windows never wait for it."""

    def __init__(self, tower: VisionTower, executor: LocalExecutor) -> None:
        self._tower = tower
        self._executor = executor
        self._positions = tower.read_positions()
        self._unseen_s = 0.0  # allowed for a tile, by the square of its tokens
        self._due = 0.0

    def warm_up_gpu(self) -> None:
        """A GPU shows no progress inside a window, so a tile is timed, for the watchdog."""
        vision = self._tower.vision
        side = math.isqrt(vision.most_tokens)
        side = side if vision.sizing in ("tiles", "square") else min(side, WARM_UP_SIDE)
        started = time.monotonic()
        try:
            self.encode(bytes(COLOURS * (side * vision.token_edge) ** 2), side, side)
        except RuntimeError as error:
            raise SetupError(f"the image encoder does not run: {error}; add --no-mmproj") from None
        self._unseen_s = SLOWNESS_FACTOR * (time.monotonic() - started) / side**4

    def is_stuck(self) -> bool:
        return self._executor.is_stuck() and time.monotonic() > self._due

    def _input(self, pixels: bytes, height: int, width: int) -> Floats:
        """A row for each patch, for a tile of so many patches."""
        edge, merged = self._tower.patch_edge, self._tower.merged_edge
        mean, deviation = (np.array(own, np.float32) for own in self._tower.normalisation)
        image = np.frombuffer(pixels, np.uint8).reshape(height, edge, width, edge, COLOURS)
        scaled = (image / np.float32(255) - mean) / deviation
        patches = scaled.transpose(0, 2, 4, 1, 3).reshape(height, width, -1)
        rows = np.concatenate([self._positions(height, width), patches], axis=-1)
        squares = rows.reshape(height // merged, merged, width // merged, merged, -1)
        return np.ascontiguousarray(squares.swapaxes(1, 2))  # unlike `tobytes`, it lets the GIL go

    def encode(self, pixels: bytes, height: int, width: int) -> Floats:
        """For a tile of so many tokens. Blocks, without the GIL. One call at a time."""
        edge, merged = self._tower.vision.token_edge, self._tower.merged_edge
        if len(pixels) != COLOURS * height * width * edge**2:
            raise ValueError(f"a tile is not {width * edge} x {height * edge} RGB pixels")
        grid = Grid(0, height * merged, width * merged, merged)
        window = scratch_window([0] * (grid.height * grid.width), [])
        window.added[0].grids = [grid]
        window.embeddings = [Embeddings(0, self._input(pixels, grid.height, grid.width).tobytes())]
        self._due = time.monotonic() + self._unseen_s * (height * width) ** 2
        result = self._executor.run(window)
        if result.error:
            raise RuntimeError(result.error.message)
        return np.frombuffer(result.vectors[0], np.float32).reshape(height * width, -1)
