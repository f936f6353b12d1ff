"""Drives the core directly, a window at a time."""

import os
import select

import numpy as np

from bellpull import _core
from bellpull.engine.kv_cache.pools import PoolSizes
from bellpull.engine.loading.core_spec import Weights
from bellpull.engine.loading.devices import choose_cpu, parse
from bellpull.engine.loading.loader import Starter
from bellpull.engine.loading.stages import lay_out
from bellpull.engine.loading.weights.folder import read_folder
from bellpull.engine.loading.weights.gguf import read_gguf
from bellpull.engine.models import describe

POOLS = PoolSizes(pages=512, sliding_pages=512, states=8)


class Core:
    def __init__(
        self,
        path,
        kernels=None,
        threads=2,
        cuts=(),
        quantize=None,
        expert_slots=None,
        cache_type="f16",
        device="cpu",
        cpu_moe=False,
    ):
        model = describe(read_folder(path) if path.is_dir() else read_gguf(path))
        devices = parse(device, choose_cpu(kernels), cpu_moe)
        stages = lay_out(list(cuts), len(model.layers), threads, os.sched_getaffinity(0), devices)
        starter = Starter(cache_type)
        self.loading = starter.loading
        weights = Weights(model, quantize)
        self.experts = weights.experts(stages, None)
        if expert_slots:
            self.experts.slots = expert_slots
        self.pipeline = starter.start(weights, stages, POOLS, self.experts)
        assert self.pipeline.wait_ready(120)

    def run(self, *windows):
        for window in windows:
            self.pipeline.submit(window)
        finished = []
        while len(finished) < len(windows):
            assert select.select([self.pipeline.fd], [], [], 300)[0]
            finished += self.pipeline.collect()
        return finished

    def logits(self, tokens, chunks=None, pages=None, start=0, beside=None, state=0):
        """For every row from `start`. `beside` adds other spans to each window, in front."""
        pages = pages or list(range(len(tokens) // 16 + 1))
        windows = []
        for rows in chunks or [len(tokens) - start]:
            window = _core.Window()
            window.keep_logits = True
            if beside:
                beside(window)
            first = window.rows
            window.add_span(tokens[start : start + rows], start, pages, pages, state)
            for row in range(rows):
                window.add_draw(first + row, start + row + 1, _core.Sampling())
            windows.append((window, rows))
            start += rows
        finished = self.run(*(window for window, _ in windows))
        assert not "".join(window.error for window in finished)
        return np.array(
            [
                np.frombuffer(window.logits(row), np.float32)
                for window, (_, rows) in zip(finished, windows, strict=True)
                for row in range(rows)
            ]
        )


def log_softmax(logits):
    shifted = logits.astype(np.float64) - logits.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


def relative_error(found, expected):
    """Root mean square, as a share of the logits' spread."""
    return float(np.sqrt(np.mean((found - expected) ** 2)) / expected.std())
