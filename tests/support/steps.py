"""Runs a few of the core's steps on rows that the test gives, with no model around them."""

from itertools import pairwise

import numpy as np

from bellpull import _core
from bellpull.engine.loading import devices
from bellpull.engine.loading.weights.sources import core_source
from bellpull_schemas.window import (
    Embeddings,
)
from testing.blocks import write_matrix
from testing.core import Core, add_span, new_window

CPU = devices.choose_cpu()
PAGES = 96


class Steps(Core):
    """The rows go into register 0, and the last register comes out."""

    def __init__(
        self, device, widths, steps, caches=(), cache_type="F16", slots=0, samples=False, entry=None
    ):
        entry, last = entry or [_core.InputEmbeddings(0)], len(widths) - 1
        layer, exit_ = (steps, []) if samples else ([], steps)
        spec = _core.ModelSpec(widths, 1, caches, entry, [layer], exit_, last, not samples)
        pools = _core.Pools(PAGES, PAGES, 2, _core.CacheType[cache_type])
        stage = _core.StageSpec.model(
            device.backend(2, _core.ThreadShare()), spec, 0, 1, pools, slots, [], _core.Loading()
        )
        self.pipeline, self._width = _core.Pipeline([stage]), widths[-1]
        assert self.pipeline.wait_ready(120)

    def window(self, rows, position=0, tokens=None):
        window = new_window(embeddings=[Embeddings(0, rows.astype(np.float32).tobytes())])
        pages = list(reversed(range(PAGES)))
        return add_span(window, tokens or [0] * len(rows), position, pages, pages, 0)

    def __call__(self, rows, chunks=None, tokens=None):
        starts = np.cumsum([0, *(chunks or [len(rows)])]).tolist()
        windows = [self.window(rows[a:b], a, tokens) for a, b in pairwise(starts)]
        finished = self.run(*windows)
        assert [window.error for window in finished] == [None] * len(windows)
        floats = b"".join(window.vectors[0] for window in finished)
        return np.frombuffer(floats, np.float32).reshape(-1, self._width)


def linear(path, kind, rows, columns, bias=None):
    """For the core, and its weights as the gguf package reads them."""
    tensor, weights = write_matrix(path, kind, rows, columns)
    return _core.Linear(core_source(tensor, kind), bias), weights.astype(np.float64)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)
