"""Turns a tile of an image into the rows that stand for it in a prompt."""

import select

import numpy as np

from bellpull import _core
from bellpull.engine.kv_cache.pages import pages_for
from bellpull.engine.models.program import Floats, Vision


class Encoder:
    """It has a pipeline of its own, so the served model's windows never wait for it."""

    def __init__(self, vision: Vision, pipeline: _core.Pipeline) -> None:
        self._vision = vision
        self._pipeline = pipeline
        self._is_busy = False
        # Attention does not mind the rows' order, so one token's patches go next to each other.
        across, merged = vision.tile_edge // vision.patch_edge, vision.merged_edge
        grid = np.arange(across * across).reshape(across // merged, merged, -1, merged)
        self._positions = grid.swapaxes(1, 2).ravel()

    def is_stuck(self) -> bool:
        return not self._pipeline.take_progress() and self._is_busy

    def encode(self, pixels: bytes) -> Floats:
        """Blocks, without the GIL. One call at a time."""
        v, edge = self._vision, self._vision.patch_edge
        if len(pixels) != 3 * v.tile_edge**2:
            raise ValueError(f"a tile is not {v.tile_edge} RGB pixels square")
        image = np.frombuffer(pixels, np.uint8).reshape(-1, edge, v.tile_edge // edge, edge, 3)
        scaled = ((image / 255 - v.mean) / v.deviation).astype(np.float32)
        patches = scaled.transpose(0, 2, 4, 1, 3).reshape(len(self._positions), -1)
        window = _core.Window()
        window.add_span(self._positions.tolist(), 0, range(pages_for(len(patches))))
        window.add_encoded(0, patches[self._positions])
        self._pipeline.submit(window)
        self._is_busy = True
        finished: list[_core.Window] = []
        while not finished:
            select.select([self._pipeline.fd], [], [])
            finished = self._pipeline.collect()
        self._is_busy = False
        if finished[0].error:
            raise RuntimeError(finished[0].error)
        rows = np.frombuffer(_core.encoder_output(finished[0]), np.float32)
        return rows.reshape(v.tile_tokens, -1)
